"""What runs on a worker. Standard library only, Python 3.8, relative imports, and quick to start."""
