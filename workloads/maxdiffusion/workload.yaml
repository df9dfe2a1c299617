framework: jax==0.8.1
source:
  git: https://github.com/AI-Hypercomputer/maxdiffusion.git
  commit: 7cbb714ed37e88804f71a55b3749878fafd9a3a4 # v3
# What the Stable Diffusion trainer imports, at the versions of the commit's day. Upstream's requirements.txt has
# open ranges and follows git branches.
requirements:
  - aqtp==0.9.0
  - chex==0.1.91
  - datasets==4.4.1
  - einops==0.8.0
  - flax==0.12.1
  - gcsfs==2025.10.0
  - google-cloud-storage==3.7.0
  - grain==0.2.15
  - huggingface-hub==0.36.0
  - keras==3.13.0
  - numpy==2.3.5
  - optax==0.2.6
  - orbax-checkpoint==0.11.31
  - pandas==2.3.3
  - pillow==12.0.0
  - protobuf==6.33.2
  - pyarrow==22.0.0
  - tensorboardx==2.6.4
  - tensorflow-cpu==2.20.0
  - tensorstore==0.1.80
  - torch==2.9.1
  - transformers==4.48.1
run: >-
  PYTHONPATH=src python -m maxdiffusion.train src/maxdiffusion/configs/base14.yml
  output_dir="$TPUSTACK_OUTPUT" run_name=sd14 max_train_steps=100 attention=flash
