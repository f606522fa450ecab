"""Takes a padded array from one layout to another, by the cheapest exchanges that do it.

Mesh axes change dims by all-to-all, between partitions of consecutive rows. Within one dim,
`_change` tries the cheap ways, each of which states what it accepts, and leaves all other pairs
of layouts to `jshard.exchange.reorder`. From the sizes (3, 1) to (2, 2), one row travels::

    padded = convert(padded, old, old.with_partitions({0: Partition("x", (2, 2))}))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jshard.exchange import regroup
from jshard.exchange.bits import through_key_data
from jshard.exchange.local import counted_once, local_mask, on_shards, per_row, shifted, where_rows
from jshard.exchange.reduce import all_reduce
from jshard.exchange.reorder import reorder
from jshard.exchange.window import MOST_RUNS, repartition
from jshard.layout import Compound, DimLayout, Layout, Partition, balanced_sizes
from jshard.layout.compound import Part, merge
from jshard.layout.layout import shard_count
from jshard.layout.reshaping import common_parts

Placed = tuple[jax.Array, Layout]


@through_key_data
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


@through_key_data
def convert(padded: jax.Array, old: Layout, new: Layout, by_sum: bool = False) -> jax.Array:
    """The same logical array in layout ``new``. Its padding may hold anything.

    A dim becomes whole by an all-gather, or ``by_sum`` as the sum of every shard's rows in place.
    """
    layout, new = old.declared(), new.declared()
    if layout.partial != new.partial:
        padded, layout = _resolve(padded, layout, new)
    for dim, p in layout.sharded.items():
        if isinstance(p, Compound) and _trades_axes(layout, new, dim):
            padded, layout = _change(padded, layout, dim, p.balanced().declared())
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


def _trades_axes(old: Layout, new: Layout, dim: int) -> bool:
    """Whether ``dim`` becomes whole, or gives mesh axes to another dim, or takes some from one."""
    wanted = new.partitions[dim]
    return not wanted or bool(
        _holder(old, wanted.axes, dim) or _holder(new, old.sharded[dim].axes, dim)
    )


def _change(
    padded: jax.Array, layout: Layout, dim: int, new: DimLayout | None, by_sum: bool = False
) -> Placed:
    """Gives one dim a layout whose mesh axes no other dim holds."""
    old, out = layout.partitions[dim], layout.with_partitions({dim: new})

    def locally(fn: Callable[[jax.Array], jax.Array]) -> Placed:
        return on_shards(fn, [layout], out)(padded), out

    if old == new:
        return padded, layout
    if new is None:
        return regroup.gather(padded, layout, dim, by_sum), out
    if old is None:
        return regroup.split(padded, layout, dim, new), out
    static = not (old.is_dynamic or new.is_dynamic)
    if isinstance(old, Partition) and old.same_boundaries(new):
        return locally(lambda block: shifted(block, dim, [0], (), new.capacity))
    if static and (parts := common_parts(old, new)):
        return _by_parts(padded, layout, dim, *parts)
    # The general way counts rows in int32.
    if static and (max(old.most_runs, new.most_runs) <= MOST_RUNS or old.length >= 2**31):
        return repartition(padded, layout, dim, new), out
    return locally(lambda block: reorder(block, dim, old, new))


def _by_parts(
    padded: jax.Array, layout: Layout, dim: int, old: Sequence[Part], new: Sequence[Part]
) -> Placed:
    """Converts a dim as the several dims that it was merged from."""

    def unmerged(parts: Sequence[Part]) -> Layout:
        before, after = layout.partitions[:dim], layout.partitions[dim + 1 :]
        return Layout(layout.mesh, [*before, *(p for _, p in parts), *after], layout.partial)

    flat = padded.shape
    shape = [*flat[:dim], *(n for n, _ in old), *flat[dim + 1 :]]
    padded = reshape_blocks(padded, layout, unmerged(old), shape)
    padded = convert(padded, unmerged(old), unmerged(new))
    out = layout.with_partitions({dim: merge(new)}).declared()
    shape = [*flat[:dim], math.prod(n for n, _ in new), *flat[dim + 1 :]]
    return reshape_blocks(padded, unmerged(new), out, shape), out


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
    wanted: DimLayout | None = None,
) -> Placed:
    """Moves mesh ``axes`` from one dim to another, straight into ``wanted`` where that can be."""
    old, coarse = layout.sharded[source], layout.partitions[target]
    if old.axes[-len(axes) :] != axes:
        order = (*(a for a in old.axes if a not in axes), *axes)
        last = Partition(order, balanced_sizes(old.length, old.shards))
        padded, layout = _change(padded, layout, source, last)
    group = shard_count(layout.mesh, axes)
    fine = regroup.subdivided(coarse, padded.shape[target], axes, group)
    if isinstance(wanted, Partition) and wanted.axes == fine.axes:
        outer = regroup.coarsened(wanted, axes, group)
        if not (coarse and outer) or coarse.same_boundaries(outer):
            fine = wanted
    return regroup.all_to_all(padded, layout, source, target, fine)


def reshape_blocks(padded: jax.Array, old: Layout, new: Layout, shape: Sequence[int]) -> jax.Array:
    """Reshapes each block to that of an array with layout ``new`` and logical ``shape``."""
    return on_shards(lambda block: block.reshape(new.block_shape(shape)), [old], new)(padded)


def _resolve(padded: jax.Array, layout: Layout, new: Layout) -> Placed:
    """Carries out every pending reduction, as a reduce-scatter where ``new`` allows one."""
    # Reductions of other kinds do not commute, and must go in their order.
    if len({"sum" if kind == "mean" else kind for kind in layout.partial.values()}) == 1:
        for dim, p in new.sharded.items():
            fits = not layout.partitions[dim] and isinstance(p, Partition)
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
