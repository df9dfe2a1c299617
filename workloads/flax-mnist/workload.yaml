framework: jax==0.10.2
container:
  dockerfile: Dockerfile
source:
  git: https://github.com/google/flax.git
  commit: 9877bea7f892a54b02df9fc24727b56aee2d2717 # v0.12.7
workdir: examples/mnist
# Each worker trains its own copy, so the results go to its own folder.
run: python main.py --workdir="$TPUSTACK_ARTIFACTS" --config=configs/default.py --config.num_epochs=5
rehearsal:
  container: null
  python: "3.12"
  requirements: requirements.txt
  run: >-
    PYTHONPATH=. python "$TPUSTACK_CODE/mock_data.py" --workdir="$TPUSTACK_ARTIFACTS"
    --config=configs/default.py --config.num_epochs=1 --config.batch_size=8
