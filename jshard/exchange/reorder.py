"""Moves the rows of one dim between any two layouts. Everything runs inside `on_shards`.

This is the way that is always right: for compound layouts, run-time sizes, traced shifts and other
mesh axes. Rows rise within every block, so what a block has in common with a shard of a `Partition`
is one range of its positions, and both ends can work it out. No indices travel, and none are
stored. Shapes are static, so a range goes in messages of one size, as many as it takes::

    block = reorder(block, 0, held, new, start)  # This device's block of x[start:]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.bits import through_key_data
from jshard.exchange.local import (
    all_offsets,
    all_sizes,
    index_along,
    local_rows,
    rows_from,
    shard_index,
    shifted,
    take_rows,
    true_rows,
    where_rows,
)
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import permute, rotate_by
from jshard.layout import DimLayout, Partition
from jshard.layout.compound import Joined, Merged
from jshard.layout.derived import ceil_div

# NumPy's or JAX's, which take the same code.
Integers: TypeAlias = Any

# A block takes at least this many messages, which keeps them a small part of a device's memory.
_MESSAGES = 8
_LEAST_MESSAGE_BYTES, _LARGE_BLOCK_BYTES = 4096, 2**20


@through_key_data
def reorder(
    block: jax.Array,
    dim: int,
    old: DimLayout | None,
    new: DimLayout | None,
    shift: jax.Array | int = 0,
    into: jax.Array | None = None,
    *,
    stride: int = 1,
    within: tuple[Integers, Integers] | None = None,
    in_step: Sequence[str] = (),
) -> jax.Array:
    """This device's block of ``new``, whose row ``r`` is row ``r * stride + shift`` of ``old``.

    A shift needs ``new`` to be a partition, and an interleaved ``old`` to have all the rows that
    are taken. A stride, which is positive or -1, needs both to be partitions.
    Only the rows of ``old`` that lie ``within`` a range ``[lo, hi)`` are taken. Where there is no
    such row, it is that of ``into``, or else arbitrary. A whole dim has the layout ``None``.
    Devices along the mesh axes ``in_step`` may have other shifts.
    """
    if not old:
        count = (block if into is None else into).shape[dim]
        rows = (local_rows(new) if new else lax.iota(np.int32, count)) * stride + shift
        own = jnp.take(block, rows, dim, mode="clip")
        inside = (rows >= 0) & (rows < block.shape[dim])
        return own if into is None else where_rows(inside, dim, own, into)
    assert new
    if not (old.is_dynamic or new.is_dynamic) and max(old.length, new.length) >= 2**31:
        raise OverflowError(
            f"an int32 start cannot reach all of its {max(old.length, new.length)} rows; a roll "
            "by a traced shift has twice the rows of its operand"
        )
    if not (is_consecutive(old) or is_consecutive(new)):
        block, old = reorder(block, dim, old, old.balanced()), old.balanced()
    me, others = shard_index(old.axes), [axis for axis in new.axes if axis not in old.axes]
    in_order = is_consecutive(old) and is_consecutive(new)
    steps = np.arange(old.shards, dtype=np.int32)
    # The shard of `old` whose block each device has. For a reversal, they first change ends.
    owners, mine = (steps, me) if stride > 0 else (steps[::-1], old.shards - 1 - me)
    if stride < 0:
        block = permute(block, old.axes, list(enumerate(owners.tolist())))
    # XLA would make the block once for the loop, and again for the first copy. It would also store
    # the indices of that copy for every element, if another exchange had the same ones.
    block, mine = lax.optimization_barrier((block, mine))
    if in_order:
        # Most rows tend to stay, so those are copied in one pass.
        own, held = position(old, mine, rows := local_rows(new) * stride + shift)
        held &= (rows >= within[0]) & (rows < within[1]) if within else True
        into = where_rows(held, dim, take_rows(block, dim, own), 0 if into is None else into)
        if old.shards == 1:
            return into
    elif into is None:
        # Any values will do. XLA would make zeros early, and hold them until they are needed.
        into = shifted(block, dim, [0], (), new.capacity)

    # Entry [group, step, i] is about what shard i has for the device `step` further round its ring.
    # NumPy computes them where it can, so that the compiler knows the number of messages.
    xp = jnp if old.is_dynamic or new.is_dynamic or not isinstance(shift, int) else np
    peers = _shards_of_peers(old, new, others)[:, (steps[:, None] + steps) % old.shards]
    senders, receivers = (xp.asarray(x) for x in np.broadcast_arrays(owners, peers))
    taken = lambda span: xp.clip(span, *within) if within else span
    if is_consecutive(old):
        ranged, rows = new, _wanting(taken(_span(old, senders)) - shift, stride)
        starts, ends = position(new, receivers, rows)[0]
    else:
        ranged, rows = old, taken(_span(new, receivers) + shift)
        starts, ends = position(old, senders, rows)[0]
    counts = ends - starts
    width = _message_rows(old, new, block.nbytes // old.capacity, in_order)
    first_step = 1 if in_order else 0
    messages = xp.where(steps >= first_step, -(-counts.max((0, 2)) // width), 0)
    messages = all_reduce(messages, in_step, "max") if in_step else messages
    sent_by = xp.concatenate([np.zeros(1, np.int32), messages]).cumsum(dtype=np.int32)
    group = shard_index(others) if others else 0

    def send(i: jax.Array, into: jax.Array) -> jax.Array:
        step = (i >= sent_by[1:]).sum(dtype=np.int32)
        sender, done = (me - step) % old.shards, (i - _at(sent_by, step)) * width
        entry = lambda table, shard: _at(table, (group * old.shards + step) * old.shards + shard)
        # A message that would end beyond the block starts earlier, and repeats some rows.
        leaving, arriving = (
            lax.min(entry(starts, shard) + done, np.int32(ranged.capacity - width))
            for shard in (me, sender)
        )
        lane = lax.iota(np.int32, width)
        passed = arriving + lane - entry(starts, sender)
        true = (passed >= 0) & (passed < entry(counts, sender))
        if is_consecutive(old):
            rows = row_at(new, entry(receivers, me), leaving + lane)[0] * stride + shift
            rows -= _span(old, mine)[0]
            message = rotate_by(take_rows(block, dim, rows), old.axes, step)
            message = where_rows(true, dim, message, rows_from(into, dim, arriving, width))
            return lax.dynamic_update_slice_in_dim(into, message, arriving, dim)
        message = rotate_by(rows_from(block, dim, leaving, width), old.axes, step)
        rows, held = row_at(old, sender, arriving + lane)
        rows -= _span(new, shard_index(new.axes))[0] + shift
        places = jnp.where(true & held, rows, new.capacity)
        return index_along(dim, lambda x, at, rows: x.at[at].set(rows), into, places, message)

    return lax.fori_loop(np.int32(0), sent_by[-1], send, into)


def position(layout: DimLayout, shard: Integers, row: Integers) -> tuple[Integers, Integers]:
    """The position in a shard's block that parts the global rows below ``row`` from the others,
    and whether it holds ``row`` itself."""
    xp = row.__array_namespace__()
    if is_consecutive(layout):
        low, high = _span(layout, shard)
        return xp.clip(row, low, high) - low, (row >= low) & (row < high)
    place, held = xp.zeros_like(row), xp.ones_like(row, bool)
    if isinstance(layout, Joined):
        for start, first, piece in layout.places():
            at, here = position(piece, shard, row - first)
            place = xp.where(row >= first, start + at, place)
            held = xp.where(row >= first, here, held)
        return place, held
    assert isinstance(layout, Merged)
    stride = 1
    for i, (length, part) in reversed(list(enumerate(layout.parts))):
        row, digit = _last_digit(row, true_rows(part) if part else length, i)
        if part:
            shard, inner = _last_digit(shard, part.shards, True)
            digit, here = position(part, inner, digit)
            place, held = xp.where(here, place, 0), held & here
        place, stride = place + stride * digit, stride * (part.capacity if part else length)
    return place, held


def row_at(layout: DimLayout, shard: jax.Array, place: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The global row at a position of a shard's block, and whether it is a true row."""
    if isinstance(layout, Partition):
        return place + _at(all_offsets(layout), shard), place < _at(all_sizes(layout), shard)
    row, true = jnp.zeros_like(place), jnp.ones_like(place, bool)
    if isinstance(layout, Joined):
        for start, first, piece in layout.places():
            at, here = row_at(piece, shard, place - start)
            row = jnp.where(place >= start, first + at, row)
            true = jnp.where(place >= start, here, true)
        return row, true
    assert isinstance(layout, Merged)
    stride: Any = 1
    for i, (length, part) in reversed(list(enumerate(layout.parts))):
        place, digit = _last_digit(place, part.capacity if part else length, i)
        if part:
            shard, inner = _last_digit(shard, part.shards, True)
            digit, here = row_at(part, inner, digit)
            true &= here
        row, stride = row + stride * digit, stride * (true_rows(part) if part else length)
    return row, true


def _last_digit(number: Integers, base: Integers, has_more: int) -> tuple[Integers, Integers]:
    """``divmod`` of a number that is not negative. The leading digit takes all that is left."""
    if not has_more:
        return number, number
    if not isinstance(number, jax.Array):
        return divmod(number, max(base, 1))
    base = lax.max(jnp.asarray(base, np.int32), np.int32(1))
    return lax.div(number, base), lax.rem(number, base)


def _at(table: Integers, index: Integers) -> Integers:
    return index.__array_namespace__().take(table, index, mode="clip")


def is_consecutive(layout: DimLayout) -> bool:
    """Whether each block is one range of rows. A run-time dim merged with whole dims has that."""
    if isinstance(layout, Merged) and len(layout.parts) == 2 and not layout.parts[1][1]:
        return isinstance(layout.parts[0][1], Partition)
    return isinstance(layout, Partition)


def _span(partition: DimLayout, shard: Integers) -> Integers:
    """The first row of each ``shard``, stacked on the row after its last."""
    if isinstance(partition, Merged):
        return _span(partition.sharded[0], shard) * partition.parts[1][0]
    assert isinstance(partition, Partition)
    low, size = _at(all_offsets(partition), shard), _at(all_sizes(partition), shard)
    return low.__array_namespace__().stack([low, low + size])


def _wanting(span: Integers, stride: int) -> Integers:
    """The span of the numbers whose products with ``stride`` lie in ``span``."""
    if stride == -1:
        # -r lies in [low, high) just if r lies in [1 - high, 1 - low).
        return 1 - span[::-1]
    return span if stride == 1 else -(-span // stride)


def _message_rows(old: DimLayout, new: DimLayout, row_bytes: int, in_order: bool) -> int:
    """An even part of a block for each partner, and an eighth more, so that it seldom takes two."""
    most, partners = min(old.capacity, new.capacity), max(old.most_runs, new.most_runs)
    even = ceil_div(most, max(_MESSAGES, min(partners, old.shards)))
    if in_order and most * row_bytes >= _LARGE_BLOCK_BYTES:
        # A shift often moves a few rows, and takes a whole message for them. Where all rows move,
        # smaller messages are slower.
        even = ceil_div(even, 2)
    return min(max(even + even // 8, _LEAST_MESSAGE_BYTES // max(row_bytes, 1)), most)


def _shards_of_peers(old: DimLayout, new: DimLayout, others: Sequence[str]) -> np.ndarray:
    """The shard of ``new`` on each device, by its place along ``others`` and along ``old.axes``."""
    axes, sizes = [*others, *old.axes], jax.sharding.get_abstract_mesh().shape
    places = dict(zip(axes, np.indices([sizes[axis] for axis in axes])))
    shard = np.ravel_multi_index([places[a] for a in new.axes], [sizes[a] for a in new.axes])
    return np.reshape(shard, (-1, old.shards)).astype(np.int32)
