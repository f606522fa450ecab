"""Compares every query with every point, tile by tile, while the points go round the ring.

Each query keeps only its ``k`` nearest so far. So 1,000 queries among a million points hold 1,000 *
``k`` candidates and the distances of one tile, and never all the distances.
"""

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
_NARROW_TILE = 1 << 10


def search(
    points: jax.Array,
    queries: jax.Array,
    radius: jax.Array,
    box: jax.Array | None,
    k: int,
    offset: jax.Array,
    ring: Sequence[str],
    labels: int,
) -> Neighbors:
    """For ``[batch, n, dims]`` points and ``[batch, m, dims]`` queries.

    The last ``labels`` dims tell clouds apart. Tiles with no cloud in common are skipped.
    """

    def absorb(best: Neighbors, block: tuple[jax.Array, jax.Array]) -> Neighbors:
        return for_platform(_absorb, best, best, queries, *block, box, labels)

    return circulate(absorb, candidates.none_within(radius, k), (points, offset), ring)


def _absorb(
    platform: Platform,
    best: Neighbors,
    queries: jax.Array,
    points: jax.Array,
    offset: jax.Array,
    box: jax.Array | None,
    labels: int,
) -> Neighbors:
    """``best`` merged with the nearest of one block of points."""
    (batch, count, k), length = best.indices.shape, points.shape[1]
    symbolic = any(map(jax.export.is_symbolic_dim, (batch, count, length)))
    # Narrow tiles waste less on a short cloud, and more of them hold only other clouds.
    most = max(_NARROW_TILE, k) if symbolic or labels else _MOST_POINTS_A_TILE
    width = most if symbolic else even_tile(length, most)
    k = min(k, width)
    group = candidates.group_size(width, k)
    width = -(-width // group) * group
    height = max(candidates.PAIRS_A_TILE[platform] // width, 1)
    height = min(height, _NARROW_TILE) if symbolic else even_tile(count, height // batch)
    query_tiles = _tiles(queries, height)
    nearest = jax.vmap(lambda *pair: candidates.nearest(candidates.distances(*pair), k, group))

    def skip(*_: object) -> Neighbors:
        return candidates.none_within(jnp.full((batch, height), np.inf, points.dtype), k)

    def one_tile(point_tile: jax.Array, query_tile: jax.Array) -> Neighbors:
        if platform == "gpu":
            # It would wait for the host to skip a tile.
            return nearest(query_tile, point_tile, box)
        useless = jnp.isnan(query_tile).all() | jnp.isnan(point_tile).all()
        if labels:
            ours, theirs = (_bounds(x[:, -labels:]) for x in (query_tile, point_tile))
            useless |= ((ours[0] > theirs[1]) | (ours[1] < theirs[0])).any(1).all()
        return lax.cond(useless, skip, nearest, query_tile, point_tile, box)

    def step(
        carry: tuple[Neighbors, jax.Array], point_tile: jax.Array
    ) -> tuple[tuple[Neighbors, jax.Array], None]:
        best, first = carry
        tiled = lax.map(functools.partial(one_tile, point_tile), query_tiles)
        distances, indices = (
            _first_rows(lax.collapse(x.swapaxes(0, 1), 1, 3), count) for x in tiled
        )
        return (candidates.merge(best, Neighbors(distances, indices + first)), first + width), None

    return lax.scan(step, (best, offset), _tiles(points, width))[0][0]


def _bounds(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.nanmin(tile, -1), jnp.nanmax(tile, -1)


def _first_rows(x: jax.Array, count: int) -> jax.Array:
    """``x[:, :count]``. Of symbolic lengths, a slice would need a proof that there are so many."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, count - x.shape[1], 0), (0, 0, 0)])


def _tiles(rows: jax.Array, size: int) -> jax.Array:
    """``[batch, rows, dims]`` as ``[tiles, batch, dims, size]``, filled up with NaN."""
    return candidates.in_groups(rows.swapaxes(0, 1), size, np.nan).transpose(0, 2, 3, 1)
