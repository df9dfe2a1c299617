# Runs on this machine, against the rehearsal cloud.
config:
  tpustack:target: local
  tpustack:tpu:
    accelerator: v5litepod-16
    zone: us-west4-a
  tpustack:bucket: {}
  tpustack:registry: {}
  tpustack:workload: jax-digits
  tpustack:job:
    wait: true
