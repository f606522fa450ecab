"""Dropout bits as a function of a weight's logical position, so that no layout changes them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p


def keeps(seed: tuple[Any, Any], row: Any, column: Any, columns: Any, rate: float) -> jax.Array:
    """Entry `[row, column]` of `jax.random.bernoulli(seed, 1 - rate, (rows, columns))`.

    The arguments are uint32 and broadcast. The flat index needs two words: one head of 65,536
    tokens fills the first.
    """
    first = row * columns
    low = first + column
    high = _high_word(row, columns) + (low < first).astype(jnp.uint32)
    left, right = threefry2x32_p.bind(*jnp.broadcast_arrays(*seed, high, low))
    if jax.dtypes.canonicalize_dtype(float) == np.float64:
        # A uniform float64 starts with the left word. Its later bits decide one weight in 2**30.
        return lax.bitcast_convert_type(left >> 2, jnp.int32) < round((1 - rate) * 2**30)
    # A uniform float32 is its top 23 bits over 2**23.
    threshold = int(np.ceil(np.float32(1 - rate) * 2**23))
    return lax.bitcast_convert_type((left ^ right) >> 9, jnp.int32) < threshold


def _high_word(a: Any, b: Any) -> jax.Array:
    """The upper 32 bits of `a * b`, without 64-bit integers."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)
