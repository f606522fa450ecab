"""cuDNN's fused attention for one block of queries against one block of keys.

These stand in for `blockwise.forward` and `blockwise.backward`. cuDNN knows lengths and a causal
mask whose diagonal starts in the block's corner. Any other window, and segments, become a dense
mask of the block's queries by its keys.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard import compat
from jshard.ops import fused
from jshard.ops.attention import blockwise
from jshard.ops.attention.operands import (
    AttentionOptions,
    Place,
    as_4d,
    is_always,
    is_whole,
    live_rows,
)
from jshard.ops.attention.sweep import if_in_reach
from jshard.ops.derivatives import Arrays


def round_up(x: jax.Array, multiples: tuple[int, ...]) -> jax.Array:
    """`x` with zeros after each dim, up to a multiple of its entry in `multiples`."""
    return jnp.pad(x, [(0, -n % m) for n, m in zip(x.shape, multiples, strict=True)])


def _dense_mask(x: Arrays, place: Place, options: AttentionOptions) -> jax.Array:
    """Which pairs attend, broadcastable to `[*batch, k, g, t, s]`."""
    queries, keys = jnp.arange(x["query"].shape[-4]), jnp.arange(x["key"].shape[-3])
    mask = (keys < x["key_limit"][..., None, None, None]) & x.get("mask", True)
    mask &= options.in_window(keys + place.key_offset - (queries + place.query_offset)[:, None])
    if "key_segments" in x:
        same = x["query_segments"][..., :, None] == x["key_segments"][..., None, :]
        mask &= same[..., None, None, :, :]
    return jnp.broadcast_to(mask, (*mask.shape[:-2], len(queries), len(keys)))


class _Block:
    """The arrays as cuDNN takes them, with one batch dim, one of heads, and zeros in dead rows.

    `attends` says which queries see some key of this block. What cuDNN gives for others is dropped.
    """

    def __init__(self, x: Arrays, place: Place, options: AttentionOptions, causal: bool) -> None:
        self.x, shape, keys = x, x["query"].shape, x["key"].shape[-3]
        self.attends, self.live_keys = live_rows(x)
        arguments: dict[str, Any] = {"is_causal": causal}
        masked = options.needs_mask(x)
        # JAX differentiates no call of an odd length, and cuDNN reads a mask in rows of 16 bytes.
        step = 8 if masked else 2
        if masked:
            mask = _dense_mask(x, place, options)
            self.attends &= jnp.moveaxis(mask.any(-1), -1, -3)
            mask = round_up(as_4d(mask, shape), (1, 1, step, step))
            # The backward pass loses a wholly masked row to rounding, so that row sees every key.
            arguments["mask"] = mask | ~mask.any(-1, keepdims=True)
        elif not is_whole(x) or shape[-4] % step or keys % step:
            self.attends &= x["key_limit"][..., None, :, None] > 0
            # Some versions of cuDNN refuse a length of 0.
            limits = x["query_limit"].max((-2, -1)), x["key_limit"].max(-1)
            lengths = [jnp.broadcast_to(jnp.maximum(n, 1), shape[:-4]).ravel() for n in limits]
            arguments["query_seq_lengths"], arguments["key_value_seq_lengths"] = lengths
        # The call wants one number of features, a multiple of 8.
        self._multiples = (1, step, 1, -(-max(shape[-1], x["value"].shape[-1]) // 8) * 8)
        self.inputs = self.of_queries("query"), self._of_keys("key"), self._of_keys("value")
        self.attend = functools.partial(
            jax.nn.dot_product_attention, scale=options.scale, implementation="cudnn", **arguments
        )

    def of_queries(self, name: str) -> jax.Array:
        a = jnp.where(self.attends[..., None], self.x[name], 0)
        return round_up(lax.collapse(lax.collapse(a, -3, -1), 0, -3), self._multiples)

    def _of_keys(self, name: str) -> jax.Array:
        a = jnp.where(self.live_keys[..., None], self.x[name], 0)
        return round_up(lax.collapse(a, 0, -3), self._multiples)

    def restored(self, name: str, a: jax.Array) -> jax.Array:
        """cuDNN's result `a`, in the shape of the operand `name`, with zeros in dead rows."""
        like = self.x[name].shape
        live, rows = (self.attends, -4) if name == "query" else (self.live_keys, -3)
        return jnp.where(live[..., None], a[:, : like[rows], :, : like[-1]].reshape(like), 0)


def _forward(
    x: Arrays, sums: Arrays, place: Place, options: AttentionOptions, causal: bool
) -> Arrays:
    block, (*_, queries, _, _, features) = _Block(x, place, options, causal), sums["out"].shape
    out, log_sum = compat.cudnn_forward(block.attend, block.inputs)
    out = out[:, :queries, :, :features].reshape(sums["out"].shape)
    peak = log_sum.mT[:, :queries].reshape(sums["peak"].shape)
    return blockwise.merged(sums, out, peak, jnp.ones_like(peak), block.attends)


def _backward(
    x: Arrays, sums: Arrays, place: Place, options: AttentionOptions, causal: bool
) -> Arrays:
    block = _Block(x, place, options, causal)
    out, d_out = block.of_queries("out"), block.of_queries("d_out")
    log_sum = jnp.where(block.attends, x["peak"] + jnp.log(x["total"]), 0)
    log_sum = lax.collapse(lax.collapse(log_sum, -2), 0, -2).mT
    log_sum = round_up(log_sum, (1, 1, out.shape[1]))
    found = compat.cudnn_backward(block.attend, block.inputs, d_out, (log_sum, out))
    parts = {f"d_{n}": block.restored(n, a) for n, a in zip(("query", "key", "value"), found)}
    return {name: a + parts[name] for name, a in sums.items()}


def _fused(
    kernel: Callable[..., Arrays],
    plain: blockwise.BlockKernel,
    x: Arrays,
    sums: Arrays,
    place: Place,
    options: AttentionOptions,
) -> Arrays:
    """Runs `kernel` where it can, and `plain` on the other blocks."""

    def in_tiles(sums: Arrays) -> Arrays:
        return plain(x, sums, place, options)

    def run(causal: bool) -> Callable[[Arrays], Arrays]:
        return lambda sums: fused.enter(kernel, x, sums, place, options, causal)

    def visit(sums: Arrays) -> Arrays:
        if options.needs_mask(x) or not options.windowed:
            return run(False)(sums)
        shift = place.query_offset - place.key_offset
        if is_always(shift, 0):
            return run(True)(sums)
        kind = jnp.where(shift == 0, 0, jnp.where(shift >= x["key_limit"].max() - 1, 1, 2))
        return lax.switch(kind, [run(True), run(False), in_tiles], sums)

    # cuDNN rounds a bias to 16 bits, and for most shapes its gradient for one is silently zero.
    if "bias" in x:
        return in_tiles(sums)
    return if_in_reach(visit, x, sums, place, options)


forward = functools.partial(_fused, _forward, blockwise.forward)
backward = functools.partial(_fused, _backward, blockwise.backward)
tangent = blockwise.tangent
