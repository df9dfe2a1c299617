config:
  tpustack:tpu:
    accelerator: v5litepod-8
    zone: us-west4-a
  tpustack:bucket: {}
  tpustack:registry: {}
  tpustack:workload: flax-mnist
  tpustack:job:
    ttl: 4h
