framework: jax==0.12.1
requirements: [flax, optax, "orbax-checkpoint[gcs]", scikit-learn]
run: python train.py --checkpoints "$TPUSTACK_OUTPUT"
