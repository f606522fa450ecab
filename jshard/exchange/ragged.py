"""Sends ranges of rows whose bounds are run-time data. Everything runs inside `on_shards`.

Shapes are static, so the ranges go a chunk at a time, in as many rounds as the longest takes.
A row travels once, straight to its place, and a shard's range for itself does not travel.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange import bits
from jshard.exchange.local import (
    all_offsets,
    all_sizes,
    local_mask,
    local_offset,
    shard_index,
    where_rows,
)
from jshard.exchange.reduce import from_owner
from jshard.exchange.ring import rotate
from jshard.exchange.scope import spanning
from jshard.exchange.window import assemble, moved_by
from jshard.layout import Partition
from jshard.layout.derived import ceil_div

# Evenly spread rows take this many rounds, which keeps the messages a small part of a block.
_ROUNDS = 8


class RowRanges(NamedTuple):
    """For each shard, ``counts`` rows of this shard's block from row ``starts`` on."""

    starts: jax.Array
    counts: jax.Array


def swap(x: jax.Array, axes: Sequence[str]) -> jax.Array:
    """Gives entry ``i`` of ``x`` to shard ``i``, and returns what each shard gave to this one."""
    return bits.moved(lambda x: lax.all_to_all(x, tuple(axes), 0, 0, tiled=True), x)


def chunk_rows(capacity: int, shards: int) -> int:
    """The rows of one message, for a block whose rows are spread over all shards at random."""
    mean = ceil_div(capacity, shards)
    most = min(mean + 5 * math.isqrt(mean), capacity)
    return max(ceil_div(most, _ROUNDS), min(most, 64))


def ragged_all_to_all(
    blocks: Sequence[jax.Array],
    leaving: RowRanges,
    arriving: RowRanges,
    into: Sequence[jax.Array],
    axes: Sequence[str],
    chunk: int,
    batch: Sequence[Hashable] = (),
) -> list[jax.Array]:
    """``into``, with its ``arriving`` rows of dim 0 taken from the ``leaving`` rows of ``blocks``.

    ``batch`` names any `jax.vmap` around it, whose elements then share their rounds.
    """
    me, capacity = shard_index(axes), len(into[0])
    row = lax.iota(np.int32, capacity) - arriving.starts[me]
    own = (row >= 0) & (row < arriving.counts[me])
    shift = leaving.starts[me] - arriving.starts[me]
    into = [where_rows(own, 0, rows_at(x, 0, shift, capacity), y) for x, y in zip(blocks, into)]
    counts = arriving.counts.at[me].set(0)

    def one_round(i: jax.Array, into: list[jax.Array]) -> list[jax.Array]:
        step = i * chunk + lax.iota(np.int32, chunk)[None]
        sources = leaving.starts[:, None] + step
        places = jnp.where(step < counts[:, None], arriving.starts[:, None] + step, capacity)
        messages = (swap(x.at[sources].get(mode="clip"), axes) for x in blocks)
        return [y.at[places].set(x, mode="drop") for x, y in zip(messages, into)]

    longest = lax.pmax(counts.max(), (*spanning(axes), *batch))
    return lax.fori_loop(np.int32(0), (longest + (chunk - 1)) // chunk, one_round, into)


def shift_rows(
    block: jax.Array, dim: int, held: Partition, new: Partition, shift: jax.Array | int = 0
) -> jax.Array:
    """The block of ``new`` whose global row ``r`` is row ``r + shift``, or zero if there is none.

    Either partition may have run-time sizes. Both are over the same mesh axes.
    """
    if jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
        words = shift_rows(jax.random.key_data(block), dim, held, new, shift)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(block))
    assert held.axes == new.axes, (held, new)
    rows, me = jnp.moveaxis(block, dim, 0), shard_index(held.axes)
    lows, firsts = jnp.asarray(all_offsets(held)), jnp.asarray(all_offsets(new)) + shift
    highs, ends = lows + all_sizes(held), firsts + all_sizes(new)
    leaving = _overlaps(lows[me], highs[me], firsts, ends)
    arriving = _overlaps(firsts[me], ends[me], lows, highs)
    into = jnp.zeros((new.capacity, *rows.shape[1:]), rows.dtype)
    chunk = chunk_rows(min(held.capacity, new.capacity), held.shards)
    (moved,) = ragged_all_to_all([rows], leaving, arriving, [into], held.axes, chunk)
    return jnp.moveaxis(moved, 0, dim)


def _overlaps(low: jax.Array, high: jax.Array, lows: jax.Array, highs: jax.Array) -> RowRanges:
    """Where the block with the global rows ``[low, high)`` meets each of some others."""
    starts = jnp.clip(lows, low, high)
    return RowRanges(starts - low, jnp.clip(highs, low, high) - starts)


def rows_at(block: jax.Array, dim: int, first: Any, count: int) -> jax.Array:
    """``count`` rows from row ``first`` on. Those outside the block are arbitrary."""
    return jnp.take(block, first + lax.iota(np.int32, count), axis=dim, mode="clip")


def broadcast_rows(
    block: jax.Array, dim: int, held: Partition, first: Any, count: int
) -> jax.Array:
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
