"""Binds the search as one equation, and differentiates the distances that it finds.

The search itself has no derivative. For a query ``q`` and a neighbour ``p`` that it found, the
distance's gradient in ``q`` is ``(q - p) / distance``, which needs only a gather of ``p``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jshard.exchange.bits import to_words
from jshard.ops.primitive import BatchDims, Kernel, batch_at_front
from jshard.ops.search import blocks


def nearest(
    points: jax.Array,
    queries: jax.Array,
    radius: jax.Array,
    ids: Sequence[jax.Array] | None,
    box: jax.Array | None,
    k: int,
) -> tuple[jax.Array, jax.Array]:
    """Indices and differentiable distances, for ``[n, dims]`` points and any queries."""
    clouds = list(map(_moved_apart, (points, queries), ids)) if ids else [points, queries]
    labels = clouds[0].shape[-1] - points.shape[-1]
    sides = None if box is None else jnp.pad(box, (0, labels), constant_values=np.inf)
    operands = jax.tree.leaves((clouds, radius, sides))
    distances, indices = _KERNEL(*lax.stop_gradient(operands), k=k, labels=labels)
    if points.shape[0] == 0:
        return indices, distances
    return indices, _with_derivative(points, queries, box, indices, distances)


def _moved_apart(x: jax.Array, ids: jax.Array) -> jax.Array:
    """``x`` with further coordinates, which put rows with different ``ids`` infinitely far apart.

    Each holds 16 bits of the id, at a scale at which the square of any gap overflows. A tree then
    cuts between the clouds first, and never opens a box that holds only other clouds.
    """
    halves = [part for word in to_words(ids) for part in (word >> 16, word & 0xFFFF)]
    scale = jnp.asarray(2.0**100, x.dtype)
    if x.dtype == np.float64:
        # On a TPU it has only the range of a float32.
        scale = lax.platform_dependent(scale, tpu=lambda s: s, default=lambda s: s * 2.0**900)
    labels = (jnp.zeros_like(x[..., :1]) + (h.astype(x.dtype) * scale)[..., None] for h in halves)
    return jnp.concatenate([x, *labels], -1)


def rows_of(x: jax.Array, indices: jax.Array, **options: Any) -> jax.Array:
    """``x.at[indices].get(**options)``, split like the indices."""
    # JAX infers no sharding for a gather from rows that are split over Explicit axes.
    sharding = jax.typeof(indices).sharding if any(jax.typeof(x).sharding.spec) else None
    return x.at[indices].get(out_sharding=sharding, **options)


@jax.custom_jvp
def _with_derivative(
    points: jax.Array,
    queries: jax.Array,
    box: jax.Array | None,
    indices: jax.Array,
    distances: jax.Array,
) -> jax.Array:
    """The search's own distances: computed again, they could round out of order."""
    return distances


@_with_derivative.defjvp
def _distance_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    distances, (box, indices) = _with_derivative(*primals), primals[2:4]
    # A distance has no derivative at zero; 0 is the subgradient that favours no direction.
    smooth = (indices >= 0) & (distances > 0)

    def offsets(points: jax.Array, queries: jax.Array) -> jax.Array:
        neighbors = rows_of(points, jnp.maximum(indices, 0), mode="clip")
        return jnp.where(smooth[..., None], queries[..., None, :] - neighbors, 0)

    apart, moved = offsets(*primals[:2]), offsets(*tangents[:2])
    if box is not None:
        box, d_box = (lax.broadcast_to_rank(x, apart.ndim) for x in (box, tangents[2]))
        images = jnp.round(lax.stop_gradient(apart / box))
        apart, moved = apart - images * jnp.where(box < np.inf, box, 0), moved - images * d_box
    return distances, (apart / jnp.where(smooth, distances, 1)[..., None] * moved).sum(-1)


def _abstract(
    points: ShapedArray, queries: ShapedArray, *_: ShapedArray, k: int, labels: int
) -> list[ShapedArray]:
    sharding = queries.sharding.update(spec=PartitionSpec(*queries.sharding.spec[:-1], None))
    like = queries.update(shape=(*queries.shape[:-1], k), sharding=sharding, weak_type=False)
    return [like, like.update(dtype=np.dtype(np.int32))]


def batch_search(
    kernel: Kernel, args: Sequence[jax.Array], dims: BatchDims, **params: int
) -> tuple[list[jax.Array], list[int]]:
    """The batching rule of a kernel with two results that takes the operands of `nearest`."""
    if any(dim is not None for dim in (dims[0], *dims[3:])):
        return kernel(*batch_at_front(args, dims), **params), [0, 0]
    # More queries for the same points.
    place = args[0].ndim - 2
    each = (jnp.moveaxis(x, 0, place) for x in batch_at_front(args[1:3], dims[1:3]))
    return kernel(args[0], *each, *args[3:], **params), [place, place]


# Takes the operands of `blocks.search`, of one float dtype, and gives distances and indices.
_KERNEL: Kernel = Kernel(
    "search",
    results=_abstract,
    run=lambda _, *operands, **params: list(blocks.search(*operands, **params)),
    batch=lambda args, dims, **params: batch_search(_KERNEL, args, dims, **params),
    multiple_results=True,
)
