"""Computes neighborhood attention for one device's queries, from its keys with their halo.

A loop takes a chunk of tiles at a time, so temp memory does not grow with the block. This is the
forward pass for one batch dim and one spatial dim, both whole::

    out = run(arrays, ["out"], options, batch_sizes=[None], ranges=[None])["out"]

Query, output and their derivatives are `[*batch, *spatial, kv_heads, group, dim]`, where `group`
counts the query heads that share a key head. Key and value are `[*batch, *spatial, kv_heads, dim]`.
The relative bias is `[*batch[:-1], kv_heads, group, *offsets]`: only vmap gives it batch dims.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jshard.compat.export import assert_at_least
from jshard.exchange.ring import Index
from jshard.ops.attention.fused import Implementation
from jshard.ops.derivatives import Arrays, directions_of, primal_of
from jshard.ops.lengths import is_exported
from jshard.ops.neighborhood import relative, tile
from jshard.ops.neighborhood.tiling import BlockRange, Chunk, Tiling, Tuning, add_boxes, read_boxes
from jshard.ops.neighborhood.window import Neighborhood
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform

_TUNINGS = {
    "cpu": Tuning(lanes=16, key_cost=64, chunk_elements=300_000, together=4),
    "gpu": Tuning(lanes=64, key_cost=64, chunk_elements=1 << 26, counted=True),
    "tpu": Tuning(lanes=128, key_cost=128, chunk_elements=1 << 24),
}
# A fused kernel's tiles have the shape that suits its own platform, wherever it runs.
_MADE_FOR: dict[Implementation, Platform] = {"pallas": "tpu", "cudnn": "gpu", "tokamax": "gpu"}
_ADDITIONAL = {"key": "additional_keys", "value": "additional_values"}
_DIFFERENTIABLE = ("query", *_ADDITIONAL, *_ADDITIONAL.values(), "relative_bias")


@dataclasses.dataclass(frozen=True)
class NeighborhoodOptions:
    """The static arguments of a call."""

    windows: tuple[Neighborhood, ...]
    scale: float
    implementation: Implementation
    precision: str | None


def _whole_reach(window: Neighborhood, dim: int) -> tuple[int, int]:
    """An interval that holds every key of a whole dim. A symbolic length is checked on the way."""
    if not is_exported(window.length):
        return window.reach(0, window.length)
    span = window.kernel * window.dilation
    message = f"Neighborhood attention: along spatial dim {dim}, {window.too_long('{0}')}"
    assert_at_least(window.length, span, message)
    margin = span if window.periodic else 0
    return -margin, window.length + margin


def _wrapped(block: jax.Array, dim: int, before: int, after: int) -> jax.Array:
    """The block continued periodically along `dim`."""
    length = block.shape[dim]
    if is_exported(length):
        rows = (jnp.arange(before + length + after) - before) % length
        return jnp.take(block, rows, dim, mode="clip")
    widths = [(before, after) if d == dim else (0, 0) for d in range(block.ndim)]
    return jnp.pad(block, widths, mode="wrap")


class _Sweep:
    """Reads a call's operands a chunk at a time, and adds up the results."""

    def __init__(
        self,
        x: Arrays,
        windows: Sequence[Neighborhood],
        batch_sizes: Sequence[Index | None],
        ranges: Sequence[BlockRange | None],
        tuning: Tuning,
    ) -> None:
        rank, (*grid, self.kv_heads, group, dim) = len(batch_sizes), x["query"].shape
        self.heads, self.wraps = self.kv_heads * group, [(0, 0)] * x["key"].ndim
        extents = []
        for i, (window, extent) in enumerate(zip(windows, ranges, strict=True)):
            if extent is None:
                start, stop = _whole_reach(window, i)
                self.wraps[rank + i] = (-start, stop - window.length)
                extent = BlockRange(window, 0, window.length, start)
            extents.append(extent)
        self.extra_keys = x["additional_keys"].shape[rank] if "additional_keys" in x else 0
        self.tiling = Tiling(
            extents,
            [whole if size is None else size for size, whole in zip(batch_sizes, grid)],
            (*grid, self.heads, dim),
            [n + sum(wrap) for n, wrap in zip(x["key"].shape, self.wraps, strict=True)],
            self.extra_keys,
            tuning,
        )
        self.query_box = self.tiling.grouped_box(self.tiling.query_box)
        self.key_box = self.tiling.grouped_box(self.tiling.key_box)
        self.additional_box = (*[1] * rank, self.extra_keys)

    def group(self, blocks: Arrays) -> Arrays:
        """The blocks as the tiles index them. Linear, so that it can be transposed."""
        return {name: self._grouped(name, x) for name, x in blocks.items()}

    def _grouped(self, name: str, x: jax.Array) -> jax.Array:
        if name in ("query", "out"):
            return self.tiling.group(lax.collapse(x, -3, -1))
        if name == "relative_bias":
            return relative.spread(x, self.tiling)
        if name in _ADDITIONAL.values():
            return lax.collapse(x, -2)
        x = x[..., None, None] if name == "key_mask" else x
        for dim, wrap in enumerate(self.wraps):
            x = _wrapped(x, dim, *wrap) if any(wrap) else x
        return self.tiling.group(x)

    def sum(self, step: Callable[[Chunk], tile.Tiles], x: Arrays, zeros: Arrays) -> Arrays:
        """Adds up what `step` gives for each chunk. Only the adding orders the chunks of a turn."""
        together = self.tiling.chunks_a_turn

        @jax.jit
        def add(number: jax.Array, sums: Arrays) -> Arrays:
            chunk = self._chunk(number, x)
            parts = step(chunk)
            return {name: self._added(name, a, chunk, parts) for name, a in sums.items()}

        def turn(number: jax.Array, sums: Arrays) -> Arrays:
            for index in range(together):
                sums = add(number * together + index, sums)
            return sums

        sums = lax.fori_loop(0, -(-self.tiling.num_chunks // together), turn, self.group(zeros))
        return jax.linear_transpose(self.group, zeros)(sums)[0]

    def _chunk(self, number: jax.Array, x: Arrays) -> Chunk:
        """The chunk, with a mask that has the key mask in it, and the additional keys after it."""
        chunk = self.tiling.chunk(number)
        if "key_mask" in x:
            kept = read_boxes(x["key_mask"], chunk.key_starts, self.key_box)
            chunk = chunk._replace(live_keys=chunk.live_keys & kept[..., 0], mask=chunk.mask & kept)
        if "additional_keys" in x:
            extra = chunk.live_queries[:, None].repeat(self.extra_keys, 1)
            chunk = chunk._replace(mask=jnp.concatenate([chunk.mask, extra], axis=1))
        return chunk

    def read_queries(self, block: jax.Array, chunk: Chunk) -> jax.Array:
        # Padding may hold NaN, which a weight of 0 would not hide.
        rows = read_boxes(block, chunk.query_starts, self.query_box)
        return _split_heads(jnp.where(chunk.live_queries[..., None], rows, 0), self.heads)

    def read(self, x: Arrays, chunk: Chunk) -> tile.Tiles:
        """A chunk's query, key, value and any bias tiles. Additional keys follow a tile's own."""
        tiles = [self.read_queries(x["query"], chunk)]
        for name, additional in _ADDITIONAL.items():
            rows = read_boxes(x[name], chunk.key_starts, self.key_box)
            rows = jnp.where(chunk.live_keys[..., None], rows, 0)
            if additional in x:
                extra = read_boxes(x[additional], chunk.batch_starts, self.additional_box)
                rows = jnp.concatenate([rows, extra], axis=1)
            tiles.append(_split_heads(rows, self.kv_heads))
        if "relative_bias" in x:
            tiles.append(relative.read(x["relative_bias"], self.tiling, chunk, self.extra_keys))
        return tiles

    def _added(self, name: str, block: jax.Array, chunk: Chunk, tiles: tile.Tiles) -> jax.Array:
        """One operand's part of the transpose of `read`, added to `block`."""
        if name in ("query", "out"):
            rows = jnp.where(chunk.live_queries[:, :, None, None], tiles[0], 0)
            return add_boxes(block, chunk.query_starts, self.query_box, rows)
        if name == "relative_bias":
            return relative.add(block, self.tiling, chunk, tiles[3])
        own, extra = jnp.split(tiles[1 if "key" in name else 2], [math.prod(self.key_box)], axis=1)
        if name in _ADDITIONAL:
            return add_boxes(block, chunk.key_starts, self.key_box, own)
        return add_boxes(block, chunk.batch_starts, self.additional_box, extra)


def _split_heads(tiles: jax.Array, heads: int) -> jax.Array:
    return tiles.reshape(*tiles.shape[:2], heads, tiles.shape[2] // heads)


def _zeros(x: Arrays, name: str, dtype: jax.typing.DTypeLike) -> jax.Array:
    if name == "out":
        return jnp.zeros_like(x["query"], dtype, (*x["query"].shape[:-1], x["value"].shape[-1]))
    return jnp.zeros_like(x[name], dtype)


def _run(
    platform: Platform,
    arrays: Arrays,
    wanted: Sequence[str],
    options: NeighborhoodOptions,
    batch_sizes: Sequence[Index | None],
    ranges: Sequence[BlockRange | None],
) -> Arrays:
    platform = _MADE_FOR.get(options.implementation, platform)
    sweep = _Sweep(arrays, options.windows, batch_sizes, ranges, _TUNINGS[platform])
    x = sweep.group({name: a for name, a in arrays.items() if name == primal_of(name)})
    still = {name: jnp.zeros_like(arrays[name]) for name in _DIFFERENTIABLE if name in arrays}
    directions = [
        sweep.group(still | {operand: arrays[name] for operand, name in names.items()})
        for names in directions_of(arrays)
    ]
    d_out = sweep.group({"out": arrays["d_out"]})["out"] if "d_out" in arrays else None

    def step(chunk: Chunk) -> tile.Tiles:
        return tile.derivative(
            sweep.read(x, chunk),
            [sweep.read(direction, chunk) for direction in directions],
            None if d_out is None else sweep.read_queries(d_out, chunk),
            chunk.mask,
            options.scale,
            options.implementation,
        )

    # A query's row is written once, so it needs no wide sum. But on CPUs a narrow scatter converts
    # the whole block at every step.
    dtype, narrow = x["query"].dtype, () if platform == "cpu" else ("query", "out")
    wide = jnp.promote_types(dtype, jnp.float32)
    zeros = {name: _zeros(arrays, name, dtype if name in narrow else wide) for name in wanted}
    with jax.default_matmul_precision(options.precision):
        return sweep.sum(step, x, zeros)


def run(
    arrays: Arrays,
    outputs: Sequence[str],
    options: NeighborhoodOptions,
    batch_sizes: Sequence[Index | None],
    ranges: Sequence[BlockRange | None],
) -> Arrays:
    """This device's blocks of `outputs`, by the pass that gives them. Cotangents have the halo.

    `batch_sizes` and `ranges` say where the blocks lie. None stands for a dim that is whole.
    """
    wanted, dtype = list(map(primal_of, outputs)), arrays["query"].dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    like = {name: _zeros(arrays, name, dtype if name == "out" else wide) for name in wanted}
    found = for_platform(_run, like, arrays, wanted, options, batch_sizes, ranges)
    return {name: found[primal_of(name)] for name in outputs}
