# The framework, the image and the commit have to be the same release.
framework: torch-xla==2.6.0
container:
  image: us-central1-docker.pkg.dev/tpu-pytorch-releases/docker/xla:r2.6.0_3.10_tpuvm_cxx11
source:
  git: https://github.com/pytorch/xla.git
  commit: 0bb4f6f01931fba78b18505d0414a85ae51b8171 # v2.6.0
workdir: test
run: python test_train_mp_imagenet.py --model=resnet50 --fake_data --num_epochs=1
rehearsal:
  container: null # the image has libtpu, which a rehearsal must not run
  env:
    CPU_NUM_DEVICES: "1" # torch_xla.launch aborts on several CPU devices
  run: >-
    python test_train_mp_imagenet.py --model=resnet50 --fake_data --num_epochs=1
    --batch_size=2 --test_set_batch_size=2 --num_steps=1 --log_steps=1 --num_workers=0
