"""Neighborhood attention on one device's queries, and its keys with their halo.

A loop takes a chunk of tiles at a time, so temp memory does not grow with the block.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jshard.compat.export import assert_at_least
from jshard.ops.attention.operands import Index
from jshard.ops.exported import is_exported
from jshard.ops.neighborhood import relative, tile_xla
from jshard.ops.neighborhood.tiling import (
    BlockRange,
    Chunk,
    Tiling,
    Tuning,
    add_boxes,
    read_boxes,
)
from jshard.ops.neighborhood.window import Neighborhood
from jshard.ops.primitive import Platform

_CPU = Tuning(lanes=16, key_cost=64, chunk_elements=300_000, together=4)
_GPU = Tuning(lanes=64, key_cost=64, chunk_elements=1 << 26, counted=True)
_TPU = Tuning(lanes=128, key_cost=128, chunk_elements=1 << 24)


@dataclasses.dataclass(frozen=True)
class NeighborhoodOptions:
    """The static arguments of a call."""

    windows: tuple[Neighborhood, ...]
    scale: float
    implementation: str
    precision: str | None = None


class Inputs(NamedTuple):
    """The differentiable operands, or tangents or cotangents of them."""

    query: Any
    key: Any
    value: Any
    additional_keys: Any = None
    additional_values: Any = None
    relative_bias: Any = None


class GridPlace(NamedTuple):
    """Where a device's blocks lie in the whole arrays. None stands for a dim that is whole."""

    platform: Platform
    batch_sizes: Sequence[Index | None]
    extents: Sequence[BlockRange | None]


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
        spec: NeighborhoodOptions,
        placement: GridPlace,
        inputs: Inputs,
        key_mask: jax.Array | None,
    ) -> None:
        self.batch_rank = rank = len(placement.batch_sizes)
        self.wide = jnp.promote_types(inputs.query.dtype, jnp.float32)
        # A query's row is written once, so it needs no wide sum. But on CPUs a narrow scatter
        # converts the whole block at every step.
        self.query_dtype = self.wide if placement.platform == "cpu" else inputs.query.dtype
        self.heads, self.kv_heads = inputs.query.shape[-2], inputs.key.shape[-2]
        self.wraps = [(0, 0)] * inputs.key.ndim
        extents = []
        for dim, (window, extent) in enumerate(zip(spec.windows, placement.extents, strict=True)):
            if extent is None:
                start, stop = _whole_reach(window, dim)
                self.wraps[rank + dim] = (-start, stop - window.length)
                extent = BlockRange(window, 0, window.length, start)
            extents.append(extent)

        additional = inputs.additional_keys
        self.extra_keys = 0 if additional is None else additional.shape[rank]
        self.tiling = Tiling(
            extents,
            [
                whole if size is None else size
                for size, whole in zip(placement.batch_sizes, inputs.query.shape, strict=False)
            ],
            inputs.query.shape,
            [n + sum(wrap) for n, wrap in zip(inputs.key.shape, self.wraps, strict=True)],
            self.extra_keys,
            {"cpu": _CPU, "gpu": _GPU, "tpu": _TPU}[placement.platform],
        )
        self.query_box = self.tiling.grouped_box(self.tiling.query_box)
        self.key_box = self.tiling.grouped_box(self.tiling.key_box)
        self.key_mask = None if key_mask is None else self._group_keys(key_mask[..., None, None])

    def _group_keys(self, block: jax.Array) -> jax.Array:
        for dim, wrap in enumerate(self.wraps):
            if any(wrap):
                block = _wrapped(block, dim, *wrap)
        return self.tiling.group(block)

    def group(self, inputs: Inputs) -> Inputs:
        """The blocks as the tiles index them. Linear, so that it can be transposed."""
        merge_heads = functools.partial(lax.collapse, start_dimension=-2)
        return Inputs(
            self.tiling.group(inputs.query),
            self._group_keys(inputs.key),
            self._group_keys(inputs.value),
            jax.tree.map(merge_heads, inputs.additional_keys),
            jax.tree.map(merge_heads, inputs.additional_values),
            jax.tree.map(lambda x: relative.spread(x, self.tiling), inputs.relative_bias),
        )

    def loop(self, step: Callable[[Chunk, Any], Any], state: Any) -> Any:
        """Takes `step` for each chunk. Only adding to `state` orders the chunks of one turn."""
        together = self.tiling.chunks_a_turn

        def body(turn: jax.Array, state: Any) -> Any:
            for index in range(together):
                chunk = self.tiling.chunk(turn * together + index)
                if self.key_mask is not None:
                    kept = read_boxes(self.key_mask, chunk.key_starts, self.key_box)
                    chunk = chunk._replace(
                        live_keys=chunk.live_keys & kept[..., 0], mask=chunk.mask & kept
                    )
                state = step(chunk, state)
            return state

        return lax.fori_loop(0, -(-self.tiling.num_chunks // together), body, state)

    def read_queries(self, block: jax.Array, chunk: Chunk) -> jax.Array:
        # Padding may hold NaN, which a weight of 0 would not hide.
        tiles = read_boxes(block, chunk.query_starts, self.query_box)
        return _split_heads(jnp.where(chunk.live_queries[..., None], tiles, 0), self.heads)

    def _additional_box(self, additional: jax.Array) -> tuple[int, ...]:
        return (1,) * self.batch_rank + (additional.shape[self.batch_rank],)

    def _read_keys(self, block: jax.Array, additional: jax.Array | None, chunk: Chunk) -> jax.Array:
        tiles = read_boxes(block, chunk.key_starts, self.key_box)
        tiles = jnp.where(chunk.live_keys[..., None], tiles, 0)
        if additional is not None:
            extra = read_boxes(additional, chunk.batch_starts, self._additional_box(additional))
            tiles = jnp.concatenate([tiles, extra], axis=1)
        return _split_heads(tiles, self.kv_heads)

    def read(self, grouped: Inputs, chunk: Chunk) -> tile_xla.Tiles:
        """A chunk's query, key, value and any bias tiles. Additional keys follow a tile's own."""
        tiles = (
            self.read_queries(grouped.query, chunk),
            self._read_keys(grouped.key, grouped.additional_keys, chunk),
            self._read_keys(grouped.value, grouped.additional_values, chunk),
        )
        if grouped.relative_bias is None:
            return tiles
        return *tiles, relative.read(grouped.relative_bias, self.tiling, chunk, self.extra_keys)

    def mask(self, grouped: Inputs, chunk: Chunk) -> jax.Array:
        if grouped.additional_keys is None:
            return chunk.mask
        count = grouped.additional_keys.shape[self.batch_rank]
        return jnp.concatenate([chunk.mask, chunk.live_queries[:, None].repeat(count, 1)], axis=1)

    def add_queries(self, block: jax.Array, chunk: Chunk, tiles: jax.Array) -> jax.Array:
        tiles = jnp.where(chunk.live_queries[:, :, None, None], tiles, 0)
        return add_boxes(block, chunk.query_starts, self.query_box, tiles)

    def _add_keys(
        self, block: jax.Array, additional: jax.Array | None, chunk: Chunk, tiles: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        own, extra = jnp.split(tiles, [chunk.live_keys.shape[1]], axis=1)
        if additional is not None:
            box = self._additional_box(additional)
            additional = add_boxes(additional, chunk.batch_starts, box, extra)
        return add_boxes(block, chunk.key_starts, self.key_box, own), additional

    def add(self, sums: Inputs, chunk: Chunk, tiles: Sequence[jax.Array]) -> Inputs:
        """The transpose of `read`, added to `sums`."""
        key, additional_keys = self._add_keys(sums.key, sums.additional_keys, chunk, tiles[1])
        value, additional_values = self._add_keys(
            sums.value, sums.additional_values, chunk, tiles[2]
        )
        query = self.add_queries(sums.query, chunk, tiles[0])
        bias = sums.relative_bias
        if bias is not None:
            bias = relative.add(bias, self.tiling, chunk, tiles[3])
        return Inputs(query, key, value, additional_keys, additional_values, bias)


def _split_heads(tiles: jax.Array, heads: int) -> jax.Array:
    return tiles.reshape(*tiles.shape[:2], heads, tiles.shape[2] // heads)


def _tile_kernel(spec: NeighborhoodOptions) -> Any:
    # Imported late, since Pallas and tokamax are slow to load.
    return importlib.import_module(f"jshard.ops.neighborhood.tile_{spec.implementation}")


def _fill_queries(
    sweep: _Sweep, inputs: Inputs, compute: Callable[[Chunk], jax.Array]
) -> jax.Array:
    shape = (*inputs.query.shape[:-1], inputs.value.shape[-1])
    out = sweep.loop(
        lambda chunk, out: sweep.add_queries(out, chunk, compute(chunk)),
        sweep.tiling.group(jnp.zeros_like(inputs.query, sweep.query_dtype, shape)),
    )
    return sweep.tiling.ungroup(out, shape).astype(inputs.query.dtype)


def forward(
    spec: NeighborhoodOptions, placement: GridPlace, inputs: Inputs, key_mask: jax.Array | None
) -> jax.Array:
    """The output `[*batch, *spatial, heads, value_dim]`, with zeros in the spatial padding."""
    sweep = _Sweep(spec, placement, inputs, key_mask)
    grouped = sweep.group(inputs)

    def compute(chunk: Chunk) -> jax.Array:
        tiles = sweep.read(grouped, chunk)
        return _tile_kernel(spec).forward(tiles, sweep.mask(grouped, chunk), spec.scale)

    return _fill_queries(sweep, inputs, compute)


def _along(
    sweep: _Sweep, chunk: Chunk, mask: jax.Array, scale: float, directions: Sequence[Inputs]
) -> Callable[[tile_xla.Tiles], jax.Array]:
    """The derivative of a chunk's output along each of the grouped `directions` in turn."""
    if not directions:
        return functools.partial(tile_xla.forward, mask=mask, scale=scale)
    lower = _along(sweep, chunk, mask, scale, directions[1:])
    return lambda tiles: jax.jvp(lower, [tiles], [sweep.read(directions[0], chunk)])[1]


def tangent(
    spec: NeighborhoodOptions,
    placement: GridPlace,
    inputs: Inputs,
    key_mask: jax.Array | None,
    directions: Sequence[Inputs],
) -> jax.Array:
    """The derivative of `forward` along `directions`. No fused kernel has one, so it is XLA's."""
    sweep = _Sweep(spec, placement, inputs, key_mask)
    grouped, *directions = map(sweep.group, (inputs, *directions))

    def compute(chunk: Chunk) -> jax.Array:
        derivative = _along(sweep, chunk, sweep.mask(grouped, chunk), spec.scale, directions)
        return derivative(sweep.read(grouped, chunk))

    return _fill_queries(sweep, inputs, compute)


def backward(
    spec: NeighborhoodOptions,
    placement: GridPlace,
    inputs: Inputs,
    key_mask: jax.Array | None,
    directions: Sequence[Inputs],
    d_out: jax.Array,
) -> Inputs:
    """The cotangents of `inputs`, for `forward` or its derivative along `directions`.

    They include the halo, and may be wider than the inputs.
    """
    sweep = _Sweep(spec, placement, inputs, key_mask)
    grouped, *directions = map(sweep.group, (inputs, *directions))
    d_out = sweep.tiling.group(d_out)

    def step(chunk: Chunk, sums: Inputs) -> Inputs:
        tiles, mask = sweep.read(grouped, chunk), sweep.mask(grouped, chunk)
        d_rows = sweep.read_queries(d_out, chunk)
        if directions:
            rows, pull_back = jax.vjp(_along(sweep, chunk, mask, spec.scale, directions), tiles)
            (d_tiles,) = pull_back(d_rows.astype(rows.dtype))
        else:
            d_tiles = _tile_kernel(spec).backward(tiles, d_rows, mask, spec.scale)
        return sweep.add(sums, chunk, d_tiles)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, sweep.wide), inputs)
    zeros = zeros._replace(query=zeros.query.astype(sweep.query_dtype))
    return jax.linear_transpose(sweep.group, zeros)(sweep.loop(step, sweep.group(zeros)))[0]
