"""Moves rows by a distance that is known only at run time. Everything runs inside `on_shards`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask, local_offset
from jshard.exchange.reduce import from_owner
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
    taken = rows_at(block, dim, first, count)
    return from_owner(taken, lax.broadcast_in_dim(own, taken.shape, (dim,)), held.axes)


def slide(block: jax.Array, dim: int, held: Partition, new: Partition, shift: Any) -> jax.Array:
    """The block of ``new`` whose global row ``r`` is row ``r + shift``, wherever that exists.

    The rows are packed evenly and turned round the ring by each bit of the shift in turn, so a
    device sends about ``log2(shards)`` blocks.
    """
    if isinstance(shift, int):
        return assemble([(block, held, moved_by(new, shift))], dim, new)
    if (length := max(held.length, new.length)) > np.iinfo(np.int32).max:
        raise OverflowError(
            f"an int32 start cannot reach all of its {length} rows; a roll by a traced shift has "
            "twice the rows of its operand"
        )
    rows = ceil_div(length, new.shards)
    packed = Partition(new.axes, [rows] * new.shards)
    block = assemble([(block, held, moved_by(packed, 0))], dim, packed)
    turns, rest = jnp.divmod(shift, rows)
    turns %= new.shards
    for bit in range((new.shards - 1).bit_length()):
        block = jnp.where(turns >> bit & 1, rotate(block, new.axes, -(1 << bit)), block)
    both = jnp.concatenate([block, rotate(block, new.axes, -1)], dim)
    block = lax.dynamic_slice_in_dim(both, rest, rows, dim)
    return assemble([(block, packed, moved_by(new, 0))], dim, new)
