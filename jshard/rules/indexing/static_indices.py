"""Gathers and scatters whose indices are known while tracing, so that rows need no asking."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.route import Plan
from jshard.exchange.route_tables import tabulate
from jshard.layout import Compound
from jshard.layout.symbols import is_symbolic
from jshard.ops.indexing.access import Access
from jshard.plan.describe import Op
from jshard.plan.factors import Split
from jshard.plan.graph import Value
from jshard.rules.indexing.partitioning import axes_of
from jshard.rules.indexing.provenance import Provenance, Source, columns_of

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

    def relied_on(self) -> dict[int, np.ndarray]:
        """The known columns on exactly which a layout relies, to use in place of the computed ones.

        A column that repeats along a dim, as in a strided grid, has length 1 there.
        """
        found = {}
        for column in sorted(self._read):
            rows = self._column(column).clip(-1, np.iinfo(np.int32).max).astype(np.int32)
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

    def provenance(self, split: Split, dim: int) -> Provenance | None:
        """A route along operand ``dim``, if one dim of the indices is split over the same axes."""
        access, into = self._access, split["row", dim]
        found = [(i, split[v]) for i, v in enumerate(access.index_dims) if v in split]
        if dim not in access.columns or not self._has(dim) or len(found) != 1:
            return None
        ((along, users),) = found
        if isinstance(users, Compound) or set(users.axes) != set(into.axes):
            return None
        pieces = np.split(self._starts(dim), users.offsets[1:], along)
        mesh = self._op.graph.mesh
        axes = {a: mesh.shape[a] for a in users.axes}
        tables = tabulate(into, axes, dict(enumerate(pieces)), ())
        slots = np.concatenate(list(tables.slots.values()), along)[..., None]
        slots_value, table = (
            self._op.graph.constant(x, self._op.site) for x in (slots, tables.table.ravel())
        )
        plan = Plan(into.declared(), users.axes, tables.rounds)
        return Provenance((Source(plan, slots_value, table),), slots_value.forward)


def _varying(array: np.ndarray) -> list[int]:
    """The dims along which an array is not constant."""
    return [i for i in range(array.ndim) if np.diff(array, axis=i).any()]
