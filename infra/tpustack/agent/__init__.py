"""What runs on a worker: one resident process, which on worker 0 also coordinates. Standard library, Python 3.8."""
