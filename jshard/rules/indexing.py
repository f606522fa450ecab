"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.exchange.convert import convert
from jshard.exchange.local import on_shards
from jshard.layout import Layout, Merged, Partition
from jshard.ops.indexing import kernels
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.points import Points, Routed
from jshard.rules import pending, routes
from jshard.rules.fallback import gather_and_bind
from jshard.rules.index_layouts import (
    Split,
    axes_of,
    layouts,
    operand_factors,
    place,
    place_born_dims,
    remember_rows,
    spread_operand,
    spread_result,
)
from jshard.rules.known_indices import Known
from jshard.rules.op import Op, rule
from jshard.rules.routes import Trail
from jshard.rules.shapes import true_length
from jshard.rules.slices import ordered
from jshard.rules.value import Need, Step, Value

_KINDS = {
    "scatter-add": "sum",
    "scatter-sub": "sum",
    "scatter-mul": "prod",
    "scatter-max": "max",
    "scatter-min": "min",
    "scatter": "set",
}
# The pending reductions of an operand that each kind of scatter leaves pending.
_PASSES = {
    "sum": pending.LINEAR,
    "prod": pending.LINEAR,
    "max": ("max",),
    "min": ("min",),
    "set": pending.ANY,
    "apply": (),
}


@rule("gather", any_order=True)
def _gather(op: Op, x: Value, indices: Value) -> list[Value]:
    access = Access.of(op.params["dimension_numbers"], op.params["mode"], x.shape, op.shape)
    if 0 in op.shape:
        return op.expand(lambda: jnp.zeros(op.shape, x.dtype))
    if _has_keys(x):
        return _on_words(op, access, x, indices)
    known = Known.of(op, access, indices)
    if known and known.is_one_window and (x.layout.axes or x.born):
        return known.as_slice(x)
    if not access.indexed:
        return gather_and_bind(op, x, indices)
    x = ordered(op, x, access.indexed)
    split = _place(op, access, x, indices)
    remember_rows(op, access, x)
    split, settled = known.settle(split) if known else (split, ())
    split = spread_result(access, split, settled)
    used = axes_of(split, list(split))
    partial = x.layout.partial if set(x.layout.partial).isdisjoint(used) else None
    row_axes = axes_of(split, access.rows)

    def adopts(dim: int, partition: Partition) -> bool:
        return dim in access.free or set(partition.axes).isdisjoint(row_axes)

    def step(final: Layout) -> Step:
        parts = split | final.sharded
        operand, index, values = layouts(op, access, parts, partial)

        def kernel(route: Routed | None, block: jax.Array, indices: jax.Array) -> jax.Array:
            points = Points(access, operand, values, list(map(true_length, x.shape)), settled)
            return kernels.gather(points, op.params["fill_value"], block, indices, route)

        way = _way(access, parts, settled, indices, known)
        needs = [Need(x, operand), Need(known.used() if known else indices, index)]
        return _step(op, kernel, needs, way, values)

    born = {v for d, v in access.tied.items() if d in x.born}
    born |= {v for i, v in enumerate(access.index_dims) if i in indices.born and v in access.free}
    result = Value(
        op.avals[0], layouts(op, access, split, partial)[2], step, op.site, adopts=adopts
    )
    result.born, result.known = frozenset(born), not split and x.known and indices.known
    return [result]


@rule(" ".join(_KINDS), any_order=True)
def _scatter(op: Op, given: Value, indices: Value, updates: Value) -> list[Value]:
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    access = Access.of(numbers, mode, given.shape, updates.shape)
    if 0 in updates.shape or 0 in given.shape:
        return [given]
    if _has_keys(given):
        return _on_words(op, access, given, indices, updates)
    kind = "apply" if op.name == "scatter" and op.params["update_jaxpr"] else _KINDS[op.name]
    known = Known.of(op, access, indices)
    placed = given.layout.axes or updates.layout.axes or given.born
    rows = {a for d, p in given.layout.sharded.items() if d in access.indexed for a in p.axes}
    crossed = rows.intersection(axes_of(updates.layout.sharded, list(access.tied.values())))
    if known and known.is_one_window and placed and not crossed and kind != "apply":
        return known.as_slice(given, updates)
    if not access.indexed:
        return gather_and_bind(op, given, indices, updates)
    x = ordered(op, given, access.indexed)
    split = spread_operand(op, access, _place(op, access, x, indices, updates), x)
    partial = _pending(op, access, split, kind, x, updates)
    names, free_axes = operand_factors(access), axes_of(split, access.free)

    def adopts(dim: int, partition: Partition) -> bool:
        if dim in access.tied:
            return set(partition.axes).isdisjoint(free_axes)
        return not (isinstance(partition, Merged) and partition.is_dynamic)

    def step(final: Layout) -> Step:
        merged = [d for d in access.indexed if isinstance(final.partitions[d], Merged)]
        if merged:
            plain = final.with_partitions({d: final.sharded[d].balanced() for d in merged})
            plain = plain.declared()
            return Step([Need(result, plain)], lambda padded: convert(padded, plain, final))
        parts = split | {names[d]: p for d, p in final.sharded.items()}
        parts, settled = known.settle(parts) if known else (parts, ())
        operand, index, values = layouts(op, access, parts, partial)
        if kind == "prod" or _shifts(kind, x):
            values = values.with_partial(None)
        # A route sends back what combines by itself, and combines copies only by a reduction.
        copies = set(axes_of(parts, access.free)) - set(axes_of(parts, access.rows))
        routable = kind in ("sum", "max", "min") or (kind != "apply" and not copies)
        way = _way(access, parts, settled, indices, known) if routable else None
        repeats = kind == "set" and (way is not None or not op.params["unique_indices"])

        def kernel(route: Routed | None, block: Any, indices: Any, updates: Any) -> jax.Array:
            lengths = list(map(true_length, x.shape))
            points = Points(access, operand, values, lengths, settled, single=repeats)
            writing = kernels.Writing(
                kind,
                kernels.SCATTERS.get(kind) or _applying(op),
                list(map(true_length, access.values)) if repeats else None,
            )
            signed = -updates if op.name == "scatter-sub" else updates
            return kernels.scatter(points, writing, block, indices, signed, route)

        used = known.used() if known else indices
        needs = [Need(x, operand), Need(used, index), Need(updates, values)]
        return _step(op, kernel, needs, way, operand)

    layout = layouts(op, access, split, partial)[0]
    result = Value(op.avals[0], layout, step, op.site, adopts=adopts, born=x.born)
    result.known = not split and x.known and indices.known and updates.known
    # Where both have a derived partition, or the same one, the rows need not go back.
    home = {
        d: p for d, p in given.layout.sharded.items() if not p.derived or d not in layout.sharded
    }
    kept = layout.with_partitions(dict.fromkeys(range(x.ndim))).adding(home).adding(layout.sharded)
    return [result.moved(kept, op.site)]


def _has_keys(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _on_words(op: Op, access: Access, *operands: Value) -> list[Value]:
    """PRNG keys take no arithmetic, so their words are indexed, with one more full window."""
    windows, *rest = numbers = op.params["dimension_numbers"]
    changes = {"dimension_numbers": type(numbers)((*windows, len(access.values)), *rest)}

    def index(keys: jax.Array, indices: jax.Array, *updates: jax.Array) -> jax.Array:
        words = jax.random.key_data(keys)
        sizes = {} if updates else {"slice_sizes": (*op.params["slice_sizes"], words.shape[-1])}
        out = op.bind(words, indices, *map(jax.random.key_data, updates), **changes, **sizes)
        return jax.random.wrap_key_data(out, impl=jax.random.key_impl(keys))

    return op.expand(index, *operands)


def _place(op: Op, access: Access, x: Value, indices: Value, *updates: Value) -> Split:
    """The partition of each factor, with that of a route for the dim that it serves."""
    split = place(op, access, x, indices, *updates)
    trail = routes.trail_of(indices)
    dim = trail and _routed_dim(access, trail)
    if trail and dim in access.indexed:
        into, row = trail.plan.into, ("row", dim)
        if dim in x.layout.sharded:
            routes.check_target(op, trail, x, dim)
        others = axes_of(split, [f for f in operand_factors(access) if f != row])
        fits = x.shape[dim] == routes.length_of(into) and set(into.axes).isdisjoint(others)
        unlike = row in split and split[row].declared() != into
        unlike = unlike and set(split[row].axes) <= set(into.axes)
        if fits and (unlike or (row not in split and dim in x.born)):
            split[row] = into.descending_from(split.get(row, into))
    return place_born_dims(op, access, split, x)


def _routed_dim(access: Access, trail: Trail) -> int:
    return next(d for d, column in access.columns.items() if column == trail.column)


class _Way(NamedTuple):
    """A route that serves operand ``dim``."""

    trail: Trail
    dim: int


def _way(
    access: Access, split: Split, settled: Sequence[str], indices: Value, known: Known | None
) -> _Way | None:
    """The route for an access that has one sharded indexed dim, and is laid out as it planned."""
    dims = [d for d in access.indexed if ("row", d) in split]
    if len(dims) != 1 or settled or access.width(dims[0]) != 1:
        return None
    (dim,), trail = dims, routes.trail_of(indices)
    if known and not trail:
        trail = known.trail(split, dim)
    if not trail or trail.void or trail.plan.rounds is None or _routed_dim(access, trail) != dim:
        return None
    # The slots hold only on the devices that the route was planned for.
    planned, placed = trail.slots.layout.sharded, [*map(split.get, access.index_dims), None]
    stayed = all((own := placed[i]) and p.same_boundaries(own) for i, p in planned.items())
    return _Way(trail, dim) if stayed and split["row", dim].declared() == trail.plan.into else None


def _step(
    op: Op, kernel: Callable[..., Any], needs: list[Need], way: _Way | None, result: Layout
) -> Step:
    """Runs ``kernel(route, *blocks)`` on each device. The indices are the second of ``needs``."""
    if not result.axes and not any(need.layout.axes for need in needs):
        return Step(needs, op.bind)
    if way:
        plan, slots, table = way.trail[:3]
        shards = table.shape[0] // (plan.ghosts + 1)
        each = Layout(result.mesh, [Partition(plan.axes, [plan.ghosts + 1] * shards)])
        needs = [*needs, Need(slots, needs[1].layout), Need(table, each)]

    def local(*blocks: jax.Array) -> jax.Array:
        if way is None:
            return kernel(None, *blocks)
        return kernel(Routed(way.trail.plan, way.dim, *blocks[-2:]), *blocks[:-2])

    given = [need.layout for need in needs]
    return Step(needs, lambda *padded: on_shards(local, given, result)(*padded))


def _applying(op: Op) -> Callable[..., jax.Array]:
    """The scatter of ``x.at[i].apply(fn)``, called like ``lax.scatter``."""

    def scatter(block: Any, coordinates: Any, values: Any, numbers: Any, mode: Any) -> jax.Array:
        flags = {"indices_are_sorted": False, "unique_indices": False}
        return op.bind(block, coordinates, values, dimension_numbers=numbers, mode=mode, **flags)

    return scatter


def _shifts(kind: str, x: Value) -> bool:
    """Whether a sum adds to a pending extreme, whose order it keeps unless integers wrap round."""
    kinds = set(x.layout.partial.values())
    extreme = bool(kinds) and kinds <= set(pending.ORDERED)
    return kind == "sum" and extreme and jnp.issubdtype(x.dtype, jnp.floating)


def _pending(
    op: Op, access: Access, split: Split, kind: str, x: Value, updates: Value
) -> Mapping[str, str]:
    """The reductions that stay pending in a scatter's result."""
    taken = axes_of(split, operand_factors(access))
    free_axes = [a for a in axes_of(split, access.free) if a not in taken]

    def passes(partial: Mapping[str, str], busy: Sequence[str]) -> bool:
        return set(partial.values()) <= set(_PASSES[kind]) and set(partial).isdisjoint(busy)

    if x.layout.partial:
        shifts = _shifts(kind, x) and set(x.layout.partial).isdisjoint(taken)
        return x.layout.partial if shifts or passes(x.layout.partial, taken) else {}
    if x.layout.sharded or kind == "prod":
        return {}
    if updates.layout.partial and passes(updates.layout.partial, taken + free_axes):
        return updates.layout.partial
    if op.planner.options.keep_partial and kind in ("sum", "max", "min"):
        return dict.fromkeys(free_axes, kind)
    return {}
