"""The loop over the tiles of one block of queries and one block of keys.

Tiles are cut straight from the arrays, so nothing is padded or transposed as a whole. A tile that
would pass an array's end is moved back, and the rows that it then repeats are masked.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jshard.ops.attention import dropout
from jshard.ops.attention.operands import (
    DIMS,
    AttentionOptions,
    Dim,
    Index,
    Place,
    as_int32,
    dims_of,
)
from jshard.ops.derivatives import Arrays

Lengths = dict[Dim, int]

_OF_KEYS = ("key", "value", "d_key", "d_value")

# (queries a tile, scores a tile). A CPU's tile stays in its L2 cache. An accelerator's is large
# enough to hide the cost of launching a loop's step.
_CPU_TILE = (448, 448 * 256)
_ACCELERATOR_TILE = (2048, 2**24)


def _split(length: int, most: int, multiple: int) -> int:
    """The tile of about `most` rows that covers `length` with the fewest repeated rows."""
    if length <= most:
        return length
    fewest = -(-length // most)
    counts = range(fewest, fewest + fewest // 2 + 1)
    sizes = [min(length, -(-length // (count * multiple)) * multiple) for count in counts]
    return min(sizes, key=lambda size: -(-length // size) * (size + multiple // 8))


def choose_tile(extent: Lengths, options: AttentionOptions, platform: str) -> Lengths:
    """The tile's length along each dim. Short sequences share a tile among heads and batches."""
    rows, scores = _CPU_TILE if platform == "cpu" else _ACCELERATOR_TILE
    multiple = 16 if platform == "cpu" else 128
    mesh = jax.sharding.get_abstract_mesh()
    heads = {dim: length for dim, length in extent.items() if dim not in ("t", "s")}
    # XLA may have split the batch or the heads, and would gather them for a loop to slice.
    all_heads = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if all_heads:
        shrink = min(4, math.isqrt(math.prod(heads.values()) // 4 + 1))
        rows, scores = rows // shrink, scores // shrink**2
    columns = scores // min(rows, extent["t"] * extent["g"])
    if options.before is not None and options.after is not None:
        band = options.before + options.after
        rows = min(rows, max(rows // 4, band // 2))
        columns = min(columns, rows + multiple + band)
    if platform != "cpu":
        columns = min(columns, max(rows, rows * rows // extent["t"]))
    tile: Lengths = {"t": _split(extent["t"], rows, multiple)}
    tile["s"] = _split(extent["s"], columns, 1 if platform == "cpu" else multiple)
    if all_heads:
        return tile | heads
    for dim in reversed(heads):
        room = max(1, min(extent[dim], scores // math.prod(tile.values())))
        tile[dim] = next(size for size in range(room, 0, -1) if extent[dim] % size == 0)
    return tile


def _tile_order(name: str, ndim: int) -> list[int]:
    dims = dims_of(name, ndim)
    return [*range(ndim - len(DIMS[name])), *(dims.index(d) for d in "wksdegt" if d in dims)]


@dataclasses.dataclass(frozen=True)
class Tile:
    """A range along some dims.

    `read` and `write` put the dims in the order of the matrix products: `[*batch, k, s, d]` for
    keys, `[*batch, k, d, g, t]` for queries and `[*batch, k, s, g, t]` for scores.
    """

    starts: dict[Dim, Index]
    sizes: Lengths

    def _box(self, name: str, x: jax.Array) -> tuple[list[Index], list[int]]:
        """Dims that broadcast, or that are already cut, stay whole."""
        box = [
            (self.starts[dim], self.sizes[dim])
            if dim in self.starts and self.sizes[dim] < length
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
        self, x: Arrays, tile: Tile, first: Index, place: Place, options: AttentionOptions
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
        self.tile = Tile({**rows.tile.starts, "s": start}, rows.tile.sizes)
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


# Takes a tile of keys and the query tile's running sums. Returns their new values, and what to
# add to the sums that have a dim of keys.
TileStep = Callable[[Columns, Arrays], tuple[Arrays, Arrays]]


def sweep(
    begin: Callable[[Rows], TileStep],
    x: Arrays,
    sums: Arrays,
    place: Place,
    options: AttentionOptions,
    platform: str,
) -> Arrays:
    """Updates `sums` by `begin(rows)(columns, ...)` for each tile in which some pair may attend."""
    *batch, queries, heads, groups, _ = x["query"].shape
    keys = x["key"].shape[-3]
    extent: Lengths = {**dict(enumerate(batch)), "k": heads, "g": groups, "t": queries, "s": keys}
    if 0 in extent.values():
        return sums
    sizes, limit = choose_tile(extent, options, platform), x["key_limit"]
    counts = {dim: extent[dim] // sizes[dim] for dim in extent if dim not in ("t", "s")}

    start, stop = _query_range(x, place, options)

    def visit_heads(number: jax.Array, sums: Arrays) -> Arrays:
        starts: dict[Dim, Index] = {}
        for dim, count in reversed(counts.items()):
            starts[dim] = lax.rem(number, jnp.int32(count)) * sizes[dim]
            number = lax.div(number, jnp.int32(count))
        heads = Tile(starts, sizes)
        # Every tile of queries goes over these heads' keys, faster if they are contiguous.
        live = (
            jnp.arange(keys, dtype=jnp.int32)[:, None] < heads.cut("key_limit", limit)[..., None, :]
        )
        ours = x | {
            name: jnp.where(live[..., None], heads.cut(name, x[name]), 0)
            for name in _OF_KEYS
            if name in x
        }
        cut = {name: heads.cut(name, sums[name]) for name in _OF_KEYS if name in sums}

        def visit_rows(number: jax.Array, sums: Arrays) -> Arrays:
            first = start + number * sizes["t"]
            tile = Tile(starts | {"t": jnp.minimum(first, queries - sizes["t"])}, sizes)
            rows = Rows(ours, tile, first, place, options)
            return _sweep_keys(begin(rows), rows, sums)

        tiles = 1 if sizes["t"] == queries else -((start - stop) // sizes["t"])
        rest = repeat(tiles, visit_rows, sums | cut)
        return rest | {name: heads.paste(name, sums[name], rest[name]) for name in cut}

    count = math.prod(counts.values())
    return repeat(1 if count == 1 else jnp.where(start < stop, count, 0), visit_heads, sums)


def _query_range(x: Arrays, place: Place, options: AttentionOptions) -> tuple[jax.Array, jax.Array]:
    """The queries of the block that the window and the lengths leave some key to."""
    shift, keys = place.key_offset - place.query_offset, x["key_limit"].max()
    start, stop = jnp.int32(0), jnp.where(keys > 0, x["query_limit"].max(), 0)
    if options.after is not None:
        start = jnp.maximum(start, shift - options.after)
    if options.before is not None:
        stop = jnp.minimum(stop, shift + keys + options.before)
    return start, stop


def repeat(count: Index, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    """`lax.fori_loop`, with no loop round a single step, so that XLA drops what is unused."""
    if isinstance(count, int) and count == 1:
        return body(jnp.int32(0), carry)
    return lax.fori_loop(np.int32(0), as_int32(count), body, carry)


def _sweep_keys(step: TileStep, rows: Rows, sums: Arrays) -> Arrays:
    keys, size = rows.x["key"].shape[-3], rows.tile.sizes["s"]
    start, stop = rows.key_range()
    wanted = rows.wanted_keys()

    def next_wanted(first: jax.Array) -> jax.Array:
        if wanted is None:
            return first
        index = jnp.arange(keys, dtype=jnp.int32)
        return jnp.where(wanted & (index >= first), index, keys).min()

    def visit(carry: tuple[jax.Array, Arrays, Arrays]) -> tuple[jax.Array, Arrays, Arrays]:
        first, running, shared = carry
        columns = Columns(rows, jnp.minimum(first, keys - size), first)
        running, parts = step(columns, running)
        shared = {name: columns.tile.add(name, x, parts[name]) for name, x in shared.items()}
        return next_wanted(first + size), running, shared

    shared = {name: x for name, x in sums.items() if "s" in DIMS[name]}
    old = {name: rows.tile.read(name, x) for name, x in sums.items() if name not in shared}
    _, new, shared = lax.while_loop(
        lambda carry: carry[0] < stop, visit, (next_wanted(start), old, shared)
    )
    return shared | {
        name: rows.tile.write(name, sums[name], rows.where_live(x, old[name]))
        for name, x in new.items()
    }
