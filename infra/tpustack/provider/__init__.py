"""Our resources as Pulumi sees them: what changes, what is replaced, and what is stored."""
