"""Gathers and scatters that ask for remote rows as they run. This runs inside `on_shards`.

A gather reads its own rows first. It then fetches the others, at most a block of them in each pass,
and fills in the values that they serve. `jshard.exchange.demand` sends the messages.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.demand import Demand, holders
from jshard.exchange.local import local_mask
from jshard.exchange.reduce import from_owner
from jshard.layout import Layout, Partition
from jshard.ops.indexing.combiner import Accumulator, Combiner, Updates
from jshard.ops.indexing.points import Points, as_int32


def route(
    demand: Demand, into: Partition, length: jax.Array | int, layout: Layout, indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The slots and table for a block of indices, as `OnDemand` takes them.

    The slots count from 1, and the table ends in that of row 0, to which JAX clamps.
    """
    true = jnp.ones(indices.shape, bool)
    for dim, partition in layout.sharded.items():
        true &= lax.broadcast_in_dim(local_mask(partition), indices.shape, [dim])
    if indices.dtype != np.int64:
        indices = as_int32(indices)
    indices, true = indices.ravel(), true.ravel()
    rows = jnp.append(jnp.where(indices < 0, indices + length, indices), np.int32(0))
    asked = jnp.append(true, (true & (indices < 0)).any()) & (length > 0)
    owners, rows = holders(into, rows.clip(0, length - 1).astype(np.int32))
    slots, table = demand.survey(owners, rows, asked, layout.axes)
    return slots[:-1] + 1, jnp.append(table, slots[-1] + 1)


class OnDemand(NamedTuple):
    """An exchange of *cells*: a cell is one place along operand ``dims``, and all of the others.

    ``route`` is this device's slots and table, if `jshard.route` has made them already.
    """

    dims: tuple[int, ...]
    demand: Demand
    route: tuple[jax.Array, ...] = ()

    def gather(self, points: Points, block: jax.Array, indices: jax.Array) -> jax.Array:
        """This device's block of the values."""
        local, held, slots, table = self._survey(points, indices)
        cells = self._as_cells(block)

        def visit(first: jax.Array, values: jax.Array) -> jax.Array:
            ghosts = self._as_block(self.demand.fetch(cells, table, first))
            coordinates, here = self._in_ghosts(points, local, slots - first)
            return lax.select(points.along_values(here), points.read(ghosts, coordinates), values)

        values = self.demand.in_passes(table, visit, points.read(block, local))
        if apart := [a for a in points.owner_axes if a not in points.ring]:
            values = from_owner(values, points.along_values(held), apart)
        return values.astype(block.dtype)

    def scatter(
        self,
        points: Points,
        combiner: Combiner,
        target: Accumulator,
        indices: jax.Array,
        updates: Updates,
    ) -> Accumulator:
        """Combines the updates of each remote cell here, so that the cell travels once."""
        local, held, slots, table = self._survey(points, indices)
        block = target.block
        wanted = (held & (updates.coordinates >= 0).all(-1))[..., None]
        width = self.demand.width(block.nbytes // self._count(block))

        def write(target: Accumulator, coordinates: jax.Array, chosen: jax.Array) -> Accumulator:
            coordinates = jnp.where(wanted & chosen[..., None], coordinates, -1)
            written = combiner.write(points, target, updates._replace(coordinates=coordinates))
            return jax.tree.map(self._as_cells, written)

        def receive(target: Accumulator, rows: jax.Array, theirs: Accumulator) -> Accumulator:
            return combiner.merge(target, 0, rows, theirs)

        def visit(first: jax.Array, target: Accumulator) -> Accumulator:
            shape = (self.demand.room + width, *target.block.shape[1:])
            empty = self._as_block(lax.full(shape, combiner.identity(block.dtype), block.dtype))
            place = self._in_ghosts(points, local, slots - first)
            ghosts = write(combiner.target(points, empty), *place)
            return self.demand.send(ghosts, table, first, width, receive, target)

        own = write(target, local, slots < 0)
        as_block = lambda cells: self._as_block(cells, [block.shape[d] for d in self.dims])
        return jax.tree.map(as_block, self.demand.in_passes(table, visit, own))

    def _survey(self, points: Points, indices: jax.Array) -> tuple[jax.Array, ...]:
        """Each point's coordinates from this block's corner, whether the shards of its ring have
        it, and its slot; and the table."""
        coordinates, inside = points.locate(indices)
        local, in_box = points.in_box(points.box(), coordinates)
        places = [points.access.indexed.index(d) for d in self.dims]
        others = [i for i, d in enumerate(points.access.indexed) if d not in self.dims]
        held = in_box[..., np.array(others, np.int32)].all(-1)
        if self.route:
            slots, table = self.route
            return local, held, points.slots(indices, self.dims[0], slots, table[-1]) - 1, table
        owners = cells = jnp.zeros(points.shape, np.int32)
        for dim, place in zip(self.dims, places):
            rows, count = coordinates[..., place], points.access.shape[dim]
            if partition := points.operand.partitions[dim]:
                (shards, rows), count = holders(partition, rows), partition.capacity
                owners = owners * partition.shards + shards
            cells = cells * count + rows
        asked = held & points.true_points() & (coordinates >= 0).all(-1)
        asked = asked & inside if points.access.drops else asked
        sharded = (*points.operand.sharded.values(), *points.values.sharded.values())
        axes = list(dict.fromkeys(a for p in sharded for a in p.axes))
        return local, held, *self.demand.survey(owners, cells, asked, axes)

    def _in_ghosts(
        self, points: Points, local: jax.Array, slots: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The coordinates among the ghosts that are at hand, and which points those serve."""
        ghostly = dict.fromkeys(self.dims, jnp.zeros_like(slots)) | {self.dims[0]: slots}
        columns = zip(points.access.indexed, jnp.unstack(local, axis=-1))
        coordinates = jnp.stack([ghostly.get(d, column) for d, column in columns], -1)
        return coordinates, (slots >= 0) & (slots < self.demand.room)

    def _count(self, block: jax.Array) -> int:
        return math.prod(block.shape[d] for d in self.dims)

    def _as_cells(self, block: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(block, self.dims, range(len(self.dims)))
        return moved.reshape(self._count(block), *moved.shape[len(self.dims) :])

    def _as_block(self, cells: jax.Array, lengths: list[int] | None = None) -> jax.Array:
        """The inverse of `_as_cells`. Ghosts lie along the first of the dims."""
        lengths = lengths or [len(cells)] + [1] * (len(self.dims) - 1)
        block = cells.reshape(*lengths, *cells.shape[1:])
        return jnp.moveaxis(block, range(len(self.dims)), self.dims)
