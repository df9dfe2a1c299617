framework: jax==0.12.1
run: python check.py
