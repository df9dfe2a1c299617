framework: torch-xla==2.5.1 # what optimum-tpu 0.2.3 pins
python: "3.11"
requirements:
  - optimum-tpu==0.2.3
run: |
  python -c '
  import optimum.tpu, torch_xla
  print("optimum-tpu", optimum.tpu.__version__)
  print(torch_xla.device())
  '
rehearsal:
  # optimum-tpu depends on libtpu, which a rehearsal must not install.
  requirements:
    - transformers==4.46.3
  setup: pip install --no-deps optimum-tpu==0.2.3
