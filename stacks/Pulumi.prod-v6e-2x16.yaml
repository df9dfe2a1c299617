config:
  tpustack:tpu:
    accelerator: v6e-16
    zone: us-east5-b
    slices: 2
  tpustack:network:
    access: iap
    nat: true
  tpustack:bucket: {}
  tpustack:workload: jax-digits
  tpustack:job:
    stall_limit: 30m
    teardown: on-success
