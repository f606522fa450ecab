"""What the planner knows of an index array that has a route, or that was made from some."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jshard.exchange.route import DevicePlan, Plan, Route
from jshard.layout import Layout, Partition
from jshard.layout.symbols import symbol
from jshard.plan.describe import Op
from jshard.plan.graph import Equation, Value
from jshard.source import Site

UNCHANGING = ("copy", "name", "stop_gradient", "stage", "reshard", "sharding_constraint")


class Source(NamedTuple):
    """A route, with its ``slots`` rearranged like the indices, and zero where it gave none.

    If it is known to have given only a ``span`` of a dim, that is (dim, first, end).
    """

    plan: Plan | DevicePlan
    slots: Value
    table: Value
    span: tuple[int, int, int] | None = None


class Provenance(NamedTuple):
    """Each index is that of a source, or a row of its own device, or one of a few ``numbers``.

    Attributes:
      layout: the devices on which that is so. A source's slots hold on no others.
      numbers: integers, or run-time lengths.
      wrapped: whether the length may have been added to negative indices, as ``x[i]`` does.
      stale: whether another length was added, so that the slots are of no use.
      strict: whether these are still the user's routed indices, so that it is an error to use them
        on other boundaries.
    """

    sources: tuple[Source, ...]
    layout: Layout
    numbers: frozenset[Any] = frozenset()
    wrapped: bool = False
    stale: bool = False
    strict: bool = False

    @property
    def into(self) -> Partition:
        return self.sources[0].plan.into

    @property
    def on_device(self) -> DevicePlan | None:
        """The plan, if the program made the route. Then there is one source, and no numbers."""
        plan = self.sources[0].plan
        return plan if isinstance(plan, DevicePlan) else None

    @property
    def bounded(self) -> bool:
        return all(isinstance(s.plan, Plan) and s.plan.bounded for s in self.sources)

    def holds_in(self, layout: Layout) -> bool:
        """Whether ``layout`` has each index on a device that the slots were made for."""
        pairs = ((p, layout.partitions[d]) for d, p in self.layout.sharded.items())
        return all(own and p.same_boundaries(own) for p, own in pairs)


class Lost(NamedTuple):
    """Marks integers that were computed from routed indices, at a ``site`` that no route passes."""

    site: Site


def provenance_of(x: Value) -> Provenance | None:
    """The provenance of an argument with a route, or of a value that has kept one."""
    if isinstance(x.route, Route):
        source = Source(x.route.plan, x.route.slots, x.route.table)
        return Provenance((source,), x.route.slots.forward, strict=True)
    return x.route if isinstance(x.route, Provenance) else None


def length_of(partition: Partition) -> Any:
    """The logical length of a partition's dim, as a traced function sees it."""
    return symbol(partition.name) if partition.name else partition.length


def _made_by(x: Value, *names: str) -> Equation | None:
    return x.equation if x.equation and x.equation.op.name in names else None


def operands_of(x: Value, name: str) -> Sequence[Value]:
    """The operands from which the primitive ``name`` made ``x``, if it did."""
    return made.operands if (made := _made_by(x, name)) else ()


def _unspread(x: Value) -> Iterator[Value]:
    """``x``, and the values that were broadcast, copied or widened to make it."""
    while True:
        yield x
        if not (made := _made_by(x, *UNCHANGING, "broadcast_in_dim", "convert_element_type")):
            return
        old = made.operands[0]
        wide = x.dtype.kind == "i" and x.dtype.itemsize >= 4 and old.dtype.kind == "i"
        if not (wide or np.can_cast(old.dtype, x.dtype)):
            return
        x = old


def number_in(op: Op, x: Value) -> Any:
    """The one integer or run-time length that fills ``x``, or ``None``."""
    dtypes = []
    for y in _unspread(x):
        dtypes.append(y.dtype)
        if made := _made_by(y, "dim_as_value"):
            return made.op.params["dim"]
        if y.known and not y.ndim:
            return functools.reduce(np.ndarray.astype, dtypes[::-1], op.graph.contents(y)).item()
    return None


def counted_dim(op: Op, x: Value) -> int | None:
    """The dim along which ``x`` counts from 0, like an ``arange``, if there is one."""
    *spread, y = _unspread(x)
    if (made := _made_by(y, "iota")) and y.dtype.kind in "iu" and y.dtype.itemsize >= 4:
        dim = made.op.params["dimension"]
    elif y.constant and y.known and y.ndim == 1 and y.dtype.kind in "iu":
        dim = 0
        if not np.array_equal(op.graph.contents(y), np.arange(y.size)):
            return None
    else:
        return None
    length = y.shape[dim]
    for z in reversed(spread):
        if made := _made_by(z, "broadcast_in_dim"):
            dim = made.op.params["broadcast_dimensions"][dim]
    return dim if x.shape[dim] == length else None
