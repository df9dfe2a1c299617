config:
  tpustack:tpu:
    accelerator: v5litepod-16
    zone: us-west4-a
    capacity: spot
  tpustack:bucket: {}
  tpustack:workload: jax-digits
