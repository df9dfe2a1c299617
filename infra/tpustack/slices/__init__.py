"""The life of a slice: request it, judge its health, wait for it and sweep it away."""
