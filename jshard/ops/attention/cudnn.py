"""cuDNN's fused attention for a block of queries against all the keys.

JAX's public call has no backward pass from a given output and log-sum-exp, which a ring would
need. So these functions see every key at once, and their results replace the running sums.
"""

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
    empty_softmax,
    is_always,
    is_whole,
)
from jshard.ops.derivatives import Arrays

_INPUTS = ("query", "key", "value")


def _dense_mask(x: Arrays, place: Place, options: AttentionOptions, live: Arrays) -> jax.Array:
    """Which pairs attend, broadcastable to `[*batch, k, g, t, s]`."""
    queries, keys = jnp.arange(x["query"].shape[-4]), jnp.arange(x["key"].shape[-3])
    mask = live["key"][..., None, None, :] & x.get("mask", True)
    mask &= options.in_window(keys - (queries + place.query_offset)[:, None])
    if "key_segments" in x:
        same = x["query_segments"][..., :, None] == x["key_segments"][..., None, :]
        mask &= same[..., None, None, :, :]
    if "bias" in x:
        mask &= x["bias"] != -jnp.inf
    return mask


def round_up(x: jax.Array, multiples: tuple[int, ...]) -> jax.Array:
    """`x` with zeros after each dim, up to a multiple of its entry in `multiples`."""
    return jnp.pad(x, [(0, -n % m) for n, m in zip(x.shape, multiples, strict=True)])


def _attend(x: Arrays, place: Place, options: AttentionOptions) -> tuple[jax.Array, Arrays]:
    """The output, and the log-sum-exp as a "peak" whose "total" is 1, or 0 in a dead row."""
    *batch, queries, _, _, features = shape = x["query"].shape
    keys, value_features = x["key"].shape[-3], x["value"].shape[-1]
    live = {
        "query": jnp.arange(queries) < x["query_limit"][..., None],
        "key": jnp.arange(keys) < x["key_limit"][..., None],
    }
    whole = is_whole(x)
    causal = options.after == 0 and options.before is None and is_always(place.query_offset, 0)
    arguments: dict[str, Any] = {}
    masked = {"bias", "mask", "key_segments"} & x.keys() or (options.windowed and not causal)
    # JAX refuses to differentiate any call with an odd length. With a mask, cuDNN reads rows of
    # 16 bytes.
    step = 8 if masked else 2

    def of_pairs(a: jax.Array) -> jax.Array:
        a = jnp.broadcast_to(a, (*a.shape[:-2], queries, keys))
        return round_up(as_4d(a, shape), (1, 1, step, step))

    if masked:
        # The backward pass loses a wholly masked row to rounding, so such a row sees every key and
        # is dropped afterwards.
        mask = _dense_mask(x, place, options, live)
        attends = live["query"] & mask.any(-1)
        if "bias" in x:
            bias = jnp.where(mask & live["query"][..., None], x["bias"], 0).astype(x["key"].dtype)
            arguments["bias"] = of_pairs(bias)
        mask = of_pairs(mask)
        arguments["mask"] = mask | ~mask.any(-1, keepdims=True)
    else:
        attends = live["query"] & live["key"].any(-1)[..., None, None]
        arguments["is_causal"] = causal
        if not whole or queries % step or keys % step:
            # A length of 0 is refused by some versions of cuDNN.
            limits = x["query_limit"].max((-2, -1)), x["key_limit"].max(-1)
            lengths = [jnp.broadcast_to(jnp.maximum(n, 1), batch).ravel() for n in limits]
            arguments["query_seq_lengths"], arguments["key_value_seq_lengths"] = lengths
    attends = jnp.moveaxis(attends, -1, -3)
    query, key, value = (x[name] for name in _INPUTS)
    if not whole:
        query = jnp.where(attends[..., None], query, 0)
        key, value = (jnp.where(live["key"].mT[..., None], a, 0) for a in (key, value))
    # The call wants one number of features, a multiple of 8.
    padding = (1, step, 1, -(-max(features, value_features) // 8) * 8)
    inputs = (lax.collapse(query, -3, -1), key, value)
    out, peak = jax.nn.dot_product_attention(
        *(round_up(a.reshape(-1, *a.shape[-3:]), padding) for a in inputs),
        scale=options.scale,
        implementation="cudnn",
        return_residual=True,
        **arguments,
    )
    out = out[:, :queries, :, :value_features].reshape(*shape[:-1], value_features)
    peak = peak[:, :queries].reshape(shape[:-1]).astype(jnp.float32)
    if whole and not masked:
        return out, {"peak": peak, "total": jnp.ones_like(peak)}
    total = jnp.broadcast_to(attends, peak.shape).astype(jnp.float32)
    return jnp.where(attends[..., None], out, 0), {"peak": peak, "total": total}


def _vjp(x: Arrays, place: Place, options: AttentionOptions) -> Any:
    inputs = {name: x[name] for name in _INPUTS}
    return jax.vjp(lambda inputs: _attend(x | inputs, place, options), inputs, has_aux=True)


def _with_exact_softmax(x: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    """cuDNN's log-sum-exp comes rounded to 16 bits, which is too coarse to differentiate from."""
    sums = blockwise.forward(x, empty_softmax(x), place, options)
    return x | {"peak": sums["peak"], "total": sums["total"]}


def _forward(x: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    # Under `jax.vjp` this is the very call that `_backward` makes, so XLA can make it once.
    out, _, softmax = _vjp(x, place, options)
    return {"out": out, **softmax}


def _backward(x: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    return compat.pull_back_through_cudnn(_vjp(x, place, options)[1], x["d_out"])[0]


def forward(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    found = fused.enter(_forward, x, place, options)
    return {name: found[name].astype(a.dtype) for name, a in sums.items()}


def tangent(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    return blockwise.tangent(_with_exact_softmax(x, place, options), sums, place, options)


def backward(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    if "d_bias" in sums:
        # For most shapes of bias, cuDNN's gradient is silently zero.
        return blockwise.backward(_with_exact_softmax(x, place, options), sums, place, options)
    grads = fused.enter(_backward, x, place, options)
    return {name: grads[name.removeprefix("d_")].astype(a.dtype) for name, a in sums.items()}
