"""Joins arrays over routed edges, as in adding self edges, with every row left on its device.

In ``jnp.concatenate([senders, jnp.arange(n)])``, consecutive rows on each shard would take most
edges away from their nodes. So each device joins its own blocks, which gives a `Joined` layout.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from jshard.layout import Compound, Partition
from jshard.layout.compound import Joined
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.history import operands_of
from jshard.rules.indexing.provenance import Routes, joined_columns, provenance_of
from jshard.rules.lax import joined


def in_place(op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The result of such a join, or of a slice that undoes one; else ``None``."""
    if not op.graph.analysis(Routes).targets:
        return None
    if op.name == "concatenate":
        return _join(op, *operands)
    if op.name == "slice" and (found := _taken_back(op, *operands) or joined.part(op, *operands)):
        return found
    # A column that is taken out of joined indices is the value that was put in.
    is_column = op.name in ("slice", "gather") and op.shape[-1:] == (1,)
    columns = joined_columns(op, operands) if is_column else ()
    return [y for y in columns if y.forward.axes == operands[0].forward.axes]


def _taken_back(op: Op, x: Value) -> Sequence[Value]:
    """The routed indices that a slice takes out of a join again. The join may then be dead."""
    if not (x.equation and operands_of(x, "concatenate")) or max(op.params["strides"] or [1]) > 1:
        return []
    dim, pieces = x.equation.op.params["dimension"], x.equation.operands
    starts = itertools.accumulate((y.shape[dim] for y in pieces), initial=0)
    taken = (y for y, at in zip(pieces, starts) if at == op.params["start_indices"][dim])
    return [y for y in taken if y.shape == op.shape and provenance_of(op, y)][:1]


def _join(op: Op, *operands: Value) -> list[Value] | None:
    dim = int(op.params["dimension"])
    pieces = [x for x in operands if x.shape[dim] != 0]
    split = [x.forward for x in pieces if dim in x.forward.sharded]
    routed = op.graph.analysis(Routes).targets
    model = next((on for on in split if on.sharded[dim].declared() in routed), None)
    if not model or is_symbolic(op.shape[dim]):
        return None
    edges = model.sharded[dim]
    likely = [p for p in (routed[edges.declared()], edges) if not p.is_dynamic]

    def partition(x: Value) -> Partition | None:
        fitting = (p.descending_from(p) for p in likely if p.length == x.shape[dim])
        return x.forward.partitions[dim] or next(fitting, None)

    found = list(map(partition, pieces))
    parts = [p or edges.balanced(x.shape[dim]) for x, p in zip(pieces, found)]
    spread = sum(np.count_nonzero(p.sizes) > 1 for p in found if p)
    if spread < 2 or any(p.axes != edges.axes or isinstance(p, Compound) for p in parts):
        return None
    rest = model.with_partitions({dim: None}).with_partial(None)
    others = {x.forward.with_partitions({dim: None}) for x in pieces}
    if others - {rest, op.graph.whole(len(op.shape))}:
        return None
    return joined.join(op, pieces, dim, Joined(parts), rest)
