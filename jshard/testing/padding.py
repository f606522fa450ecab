"""Fills padding with values that spoil any result which reads it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.array import ShardArray
from jshard.array.blocks import weakened


def poison(tree: Any, value: Any = None) -> Any:
    """Returns the pytree with ``value`` in the padding of each ``ShardArray``.

    By default that is NaN, the largest integer, or True. Logical values, layouts, run-time sizes
    and routes stay as they are, and so do all other leaves.

    >>> jshard.testing.poison(jshard.shard(np.ones(5), rows)).padded
    Array([ 1.,  1.,  1., nan,  1., nan,  1., nan], dtype=float32)
    """
    return jax.tree.map(lambda x: _poisoned(x, value), tree)


def _poisoned(x: Any, value: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"poison needs concrete arrays, got {x!r}. Call it outside jit and grad.")
    if not isinstance(x, ShardArray) or not x._is_concrete:
        return x
    if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x._with(weakened(_filled(x, x.padded, value), x.weak_type))
    words = _filled(x, jax.random.key_data(x.padded), value)
    return x._with(jax.random.wrap_key_data(words, impl=jax.random.key_impl(x.padded)))


def _filled(x: ShardArray, padded: jax.Array, value: Any) -> jax.Array:
    unused = {dim: p.rows().ravel() < 0 for dim, p in x._static_layout.sharded.items()}
    if not any(rows.any() for rows in unused.values()):
        return padded
    blocks = []
    for shard in padded.addressable_shards:
        block = np.array(shard.data)
        for dim, rows in unused.items():
            where = (slice(None),) * dim + (rows[shard.index[dim]],)
            block[where] = worst(padded.dtype) if value is None else value
        blocks.append(jax.device_put(block, shard.data.sharding))
    return jax.make_array_from_single_device_arrays(padded.shape, padded.sharding, blocks)


def worst(dtype: Any) -> Any:
    """The default poison of a dtype."""
    if dtype == np.bool_:
        return True
    if jnp.issubdtype(dtype, np.integer):
        return jnp.iinfo(dtype).max
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(np.nan, np.nan)
    # The narrowest floats have no NaN.
    return np.nan if np.isnan(np.float32(np.nan).astype(dtype)) else jnp.finfo(dtype).max
