"""Takes attention and neighborhood attention from padded arrays to each device's blocks.

This also splits the layouts wherever the query's type is split, and then runs ``attend`` on blocks
whose keys have a halo along dim 1::

    layouts = with_typed_splits(layouts, types, factors, whole=["features"])
    results = on_blocks_with_halos(attend, arrays, ["out"], layouts, {"key": {1: window}})
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from jshard.exchange.local import on_shards
from jshard.exchange.window import Window, fetch, fold
from jshard.layout import Layout, Partition, balanced_sizes
from jshard.layout.layout import entry_axes, shard_count
from jshard.ops.derivatives import Arrays, Types
from jshard.ops.primitive import default_promotion

Layouts = Mapping[str, Layout]


def with_typed_splits(
    layouts: Layouts,
    types: Types,
    factors: Mapping[str, Sequence[Hashable]],
    whole: Collection[Hashable],
    ring: Collection[Hashable] = (),
) -> Layouts:
    """``layouts``, each also split along the factors that the query's or key's type splits.

    Left to XLA, such a split, as of heads under tensor parallelism, would be gathered: a kernel's
    loop over tiles slices every dim.

    Args:
        factors: the factor of each dim of each array, or None where it broadcasts.
        whole: the factors that the kernel cannot split.
        ring: the factors that may share mesh axes, since the kernel moves them itself.
    """
    mesh = layouts["query"].mesh
    taken = {factors[name][d]: p for name, x in layouts.items() for d, p in x.sharded.items()}
    added: dict[Hashable, Partition] = {}
    for name in ("query", "key"):
        typed = types[name]
        for factor, length, entry in zip(factors[name], typed.shape, typed.sharding.spec):
            axes = entry_axes(entry)
            rivals = (p for other, p in taken.items() if factor not in ring or other not in ring)
            free = all(set(axes).isdisjoint(p.axes) for p in rivals)
            if axes and free and factor not in taken and factor not in whole:
                sizes = balanced_sizes(length, shard_count(mesh, axes))
                added[factor] = taken[factor] = Partition(axes, sizes)
    return {
        name: layout.adding(dict(enumerate(map(added.get, factors[name]))))
        for name, layout in layouts.items()
    }


def on_blocks_with_halos(
    fn: Callable[[Arrays], Arrays],
    arrays: Arrays,
    outputs: Sequence[str],
    layouts: Layouts,
    halos: Mapping[str, Mapping[int, Window]],
) -> Arrays:
    """``fn`` on each device's blocks, of which some have ``halos`` along some dims.

    The halo of an array is fetched first, and that of an output is added to its owners afterwards.
    """
    arrays, held = dict(arrays), dict(layouts)
    for name, windows in halos.items():
        for dim, window in windows.items():
            if name in arrays:
                arrays[name], _ = fetch(arrays[name], held[name], dim, window)
            widened = window.partition(layouts[name].sharded[dim].axes)
            held[name] = held[name].with_partitions({dim: widened})
    given, wanted = ({name: held[name] for name in names} for names in (arrays, outputs))
    results = on_shards(default_promotion()(fn), [given], wanted)(arrays)
    for name in outputs:
        for dim, window in reversed(list(halos.get(name, {}).items())):
            owners = layouts[name].sharded[dim]
            results[name], held[name] = fold(results[name], held[name], dim, window, owners)
    return results
