"""The labels on every request and node that tpustack makes. Slices are found by them, so they never change."""

OWNER_LABEL = "tpustack-owner"
STACK_LABEL = "tpustack-stack"
CREATOR_LABEL = "tpustack-creator"
HARDWARE_LABEL = "tpustack-hardware"
