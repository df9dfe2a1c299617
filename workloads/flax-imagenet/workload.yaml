framework: jax==0.10.2
source:
  git: https://github.com/google/flax.git
  commit: 9877bea7f892a54b02df9fc24727b56aee2d2717 # v0.12.7
requirements:
  - flax==0.12.7
  - clu==0.0.12
  - gcsfs
  - importlib-resources # tensorflow-datasets imports it without declaring it
  - ml-collections==1.1.0
  - optax==0.2.9
  - orbax-checkpoint==0.12.13
  - tensorboard==2.22.0
  - tensorflow-cpu==2.22.0
  - tensorflow-datasets==4.9.10
workdir: examples/imagenet
run: PYTHONPATH=. python "$TPUSTACK_CODE/fake_data.py" --workdir="$TPUSTACK_OUTPUT"
rehearsal:
  run: >-
    PYTHONPATH=. python "$TPUSTACK_CODE/fake_data.py" --workdir="$TPUSTACK_OUTPUT"
    --model=_ResNet1 --steps=2 --device_batch=1
