"""Has a slice, a pad or a join put its rows straight on the boundaries where they are needed.

In ``x[1:] - 2 * x[:-1]``, the second slice would leave its rows where they are, and the product
would then be moved to the boundaries of the first. Instead the slice takes its rows to those
boundaries, and the product is computed there. That saves a block, and a pass over it. In the same
way, both outer terms of ``x[2:] + x[:-2] - 2 * x[1:-1]`` go straight to the middle one.

They also take their rows straight from a flattened dim, so ``x.ravel()[:5]`` moves five elements.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from jshard.layout import Layout, Partition
from jshard.layout.derived import largest_shift
from jshard.plan.describe import MOST_DRIFT
from jshard.plan.graph import Node, Offer, Placement, Value
from jshard.plan.plan import Plan

# The live nodes that read each value.
_Readers = Mapping[Value, Sequence[Node]]


def fold_conversions(plan: Plan) -> None:
    """Places each such operation in the one layout to which its result would be converted."""
    readers: dict[Value, list[Node]] = collections.defaultdict(list)
    for node in plan.nodes:
        for x in dict.fromkeys(x for x, _ in plan.inputs(node)):
            readers[x].append(node)
    placed: set[Node] = set()
    for y in (y for y in readers if plan.layout(y).sharded):
        held = plan.layout(y).declared()
        needs = set().union(*(_needs(plan, node, y) for node in readers[y])) - {held}
        if len(needs) != 1 or not (moved := _moved_boundaries(held, need := needs.pop())):
            continue
        found, senders = _giving(plan, readers, y, need)
        # One exchange is saved, so only one more operation may start to send rows. Those that were
        # placed before send some already, and may send a row or two more.
        close = all(largest_shift(held.sharded[d], p) <= MOST_DRIFT for d, p in moved.items())
        new = [dim for node, dim in senders if not (close and node in placed)]
        if len(new) == len(set(new)):
            placed.update(node for node, _ in senders)
            for node, at in found.items():
                plan.placements[node] = at
                plan.layouts |= zip(node.results, at.results)
    for x, nodes in readers.items():
        _read_interleaved(plan, x, nodes)


def _needs(plan: Plan, node: Node, x: Value) -> set[Layout]:
    return {need.declared() for y, need in plan.inputs(node) if y is x}


def _moved_boundaries(old: Layout, new: Layout) -> dict[int, Partition]:
    """The partitions of ``new`` that differ, if they differ only in their static sizes."""
    if old is new or (old.spec, old.partial) != (new.spec, new.partial):
        return {}
    moved = {d: p for d, p in new.sharded.items() if p != old.partitions[d]}
    both = (*moved.values(), *map(old.sharded.get, moved))
    return moved if all(type(p) is Partition and not p.is_dynamic for p in both) else {}


def _giving(
    plan: Plan, readers: _Readers, y: Value, wanted: Layout
) -> tuple[dict[Node, Placement], list[tuple[Node, int]]]:
    """New placements, from the node of ``y`` back to those that move rows, if all ways end in one.

    The second result has those last nodes, each with a dim whose rows it sends. No value between
    may be larger than ``y``, and their other readers must do as well with the new boundaries.
    """
    found: dict[Node, Placement] = {}
    senders: list[tuple[Node, int]] = []
    targets, most = {y: wanted}, y.size * y.dtype.itemsize
    while targets:
        target = targets.pop(x := max(targets, key=lambda x: x.serial))
        held, node = plan.layout(x).declared(), x.node
        if not (moved := _moved_boundaries(held, target)) or x.size * x.dtype.itemsize > most:
            return {}, []
        if not node or node is not x.maker or len(node.results) > 1:
            return {}, []
        for reader in readers[x]:
            if reader not in found and _needs(plan, reader, x) != {target}:
                if not (at := _taking(plan, reader, x, target)):
                    return {}, []
                found[reader] = at
        old = found.get(node, plan.placement(node))
        given = [need.declared() for need in old.operands]
        sent = _place(node, old, given, target).results[0].declared() if node.moves_rows else held
        passed = {d: p for d, p in moved.items() if sent.partitions[d] != p}
        senders += [(node, dim) for dim in moved.keys() - passed]
        for i, z in enumerate(node.operands[: len(given)] if passed else ()):
            if given[i].sharded:
                own = given[i].sharded
                if z.ndim != x.ndim or any(own.get(d) != held.sharded[d] for d in passed):
                    return {}, []
                given[i] = given[i].with_partitions(passed)
                if targets.setdefault(z, given[i]) != given[i]:
                    return {}, []
        found[node] = _place(node, old, given, target)
        if not _runs_in(found[node], given, [target]):
            return {}, []
    return found, senders


def _read_interleaved(plan: Plan, x: Value, readers: Sequence[Node]) -> None:
    """Leaves a value interleaved if those that need it in order take each row about once."""
    held = plan.layout(x)
    compounds = held.compounds.values()
    if not compounds or any(p.is_dynamic or p.length >= 2**30 for p in compounds):
        return
    nodes = [node for node in readers if _needs(plan, node, x) != {held.declared()}]
    if not all(node.moves_rows for node in nodes):
        return
    # A join may take the same rows several times.
    rest = lambda node: sum(y.size for y in node.operands if y is not x)
    if sum(node.results[0].size - rest(node) for node in nodes) < 1.5 * x.size:
        found = {node: at for node in nodes if (at := _taking(plan, node, x, held, as_held=True))}
        plan.placements |= found if len(found) == len(nodes) else {}


def _taking(
    plan: Plan, node: Node, x: Value, layout: Layout, as_held: bool = False
) -> Placement | None:
    """The placement in which ``node`` takes ``x`` in ``layout`` and all else stays, if any."""
    old = plan.placement(node)
    if not old.step or old.restored or len(old.results) != 1 or (node.moves_rows and not as_held):
        return None
    given = [layout if y is x else need for y, need in plan.inputs(node)]
    at = _place(node, old, given, old.results[0], as_held)
    return at._replace(results=old.results) if _runs_in(at, given, old.results) else None


def _place(
    node: Node, old: Placement, given: Sequence[Layout], result: Layout, as_held: bool = False
) -> Placement:
    boundaries = result.sharded if node.moves_rows else None
    return node.place(Offer(given, [{}], old, node.forward, boundaries=boundaries, as_held=as_held))


def _runs_in(at: Placement, operands: Sequence[Layout], results: Sequence[Layout]) -> bool:
    ours, theirs = (*at.operands, *at.results), (*operands, *results)
    return not at.restored and [x.declared() for x in ours] == [x.declared() for x in theirs]
