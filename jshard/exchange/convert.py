"""Takes a padded array from one layout to another, by the cheapest exchanges that do it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.exchange import regroup
from jshard.exchange.local import (
    counted_once,
    local_mask,
    on_shards,
    per_row,
    rows_from,
    shifted,
    where_rows,
)
from jshard.exchange.reduce import all_reduce
from jshard.exchange.stretches import move
from jshard.exchange.window import assemble, moved_by, repartition
from jshard.layout import Layout, Merged, Partition, balanced_sizes
from jshard.layout.layout import shard_count
from jshard.layout.merged import Joined, Part, around_split, merge

Placed = tuple[jax.Array, Layout]


def _through_key_data(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Lets a function of a padded array and its layouts take PRNG keys, as their words."""

    @functools.wraps(fn)
    def wrapper(padded: jax.Array, *args: Any) -> jax.Array:
        if not jnp.issubdtype(padded.dtype, jax.dtypes.prng_key):
            return fn(padded, *args)
        longer = [Layout(a.mesh, (*a.partitions, None)) if type(a) is Layout else a for a in args]
        words = fn(jax.random.key_data(padded), *longer)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(padded))

    return wrapper


@_through_key_data
def fill_padding(padded: jax.Array, layout: Layout, fill: Any) -> jax.Array:
    """The array with ``fill`` in all its padding."""
    for dim, partition in layout.sharded.items():
        if partition.has_padding:
            padded = where_rows(per_row(local_mask, partition), dim, padded, fill)
    return padded


def gathered_dims(old: Layout, new: Layout) -> list[int]:
    """The dims that lose a mesh axis which no other dim takes up, so that blocks grow.

    They do not for one row, or for rows taken from one shard, as in ``x[:3]``.
    """
    return [
        dim
        for dim, p in old.sharded.items()
        if any(a not in new.axes and old.mesh.shape[a] > 1 for a in p.axes)
        and (p.is_dynamic or p.length > (p.capacity if p.derived else 1))
    ]


@_through_key_data
def convert(padded: jax.Array, old: Layout, new: Layout, by_sum: bool = False) -> jax.Array:
    """The same logical array in layout ``new``. Its padding may hold anything.

    A dim becomes whole by an all-gather, or ``by_sum`` as the sum of every shard's rows in place.
    """
    layout, new = old.declared(), new.declared()
    if layout.partial != new.partial:
        padded, layout = _resolve(padded, layout, new)
    for dim, p in layout.sharded.items():
        if isinstance(p, Merged) and p != (wanted := new.partitions[dim]):
            if p.is_dynamic:
                padded, layout = _change(padded, layout, dim, p.balanced().declared())
            else:
                padded, layout = _make_contiguous(padded, layout, dim, wanted)
    # Splitting first makes every later exchange smaller.
    for dim, p in new.sharded.items():
        if not layout.partitions[dim] and not set(p.axes) & set(layout.axes):
            padded, layout = _change(padded, layout, dim, p)
    for dim, p in new.sharded.items():
        while source := _holder(layout, p.axes, dim):
            padded, layout = _move_axes(padded, layout, *source, dim, p)
    for dim, wanted in sorted(enumerate(new.partitions), key=lambda item: item[1] is None):
        padded, layout = _change(padded, layout, dim, wanted, by_sum)
    if layout.partial == new.partial:
        return padded
    return on_shards(lambda block: counted_once(block, new.partial), [layout], new)(padded)


def _change(
    padded: jax.Array, layout: Layout, dim: int, new: Partition | None, by_sum: bool = False
) -> Placed:
    """Gives one dim a partition whose mesh axes no other dim holds."""
    old, out = layout.partitions[dim], layout.with_partitions({dim: new})
    if old == new:
        return padded, layout
    if new is None:
        return regroup.gather(padded, layout, dim, by_sum), out
    if old is None:
        return regroup.split(padded, layout, dim, new), out
    if old.same_boundaries(new):
        repad = functools.partial(shifted, dim=dim, shifts=[0], axes=(), rows=new.capacity)
        return on_shards(repad, [layout], out)(padded), out
    if old.is_dynamic or new.is_dynamic:
        return on_shards(lambda block: move(block, dim, old, new), [layout], out)(padded), out
    return repartition(padded, layout, dim, new), out


def _holder(layout: Layout, axes: Sequence[str], dim: int) -> tuple[int, tuple[str, ...]] | None:
    """Another dim that some of ``axes`` split, and which of them do."""
    for other, p in layout.sharded.items():
        if other != dim and (shared := tuple(a for a in p.axes if a in axes)):
            return other, shared
    return None


def _move_axes(
    padded: jax.Array,
    layout: Layout,
    source: int,
    axes: tuple[str, ...],
    target: int,
    wanted: Partition | None = None,
) -> Placed:
    """Moves mesh ``axes`` from one dim to another, straight into ``wanted`` where that can be."""
    old, coarse = layout.sharded[source], layout.partitions[target]
    if old.axes[-len(axes) :] != axes:
        order = (*(a for a in old.axes if a not in axes), *axes)
        last = Partition(order, balanced_sizes(old.length, old.shards))
        padded, layout = _change(padded, layout, source, last)
    group = shard_count(layout.mesh, axes)
    fine = regroup.subdivided(coarse, padded.shape[target], axes, group)
    if wanted and not isinstance(wanted, Merged) and wanted.axes == fine.axes:
        outer = regroup.coarsened(wanted, axes, group)
        if not (coarse and outer) or coarse.same_boundaries(outer):
            fine = wanted
    return regroup.all_to_all(padded, layout, source, target, fine)


def reshape_blocks(padded: jax.Array, old: Layout, new: Layout, shape: Sequence[int]) -> jax.Array:
    """Reshapes each block to that of an array with layout ``new`` and logical ``shape``."""
    return on_shards(lambda block: block.reshape(new.block_shape(shape)), [old], new)(padded)


def _replace_dims(padded: jax.Array, layout: Layout, dims: range, parts: Sequence[Part]) -> Placed:
    lengths, partitions = list(padded.shape[: len(layout.partitions)]), list(layout.partitions)
    lengths[dims.start : dims.stop], partitions[dims.start : dims.stop] = zip(*parts)
    out = Layout(layout.mesh, partitions, layout.partial)
    return reshape_blocks(padded, layout, out, lengths), out


def _make_contiguous(
    padded: jax.Array, layout: Layout, dim: int, wanted: Partition | None
) -> Placed:
    """Gives a merged dim consecutive rows on each shard."""
    old = layout.sharded[dim]
    assert isinstance(old, Merged)
    if isinstance(old, Joined):
        return _in_order(padded, layout, dim, old, wanted)
    length, (outer, _, _) = old.length, around_split(old)
    dims = range(dim, dim + len(old.parts))
    split = [dim + i for i, (_, p) in enumerate(old.parts) if p]
    # An all-to-all onto a first part that is shorter than the shard count would leave some idle.
    keeper = dim if outer >= old.shards else max(split, key=lambda d: old.parts[d - dim][0])
    padded, layout = _replace_dims(padded, layout, range(dim, dim + 1), old.parts)
    for source in split:
        if source != keeper:
            padded, layout = _move_axes(padded, layout, source, layout.sharded[source].axes, keeper)
    flat = merge([(n, layout.partitions[d]) for d, (n, _) in zip(dims, old.parts)])
    assert flat is not None
    padded, layout = _replace_dims(padded, layout, dims, [(length, flat.declared())])
    if not isinstance(flat, Merged):
        return padded, layout
    if not wanted or isinstance(wanted, Merged) or wanted.axes != flat.axes:
        wanted = Partition(flat.axes, balanced_sizes(length, flat.shards))
    return _change(padded, layout, dim, wanted)


def _in_order(
    padded: jax.Array, layout: Layout, dim: int, old: Joined, wanted: Partition | None
) -> Placed:
    usable = wanted and not isinstance(wanted, Merged) and wanted.axes == old.axes
    new = wanted if wanted and usable else old.balanced().declared()
    out = layout.with_partitions({dim: new})

    def local(block: jax.Array) -> jax.Array:
        parts = [
            (rows_from(block, dim, row, part.capacity), part, moved_by(new, -first))
            for row, first, part in old.places()
        ]
        return assemble(parts, dim, new)

    return on_shards(local, [layout], out)(padded), out


def _resolve(padded: jax.Array, layout: Layout, new: Layout) -> Placed:
    """Carries out every pending reduction, as a reduce-scatter where ``new`` allows one."""
    # Reductions of other kinds do not commute, and must go in their order.
    if len({"sum" if kind == "mean" else kind for kind in layout.partial.values()}) == 1:
        for dim, p in new.sharded.items():
            fits = not layout.partitions[dim] and not isinstance(p, Merged)
            if fits and set(p.axes) <= set(layout.partial):
                padded, layout = regroup.reduce_scatter(padded, layout, dim, p)
    kinds, out = dict(layout.partial), layout.with_partial(None)

    def local(block: jax.Array) -> jax.Array:
        if len(set(kinds.values())) == 1:
            return all_reduce(block, tuple(kinds), next(iter(kinds.values())))
        for axis, kind in reversed(kinds.items()):
            block = all_reduce(block, (axis,), kind)
        return block

    return (on_shards(local, [layout], out)(padded) if kinds else padded), out
