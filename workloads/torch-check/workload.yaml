framework: torch-xla==2.9.0
run: python check.py
rehearsal:
  env:
    CPU_NUM_DEVICES: "1" # torch_xla.launch aborts on several CPU devices
