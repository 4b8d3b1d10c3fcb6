"""The function that combines the old and the new value, for each kind of atomic."""

import jax.numpy as jnp

COMBINERS = {
    "add": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}
