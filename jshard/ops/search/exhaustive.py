"""Compares every query with every point: tile by tile, with the blocks going round the ring."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.ring import circulate
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform
from jshard.ops.search import candidates
from jshard.ops.search.candidates import Neighbors, even_tile

_MOST_POINTS_A_TILE = 1 << 14


def search(
    points: jax.Array,
    queries: jax.Array,
    radius: jax.Array,
    box: jax.Array | None,
    k: int,
    offset: jax.Array,
    ring: Sequence[str],
) -> Neighbors:
    """For ``[batch, n, dims]`` points and ``[batch, m, dims]`` queries."""

    def absorb(best: Neighbors, block: tuple[jax.Array, jax.Array]) -> Neighbors:
        return for_platform(_absorb, best, best, queries, *block, box)

    return circulate(absorb, candidates.none_within(radius, k), (points, offset), ring)


def _absorb(
    platform: Platform,
    best: Neighbors,
    queries: jax.Array,
    points: jax.Array,
    offset: jax.Array,
    box: jax.Array | None,
) -> Neighbors:
    """``best`` merged with the nearest of one block of points."""
    (batch, count, k), length = best.indices.shape, points.shape[1]
    width = even_tile(length, _MOST_POINTS_A_TILE)
    k = min(k, width)
    group = candidates.group_size(width, k)
    width = -(-width // group) * group
    height = even_tile(count, candidates.PAIRS_A_TILE[platform] // (batch * width))
    query_tiles = _tiles(queries, height)
    nearest = jax.vmap(lambda *pair: candidates.nearest(candidates.distances(*pair), k, group))

    def skip(*_: object) -> Neighbors:
        return candidates.none_within(jnp.full((batch, height), np.inf, points.dtype), k)

    def one_tile(point_tile: jax.Array, query_tile: jax.Array) -> Neighbors:
        if platform == "gpu":
            # It would wait for the host to skip a tile.
            return nearest(query_tile, point_tile, box)
        only_padding = jnp.isnan(query_tile).all() | jnp.isnan(point_tile).all()
        return lax.cond(only_padding, skip, nearest, query_tile, point_tile, box)

    def step(
        carry: tuple[Neighbors, jax.Array], point_tile: jax.Array
    ) -> tuple[tuple[Neighbors, jax.Array], None]:
        best, first = carry
        tiled = lax.map(functools.partial(one_tile, point_tile), query_tiles)
        distances, indices = (x.swapaxes(0, 1).reshape(batch, -1, k)[:, :count] for x in tiled)
        return (candidates.merge(best, Neighbors(distances, indices + first)), first + width), None

    return lax.scan(step, (best, offset), _tiles(points, width))[0][0]


def _tiles(rows: jax.Array, size: int) -> jax.Array:
    """``[batch, rows, dims]`` as ``[tiles, batch, dims, size]``, filled up with NaN."""
    return candidates.in_groups(rows.swapaxes(0, 1), size, np.nan).transpose(0, 2, 3, 1)
