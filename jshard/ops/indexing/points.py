"""Turns a device's block of indices into coordinates. Everything here runs inside `on_shards`.

A *point* is one place along the indexed dims, as each entry of ``i`` names in ``x[i]``. On a shard
that holds the rows 5 to 13, the point at row 7 has the coordinate 2 in the block.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask, local_offset, local_rows, local_size, shard_index
from jshard.exchange.reorder import position
from jshard.exchange.scope import true_length
from jshard.layout import DimLayout, Layout, Partition
from jshard.ops.indexing.access import Access
from jshard.ops.platforms import apart_from_its_target

# For each indexed dim of the operand, an array with an element for each point.
Coordinates = dict[int, jax.Array]
# For each sharded indexed dim, the first global row of a block and its row count. Where the rows
# are not consecutive, it has the number of the shard.
BlockBounds = dict[int, jax.Array]


class Chunk(NamedTuple):
    """Some consecutive places along one ``dim`` of the values, of which the ``true`` ones count.

    Within one turn of a loop, equal chunks with equal ``request``s name the same remote rows.
    """

    dim: int
    true: jax.Array
    request: Hashable


@dataclasses.dataclass
class Points:
    """One device's view of an `Access`.

    A window whose rows may lie on several devices is spread into one point a row.

    Attributes:
      operand: the operand's layout.
      values: the layout of the values.
      local_axes: mesh axes along which every point is known to lie on its own device.
      single: whether every window is spread, so that two points either coincide or are apart.
      chunk: the part of the block that is at hand, unless all of it is.
      indices: the columns of that part of the indices.
    """

    access: Access
    operand: Layout
    values: Layout
    local_axes: Sequence[str] = ()
    single: bool = False
    chunk: Chunk | None = None
    indices: Sequence[jax.Array] = ()

    def __post_init__(self) -> None:
        access = self.access
        self.block = list(self.values.block_shape(access.values))
        if self.chunk:
            self.block[self.chunk.dim] = len(self.chunk.true)
        self.split = {d: p for d, p in self.operand.sharded.items() if d in access.indexed}
        self.spread = {
            d: v
            for d, v in access.windows.items()
            if d in access.indexed and (self.single or d in self.split or v in self.values.sharded)
        }
        # The indexed dims along which a point is one element.
        self.collapsed = [d for d in access.indexed if d in self.spread or d not in access.windows]
        # The dims of the values that have a point for each element.
        self.dims = sorted((*access.index_dims, *self.spread.values()))
        self.shape = tuple(self.block[v] for v in self.dims)
        owners, users = self._axes(self.operand, self.split), self._axes(self.values, access.free)
        # The mesh axes that split both the rows and the points, only the points, or only the rows.
        self.ring = tuple(a for a in users if a in owners)
        self.copies = tuple(a for a in users if a not in owners)
        self.apart = tuple(a for a in owners if a not in users)

    def _axes(self, layout: Layout, dims: Iterable[int]) -> list[str]:
        axes = (a for d, p in layout.sharded.items() if d in dims for a in p.axes)
        return [a for a in axes if a not in self.local_axes and layout.mesh.shape[a] > 1]

    def _over(self, x: jax.Array, dims: Sequence[int]) -> jax.Array:
        """An array along some ``dims`` of the values, with an element for each point."""
        return lax.broadcast_in_dim(x, self.shape, [self.dims.index(v) for v in dims])

    def _rows(self, dim: int) -> jax.Array:
        """Each point's global row along a dim of the values."""
        partition = self.values.partitions[dim]
        rows = local_rows(partition) if partition else lax.iota(np.int32, self.block[dim])
        return self._over(rows, [dim])

    def _start(self, dim: int) -> jax.Array:
        """Where each point's window starts along ``dim``, as the indices give it."""
        if dim not in self.access.columns:
            return jnp.zeros(self.shape, np.int32)
        return self._over(as_int32(self.indices[self.access.columns[dim]]), self.access.index_dims)

    def _last(self, dim: int) -> jax.Array | int:
        last = true_length(self.access.shape[dim] - self.access.width(dim))
        return last.astype(np.int32) if isinstance(last, jax.Array) else last

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        """The global ones. A window that is out of range is moved into it."""
        starts = {d: jnp.clip(self._start(d), 0, self._last(d)) for d in self.access.indexed}
        return starts | {d: starts[d] + self._rows(v) for d, v in self.spread.items()}

    @functools.cached_property
    def inside(self) -> jax.Array:
        """Which points the access does not drop."""
        starts = {d: self._start(d) for d in self.access.columns if self.access.drops}
        return self.all((s >= 0) & (s <= self._last(d)) for d, s in starts.items())

    @functools.cached_property
    def true(self) -> jax.Array:
        """Which points do not come from padding."""
        padded = {v: p for v, p in self.values.sharded.items() if v in self.dims and p.has_padding}
        true = {v: local_mask(p) for v, p in padded.items()}
        true |= {self.chunk.dim: self.chunk.true} if self.chunk else {}
        return self.all(self._over(mask, [v]) for v, mask in true.items())

    def written(self, coordinates: Coordinates) -> Coordinates:
        """The ``coordinates`` at which a scatter writes. The others lie outside every block."""
        return only(self.true & self.inside, coordinates)

    def all(self, masks: Iterable[jax.Array]) -> jax.Array:
        """The points at which all ``masks`` hold."""
        return functools.reduce(lax.bitwise_and, list(masks) or [jnp.ones(self.shape, bool)])

    def slots(self, dim: int, slots: jax.Array, zero: jax.Array) -> jax.Array:
        """Each point's slot in a route along ``dim``. JAX clamps to row 0, which has ``zero``."""
        slots = self._over(lax.squeeze(slots, [-1]), self.access.index_dims)
        return jnp.where(self._start(dim) < 0, zero, slots)

    def order(self) -> jax.Array:
        """Each point's place in global order from 1, with length 1 along the values' other dims."""
        access, place = self.access, jnp.zeros(self.shape, np.int32)
        for v in (v for v in access.index_dims if v in access.free):
            place = place * jnp.asarray(true_length(access.values[v]), np.int32) + self._rows(v)
        return (place + 1).reshape([n if v in self.dims else 1 for v, n in enumerate(self.block)])

    def box(self) -> BlockBounds:
        """That of this device's block."""

        def span(p: DimLayout) -> Any:
            if isinstance(p, Partition):
                return local_offset(p), local_size(p)
            return shard_index(p.axes)

        return {d: jnp.array(span(p), np.int32) for d, p in self.split.items()}

    def in_box(self, box: BlockBounds, coordinates: Coordinates) -> tuple[Coordinates, Coordinates]:
        """The coordinates in the block of a ``box``, and whether each of its dims has them."""
        local, held = dict(coordinates), {}
        for d, span in box.items():
            if span.ndim:
                local[d] = coordinates[d] - span[0]
                held[d] = (local[d] >= 0) & (local[d] < span[1])
            else:
                place, here = position(self.split[d], span, coordinates[d])
                held[d] = here & (coordinates[d] >= 0)
                local[d] = jnp.where(held[d], place, -1)
        return local, held

    def select(self, mask: jax.Array, values: jax.Array, others: jax.Array) -> jax.Array:
        """``values`` at the points of ``mask``, and ``others`` at the rest."""
        return lax.select(lax.broadcast_in_dim(mask, self.block, self.dims), values, others)

    def _numbers(self) -> tuple[tuple[int, ...], ...]:
        batch = self.access.batch
        windows = (v for v in range(len(self.block)) if v not in self.dims)
        batched = tuple(map(self.dims.index, batch.values()))
        return tuple(windows), tuple(self.collapsed), self.access.indexed, tuple(batch), batched

    def _stacked(self, coordinates: Coordinates) -> jax.Array:
        columns = [lax.expand_dims(coordinates[d], [-1]) for d in self.access.indexed]
        return lax.concatenate(columns, len(self.shape))

    def read(self, block: jax.Array, coordinates: Coordinates) -> jax.Array:
        """The values at ``coordinates`` of ``block``, which are clamped."""
        access = self.access
        sizes = dict(enumerate(block.shape)) | {d: access.width(d) for d in access.indexed}
        sizes |= dict.fromkeys((*self.collapsed, *access.batch), 1)
        numbers = lax.GatherDimensionNumbers(*self._numbers())
        return lax.gather(
            block, self._stacked(coordinates), numbers, [*sizes.values()], mode="clip"
        )

    def write(
        self,
        scatter: Callable[..., jax.Array],
        block: jax.Array,
        at: Coordinates,
        values: jax.Array,
    ) -> jax.Array:
        """One of ``lax``'s scatters into ``block``. Coordinates outside it are dropped."""
        if np.prod(self.shape) == 1:
            # XLA makes the write of one window into that of a slice.
            values = apart_from_its_target(values)
        numbers = lax.ScatterDimensionNumbers(*self._numbers())
        mode = lax.GatherScatterMode.FILL_OR_DROP
        return scatter(block, self._stacked(at), values, dimension_numbers=numbers, mode=mode)


def only(mask: jax.Array, coordinates: Coordinates) -> Coordinates:
    """The coordinates at the points of ``mask``. The others lie outside every block."""
    dim = min(coordinates)
    return coordinates | {dim: jnp.where(mask, coordinates[dim], -1)}


def as_int32(indices: jax.Array) -> jax.Array:
    """The same indices, of which those out of range stay so."""
    if not np.can_cast(indices.dtype, np.int32):
        low = max(jnp.iinfo(indices.dtype).min, -1)
        indices = jnp.clip(indices, low, jnp.iinfo(np.int32).max)
    return indices.astype(np.int32)
