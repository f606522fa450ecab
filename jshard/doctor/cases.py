"""What the doctor tries: each kernel beside plain JAX that gives its result, and stock code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard import ops
from jshard.doctor.stock import PROGRAMS

Function = Callable[..., Any]


class Trial(NamedTuple):
    """A kernel's call and its reference. Every operand is split along `dim`."""

    kernel: Function
    reference: Function
    operands: list[np.ndarray]
    dim: int = 0
    lopsided: bool = False  # Whether the first shard is empty, if there are several.
    two_axes: bool = False  # Whether the next dim is split too, over a second mesh axis.


def _normal(count: int, *shape: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((count, *shape), np.float32))


def _attention(large: bool, masked: bool) -> Trial:
    operands = _normal(3, *((1, 8191, 4, 128) if large else (1, 251, 2, 32)))
    options: dict[str, Any] = {}
    if masked:
        lengths = np.array([operands[0].shape[1] - 9], np.int32)
        options = {"is_causal": True, "key_value_seq_lengths": lengths}
    both = ops.attention, jax.nn.dot_product_attention
    ours, stock = (functools.partial(attend, **options) for attend in both)
    return Trial(ours, stock, operands, dim=1, lopsided=masked)


def _neighborhood(
    large: bool, kernel: Function, size: int, grids: tuple[tuple[int, ...], ...]
) -> Trial:
    grid = grids[large]

    def window(length: int) -> jax.Array:
        rows = jnp.arange(length)
        ahead = rows - jnp.clip(rows - size // 2, 0, length - size)[:, None]
        return jnp.int8((ahead >= 0) & (ahead < size))  # Some versions of kron take no bools.

    def dense(*inputs: jax.Array) -> jax.Array:
        mask = functools.reduce(jnp.kron, map(window, grid)).astype(bool)
        query, key, value = (jax.lax.collapse(x, 1, -2) for x in inputs)
        out = jax.nn.dot_product_attention(query, key, value, mask=mask[None, None])
        return out.reshape(inputs[0].shape)

    operands = _normal(3, 1, *grid, *((4, 64) if large else (2, 32)))
    ours = functools.partial(kernel, kernel_size=size)
    return Trial(ours, dense, operands, dim=1, lopsided=len(grid) == 1)


def _rows(large: bool) -> int:
    return 8191 if large else 251


def _indexing(large: bool, method: str) -> Trial:
    rows, rng = _rows(large), np.random.default_rng(1)
    table, updates = _normal(2, rows, 32)
    # JAX leaves open which of two updates of one row wins.
    indices = np.int32(rng.permutation(rows) if method == "set" else rng.integers(0, rows, rows))
    if method == "get":
        return Trial(ops.take, lambda table, indices: table[indices], [table, np.asarray(indices)])
    kernel = getattr(ops, "scatter_update" if method == "set" else f"scatter_{method}")
    stock = lambda table, indices, updates: getattr(table.at[indices], method)(updates)
    return Trial(kernel, stock, [table, np.asarray(indices), updates])


def _search(large: bool, radius: float | None) -> Trial:
    def ours(points: jax.Array, queries: jax.Array) -> jax.Array:
        if radius is None:
            return ops.knn(points, queries, 4)[1]
        return jnp.minimum(ops.radius_search(points, queries, radius, 4)[1], radius)

    def dense(points: jax.Array, queries: jax.Array) -> jax.Array:
        nearest = -jax.lax.top_k(-jnp.linalg.norm(queries[:, None] - points, axis=-1), 4)[0]
        return nearest if radius is None else jnp.minimum(nearest, radius)

    # Enough to be pruned, and so far apart that rounding decides no order of neighbours.
    return Trial(ours, dense, _normal(2, 5003 if large else 251, 3))


def _signed_distance(large: bool) -> Trial:
    """To a square that is far wider than the cloud, which makes it a height."""
    vertices = np.array([[-9, -9, 0], [9, -9, 0], [9, 9, 0], [-9, 9, 0]], np.float32)
    faces = np.array([[0, 1, 2], [0, 2, 3]], np.int32)
    ours = lambda points: ops.signed_distance(points, vertices, faces)[0]
    return Trial(ours, lambda points: abs(points[:, 2]), _normal(1, _rows(large), 3))


def _farthest_points(large: bool) -> Trial:
    def greedy(points: jax.Array) -> jax.Array:
        sample = points[:1]
        for _ in range(7):
            squares = jnp.square(points[:, None] - sample).sum(-1).min(1)
            sample = jnp.concatenate([sample, points[squares.argmax()][None]])
        return sample

    ours = lambda points: points[ops.farthest_points(points, 8)]
    return Trial(ours, greedy, _normal(1, _rows(large), 3))


def _reorder(large: bool) -> Trial:
    """Along a line, the curve is a sort."""
    points = np.random.default_rng(0).permutation(_rows(large)).astype(np.float32)[:, None]
    return Trial(lambda x: ops.reorder(x)[0], lambda x: jnp.sort(x, 0), [points])


def _restore_order(large: bool) -> Trial:
    order = np.random.default_rng(0).permutation(_rows(large)).astype(np.int32)
    stock = lambda x, order: x[jnp.argsort(order)]
    return Trial(ops.restore_order, stock, [*_normal(1, _rows(large), 32), order])


def _resize(large: bool) -> Trial:
    options: dict[str, Any] = {"shape": (502, _rows(large)), "method": "cubic"}
    ours, stock = (functools.partial(f, **options) for f in (ops.resize, jax.image.resize))
    return Trial(ours, stock, _normal(1, 251, _rows(large)))


def _stock(large: bool, name: str) -> Trial:
    fn, operands = PROGRAMS[name], _normal(2, 2003 if large else 251, 24)
    return Trial(fn, fn, operands, lopsided=name == "indexing", two_axes=name == "reshape")


def _case(make: Callable[..., Trial], *args: Any) -> Callable[[bool], Trial]:
    return lambda large: make(large, *args)


# Each makes its case, large enough to time on an accelerator or else small. The kernel's name comes
# before any comma. Those of `FUSED` take `implementation=`.
FUSED = {
    "attention": _case(_attention, False),
    "attention, masked": _case(_attention, True),
    "na1d": _case(_neighborhood, ops.na1d, 33, ((251,), (8191,))),
    "na2d": _case(_neighborhood, ops.na2d, 7, ((17, 15), (91, 90))),
    "na3d": _case(_neighborhood, ops.na3d, 3, ((11, 5, 4), (23, 19, 18))),
}
CASES = FUSED | {
    "take": _case(_indexing, "get"),
    "scatter_add": _case(_indexing, "add"),
    "scatter_max": _case(_indexing, "max"),
    "scatter_min": _case(_indexing, "min"),
    "scatter_update": _case(_indexing, "set"),
    "knn": _case(_search, None),
    "radius_search": _case(_search, 0.3),
    "signed_distance": _signed_distance,
    "farthest_points": _farthest_points,
    "reorder": _reorder,
    "restore_order": _restore_order,
    "resize": _case(_resize),
    "cross": lambda large: Trial(ops.cross, jnp.cross, _normal(2, _rows(large), 3)),
    **{name: _case(_stock, name) for name in PROGRAMS},
}
# The name of the check that runs a few of the validator's random programs.
RANDOM = "programs"
