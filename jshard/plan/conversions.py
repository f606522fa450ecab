"""Has a slice, a pad or a join put its rows straight on the boundaries where they are needed.

In ``x[1:] - 2 * x[:-1]``, the second slice would leave its rows where they are, and the product
would then be moved to the boundaries of the first. Instead the slice takes its rows to those
boundaries, and the product is computed there. That saves a block, and a pass over it. In the same
way, both outer terms of ``x[2:] + x[:-2] - 2 * x[1:-1]`` go straight to the middle one.

They also take their rows straight from a flattened dim, so ``x.ravel()[:5]`` moves five elements.
"""

from __future__ import annotations

import collections
from collections.abc import Collection

from jshard.layout import Compound, Layout, Partition
from jshard.layout.derived import largest_shift
from jshard.plan.graph import Node, Offer, Placement, Value
from jshard.plan.plan import Plan


def fold_conversions(plan: Plan) -> None:
    """Places each such operation in the layout in which all its users need its result."""
    needs: dict[Value, list[Layout]] = collections.defaultdict(list)
    for node in plan.nodes:
        for x, need in plan.inputs(node):
            needs[x].append(need.declared())
    used_once = {x for x, own in needs.items() if len(own) == 1}
    placed: set[Node] = set()
    for y, (need, *others) in needs.items():
        if set(others) <= {need} and (moved := _moved_boundaries(plan.layout(y).declared(), need)):
            found = _giving(plan, y, moved, used_once)
            # One exchange is saved, so only one more operation may start to send rows. Those that
            # were placed before send some already, and may send a row or two more.
            senders = {node for node in found if node.moves_rows}
            if len(senders - placed if _are_close(plan.layout(y), moved) else senders) <= 1:
                placed.update(found)
                for node, at in found.items():
                    plan.placements[node], plan.layouts[node.results[0]] = at, at.results[0]
    _read_interleaved(plan)


def _read_interleaved(plan: Plan) -> None:
    """Leaves a value interleaved if all that need it in order take each row about once."""
    readers: dict[Value, dict[Node, None]] = collections.defaultdict(dict)
    for node in plan.nodes:
        for x, need in plan.inputs(node):
            if (held := plan.layout(x)).declared() != need.declared() and held != held.contiguous():
                readers[x][node] = None
    for x, nodes in readers.items():
        if not all(node.moves_rows for node in nodes) or x.size >= 2**30:
            continue
        found = {node: _as_held(plan, node, x) for node in nodes}
        if (
            all(found.values())
            and sum(min(n.results[0].size, x.size) for n in nodes) < 1.5 * x.size
        ):
            plan.placements |= {node: at for node, at in found.items() if at}


def _as_held(plan: Plan, node: Node, x: Value) -> Placement | None:
    """The placement in which ``node`` takes ``x`` as it is and gives the same result, if any."""
    old, held = plan.placement(node), plan.layout(x)
    given = [held if y is x else need for y, need in plan.inputs(node)]
    offer = Offer(given, [{}], old, node.forward, boundaries=old.results[0].sharded, as_held=True)
    at = node.place(offer)
    same = [y.declared() for y in (*at.operands, *at.results)] == [
        y.declared() for y in (*given, *old.results)
    ]
    usable = same and not any(
        p.is_dynamic for p in held.sharded.values() if isinstance(p, Compound)
    )
    return at._replace(results=old.results) if usable else None


def _moved_boundaries(old: Layout, new: Layout) -> dict[int, Partition]:
    """The partitions of ``new`` that differ, if they differ only in their static sizes."""
    if old is new or (old.spec, old.partial) != (new.spec, new.partial):
        return {}
    moved = {d: p for d, p in new.sharded.items() if p != old.partitions[d]}
    both = (*moved.values(), *map(old.sharded.get, moved))
    return moved if all(type(p) is Partition and not p.is_dynamic for p in both) else {}


def _are_close(old: Layout, new: dict[int, Partition]) -> bool:
    """Whether no boundary moves by more than two rows."""
    return all(largest_shift(old.sharded[d], p) <= 2 for d, p in new.items())


def _giving(
    plan: Plan, y: Value, boundaries: dict[int, Partition], used_once: Collection[Value]
) -> dict[Node, Placement]:
    """New placements, from the node of ``y`` back to those that move rows, if all ways end in one.

    The nodes between must keep the layout of their sharded operands, whose elements must be no
    wider than those of ``y``.
    """
    found: dict[Node, Placement] = {}
    layout, itemsize = plan.layout(y).declared(), y.dtype.itemsize
    wanted, stack = layout.with_partitions(boundaries), [y]
    while stack:
        y = stack.pop()
        if not (node := y.node) or node is not y.maker or len(node.results) > 1:
            return {}
        old = plan.placement(node)
        given = [need.declared() for need in old.operands]
        if not node.moves_rows:
            split = [x for x, need in zip(node.operands, given) if need.sharded]
            narrow = all(x in used_once and x.dtype.itemsize <= itemsize for x in split)
            if not narrow or {need for need in given if need.sharded} != {layout}:
                return {}
            given = [wanted if need.sharded else need for need in given]
            stack += split
        asked = boundaries if node.moves_rows else None
        at = node.place(Offer(given, [{}], old, node.forward, boundaries=asked))
        if [x.declared() for x in (*at.operands, *at.results)] != [*given, wanted] or at.restored:
            return {}
        found[node] = at
    return found
