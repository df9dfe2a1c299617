config:
  tpustack:tpu:
    accelerator: v4-32
    zone: us-central2-b
  tpustack:bucket: {}
  tpustack:workload: torch-resnet50
  tpustack:job:
    teardown: always
