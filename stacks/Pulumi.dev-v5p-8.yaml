config:
  tpustack:tpu:
    accelerator: v5p-8
    zone: us-east5-a
    capacity: flex-start
    run_limit: 1d
  tpustack:bucket: {}
  tpustack:workload: maxdiffusion
