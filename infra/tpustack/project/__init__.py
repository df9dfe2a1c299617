"""A user's folder: its files, its Pulumi workspace and the cached state of its stacks."""
