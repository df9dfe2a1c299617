"""A cloud on loopback: a test double with a user. docs/rehearsal.md lists what it models."""
