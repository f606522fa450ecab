"""Multiplies integers past one machine word, for the counters of random bits.

In uint32, ``2**31 * 6`` wraps round to 0. `high_word` gives the 3 that was lost.
"""

import jax
import jax.numpy as jnp


def high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper half of ``a * b``, for two arrays of one integer dtype.

    This is ``lax.mulhi`` by half words. XLA in JAX 0.10 cannot partition a program that has that
    primitive, and a TPU kernel has no 64-bit integers.
    """
    half = 4 * a.dtype.itemsize
    words = (x.astype(f"uint{2 * half}") for x in (a, b))
    (a1, a0), (b1, b0) = ((w >> half, w & (2**half - 1)) for w in words)
    middle = a1 * b0 + (a0 * b0 >> half)
    carry = a0 * b1 + (middle & (2**half - 1))
    high = (a1 * b1 + (middle >> half) + (carry >> half)).astype(a.dtype)
    if jnp.issubdtype(a.dtype, jnp.unsignedinteger):
        return high
    return high - (b & -(a < 0).astype(a.dtype)) - (a & -(b < 0).astype(a.dtype))
