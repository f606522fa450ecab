"""Turns JAX's own requests for a sharding into partitions, so that later operations keep to them.

For an ensemble of fields whose rows are split over "x", a constraint to ``P("e", "x")`` also splits
the members over "e". A constraint never gathers: a mesh axis that it leaves out stays on its dim.
Every other request, such as an ``out_sharding``, becomes such a constraint.
"""

from __future__ import annotations

from collections.abc import Mapping

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jshard.layout import DimLayout, Layout, Partition, balanced_sizes
from jshard.layout.layout import all_auto, entry_axes, shard_count
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Offer, Placement, Value, converting
from jshard.rules.indexing.provenance import recorded

_TYPE_PARAMS = ("out_sharding", "dst_sharding", "sharding")


def with_sharding(op: Op, x: Value, sharding: object) -> Value:
    """``x`` under a constraint to ``sharding``, if that has a spec for the program's mesh."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.shape != op.graph.mesh.shape:
        return x
    auto = NamedSharding(all_auto(sharding.mesh.abstract_mesh), sharding.spec)
    return op.expand(lambda x: lax.with_sharding_constraint(x, auto), x)[0]


def as_typed(op: Op, y: Value) -> Value:
    """A result, where the equation's sharding param asks for more than XLA can see to.

    That is to move a mesh axis from another dim, or to store a pairwise value in some way.
    """
    sharding = next(filter(None, map(op.params.get, _TYPE_PARAMS)), None)
    if op.name == "sharding_constraint" or not isinstance(sharding, NamedSharding):
        return y
    for dim, axes in _asked_axes(sharding.spec).items():
        needs_rule = _lie_elsewhere(axes, y.forward, dim) or y in op.graph.deferred
        if needs_rule and not _is_copied(op, y, dim, axes):
            return with_sharding(op, y, sharding)
    return y


def _lie_elsewhere(axes: tuple[str, ...], layout: Layout, dim: int) -> bool:
    return any(d != dim and set(p.axes) & set(axes) for d, p in layout.sharded.items())


def _is_copied(op: Op, y: Value, dim: int, axes: tuple[str, ...]) -> bool:
    """Whether an entry of a sharding param only repeats a type that no layout has followed.

    If a weight is split like ``P(None, "x")``, the type of ``x @ w`` says the same, though its rows
    stay split. JAX and libraries then copy that type into the params of later equations.
    """
    if op.name == "reshard" and op.eqn.invars[0].aval == op.avals[0]:
        # Only the user asks for the type that a value has already.
        return False
    # The layout and the dim of each value with such a type, and whether it has the same shape.
    earlier = [
        (layout, d, (aval.shape, d) == (y.shape, dim))
        for aval, layout in op.graph.types
        for d, named in _asked_axes(aval.sharding.spec).items()
        if (aval.shape[d], named) == (y.shape[dim], axes)
    ]
    followed = [same for layout, d, same in earlier if entry_axes(layout.spec[d]) == axes]
    if any(_lie_elsewhere(axes, layout, d) for layout, d, _ in earlier):
        return not any(followed)
    # A weight's own type is copied to broadcast another operand to it, as `jnp.where` does.
    in_library = op.site.traceback is not op.eqn.source_info.traceback
    broadcasts = op.name == "broadcast_in_dim" or (op.name == "reshard" and in_library)
    only_adds = not _lie_elsewhere(axes, y.forward, dim)
    return bool(earlier and not followed) and (broadcasts or only_adds)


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
