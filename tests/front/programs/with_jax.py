import jax
import jax.numpy as jnp
from stages import CHUNK, go_through


def compute():
    values = jnp.linspace(0, 1, 1 << 18).reshape(512, 512)
    assert values.device.platform == "gpu"
    return [float(jax.jit(lambda values: (jnp.sin(values) * values.T).sum())(values))]


go_through(
    compute, lambda step: jnp.ones((CHUNK >> 20, 1 << 20), jnp.uint8).block_until_ready(), lambda: None
)
