"""What is done to workers over SSH: connect, sync, set up, launch and follow."""
