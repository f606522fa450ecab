"""Defines `farthest_points` in plain JAX, so the usual rules reduce each step across devices.

Each step takes the point that is farthest from the sample so far. Of points at 0, 1, ..., 16, it
takes those at 0, 16 and 8 first.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.lengths import is_exported
from jshard.ops.primitive import AnyArray
from jshard.ops.search import functions


def farthest_points(points: AnyArray, count: int, *, start: ArrayLike = 0) -> Any:
    """The indices of ``count`` points, each the farthest from those before it.

    Args:
      points: ``[n, dims]``, or ``[*batch, n, dims]`` for several clouds.
      count: a Python integer, or under `jax.export` a symbolic one.
      start: the index of the first, or ``[*batch]`` of them. It may be traced.

    The result is ``[*batch, count]``, whole on each device. The lower index wins a tie, and none
    comes twice. Points that are not finite are passed over. Where the points run out, it holds -1.

    >>> points = jshard.shard(np.arange(17.0)[:, None], rows)
    >>> jshard.ops.farthest_points(points, 5).tolist()
    [0, 16, 8, 4, 12]
    """
    shape = np.shape(points)
    if len(shape) < 2:
        raise ValueError(f"Got points of shape {shape}. Give [n, dims] or [*batch, n, dims].")
    if isinstance(start, functions.ON_HOST):
        start = np.asarray(start)
        past = isinstance(shape[-2], int) and (start >= max(shape[-2], 1)).any()
        if past or (start < 0).any():
            raise ValueError(f"start is {start}. Give the index of one of the {shape[-2]} points.")
    return _checked(points, start, count if is_exported(count) else functions.count("count", count))


@accepts_shard_arrays
def _checked(points: AnyArray, start: ArrayLike, count: int) -> Any:
    points, start = jnp.asarray(points), jnp.asarray(start)
    if jnp.iscomplexobj(points) or not jnp.issubdtype(start.dtype, np.integer):
        raise TypeError(
            f"Got points of {points.dtype} and a start of {start.dtype}. Give real coordinates and "
            "an integer."
        )
    return _sample(points, jnp.broadcast_to(start, points.shape[:-2]), count)


@functools.partial(jax.jit, static_argnames="count")
def _sample(points: jax.Array, start: jax.Array, count: int) -> jax.Array:
    if points.shape[-2] == 0:
        return jnp.full((*start.shape, count), -1, np.int32)
    points = lax.stop_gradient(points).astype(functions.float_dtypes(points)[1])
    rows = lax.broadcasted_iota(np.int32, points.shape[:-1], points.ndim - 2)

    def step(squares: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        """``squares`` is each point's distance from the sample, or -1 if it cannot be chosen."""
        index = lax.argmax(squares, squares.ndim - 1, np.int32)
        chosen = (rows == index[..., None]) & (squares >= 0)
        point = jnp.where(chosen[..., None], points, 0).sum(-2, keepdims=True)
        nearer = jnp.fmin(squares, jnp.square(points - point).sum(-1))
        return jnp.where(chosen, -1, nearer), jnp.where(chosen.any(-1), index, -1)

    far = jnp.where(rows == start[..., None].astype(np.int32), np.inf, jnp.finfo(points.dtype).max)
    squares = jnp.where(jnp.isfinite(points).all(-1), far, -1)
    return jnp.moveaxis(lax.scan(step, squares, lax.iota(np.int32, count))[1], 0, -1)
