# Transformers dropped its Flax examples after 4.56, so everything here is pinned to that time.
framework: jax==0.6.2
python: "3.10"
source:
  git: https://github.com/huggingface/transformers.git
  commit: 155fd926d25bcc556bb53550ad853fc7f4e24d73 # the last of main at version 4.56
requirements:
  - transformers==4.56.2
  - flax==0.10.7
  - optax==0.2.5
  - torch==2.8.0 # only loads the images
  - torchvision==0.23.0
setup: curl --fail --silent --show-error --location https://s3.amazonaws.com/fast-ai-imageclas/imagenette2.tgz | tar -xz
env:
  HF_HUB_DISABLE_TELEMETRY: "1"
run: >-
  python examples/flax/vision/run_image_classification.py --output_dir="$TPUSTACK_ARTIFACTS"
  --model_name_or_path=google/vit-base-patch16-224-in21k
  --train_dir=imagenette2/train --validation_dir=imagenette2/val
  --num_train_epochs=3 --learning_rate=1e-4 --preprocessing_num_workers=16
rehearsal:
  setup: null
  run: |
    tiny=$(mktemp -d)
    trap 'rm -r "$tiny"' EXIT
    python "$TPUSTACK_CODE/tiny_inputs.py" "$tiny"
    python examples/flax/vision/run_image_classification.py --output_dir="$TPUSTACK_ARTIFACTS" \
      --config_name="$tiny" --train_dir="$tiny/images" --validation_dir="$tiny/images" --image_size=32 \
      --num_train_epochs=1 --per_device_train_batch_size=1 --preprocessing_num_workers=1
