framework: jax==0.10.2
requirements: [flax, optax, "orbax-checkpoint[gcs]", scikit-learn]
run: python train.py --checkpoints "$TPUSTACK_OUTPUT"
