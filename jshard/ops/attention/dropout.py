"""Draws dropout's bits from each weight's logical position, so that no layout changes them.

For 17 queries and 30 keys, the weight of query 2 and key 5 is kept if
``jax.random.bernoulli(key, 1 - rate, (17, 30))[2, 5]`` is true, whichever device has it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jshard.ops.uint64 import high_word


def keeps(
    seed: tuple[jax.Array, jax.Array],
    row: jax.Array,
    column: jax.Array,
    columns: jax.Array,
    rate: float,
) -> jax.Array:
    """Entry `[row, column]` of `jax.random.bernoulli(seed, 1 - rate, (rows, columns))`.

    The arguments are uint32 and broadcast. The flat index needs two words: one head of 65,536
    tokens fills the first.
    """
    first = row * columns
    low = first + column
    high = high_word(row, columns) + (low < first).astype(jnp.uint32)
    left, right = threefry2x32_p.bind(*jnp.broadcast_arrays(*seed, high, low))
    if jax.dtypes.canonicalize_dtype(float) == np.float64:
        # A uniform float64 starts with the left word. Its later bits decide one weight in 2**30.
        return lax.bitcast_convert_type(left >> 2, jnp.int32) < round((1 - rate) * 2**30)
    # A uniform float32 is its top 23 bits over 2**23.
    threshold = int(np.ceil(np.float32(1 - rate) * 2**23))
    return lax.bitcast_convert_type((left ^ right) >> 9, jnp.int32) < threshold
