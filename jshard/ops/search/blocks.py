"""Runs the search on each device's blocks, and chooses between a tree and brute force.

A tree pays for large clouds in few dims. So 10,000 queries among 10,000 points in 3 dims get one.
The same clouds in 64 dims, or 1,000 queries among 1,000 points, are compared pair by pair.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.ring import circulate
from jshard.ops.primitive import default_promotion
from jshard.ops.search import candidates, exhaustive, pruned
from jshard.ops.search.candidates import NO_INDEX, Neighbors

# In more dims, nearly every box is in reach.
_MOST_DIMS_TO_PRUNE = 6
# Putting a point or a query in a tree and searching it costs about as much as this many distances.
_COST_OF_A_ROW = 2048


def search(
    points: jax.Array,
    queries: jax.Array,
    radius: jax.Array,
    box: jax.Array | None = None,
    *,
    k: int,
    labels: int = 0,
    offset: int | jax.Array = 0,
    ring: Sequence[str] = (),
    merged: Sequence[str] = (),
) -> Neighbors:
    """The ``k`` of ``[*batch, n, dims]`` points nearest to each of ``[*batch, ..., dims]`` queries.

    Args:
      radius: ``[*batch, ...]``, how far each query reaches.
      box: ``[*batch, dims]``, the period of each dim.
      labels: how many of the last dims only tell clouds apart.
      offset: the global index of the first point.
      ring: the mesh axes that split points and queries alike. The points travel along them.
      merged: those that split only the points. Each shard searches its own, and candidates travel.

    Rows that hold NaN are passed over. An unused entry has the index -1 and an infinite distance.
    """
    shape, (length, dims) = (*queries.shape[:-1], k), points.shape[-2:]
    if 0 in (length, *shape):
        return Neighbors(jnp.full(shape, np.inf, queries.dtype), jnp.full(shape, -1, np.int32))
    with default_promotion():
        batch = math.prod(points.shape[:-2])
        box = None if box is None else box.reshape(batch, dims)
        points, queries = (inside(x.reshape(batch, -1, dims), box) for x in (points, queries))
        radius = radius.reshape(batch, -1)
        radius = jnp.where((radius >= 0) & ~jnp.isnan(queries[..., 0]), radius, -1)

        count, shards = queries.shape[1], math.prod(map(lax.axis_size, ring))
        given = points, queries, radius, box, k, jnp.asarray(offset, np.int32), ring
        # The depth of a tree is static, so under `jax.export` a symbolic length can have none.
        fixed = not any(map(jax.export.is_symbolic_dim, (*points.shape, count)))
        large = fixed and count * length * shards > _COST_OF_A_ROW * (count + length)
        if large and dims - labels <= _MOST_DIMS_TO_PRUNE:
            best = pruned.search(*given)
        else:
            best = exhaustive.search(*given, labels)
        return Neighbors(*(x.reshape(shape) for x in finished(best, merged)))


def finished(best: Neighbors, merged: Sequence[str]) -> Neighbors:
    """The nearest of all the candidates along ``merged``, with -1 and infinity for none."""
    if merged:
        none = candidates.none_within(best.distances[..., -1], best.indices.shape[-1])
        best = circulate(candidates.merge, none, best, merged)
    found = (best.indices != NO_INDEX) & (best.distances < np.inf)
    return Neighbors(*(jnp.where(found, x, none) for x, none in zip(best, (np.inf, -1))))


def inside(rows: jax.Array, box: jax.Array | None = None) -> jax.Array:
    """``[batch, rows, dims]`` wrapped into the box, and all NaN where any is not finite."""
    if box is not None:
        period = jnp.where(box > 0, box, np.nan)[:, None]
        rows = jnp.where(period == np.inf, rows, rows % period)
    return jnp.where(jnp.isfinite(rows).all(-1, keepdims=True), rows, np.nan)
