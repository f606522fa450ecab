"""Where a pending reduction may go through an operation without being carried out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jshard.rules.value import Value

LINEAR = ("sum", "mean")
ORDERED = ("max", "min")
ANY = LINEAR + ORDERED


class Passing(NamedTuple):
    """The pending reductions that each operand is to have, and those that the result then has.

    An operand that lacks them gets them: a replicated term of a sum is counted on one device.
    """

    operands: Sequence[Mapping[str, str] | None]
    result: Mapping[str, str]


def _first(
    operands: Sequence[Value], kinds: Collection[str], among: Collection[int] | None
) -> int | None:
    for i, x in enumerate(operands):
        allowed = among is None or i in among
        if allowed and x.layout.partial and all(k in kinds for k in x.layout.partial.values()):
            return i
    return None


def jointly(
    operands: Sequence[Value], kinds: Collection[str] = ANY, among: Collection[int] | None = None
) -> Passing | None:
    """For an operation that commutes with the reduction in all of ``among`` at once, as + does."""
    first = _first(operands, kinds, among)
    if first is None:
        return None
    partial = operands[first].layout.partial
    each = [partial if among is None or i in among else None for i in range(len(operands))]
    return Passing(each, partial)


def singly(
    operands: Sequence[Value], kinds: Collection[str], among: Collection[int] | None = None
) -> Passing | None:
    """For an operation that commutes with the reduction in one operand at a time, as * does."""
    first = _first(operands, kinds, among)
    return None if first is None else jointly(operands, kinds, [first])


def negated(passing: Passing | None) -> Passing | None:
    """The same for a decreasing function, which swaps maxima and minima."""
    if passing is None:
        return None
    swap = {"max": "min", "min": "max"}
    return passing._replace(result={a: swap.get(k, k) for a, k in passing.result.items()})
