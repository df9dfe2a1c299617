"""Drives the Pulumi CLI: finds it, reads and caches state, and recovers."""
