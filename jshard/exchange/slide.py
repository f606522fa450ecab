"""Moves rows by a distance that is known only at run time. Everything runs inside `on_shards`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask, local_offset, where_rows
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import rotate
from jshard.exchange.window import assemble, moved_by
from jshard.layout import Partition
from jshard.layout.derived import ceil_div


def rows_at(block: jax.Array, dim: int, first: Any, count: int) -> jax.Array:
    """``count`` rows from row ``first`` on. Those outside the block are arbitrary."""
    return jnp.take(block, first + lax.iota(np.int32, count), axis=dim, mode="clip")


def share(block: jax.Array, dim: int, held: Partition, first: Any, count: int) -> jax.Array:
    """The ``count`` global rows from ``first`` on, on every shard."""
    first = first - local_offset(held)
    rows = first + lax.iota(np.int32, count)
    own = (rows >= 0) & (rows < local_mask(held).sum())
    return all_reduce(where_rows(own, dim, rows_at(block, dim, first, count), 0), held.axes)


def slide(block: jax.Array, dim: int, held: Partition, new: Partition, shift: Any) -> jax.Array:
    """The block of ``new`` whose global row ``r`` is row ``r + shift``, wherever that exists.

    The rows are packed evenly and turned round the ring by each bit of the shift in turn, so a
    device sends about ``log2(shards)`` blocks.
    """
    if isinstance(shift, int):
        return assemble([(block, held, moved_by(new, shift))], dim, new)
    rows = ceil_div(max(held.length, new.length), new.shards)
    packed = Partition(new.axes, [rows] * new.shards)
    block = assemble([(block, held, moved_by(packed, 0))], dim, packed)
    turns, rest = jnp.divmod(shift % packed.length, rows)
    for bit in range((new.shards - 1).bit_length()):
        block = jnp.where(turns >> bit & 1, rotate(block, new.axes, -(1 << bit)), block)
    both = jnp.concatenate([block, rotate(block, new.axes, -1)], dim)
    block = lax.dynamic_slice_in_dim(both, rest, rows, dim)
    return assemble([(block, packed, moved_by(new, 0))], dim, new)
