"""Reads, writes and multiplies the tiles of one block of queries and one block of keys.

Tiles are cut straight from the arrays, so nothing is padded or transposed as a whole. A tile that
would pass an array's end is moved back, and the rows that it then repeats are masked. For 10 rows
in tiles of 4, the last tile has the rows 6 to 9, of which 6 and 7 are masked.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jshard.ops.attention import dropout, operands
from jshard.ops.attention.operands import AttentionOptions, Dim, Index, Place, dims_of, letters_of
from jshard.ops.derivatives import Arrays
from jshard.ops.primitive import Platform

TileLengths = dict[Dim, int]


def _tile_order(name: str, ndim: int) -> list[int]:
    dims = dims_of(name, ndim)
    return [*range(ndim - len(letters_of(name))), *(dims.index(d) for d in "wksdegt" if d in dims)]


@dataclasses.dataclass(frozen=True)
class ScoreTile:
    """A range along some dims.

    `read` and `write` put the dims in the order of the matrix products: `[*batch, k, s, d]` for
    keys, `[*batch, k, d, g, t]` for queries and `[*batch, k, s, g, t]` for scores.
    """

    starts: dict[Dim, Index]
    sizes: TileLengths

    def _box(self, name: str, x: jax.Array) -> tuple[list[Index], list[int]]:
        """Dims that broadcast, or that are already cut, stay whole."""
        box = [
            (self.starts[dim], self.sizes[dim])
            if dim in self.starts and length not in (1, self.sizes[dim])
            else (np.int32(0), length)
            for dim, length in zip(dims_of(name, x.ndim), x.shape, strict=True)
        ]
        return [start for start, _ in box], [size for _, size in box]

    def cut(self, name: str, x: jax.Array) -> jax.Array:
        starts, sizes = self._box(name, x)
        if tuple(sizes) == x.shape:
            return x
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def paste(self, name: str, x: jax.Array, part: jax.Array) -> jax.Array:
        if part.shape == x.shape:
            return part
        starts, _ = self._box(name, x)
        return lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)

    def read(self, name: str, x: jax.Array) -> jax.Array:
        return self.cut(name, x).transpose(_tile_order(name, x.ndim))

    def write(self, name: str, x: jax.Array, part: jax.Array) -> jax.Array:
        return self.paste(name, x, part.transpose(np.argsort(_tile_order(name, x.ndim))))

    def add(self, name: str, x: jax.Array, part: jax.Array) -> jax.Array:
        old = self.read(name, x)
        broadcast = [i for i in range(x.ndim) if old.shape[i] != part.shape[i]]
        return self.write(name, x, old + part.sum(broadcast, keepdims=True))


class Rows:
    """A tile of queries. `rows[name]` is `[*batch, k, ..., g, t]`, with zeros in dead rows."""

    def __init__(
        self, x: Arrays, tile: ScoreTile, first: Index, place: Place, options: AttentionOptions
    ):
        self.x, self.tile, self.place, self.options = x, tile, place, options
        index = tile.starts["t"] + jnp.arange(tile.sizes["t"], dtype=jnp.int32)
        self.position = place.query_offset + index
        self.live = (index >= first) & (index < self.read("query_limit")[..., None])

    def read(self, name: str) -> jax.Array:
        return self.tile.read(name, self.x[name])

    def __getitem__(self, name: str) -> jax.Array:
        return self.where_live(self.read(name), 0)

    def where_live(self, part: jax.Array, other: ArrayLike) -> jax.Array:
        live = self.live[..., None, :, :] if part.ndim > self.live.ndim else self.live
        return jnp.where(live, part, other)

    def key_range(self) -> tuple[jax.Array, jax.Array]:
        """The keys of the block that the window and the lengths leave to these queries."""
        position = self.position - self.place.key_offset
        start, stop = jnp.int32(0), self.read("key_limit").max()
        if self.options.before is not None:
            start = jnp.maximum(start, position[0] - self.options.before)
        if self.options.after is not None:
            stop = jnp.minimum(stop, position[-1] + self.options.after + 1)
        return start, jnp.where(self.live.any(), stop, 0)

    def wanted_keys(self) -> jax.Array | None:
        """For each key, whether the mask and the segments may leave it to one of these queries."""
        wanted = None
        if "mask" in self.x:
            mask = self.read("mask") & self.live[..., None, :, :]
            wanted = jnp.moveaxis(mask, -3, 0).reshape(mask.shape[-3], -1).any(1)
        if "key_segments" in self.x:
            live = self.live.any((-3, -2))
            ours, theirs = self.read("query_segments"), self.read("key_segments")
            bounds = jnp.iinfo(ours.dtype)
            least = jnp.where(live, ours, bounds.max).min(-1, keepdims=True)
            most = jnp.where(live, ours, bounds.min).max(-1, keepdims=True)
            between = ((least <= theirs) & (theirs <= most)).reshape(-1, theirs.shape[-1]).any(0)
            wanted = between if wanted is None else wanted & between
        return wanted


class Columns:
    """A tile of keys against `rows`. `columns[name]` is `[*batch, k, s, ...]`."""

    def __init__(self, rows: Rows, start: jax.Array, first: jax.Array):
        self.rows = rows
        self.tile = ScoreTile({**rows.tile.starts, "s": start}, rows.tile.sizes)
        index = start + jnp.arange(self.tile.sizes["s"], dtype=jnp.int32)
        self.position = rows.place.key_offset + index
        self.live = (index >= first) & (index < rows.read("key_limit")[..., None])

    def __getitem__(self, name: str) -> jax.Array:
        return self.tile.read(name, self.rows.x[name])

    def allowed(self) -> jax.Array:
        """Which pairs attend, broadcastable to `[*batch, k, s, g, t]`.

        A dead row holds zeros and its sums are dropped, so only a bias can make it do harm.
        """
        rows, options = self.rows, self.rows.options
        allowed = self.live[..., None, None]
        if "bias" in rows.x:
            allowed &= rows.live[..., None, :, :]
        allowed &= options.in_window(self.position[:, None, None] - rows.position)
        if "mask" in rows.x:
            allowed &= self["mask"]
        if "key_segments" in rows.x:
            ours = rows.read("query_segments")[..., None, None, None, :]
            allowed &= self["key_segments"][..., None, :, None, None] == ours
        return allowed

    def dropout(self) -> Callable[[jax.Array], jax.Array]:
        """Applies this tile's dropout to `[*batch, k, s, g, t]`."""
        rows, rate = self.rows, self.rows.options.dropout_rate
        if not rate:
            return lambda weights: weights
        seed = rows.read("seed")[..., None, None, None, None]
        row = rows.read("stream")[..., None, :, None] * jnp.uint32(rows.place.query_length)
        keeps = dropout.keeps(
            (seed[..., 0, :, :, :, :], seed[..., 1, :, :, :, :]),
            row + jnp.uint32(rows.position),
            jnp.uint32(self.position)[:, None, None],
            jnp.uint32(rows.place.key_length),
            rate,
        )
        return lambda weights: jnp.where(keeps, weights * (1 / (1 - rate)), 0)


class Products:
    """The three matrix products of a query tile, summed in float32 or wider."""

    def __init__(self, rows: Rows, platform: Platform):
        self.options = rows.options
        self.sum_dtype = operands.accumulator_dtype(rows.x["query"].dtype)
        # CPUs multiply narrow floats slower than they widen them.
        self.dtype = self.sum_dtype if platform == "cpu" else rows.x["query"].dtype

    def _dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(
            a.astype(self.dtype),
            b.astype(self.dtype),
            precision=self.options.precision,
            preferred_element_type=self.sum_dtype,
        )

    def against(self, of_queries: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """`[d, g, t]` gives the product that takes `[s, d]` to `[s, g, t]`."""
        right = _merge(of_queries).astype(self.dtype)
        return lambda x: self._dot(x, right).reshape(*x.shape[:-1], *of_queries.shape[-2:])

    def onto(self, of_queries: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """`[d, g, t]` gives the product that takes `[s, g, t]` to `[s, d]`."""
        right = _merge(of_queries).mT.astype(self.dtype)
        return lambda weights: self._dot(_merge(weights), right)

    def over_keys(self, weights: jax.Array, of_keys: jax.Array) -> jax.Array:
        """`[s, g, t]` and `[s, d]` give `[d, g, t]`."""
        product = self._dot(of_keys.mT, _merge(weights))
        return product.reshape(*product.shape[:-1], *weights.shape[-2:])


def _merge(x: jax.Array) -> jax.Array:
    return lax.collapse(x, -2)


# Takes a tile of keys and the query tile's running sums. Returns their new values, and what to
# add to the sums that have a dim of keys.
TileStep = Callable[[Columns, Arrays], tuple[Arrays, Arrays]]
