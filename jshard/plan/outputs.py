"""Decides what kind of array each output is, and in which layout it leaves the program.

An output is a ``ShardArray`` if the arguments' layouts alone give it a partition or a pending
reduction, so no choice of the planner changes its kind. The exception is plain in, plain out: the
gradient and the updated value of a plain argument are plain.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax

from jshard.array import seal
from jshard.exchange.convert import convert
from jshard.layout import Layout, Partition, balanced_sizes
from jshard.layout.request import request
from jshard.plan.describe import Graph
from jshard.plan.errors import run_time_errors
from jshard.plan.graph import Need, Node, Offer, Placement, Step, Value
from jshard.plan.lineage import Path, stands_for_plain

OUTPUT = "the function's output"
# From this size on, a plain output that was computed in pieces stays split, evenly, where it can.
_SPLIT_BYTES = 2**20
_INITIALIZERS = jax.nn.initializers.zeros.__code__.co_filename


def even_layout(graph: Graph, aval: jax.core.ShapedArray) -> Layout:
    """The split that a plain array's type states."""
    if not any(aval.sharding.spec):
        return graph.whole(aval.ndim)
    return request(aval.shape, jax.NamedSharding(graph.mesh, aval.sharding.spec)).layout


def kinds(
    graph: Graph,
    inputs: Sequence[tuple[Path, Value]],
    outputs: Sequence[tuple[Path, Value, jax.core.ShapedArray]],
) -> list[Layout | None]:
    """The layout of each output that is a ``ShardArray``, and ``None`` for the others."""
    weights = [y for _, y, _ in outputs if _is_new_weight(y)]
    for y in weights:
        graph.lengths.declare_input(y)
    models = [x for _, x in inputs] + weights
    return [
        None
        if y.forward.sharded and not y.forward.partial and stands_for_plain(y, path, inputs)
        else _layout(graph, y, aval, models)
        for path, y, aval in outputs
    ]


def _is_new_weight(y: Value) -> bool:
    """Whether JAX's own initializers made ``y``, so that it has a sharded length only by chance."""
    return bool(y.born) and any(f.file_name == _INITIALIZERS for f in y.site.frames)


def _layout(
    graph: Graph, y: Value, aval: jax.core.ShapedArray, models: Sequence[Value]
) -> Layout | None:
    layout = y.forward
    if y.born and not any(aval.sharding.spec):
        # As in `zeros_like(x)`, the whole shape may tell what one length does not.
        alike = {x.forward.with_partial(None) for x in models if x.shape == y.shape}
        if len(alike) == 1:
            like = alike.pop().sharded
            layout = layout.adding(
                {d: p.descending_from(p) for d, p in like.items() if d in y.born}
            )
        layout = graph.lengths.matching(layout, y.shape, y.born)
    if not layout.axes:
        return None
    with run_time_errors(y.site):
        layout = graph.lengths.at_home(layout)
    if not seal.dynamic_partitions(layout):
        layout = layout.adding(even_layout(graph, aval).sharded)
    return layout


def leave(graph: Graph, y: Value, layout: Layout | None, may_split: bool) -> Node:
    """The node that gives ``y`` in ``layout``, or as a plain array, which ``may_split`` evenly."""
    may_split = may_split and not graph.lengths.is_like_plain(y.shape)
    may_split = may_split and y.ndim > 0 and y.size * y.dtype.itemsize >= _SPLIT_BYTES

    def place(offer: Offer) -> Placement:
        given, whole = offer.layouts[0], graph.whole(y.ndim)
        if layout or not y.forward.sharded:
            final = need = layout or (_evenly(given, y.shape) if may_split else whole)
        else:
            # Like that of any weight, the gradient of a plain argument is a sum over the devices.
            final, need = whole, given

        def step(operands: Sequence[Value]) -> Step:
            needs = [Need(operands[0], need, 0 if layout else None)]
            return Step(needs, lambda x: convert(x, need, final, True), True, may_gather=True)

        return Placement([need], [final], step)

    site = y.site.renamed(OUTPUT)
    return graph.add(Node(site, [y], [Value(y.aval, y.forward, y.site)], place))


def _evenly(layout: Layout, shape: Sequence[int]) -> Layout:
    """A layout with no padding over the same mesh axes, as far as dims divide by them."""
    even = Layout(layout.mesh, [None] * len(shape))
    for own, p in layout.sharded.items():
        for dim in (own, *range(len(shape))):
            if shape[dim] % p.shards == 0:
                even = even.adding({dim: Partition(p.axes, balanced_sizes(shape[dim], p.shards))})
    return even
