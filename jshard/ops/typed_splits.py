"""Turns the even splits that Explicit types state into partitions of a kernel's layouts.

Left to XLA, such a split, as of heads under tensor parallelism, would be gathered: a kernel's
loop over tiles slices every dim.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence

from jshard.layout import Layout, Partition, balanced_sizes
from jshard.layout.layout import entry_axes, shard_count
from jshard.ops.derivatives import Types

Layouts = Mapping[str, Layout]


def with_typed_splits(
    layouts: Layouts,
    types: Types,
    factors: Mapping[str, Sequence[Hashable]],
    whole: Collection[Hashable],
    ring: Collection[Hashable] = (),
) -> Layouts:
    """``layouts``, each also split along the factors that the query's or key's type splits.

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
