"""Moves the rows of one dim between any two layouts. Everything runs inside `on_shards`.

This is the way that is always right: for compound layouts, run-time sizes and other mesh axes.
A device sorts its rows by the shard that wants them, and sends each its range. Rows rise within
every block, so a receiver knows where each belongs, and no indices travel. For a block that holds
the rows [0, 1, 3, 4] and is to hold [0, 1, 2], that is [0, 1] for itself and [3, 4] for the next.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jshard.exchange.local import all_sizes, local_mask, local_rows, shard_index, true_rows
from jshard.exchange.ragged import RowRanges, chunk_rows, ragged_all_to_all
from jshard.exchange.scope import spanning
from jshard.layout import DimLayout, Partition
from jshard.layout.compound import Joined, Merged


def reorder(block: jax.Array, dim: int, old: DimLayout, new: DimLayout) -> jax.Array:
    """This device's block of ``new``, from its block of ``old``."""
    sent, leaving = _sorted_by_owner(old, new)
    received, arriving = _sorted_by_owner(new, old)
    peers = _shards_of_peers(old, new)
    leaving = RowRanges(leaving.starts[peers], leaving.counts[peers])
    rows = jnp.moveaxis(block, dim, 0).at[sent].get(mode="promise_in_bounds")
    empty = jnp.zeros((new.capacity, *rows.shape[1:]), rows.dtype)
    chunk = chunk_rows(min(old.capacity, new.capacity), old.shards)
    others = spanning(axis for axis in new.axes if axis not in old.axes)
    (rows,) = ragged_all_to_all([rows], leaving, arriving, [empty], old.axes, chunk, others)
    rows = empty.at[received].set(rows, mode="promise_in_bounds", unique_indices=True)
    return jnp.moveaxis(rows, 0, dim)


def owners(layout: DimLayout, rows: jax.Array) -> jax.Array:
    """The shard of ``layout`` that holds each of some global rows."""
    if isinstance(layout, Partition):
        ends = jnp.asarray(all_sizes(layout)).cumsum(dtype=np.int32)[:-1]
        return (rows[:, None] >= ends[None]).sum(1, dtype=np.int32)
    shard = jnp.zeros_like(rows)
    if isinstance(layout, Joined):
        for _, first, piece in layout.places():
            shard = jnp.where(rows >= first, owners(piece, rows - first), shard)
        return shard
    assert isinstance(layout, Merged)
    stride = 1
    for length, part in reversed(layout.parts):
        count = jnp.asarray(true_rows(part) if part else length, np.int32)
        rows, inner = jax.lax.div(rows, count), jax.lax.rem(rows, count)
        if part:
            shard, stride = shard + stride * owners(part, inner), stride * part.shards
    return shard


def _sorted_by_owner(ours: DimLayout, theirs: DimLayout) -> tuple[jax.Array, RowRanges]:
    """The positions of a block of ``ours`` by their shard in ``theirs``, and each one's range."""
    shard = jnp.where(local_mask(ours), owners(theirs, local_rows(ours)), np.int32(theirs.shards))
    positions, shards = jax.lax.iota(np.int32, ours.capacity), np.arange(theirs.shards + 1)
    if (theirs.shards + 1) * ours.capacity < 2**31:
        # One key for both takes half the memory, which counts where a row is a single element.
        keys = jax.lax.sort(shard * ours.capacity + positions, is_stable=False)
        order, firsts = jax.lax.rem(keys, np.int32(ours.capacity)), shards * ours.capacity
    else:
        (keys, order), firsts = jax.lax.sort_key_val(shard, positions, is_stable=True), shards
    bounds = jnp.searchsorted(keys, firsts.astype(np.int32), method="scan").astype(np.int32)
    return order, RowRanges(bounds[:-1], jnp.diff(bounds))


def _shards_of_peers(old: DimLayout, new: DimLayout) -> jax.Array:
    """The shard of ``new`` on each device that differs from this one only along ``old.axes``."""
    sizes = jax.sharding.get_abstract_mesh().shape
    places = np.indices([sizes[axis] for axis in old.axes], np.int32).reshape(len(old.axes), -1)
    shard = jnp.zeros(old.shards, np.int32)
    for axis in new.axes:
        place = places[old.axes.index(axis)] if axis in old.axes else shard_index([axis])
        shard = shard * sizes[axis] + place
    return shard
