"""Gathers and scatters."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.exchange.local import on_shards
from jshard.layout import Layout, Partition
from jshard.ops.indexing import kernels
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.points import Points, Routed, as_int32
from jshard.plan import pending
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Split, divide
from jshard.plan.graph import Need, Node, Offer, Placement, Step, Value
from jshard.rules.fallback import gather_and_bind
from jshard.rules.indexing import routes, splits
from jshard.rules.indexing.known import Known
from jshard.rules.indexing.routes import Trail
from jshard.rules.indexing.splits import axes_of, layouts, operand_factors
from jshard.rules.lax.shapes import true_length
from jshard.rules.table import rule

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


@rule("gather")
def _gather(op: Op, x: Value, indices: Value) -> list[Value]:
    access = Access.of(op.params["dimension_numbers"], op.params["mode"], x.shape, op.shape)
    if 0 in op.shape:
        return op.expand(lambda: jnp.zeros(op.shape, x.dtype))
    if _has_keys(x):
        return _on_words(op, access, x, indices)
    known = Known.of(op, access, indices)
    if known and known.is_one_window:
        return known.as_slice(x)
    if not access.indexed:
        return gather_and_bind(op, x, indices)
    factors = splits.factors_of(access, scatters=False)

    def place(offer: Offer) -> Placement:
        given = offer.layouts[0]
        split = _divide(op, access, factors, [x, indices], offer)
        if not offer.forward:
            splits.remember_rows(op, access, x, given)
        split, local_axes = known.localize(split) if known else (split, ())
        wished = factors.wished(offer.wishes)
        wished = {f: p for f, p in wished.items() if set(p.axes).isdisjoint(given.partial)}
        split = _adding(split, wished, factors)
        split |= splits.spread_result(access, split, local_axes) if not offer.banned else {}
        used = axes_of(split, list(split))
        partial = given.partial if set(given.partial).isdisjoint(used) else None
        operand, index, values = layouts(op, access, split, partial)

        def kernel(route: Routed | None, block: jax.Array, indices: jax.Array) -> jax.Array:
            points = Points(access, operand, values, list(map(true_length, x.shape)), local_axes)
            return kernels.gather(points, op.params["fill_value"], block, indices, route)

        way = functools.partial(_way, access, split, local_axes, indices, known)
        step = functools.partial(_step, op, kernel, [operand, index], way, known, values)
        return Placement([operand, index], [values], step)

    def suggest(node: Node) -> Iterator[tuple[Value, int, Partition]]:
        source = node.operands[0]
        if source.node and not source.node.cheap:
            yield from _latent(access, factors, node, source)

    born = {v for d, v in access.tied.items() if d in x.born}
    born |= {v for i, v in enumerate(access.index_dims) if i in indices.born and v in access.free}
    return op.node([x, indices], place, [frozenset(born)], rigid=True, suggest=suggest).results


@rule(" ".join(_KINDS))
def _scatter(op: Op, x: Value, indices: Value, updates: Value) -> list[Value]:
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    access = Access.of(numbers, mode, x.shape, updates.shape)
    if 0 in updates.shape or 0 in x.shape:
        return [x]
    if _has_keys(x):
        return _on_words(op, access, x, indices, updates)
    kind = "apply" if op.name == "scatter" and op.params["update_jaxpr"] else _KINDS[op.name]
    known = Known.of(op, access, indices)
    rows = axes_of(x.forward.sharded, access.indexed)
    crossed = set(rows).intersection(axes_of(updates.forward.sharded, list(access.tied.values())))
    if known and known.is_one_window and not crossed and kind != "apply":
        return known.as_slice(x, updates)
    if not access.indexed:
        return gather_and_bind(op, x, indices, updates)
    factors = splits.factors_of(access, scatters=True)

    def place(offer: Offer) -> Placement:
        given = offer.layouts[0]
        split = _divide(op, access, factors, [x, indices, updates], offer)
        if offer.forward:
            partial = offer.forward.results[0].partial
            partial = {} if set(partial) & set(axes_of(split, factors.results[0])) else partial
        else:
            split |= splits.spread_zeros(op, access, split, x)
            partial = _pending(op, access, split, kind, x, given, offer.layouts[2])
        wished = factors.wished(offer.wishes)
        wished = {f: p for f, p in wished.items() if set(p.axes).isdisjoint(partial)}
        split = _adding(split, wished, factors)
        split, local_axes = known.localize(split) if known else (split, ())
        operand, index, values = layouts(op, access, split, partial)
        if kind == "prod" or _shifts(kind, x, given):
            values = values.with_partial(None)
        # A route sends back what combines by itself, and combines copies only by a reduction.
        copies = set(axes_of(split, access.free)) - set(axes_of(split, access.rows))
        routable = kind in ("sum", "max", "min") or (kind != "apply" and not copies)

        def way() -> _Way | None:
            return _way(access, split, local_axes, indices, known) if routable else None

        def kernel(route: Routed | None, block: Any, indices: Any, updates: Any) -> jax.Array:
            repeats = kind == "set" and (route is not None or not op.params["unique_indices"])
            lengths = list(map(true_length, x.shape))
            points = Points(access, operand, values, lengths, local_axes, single=repeats)
            writing = kernels.Writing(
                kind,
                kernels.SCATTERS.get(kind) or _applying(op),
                list(map(true_length, access.values)) if repeats else None,
            )
            signed = -updates if op.name == "scatter-sub" else updates
            return kernels.scatter(points, writing, block, indices, signed, route)

        # Where both have a derived partition, or the same one, the rows need not go back.
        back = {d: p for d, p in given.sharded.items() if not p.derived or d not in operand.sharded}
        home = op.graph.whole(x.ndim).with_partial(partial).adding(back).adding(operand.sharded)
        needs = [operand, index, values]
        step = functools.partial(_step, op, kernel, needs, way, known, operand)
        return Placement(needs, [operand], step, None if home == operand else [home])

    suggest = lambda node: _latent(access, factors, node, node.results[0])
    return op.node([x, indices, updates], place, [x.born], rigid=True, suggest=suggest).results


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


def _divide(
    op: Op, access: Access, factors: Factors, operands: Sequence[Value], offer: Offer
) -> Split:
    """The partition of each factor, with that of a route for the dim that it serves."""
    (x, indices, *updates), given = operands, offer.layouts[0]
    roles = zip(
        ("operand", "indices", "updates"), operands, factors.describe(operands, offer.layouts)
    )
    described = [
        own._replace(label=f"the {role}" + (f" ({y.label})" if y.label else ""))
        for role, y, own in roles
    ]
    site = op.site.renamed({"scatter": "scatter_update"}.get(op.name, op.name.replace("-", "_")))
    split = dataclasses.replace(op, site=site).align(described, offer)
    if updates and given.axes and any(access.values[v] != 1 for v in access.free):
        # A scatter keeps its operand's layout, unless only a shape argument made that dim.
        for d, v in access.tied.items():
            hard = v in updates[0].forward.sharded
            if hard and d not in access.batch and d not in given.sharded and d not in x.born:
                split.pop(v, None)
    split = divide(split, described, factors)[0]
    trail = routes.trail_of(indices)
    dim = trail and _routed_dim(access, trail)
    if trail and dim in access.indexed:
        into, row = trail.plan.into, ("row", dim)
        if dim in given.sharded and not offer.forward:
            routes.check_target(op, trail, x, dim, factors.in_order(row, given.sharded[dim]))
        others = axes_of(split, [f for f in operand_factors(access) if f != row])
        fits = x.shape[dim] == routes.length_of(into) and set(into.axes).isdisjoint(others)
        unlike = row in split and split[row].declared() != into
        unlike = unlike and set(split[row].axes) <= set(into.axes)
        if fits and (unlike or (row not in split and dim in x.born)):
            split[row] = into.descending_from(split.get(row, into))
    if not offer.forward:
        return _adding(split, splits.by_length(op, access, split, x), factors)
    # What a length gave stays, unless a user of a scatter's result knows better.
    layouts = zip(
        [*factors.operands, *factors.results], [*offer.forward.operands, *offer.forward.results]
    )
    usual = {names[d]: p for names, layout in layouts for d, p in layout.sharded.items()}
    wished = factors.wished(offer.wishes)
    better = {f: p for f, p in wished.items() if f in usual and usual[f].axes == p.axes}
    return _adding(split, usual | better, factors)


def _adding(split: Split, more: Split, factors: Factors) -> Split:
    """``split`` with those of ``more`` whose factor and mesh axes are still free."""
    for factor, partition in more.items():
        if factor not in split and factors.fits(split, factor, partition.axes):
            split = split | {factor: partition}
    return split


def _latent(
    access: Access, factors: Factors, node: Node, x: Value
) -> Iterator[tuple[Value, int, Partition]]:
    """Suggests a partition for the rows of ``x``: that of the indices' route, if they have one."""
    layouts = zip([*factors.operands, *factors.results], [*node.at.operands, *node.at.results])
    split = {names[d]: p for names, layout in layouts for d, p in layout.sharded.items()}
    trail = routes.trail_of(node.operands[1])
    for dim, partition in splits.spread_latent(access, split, x).items():
        routed = trail and routes.length_of(trail.plan.into) == x.shape[dim]
        yield x, dim, trail.plan.into if trail and routed else partition


def _routed_dim(access: Access, trail: Trail) -> int:
    return next(d for d, column in access.columns.items() if column == trail.column)


class _Way(NamedTuple):
    """A route that serves operand ``dim``."""

    trail: Trail
    dim: int


def _way(
    access: Access, split: Split, local_axes: Sequence[str], indices: Value, known: Known | None
) -> _Way | None:
    """The route for an access that has one sharded indexed dim, and is laid out as it planned."""
    dims = [d for d in access.indexed if ("row", d) in split]
    if len(dims) != 1 or local_axes or access.width(dims[0]) != 1:
        return None
    (dim,), trail = dims, routes.trail_of(indices)
    if known and not trail:
        trail = known.trail(split, dim)
    if not trail or trail.void or trail.plan.rounds is None or _routed_dim(access, trail) != dim:
        return None
    # The slots hold only on the devices that the route was planned for.
    planned, placed = trail.slots.forward.sharded, [*map(split.get, access.index_dims), None]
    stayed = all((own := placed[i]) and p.same_boundaries(own) for i, p in planned.items())
    return _Way(trail, dim) if stayed and split["row", dim].declared() == trail.plan.into else None


def _step(
    op: Op,
    kernel: Callable[..., jax.Array],
    given: Sequence[Layout],
    find_way: Callable[[], _Way | None],
    known: Known | None,
    result: Layout,
    operands: Sequence[Value],
) -> Step:
    """Runs ``kernel(route, *blocks)`` on each device. The indices are the second operand."""
    needs = list(map(Need, operands, given))
    if not result.axes and not any(layout.axes for layout in given):
        return Step(needs, op.bind)
    way, index = find_way(), given[1]
    columns = known.relied_on() if known else {}
    for rows in columns.values():
        layout = Layout(
            index.mesh, [p if n > 1 else None for n, p in zip(rows.shape, index.partitions)]
        )
        needs.append(Need(op.graph.constant(rows, op.site), layout))
    if way:
        plan, slots, table = way.trail[:3]
        shards = table.shape[0] // (plan.ghosts + 1)
        each = Layout(result.mesh, [Partition(plan.axes, [plan.ghosts + 1] * shards)])
        needs += [Need(slots, index), Need(table, each)]

    def local(block: jax.Array, indices: jax.Array, *rest: jax.Array) -> jax.Array:
        updates, more = rest[: len(given) - 2], rest[len(given) - 2 :]
        if columns:
            found = dict(enumerate(jnp.unstack(as_int32(indices), axis=-1))) | dict(
                zip(columns, more)
            )
            indices = jnp.stack(
                [jnp.broadcast_to(c, indices.shape[:-1]) for c in found.values()], -1
            )
        route = Routed(way.trail.plan, way.dim, *more[-2:]) if way else None
        return kernel(route, block, indices, *updates)

    layouts = [need.layout for need in needs]
    return Step(needs, lambda *padded: on_shards(local, layouts, result)(*padded))


def _applying(op: Op) -> Callable[..., jax.Array]:
    """The scatter of ``x.at[i].apply(fn)``, called like ``lax.scatter``."""

    def scatter(block: Any, coordinates: Any, values: Any, numbers: Any, mode: Any) -> jax.Array:
        flags = {"indices_are_sorted": False, "unique_indices": False}
        return op.bind(block, coordinates, values, dimension_numbers=numbers, mode=mode, **flags)

    return scatter


def _shifts(kind: str, x: Value, given: Layout) -> bool:
    """Whether a sum adds to a pending extreme, whose order it keeps unless integers wrap round."""
    kinds = set(given.partial.values())
    extreme = bool(kinds) and kinds <= set(pending.ORDERED)
    return kind == "sum" and extreme and jnp.issubdtype(x.dtype, jnp.floating)


def _pending(
    op: Op, access: Access, split: Split, kind: str, x: Value, given: Layout, updates: Layout
) -> Mapping[str, str]:
    """The reductions that stay pending in a scatter's result."""
    taken = axes_of(split, operand_factors(access))
    free_axes = [a for a in axes_of(split, access.free) if a not in taken]

    def passes(partial: Mapping[str, str], busy: Sequence[str]) -> bool:
        return set(partial.values()) <= set(_PASSES[kind]) and set(partial).isdisjoint(busy)

    if given.partial:
        shifts = _shifts(kind, x, given) and set(given.partial).isdisjoint(taken)
        return given.partial if shifts or passes(given.partial, taken) else {}
    if given.sharded or kind == "prod":
        return {}
    if updates.partial and passes(updates.partial, taken + free_axes):
        return updates.partial
    if op.graph.policies.keep_partial and kind in ("sum", "max", "min"):
        return dict.fromkeys(free_axes, kind)
    return {}
