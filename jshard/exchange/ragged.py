"""Moves ranges of rows whose bounds are run-time data. Everything runs inside `on_shards`.

Shapes are static, so a range travels in messages of one size, as many as it takes. Each row goes
once, straight to its place. `ragged_all_to_all` is for rows that go everywhere, as in a sort.
`shift_rows` is for rows that keep their order, as in a slice, where a shard has few partners::

    block = shift_rows(block, 0, held, new, start)  # This device's block of x[start:]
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
    local_offset,
    local_size,
    shard_index,
    where_rows,
)
from jshard.exchange.reduce import from_owner
from jshard.exchange.ring import rotate, rotate_by
from jshard.exchange.scope import spanning
from jshard.exchange.window import assemble, moved_by
from jshard.layout import Partition
from jshard.layout.derived import ceil_div

# Evenly spread rows take this many rounds, which keeps the messages a small part of a block.
_ROUNDS = 8
_LEAST_MESSAGE_BYTES = 4096
# XLA's CPU compiler builds a kernel for each peer of an all-to-all, which is slow beyond this.
_CPU_PEERS = 32


class RowRanges(NamedTuple):
    """For each shard, ``counts`` rows of this shard's block from row ``starts`` on."""

    starts: jax.Array
    counts: jax.Array


def swap(x: jax.Array, axes: Sequence[str]) -> jax.Array:
    """Gives entry ``i`` of ``x`` to shard ``i``, and returns what each shard gave to this one."""

    def at_once(x: jax.Array) -> jax.Array:
        return bits.moved(lambda x: lax.all_to_all(x, tuple(axes), 0, 0, tiled=True), x)

    def in_log_steps(x: jax.Array) -> jax.Array:
        shards, steps = len(x), (len(x) - 1).bit_length()
        me, modulo = shard_index(axes), lambda i: lax.rem(i, np.int32(shards))
        take = lambda x, rows: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        # Entry k is to go k shards on. Each step moves those in whose k the next bit is set.
        x = take(x, modulo(me + lax.iota(np.int32, 1 << steps)))
        for step in range(steps):
            staying, going = (lax.slice_in_dim(x, bit, None, 2) for bit in (0, 1))
            x = lax.concatenate([staying, rotate(going, axes, 1 << step)], 0)
        return take(x, modulo(me + shards - lax.iota(np.int32, shards)))

    if len(x) <= _CPU_PEERS:
        return at_once(x)
    return lax.platform_dependent(x, cpu=in_log_steps, default=at_once)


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
    block: jax.Array,
    dim: int,
    held: Partition,
    new: Partition,
    shift: jax.Array | int = 0,
    into: jax.Array | None = None,
) -> jax.Array:
    """The block of ``new`` whose global row ``r`` is row ``r + shift`` of ``held``.

    Where there is no such row, it is that of ``into``, or zero. Partitions with run-time sizes
    must be over the same mesh axes.
    """
    if jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
        rest = None if into is None else jax.random.key_data(into)
        words = shift_rows(jax.random.key_data(block), dim, held, new, shift, rest)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(block))
    if not (held.is_dynamic or new.is_dynamic) and max(held.length, new.length) >= 2**31:
        raise OverflowError(
            f"an int32 start cannot reach all of its {max(held.length, new.length)} rows; a roll "
            "by a traced shift has twice the rows of its operand"
        )
    if held.axes != new.axes:
        old, held = held, new.balanced(held.length)
        block = assemble([(block, old, moved_by(held, 0))], dim, held)
    me, shards = shard_index(new.axes), lax.iota(np.int32, new.shards)
    lows, firsts = jnp.asarray(all_offsets(held)), jnp.asarray(all_offsets(new)) + shift
    # Entry [step, i] is the range that shard i has for the shard `step` further round the ring.
    peers = (shards[:, None] + shards[None]) % new.shards
    starts = jnp.maximum(lows[None], firsts[peers])
    ends = jnp.minimum((lows + all_sizes(held))[None], (firsts + all_sizes(new))[peers])
    counts = jnp.maximum(ends, starts) - starts
    row = lax.iota(np.int32, new.capacity) - (starts[0, me] - firsts[me])
    own = rows_at(block, dim, firsts[me] - lows[me], new.capacity)
    into = where_rows((row >= 0) & (row < counts[0, me]), dim, own, 0 if into is None else into)
    most, least = min(held.capacity, new.capacity), _LEAST_MESSAGE_BYTES * held.capacity
    width = min(max(ceil_div(most, _ROUNDS), least // max(block.nbytes, 1)), most)
    messages = jnp.where(shards > 0, -(-counts.max(1) // width), 0)
    sent_by = messages.cumsum(dtype=np.int32)

    def send(i: jax.Array, into: jax.Array) -> jax.Array:
        step = (sent_by <= i).sum(dtype=np.int32)
        done, sender = (i - sent_by[step - 1]) * width, (me - step) % new.shards
        rows = rows_at(block, dim, starts[step, me] - lows[me] + done, width)
        lane = done + lax.iota(np.int32, width)
        places = starts[step, sender] - firsts[me] + lane
        places = jnp.where(lane < counts[step, sender], places, new.capacity)
        return into.at[(*[slice(None)] * dim, places)].set(rotate_by(rows, new.axes, step))

    return lax.fori_loop(np.int32(0), sent_by[-1], send, into) if new.shards > 1 else into


def rows_at(block: jax.Array, dim: int, first: Any, count: int) -> jax.Array:
    """``count`` rows from row ``first`` on. Those outside the block are arbitrary."""
    return jnp.take(block, first + lax.iota(np.int32, count), axis=dim, mode="clip")


def broadcast_rows(
    block: jax.Array, dim: int, held: Partition, first: Any, count: int
) -> jax.Array:
    """The ``count`` global rows from ``first`` on, on every shard."""
    first = first - local_offset(held)
    rows = first + lax.iota(np.int32, count)
    own = (rows >= 0) & (rows < local_size(held))
    taken = rows_at(block, dim, first, count)
    return from_owner(taken, lax.broadcast_in_dim(own, taken.shape, (dim,)), held.axes)
