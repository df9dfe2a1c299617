config:
  tpustack:tpu:
    accelerator: v5litepod-64
    zone: us-west4-a
    capacity: reserved
    boot_disk: {size_gb: 200}
  tpustack:bucket: {}
  tpustack:workload: flax-imagenet
  tpustack:job:
    retries: 2
    stall_limit: 30m
    teardown: on-success
