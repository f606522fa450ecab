"""Masked attention on a batch of tiles, fused for TPUs. `tile_xla` describes the signature.

One grid step takes 128 queries of one tile and key head. The tile's keys stay in VMEM and are
walked in blocks, so scores never reach HBM. Steps that hold only padding are skipped.
On other platforms Pallas interprets the kernels, which is right but slow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jshard.ops.fused import pallas
from jshard.ops.neighborhood.tile_xla import Tiles, stack_groups, unstack_groups

_QUERIES = 128
_MOST_KEYS = 512  # In one block.
_KEY_MULTIPLE = 32  # The sublanes of one register of the int8 mask.
_HIDDEN = -1e30
_DEFAULT_VMEM = 16 << 20


def _dot(left: jax.Array, right: jax.Array, left_dim: int, right_dim: int) -> jax.Array:
    return pallas.dot(left, right, (left_dim, right_dim))


def _over_keys(keys: int, block: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """Fold `step(rows, state)` over the key blocks."""
    if keys == block:
        return step(slice(None), state)

    def body(index: jax.Array, state: Any) -> Any:
        return step(pl.ds(pl.multiple_of(index * block, block), block), state)

    return lax.fori_loop(jnp.int32(0), jnp.int32(keys // block), body, state)


def _scores(query_ref: Any, key_ref: Any, mask_ref: Any, rows: Any, scale: float) -> jax.Array:
    scores = _dot(key_ref[rows, :], query_ref[...], 1, 1) * scale
    return jnp.where(mask_ref[rows, :].astype(jnp.int32) != 0, scores, jnp.float32(_HIDDEN))


def _softmax_average(
    scores: Callable[[Any], jax.Array],
    weigh: Callable[[Any, jax.Array], jax.Array],
    height: int,
    keys: int,
    block: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An online softmax: each query's peak score, reciprocal sum, and average under `weigh`."""

    def step(rows: Any, state: Any) -> Any:
        old_peak, total, weighted = state
        block_scores = scores(rows)
        peak = jnp.maximum(old_peak, block_scores.max(axis=0, keepdims=True))
        weights, decay = jnp.exp(block_scores - peak), jnp.exp(old_peak - peak)
        total = total * decay + weights.sum(axis=0, keepdims=True)
        return peak, total, weighted * decay + weigh(rows, weights)

    row = jnp.zeros((1, _QUERIES), jnp.float32)
    start = row + _HIDDEN, row, jnp.zeros((height, _QUERIES), jnp.float32)
    peak, total, weighted = _over_keys(keys, block, step, start)
    norm = jnp.where(peak > _HIDDEN / 2, 1 / total, row)
    return peak, norm, weighted * norm


def _is_live(sizes_ref: Any) -> jax.Array:
    return sizes_ref[pl.program_id(0) * pl.num_programs(2) + pl.program_id(2)] > 0


def _forward_kernel(
    sizes_ref: Any, mask_ref: Any, query_ref: Any, key_ref: Any, value_ref: Any, out_ref: Any,
    *, scale: float, block: int,
) -> None:  # fmt: skip
    scores = functools.partial(_scores, query_ref, key_ref, mask_ref, scale=scale)
    keys, value_dim = value_ref.shape
    out_ref[...] = jnp.zeros_like(out_ref)

    def weigh(rows: Any, weights: jax.Array) -> jax.Array:
        return _dot(value_ref[rows, :], weights.astype(value_ref.dtype), 0, 0)

    @pl.when(_is_live(sizes_ref))
    def _() -> None:
        _, _, out = _softmax_average(scores, weigh, value_dim, keys, block)
        out_ref[...] = out.T.astype(out_ref.dtype)


def _backward_kernel(
    sizes_ref: Any, mask_ref: Any, query_ref: Any, d_out_ref: Any, key_ref: Any, value_ref: Any,
    d_query_ref: Any, d_key_ref: Any, d_value_ref: Any, *, scale: float, block: int,
) -> None:  # fmt: skip
    scores = functools.partial(_scores, query_ref, key_ref, mask_ref, scale=scale)
    keys, dtype = key_ref.shape[0], key_ref.dtype
    d_query_ref[...] = jnp.zeros_like(d_query_ref)

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_key_ref[...] = jnp.zeros_like(d_key_ref)
        d_value_ref[...] = jnp.zeros_like(d_value_ref)

    def d_weights(rows: Any) -> jax.Array:
        return _dot(value_ref[rows, :], d_out_ref[...], 1, 1)

    def weigh(rows: Any, weights: jax.Array) -> jax.Array:
        return (weights * d_weights(rows)).sum(axis=0, keepdims=True)

    @pl.when(_is_live(sizes_ref))
    def _() -> None:
        peak, norm, mean = _softmax_average(scores, weigh, 1, keys, block)

        def step(rows: Any, d_query: jax.Array) -> jax.Array:
            weights = jnp.exp(scores(rows) - peak) * norm
            d_scores = (weights * (d_weights(rows) - mean) * scale).astype(dtype)
            d_key_ref[rows, :] += _dot(d_scores, query_ref[...], 1, 0)
            d_value_ref[rows, :] += _dot(weights.astype(dtype), d_out_ref[...], 1, 0)
            return d_query + _dot(d_scores, key_ref[rows, :], 0, 0)

        d_query = _over_keys(keys, block, step, jnp.zeros(d_query_ref.shape, jnp.float32))
        d_query_ref[...] = d_query.astype(dtype)


def _launch(
    kernel: Callable[..., None],
    mask: jax.Array,
    per_query: Sequence[jax.Array],
    per_key: Sequence[jax.Array],
    query_out_dim: int,
    key_out_dims: Sequence[int],
    scale: float,
) -> list[jax.Array]:
    """Run `kernel(sizes, mask, *per_query, *per_key, query_out, *key_outs)` on padded tiles."""
    tiles, true_queries, heads, _ = per_query[0].shape
    _, true_keys, kv_heads, _ = per_key[0].shape
    true_queries *= heads // kv_heads
    steps, blocks = pl.cdiv(true_queries, _QUERIES), pl.cdiv(true_keys, _MOST_KEYS)
    block = pl.cdiv(true_keys, blocks * _KEY_MULTIPLE) * _KEY_MULTIPLE
    queries, keys = steps * _QUERIES, blocks * block

    def prepare(x: jax.Array, rows: int) -> jax.Array:
        x = stack_groups(x, kv_heads)
        return jnp.pad(x, [(0, 0), (0, 0), (0, rows - x.shape[2]), (0, 0)])

    def query_spec(dim: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, _QUERIES, dim), lambda t, h, q, _: (t, h, q, 0))

    def key_spec(dim: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, keys, dim), lambda t, h, q, _: (t, h, 0, 0))

    mask = jnp.tile(mask, (1, 1, heads // kv_heads))
    mask = jnp.pad(mask, [(0, 0), (0, keys - true_keys), (0, queries - true_queries)])
    sizes = mask.any(axis=1).reshape(tiles * steps, _QUERIES).sum(axis=1, dtype=jnp.int32)
    # Each key block is double-buffered, and its head dim is padded to whole registers.
    key_lanes = sum(
        pl.cdiv(dim, 128) * 128 for dim in (*key_out_dims, *(x.shape[3] for x in per_key))
    )
    call = functools.partial(
        pallas.call,
        functools.partial(kernel, scale=scale, block=block),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tiles, kv_heads, steps),
            in_specs=[
                pl.BlockSpec((None, keys, _QUERIES), lambda t, h, q, _: (t, 0, q)),
                *(query_spec(x.shape[3]) for x in per_query),
                *(key_spec(x.shape[3]) for x in per_key),
            ],
            out_specs=[query_spec(query_out_dim), *map(key_spec, key_out_dims)],
        ),
        out_shape=[
            jax.ShapeDtypeStruct((tiles, kv_heads, queries, query_out_dim), per_query[0].dtype),
            *(jax.ShapeDtypeStruct((tiles, kv_heads, keys, d), jnp.float32) for d in key_out_dims),
        ],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"),
            vmem_limit_bytes=max(_DEFAULT_VMEM, _DEFAULT_VMEM // 2 + 8 * keys * (key_lanes + 32)),
        ),
        name=f"neighborhood{kernel.__name__}",
    )
    query_out, *key_outs = call(
        sizes,
        mask.astype(jnp.int8),
        *(prepare(x, queries) for x in per_query),
        *(prepare(x, keys) for x in per_key),
    )
    return [
        unstack_groups(query_out[:, :, :true_queries], heads),
        *(x[:, :, :true_keys].swapaxes(1, 2) for x in key_outs),
    ]


def forward(tiles: Tiles, mask: jax.Array, scale: float) -> jax.Array:
    query, key, value = tiles
    return _launch(_forward_kernel, mask, [query], [key, value], value.shape[3], [], scale)[0]


def backward(tiles: Tiles, d_out: jax.Array, mask: jax.Array, scale: float) -> Tiles:
    query, key, value = tiles
    dims = [key.shape[3], value.shape[3]]
    d_query, d_key, d_value = _launch(
        _backward_kernel, mask, [query, d_out], [key, value], dims[0], dims, scale
    )
    return d_query, d_key, d_value
