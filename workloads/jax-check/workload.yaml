framework: jax==0.10.2
run: python check.py
