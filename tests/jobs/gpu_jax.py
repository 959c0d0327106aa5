"""A JAX training loop. XLA polls its streams from a thread of its own.

python3 gpu_jax.py FOLDER
"""

import os

os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.04"  # a pool that is mostly empty, and leaves others room
os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"

import jax
import jax.numpy as jnp
from gpu_repeats import repeat

assert jax.default_backend() == "gpu"
keys = jax.random.split(jax.random.key(0), 3)
samples = jax.random.normal(keys[0], (256, 256, 128))


def loss_of(weights, batch):
    return jnp.mean((jnp.tanh(batch @ weights[0]) @ weights[1] - jnp.sin(batch).sum(1, keepdims=True)) ** 2)


@jax.jit
def descend(weights, samples, step):
    loss, slopes = jax.value_and_grad(loss_of)(weights, samples[step])
    return [weight - 0.002 * slope for weight, slope in zip(weights, slopes, strict=True)], loss


def train():
    weights = [jax.random.normal(keys[1], (128, 512)) / 11, jax.random.normal(keys[2], (512, 1)) / 23]
    for step in range(len(samples)):
        weights, loss = descend(weights, samples, step)
        yield float(loss), float(weights[0].max())


repeat(train)
