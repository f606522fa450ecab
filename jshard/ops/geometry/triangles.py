"""Measures one point against one triangle, for arrays of both that broadcast.

A vector is a list of its three components, so that XLA fuses all the arithmetic of a pair. For the
corners (0, 0, 0), (9, 0, 0) and (0, 9, 0), ``Triangle(corners).squared_distance(point)`` is 4 at
the point (1, 1, 2), which is over the face, and 25 at (-3, -4, 0), which is nearest to a corner.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Vector = Sequence[jax.Array]

_least = functools.partial(functools.reduce, jnp.minimum)
_most = functools.partial(functools.reduce, jnp.maximum)


def dot(a: Vector, b: Vector) -> jax.Array:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a: Vector, b: Vector) -> Vector:
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def minus(a: Vector, b: Vector) -> Vector:
    return [x - y for x, y in zip(a, b)]


def _times(a: Vector, factor: jax.Array) -> Vector:
    return [x * factor for x in a]


def _either(first: jax.Array, a: Vector, b: Vector) -> Vector:
    return [jnp.where(first, x, y) for x, y in zip(a, b)]


def _inverse(x: jax.Array, least: jax.Array | float) -> jax.Array:
    """``1 / x``, but zero with a zero gradient unless ``x`` is over ``least``."""
    return jnp.where(x > least, 1 / jnp.where(x > least, x, 1), 0)


def area_vector(corners: Sequence[Vector]) -> Vector:
    """Twice the area, along the normal by the right-hand rule."""
    return _cross(minus(corners[1], corners[0]), minus(corners[2], corners[0]))


class Triangle:
    """Three corners, of which any may coincide or lie in a line."""

    def __init__(self, corners: Sequence[Vector]) -> None:
        self.corners, self.eps = corners, float(jnp.finfo(corners[0][0].dtype).eps)
        edges = [minus(corners[i - 2], corners[i]) for i in range(3)]
        spans = [_most(map(abs, edge)) for edge in edges]
        # In units of its own size, no power of a length overflows.
        self.size = lax.stop_gradient(_most(spans))
        self.edges = [_times(edge, _inverse(self.size, 0)) for edge in edges]
        others = _either(spans[1] == self.size, *self.edges[1:])
        self.longest = _either(spans[0] == self.size, self.edges[0], others)
        # Digits cancel here for a thin triangle, and XLA's copies of it would not round alike.
        across = lax.optimization_barrier(_cross(*self.edges[:2]))
        # That tilts its normal, which about the longest edge changes no height.
        tilt = dot(across, self.longest) * _inverse(dot(self.longest, self.longest), 0)
        across = minus(across, _times(self.longest, tilt))
        self.has_area = dot(across, across) > (4 * self.eps) ** 2
        length = jnp.sqrt(jnp.where(self.has_area, dot(across, across), 1))
        self.normal = _times(across, jnp.where(self.has_area, 1 / length, 0))

    def _from_edges(self, point: Vector) -> list[Vector]:
        offsets = []
        for corner, edge in zip(self.corners, self.edges):
            apart = minus(point, corner)
            along = dot(apart, edge) * _inverse(dot(edge, edge), self.eps**2)
            offsets.append(minus(apart, _times(edge, jnp.clip(along, 0, self.size))))
        return offsets

    def height(self, point: Vector) -> jax.Array:
        """How far the point is in front of the triangle's plane, or 0 if there is no plane."""
        return dot(minus(point, self.corners[0]), self.normal)

    def _is_over_face(self, point: Vector) -> jax.Array:
        apart = [minus(point, corner) for corner in self.corners]
        inward = [dot(x, _cross(self.normal, edge)) for x, edge in zip(apart, self.edges)]
        # Nearly parallel edges do not tell where a thin triangle ends.
        along = [dot(x, self.longest) for x in apart]
        between = (_least(along) <= 0) & (_most(along) >= 0)
        return self.has_area & between & (_least(inward) >= 0)

    def squared_distance(self, point: Vector) -> jax.Array:
        edges = _least([dot(x, x) for x in self._from_edges(point)])
        return jnp.where(self._is_over_face(point), jnp.square(self.height(point)), edges)

    def offset(self, point: Vector) -> Vector:
        """The point less its closest point on the triangle."""

        def shorter(a: Vector, b: Vector) -> Vector:
            return _either(dot(a, a) <= dot(b, b), a, b)

        edges = functools.reduce(shorter, self._from_edges(point))
        return _either(self._is_over_face(point), _times(self.normal, self.height(point)), edges)


def _pairs(points: jax.Array, triangles: jax.Array) -> tuple[Vector, list[Vector]]:
    return list(points[:, :, None]), [list(triangles[:, i, None]) for i in range(3)]


def distances(points: jax.Array, triangles: jax.Array, box: jax.Array | None = None) -> jax.Array:
    """``[m, n]``, from ``[3, m]`` and ``[3, corners, n]``. It is infinite for NaN."""
    assert box is None
    point, corners = _pairs(points, triangles)
    squares = Triangle(corners).squared_distance(point)
    return jnp.where(squares < np.inf, jnp.sqrt(squares), np.inf)


def turns(points: jax.Array, triangles: jax.Array) -> jax.Array:
    """Like `distances`: the share of the sphere round a point that a triangle covers, or 0 for NaN.

    It is positive behind the triangle. The formula is Van Oosterom and Strackee's.
    """
    point, corners = _pairs(points, triangles)
    rays = [minus(corner, point) for corner in corners]
    lengths = [jnp.sqrt(dot(ray, ray)) for ray in rays]
    volume = dot(rays[0], area_vector(corners))
    facing = [dot(rays[i - 2], rays[i - 1]) for i in range(3)]
    base = lengths[0] * lengths[1] * lengths[2] + dot(facing, lengths)
    return jnp.where(abs(volume) > 0, jnp.arctan2(volume, base) / (2 * np.pi), 0)
