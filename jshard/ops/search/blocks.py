"""The search on each device's blocks: tile by tile, and then round the ring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.ring import circulate
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform

_MOST_POINTS_A_TILE = 1 << 14
# A CPU wants a tile in its cache; an accelerator wants few steps.
_PAIRS_A_TILE = {"cpu": 1 << 17, "gpu": 1 << 25, "tpu": 1 << 23}


class Neighbors(NamedTuple):
    """``[..., k]`` candidates, nearest first and then by index. An infinite distance is none."""

    distances: jax.Array
    indices: jax.Array


def search(
    points: jax.Array,
    queries: jax.Array,
    k: int,
    offset: int | jax.Array = 0,
    ring: Sequence[str] = (),
    merged: Sequence[str] = (),
) -> Neighbors:
    """The ``k`` of ``[*batch, n, dims]`` points nearest to each of ``[*batch, ..., dims]`` queries.

    Rows that hold NaN are passed over, and ``offset`` is the global index of the first point. The
    mesh axes ``ring`` split points and queries alike, so the points travel round them. The axes
    ``merged`` split only the points, so each shard searches its own, and the candidates travel.
    """
    shape, (length, dims) = (*queries.shape[:-1], k), points.shape[-2:]
    if not length or not math.prod(shape):
        return _none(shape, queries.dtype)
    batch = math.prod(points.shape[:-2])
    points, queries = points.reshape(batch, length, dims), queries.reshape(batch, -1, dims)
    none = _none((*queries.shape[:2], k), queries.dtype)

    def absorb(best: Neighbors, block: tuple[jax.Array, jax.Array]) -> Neighbors:
        return for_platform(_absorb, best, best, queries, *block)

    best = circulate(absorb, none, (points, jnp.asarray(offset, np.int32)), ring)
    if merged:
        best = circulate(_merge, none, best, merged)
    best = best._replace(indices=jnp.where(best.distances < np.inf, best.indices, -1))
    return Neighbors(*(x.reshape(shape) for x in best))


def _none(shape: Sequence[int], dtype: np.dtype) -> Neighbors:
    return Neighbors(jnp.full(shape, np.inf, dtype), jnp.full(shape, -1, np.int32))


def _merge(best: Neighbors, found: Neighbors) -> Neighbors:
    both = tuple(jnp.concatenate(pair, -1) for pair in zip(best, found))
    ordered = lax.sort(both, num_keys=2, is_stable=False)
    return Neighbors(*(x[..., : best.indices.shape[-1]] for x in ordered))


def _absorb(
    platform: Platform, best: Neighbors, queries: jax.Array, points: jax.Array, offset: jax.Array
) -> Neighbors:
    """``best`` merged with the nearest of one block of points."""
    (batch, count, k), length = best.indices.shape, points.shape[1]
    width = _even_tile(length, _MOST_POINTS_A_TILE)
    k = min(k, width)
    group = 1 << math.isqrt(width // k).bit_length() - 1
    width = -(-width // group) * group
    height = _even_tile(count, max(_PAIRS_A_TILE[platform] // (batch * width), 1))
    query_tiles = _tiles(queries, height)
    nearest = jax.vmap(lambda q, p: _nearest(_distances(q, p), k, group))

    def step(carry: Any, point_tile: jax.Array) -> Any:
        best, first = carry

        def one_tile(query_tile: jax.Array) -> Neighbors:
            if platform == "gpu":
                # It would wait for the host to skip a tile.
                return nearest(query_tile, point_tile)
            only_padding = jnp.isnan(query_tile).all() | jnp.isnan(point_tile).all()
            skip = lambda *_: _none((batch, height, k), points.dtype)
            return lax.cond(only_padding, skip, nearest, query_tile, point_tile)

        tiled = lax.map(one_tile, query_tiles)
        distances, indices = (x.swapaxes(0, 1).reshape(batch, -1, k)[:, :count] for x in tiled)
        return (_merge(best, Neighbors(distances, indices + first)), first + width), None

    return lax.scan(step, (best, offset), _tiles(points, width))[0][0]


def _even_tile(length: int, most: int) -> int:
    """The least tile size that needs no more tiles than ``most`` does."""
    return -(-length // -(-length // most))


def _tiles(rows: jax.Array, size: int) -> jax.Array:
    """``[batch, rows, dims]`` as ``[tiles, batch, dims, size]``, filled up with NaN."""
    batch, length, dims = rows.shape
    rows = jnp.pad(rows, ((0, 0), (0, -length % size), (0, 0)), constant_values=np.nan)
    return rows.reshape(batch, -1, size, dims).transpose(1, 0, 3, 2)


def _distances(queries: jax.Array, points: jax.Array) -> jax.Array:
    """From differences, since expanding the square into a matmul cancels the digits that matter."""

    def add(total: jax.Array, coordinates: Any) -> Any:
        return total + jnp.square(coordinates[0][:, None] - coordinates[1][None]), None

    zeros = jnp.zeros((queries.shape[1], points.shape[1]), points.dtype)
    squares = lax.scan(add, zeros, (queries, points), unroll=8)[0]
    return jnp.where(squares < np.inf, jnp.sqrt(squares), np.inf)


def _nearest(distances: jax.Array, k: int, group: int) -> Neighbors:
    """The ``k`` least of each row, the first among equals, as ``top_k`` chooses.

    They lie in the ``k`` groups of columns with the least minima, and ``top_k`` is several times
    slower than a minimum, so it sees only those groups.
    """

    def along(x: jax.Array, indices: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, indices, 1, mode="promise_in_bounds")

    groups = distances.reshape(len(distances), -1, group)
    chosen = jnp.sort(lax.top_k(-groups.min(2), k)[1], 1)
    negated, at = lax.top_k(-lax.collapse(along(groups, chosen[:, :, None]), 1), k)
    return Neighbors(-negated, along(chosen, at // group) * group + at % group)
