"""Chooses how indexing reaches remote rows: by a route, on demand, or round the ring."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jshard.array.alignment import describe_split
from jshard.errors import ShardAlignmentError
from jshard.exchange.demand import Demand
from jshard.exchange.route import Plan
from jshard.layout import Layout, Partition
from jshard.layout.derived import mapped
from jshard.layout.layout import shard_count
from jshard.layout.symbols import is_formula, is_symbolic
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.kernels import Strategy
from jshard.ops.indexing.on_demand import OnDemand
from jshard.ops.indexing.points import Points
from jshard.ops.indexing.routed import Routed
from jshard.plan.describe import Op
from jshard.plan.graph import Need, Value
from jshard.rules.indexing.device_routes import table_layout
from jshard.rules.indexing.provenance import (
    Lost,
    Provenance,
    columns_of,
    length_of,
    operands_of,
    provenance_of,
    recorded,
)
from jshard.rules.indexing.provenance_rules import LARGEST
from jshard.rules.lax.shapes import true_length

# How many rows every device may get beside its ghosts: a fill index, a spare segment.
_SHARED_ROWS = 16
# A block of so few bytes goes round the ring sooner than it could be asked for.
_SMALL_BYTES = 1024
_COMMUTING = ("sum", "max", "min")


class Column(NamedTuple):
    """The ``provenance`` of the indices into operand ``dim``."""

    provenance: Provenance
    dim: int


class Choice(NamedTuple):
    """``make`` gives the strategy from blocks of ``needs``. `explain` shows the ``note``."""

    make: Callable[..., Strategy]
    needs: Sequence[Need] = ()
    note: str | None = None


def routed_column(op: Op, access: Access, x: Value, indices: Value) -> Column | None:
    """The indexed dim whose indices have a route, a sharded one before others."""
    columns = columns_of(indices)
    found = [
        Column(provenance, dim)
        for dim, i in access.columns.items()
        if dim in access.indexed
        and (column := columns[i])
        and (provenance := provenance_of(op, column))
    ]
    return min(found, key=lambda column: column.dim not in x.forward.sharded, default=None)


def served(provenance: Provenance, length: Any) -> Partition | None:
    """The partition in which a route serves ``length`` rows: its own, or with a few spare rows."""
    into = provenance.into
    if length == length_of(into):
        return into
    if provenance.on_device or into.is_dynamic or is_symbolic(length):
        return None
    spare = 0 < into.length < length <= into.length + _SHARED_ROWS
    return mapped(into, length, lambda row: row) if spare else None


def check_target(op: Op, provenance: Provenance, x: Value, dim: int, own: Partition) -> None:
    """Raises unless a dim's ``own`` partition is the one that the route serves, or yields to it."""
    into = provenance.into
    yields = own.derived and (x.shape[dim] == length_of(into) or _has_spare_rows(own, into))
    if own.same_boundaries(into) or yields or op.graph.policies.on_misaligned == "reshard":
        return
    raise ShardAlignmentError(
        f"{op.site} uses a route on another partition than its own.\n"
        f"  {provenance.sources[0].table.label}: was made for {describe_split(into)}\n"
        f"  {x.label or 'the operand'}, of shape {x.shape}: dim {dim} has {describe_split(own)}\n"
        "Make a route for this array with jshard.route(indices, into=x), or move the array with "
        "jshard.align."
    )


def _has_spare_rows(own: Partition, into: Partition) -> bool:
    """Whether a derived dim is the route's with rows added, such as a segment for padded edges."""
    if own.is_dynamic or into.is_dynamic:
        return is_formula(own.name or "")
    return own.length > into.length and own.length not in map(length_of, own.origins)


def choose(
    op: Op, points: Points, kind: str, indices: Need, find_column: Callable[[], Column | None]
) -> Choice:
    """The strategy for a gather, whose ``kind`` is "read", or for a scatter."""
    ring = lambda why: Choice(lambda: None, note=f"sends whole blocks round the ring, since {why}")
    unordered = kind == "read" or kind in _COMMUTING
    if kind == "apply" and points.user_axes:
        return ring("the function must be applied once for each index")
    if points.copies and not unordered:
        return ring(f"the updates are split over {points.copies} and the rows are not")
    if not points.ring:
        return Choice(lambda: None)
    column = find_column()
    if column and (choice := _by_route(op, points, unordered, indices.layout, column)):
        return choice
    why = _why_no_route(op, indices.value, column)
    dims = _cell_dims(points)
    if not dims:
        return ring("the indices are split over only some of the mesh axes that split the rows")
    block = points.operand.block_shape(points.access.shape)
    axes = tuple(a for d in dims if (p := points.operand.partitions[d]) for a in p.axes)
    shards, count = shard_count(op.graph.mesh, axes), math.prod(points.shape)
    demand = Demand(axes, shards, math.prod(block[d] for d in dims), count)
    itemsize = op.avals[0].dtype.itemsize
    block_bytes = math.prod(block) * itemsize
    values_bytes = math.prod(points.block) * itemsize + 4 * count * len(points.access.indexed)
    if min(block_bytes, values_bytes) <= _SMALL_BYTES or not demand.fits:
        return ring(f"{why}, and the blocks are too {'small' if demand.fits else 'large'} to ask")
    if 2 * shards * values_bytes < demand.most * (block_bytes // demand.rows):
        return ring(f"{why}, and the values are lighter than the rows that they name")
    return Choice(lambda: OnDemand(dims, demand), note=_asking(demand, why))


def _asking(demand: Demand, why: str) -> str:
    return (
        f"asks for remote rows as it runs, since {why}. It sends as many messages as that takes, "
        f"of which one is counted. Indices that name rows everywhere take up to {demand.most} "
        "rows round the whole ring"
    )


def _why_no_route(op: Op, indices: Value, column: Column | None) -> str:
    if column:
        return "the route of its indices does not fit this array or operation"
    joined = operands_of(indices, "concatenate")
    marks = [lost for x in (*joined, indices) if isinstance(lost := recorded(op, x), Lost)]
    return "its indices " + (f"lost their route in {marks[0].site}" if marks else "have no route")


def _cell_dims(points: Points) -> tuple[int, ...]:
    """The dims along which a request names one place: those that the ring partitioning, and for few
    points the other indexed ones too. There are none if the ring splits only a part of a dim."""
    access, operand = points.access, points.operand
    split = {d: p for d, p in operand.sharded.items() if d in access.indexed}
    dims = [d for d, p in split.items() if set(p.axes) & set(points.ring)]
    used = (a for d in dims for a in split[d].axes if operand.mesh.shape[a] > 1)
    if not set(used) <= set(points.ring):
        return ()
    single = [d for d in access.indexed if d in points.spread or d not in access.windows]
    finer = [*dims, *(d for d in single if d not in split)]
    cells = math.prod(operand.block_shape(access.shape)[d] for d in finer)
    sparse = 4 * math.prod(points.shape) < cells < LARGEST // (operand.mesh.size + 1)
    return tuple(finer if sparse else dims)


def _by_route(
    op: Op, points: Points, unordered: bool, index: Layout, column: Column
) -> Choice | None:
    """For an access that has one sharded indexed dim, and is laid out as its route planned."""
    (provenance, dim), access = column, points.access
    split = [d for d in access.indexed if d in points.operand.sharded]
    if split != [dim] or points.local_axes or access.width(dim) != 1:
        return None
    own, wanted = points.operand.sharded[dim], served(provenance, access.shape[dim])
    if provenance.stale or not (
        wanted and own.same_boundaries(wanted) and provenance.holds_in(index)
    ):
        return None
    needs = [
        need
        for s in provenance.sources
        for need in (Need(s.slots, index), Need(s.table, table_layout(op, s.plan)))
    ]
    if made := provenance.on_device:
        note = _asking(made.demand, "its route was made in the program")
        return Choice(lambda *route: OnDemand((dim,), made.demand, route), needs, note)
    plans = [s.plan for s in provenance.sources if isinstance(s.plan, Plan)]
    numbers = _shared_rows(provenance, access, access.shape[dim])
    if any(p.rounds is None for p in plans) or len(numbers) > (_SHARED_ROWS + 1) * unordered:
        return None

    def make(*arrays: jax.Array) -> Strategy:
        routes = list(zip(plans, arrays[::2], arrays[1::2]))
        return Routed(dim, routes, list(map(true_length, numbers)))

    return Choice(make, needs)


def _shared_rows(provenance: Provenance, access: Access, length: Any) -> list[Any]:
    """The rows that every device may name: the spare ones, and the provenance's numbers."""
    rows = (
        set()
        if length == length_of(provenance.into)
        else set(range(provenance.into.length, length))
    )
    end = LARGEST if is_symbolic(length) else length
    for n in provenance.numbers:
        outside = n == length if is_symbolic(n) else not 0 <= n < end
        if not (outside and access.drops):
            rows.add(n if is_symbolic(n) else min(max(n, 0), end - 1))
    return sorted(rows, key=str)
