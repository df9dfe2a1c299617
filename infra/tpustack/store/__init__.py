"""What tpustack keeps in the bucket, and where."""
