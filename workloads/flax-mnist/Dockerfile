FROM python:3.12-slim
COPY requirements.txt /tmp/requirements.txt
# Keep this version of JAX equal to `framework` in workload.yaml.
RUN pip install --no-cache-dir "jax[tpu]==0.10.2" -r /tmp/requirements.txt
