"""Spreads a slice over the devices, where the work on it is worth the move.

``x[:5000]`` leaves its rows where they are, on the first few devices, and every device's block has
room for as many. That is best for ``x[:5000].sum()``. For ``tanh(x[:5000] @ w)`` with a wide ``w``,
each device would hold and compute most of the product, so the slice is balanced first. A few
rows cannot be balanced. If large values grow from them, they go to every device, and those values
can then be split along another dim. The slices that make the gradient of a join are balanced if
their rows have to leave those devices anyway.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence

import jax

from jshard.exchange.convert import convert
from jshard.layout import DimLayout, Layout, Partition
from jshard.layout.derived import is_crowded, spread
from jshard.plan.graph import LARGE, Node, Offer, Placement, Step, Value, elements
from jshard.plan.lineage import is_backward
from jshard.plan.propagate import flow_forward

# Moving an element takes about as long as this many operations on it.
_MOVE_COST = 32
# So many terms of a matrix product take about as long as one such operation.
_TERMS = 16


def rebalance(
    nodes: Sequence[Node], outputs: Sequence[Value], declared: Collection[Partition]
) -> None:
    """Changes the forward layouts of the slices among ``nodes`` for which that pays.

    ``declared`` has the partitions of the arguments, to which their gradients return.
    """
    # Over all that is computed from a value in crowded layouts: the largest block, and the work.
    peak: dict[Value, int] = collections.defaultdict(int)
    work: dict[Value, int] = collections.defaultdict(int)
    # Outputs, such as those of `jnp.split`, are all held at once.
    held = set(filter(_can_spread, outputs))
    peak |= dict.fromkeys(held, sum(elements(y.shape, y.forward) for y in held))
    crowded = [node for node in nodes if any(_crowded(y.forward) for y in node.results)]
    for node in (node for node in nodes if node.terms > _TERMS):
        own = max(elements(y.shape, y.forward) for y in node.results) * node.terms // _TERMS
        for x in (x for x, _ in node.inputs if _crowded(x.forward)):
            work[x] = max(work[x], own)
    leaving = _leaving(nodes, held, declared)
    # The second round takes what a loop's body does to the value that enters the loop.
    for node in [*reversed(crowded)] * 2:
        blocks = {y: elements(y.shape, y.forward) for y in node.results}
        for x, _ in node.inputs:
            peak[x] = max(peak[x], *(max(n, peak[y]) for y, n in blocks.items()))
            work[x] = max(work[x], *(n + work[y] for y, n in blocks.items()))
            if any(y in leaving and y.size >= x.size for y in blocks):
                leaving.add(x)
    changed = []
    for node in crowded:
        if len(node.results) > 1 or not node.forward.step or node.forward.restored:
            continue
        (y,), sources = node.results, [x for x, _ in node.inputs if x.forward.sharded]
        if not sources or any(_crowded(x.forward) for x in sources):
            continue
        share = max(LARGE, *(elements(x.shape, x.forward) for x in sources))
        pays = peak[y] > 2 * share
        if _can_spread(y):
            pays |= work[y] > _MOVE_COST * max(LARGE, elements(y.shape, y.forward))
            pays |= y in leaving and y.size >= LARGE and is_backward(node.site)
        elif y.size > max(LARGE, share // _MOVE_COST):
            continue
        if pays:
            node.place = _balancing(node.place, node.moves_rows)
            changed.append(node)
    flow_forward(changed)


def _crowded(layout: Layout) -> dict[int, Partition]:
    return {d: p for d, p in layout.sharded.items() if is_crowded(p) or _is_on_one_shard(p)}


def _can_spread(y: Value) -> bool:
    return any(map(is_crowded, y.forward.sharded.values()))


def _leaving(
    nodes: Sequence[Node], outputs: Collection[Value], declared: Collection[Partition]
) -> set[Value]:
    """The crowded values that a node needs on other boundaries, and those of the crowded
    ``outputs`` that lie on no argument's."""
    found = set()
    for x, need in (pair for node in nodes for pair in node.inputs):
        if need is x.forward:
            continue
        pairs = ((p, need.partitions[d]) for d, p in _crowded(x.forward).items())
        if any(wanted and not wanted.same_boundaries(p) for p, wanted in pairs):
            found.add(x)
    for y in outputs:
        if not any(p.same_boundaries(q) for p in _crowded(y.forward).values() for q in declared):
            found.add(y)
    return found


def _is_on_one_shard(p: DimLayout) -> bool:
    return is_crowded(p, slack=0) and 1 < p.length == p.capacity


def _balancing(
    place: Callable[[Offer], Placement], moves_rows: bool
) -> Callable[[Offer], Placement]:
    def balanced(offer: Offer) -> Placement:
        at = place(offer)
        (made,), usual = at.results, at.step
        final = made.with_partitions(
            {d: spread(p) if is_crowded(p) else None for d, p in _crowded(made).items()}
        )
        direct = place(offer._replace(boundaries=final.sharded)) if moves_rows else None
        if direct and direct.results == [final]:
            return direct

        def step(operands: Sequence[Value]) -> Step:
            assert usual
            first = usual(operands)

            def compute(*padded: jax.Array) -> jax.Array:
                return convert(jax.tree.leaves(first.fn(*padded))[0], made, final, by_sum=True)

            return first._replace(fn=compute, keeps_zeros=False, share=None, signature=None)

        return at._replace(results=[final], step=step)

    return balanced
