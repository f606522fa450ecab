"""Lets a sum of exponentials share the loop that finds the maximum which they are shifted by.

With ``e = exp(d - m)``, the sums ``e.sum(1)`` and ``(e / total) @ v`` would each wait for a loop
before them. But ``m`` and ``total`` are the same all along a row, so they can be taken out of the
sum. Each tile then shifts by its own maximum, and the parts are rescaled as they are added. This is
the online softmax of flash attention, for any sum that is linear in such an exponential.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.array.alignment import Factor
from jshard.exchange.reduce import widened
from jshard.layout import Partition
from jshard.plan.describe import Op
from jshard.plan.factors import Names
from jshard.plan.graph import Equation, Value
from jshard.rules.pairwise.accumulators import Rescaled, as_result, finite_or_zero
from jshard.rules.pairwise.clamp import clamp_p
from jshard.rules.pairwise.extremes import Extreme, Extremes, is_float
from jshard.rules.pairwise.region import (
    REARRANGING,
    UNCHANGING,
    Recipe,
    Term,
    pairing_of,
)
from jshard.rules.pairwise.tile import tile_max_p
from jshard.rules.table import tile_form

_LINEAR = (*REARRANGING, *UNCHANGING, "neg", "convert_element_type")
# The search for an exponential branches at each product, so it stops after this many operations.
_LONGEST = 12


class _Named(NamedTuple):
    """A value, with the sum's factor for each of its dims."""

    value: Value
    names: Names


class _Link(NamedTuple):
    """An operation that is linear in its operand at ``place``, and the ``other`` that it takes."""

    equation: Equation
    place: int
    other: _Named | None


@dataclasses.dataclass
class _Shifted:
    """The exponent ``scale * (x - shift)``, where ``x`` is the value that ``extreme`` searched.

    Its dims have ``names``, which may be those of ``x`` in another order.
    """

    names: Names
    x: _Named
    shift: _Named
    scale: float
    extreme: Extreme


def as_online_sum(
    made: Recipe, side: Factor, add_loop: Callable[[Rescaled, tuple[Partition, ...]], list[Value]]
) -> list[Value] | None:
    """The results of a sum along ``side``, if it is linear in an exponential that is so shifted."""
    op, kept = made.op, made.form.result
    operands = [_Named(x.value, names) for x, names in zip(made.operands, made.form.operands)]
    found = [(i, way) for i, x in enumerate(operands) if (way := _down_to_exp(x, []))]
    if not (found and jnp.issubdtype(op.avals[0].dtype, np.floating)):
        return None
    place, (links, exponent) = found[0]
    extreme = exponent.extreme
    # What depends on the maximum comes out of the sum, and must be the same for all its terms.
    outside = [k for k in links if k.other and extreme.reaches([k.other.value])]
    masks = [k for k in links if k.equation.op.name == "select_n"]
    constant = [exponent.shift, *(k.other for k in outside if k.other)]
    inside = [x.value for i, x in enumerate(operands) if i != place]
    inside += [k.other.value for k in links if k.other and k not in outside]
    summed = [f for f in exponent.x.names if f not in (None, *kept)]
    if (
        summed != [side]
        or exponent.x.names[extreme.dim] != side
        or any(f not in (None, *kept) for x in constant for f in x.names)
        or any(k in outside for k in masks)
        or len(masks) > 1
        or not all(is_float(k.other.value) for k in outside if k.other)
        or extreme.scope is not op.graph.analysis(Extremes).in_scope
        or _waits_longer(inside, extreme.first)
    ):
        return None
    sign = 1 if extreme.wanted.largest else -1

    def by_tile(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = x if sign > 0 else -x
        level = tile_max_p.bind(x, dim=extreme.dim)
        y = jnp.exp((x - finite_or_zero(level)) * abs(exponent.scale))
        return as_result(y, exponent.x.names, exponent.names), level

    y, level = op.expand(by_tile, extreme.first)
    for (link, given, _), i, _ in (k for k in reversed(links) if k not in outside):
        (y,) = link.expand(link.bind, *given[:i], y, *given[i + 1 :])
    terms = [x._replace(value=y) if i == place else x for i, x in enumerate(made.operands)]
    labelled = Term(level, tuple(map(made.labels.get, exponent.x.names)))
    fold = Rescaled(made._replace(operands=terms), labelled, exponent.x.names, abs(exponent.scale))

    def finish(total: jax.Array, best: jax.Array, shift: jax.Array, *more: jax.Array) -> jax.Array:
        best = as_result(widened(best), exponent.x.names, kept)
        shift = as_result(widened(shift), exponent.shift.names, kept)
        best = jnp.where(sign * best < np.inf, best, 0)
        scale = jnp.exp((best - shift) * exponent.scale)
        for (equation, _, other), x in zip([*outside, *masks], more):
            assert other
            if equation.op.name == "select_n":
                # A row in which nothing is chosen sums to zero, whatever its factors are.
                x = x if masks[0].place == 2 else ~x
                x = x.any([d for d, f in enumerate(other.names) if f not in kept], keepdims=True)
                scale = jnp.where(as_result(x, other.names, kept), scale, 0)
            else:
                x = as_result(widened(x), other.names, kept)
                scale = scale / x if equation.op.name == "div" else scale * x
        return (total * scale).astype(op.avals[0].dtype)

    more = [k.other.value for k in (*outside, *masks) if k.other]
    with jax.numpy_dtype_promotion("standard"):
        return op.expand(
            finish,
            *add_loop(fold, extreme.sides),
            extreme.record.values,
            exponent.shift.value,
            *more,
        )


def _waits_longer(values: Sequence[Value], searched: Value) -> bool:
    """Whether any of ``values`` waits for a loop that ``searched`` does not.

    The sum would then have a loop of its own, whose maxima need not be those of the search.
    """
    ours, theirs = set(values) - {searched}, {searched}
    while ours:
        x = max(ours | theirs, key=lambda x: x.serial)
        made = x.equation if pairing_of(x) or x.node is not x.maker else x.node
        operands = (
            {y for y in made.operands if pairing_of(y) or not y.from_plain} if made else set()
        )
        if x in theirs:
            theirs = theirs - {x} | operands
        elif not pairing_of(x) and x.node and "loop" in x.node.params:
            return True
        else:
            ours |= operands
        ours -= theirs | {x}
    return False


def _operands(y: _Named) -> list[_Named]:
    """The operands of a pairwise value, if each of their dims of length over 1 is one of its."""
    if not (pairing_of(y.value) and y.value.equation and is_float(y.value)):
        return []
    op, operands, _ = y.value.equation
    form = tile_form(op, operands)
    assert form
    named = {f: name for f, name in zip(form.result, y.names) if f is not None}
    found = [
        _Named(x, [named.get(f) if n != 1 else None for f, n in zip(names, x.shape)])
        for x, names in zip(operands, form.operands)
    ]
    lost = (f is None and n != 1 for x in found for f, n in zip(x.names, x.value.shape))
    return found if op.primitive is clamp_p or not any(lost) else []


def _down_to_exp(y: _Named, links: list[_Link]) -> tuple[list[_Link], _Shifted] | None:
    """The linear operations between ``y`` and a shifted exponential, and its exponent."""
    if not (operands := _operands(y)):
        return None
    equation = y.value.equation
    assert equation
    name, ways = equation.op.name, []
    if name == "exp":
        exponent = _exponent(operands[0], 1.0)
        return (links, exponent) if exponent else None
    if name in _LINEAR:
        ways = [_Link(equation, 0, None)]
    elif name in ("mul", "div"):
        ways = [_Link(equation, i, operands[1 - i]) for i in ((0, 1) if name == "mul" else (0,))]
    elif name == "select_n" and operands[0].value.dtype == bool:
        zeros = [i for i in (1, 2) if _number(equation.op, operands[i].value) == 0]
        ways = [_Link(equation, 3 - i, operands[0]) for i in zeros]
    found = (_down_to_exp(operands[k.place], [*links, k]) for k in ways if len(links) < _LONGEST)
    return next(filter(None, found), None)


def _exponent(y: _Named, scale: float) -> _Shifted | None:
    """``scale * y`` as a `_Shifted`, if it is one that is at most zero at the extreme."""
    if not (operands := _operands(y)):
        return None
    assert y.value.equation
    op = y.value.equation.op
    if op.name == "neg":
        return _exponent(operands[0], -scale)
    for i, (x, other) in enumerate(zip(operands, operands[::-1])):
        scales = op.name == "mul" or (op.name == "div" and i == 0)
        if scales and (number := _number(op, other.value)) and np.isfinite(number):
            return _exponent(x, scale * number if op.name == "mul" else scale / number)
        x = _before_rearranging(x)
        made = x.value.equation
        if op.name == "sub" and made and made.op.primitive is clamp_p:
            own = (
                e
                for e in op.graph.analysis(Extremes).in_scope
                if e.record.values is made.operands[1]
            )
            extreme, signed = next(own, None), -scale if i else scale
            if extreme and not extreme.wanted.ranked and (signed > 0) == extreme.wanted.largest:
                return _Shifted(y.names, x._replace(value=made.operands[0]), other, signed, extreme)
    return None


def _before_rearranging(x: _Named) -> _Named:
    while (made := x.value.equation) and made.op.name in (*REARRANGING, *UNCHANGING):
        if not (operands := _operands(x)):
            break
        x = operands[0]
    return x


def _number(op: Op, x: Value) -> float | None:
    """The constant that fills ``x``, if one does."""
    while x.equation and x.equation.op.name in REARRANGING:
        x = x.equation.operands[0]
    return float(op.graph.contents(x)) if x.known and not x.ndim and is_float(x) else None
