"""Decides whether a flattened dim may stay interleaved inside a loop.

A solver whose state is ``u.ravel()``, and whose body reshapes that back, moves nothing if the rows
stay where they are. One whose body takes a cumulative sum would reorder them in every turn, so they
are better put in order once, before the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from jshard.layout import Compound, DimLayout
from jshard.layout.reshaping import common_parts
from jshard.plan.graph import Node, Value


def is_better_in_order(
    body: Callable[[], Sequence[Node]], entering: Iterable[Value], stacked: Iterable[Value]
) -> bool:
    """Judges the nodes of a loop's ``body()``, whose carries and rows are ``entering``.

    A stack of results may be needed in order later. That is worth risking only if a turn gains
    from the interleaved rows, by taking them apart or by making them.
    """
    if not (given := _compounds(entering)):
        return False
    for node in (nodes := body()):
        # The first state is converted before the loop.
        for x, need in node.inputs[node.is_carry :]:
            for old, new in zip(x.forward.partitions, need.partitions):
                is_given = any(p and p.same_boundaries(q) for p in (old, new) for q in given)
                if old and is_given and _reorders(old, new):
                    return True
    return bool(_compounds(stacked)) and not any(map(_reshapes, nodes))


def _compounds(values: Iterable[Value]) -> list[Compound]:
    return [p for x in values for p in x.forward.compounds.values()]


def _reorders(old: DimLayout, new: DimLayout | None) -> bool:
    """Whether a conversion moves most rows, and not just those near some boundaries."""
    if not new or old.same_boundaries(new):
        return not new
    parts = common_parts(old, new)
    return not parts or any((p and p.axes) != (q and q.axes) for (_, p), (_, q) in zip(*parts))


def _reshapes(node: Node) -> bool:
    """Whether a node goes from interleaved rows to consecutive ones or back, all in place."""
    sides = [[x for x in own if x.forward.sharded] for own in (node.operands, node.results)]
    return all(sides) and bool(_compounds(sides[0])) != bool(_compounds(sides[1]))
