"""Measures the distances between a tile of queries and a tile of points, and keeps the nearest.

Every search is made of this step, here for `[dims, m]` queries and a tile of `[dims, n]` points::

    found = nearest(distances(queries, points, None), k, group=1)
    best = merge(best, found)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The index of an entry that holds no point. It loses every tie.
NO_INDEX = np.iinfo(np.int32).max
# A CPU wants a tile in its cache; an accelerator wants few steps.
PAIRS_A_TILE = {"cpu": 1 << 17, "gpu": 1 << 25, "tpu": 1 << 23}


class Neighbors(NamedTuple):
    """``[..., k]`` candidates, nearest first and then by index.

    An entry with `NO_INDEX` or an infinite distance is none. Its distance is how far to search.
    """

    distances: jax.Array
    indices: jax.Array


def none_within(radius: jax.Array, k: int) -> Neighbors:
    """Entries that give way to any point at most ``radius`` away."""
    distances = jnp.broadcast_to(radius[..., None], (*radius.shape, k))
    return Neighbors(distances, jnp.full_like(distances, NO_INDEX, np.int32))


def merge(best: Neighbors, found: Neighbors) -> Neighbors:
    """The first of both, as many as ``best`` has."""
    both = tuple(jnp.concatenate(pair, -1) for pair in zip(best, found))
    ordered = lax.sort(both, num_keys=2, is_stable=False)
    return Neighbors(*(x[..., : best.indices.shape[-1]] for x in ordered))


def distances(queries: jax.Array, points: jax.Array, box: jax.Array | None) -> jax.Array:
    """``[m, n]``, from ``[dims, m]`` and ``[dims, n]``. With a ``box``, both lie inside it.

    They come from differences, since expanding the square into a matmul cancels the digits that
    matter.
    """

    def add(
        total: jax.Array, along: tuple[jax.Array, jax.Array, jax.Array | None]
    ) -> tuple[jax.Array, None]:
        ours, theirs, period = along[0][:, None], along[1][None], along[2]
        gap = ours - theirs
        if period is not None:
            gap = jnp.minimum(abs(gap), round_the_back(ours, ours, theirs, theirs, period))
        return total + jnp.square(gap), None

    zeros = jnp.zeros((queries.shape[1], points.shape[1]), points.dtype)
    squares = lax.scan(add, zeros, (queries, points, box), unroll=8)[0]
    return jnp.where(squares < np.inf, jnp.sqrt(squares), np.inf)


# Like `distances`, which is one.
Measure = Callable[[jax.Array, jax.Array, jax.Array | None], jax.Array]


def round_the_back(
    low: jax.Array, high: jax.Array, other_low: jax.Array, other_high: jax.Array, period: jax.Array
) -> jax.Array:
    """The gap between two ranges through a periodic wall. In this order no digits cancel."""
    return jnp.minimum(period - high + other_low, period - other_high + low)


def group_size(columns: int, k: int) -> int:
    """The power of two for which `nearest` is fastest. It must divide the columns."""
    return 1 << math.isqrt(columns // k).bit_length() - 1


def nearest(distances: jax.Array, k: int, group: int) -> Neighbors:
    """The ``k`` least of each row and their columns, the first among equals, as ``top_k`` chooses.

    They lie in the ``k`` groups of columns with the least minima, and ``top_k`` is several times
    slower than a minimum, so it sees only those groups.
    """

    def along(x: jax.Array, indices: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, indices, 1, mode="promise_in_bounds")

    groups = distances.reshape(len(distances), -1, group)
    chosen = jnp.sort(lax.top_k(-groups.min(2), k)[1], 1, stable=False)
    negated, at = lax.top_k(-lax.collapse(along(groups, chosen[:, :, None]), 1), k)
    return Neighbors(-negated, along(chosen, at // group) * group + at % group)


def even_tile(length: int, most: int) -> int:
    """The least tile size that needs no more tiles than ``most`` does."""
    return -(-length // -(-length // max(most, 1)))


def in_groups(x: jax.Array, size: int, fill: float) -> jax.Array:
    """``[rows, ...]`` as ``[groups, size, ...]``, with ``fill`` in the rest of the last."""
    groups = (x.shape[0] + size - 1) // size
    widths = [(0, groups * size - x.shape[0], 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths).reshape(groups, size, *x.shape[1:])
