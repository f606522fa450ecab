"""Gathers and scatters on one device's blocks: by a route, on demand, or round the ring.

Each has a beginning that does not depend on the indices, and a scatter has such an end too::

    values = gather(points, fill, strategy, begin_gather(points, strategy, block), indices)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.local import counted_once
from jshard.exchange.reduce import from_owner
from jshard.exchange.ring import circulate, tour
from jshard.ops.indexing.combiner import Accumulator, Combiner, Updates
from jshard.ops.indexing.on_demand import OnDemand
from jshard.ops.indexing.points import Points
from jshard.ops.indexing.routed import Routed

# How remote rows are reached. ``None`` stands for the ring, if there are any.
Strategy = Routed | OnDemand | None

_ELEMENTWISE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


def begin_gather(points: Points, strategy: Strategy, block: jax.Array) -> jax.Array:
    """The block that `gather` reads, which has the ghost rows of a route after its own."""
    return strategy.with_ghosts(points, block) if isinstance(strategy, Routed) else block


def gather(
    points: Points, fill: Any, strategy: Strategy, block: jax.Array, indices: jax.Array
) -> jax.Array:
    """This device's block of the values, with ``fill`` for windows that the access drops."""
    coordinates, inside = points.locate(indices)
    if strategy:
        values = strategy.gather(points, block, indices)
    elif points.owner_axes:
        values = _gather_from_all(points, block, coordinates)
    else:
        values = points.read(block, points.in_box(points.box(), coordinates)[0])
    if not points.access.drops:
        return values
    filled = counted_once(lax.full_like(values, fill), points.values.partial)
    return lax.select(points.along_values(inside), values, filled)


def _gather_from_all(points: Points, block: jax.Array, coordinates: jax.Array) -> jax.Array:
    def take(values: jax.Array, block: jax.Array, box: jax.Array, coordinates: jax.Array) -> Any:
        local, held = points.in_box(box, coordinates)
        return lax.select(points.along_values(held.all(-1)), points.read(block, local), values)

    values, box = jnp.zeros(points.block, block.dtype), points.box()
    if points.ring and values.nbytes + coordinates.nbytes < block.nbytes:
        asked = (values, coordinates)
        values, _ = tour(lambda a: (take(a[0], block, box, a[1]), a[1]), asked, points.ring)
    else:
        values = circulate(
            lambda v, b: take(v, b[0], b[1], coordinates), values, (block, box), points.ring
        )
    return from_owner(values, True, [a for a in points.owner_axes if a not in points.ring])


def _reduced_axes(points: Points, combiner: Combiner) -> list[str]:
    """The mesh axes along which devices have other updates for the same rows, and must meet."""
    return [a for a in points.copies if points.operand.partial.get(a) != combiner.kind]


def _is_all_reduced(points: Points, combiner: Combiner) -> bool:
    return bool(_reduced_axes(points, combiner)) and combiner.kind in _ELEMENTWISE


def begin_scatter(
    points: Points, combiner: Combiner, strategy: Strategy, block: jax.Array
) -> Accumulator:
    """What `scatter` writes into, which has room for the ghost rows of a route."""
    if _is_all_reduced(points, combiner):
        block = lax.full_like(block, combiner.identity(block.dtype))
    if isinstance(strategy, Routed):
        block = strategy.with_room(block, combiner.identity(block.dtype))
    return combiner.target(points, block)


def scatter(
    points: Points,
    combiner: Combiner,
    strategy: Strategy,
    target: Accumulator,
    indices: jax.Array,
    values: jax.Array,
) -> Accumulator:
    """``target``, with the updates of this device's ``indices``."""
    coordinates, inside = points.locate(indices)
    wanted = points.true_points() & inside if points.access.drops else points.true_points()
    order = None if combiner.lengths is None else points.order(combiner.lengths)
    updates = Updates(jnp.where(wanted[..., None], coordinates, -1), values, order)
    if strategy:
        return strategy.scatter(points, combiner, target, indices, updates)
    copies = [] if _is_all_reduced(points, combiner) else _reduced_axes(points, combiner)
    return _scatter_to_all(points, combiner, target, updates, (*points.ring, *copies))


def finish_scatter(
    points: Points, combiner: Combiner, strategy: Strategy, target: Accumulator, block: jax.Array
) -> jax.Array:
    """This device's block of the result, which has the pending reductions of the operand."""
    own = (
        strategy.returned(points, combiner, target)
        if isinstance(strategy, Routed)
        else target.block
    )
    if not _is_all_reduced(points, combiner):
        return own
    total = combiner.reduced(own, _reduced_axes(points, combiner))
    return _ELEMENTWISE[combiner.kind](block, total)


def _scatter_to_all(
    points: Points, combiner: Combiner, target: Accumulator, updates: Updates, axes: Sequence[str]
) -> Accumulator:
    """Shows the updates of every device along ``axes`` to every block."""
    partial = {a: kind for a, kind in points.operand.partial.items() if a in points.copies}

    def write(target: Accumulator, box: jax.Array, updates: Updates) -> Accumulator:
        values = counted_once(updates.values, partial if combiner.kind == "set" else {})
        # Rows past the shard's size fall in its padding, or outside the block.
        local = Updates(points.in_box(box, updates.coordinates)[0], values, updates.order)
        return combiner.write(points, target, local)

    box = points.box()
    lighter = target.block.nbytes < updates.values.nbytes + updates.coordinates.nbytes
    if axes and tuple(axes) == points.ring and lighter:
        return tour(lambda t: (write(t[0], t[1], updates), t[1]), (target, box), axes)[0]
    return circulate(lambda t, u: write(t, box, u), target, updates, axes)
