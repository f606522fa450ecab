"""Runs neighborhood attention on padded arrays. It fetches the halo, and runs the local kernel.

For a window of 3 rows and the sizes (5, 3), the shards need the keys `[0, 6)` and `[4, 8)`. In the
backward pass, the gradients of the halo's rows are added to their owners'.
"""

from collections.abc import Sequence

from jshard.exchange.local import fill_block, local_offset, local_size, pick
from jshard.exchange.reduce import all_reduce
from jshard.exchange.window import Window
from jshard.layout import Compound, Layout, Partition
from jshard.ops.derivatives import Arrays, Passes, Types, primal_of
from jshard.ops.neighborhood import local
from jshard.ops.neighborhood.local import NeighborhoodOptions
from jshard.ops.neighborhood.tiling import BlockRange
from jshard.ops.neighborhood.window import Neighborhood
from jshard.ops.padded import Layouts, on_blocks_with_halos, with_typed_splits

_WITH_HALO = ("key", "value", "key_mask")
WHOLE = ("dim", "value dim", "additional keys", "offset 0", "offset 1", "offset 2")


def factors(name: str, query_ndim: int, options: NeighborhoodOptions) -> list[str]:
    """The factor of each dim of a named operand, result or derivative."""
    spatial = [f"spatial {i}" for i in range(len(options.windows))]
    batch = [f"batch {i}" for i in range(query_ndim - len(spatial) - 3)]
    grid, offsets = batch + spatial, [f"offset {i}" for i in range(len(spatial))]
    return {
        "query": [*grid, "heads", "group", "dim"],
        "out": [*grid, "heads", "group", "value dim"],
        "key": [*grid, "heads", "dim"],
        "value": [*grid, "heads", "value dim"],
        "additional_keys": [*batch, "additional keys", "heads", "dim"],
        "additional_values": [*batch, "additional keys", "heads", "value dim"],
        "relative_bias": [*batch[:-1], "heads", "group", *offsets],
        "key_mask": grid,
    }[primal_of(name)]


def _halo(window: Neighborhood, partition: Partition) -> Window:
    intervals = tuple(window.reach(*interval) for interval in partition.intervals)
    return Window(intervals, max(hi - lo for lo, hi in intervals), window.periodic)


def run(
    arrays: Arrays,
    outputs: Sequence[str],
    layouts: Layouts,
    types: Types,
    options: NeighborhoodOptions,
) -> Arrays:
    """The `outputs` of the forward, tangent or backward pass, from aligned padded arrays.

    `layouts` and the logical `types` cover the arrays and the outputs.
    """
    arrays = {name: x for name, x in arrays.items() if name != "out"}
    dims = {name: factors(name, types["query"].ndim, options) for name in layouts}
    layouts = with_typed_splits(layouts, types, dims, WHOLE)
    query = layouts["query"]
    batch = query.partitions[: -len(options.windows) - 3]
    spatial = dict(enumerate(options.windows, len(batch)))
    halos = {d: _halo(w, query.sharded[d]) for d, w in spatial.items() if d in query.sharded}
    # Padding that is computed must not hold NaN if a cotangent sums over it. That of a key sums
    # over its query heads, and that of the bias over the last batch dim.
    summed = {"group": query.partitions[-2]}
    if "relative_bias" in arrays and isinstance(batch[-1], Compound):
        summed[dims["query"][len(batch) - 1]] = batch[-1]

    def extent(dim: int) -> BlockRange:
        held, starts = query.sharded[dim], [lo for lo, _ in halos[dim].intervals]
        return BlockRange(
            spatial[dim], local_offset(held), local_size(held), pick(starts, held.axes)
        )

    def on_blocks(blocks: Arrays) -> Arrays:
        # Every entry of a merged dim is computed, since its padding is not at the end.
        sizes = [None if p is None or isinstance(p, Compound) else local_size(p) for p in batch]
        for name, x in blocks.items() if "d_out" in blocks else ():
            blocks[name] = fill_block(x, Layout(query.mesh, [*map(summed.get, dims[name])]))
        extents = [extent(dim) if dim in halos else None for dim in spatial]
        results = local.run(blocks, outputs, options, sizes, extents)
        for name, x in results.items():
            # Devices that hold the same key or bias each have a part of its cotangent.
            sharing = [axis for axis in query.axes if axis not in layouts[name].axes]
            results[name] = all_reduce(x, sharing).astype(types[name].dtype)
        return results

    widened = {name: halos for name in layouts if primal_of(name) in _WITH_HALO}
    return on_blocks_with_halos(on_blocks, arrays, outputs, layouts, widened)


def _results(types: Types) -> Types:
    query = types["query"]
    shape = (*query.shape[:-1], types["value"].shape[-1])
    return {"out": query.update(shape=shape, weak_type=False)}


PASSES = Passes("neighborhood", results=_results, run=run)
