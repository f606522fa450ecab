"""Gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.exchange.convert import convert
from jshard.exchange.local import on_shards
from jshard.layout import Layout, Merged, Partition, balanced_sizes
from jshard.layout.symbols import is_symbolic, name_of
from jshard.ops.indexing import kernels
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.points import Points
from jshard.rules import pending
from jshard.rules.fallback import gather_and_bind
from jshard.rules.index_layouts import Split, axes_of, layouts, operand_factors, place
from jshard.rules.op import Op, rule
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
    if not access.indexed:
        return gather_and_bind(op, x, indices)
    if 0 in op.shape:
        return op.expand(lambda: jnp.zeros(op.shape, x.dtype))
    x = ordered(op, x, access.indexed)
    split = place(op, access, x, indices)
    _place_born_dims(op, access, split, x, indices)
    _spread_result(access, split)
    used = axes_of(split, list(split))
    partial = x.layout.partial if set(x.layout.partial).isdisjoint(used) else None
    row_axes = axes_of(split, [("row", d) for d in access.indexed])

    def adopts(dim: int, partition: Partition) -> bool:
        return dim in access.free or set(partition.axes).isdisjoint(row_axes)

    def step(final: Layout) -> Step:
        operand, index, values = layouts(op, access, split | final.sharded, partial)

        def kernel(*blocks: Any) -> jax.Array:
            points = Points(access, operand, values, list(map(true_length, x.shape)))
            return kernels.gather(points, op.params["fill_value"], *blocks)

        return _step(op, kernel, [Need(x, operand), Need(indices, index)], values)

    born = {v for d, v in access.tied.items() if d in x.born}
    born |= {v for i, v in enumerate(access.index_dims) if i in indices.born and v in access.free}
    layout = layouts(op, access, split, partial)[2]
    known = not split and x.known and indices.known
    return [
        Value(op.avals[0], layout, step, op.site, adopts=adopts, born=frozenset(born), known=known)
    ]


@rule(" ".join(_KINDS), any_order=True)
def _scatter(op: Op, x: Value, indices: Value, updates: Value) -> list[Value]:
    access = Access.of(op.params["dimension_numbers"], op.params["mode"], x.shape, updates.shape)
    if not access.indexed:
        return gather_and_bind(op, x, indices, updates)
    if 0 in updates.shape or 0 in x.shape:
        return [x]
    kind = "apply" if op.name == "scatter" and op.params["update_jaxpr"] else _KINDS[op.name]
    given, x = x, ordered(op, x, access.indexed)
    split = place(op, access, x, indices, updates)
    _place_born_dims(op, access, split, x, indices, updates)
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
            return Step([Need(result, plain)], lambda padded: convert(padded, plain, final))
        adopted = {names[d]: p for d, p in final.sharded.items()}
        operand, index, values = layouts(op, access, split | adopted, partial)
        if kind == "prod":
            values = values.with_partial(None)
        repeats = kind == "set" and not op.params["unique_indices"]

        def kernel(block: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
            lengths = dict(enumerate(map(true_length, access.values))) if repeats else None
            points = Points(access, operand, values, list(map(true_length, x.shape)), (), repeats)
            writing = kernels.Writing(kind, kernels.SCATTERS.get(kind) or _applying(op), lengths)
            signed = -updates if op.name == "scatter-sub" else updates
            return kernels.scatter(points, writing, block, indices, signed)

        needs = [Need(x, operand), Need(indices, index), Need(updates, values)]
        return _step(op, kernel, needs, operand)

    layout = layouts(op, access, split, partial)[0]
    known = not split and x.known and indices.known and updates.known
    result = Value(op.avals[0], layout, step, op.site, adopts=adopts, born=x.born, known=known)
    home = given.layout.with_partial(partial).adding(layout.sharded)
    if all(p.same_boundaries(layout.sharded.get(d, p)) for d, p in home.sharded.items()):
        home = layout if home.sharded.keys() == layout.sharded.keys() else home
    return [result.moved(home, op.site)]


def _applying(op: Op) -> Callable[..., jax.Array]:
    def scatter(*arrays: Any, mode: Any) -> jax.Array:
        flags = {"indices_are_sorted": False, "unique_indices": False}
        return op.bind(*arrays[:3], dimension_numbers=arrays[3], mode=mode, **flags)

    return scatter


def _step(op: Op, kernel: Callable[..., Any], needs: Sequence[Need], result: Layout) -> Step:
    given = [need.layout for need in needs]
    if not any(layout.axes for layout in given) and not result.axes:
        return Step(needs, op.bind)
    return Step(needs, lambda *padded: on_shards(kernel, given, result)(*padded))


def _place_born_dims(op: Op, access: Access, split: Split, x: Value, *others: Value) -> None:
    """Splits, by their lengths, run-time dims and indexed dims that only a shape argument made.

    Otherwise the zeros into which a ``segment_sum`` adds would be whole on every device.
    """
    tied, rows = list(access.tied.values()), [("row", d) for d in access.indexed]
    shared = bool(axes_of(split, access.free))
    lengths: dict[Any, Any] = {v: n for v, n in enumerate(access.values) if name_of(n)}
    for d in access.indexed:
        if name_of(x.shape[d]) or (shared and d in x.born):
            lengths["row", d] = x.shape[d]
    for factor, length in lengths.items():
        rivals = (
            list(split) if factor in tied else tied + (rows if factor in rows else [*access.free])
        )
        partition = op.planner.partition_of_length(length)
        if partition and factor not in split:
            if set(partition.axes).isdisjoint(axes_of(split, rivals)):
                split[factor] = partition


def _spread_result(access: Access, split: Split) -> None:
    """Splits a gather's result where unsplit indices would make it larger than a block."""
    rows = [split[f] for d in access.indexed if (f := ("row", d)) in split]
    if not rows or axes_of(split, access.free) or any(map(is_symbolic, access.values)):
        return
    block = math.prod(
        split["row", d].capacity if ("row", d) in split else access.shape[d] for d in access.indexed
    )
    if math.prod(access.values[v] for v in access.free) > block:
        dim = max(access.free, key=access.values.__getitem__)
        length, first = access.values[dim], rows[0]
        if len(rows) == 1 and not first.is_dynamic and first.length == length:
            split[dim] = first.descending_from(first)
            return
        axes, shards = [a for p in rows for a in p.axes], math.prod(p.shards for p in rows)
        split[dim] = Partition(axes, balanced_sizes(length, shards)).descending_from(*rows)


def _pending(
    op: Op, access: Access, split: Split, kind: str, x: Value, updates: Value
) -> Mapping[str, str]:
    """The reductions that stay pending in a scatter's result."""
    taken = axes_of(split, operand_factors(access))
    free_axes = [a for a in axes_of(split, access.free) if a not in taken]

    def passes(partial: Mapping[str, str], busy: Sequence[str]) -> bool:
        return set(partial.values()) <= set(_PASSES[kind]) and set(partial).isdisjoint(busy)

    if x.layout.partial:
        return x.layout.partial if passes(x.layout.partial, taken) else {}
    if x.layout.sharded or kind == "prod":
        return {}
    if updates.layout.partial and passes(updates.layout.partial, taken + free_axes):
        return updates.layout.partial
    if op.planner.options.keep_partial and kind in ("sum", "max", "min") and not taken:
        return dict.fromkeys(free_axes, kind)
    return {}
