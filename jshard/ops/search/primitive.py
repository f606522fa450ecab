"""The search as one equation, and the derivative of the distances that it finds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jshard.ops.primitive import Kernel, Lowering, batch_at_front
from jshard.ops.search import blocks


def nearest(points: jax.Array, queries: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Indices and differentiable distances, for ``[n, dims]`` points and any queries."""
    distances, indices = _KERNEL(*lax.stop_gradient((points, queries)), k=k)
    if points.shape[0] == 0:
        return indices, distances
    return indices, _with_derivative(points, queries, indices, distances)


@jax.custom_jvp
def _with_derivative(
    points: jax.Array, queries: jax.Array, indices: jax.Array, distances: jax.Array
) -> jax.Array:
    """The search's own distances: computed again, they could round out of order."""
    return distances


@_with_derivative.defjvp
def _distance_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    distances, indices = _with_derivative(*primals), primals[2]
    # A distance has no derivative at zero; 0 is the subgradient that favours no direction.
    smooth = (indices >= 0) & (distances > 0)
    # JAX infers no sharding for a gather from points that are split over Explicit axes.
    sharding = jax.typeof(indices).sharding if any(jax.typeof(primals[0]).sharding.spec) else None

    def offsets(points: jax.Array, queries: jax.Array) -> jax.Array:
        neighbors = points.at[jnp.maximum(indices, 0)].get(mode="clip", out_sharding=sharding)
        return jnp.where(smooth[..., None], queries[..., None, :] - neighbors, 0)

    directions = offsets(*primals[:2]) / jnp.where(smooth, distances, 1)[..., None]
    return distances, (directions * offsets(*tangents[:2])).sum(-1)


def _abstract(points: ShapedArray, queries: ShapedArray, *, k: int) -> list[ShapedArray]:
    sharding = queries.sharding.update(spec=PartitionSpec(*queries.sharding.spec[:-1], None))
    like = queries.update(shape=(*queries.shape[:-1], k), sharding=sharding, weak_type=False)
    return [like, like.update(dtype=np.dtype(np.int32))]


def _search_whole(_: Lowering, points: jax.Array, queries: jax.Array, *, k: int) -> list[jax.Array]:
    return list(blocks.search(points, queries, k))


def _batch(args: Sequence[jax.Array], dims: Any, *, k: int) -> tuple[list[jax.Array], list[int]]:
    if dims[0] is not None:
        return _KERNEL(*batch_at_front(args, dims), k=k), [0, 0]
    # More queries for the same points.
    place = args[0].ndim - 2
    return _KERNEL(args[0], jnp.moveaxis(args[1], dims[1], place), k=k), [place, place]


# Takes points [*batch, n, dims] and queries [*batch, ..., dims] of one float dtype, and gives
# distances and indices [*batch, ..., k].
_KERNEL = Kernel(
    "search", results=_abstract, run=_search_whole, batch=_batch, multiple_results=True
)
