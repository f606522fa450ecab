"""Calls cuDNN's fused attention on one block of queries and one block of keys.

`run` stands in for `blockwise.forward` and `blockwise.backward`. cuDNN knows lengths, and a causal
mask whose diagonal starts in the block's corner. Any other window, and segments, become a dense
mask of the block's queries by its keys.

Under a causal mask, the queries 8 to 15 take cuDNN's own mask against the keys 8 to 15. They need
no mask against the keys 0 to 7, and skip the keys from 16 on.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard import compat
from jshard.ops.attention import blockwise, fused
from jshard.ops.attention.gpu import GpuBlock
from jshard.ops.attention.operands import AttentionOptions, Place, is_always
from jshard.ops.attention.sweep import if_in_reach
from jshard.ops.derivatives import Arrays


def _round_up(x: jax.Array, multiples: tuple[int, ...]) -> jax.Array:
    """`x` with zeros after each dim, up to a multiple of its entry in `multiples`."""
    return jnp.pad(x, [(0, -n % m) for n, m in zip(x.shape, multiples, strict=True)])


def _needs_mask(x: Arrays, options: AttentionOptions) -> bool:
    """Whether more than the lengths and a causal mask decide which pairs attend."""
    causal = options.before is None and options.after in (None, 0)
    return not causal or "mask" in x or "key_segments" in x


def _dense_mask(x: Arrays, place: Place, options: AttentionOptions) -> jax.Array:
    """Which pairs attend, broadcastable to `[*batch, k, g, t, s]`."""
    queries, keys = jnp.arange(x["query"].shape[-4]), jnp.arange(x["key"].shape[-3])
    mask = (keys < x["key_limit"][..., None, None, None]) & x.get("mask", True)
    mask &= options.in_window(keys + place.key_offset - (queries + place.query_offset)[:, None])
    if "key_segments" in x:
        same = x["query_segments"][..., :, None] == x["key_segments"][..., None, :]
        mask &= same[..., None, None, :, :]
    return jnp.broadcast_to(mask, (*mask.shape[:-2], len(queries), len(keys)))


def _attend(
    x: Arrays, sums: Arrays, place: Place, options: AttentionOptions, causal: bool
) -> Arrays:
    block, masked = GpuBlock(x), _needs_mask(x, options)
    arguments: dict[str, Any] = {"scale": options.scale, "is_causal": causal}
    # JAX differentiates no call of an odd length, and cuDNN reads a mask in rows of 16 bytes.
    step = 8 if masked else 2
    if masked:
        mask = _dense_mask(x, place, options)
        block.attends &= jnp.moveaxis(mask.any(-1), -1, -3)
        mask = _round_up(block.of_pairs(mask), (1, 1, step, step))
        # The backward pass loses a wholly masked row to rounding, so that row sees every key.
        arguments["mask"] = mask | ~mask.any(-1, keepdims=True)
    elif not block.is_whole or block.queries % step or block.keys % step:
        block.attends &= x["key_limit"][..., None, :, None] > 0
        # Some versions of cuDNN refuse a length of 0.
        limits = x["query_limit"].max((-2, -1)), x["key_limit"].max(-1)
        batch = x["key"].shape[:-3]
        lengths = [jnp.broadcast_to(jnp.maximum(n, 1), batch).ravel() for n in limits]
        arguments["query_seq_lengths"], arguments["key_value_seq_lengths"] = lengths
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **arguments)
    # The call wants one number of features, a multiple of 8.
    multiples = 1, step, 1, -(-max(x["key"].shape[-1], x["value"].shape[-1]) // 8) * 8
    inputs = [_round_up(a, multiples) for a in block.inputs()]
    if "out" in sums:
        out, log_sum = compat.cudnn_forward(attend, inputs)
        return block.merged(sums, out, log_sum, jnp.ones_like(log_sum))
    out, d_out = (_round_up(block.of_queries(name), multiples) for name in ("out", "d_out"))
    log_sum = _round_up(block.of_rows(x["peak"] + jnp.log(x["total"])), (1, 1, step))
    return block.added(sums, compat.cudnn_backward(attend, inputs, d_out, (log_sum, out)))


def run(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    """The forward or the backward pass, by cuDNN where it can serve, and else by `blockwise`."""

    def in_tiles(sums: Arrays) -> Arrays:
        plain = blockwise.forward if "out" in sums else blockwise.backward
        return plain(x, sums, place, options)

    def call(causal: bool) -> Callable[[Arrays], Arrays]:
        return lambda sums: fused.enter(_attend, x, sums, place, options, causal)

    def visit(sums: Arrays) -> Arrays:
        if _needs_mask(x, options) or not options.windowed:
            return call(False)(sums)
        shift = place.query_offset - place.key_offset
        if is_always(shift, 0):
            return call(True)(sums)
        kind = jnp.where(shift == 0, 0, jnp.where(shift >= x["key_limit"].max() - 1, 1, 2))
        return lax.switch(kind, [call(True), call(False), in_tiles], sums)

    # cuDNN rounds a bias to 16 bits, and for most shapes its gradient for one is silently zero.
    if "bias" in x:
        return in_tiles(sums)
    return if_in_reach(visit, x, sums, place, options)
