"""Builds a k-d tree as flat arrays: the points in the order of its leaves, and their boxes.

For 100 points in 3 dims, ``build(points, 16).points`` has the shape (7, 16, 3), and the last 12
places hold NaN.

Nodes are cut by rank, so shapes are static, and outliers and clusters do not unbalance the tree.
Its shape affects only speed: a search is right with any order of the points.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.bits import in_total_order
from jshard.ops.search.candidates import NO_INDEX, in_groups, round_the_back

# Larger nodes are cut in four, which saves sorts. The halvings below make the boxes square again.
_LARGEST_HALVED = 512


class Leaves(NamedTuple):
    """``[leaves, size, dims]`` points and their indices. Unused places have NaN and `NO_INDEX`.

    Triangles are ``[leaves, size, 3, dims]``.
    """

    points: jax.Array
    indices: jax.Array

    def take(self, chosen: jax.Array) -> Leaves:
        """A number past the end gives an empty leaf."""
        return Leaves(take(self.points, chosen, np.nan), take(self.indices, chosen, NO_INDEX))

    def boxes(self) -> Boxes:
        points = lax.collapse(self.points, self.indices.ndim - 1, -1)
        return Boxes(*_corners(points), self.indices.min(-1))


class Boxes(NamedTuple):
    """``[boxes, dims]`` corners, inverted for an empty box, and the least index in each."""

    low: jax.Array
    high: jax.Array
    least: jax.Array

    def take(self, chosen: jax.Array) -> Boxes:
        """A number past the end gives an empty box."""
        return Boxes(*(take(x, chosen, fill) for x, fill in zip(self, _EMPTY)))

    def joined(self, count: int) -> Boxes:
        """The boxes round each run of ``count``."""
        low, high, least = (in_groups(x, count, fill) for x, fill in zip(self, _EMPTY))
        return Boxes(low.min(1), high.max(1), least.min(1))


_EMPTY = np.inf, -np.inf, NO_INDEX


def take(x: jax.Array, rows: jax.Array, fill: float) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _corners(points: jax.Array) -> tuple[jax.Array, jax.Array]:
    missing = jnp.isnan(points)
    return jnp.where(missing, np.inf, points).min(-2), jnp.where(missing, -np.inf, points).max(-2)


def build(points: jax.Array, size: int, offset: int | jax.Array = 0) -> Leaves:
    """The leaves of points or triangles, each all finite or all NaN, numbered from ``offset``.

    ``size`` is a power of 2.
    """
    count, widths = len(points), [size]
    centers = points if points.ndim == 2 else points.mean(1)
    while widths[-1] < count:
        widths.append(widths[-1] * (2 if widths[-1] < _LARGEST_HALVED else 4))
    rows = jnp.arange(count, dtype=np.int32)
    for width in reversed(widths[1:]):
        rows = in_groups(rows, min(width, count), NO_INDEX)
        nodes = take(centers, rows, np.nan)
        low, high = _corners(nodes)
        widest = jnp.argmax(high - low, -1)[:, None, None]
        along = jnp.take_along_axis(nodes, widest, -1, mode="promise_in_bounds")[..., 0]
        # NaN sorts last, so what is cut off here holds no point.
        rows = lax.sort((_ranked(along), rows), is_stable=False)[1].ravel()[:count]
    rows = in_groups(rows, size, NO_INDEX)
    return Leaves(take(points, rows, np.nan), jnp.where(rows < count, rows + offset, NO_INDEX))


def in_given_order(x: jax.Array, leaves: Leaves, count: int, fill: float) -> jax.Array:
    """``[leaves, size, ...]`` as ``[count, ...]``. A point that is NaN may get ``fill``."""
    rows = leaves.indices.ravel()
    places = jnp.full(count, NO_INDEX, np.int32)
    places = places.at[rows].set(lax.iota(np.int32, len(rows)), mode="drop")
    return take(lax.collapse(x, 0, 2), places, fill)


def _ranked(x: jax.Array) -> jax.Array:
    """Integers in the order of ``x``, with NaN last. They sort faster than floats."""
    keys = in_total_order(x)
    return jnp.where(jnp.isnan(x), jnp.iinfo(keys.dtype).max, keys)


def lower_bounds(ours: Boxes, theirs: Boxes, box: jax.Array | None) -> jax.Array:
    """At most what `candidates.distances` gives for any two points in the boxes, which broadcast.

    Rounding keeps the order of differences. The margins allow for a fused multiply and add.
    """
    dims, limits = ours.low.shape[-1], jnp.finfo(ours.low.dtype)
    squares = -dims * limits.tiny
    for dim in range(dims):
        low, high, other_low, other_high = (x[..., dim] for x in (*ours[:2], *theirs[:2]))
        gap = jnp.maximum(jnp.maximum(other_low - high, low - other_high), 0)
        if box is not None:
            gap = jnp.minimum(gap, round_the_back(low, high, other_low, other_high, box[dim]))
        squares += jnp.square(gap * (1 - 2 * dims * limits.eps))
    return jnp.sqrt(jnp.maximum(squares, 0))
