"""The second pass: partitions flow along the nodes, both ways, until nothing changes.

Forward, a node is placed from its operands' layouts. Backward, where it needs an operand split
that is whole so far, it leaves a preference on that operand, which the node before it adopts. Where
it needs one whole that was split only by such means, it marks the dim as needed whole. Both only
accumulate, so the pass ends.

In ``m = noise > 0; (x * m).sum() / m.sum()``, the product prefers ``m`` split like ``x``. That goes
back to the noise, and forward again to ``m.sum()``.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jshard.errors import RunTimeSizeError
from jshard.layout import Compound, Layout, Partition
from jshard.layout.derived import ceil_div, cut_capacity
from jshard.plan.errors import blaming
from jshard.plan.graph import LARGE, Node, Offer, Placement, Preferences, Value, elements
from jshard.plan.lengths import Lengths
from jshard.plan.plan import Plan


def place_forward(node: Node, first: bool = False) -> list[Value]:
    """Places a node from the arguments' layouts alone, and returns the results that changed."""
    layouts, last = [x.forward for x in node.operands], None if first else node.forward
    with blaming(node.site):
        at = node.place(Offer(layouts, [{}] * len(node.results), last, resolve=node.resolve))
    node.forward = at
    changed = []
    for y, layout in zip(node.results, at.restored or at.results):
        if first or layout != y.forward:
            y.forward = layout
            changed.append(y)
    return changed


def flow_forward(nodes: Iterable[Node]) -> None:
    """Places ``nodes`` again, and whatever their results change, as round a loop."""
    stale = _Queue(nodes)
    while stale:
        for y in place_forward(stale.pop()):
            stale.extend(y.users)


class _Queue:
    """A set of nodes that gives the first in the program's order, or in ``reverse`` the last."""

    def __init__(self, nodes: Iterable[Node] = (), reverse: bool = False) -> None:
        self._sign = -1 if reverse else 1
        self._heap: list[int] = []
        self._nodes: dict[int, Node] = {}
        self.extend(nodes)

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if (key := self._sign * node.serial) not in self._nodes:
                self._nodes[key] = node
                heapq.heappush(self._heap, key)

    def discard(self, node: Node) -> bool:
        return self._nodes.pop(self._sign * node.serial, None) is not None

    def pop(self) -> Node:
        while (key := heapq.heappop(self._heap)) not in self._nodes:
            pass
        return self._nodes.pop(key)

    def __bool__(self) -> bool:
        return bool(self._nodes)


class Propagation:
    """Spreads partitions over the nodes of a ``plan``, and writes the outcome into it."""

    def __init__(self, plan: Plan, lengths: Lengths) -> None:
        self.live, self._plan, self._lengths = set(plan.nodes), plan, lengths
        self._stale = _Queue(n for n in plan.nodes if n.forward.open or n.forward.restored)
        self._asking = _Queue(plan.nodes, reverse=True)
        # Each entry that has been written to a table of the plan, with what it replaced.
        self._log: list[tuple[dict[Any, Any], Any, Any]] = []

    def run(self) -> None:
        """Goes on to a fixed point."""
        while self._stale or self._asking:
            while self._stale:
                self._update(self._stale.pop())
            while self._asking:
                node = self._asking.pop()
                if self._stale.discard(node):
                    self._update(node)
                    self._asking.discard(node)
                self._ask(node)

    def prefer(self, x: Value, dim: int, partition: Partition) -> None:
        """Asks for ``x`` to be split so. The first preference for a dim stands."""
        if dim not in self._plan.preferences[x] and dim not in self._plan.needed_whole[x]:
            partition = _uncrowded(partition.descending_from(partition))
            self._write(self._plan.preferences, x, self._plan.preferences[x] | {dim: partition})
            self._revisit(x)

    def attempt(
        self, preferences: Mapping[Value, Preferences], cost: Callable[[set[Node]], float]
    ) -> None:
        """Propagates ``preferences``, and takes that back unless it lowers the ``cost`` of the
        nodes that it affects."""
        self._log.clear()
        for x, own in preferences.items():
            for dim, partition in own.items():
                self.prefer(x, dim, partition)
        self.run()
        placed = {key for _, key, _ in self._log if isinstance(key, Node)}
        users = (u for node in placed for y in (*node.operands, *node.results) for u in y.users)
        affected = placed | self.live.intersection(users)
        after, log = cost(affected), self._log[::-1]
        self._log.clear()
        for entry in log:
            self._write(*entry)
        if after < cost(affected):
            for entry in self._log[::-1]:
                self._write(*entry)

    def _write(self, table: dict[Any, Any], key: Node | Value, entry: Any) -> None:
        self._log.append((table, key, table.pop(key, None)))
        if entry is not None:
            table[key] = entry

    def _revisit(self, x: Value) -> None:
        if x.node:
            self._stale.extend([x.node])
            self._asking.extend([x.node])

    def _update(self, node: Node) -> None:
        with blaming(node.site):
            self._write(self._plan.placements, node, at := _place(self._plan, node))
        self._asking.extend([node])
        for y, layout in zip(node.results, _held(node, at)):
            if layout != self._plan.layout(y):
                self._write(self._plan.layouts, y, layout)
                self._stale.extend(user for user in y.users if user in self.live)

    def _ask(self, node: Node) -> None:
        needed_whole = self._plan.needed_whole
        for x, need in self._plan.inputs(node):
            if need is (layout := self._plan.layout(x)):
                continue
            for dim, p in need.sharded.items():
                if not layout.partitions[dim] and set(p.axes).isdisjoint(layout.axes):
                    self.prefer(x, dim, p)
            for dim, p in _inferred(x, layout).items():
                lost = not set(p.axes) <= set(need.axes)
                if lost and dim not in needed_whole[x] and not self._is_collected(x):
                    causes = (site for y in node.results for site in needed_whole[y].values())
                    self._write(needed_whole, x, needed_whole[x] | {dim: next(causes, node.site)})
                    self._revisit(x)

    def _is_collected(self, x: Value) -> bool:
        """Whether a value that is needed whole is better computed in pieces and then put together.

        That is so for a summary of something larger, and for a field that came from sharded data,
        where all that lies between would otherwise be whole.
        """
        assert x.node
        if any(y.forward.axes for y in x.node.operands):
            return False
        blocks = [elements(y.shape, need) for y, need in self._plan.inputs(x.node) if need.sharded]
        if blocks and x.size <= max(blocks) and x.size < max(y.size for y in x.node.operands):
            return True
        return not x.from_plain and x.size >= LARGE and not self._lengths.is_like_plain(x.shape)


def _inferred(x: Value, layout: Layout) -> dict[int, Partition]:
    """The partitions of ``layout`` over mesh axes that the arguments alone do not give ``x``."""
    return {d: p for d, p in layout.sharded.items() if not set(p.axes) <= set(x.forward.axes)}


def _held(node: Node, at: Placement) -> list[Layout]:
    """The results' layouts. One stays where it was computed, unless that is whole."""
    each = zip(node.results, at.results, at.restored or at.results)
    return [made if set(y.forward.axes) <= set(made.axes) else back for y, made, back in each]


def _place(plan: Plan, node: Node) -> Placement:
    """The best placement that splits no result along a dim which is needed whole."""
    banned: frozenset[str] = frozenset()
    while True:
        at = _place_without(plan, node, banned)
        refused = {
            axis
            for y, layout in zip(node.results, _held(node, at))
            for dim, p in _inferred(y, layout).items()
            for axis in p.axes
            if dim in plan.needed_whole[y]
        }
        if refused <= banned:
            return at
        banned |= refused


def _place_without(plan: Plan, node: Node, banned: frozenset[str]) -> Placement:
    """Takes the operands where they are, if that does no harm, and else where they belong."""

    def allowed(partitions: dict[int, Partition], axes: frozenset[str]) -> dict[int, Partition]:
        return {d: p for d, p in partitions.items() if axes.isdisjoint(p.axes)}

    def as_given(x: Value, axes: frozenset[str]) -> Layout:
        return x.forward.adding(allowed(_inferred(x, plan.layout(x)), axes))

    def place(layouts: Sequence[Layout]) -> Placement:
        preferences = [allowed(plan.preferences[y], banned) for y in node.results]
        last = plan.placement(node)
        return node.place(Offer(layouts, preferences, last, node.forward, banned, node.resolve))

    given_axes = frozenset(axis for x in node.operands for axis in x.forward.axes)
    safe = [as_given(x, given_axes | banned) for x in node.operands]
    found = [as_given(x, banned) if node.rigid or banned else plan.layout(x) for x in node.operands]
    if found != safe:
        try:
            if _is_harmless(node, found, at := place(found)):
                return at
        except RunTimeSizeError:
            pass
    return place(safe)


def _is_harmless(node: Node, given: Sequence[Layout], at: Placement) -> bool:
    """Whether a placement moves no mesh axis of the arguments', and holds no more than it must."""
    for x, layout, need in zip(node.operands, given, at.operands):
        fixed = (d for d, p in layout.sharded.items() if set(p.axes) & set(x.forward.axes))
        if any(layout.spec[d] != need.spec[d] for d in fixed):
            return False
    largest = max((elements(x.shape, n) for x, n in zip(node.operands, at.operands)), default=0)
    return all(
        set(usual.axes) <= set(made.axes)
        and made.partial == usual.partial
        and elements(y.shape, made) <= max(largest, 1.5 * elements(y.shape, usual))
        for y, made, usual in zip(node.results, at.results, node.forward.results)
    )


def _uncrowded(p: Partition) -> Partition:
    """``p``, unless it piles rows on one device, as the rows beyond the end of a slice would."""
    if p.is_dynamic or isinstance(p, Compound):
        return p
    fair = max(ceil_div(p.length, p.shards), *(_scaled_capacity(o, p) for o in p.origins))
    return p if p.capacity <= 1.4 * fair + 8 else p.balanced()


def _scaled_capacity(origin: Partition, p: Partition) -> float:
    """The capacity that the rows of ``p`` would have, were they as lopsided as ``origin``."""
    if origin.is_dynamic:
        return origin.capacity
    return cut_capacity(origin, p.shards) * max(p.length / max(origin.length, 1), 1)
