"""Counts the slice's devices, and sums a one from each."""

import jax
import jax.numpy as jnp

ones = jnp.ones(jax.local_device_count())
total = jax.pmap(lambda one: jax.lax.psum(one, "devices"), axis_name="devices")(ones)[0]
print(f"{jax.device_count()} devices, {jax.local_device_count()} on each worker; psum = {total:.0f}")
if total != jax.device_count():
    raise SystemExit("the sum is not the number of devices")
