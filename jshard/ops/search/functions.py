"""Defines `knn` and `radius_search`, which check their arguments and run the same search.

``knn(points, queries, 4)`` is ``radius_search(points, queries, np.inf, 4)``.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.lengths import broadcasts_to, check_run_time_lengths
from jshard.ops.primitive import AnyArray
from jshard.ops.search.primitive import nearest

ON_HOST = int | float | list | tuple | np.generic | np.ndarray
SegmentIds = AnyArray | tuple[AnyArray, AnyArray] | None


def knn(
    points: AnyArray,
    queries: AnyArray,
    k: int,
    *,
    box: ArrayLike | None = None,
    segment_ids: SegmentIds = None,
) -> tuple[Any, Any]:
    """The ``k`` points nearest to each query, as ``(indices, distances)``.

    Args:
      points: ``[n, dims]``, or ``[*batch, n, dims]`` for several clouds.
      queries: ``[..., dims]``, or ``[*batch, m, dims]``. They need not be aligned with the points.
      k: a Python integer.
      box: the sides of a periodic box: one number, or one for each dim, with infinity for a dim
        that does not wrap. A distance is then to the nearest image. Points may lie outside it.
      segment_ids: for clouds that are packed into one array, a tuple of integer arrays with an id
        for each point and for each query, or one array for both. Only equal ids are neighbours.

    Both results are ``[..., k]`` and split like the queries. Indices are global, nearest first,
    and the lower first among equal distances. Where the points run out, the index is -1 and the
    distance infinite. Distances are Euclidean and differentiable, with zero gradient where they are
    zero or infinite. A point or query with a coordinate that is not finite has no neighbours.

    >>> points = jshard.shard(np.arange(17.0)[:, None], rows)
    >>> indices, distances = jshard.ops.knn(points, np.array([[4.5], [20.0]]), 2)
    >>> indices.tolist(), distances.tolist()
    ([[4, 5], [16, 15]], [[0.5, 0.5], [4.0, 5.0]])
    >>> jshard.ops.knn(points, np.array([[16.25]]), 2, box=17)[0].tolist()
    [[16, 0]]
    >>> clouds = jshard.shard(np.arange(17) // 5, rows)
    >>> jshard.ops.knn(points, points, 2, segment_ids=clouds)[0][4:6].tolist()
    [[4, 3], [5, 6]]
    """
    return _checked(points, queries, np.inf, checked_sides(box), segment_ids, count("k", k))


def radius_search(
    points: AnyArray,
    queries: AnyArray,
    radius: AnyArray,
    max_neighbors: int,
    *,
    box: ArrayLike | None = None,
    segment_ids: SegmentIds = None,
) -> tuple[Any, Any]:
    """`knn` with ``k=max_neighbors``, keeping only the points at most ``radius`` away.

    ``radius`` is a number, or an array with one for each query; it may be traced. Unused entries
    have index -1 and an infinite distance. If more points are in reach, the nearest are kept.

    >>> points = jshard.shard(np.arange(17.0)[:, None], rows)
    >>> indices, distances = jshard.ops.radius_search(points, np.array([[4.25]]), 1.0, 3)
    >>> indices.tolist(), distances.tolist()
    ([[4, 5, -1]], [[0.25, 0.75, inf]])
    """
    if radius is None or isinstance(radius, ON_HOST):
        # As an array, a new radius needs no new compilation.
        given, radius = radius, np.asarray(radius, float)
        if not (radius >= 0).all():
            raise ValueError(f"radius must be zero or more, got {given}.")
    k = count("max_neighbors", max_neighbors)
    return _checked(points, queries, radius, checked_sides(box), segment_ids, k)


def checked_sides(box: ArrayLike | None) -> ArrayLike | None:
    """The sides of a periodic box, which are checked if they are on the host."""
    if not isinstance(box, ON_HOST):
        return box
    sides = np.asarray(box, float)
    if sides.ndim < 2 and not (sides > 0).all():
        raise ValueError(
            f"box must have positive sides, got {box}. Give np.inf for a dim that does not wrap."
        )
    return sides


@accepts_shard_arrays
def _checked(
    points: AnyArray,
    queries: AnyArray,
    radius: AnyArray,
    box: ArrayLike | None,
    segment_ids: SegmentIds,
    k: int,
) -> tuple[Any, Any]:
    points, queries = _clouds(points, queries)
    ids = None if segment_ids is None else _segments(segment_ids, points, queries)
    return _search(points, queries, jnp.asarray(radius), box, ids, k)


@functools.partial(jax.jit, static_argnames="k")
def _search(
    points: jax.Array,
    queries: jax.Array,
    radius: jax.Array,
    box: jax.Array | None,
    ids: list[jax.Array] | None,
    k: int,
) -> tuple[Any, Any]:
    dtype, wide = float_dtypes(points, queries)
    each, dims = queries.shape[:-1], queries.shape[-1]
    if not broadcasts_to(radius.shape, each):
        raise ValueError(
            f"radius has shape {radius.shape}. Give a number, or one for each query: {each}."
        )
    if box is not None:
        if box.shape not in ((), (dims,)):
            raise ValueError(
                f"box has shape {box.shape}. Give a number, or one side for each of the {dims} "
                "dims. A box cannot be skewed; for one box a cloud, use jax.vmap."
            )
        box = jnp.broadcast_to(box.astype(wide), dims)
    points, queries = points.astype(wide), queries.astype(wide)
    # vmap wants the radius split over Explicit axes as the queries are.
    radius = jnp.zeros_like(queries.sum(-1)) + jnp.broadcast_to(radius.astype(wide), each)
    find = functools.partial(nearest, box=box, k=k)
    for _ in points.shape[:-2]:
        find = jax.vmap(find)
    indices, distances = find(points, queries, radius, ids)
    return indices, distances.astype(dtype)


def float_dtypes(*coordinates: jax.Array) -> tuple[np.dtype, np.dtype]:
    """The dtype of distances, and the one of at least 32 bits in which to compute them."""
    dtype = jnp.result_type(*coordinates)
    dtype = dtype if jnp.issubdtype(dtype, np.floating) else jnp.result_type(float)
    return dtype, dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def count(name: str, value: int) -> int:
    """``value``, which must be fit to be the length of a result."""
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or value < 1:
        raise ValueError(
            f"{name} must be a positive Python integer, got {value!r}. It fixes the shape of the "
            "results, so under jit it must be static."
        )
    return operator.index(value)


def _segments(given: SegmentIds, points: jax.Array, queries: jax.Array) -> list[jax.Array]:
    """The ids of the points and of the queries, checked, in one dtype and with the batch dims."""
    pair = given if isinstance(given, tuple) else (given, given)
    if len(pair) != 2:
        raise ValueError(
            f"segment_ids must be an array or a pair (point ids, query ids), got {len(pair)} items."
        )
    both = list(map(jnp.asarray, pair))
    for side, ids, x in zip(("point", "query"), both, (points, queries)):
        if not jnp.issubdtype(ids.dtype, np.integer):
            raise TypeError(f"segment_ids must be integers, got {ids.dtype} for each {side}.")
        each, batch = x.shape[:-1], points.ndim - 2
        check_run_time_lengths("knn", {"segment_ids": ids.shape, f"the {side} array": each})
        own = (1,) * (len(each) - ids.ndim) + ids.shape
        if own[batch:] != each[batch:] or any(a not in (1, b) for a, b in zip(own, each)):
            raise ValueError(
                f"segment_ids has shape {ids.shape}, and needs an id for each {side}: {each}. "
                "Where the queries are not the points, give a tuple (point ids, query ids)."
            )
    dtype = jnp.promote_types(*(ids.dtype for ids in both))
    dtype = dtype if jnp.issubdtype(dtype, np.integer) else np.dtype(np.int64)
    return [
        jnp.broadcast_to(i.astype(dtype), x.shape[:-1]) for i, x in zip(both, (points, queries))
    ]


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
