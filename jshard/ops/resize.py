"""Resizes an image by one banded matrix for each dim, so that a shard needs only a halo.

When linear interpolation doubles the rows, each new row is a weighted sum of two old ones, so the
halo is one row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.image import ResizeMethod
from jax.interpreters import ad

from jshard.array.dispatch import accepts_shard_arrays
from jshard.errors import RunTimeSizeError
from jshard.layout.symbols import is_symbolic, names_in
from jshard.ops.lengths import is_exported
from jshard.ops.primitive import AnyArray, Kernel, Lowering

# NumPy's arrays, or JAX's where a length is symbolic.
_Table = Any


def _cubic(a: float, x: _Table) -> _Table:
    xp = x.__array_namespace__()
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return xp.where(x < 1, near, xp.where(x < 2, far, 0))


def _lanczos(radius: int, x: _Table) -> _Table:
    xp = x.__array_namespace__()
    return xp.where(x < radius, xp.sinc(x) * xp.sinc(x / radius), 0)


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[int, Callable[[_Table], _Table]]] = {
    "LINEAR": (1, lambda x: (1 - x).clip(0)),
    "CUBIC": (2, functools.partial(_cubic, -0.5)),
    "CUBIC_PYTORCH": (2, functools.partial(_cubic, -0.75)),
    "LANCZOS3": (3, functools.partial(_lanczos, 3)),
    "LANCZOS5": (5, functools.partial(_lanczos, 5)),
}


class Band(NamedTuple):
    """Result row ``i`` weighs the rows from ``first[i]`` up to ``stop[i]`` by ``weights[i]``."""

    first: np.ndarray
    stop: np.ndarray
    weights: np.ndarray


class Resampling(NamedTuple):
    """The matrix that takes ``old`` rows to ``new``, or its transpose."""

    old: int
    new: int
    method: str
    antialias: bool
    transposed: bool = False

    @property
    def length(self) -> int:
        """The rows of the result."""
        return self.old if self.transposed else self.new

    def band(self) -> Band:
        """The matrix, without its zeros."""
        sources, weights = self.taps()
        used = weights.nonzero()
        rows, sources, weights = used[0], np.clip(sources, 0, self.old - 1)[used], weights[used]
        if self.transposed:
            rows, sources = sources, rows
        first, stop = np.full(self.length, max(self.old, self.new)), np.zeros(self.length, int)
        np.minimum.at(first, rows, sources)
        np.maximum.at(stop, rows, sources + 1)
        table = np.zeros((self.length, (stop - first).max(initial=1)))
        np.add.at(table, (rows, sources - first[rows]), weights)
        return Band(first, stop, table)

    def taps(self) -> tuple[_Table, _Table]:
        """For each new row: consecutive old rows, still to be clipped, and their weights."""
        xp: Any = jnp if is_exported(self.old, self.new) else np
        step, stretch = self.old / self.new, 1
        radius, weigh = _FILTERS.get(self.method, _FILTERS["LINEAR"])
        reach = radius
        if self.antialias or self.method == "AREA":
            stretch = xp.maximum(step, 1)
            reach = jax.core.max_dim((radius * self.old + self.new - 1) // self.new, radius)
        # JAX places the samples in its default precision, whose rounding shows in long dims.
        rows = xp.arange(self.new, dtype=jax.dtypes.canonicalize_dtype(float))[:, None]
        centres = (rows + 0.5) * step - 0.5
        sources = xp.floor(centres).astype(int) + (xp.arange(2 * reach + 2) - reach)[None]
        if self.method == "AREA":
            overlap = xp.minimum(rows * step + step, sources + 1) - xp.maximum(rows * step, sources)
            weights = xp.maximum(overlap, 0)
        else:
            weights = weigh(abs(centres - sources) / stretch)
        if self.method != "CUBIC_PYTORCH":
            weights = weights * ((sources >= 0) & (sources < self.old))
        return sources, weights / weights.sum(1, keepdims=True)


def resize(
    x: AnyArray, shape: Sequence[int], method: str | ResizeMethod, antialias: bool = True
) -> Any:
    """``jax.image.resize``, moving only the halo that the filter reaches.

    ``shape`` has a length for each dim of ``x``. Any of JAX's methods works, such as "nearest",
    "linear" and "cubic". A resized sharded dim gets derived boundaries.

    >>> x = jshard.shard(np.arange(4.0), rows)
    >>> jshard.ops.resize(x, (8,), "linear").tolist()
    [0.0, 0.25, 0.75, 1.25, 1.75, 2.25, 2.75, 3.0]
    """
    if not np.iterable(shape) or not all(map(_is_length, shape)):
        raise ValueError(f"Cannot resize to {shape}. Give a non-negative integer for each dim.")
    return _resize(x, tuple(n if is_symbolic(n) else int(n) for n in shape), method, antialias)


def _is_length(n: Any) -> bool:
    return is_symbolic(n) or (n >= 0 and n == int(n))


@accepts_shard_arrays
def _resize(x: Any, shape: tuple[int, ...], method: str | ResizeMethod, antialias: bool) -> Any:
    x = jnp.asarray(x)
    method = ResizeMethod.from_string(method) if isinstance(method, str) else method
    if len(shape) != x.ndim:
        raise ValueError(f"Cannot resize shape {x.shape} to {shape}. Give one length for each dim.")
    if method == ResizeMethod.NEAREST or 0 in (*shape, *x.shape):
        return jax.image.resize(x, shape, method, antialias)
    name = "CUBIC" if method == ResizeMethod.CUBIC_PYTORCH and antialias else method.name
    if not jnp.issubdtype(x.dtype, np.inexact):
        x = x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)
    changed = [d for d in range(x.ndim) if shape[d] != x.shape[d]]
    exported = [d for d in changed if is_exported(shape[d], x.shape[d])]
    changed = [d for d in changed if d not in exported]
    for length in filter(is_symbolic, (n for d in changed for n in (shape[d], x.shape[d]))):
        raise RunTimeSizeError(
            f"resize needs the length of the partition {names_in(str(length))[0]!r}, which is "
            "run-time data. Shard with static sizes in place of jshard.Dynamic."
        )
    # Dims that shrink go first, so that the others have less to do.
    for dim in sorted(changed, key=lambda d: shape[d] / x.shape[d]):
        resampling = Resampling(x.shape[dim], shape[dim], name, antialias)
        x = _KERNEL(x, dim=dim, resampling=resampling)
    for dim in exported:
        with jax.numpy_dtype_promotion("standard"):
            sources, weights = Resampling(x.shape[dim], shape[dim], name, antialias).taps()
        x = weigh_rows(x, dim, sources[:, 0].astype(np.int32), weights)
    return x


def weigh_rows(
    block: jax.Array, dim: int, first: jax.Array | np.ndarray, weights: jax.Array | np.ndarray
) -> jax.Array:
    """The kernel on one device: row ``i`` weighs the block's rows from ``first[i]`` on."""
    taps = first[:, None] + jnp.arange(weights.shape[1], dtype=np.int32)[None]
    rows = jnp.take(block, taps, axis=dim, mode="clip")
    wide = jnp.promote_types(block.dtype, np.float32)
    weights = jax.lax.broadcast_in_dim(jnp.asarray(weights, wide), rows.shape, (dim, dim + 1))
    return jnp.where(weights == 0, 0, rows.astype(wide) * weights).sum(dim + 1).astype(block.dtype)


def _resize_whole(_: Lowering, x: jax.Array, *, dim: int, resampling: Resampling) -> jax.Array:
    band = resampling.band()
    return weigh_rows(x, dim, band.first.astype(np.int32), band.weights)


def _result_type(x: ShapedArray, *, dim: int, resampling: Resampling) -> ShapedArray:
    shape = (*x.shape[:dim], resampling.length, *x.shape[dim + 1 :])
    return x.update(shape=shape, weak_type=False)


def _transpose(ct: jax.Array, _: object, *, dim: int, resampling: Resampling) -> list[jax.Array]:
    flipped = resampling._replace(transposed=not resampling.transposed)
    return [_KERNEL(ct, dim=dim, resampling=flipped)]


def _batch(
    args: Sequence[jax.Array], dims: Sequence[int], *, dim: int, resampling: Resampling
) -> tuple[jax.Array, int]:
    return _KERNEL(args[0], dim=dim + (dims[0] <= dim), resampling=resampling), dims[0]


_KERNEL = Kernel("resize", results=_result_type, run=_resize_whole, batch=_batch)
ad.deflinear2(_KERNEL.primitive, _transpose)
