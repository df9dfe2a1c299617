config:
  tpustack:tpu:
    accelerator: v3-32
    zone: europe-west4-a
  tpustack:workload: jax-check
