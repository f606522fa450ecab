"""Sorts points along a Hilbert curve, so that each shard holds one region of space, and back.

In one dim the curve is a plain sort. Points at 3, 0, 4, 1 get the order ``[1, 3, 0, 2]``, so the
first of two equal shards then holds those at 0 and 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jshard.array.dispatch import accepts_shard_arrays
from jshard.exchange.routing import route
from jshard.ops.primitive import AnyArray
from jshard.ops.search.functions import checked_sides

_Tree = TypeVar("_Tree")
# NumPy's or JAX's unsigned integers.
_Words = TypeVar("_Words", np.ndarray, jax.Array)
# A place on the curve is two words, each with this many levels at most: 24 bits are a float32's.
_LEVELS = 12


def reorder(
    points: AnyArray, features: _Tree | None = None, *, box: ArrayLike | None = None
) -> tuple[Any, _Tree | None, Any]:
    """Sorts a cloud along a space-filling curve, so that each shard holds one region of space.

    Searches and indexing by neighbours then move only the points near the regions' boundaries.

    Args:
      points: ``[n, dims]``, in up to 32 dims.
      features: a pytree of arrays with ``n`` rows, which move with their points.
      box: the sides of a periodic box, as for `knn`. A point is placed by its image in the box.

    It returns ``(points[order], features[order], order)``. The shards keep their sizes, and only
    rows that change shard travel. The order is the same on every layout; points that are not
    finite come last. Gradients go back to the rows that they came from.

    >>> points = jshard.shard(np.array([[3.0], [0.0], [4.0], [1.0], [2.0]]), rows)
    >>> moved, mass, order = jshard.ops.reorder(points, 10 * points[:, 0])
    >>> mass.tolist(), order.tolist()
    ([0.0, 10.0, 20.0, 30.0, 40.0], [1, 3, 4, 0, 2])
    >>> jshard.ops.restore_order(mass, order).tolist()
    [30.0, 0.0, 40.0, 10.0, 20.0]
    """
    return _reorder(points, features, checked_sides(box))


@accepts_shard_arrays
def _reorder(cloud: AnyArray, features: _Tree, box: ArrayLike | None) -> tuple[Any, _Tree, Any]:
    points = jnp.asarray(cloud)
    if points.ndim != 2 or not 1 <= points.shape[1] <= 32 or jnp.iscomplexobj(points):
        raise ValueError(
            f"points is {points.dtype}{list(points.shape)}. Give real points as [n, dims] in 1 to "
            "32 dims; for a batch of clouds, use jax.vmap."
        )
    if box is not None and jnp.shape(box) not in ((), points.shape[1:]):
        raise ValueError(f"box has shape {jnp.shape(box)}. Give a number, or a side for each dim.")
    _check_rows("features", features, points.shape[0])
    places = _places(*lax.stop_gradient((points, box)))
    order = lax.sort((*places, lax.iota(np.int32, points.shape[0])), num_keys=len(places))[-1]
    order = route(order, into=points)

    def take(x: jax.Array) -> jax.Array:
        return jnp.asarray(x).at[order].get(unique_indices=True, mode="promise_in_bounds")

    return *jax.tree.map(take, (points, features)), order


@accepts_shard_arrays
def restore_order(tree: _Tree, order: AnyArray) -> _Tree:
    """The inverse of `reorder`: row ``i`` of each array goes back to row ``order[i]``.

    ``order`` names each row once. To undo several reorderings at once, pass the first ``order``
    among the features of the later ones.

    >>> order = jshard.shard(np.array([2, 0, 1]), rows)
    >>> jshard.ops.restore_order(10 * order, order).tolist()
    [0, 10, 20]
    """
    order = jnp.asarray(order)
    if order.ndim != 1 or not jnp.issubdtype(order.dtype, np.integer):
        raise ValueError(f"order is {order.dtype}{list(order.shape)}. Pass the one from reorder.")
    _check_rows("tree", tree, order.shape[0])
    rows = route(order, into=order)
    return jax.tree.map(lambda x: jnp.asarray(x).at[rows].set(x, unique_indices=True), tree)


def _check_rows(name: str, tree: object, rows: int) -> None:
    for path, x in jax.tree.leaves_with_path(tree):
        if jnp.shape(x)[:1] != (rows,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {jnp.shape(x)}, and there are "
                f"{rows} points. Pass only arrays with a row for each."
            )


def _places(points: jax.Array, box: ArrayLike | None) -> list[jax.Array]:
    """How far along the curve through their bounding cube the points lie, high word first."""
    dims, points = points.shape[1], points.astype(jnp.result_type(points.dtype, np.float32))
    if box is not None:
        sides = jnp.broadcast_to(jnp.asarray(box, points.dtype), (1, dims))
        points = jnp.where(jnp.isfinite(sides), points % sides, points)
    finite, levels = jnp.isfinite(points).all(1, keepdims=True), min(32 // dims, _LEVELS)
    # Halves, whose differences cannot overflow.
    points = points / 2 - (points / 2).min(0, where=finite, initial=np.inf, keepdims=True)
    side = points.max(where=finite, initial=jnp.finfo(points.dtype).tiny)
    cells = jnp.where(finite, points / side * 4**levels, 0).astype(np.uint32)
    columns = list(jnp.unstack(jnp.minimum(cells, 4**levels - 1), axis=1))

    def descend(i: jax.Array, state: tuple[list[jax.Array], jax.Array]) -> Any:
        return turn(*state, (2 * levels - 1 - i).astype(np.uint32))

    words, parity = [], jnp.zeros_like(columns[0])
    for first in (0, levels):
        columns, word = lax.fori_loop(first, first + levels, descend, (columns, 0 * parity))
        # A Gray code is read from the top, so the last bit of one word flips all of the next.
        word = from_gray_code(word) ^ parity * np.uint32((1 << dims * levels) - 1)
        words.append(jnp.where(finite[:, 0], word, np.uint32(2**32 - 1)))
        parity = word & 1
    return words


def turn(cells: Sequence[_Words], code: _Words, level: Any) -> tuple[list[_Words], _Words]:
    """One level of Skilling's method, from the top bit down: the Gray ``code`` of each place gains
    that bit of every coordinate, and the lower bits turn into the frame of the half it names."""
    cells, below = list(cells), (np.uint32(1) << level) - np.uint32(1)
    for i in range(len(cells)):
        bit = cells[i] >> level & 1
        swap = (cells[0] ^ cells[i]) & (below ^ bit * below)
        cells[0] = cells[0] ^ (bit * below | swap)
        cells[i], code = cells[i] ^ swap, code << 1 | bit
    return cells, code


def from_gray_code(code: _Words) -> _Words:
    """The numbers that have these Gray codes."""
    for step in range((8 * code.dtype.itemsize).bit_length() - 1):
        code = code ^ code >> (1 << step)
    return code
