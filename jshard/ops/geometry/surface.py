"""Defines `signed_distance`, whose kernel finds each point's nearest triangle and its side.

Plain JAX then measures the distance to that one triangle, which gives the derivatives. For the
centre of a cube of side 2, the kernel gives a triangle of one face and "inside", and the distance
is -1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.geometry import triangles, winding
from jshard.ops.lengths import is_exported
from jshard.ops.primitive import AnyArray, Kernel, default_promotion
from jshard.ops.search import blocks, candidates, pruned
from jshard.ops.search.functions import float_dtypes
from jshard.ops.search.primitive import batch_search, rows_of

# The points, and the triangles, that are compared at once where there is no tree.
_TILE = 256


def signed_distance(points: AnyArray, vertices: AnyArray, faces: AnyArray) -> tuple[Any, Any]:
    """The distance from each point to a triangle surface, negative inside, and the closest point.

    Args:
      points: ``[..., 3]``.
      vertices: ``[n, 3]``.
      faces: ``[m, 3]`` integers, the vertices of each triangle, all going round the same way. A
        face with a negative id, or a vertex that is not finite, is left out.

    Any of the three may be sharded. The results, ``[...]`` and ``[..., 3]``, are split like the
    points. A point is inside if the surface winds round it by more than half a turn, which small
    holes do not change. Both results are differentiable in the points and the vertices.

    >>> vertices = np.array([[0, 0, 0], [9, 0, 0], [0, 9, 0], [0, 0, 9]])
    >>> faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    >>> points = jshard.shard(np.array([[2.0, 2, 1], [-3, -4, 0]]), rows)
    >>> distances, closest = jshard.ops.signed_distance(points, vertices, faces)
    >>> distances.round(3).tolist(), closest.round(3).tolist()
    ([-1.0, 5.0], [[2.0, 2.0, 0.0], [0.0, 0.0, 0.0]])
    """
    if isinstance(faces, np.ndarray | list | tuple):
        faces = np.asarray(faces)
        count = np.shape(vertices)[0] if np.ndim(vertices) == 2 else None
        # With run-time sizes the count is not known yet.
        if faces.dtype.kind in "iu" and isinstance(count, int) and (faces >= count).any():
            raise ValueError(
                f"faces holds the id {faces.max()}, but there are {count} vertices. Count from 0."
            )
    return _checked(points, vertices, faces)


@accepts_shard_arrays
def _checked(points: AnyArray, vertices: AnyArray, faces: AnyArray) -> tuple[Any, Any]:
    points, vertices, faces = map(jnp.asarray, (points, vertices, faces))
    if points.shape[-1:] != (3,) or vertices.shape[1:] != (3,) or faces.shape[1:] != (3,):
        raise ValueError(
            f"Got points of shape {points.shape}, vertices of shape {vertices.shape} and faces of "
            f"shape {faces.shape}. Give [..., 3], [n, 3] and [m, 3]. Cut other polygons into "
            "triangles, and use jax.vmap for several surfaces."
        )
    is_complex = jnp.iscomplexobj(points) or jnp.iscomplexobj(vertices)
    if is_complex or not jnp.issubdtype(faces.dtype, np.integer):
        raise TypeError(
            f"Got points of {points.dtype}, vertices of {vertices.dtype} and faces of "
            f"{faces.dtype}. Give real coordinates and integer faces, in that order."
        )
    return _signed_distance(points, vertices, faces)


@jax.jit
def _signed_distance(points: jax.Array, vertices: jax.Array, faces: jax.Array) -> tuple[Any, Any]:
    dtype, wide = float_dtypes(points, vertices)
    points, vertices = points.astype(wide), vertices.astype(wide)
    is_point = jnp.isfinite(points).all(-1)
    missing = jnp.where(is_point, np.inf, np.nan).astype(dtype)
    if 0 in (vertices.shape[0], faces.shape[0]):
        return missing, jnp.full_like(points, np.nan, dtype)
    corners = rows_of(vertices, faces, mode="fill", fill_value=np.nan, wrap_negative_indices=False)
    corners = lax.collapse(corners, 1)
    nearest, inside = _KERNEL(*lax.stop_gradient((corners, points)))
    found = (nearest >= 0)[..., None]
    ours = jnp.where(found, rows_of(corners, jnp.maximum(nearest, 0), mode="clip"), 0)
    distances, closest = _to_triangle(jnp.where(found, points, 0), ours, inside)
    return (
        jnp.where(nearest >= 0, distances.astype(dtype), missing),
        jnp.where(found, closest, np.nan).astype(dtype),
    )


def _to_triangle(
    points: jax.Array, corners: jax.Array, inside: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The signed distance and the closest point, for ``[..., 3]`` and ``[..., 9]``."""
    point, parts = jnp.unstack(points, axis=-1), jnp.unstack(corners, axis=-1)
    triangle = triangles.Triangle([parts[:3], parts[3:6], parts[6:]])
    square = triangle.squared_distance(point)
    off_surface = square > jnp.square(8 * triangle.eps * triangle.size)
    length = jnp.sqrt(jnp.where(off_surface, square, 1))
    # Within rounding of the surface, the offset has no direction and the winding number no side.
    distance = jnp.where(off_surface, jnp.where(inside, -length, length), triangle.height(point))
    return distance, points - jnp.stack(triangle.offset(point), -1)


def locate(
    corners: jax.Array,
    points: jax.Array,
    *,
    offset: int | jax.Array = 0,
    ring: Sequence[str] = (),
    merged: Sequence[str] = (),
) -> list[jax.Array]:
    """The nearest of ``[*batch, n, 9]`` triangles to each point, or -1, and whether it is inside.

    The points are ``[*batch, ..., 3]``. `blocks.search` describes the other arguments.
    """
    shape, batch = points.shape[:-1], math.prod(corners.shape[:-2])
    if not corners.size or not points.size:
        return [jnp.full(shape, -1, np.int32), jnp.zeros(shape, bool)]
    with default_promotion():
        corners = blocks.inside(corners).reshape(batch, -1, 3, 3)
        points = blocks.inside(points).reshape(batch, -1, 3)
        if is_exported(*corners.shape, *points.shape):
            return [x.reshape(shape) for x in jax.vmap(_compare_all)(corners, points)]
        radius = jnp.where(jnp.isnan(points[..., 0]), -1, jnp.full((), np.inf, points.dtype))
        first = jnp.asarray(offset, np.int32)
        best = pruned.search(corners, points, radius, None, 1, first, ring, triangles.distances)
        nearest = blocks.finished(best, merged).indices
        inside = winding.is_inside(corners, points, ring, merged)
    return [nearest.reshape(shape), inside.reshape(shape)]


def _compare_all(corners: jax.Array, points: jax.Array) -> list[jax.Array]:
    """`locate` for ``[n, 3, 3]`` and ``[m, 3]`` of symbolic lengths, which can have no tree."""
    groups = candidates.in_groups(corners, _TILE, np.nan)
    firsts = lax.iota(np.int32, groups.shape[0]) * _TILE

    def one_tile(tile: jax.Array) -> list[jax.Array]:
        def step(carry: Any, group: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
            (least, nearest, turns), (some, first) = carry, group
            distances = triangles.distances(tile.T, some.T)
            ours, index = distances.min(1), first + lax.argmin(distances, 1, np.int32)
            turns += triangles.turns(tile.T, some.T).sum(1)
            return (jnp.minimum(ours, least), jnp.where(ours < least, index, nearest), turns), None

        zeros = jnp.zeros_like(tile[:, 0])
        start = zeros + np.inf, jnp.full_like(zeros, -1, np.int32), zeros
        (_, nearest, turns), _ = lax.scan(step, start, (groups, firsts))
        return [nearest, abs(turns) > 0.5]

    found = lax.map(one_tile, candidates.in_groups(points, _TILE, np.nan))
    # A slice would need a proof that there are so many rows.
    excess = [(0, points.shape[0] - found[0].size, 0)]
    return [lax.pad(x.ravel(), jnp.zeros((), x.dtype), excess) for x in found]


def _abstract(corners: ShapedArray, points: ShapedArray) -> list[ShapedArray]:
    sharding = points.sharding.update(spec=jax.P(*points.sharding.spec[:-1]))
    like = points.update(shape=points.shape[:-1], sharding=sharding, weak_type=False)
    return [like.update(dtype=np.dtype(dtype)) for dtype in (np.int32, bool)]


_KERNEL: Kernel = Kernel(
    "surface",
    results=_abstract,
    run=lambda _, *operands: locate(*operands),
    batch=lambda args, dims: batch_search(_KERNEL, args, dims),
    multiple_results=True,
)
