"""Turns a ``with_sharding_constraint`` into partitions, so that later operations keep to it.

For an ensemble of fields whose rows are split over "x", ``P("e", "x")`` also splits the members
over "e". A constraint never gathers: a mesh axis that it leaves out stays on its dim.
"""

from __future__ import annotations

from collections.abc import Mapping

from jax.sharding import PartitionSpec

from jshard.layout import DimLayout, Layout, Partition, balanced_sizes
from jshard.layout.layout import entry_axes, shard_count
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Offer, Placement, Value, converting
from jshard.rules.indexing.provenance import recorded


def constrained(op: Op, x: Value, spec: PartitionSpec | None) -> Value:
    """``x`` in the layout that ``spec`` asks for. A weight's constraint is left to XLA."""
    lengths, asked = op.graph.lengths, _asked_axes(spec)
    lengths.constrained.update((x.shape, dim) for dim in asked)
    domain = {axis for p in lengths.declared for axis in p.axes}
    is_field = any(map(domain.intersection, asked.values())) and not lengths.is_like_plain(x.shape)
    if not (x.forward.sharded or is_field) or recorded(op, x) or x.forward.partial:
        return x

    def place(offer: Offer) -> Placement:
        layout = obeying(op, spec, offer.layouts[0].with_partial(None))
        return converting(layout.adding(offer.preferences[0]))

    if obeying(op, spec, x.forward) == x.forward:
        return x
    return op.node([x], place, [x.created_dims]).results[0]


def obeying(
    op: Op, spec: PartitionSpec | None, given: Layout, paired: Mapping[int, Partition] = {}
) -> Layout:
    """What ``spec`` makes of a ``given`` layout. The dims of a pairwise value that are ``paired``
    have partitions which that layout may not show."""

    def partition(dim: int, axes: tuple[str, ...]) -> DimLayout | None:
        length = op.shape[dim]
        for p in (given.partitions[dim], paired.get(dim), op.graph.lengths.partition_of(length)):
            if p and p.axes == axes:
                return p
        if is_symbolic(length):
            return None
        even = Partition(axes, balanced_sizes(length, shard_count(given.mesh, axes)))
        return even.descending_from(even)

    fixed = {d: p for d, p in given.sharded.items() if p.is_dynamic}
    asked = {dim: partition(dim, axes) for dim, axes in _asked_axes(spec).items()}
    layout = op.graph.whole(len(op.shape)).adding(fixed).adding(asked).adding(given.sharded)
    return layout if set(given.axes) <= set(layout.axes) else given.adding(layout.sharded)


def _asked_axes(spec: PartitionSpec | None) -> dict[int, tuple[str, ...]]:
    entries = enumerate(spec or ())
    return {d: entry_axes(e) for d, e in entries if e and e is not PartitionSpec.UNCONSTRAINED}
