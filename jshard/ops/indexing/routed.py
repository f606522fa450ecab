"""Gathers and scatters by routes that were made on the host. This runs inside `on_shards`.

A block of 5 rows that names 2 rows of others is extended to 7. Its indices then name rows of that
extended block, and a scatter sends the last 2 back to their owners.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.demand import NO_ROW
from jshard.exchange.local import local_offset, local_size, where_rows
from jshard.exchange.reduce import from_owner
from jshard.exchange.route import Plan
from jshard.ops.indexing.combiner import Accumulator, Combiner, Updates
from jshard.ops.indexing.points import Points


class LocalRoute(NamedTuple):
    """A route's plan, and this device's slots and table.

    There is a slot for each index, or else a vector: a global row, and the slots of the rows from
    that one on, round the end of the dim.
    """

    plan: Plan
    slots: jax.Array
    table: jax.Array


class Routed(NamedTuple):
    """Routes along operand ``dim``.

    An index names the row of one of its slots, or a row of this device's own, or one of
    ``numbers``, which every device gets. The block is extended by those rows, in that order.
    """

    dim: int
    routes: Sequence[LocalRoute]
    numbers: Sequence[Any] = ()

    def with_ghosts(self, points: Points, block: jax.Array) -> jax.Array:
        """The extended block."""
        parts = [x for plan, _, table in self.routes for x in plan.fetch(block, self.dim, table)]
        if self.numbers:
            rows = self._own(points, self._shared_rows(points))
            taken = where_rows(rows != NO_ROW, self.dim, block.take(rows, self.dim, mode="clip"), 0)
            parts.append(from_owner(taken, True, points.operand.sharded[self.dim].axes))
        return lax.concatenate([block, *parts], self.dim)

    def gather(self, points: Points, extended: jax.Array, indices: jax.Array) -> jax.Array:
        """This device's block of the values."""
        return points.read(extended, self._coordinates(points, indices))

    def with_room(self, block: jax.Array, fill: np.ndarray) -> jax.Array:
        """The block, extended by rows of ``fill``."""
        ghosts = sum(route.plan.ghosts for route in self.routes) + len(self.numbers)
        edges = [(0, ghosts if d == self.dim else 0, 0) for d in range(block.ndim)]
        return lax.pad(block, fill, edges)

    def scatter(
        self,
        points: Points,
        combiner: Combiner,
        extended: Accumulator,
        indices: jax.Array,
        updates: Updates,
    ) -> Accumulator:
        """Combines the updates of each remote row here, so that the row travels once."""
        coordinates = jnp.where(updates.coordinates < 0, -1, self._coordinates(points, indices))
        return combiner.write(points, extended, updates._replace(coordinates=coordinates))

    def returned(self, points: Points, combiner: Combiner, written: Accumulator) -> jax.Array:
        """The block's own rows, combined with what others have written for them."""
        dim, target = self.dim, written
        capacity = first = points.operand.sharded[dim].capacity
        for plan, _, table in self.routes:
            for rows, theirs in plan.returned(written, dim, first, table):
                rows = jnp.where(rows < plan.into.capacity, rows, NO_ROW)
                target = combiner.merge(target, dim, rows, theirs)
            first += plan.ghosts
        if self.numbers:
            part = lax.slice_in_dim(written.block, first, None, axis=dim)
            total = Accumulator(combiner.reduced(part, points.operand.sharded[dim].axes), None)
            target = combiner.merge(
                target, dim, self._own(points, self._shared_rows(points)), total
            )
        return lax.slice_in_dim(target.block, 0, capacity, axis=dim)

    def _shared_rows(self, points: Points) -> jax.Array:
        return jnp.clip(jnp.array(self.numbers, np.int32), 0, points.lengths[self.dim] - 1)

    def _own(self, points: Points, rows: jax.Array, others: Any = NO_ROW) -> jax.Array:
        """Global ``rows`` as rows of this device's block, with ``others`` for the rest."""
        partition = points.operand.sharded[self.dim]
        rows = rows - local_offset(partition)
        return jnp.where((rows >= 0) & (rows < local_size(partition)), rows, others)

    def _coordinates(self, points: Points, indices: jax.Array) -> jax.Array:
        """Those in the extended block."""
        columns = list(jnp.unstack(points.locate(indices)[0], axis=-1))
        place = points.access.indexed.index(self.dim)
        rows, first = columns[place], points.operand.sharded[self.dim].capacity
        found = jnp.full_like(rows, -1)
        for plan, slots, table in self.routes:
            if slots.ndim == 1:
                slots = slots.take(1 + (rows - slots[0]) % plan.into.length, mode="clip")
            else:
                slots = points.slots(indices, self.dim, slots, table[-1] + 1)
            ghost = slots - 1 - plan.into.capacity
            found = jnp.where(ghost >= 0, first + ghost, found)
            first += plan.ghosts
        for i, row in enumerate(self._shared_rows(points) if self.numbers else ()):
            found = jnp.where(rows == row, first + i, found)
        columns[place] = self._own(points, rows, found)
        return jnp.stack(columns, -1)
