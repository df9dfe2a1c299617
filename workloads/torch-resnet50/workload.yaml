framework: torch-xla==2.9.0
source:
  git: https://github.com/pytorch/xla.git
  commit: 5fab7053df86c8d503b98d9e7202ca8b8d4978c7 # v2.9.0
workdir: test
run: python test_train_mp_imagenet.py --model=resnet50 --fake_data --num_epochs=1
rehearsal:
  env:
    CPU_NUM_DEVICES: "1" # torch_xla.launch aborts on several CPU devices
  run: >-
    python test_train_mp_imagenet.py --model=resnet50 --fake_data --num_epochs=1
    --batch_size=2 --test_set_batch_size=2 --num_steps=1 --log_steps=1 --num_workers=0
