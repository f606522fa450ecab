"""Gathers and scatters whose indices depend on constants alone, and so are known while tracing.

``x.at[1:-1]`` becomes a slice. ``x[jnp.repeat(rows, 2)]`` leaves each value beside its row. Indices
in any other order get a route, which is compiled into the program.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.route import Plan
from jshard.exchange.route_tables import tabulate
from jshard.layout import Compound, Layout
from jshard.layout.symbols import is_symbolic
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.points import Points
from jshard.plan.describe import Op
from jshard.plan.factors import Split
from jshard.plan.graph import LARGE, Value
from jshard.rules.indexing.partitioning import axes_of
from jshard.rules.indexing.provenance import REARRANGING, Provenance, Source, columns_of
from jshard.rules.lax.pointwise import is_pointwise

COMBINE = {
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-max": jnp.maximum,
    "scatter-min": jnp.minimum,
}


class StaticIndices:
    """The columns of an access's indices that are known. Each is computed only if it matters.

    In ``x[jnp.arange(n), labels]`` one column of two is.
    """

    def __init__(self, op: Op, access: Access, indices: Value) -> None:
        self._op, self._access, self._indices = op, access, indices
        # For each column, the known value that holds it and its place there.
        own = [(indices, i) for i in range(indices.shape[-1])]
        joined = own if indices.known else [(x, 0) for x in columns_of(indices)]
        self._columns = {c: (x, i) for c, (x, i) in enumerate(joined) if x and x.known}
        self._read: set[int] = set()

    @staticmethod
    def of(op: Op, access: Access, indices: Value) -> StaticIndices | None:
        """``None`` unless some column, and every length that matters, is a constant."""
        lengths = [access.shape[d] for d in access.indexed] + list(indices.shape)
        found = None if any(map(is_symbolic, lengths)) else StaticIndices(op, access, indices)
        return found if found and (found._columns or not access.columns) else None

    def _has(self, dim: int) -> bool:
        return dim not in self._access.columns or self._access.columns[dim] in self._columns

    def _column(self, column: int) -> np.ndarray:
        piece, place = self._columns[column]
        return self._op.graph.contents(piece)[..., place].astype(np.int64)

    def _given(self, dim: int) -> np.ndarray:
        if dim not in self._access.columns:
            return np.zeros(self._indices.shape[:-1], np.int64)
        self._read.add(self._access.columns[dim])
        return self._column(self._access.columns[dim])

    def tables(self) -> dict[int, np.ndarray]:
        """The columns on which a layout or a route relies, unless the program can compute them
        both cheaply and exactly. One that repeats along a dim has length 1 there."""
        found = {}
        for column in sorted(c for c in self._read if not _is_arithmetic(self._columns[c][0])):
            rows = self._column(column).clip(-1, np.iinfo(np.int32).max).astype(np.int32)
            rows = rows.astype(np.int16) if rows.max(initial=0) < 2**15 else rows
            varying = _varying(rows)
            found[column] = rows[
                tuple(slice(None if i in varying else 1) for i in range(rows.ndim))
            ]
        return found

    def _starts(self, dim: int) -> np.ndarray:
        """Where each window starts along an operand dim, once clamped."""
        access = self._access
        last = 0 if dim in access.tied else access.shape[dim] - access.width(dim)
        return self._given(dim).clip(0, last)

    @property
    def is_one_window(self) -> bool:
        """Whether the access is a static slice, as JAX writes ``x.at[1:-1]``."""
        return math.prod(self._indices.shape[:-1]) == 1 and all(
            map(self._has, self._access.columns)
        )

    def as_slice(self, x: Value, updates: Value | None = None) -> list[Value]:
        """The result for one window, by the rules for slices."""
        op, access, dims = self._op, self._access, range(x.ndim)
        starts = [self._starts(d).item() for d in dims]
        if access.drops and starts != [self._given(d).item() for d in dims]:
            if updates is not None:
                return [x]
            return op.expand(lambda: lax.full(op.shape, op.params["fill_value"], x.dtype))
        limits = [start + access.width(d) for d, start in enumerate(starts)]
        collapsed = [d for d in dims if d not in access.windows]

        def read(x: jax.Array) -> jax.Array:
            window = lax.squeeze(lax.slice(x, starts, limits), collapsed)
            return lax.expand_dims(window, access.index_dims)

        def write(x: jax.Array, updates: jax.Array) -> jax.Array:
            window = lax.expand_dims(lax.squeeze(updates, access.index_dims), collapsed)
            if op.name in COMBINE:
                window = COMBINE[op.name](lax.slice(x, starts, limits), window)
            return lax.dynamic_update_slice(x, window, starts, allow_negative_indices=False)

        return op.expand(read, x) if updates is None else op.expand(write, x, updates)

    def _run(self, dim: int) -> tuple[int, np.ndarray] | None:
        """The one free dim along which the rows of operand ``dim`` ascend, and those rows."""
        access, starts = self._access, self._starts(dim)
        varying = _varying(starts)
        if not varying and access.width(dim) > 1:
            return access.windows[dim], starts.flat[0] + np.arange(access.width(dim))
        if len(varying) != 1 or access.width(dim) > 1:
            return None
        along = access.index_dims[varying[0]]
        rows = starts[tuple(slice(None) if i in varying else 0 for i in range(starts.ndim))]
        return (along, rows) if along in access.free and (np.diff(rows) >= 0).all() else None

    def localize(self, split: Split) -> tuple[Split, tuple[str, ...]]:
        """Splits the values so that each lies with its row, and returns the axes where they do."""
        access, split = self._access, dict(split)
        local_axes: tuple[str, ...] = ()
        for dim in access.indexed:
            held = split.get(("row", dim))
            if not held or not self._has(dim) or not (run := self._run(dim)):
                continue
            along, rows = run
            sizes = np.diff(np.searchsorted(rows, held.bounds))
            # Indices that crowd into one shard would give it nearly all the values.
            crowded = sizes.max() > 1.5 * held.capacity * max(len(rows) / held.length, 1)
            others = axes_of(split, [v for v in access.free if v != along])
            movable = set(axes_of(split, [along])) <= set(held.axes)
            if movable and not crowded and set(held.axes).isdisjoint(others):
                local, local_axes = held.derive(sizes), (*local_axes, *held.axes)
                if along not in split or not local.same_boundaries(split[along]):
                    split[along] = local
        return split, local_axes

    def route(self, points: Points, index: Layout) -> tuple[Provenance, int] | None:
        """A route, and the operand dim that it serves, if that alone is sharded, and one dim of
        the indices is split over the same mesh axes."""
        access, graph = self._access, self._op.graph
        held = [(d, p) for d, p in points.operand.sharded.items() if d in access.indexed]
        if len(held) != 1 or len(index.sharded) != 1 or points.local_axes:
            return None
        ((dim, into),), ((along, users),) = held, index.sharded.items()
        if dim not in access.columns or not self._has(dim) or access.width(dim) != 1:
            return None
        if isinstance(users, Compound) or set(users.axes) != set(into.axes):
            return None
        pieces = np.split(self._starts(dim), users.offsets[1:], along)
        axes = {a: graph.mesh.shape[a] for a in users.axes}
        tables = tabulate(into, axes, dict(enumerate(pieces)), ())
        plan = Plan(into.declared(), users.axes, tables.rounds)
        row = math.prod(points.operand.block_shape(access.shape)) // into.capacity
        if plan.ghosts > into.capacity and plan.ghosts * row > 2 * math.prod(points.block):
            # The indices name few elements of many rows, so it is better to ask for those alone.
            return None
        slots = _slots_by_row(pieces, list(tables.slots.values()), into.length)
        if slots is None:
            slots = np.concatenate(list(tables.slots.values()), along)[..., None]
        arrays = (graph.constant(x, self._op.site) for x in (slots, tables.table.ravel()))
        return Provenance((Source(plan, *arrays),), index), dim


def _is_arithmetic(x: Value) -> bool:
    """Whether ``x`` comes from iotas and small constants by elementwise steps on integers."""
    stack, seen = [x], {x}
    while stack:
        y = stack.pop()
        if y.constant and y.size < LARGE and y.dtype.kind in "iub":
            continue
        if not y.equation or y.dtype.kind not in "iub":
            return False
        op, operands, _ = y.equation
        moves = op.name in ("iota", "concatenate", "stack", *REARRANGING)
        if not (moves or is_pointwise(op.name)):
            return False
        stack += set(operands) - seen
        seen.update(operands)
    return True


def _slots_by_row(
    rows: Sequence[np.ndarray], slots: Sequence[np.ndarray], length: int
) -> np.ndarray | None:
    """The slots as `LocalRoute` takes them by row, if each device's indices name a range of rows
    that is much shorter than they are, as those of a grid with several columns do."""
    firsts, span = [], 1
    for named in map(np.unique, rows):
        gaps = np.diff(named, prepend=named[-1:] - length)
        firsts.append(named[gaps.argmax()] if named.size else 0)
        span = max(span, length + 1 - gaps.max(initial=0) if named.size else 0)
    if 2 * span > max(x.size for x in rows):
        return None
    table = np.zeros((len(rows), 1 + span), np.int32)
    for part, first, named, own in zip(table, firsts, rows, slots):
        part[0], part[1 + (named - first) % length] = first, own
    return table.ravel()


def _varying(array: np.ndarray) -> list[int]:
    """The dims along which an array is not constant."""
    return [i for i in range(array.ndim) if np.diff(array, axis=i).any()]
