"""What the client and the agent share. Standard library only, on Python 3.8."""
