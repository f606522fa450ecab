"""Turns a device's block of indices into coordinates. Everything here runs inside `on_shards`.

A *point* is one place along the indexed dims, as each entry of ``i`` names in ``x[i]``. On a shard
that holds the rows 5 to 13, the point at row 7 has the coordinate 2 in the block.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask, local_offset, local_rows, local_size
from jshard.layout import Layout
from jshard.ops.indexing.access import Access
from jshard.ops.platforms import apart_from_its_target

_DROP = lax.GatherScatterMode.FILL_OR_DROP


class Chunk(NamedTuple):
    """Some consecutive places along one ``dim`` of the values, of which the ``true`` ones count."""

    dim: int
    true: jax.Array


@dataclasses.dataclass
class Points:
    """One device's view of an `Access`.

    A window whose rows may lie on several devices is spread into one point a row.

    Attributes:
      operand: the operand's layout.
      values: the layout of the values.
      lengths: the operand's logical shape, traced where it has run-time sizes.
      local_axes: mesh axes along which every point is known to lie on its own device.
      single: whether every window is spread, so that two points either coincide or are apart.
      chunk: the part of the block that is at hand, unless all of it is.
    """

    access: Access
    operand: Layout
    values: Layout
    lengths: Sequence[Any]
    local_axes: Sequence[str] = ()
    single: bool = False
    chunk: Chunk | None = None

    def __post_init__(self) -> None:
        access = self.access
        self.block = list(self.values.block_shape(access.values))
        if self.chunk:
            self.block[self.chunk.dim] = len(self.chunk.true)
        self.spread = {
            d: v
            for d, v in access.windows.items()
            if d in access.indexed
            and (self.single or d in self.operand.sharded or v in self.values.sharded)
        }
        # The dims of the values that have a point for each element.
        self.dims = sorted((*access.index_dims, *self.spread.values()))
        self.shape = tuple(self.block[v] for v in self.dims)
        self.owner_axes = self._axes(self.operand, access.indexed)
        self.user_axes = self._axes(self.values, access.free)
        self.ring = tuple(a for a in self.user_axes if a in self.owner_axes)
        # Along these axes the devices have different points for the same rows.
        self.copies = tuple(a for a in self.user_axes if a not in self.ring)

    def _axes(self, layout: Layout, dims: Sequence[int]) -> tuple[str, ...]:
        axes = (a for d, p in layout.sharded.items() if d in dims for a in p.axes)
        return tuple(a for a in axes if a not in self.local_axes and layout.mesh.shape[a] > 1)

    def _over(self, x: Any, dims: Sequence[int]) -> jax.Array:
        """An array along some ``dims`` of the values, with an element for each point."""
        return lax.broadcast_in_dim(x, self.shape, [self.dims.index(v) for v in dims])

    def _rows(self, dim: int) -> jax.Array:
        """Each point's global row along a dim of the values."""
        partition = self.values.partitions[dim]
        rows = local_rows(partition) if partition else lax.iota(np.int32, self.block[dim])
        return self._over(rows, [dim])

    def _start(self, indices: jax.Array, dim: int) -> jax.Array:
        column = as_int32(indices[..., self.access.columns[dim]])
        return self._over(column, self.access.index_dims)

    def locate(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each point's global coordinates along the indexed dims, and whether it is in range."""
        access, inside = self.access, jnp.ones(self.shape, bool)
        starts = {d: jnp.zeros(self.shape, np.int32) for d in access.indexed}
        for d in access.columns:
            start = self._start(indices, d)
            last = 0 if d in access.tied or self._is_full(d) else self.lengths[d] - access.width(d)
            inside &= (start >= 0) & (start <= last)
            starts[d] = jnp.clip(start, 0, last)
        for d, v in self.spread.items():
            starts[d] += self._rows(v)
        return jnp.stack([starts[d] for d in access.indexed], -1), inside

    def slots(self, indices: jax.Array, dim: int, slots: jax.Array, zero: jax.Array) -> jax.Array:
        """Each point's slot in a route along ``dim``. JAX clamps to row 0, which has ``zero``."""
        slots = self._over(slots[..., 0], self.access.index_dims)
        return jnp.where(self._start(indices, dim) < 0, zero, slots)

    def _is_full(self, dim: int) -> bool:
        return self.access.width(dim) == self.access.shape[dim]

    def true_points(self) -> jax.Array:
        """Which points do not come from padding."""
        padded = {v: p for v, p in self.values.sharded.items() if v in self.dims and p.has_padding}
        true = {v: local_mask(p) for v, p in padded.items()} | dict(filter(None, [self.chunk]))
        masks = (self._over(mask, [v]) for v, mask in true.items())
        return functools.reduce(jnp.logical_and, masks, jnp.ones(self.shape, bool))

    def order(self, lengths: Sequence[Any]) -> jax.Array:
        """Each point's place in global order from 1, with length 1 along the values' other dims."""
        place = jnp.zeros(self.shape, np.int32)
        for v in self.access.index_dims:
            if v in self.access.free:
                place = place * jnp.asarray(lengths[v], np.int32) + self._rows(v)
        return (place + 1).reshape([n if v in self.dims else 1 for v, n in enumerate(self.block)])

    def box(self) -> jax.Array:
        """The first global row and the row count of this device's block, along each indexed dim."""
        spans = [
            (local_offset(p), local_size(p)) if p else (0, self.lengths[d])
            for d, p in enumerate(self.operand.partitions)
            if d in self.access.indexed
        ]
        return jnp.array(list(zip(*spans)), np.int32)

    def in_box(self, box: jax.Array, coordinates: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coordinates from the corner of a `box`, and whether each lies in it."""
        local = coordinates - lax.broadcast_to_rank(box[0], coordinates.ndim)
        return local, (local >= 0) & (local < lax.broadcast_to_rank(box[1], local.ndim))

    def along_values(self, mask: jax.Array) -> jax.Array:
        """A flag for each point, as one for each element of the values' block."""
        return lax.broadcast_in_dim(mask, self.block, self.dims)

    @functools.cached_property
    def _numbers(self) -> tuple[tuple[int, ...], ...]:
        access = self.access
        return (
            tuple(v for v in range(len(self.block)) if v not in self.dims),
            tuple(d for d in access.indexed if d in self.spread or d not in access.windows),
            access.indexed,
            tuple(access.batch),
            tuple(self.dims.index(v) for v in access.batch.values()),
        )

    def read(self, block: jax.Array, coordinates: jax.Array) -> jax.Array:
        """The values at ``coordinates`` of ``block``, which are clamped."""
        access = self.access
        sizes = [
            1 if d in self.spread or d not in access.windows else n
            for d, n in enumerate(block.shape)
        ]
        for d in set(access.indexed) - set(self.spread):
            sizes[d] = access.width(d)
        numbers = lax.GatherDimensionNumbers(*self._numbers)
        return lax.gather(block, coordinates, numbers, sizes, mode="clip")

    def write(self, scatter: Any, block: jax.Array, coordinates: jax.Array, values: Any) -> Any:
        """One of ``lax``'s scatters into ``block``. Coordinates outside it are dropped."""
        numbers = lax.ScatterDimensionNumbers(*self._numbers)
        if coordinates.size == coordinates.shape[-1]:
            # XLA makes the write of one window into that of a slice.
            values = apart_from_its_target(values)
        return scatter(block, coordinates, values, numbers, mode=_DROP)


def as_int32(indices: jax.Array) -> jax.Array:
    """The same indices, of which those out of range stay so."""
    if not np.can_cast(indices.dtype, np.int32):
        low = max(jnp.iinfo(indices.dtype).min, -1)
        indices = jnp.clip(indices, low, jnp.iinfo(np.int32).max)
    return indices.astype(np.int32)
