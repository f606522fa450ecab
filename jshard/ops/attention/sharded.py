"""Runs attention on padded arrays. It chooses a halo or the ring, and runs a pass on each device.

With 4 shards of 100 rows and a window of 3 keys to each side, shard 1 fetches a halo and then holds
the keys 97 to 202. With no window, all the keys go round the ring.
"""

from collections.abc import Sequence

from jshard.exchange.window import Window
from jshard.layout import Partition
from jshard.ops.attention import passes
from jshard.ops.attention.operands import AttentionOptions, dims_of, varying_dims
from jshard.ops.attention.work_split import Division
from jshard.ops.derivatives import Arrays, Types
from jshard.ops.padded import Layouts, on_blocks_with_halos, with_typed_splits

# Smaller blocks gain less from sharing out a causal mask's work than the trade costs.
_LEAST_TO_FOLD = 512


def run(
    arrays: Arrays,
    outputs: Sequence[str],
    layouts: Layouts,
    types: Types,
    options: AttentionOptions,
) -> Arrays:
    """The padded `outputs` of the pass that gives them.

    `layouts` and the logical `types` cover both the aligned `arrays` and the outputs.
    """
    factors = {name: varying_dims(name, t.shape) for name, t in types.items()}
    layouts = with_typed_splits(layouts, types, factors, ("d",), ring=("t", "s"))
    dims = {name: dims_of(name, t.ndim) for name, t in types.items()}
    partitions = {dims[name][d]: p for name, x in layouts.items() for d, p in x.sharded.items()}
    split = {name: frozenset(dims[name][d] for d in x.sharded) for name, x in layouts.items()}
    # The passes make these for themselves, with a row for each query.
    split |= dict.fromkeys(("mean", "moments", "moments_cotangent"), split["total"])
    halo = _halo(partitions.get("t"), partitions.get("s"), options)
    widened = {n: {dims[n].index("s"): halo} for n in layouts if halo and "s" in split[n]}
    folded = _folds(partitions.get("t"), partitions.get("s"), types, options)
    how = Division(partitions, split, halo and halo.intervals, folded)

    def on_blocks(blocks: Arrays) -> Arrays:
        results = passes.run(blocks, outputs, how, options)
        return {n: x if n in widened else x.astype(types[n].dtype) for n, x in results.items()}

    results = on_blocks_with_halos(on_blocks, arrays, outputs, layouts, widened)
    return {name: x.astype(types[name].dtype) for name, x in results.items()}


def _folds(
    queries: Partition | None, keys: Partition | None, types: Types, options: AttentionOptions
) -> bool:
    """Whether to share out a causal mask's work. That would move half of a dense bias or mask."""
    if not (queries and keys) or options.before is not None or options.after is None:
        return False
    dense = any({"t", "s"} <= set(varying_dims(name, t.shape)) for name, t in types.items())
    large = min(queries.capacity, keys.capacity) >= _LEAST_TO_FOLD
    return large and not dense and queries.axes == keys.axes and queries.shards > 1


def _halo(
    queries: Partition | None, keys: Partition | None, options: AttentionOptions
) -> Window | None:
    """The keys in reach of each shard's queries, unless the ring would hold far fewer at once."""
    if not (queries and keys) or options.before is None or options.after is None:
        return None
    if queries.is_dynamic or keys.is_dynamic or queries.axes != keys.axes:
        return None
    intervals = []
    for first, end in queries.intervals:
        lo, hi = max(first - options.before, 0), min(end + options.after, keys.length)
        intervals.append((lo, hi) if first < end and lo < hi else (0, 0))
    width = max(1, *(hi - lo for lo, hi in intervals))
    if width > max(3 * queries.capacity, 3 * keys.capacity, keys.length // 2):
        return None
    return Window(tuple(intervals), width)
