config:
  tpustack:tpu:
    accelerator: v6e-8
    zone: [us-east5-a, us-east5-b]
    capacity: spot
  tpustack:bucket: {}
  tpustack:workload: torch-check
