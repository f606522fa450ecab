"""Neighborhood attention on padded arrays: fetch the halo, then run the local kernel."""

from collections.abc import Sequence

import jax

from jshard.exchange import window as exchange
from jshard.exchange.local import fill_block, local_offset, local_size, on_shards, pick
from jshard.exchange.reduce import all_reduce
from jshard.layout import Compound, Layout, Partition
from jshard.ops.attention.operands import Index
from jshard.ops.derivatives import Arrays, Passes, Types, primal_of
from jshard.ops.neighborhood import passes
from jshard.ops.neighborhood.local import NeighborhoodOptions
from jshard.ops.neighborhood.tiling import BlockRange
from jshard.ops.neighborhood.window import Neighborhood
from jshard.ops.typed_splits import Layouts, with_typed_splits

_WITH_HALO = ("key", "value", "key_mask")


def _halo(window: Neighborhood, partition: Partition) -> exchange.Window:
    intervals = tuple(window.reach(*interval) for interval in partition.intervals)
    return exchange.Window(intervals, max(hi - lo for lo, hi in intervals), window.periodic)


def run(
    arrays: Arrays,
    outputs: Sequence[str],
    layouts: Layouts,
    types: Types,
    spec: NeighborhoodOptions,
) -> Arrays:
    """The `outputs` of the forward, tangent or backward pass, from aligned padded arrays.

    `layouts` covers the arrays and the outputs. `types` has the logical types of query and key.
    """
    arrays = {name: x for name, x in arrays.items() if name != "out"}
    factors = {name: passes.factors(name, types["query"].ndim, spec) for name in layouts}
    layouts = with_typed_splits(layouts, types, factors, passes.WHOLE)
    out_layouts = {name: layouts[name] for name in outputs}
    layouts = {name: layouts[name] for name in arrays}
    query, dtype = layouts["query"], arrays["query"].dtype
    batch_rank = len(query.partitions) - len(spec.windows) - 3
    spatial = dict(enumerate(spec.windows, batch_rank))
    halos = {d: _halo(w, query.sharded[d]) for d, w in spatial.items() if d in query.sharded}
    widened = {dim: halo.partition(query.sharded[dim].axes) for dim, halo in halos.items()}

    for name in [n for n in arrays if primal_of(n) in _WITH_HALO]:
        for dim, halo in halos.items():
            arrays[name], layouts[name] = exchange.fetch(arrays[name], layouts[name], dim, halo)
    block_layouts = {
        name: layout.with_partitions(widened) if primal_of(name) in _WITH_HALO else layout
        for name, layout in out_layouts.items()
    }

    def extent(dim: int) -> BlockRange:
        held, starts = query.sharded[dim], [lo for lo, _ in halos[dim].intervals]
        return BlockRange(
            spatial[dim], local_offset(held), local_size(held), pick(starts, held.axes)
        )

    def on_blocks(blocks: Arrays) -> Arrays:
        batch_sizes = [_true_entries(p) for p in query.partitions[:batch_rank]]
        extents = [extent(dim) if dim in halos else None for dim in spatial]
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            if "d_out" in blocks:
                blocks = _zero_summed_padding(blocks, query, spec)
            results = passes.run(blocks, outputs, spec, batch_sizes, extents)
        # Devices that hold the same key, additional key or bias each have a part of its cotangent.
        return {
            name: all_reduce(results[name], [a for a in query.axes if a not in layout.axes])
            for name, layout in block_layouts.items()
        }

    results = on_shards(on_blocks, [layouts], block_layouts)(arrays)
    results = {name: x.astype(dtype) for name, x in results.items()}
    for name in [n for n in results if primal_of(n) in _WITH_HALO]:
        layout = block_layouts[name]
        for dim, halo in reversed(halos.items()):
            owners = out_layouts[name].sharded[dim]
            results[name], layout = exchange.fold(results[name], layout, dim, halo, owners)
    return results


def _true_entries(batch: Partition | None) -> Index | None:
    """None has every entry computed, which a merged dim needs: its padding is not at the end."""
    return None if batch is None or isinstance(batch, Compound) else local_size(batch)


def _zero_summed_padding(blocks: Arrays, query: Layout, spec: NeighborhoodOptions) -> Arrays:
    """Padding that is computed must not hold NaN if a cotangent sums over it.

    That of a key sums over its query heads, and that of the bias over the last batch dim.
    """
    ndim = len(query.partitions)
    names = passes.factors("query", ndim, spec)
    summed, batch = {"group": query.partitions[-2]}, ndim - len(spec.windows) - 4
    if "relative_bias" in blocks and isinstance(query.partitions[batch], Compound):
        summed[names[batch]] = query.partitions[batch]
    return {
        name: fill_block(
            x, Layout(query.mesh, [*map(summed.get, passes.factors(name, ndim, spec))])
        )
        for name, x in blocks.items()
    }


def _results(types: Types, *, spec: NeighborhoodOptions) -> Types:
    query = types["query"]
    shape = (*query.shape[:-1], types["value"].shape[-1])
    return {"out": query.update(shape=shape, weak_type=False)}


PASSES = Passes("neighborhood", results=_results, run=run)
