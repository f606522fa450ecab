"""Gathers and scatters on one device's blocks, by a route or else round the ring."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import counted_once
from jshard.exchange.reduce import all_reduce, identity
from jshard.exchange.ring import circulate, tour
from jshard.ops.indexing.points import Points, Routed

_ELEMENTWISE = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
_METHODS = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}
SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
    "set": lax.scatter,
}


def gather(
    points: Points, fill: Any, block: jax.Array, indices: jax.Array, route: Routed | None = None
) -> jax.Array:
    """This device's block of the values, with ``fill`` for windows that the access drops."""
    coordinates, inside = points.locate(indices, route)
    if route:
        values = points.read(route.plan.extend(block, route.dim, route.table), coordinates)
    elif points.owner_axes:
        values = _gather_from_all(points, block, coordinates)
    else:
        values = points.read(block, _from(points.box(), coordinates))
    if not points.access.drops:
        return values
    filled = counted_once(lax.full_like(values, fill), points.values.partial)
    return lax.select(points.along_values(inside), values, filled)


def _gather_from_all(points: Points, block: jax.Array, coordinates: jax.Array) -> jax.Array:
    def take(values: jax.Array, block: jax.Array, box: jax.Array, coordinates: jax.Array) -> Any:
        local = _from(box, coordinates)
        held = ((local >= 0) & (local < lax.broadcast_to_rank(box[1], local.ndim))).all(-1)
        return lax.select(points.along_values(held), points.read(block, local), values)

    values, box = jnp.zeros(points.block, block.dtype), points.box()
    if points.ring and values.nbytes + coordinates.nbytes < block.nbytes:
        asked = (values, coordinates)
        values, _ = tour(lambda a: (take(a[0], block, box, a[1]), a[1]), asked, points.ring)
    else:
        values = circulate(
            lambda v, b: take(v, b[0], b[1], coordinates), values, (block, box), points.ring
        )
    return all_reduce(values, [a for a in points.owner_axes if a not in points.ring])


def _from(box: jax.Array, coordinates: jax.Array) -> jax.Array:
    return coordinates - lax.broadcast_to_rank(box[0], coordinates.ndim)


class Writing(NamedTuple):
    """How a scatter combines.

    Attributes:
      kind: "sum", "prod", "max", "min", "set", or "apply" for a function of the user's.
      scatter: the one-device scatter, called like ``lax.scatter_add``.
      lengths: if repeated indices must be told apart, the logical lengths of the values.
    """

    kind: str
    scatter: Callable[..., jax.Array]
    lengths: Sequence[Any] | None = None


class _Target(NamedTuple):
    """A block, and for an overwrite the global order of the update that each element holds."""

    block: jax.Array
    stamps: Any


class _Updates(NamedTuple):
    coordinates: jax.Array
    values: jax.Array
    order: Any


def scatter(
    points: Points,
    writing: Writing,
    block: jax.Array,
    indices: jax.Array,
    values: jax.Array,
    route: Routed | None = None,
) -> jax.Array:
    """This device's block of the result, which has the pending reductions of the operand."""
    coordinates, inside = points.locate(indices, route)
    wanted = points.true_points() & inside if points.access.drops else points.true_points()
    order = None if writing.lengths is None else points.order(writing.lengths)
    updates = _Updates(jnp.where(wanted[..., None], coordinates, -1), values, order)
    # Along these axes the devices have different updates for the same rows.
    copies = [a for a in points.user_axes if a not in points.ring]
    partial = {a: kind for a, kind in points.operand.partial.items() if a in copies}
    copies = [a for a in copies if partial.get(a) != writing.kind]

    def scatter_into(block: jax.Array, axes: Sequence[str]) -> jax.Array:
        if route:
            return _scatter_by_route(points, writing, block, updates, route)
        return _scatter_to_all(points, writing, block, updates, axes, partial)

    if not copies or writing.kind not in ("sum", "max", "min"):
        return scatter_into(block, (*points.ring, *copies))
    own = scatter_into(lax.full_like(block, _identity(writing.kind, block)), points.ring)
    return _ELEMENTWISE[writing.kind](block, all_reduce(own, copies, writing.kind))


def _identity(kind: str, block: jax.Array) -> np.ndarray:
    return np.asarray(0 if kind == "set" else identity(kind, block.dtype), block.dtype)


def _target(points: Points, writing: Writing, block: jax.Array) -> _Target:
    if writing.lengths is None:
        return _Target(block, None)
    apart = (*points.access.indexed, *points.access.batch)
    shape = [n if d in apart else 1 for d, n in enumerate(block.shape)]
    return _Target(block, jnp.zeros(shape, np.int32))


def _write(points: Points, writing: Writing, target: _Target, updates: _Updates) -> _Target:
    (block, stamps), (coordinates, values, order) = target, updates
    if stamps is not None:
        stamps = points.write(lax.scatter_max, stamps, coordinates, order)
        latest = (points.read(stamps, coordinates) == order).reshape(*points.shape, 1)
        coordinates = jnp.where(latest, coordinates, -1)
    return _Target(points.write(writing.scatter, block, coordinates, values), stamps)


def _scatter_to_all(
    points: Points,
    writing: Writing,
    block: jax.Array,
    updates: _Updates,
    axes: Sequence[str],
    partial: Mapping[str, str],
) -> jax.Array:
    """Shows the updates of every device along ``axes`` to every block."""

    def write(target: _Target, box: jax.Array, updates: _Updates) -> _Target:
        values = counted_once(updates.values, partial if writing.kind == "set" else {})
        # Rows past the shard's size fall in its padding, or outside the block.
        local = _Updates(_from(box, updates.coordinates), values, updates.order)
        return _write(points, writing, target, local)

    target, box = _target(points, writing, block), points.box()
    lighter = block.nbytes < updates.values.nbytes + updates.coordinates.nbytes
    if axes and tuple(axes) == points.ring and lighter:
        return tour(lambda t: (write(t[0], t[1], updates), t[1]), (target, box), axes)[0].block
    return circulate(lambda t, u: write(t, box, u), target, updates, axes).block


def _scatter_by_route(
    points: Points, writing: Writing, block: jax.Array, updates: _Updates, route: Routed
) -> jax.Array:
    """Combines the updates of each remote row here, so that the row travels once."""
    plan, dim = route.plan, route.dim
    edges = [(0, plan.ghosts if d == dim else 0, 0) for d in range(block.ndim)]
    extended = lax.pad(block, _identity(writing.kind, block), edges)
    extended, stamps = written = _write(
        points, writing, _target(points, writing, extended), updates
    )
    # The ghost rows have all left, so what is written to them from here on does no harm.
    for rows, theirs in plan.returned(written, dim, route.table):
        at = (*[slice(None)] * dim, rows)
        if stamps is None:
            extended = getattr(extended.at[at], _METHODS[writing.kind])(theirs.block)
        else:
            latest = jnp.where(theirs.stamps > stamps[at], theirs.block, extended[at])
            extended, stamps = extended.at[at].set(latest), stamps.at[at].max(theirs.stamps)
    return lax.slice_in_dim(extended, 0, block.shape[dim], axis=dim)
