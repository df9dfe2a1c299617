"""Google's REST APIs and their errors."""
