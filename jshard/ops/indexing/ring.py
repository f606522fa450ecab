"""Gathers and scatters by showing every block to every index. This runs inside `on_shards`.

Of the operand's blocks and the indices with their values, the lighter go round the ring of devices.
That serves any access. `Routed` and `OnDemand` have the same methods, and move only some rows::

    values = strategy.gather(points, strategy.with_ghosts(points, block))
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jshard.exchange.local import counted_once
from jshard.exchange.reduce import from_owner
from jshard.exchange.ring import circulate, tour
from jshard.ops.indexing.combiner import FOLDS, Combiner, Stamped
from jshard.ops.indexing.points import BlockBounds, Coordinates, Points


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy:
    """A way to reach the rows of other devices. This one is the ring.

    Attributes:
      note: what `jshard.explain` says about it.
      routes: once the program runs, this device's slots and table of each route.
    """

    note: str | None = None
    routes: Sequence[tuple[jax.Array, jax.Array]] = ()

    def with_ghosts(self, points: Points, block: jax.Array) -> jax.Array:
        """The block that `gather` reads."""
        return block

    def gather(self, points: Points, block: jax.Array) -> jax.Array:
        """This device's block of the values."""

        def take(
            values: jax.Array, at: Coordinates, block: jax.Array, box: BlockBounds
        ) -> jax.Array:
            local, held = points.in_box(box, at)
            return points.select(points.all(held.values()), points.read(block, local), values)

        at, own = points.coordinates, (block, points.box())
        if not (points.ring or points.apart):
            return points.read(block, points.in_box(own[1], at)[0])
        values = jnp.zeros(points.block, block.dtype)
        if points.ring and _nbytes(values, at) < block.nbytes:
            values, _ = tour(lambda x: (take(x[0], x[1], *own), x[1]), (values, at), points.ring)
        else:
            values = circulate(lambda x, theirs: take(x, at, *theirs), values, own, points.ring)
        return from_owner(values, True, points.apart)

    def with_room(self, block: jax.Array, fill: np.ndarray) -> jax.Array:
        """The block that `scatter` writes into."""
        return block

    def scatter(
        self, points: Points, combiner: Combiner, target: Stamped, updates: Stamped
    ) -> Stamped:
        """``target``, with the updates of this device's points."""
        copies = () if combiner.kind in FOLDS else points.copies
        partial = {a: kind for a, kind in points.operand.partial.items() if a in copies}

        def write(target: Stamped, box: BlockBounds, at: Coordinates, updates: Stamped) -> Stamped:
            values = counted_once(updates.values, partial if combiner.kind == "set" else {})
            # Rows past the shard's size fall in its padding, or outside the block.
            local, _ = points.in_box(box, at)
            return combiner.write(points, target, local, updates._replace(values=values))

        box, own = points.box(), (points.written(points.coordinates), updates)
        if points.ring and not copies and target.values.nbytes < _nbytes(updates.values, own[0]):
            return tour(lambda x: (write(x[0], x[1], *own), x[1]), (target, box), points.ring)[0]
        axes = (*points.ring, *copies)
        return circulate(lambda x, theirs: write(x, box, *theirs), target, own, axes)

    def returned(self, points: Points, combiner: Combiner, written: Stamped) -> jax.Array:
        """The block's own rows, combined with what others have written for them."""
        return written.values


def _nbytes(values: jax.Array, coordinates: Coordinates) -> int:
    return values.nbytes + sum(x.nbytes for x in coordinates.values())
