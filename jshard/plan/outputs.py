"""Decides what kind of array each output is, and in which layout it leaves the program.

An output is a ``ShardArray`` if the arguments' layouts give it a partition or a pending reduction,
if it has the shape of a sharded argument, or if it is large and was computed in pieces. The
exception is plain in, plain out: the gradient and the updated value of a plain argument are plain,
so that a training step gives back what it took and compiles once. No name has a say in any of this.

So with sharded rows in ``x``, ``x @ w`` is a ``ShardArray``, and ``x.sum(0)`` and the gradient of
``w`` are plain.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence

import jax

from jshard.errors import RunTimeSizeError
from jshard.exchange.convert import convert
from jshard.layout import Layout, Partition
from jshard.layout.request import request
from jshard.plan.describe import Graph
from jshard.plan.errors import blaming
from jshard.plan.graph import Need, Node, Offer, Placement, Step, Value
from jshard.plan.lineage import is_gradient, is_new_weight, stands_for_plain, stands_for_sharded

OUTPUT = "the function's output"
# From this size on, an output that was computed in pieces stays in pieces.
_SPLIT_BYTES = 2**20


def even_layout(graph: Graph, aval: jax.core.ShapedArray) -> Layout:
    """The split that a plain array's type states."""
    if not any(aval.sharding.spec):
        return graph.whole(aval.ndim)
    return request(aval.shape, jax.NamedSharding(graph.mesh, aval.sharding.spec)).layout


def kinds(
    graph: Graph,
    inputs: Sequence[Value],
    outputs: Sequence[tuple[Value, jax.core.ShapedArray]],
    placed: Mapping[Value, Layout],
) -> list[Layout | None]:
    """The layout of each output that is a ``ShardArray`` whatever the planner chooses.

    ``placed`` says how plain inputs are split over Auto axes, which their types do not show.
    """
    weights = [y for y, _ in outputs if is_new_weight(y)]
    for y in weights:
        graph.lengths.declare_input(y)
    found = [_layout(graph, y, aval, [*inputs, *weights]) for y, aval in outputs]
    reached = _reached(graph, placed) if any(found) else {}
    return [
        layout and layout.adding(reached.get(y.origin, {}))
        for (y, _), layout in zip(outputs, found)
    ]


def _reached(graph: Graph, placed: Mapping[Value, Layout]) -> dict[Value, dict[int, Partition]]:
    """The dims to which the splits of plain inputs lead, over axes that no ``ShardArray`` uses.

    An ensemble whose keys are split over "e" thus comes out split over "e", as from ``jax.jit``.
    """
    domain = {axis for p in graph.lengths.declared for axis in p.axes}

    def spare(layout: Layout) -> dict[int, Partition]:
        own = {d: p for d, p in layout.sharded.items() if isinstance(p, Partition)}
        return {d: p.descending_from(p) for d, p in own.items() if domain.isdisjoint(p.axes)}

    found = {x: spare(layout) for x, layout in placed.items() if spare(layout)}
    stale = collections.deque(user for x in found for user in x.users)
    while stale:
        node = stale.popleft()
        layouts = [x.forward.adding(found.get(x, {})) for x in node.operands]
        with contextlib.suppress(RunTimeSizeError):
            at = node.place(Offer(layouts, [{}] * len(node.results), node.forward, node.forward))
            for y, layout in zip(node.results, at.restored or at.results):
                if y not in found and spare(layout):
                    found[y] = spare(layout)
                    stale += y.users
    return {y.origin: partitions for y, partitions in found.items()}


def _layout(
    graph: Graph, y: Value, aval: jax.core.ShapedArray, inputs: Sequence[Value]
) -> Layout | None:
    layout, alike = y.forward, [x for x in inputs if x.shape == y.shape]
    if layout.sharded and not layout.partial and stands_for_plain(y, alike):
        return None
    if not any(aval.sharding.spec):
        free = range(y.ndim) if stands_for_sharded(y, alike) else y.created_dims
        # As in `zeros_like(x)`, the whole shape may tell what one length does not.
        if free and len(models := {x.forward.with_partial(None) for x in alike}) == 1:
            like, constrained = models.pop().sharded, graph.lengths.constrained
            if len(free) == y.ndim:
                layout = _like_argument(layout, like) if is_gradient(y) else layout
                unasked = (d for d in _strayed(layout, like) if (y.shape, d) not in constrained)
                layout = layout.with_partitions(dict.fromkeys(unasked))
            layout = layout.adding({d: p.descending_from(p) for d, p in like.items() if d in free})
        layout = graph.lengths.matching(layout, y.shape, y.created_dims)
    if not layout.axes:
        return None
    with blaming(y.site):
        layout = graph.lengths.as_declared(layout)
    if not any(p.is_dynamic for p in layout.sharded.values()):
        layout = layout.adding(even_layout(graph, aval).sharded)
    return layout


def _strayed(layout: Layout, like: Mapping[int, Partition]) -> list[int]:
    """The dims on which an all-to-all has left the mesh axes of another dim of an argument."""
    lost = {p for d, p in like.items() if not (layout.partitions[d] or p.is_dynamic)}
    return [
        d
        for d, p in layout.sharded.items()
        if d not in like and not p.is_dynamic
        if any(q in p.origins and q.axes == p.axes and q.length != p.length for q in lost)
    ]


def _like_argument(layout: Layout, like: Mapping[int, Partition]) -> Layout:
    """A gradient's layout, with the mesh axes of its argument back on their dims."""
    used = {axis for p in like.values() for axis in p.axes}
    stray = {
        d: p
        for d, p in layout.sharded.items()
        if tuple(axis for axis in p.axes if axis in used) != (like[d].axes if d in like else ())
    }
    movable = all(p.derived and not p.is_dynamic for p in stray.values())
    return layout.with_partitions(dict.fromkeys(stray)) if movable else layout


def leave(graph: Graph, y: Value, layout: Layout | None, may_split: bool) -> Node:
    """The node that gives ``y`` in ``layout``, or else plain, unless it ``may_split``."""
    may_split = may_split and not graph.lengths.is_like_plain(y.shape)
    may_split = may_split and y.ndim > 0 and y.size * y.dtype.itemsize >= _SPLIT_BYTES

    def place(offer: Offer) -> Placement:
        given, whole = offer.layouts[0], graph.whole(y.ndim)
        if layout or not y.forward.sharded:
            pieces = given.contiguous().with_partial(None) if may_split else whole
            final = need = layout.adding(pieces.sharded) if layout else pieces
        else:
            # Like that of any weight, the gradient of a plain argument is a sum over the devices.
            final, need = whole, given

        def step(operands: Sequence[Value]) -> Step:
            needs = [Need(operands[0], need, 0 if final.axes else None)]
            return Step(needs, lambda x: convert(x, need, final, True), True, may_gather=True)

        return Placement([need], [final], step)

    site = y.site.renamed(OUTPUT)
    return graph.add(Node(site, [y], [Value(y.aval, y.forward, y.site)], place))
