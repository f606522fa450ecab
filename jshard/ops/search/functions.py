"""`knn` and `radius_search`."""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.primitive import AnyArray
from jshard.ops.search.primitive import nearest


@accepts_shard_arrays
def knn(points: AnyArray, queries: AnyArray, k: int) -> tuple[Any, Any]:
    """The ``k`` points nearest to each query, by brute force, as ``(indices, distances)``.

    Args:
      points: ``[n, dims]``, or ``[*batch, n, dims]`` for several clouds.
      queries: ``[..., dims]``, or ``[*batch, m, dims]``. They need not be aligned with the points.
      k: a Python integer.

    Both results are ``[..., k]`` and split like the queries. Indices are global, nearest first,
    and the lower first among equal distances. Where the points run out, the index is -1 and the
    distance infinite. Distances are Euclidean and differentiable, with zero gradient where they are
    zero or infinite. A point or query with a coordinate that is not finite has no neighbours.

    >>> points = jshard.shard(np.arange(17.0)[:, None], rows)
    >>> indices, distances = jshard.ops.knn(points, np.array([[4.5], [20.0]]), 2)
    >>> indices.tolist(), distances.tolist()
    ([[4, 5], [16, 15]], [[0.5, 0.5], [4.0, 5.0]])
    """
    return _search(*_clouds(points, queries), None, _count("k", k))


def radius_search(
    points: AnyArray, queries: AnyArray, radius: AnyArray, max_neighbors: int
) -> tuple[Any, Any]:
    """`knn` with ``k=max_neighbors``, keeping only the points at most ``radius`` away.

    ``radius`` is a number, or an array with one for each query; it may be traced. Unused entries
    have index -1 and an infinite distance. If more points are in reach, the nearest are kept.

    >>> points = jshard.shard(np.arange(17.0)[:, None], rows)
    >>> indices, distances = jshard.ops.radius_search(points, np.array([[4.25]]), 1.0, 3)
    >>> indices.tolist(), distances.tolist()
    ([[4, 5, -1]], [[0.25, 0.75, inf]])
    """
    if radius is None or isinstance(radius, int | float | list | tuple | np.generic | np.ndarray):
        # As an array, a new radius needs no new compilation.
        given, radius = radius, np.asarray(radius, float)
        if not (radius >= 0).all():
            raise ValueError(f"radius must be zero or more, got {given}.")
    return _radius_search(points, queries, radius, _count("max_neighbors", max_neighbors))


@accepts_shard_arrays
def _radius_search(
    points: AnyArray, queries: AnyArray, radius: AnyArray, k: int
) -> tuple[Any, Any]:
    return _search(*_clouds(points, queries), radius, k)


@functools.partial(jax.jit, static_argnames="k")
def _search(
    points: jax.Array, queries: jax.Array, radius: jax.Array | None, k: int
) -> tuple[Any, Any]:
    dtype = jnp.result_type(points, queries)
    dtype = dtype if jnp.issubdtype(dtype, np.floating) else jnp.result_type(float)
    wide = dtype if dtype.itemsize >= 4 else np.float32
    find = functools.partial(nearest, k=k)
    for _ in points.shape[:-2]:
        find = jax.vmap(find)
    indices, distances = find(points.astype(wide), queries.astype(wide))
    if radius is not None:
        each = queries.shape[:-1]
        lengths = zip(radius.shape[::-1], each[::-1])
        if radius.ndim > len(each) or any(ours not in (1, theirs) for ours, theirs in lengths):
            raise ValueError(
                f"radius has shape {radius.shape}. Give a number, or one for each query: {each}."
            )
        within = distances <= jnp.broadcast_to(radius.astype(wide), each)[..., None]
        indices, distances = jnp.where(within, indices, -1), jnp.where(within, distances, np.inf)
    return indices, distances.astype(dtype)


def _count(name: str, value: int) -> int:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or value < 1:
        raise ValueError(
            f"{name} must be a positive Python integer, got {value!r}. It fixes the shape of the "
            "results, so under jit it must be static."
        )
    return operator.index(value)


def _clouds(points: AnyArray, queries: AnyArray) -> tuple[jax.Array, jax.Array]:
    """Both clouds, checked, with their batch dims broadcast."""
    points, queries = jnp.asarray(points), jnp.asarray(queries)
    shapes = f"Got points of shape {points.shape} and queries of shape {queries.shape}."
    if points.ndim < 2 or points.shape[-1:] != queries.shape[-1:] or points.shape[-1] == 0:
        raise ValueError(
            f"{shapes} Give [n, dims] and [..., dims], with the same coordinates in the last dim."
        )
    if jnp.iscomplexobj(points) or jnp.iscomplexobj(queries):
        raise TypeError(
            f"Coordinates must be real, got {points.dtype} and {queries.dtype}. Stack the real and "
            "imaginary parts along the last dim."
        )
    if points.ndim == 2:
        return points, queries
    lengths = zip(points.shape[-3::-1], queries.shape[-3::-1])
    if queries.ndim < 2 or any(a != b and 1 not in (a, b) for a, b in lengths):
        raise ValueError(
            f"{shapes} Several clouds are [*batch, n, dims] and [*batch, m, dims], and their batch "
            "dims must broadcast."
        )
    batch = jnp.broadcast_shapes(points.shape[:-2], queries.shape[:-2])
    points, queries = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (points, queries))
    return points, queries
