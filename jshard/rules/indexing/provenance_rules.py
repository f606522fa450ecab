"""Follows a route from an index array to the gathers and scatters that use it.

It passes an operation that leaves each index on its device, and either as it was or a constant.
The same operation is then applied to its slots. All that JAX does to ``i`` in ``x[i]`` is such.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.layout import Layout, Partition
from jshard.layout.compound import Compound, Joined, merge
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.indexing import columns
from jshard.rules.indexing.provenance import (
    UNCHANGING,
    Lost,
    Provenance,
    Source,
    counted_dim,
    length_of,
    number_in,
    operands_of,
    provenance_of,
)
from jshard.rules.table import RULES

LARGEST = int(np.iinfo(np.int32).max)


def follow(op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Hands a provenance on to an operation's new integer results, or notes that it ends there."""
    made = [y for y in results if y.site is op.site and y.node and y not in operands]
    if made and (pieces := columns.pieces_of(op, operands)):
        made[0].pieces = pieces
        made[0].route = provenance_of(pieces[0]) if len(pieces) == 1 else None
    marked = [x.route for x in operands if x.route is not None]
    for y in made if marked else ():
        if y.route is None and jnp.issubdtype(getattr(y.aval, "dtype", bool), np.integer):
            passes = op.name in _PASSING and any(map(provenance_of, operands))
            lost = next((mark for mark in marked if isinstance(mark, Lost)), Lost(op.site))
            y.route = (passes and _PASSING[op.name](op, y, *operands)) or lost


def _unchanged(op: Op, y: Value, x: Value) -> Provenance | None:
    return provenance_of(x)


def _converted(op: Op, y: Value, x: Value) -> Provenance | None:
    provenance = provenance_of(x)
    if not provenance or np.can_cast(x.dtype, y.dtype):
        return provenance
    # The indices of a route from the host all fit int32.
    top, length = jnp.iinfo(y.dtype).max, length_of(provenance.into)
    fits = y.dtype.itemsize >= 4 or (provenance.bounded and length <= top)
    if provenance.on_device or not fits or any(map(is_symbolic, provenance.numbers)):
        return None
    numbers = {np.array(n).astype(y.dtype).item() for n in provenance.numbers}
    if x.dtype.kind == "i" and y.dtype.kind == "u":
        return provenance._replace(numbers=frozenset({*numbers, min(top, LARGEST)}), strict=False)
    return provenance._replace(numbers=frozenset(numbers))


def _rearranged(op: Op, y: Value, x: Value, *picks: Value) -> Provenance | None:
    provenance = provenance_of(x) if not picks or columns.gathered(op, [x, *picks]) else None
    if not provenance or not all(provenance.holds_in(s.slots.forward) for s in provenance.sources):
        return None
    typed = dataclasses.replace(op, avals=[op.avals[0].update(dtype=np.int32)])
    kept = [s for s in provenance.sources if not _is_cut_off(op, s)] or provenance.sources[:1]
    rule = RULES[op.name]
    sources = tuple(Source(s.plan, rule(typed, s.slots, *picks)[0], s.table) for s in kept)
    layout = sources[0].slots.forward
    if op.name == "reshape":
        before, after = (
            merge(list(zip(z.shape, on.partitions)))
            for z, on in ((x, provenance.layout), (y, layout))
        )
        stays = bool(before and after and before.same_boundaries(after))
    else:
        kept_splits = layout.sharded.values()
        stays = all(
            any(map(p.same_boundaries, kept_splits)) for p in provenance.layout.sharded.values()
        )
    return provenance._replace(sources=sources, layout=layout) if stays else None


def _is_cut_off(op: Op, source: Source) -> bool:
    """Whether a slice has none of a source's indices, as ``stack([a, b])[0]`` has none of ``b``."""
    if op.name != "slice" or not source.span:
        return False
    dim, first, end = source.span
    ends = op.params["start_indices"][dim], op.params["limit_indices"][dim]
    return not any(map(is_symbolic, ends)) and (ends[1] <= first or end <= ends[0])


def _wrapped(op: Op, negative: Value, x: Value, shifted: Value) -> Provenance | None:
    """The provenance of ``where(x < 0, x + length, x)``, if that is what the operands are."""
    provenance, test, terms = (
        provenance_of(x),
        operands_of(negative, "lt"),
        operands_of(shifted, "add"),
    )
    if not (provenance and test and terms) or not x.origin is test[0].origin is terms[0].origin:
        return None
    if number_in(op, test[1]) != 0 or (length := number_in(op, terms[1])) is None:
        return None
    if not is_symbolic(length) and length < 0:
        return None
    numbers = set()
    for n in provenance.numbers:
        unsure = is_symbolic(n) and n != length
        numbers |= {n, n + length} if unsure else {n if is_symbolic(n) or n >= 0 else n + length}
    same = length == length_of(provenance.into)
    if provenance.bounded and not same:
        numbers.add(length - 1)
    stale = provenance.stale or not (provenance.bounded or (same and not provenance.wrapped))
    return provenance._replace(numbers=frozenset(numbers), wrapped=True, stale=stale)


def _selected(op: Op, y: Value, which: Value, *cases: Value) -> Provenance | None:
    if len(cases) == 2 and (wrapped := _wrapped(op, which, *cases)):
        return wrapped

    def select(slots: Sequence[Value]) -> Value:
        return op.expand(lax.select_n, which, *slots)[0]

    # Where a constant or an own row is chosen, the slots of a lone source do no harm.
    slots = {s.slots.origin for t in map(provenance_of, cases) if t for s in t.sources}
    return either(op, cases, select if len(slots) > 1 else None)


def _bounded(op: Op, y: Value, *operands: Value) -> Provenance | None:
    """A minimum or maximum with constants."""
    routed = [x for x in operands if provenance_of(x)]
    if len(routed) != 1 or routed[0].shape != y.shape:
        return None
    provenance, found = provenance_of(routed[0]), either(op, operands)
    # Some versions of JAX saturate unsigned indices before they narrow them, which changes none.
    saturates = op.name == "min" and found and found.numbers == {LARGEST}
    return provenance if saturates and provenance and not provenance.numbers else found


def _masked(op: Op, y: Value, *factors: Value) -> Provenance | None:
    """A product with booleans."""
    for x, mask in (factors, factors[::-1]):
        provenance, flags = provenance_of(x), operands_of(mask, "convert_element_type")
        if provenance and flags and flags[0].dtype == bool and x.shape == y.shape:
            found = mixture(op, [x], [provenance.layout])
            return found and found._replace(numbers=found.numbers | {0})
    return None


def _concatenated(op: Op, y: Value, *operands: Value) -> Provenance | None:
    dim = int(op.params["dimension"])
    pieces = [x for x in operands if x.shape[dim] != 0]
    if is_symbolic(y.shape[dim]) or not any(map(provenance_of, pieces)):
        return None
    layout = next(filter(None, map(provenance_of, pieces))).layout
    whole = y.forward.partitions[dim] if layout.partitions[dim] else None
    if whole and whole.axes != layout.sharded[dim].axes:
        return None
    bounds = np.cumsum([0, *(x.shape[dim] for x in pieces)]).tolist()
    parts = [whole and _part(whole, *ends) for ends in itertools.pairwise(bounds)]
    found = mixture(op, pieces, [layout.with_partitions({dim: part}) for part in parts])
    if not found or (whole and not all(parts)):
        return None

    def joined(source: Source) -> Source:
        given = [i for i, x in enumerate(pieces) if _own_slots(source, x)]
        (slots,) = op.expand(lambda *xs: lax.concatenate(xs, dim), *_slots(op, source, pieces))
        return source._replace(slots=slots, span=(dim, bounds[given[0]], bounds[given[-1] + 1]))

    sources = tuple(map(joined, found.sources))
    return found._replace(sources=sources, layout=layout.with_partitions({dim: whole}))


def _part(whole: Partition, first: int, end: int) -> Partition | None:
    """How ``whole`` splits a stretch of its rows."""
    if isinstance(whole, Compound):
        return whole.part(first, end) if isinstance(whole, Joined) else None
    return whole.derive(np.diff(np.clip(whole.bounds, first, end)))


def mixture(op: Op, values: Sequence[Value], layouts: Sequence[Layout]) -> Provenance | None:
    """The provenance of a value that has its elements from ``values``, laid out as ``layouts`` say.

    The slots of its sources are still those of one value each.
    """
    provenances = list(map(provenance_of, values))
    routed = [provenance for provenance in provenances if provenance]
    if not routed or any(t.stale or t.on_device or t.into != routed[0].into for t in routed):
        return None
    numbers, into = set().union(*(t.numbers for t in routed)), routed[0].into
    for x, provenance, layout in zip(values, provenances, layouts):
        if provenance:
            if not provenance.holds_in(layout):
                return None
        elif (number := number_in(op, x)) is not None:
            numbers.add(number)
        else:
            dim = counted_dim(op, x)
            own = dim is not None and x.shape[dim] == length_of(into) and layout.partitions[dim]
            if not (own and own.same_boundaries(into)):
                return None
    sources = {s.table: s._replace(span=None) for t in routed for s in t.sources}
    wrapped = any(t.wrapped for t in routed)
    return Provenance(tuple(sources.values()), routed[0].layout, frozenset(numbers), wrapped)


def either(
    op: Op, values: Sequence[Value], choose: Callable[[Sequence[Value]], Value] | None = None
) -> Provenance | None:
    """The provenance of a choice among ``values``. ``choose(slots)`` makes the same among slots."""
    provenances = [provenance for provenance in map(provenance_of, values) if provenance]
    found = mixture(op, values, [provenances[0].layout] * len(values)) if provenances else None
    if not found or not choose:
        return found
    sources = (s._replace(slots=choose(_slots(op, s, values))) for s in found.sources)
    return found._replace(sources=tuple(sources))


def _own_slots(source: Source, x: Value) -> Value | None:
    sources = provenance.sources if (provenance := provenance_of(x)) else ()
    return next((s.slots for s in sources if s.table is source.table), None)


def _slots(op: Op, source: Source, values: Sequence[Value]) -> list[Value]:
    """The slots that each of ``values`` has in one route."""

    def zeros(shape: Sequence[Any]) -> Callable[[], jax.Array]:
        return lambda: jnp.zeros(shape, np.int32)

    return [_own_slots(source, x) or op.expand(zeros(x.shape))[0] for x in values]


_PASSING: dict[str, Callable[..., Provenance | None]] = {
    **dict.fromkeys(UNCHANGING, _unchanged),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"), _rearranged),
    **dict.fromkeys(("min", "max", "clamp"), _bounded),
    "concatenate": _concatenated,
    "convert_element_type": _converted,
    "gather": _rearranged,
    "mul": _masked,
    "select_n": _selected,
}
