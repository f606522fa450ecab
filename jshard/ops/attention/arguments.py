"""Checks attention's arguments at their logical shapes, and puts them in the kernel's form.

A query of shape (17, 4, 8), against keys with 2 heads, becomes (1, 17, 2, 2, 8). It gains a batch
dim, and its heads are grouped by the key head that they share.
"""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.layout.layout import entry_axes, shard_count
from jshard.ops.attention import fused
from jshard.ops.attention.operands import DIMS, AttentionOptions
from jshard.ops.derivatives import Arrays
from jshard.ops.lengths import broadcasts_to, check_run_time_lengths, is_exported
from jshard.ops.primitive import AnyArray

# Wider than any sequence, and narrow enough to add to a position in int32.
_NO_BOUND = 2**30


def inputs(query: AnyArray, key: AnyArray, value: AnyArray) -> Arrays:
    """The three as `[*batch, length, heads, features]`, with at least one batch dim."""
    given = {"query": jnp.asarray(query), "key": jnp.asarray(key), "value": jnp.asarray(value)}
    shapes = ", ".join(f"{name} {x.shape}" for name, x in given.items())
    if min(x.ndim for x in given.values()) < 3:
        raise ValueError(f"attention takes [*batch, length, heads, features], got {shapes}.")
    dtypes = {x.dtype for x in given.values()}
    if len(dtypes) > 1 or not jnp.issubdtype(dtypes.pop(), jnp.floating):
        found = ", ".join(f"{name} {x.dtype}" for name, x in given.items())
        raise ValueError(f"attention needs one floating dtype, got {found}. Cast with astype.")
    ndim = max(4, *(x.ndim for x in given.values()))
    x = {name: lax.broadcast_to_rank(a, ndim) for name, a in given.items()}
    q, k, v = (a.shape for a in x.values())
    check_run_time_lengths("attention", {"the key": k[:-1], "the value": v[:-1]})
    check_run_time_lengths("attention", {"the query": q[:-3], "the key": k[:-3]})
    if k[:-1] != v[:-1]:
        raise ValueError(f"key and value must have the same batch, length and heads, got {shapes}.")
    if q[:-3] != k[:-3] or q[-1] != k[-1]:
        raise ValueError(f"query and key must have the same batch and features, got {shapes}.")
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(
            f"The query's {q[-2]} heads must be a multiple of the key's {k[-2]}, got {shapes}."
        )
    return x


def broadcasting(
    name: str, given: AnyArray, kind: Any, shape: tuple[int, ...], dims: str
) -> jax.Array:
    """`given` at the rank of `shape`, to which it must broadcast, with a dtype of `kind`."""
    x = jnp.asarray(given)
    if not jnp.issubdtype(x.dtype, kind):
        hint = "Pass an additive mask as bias." if name == "mask" else "Cast it with astype."
        raise ValueError(f"{name} must have a {kind.__name__} dtype, got {x.dtype}. {hint}")
    check_run_time_lengths("attention", {name: x.shape, dims: shape})
    if not broadcasts_to(x.shape, shape):
        raise ValueError(f"{name} must broadcast to {dims} = {shape}, got shape {x.shape}.")
    return lax.broadcast_to_rank(x, len(shape))


def masking(
    x: Arrays,
    bias: AnyArray | None,
    mask: AnyArray | None,
    query_lengths: AnyArray | None,
    key_lengths: AnyArray | None,
) -> Arrays:
    *batch, queries, heads, _ = x["query"].shape
    pairs = (*batch, heads, queries, x["key"].shape[-3]), "[*batch, heads, queries, keys]"
    found = {}
    if bias is not None:
        bias = jnp.asarray(bias)
        if jnp.isdtype(bias.dtype, ("bool", "integral")):
            bias = bias.astype(jnp.float32)
        found["bias"] = broadcasting("bias", bias, jnp.floating, *pairs)
    if mask is not None:
        found["mask"] = broadcasting("mask", mask, jnp.bool, *pairs)
    for operand, name, given in (
        ("query_lengths", "query_seq_lengths", query_lengths),
        ("key_lengths", "key_value_seq_lengths", key_lengths),
    ):
        if given is not None:
            lengths = broadcasting(name, given, jnp.integer, tuple(batch), "[*batch]")
            found[operand] = lengths.astype(jnp.int32)
    return found


def segments(x: Arrays, ids: AnyArray | tuple[AnyArray, ...] | None) -> Arrays:
    if ids is None:
        return {}
    pair = ids if isinstance(ids, tuple) else (ids, ids)
    if len(pair) != 2:
        raise ValueError(
            f"segment_ids must be an array or a pair (query ids, key ids), got {len(pair)} items."
        )
    found = {}
    for side, given in zip(("query", "key"), pair, strict=True):
        shape = x[side].shape[:-2]
        ours = broadcasting("segment_ids", given, jnp.integer, shape, f"[*batch, {side} length]")
        if ours.shape[-1] != shape[-1]:
            raise ValueError(
                f"segment_ids needs an id for each of the {side}'s {shape[-1]} rows, got shape "
                f"{jnp.shape(given)}."
            )
        found[f"{side}_segments"] = ours
    return found


def dropout(x: Arrays, rng: jax.Array | None, broadcast: bool) -> Arrays:
    """The "seed", and the "stream" that numbers the heads as flax's dropout mask does."""
    if rng is None:
        raise ValueError("dropout_rate needs dropout_rng. Pass a key such as jax.random.key(0).")
    if not jnp.issubdtype(jnp.asarray(rng).dtype, jax.dtypes.prng_key):
        rng = jax.random.wrap_key_data(rng)
    if rng.shape:
        raise ValueError(f"dropout_rng must be one key, got shape {rng.shape}. Use jax.vmap.")
    if jax.random.key_impl(rng) == "threefry2x32":
        seed = jax.random.key_data(rng)
    else:
        seed = jax.random.bits(rng, (2,), jnp.uint32)
    *batch, _, heads, _ = x["query"].shape
    shape = (1,) * (len(batch) + 1) if broadcast else (*batch, heads)
    stream = jnp.zeros(shape, jnp.uint32)
    for dim, length in enumerate(shape):
        index = lax.broadcasted_iota(jnp.uint32, shape, dim)
        stream = stream * jnp.asarray(length, jnp.uint32) + index
    return {"seed": lax.broadcast_to_rank(seed, len(shape)), "stream": stream}


def key_head_copies(query: jax.Array, key_heads: int) -> int:
    """Where an Explicit axis cuts through a group of query heads, each part needs a key head."""
    sharding = jax.typeof(query).sharding
    shards = shard_count(sharding.mesh, entry_axes(sharding.spec[-2]))
    return 1 if 1 in (key_heads, shards) else math.lcm(key_heads, shards) // key_heads


def grouped(x: Arrays) -> Arrays:
    """Splits each dim of query heads into the key heads and the group that shares each."""
    key_heads = x["key"].shape[-2]
    if key_heads > 1 and (copies := key_head_copies(x["query"], key_heads)) > 1:
        x = x | {name: jnp.repeat(x[name], copies, -2) for name in ("key", "value")}
        key_heads *= copies

    def split_heads(name: str, a: jax.Array) -> jax.Array:
        if "g" not in DIMS[name]:
            return a
        dim = x["key"].ndim - 3 + DIMS[name].index("k")
        heads = (1, 1) if a.shape[dim] == 1 else (key_heads, a.shape[dim] // key_heads)
        return a.reshape(*a.shape[:dim], *heads, *a.shape[dim + 1 :])

    return {name: split_heads(name, a) for name, a in x.items()}


def _window(size: Any, is_causal: bool) -> tuple[int | None, int | None]:
    pair = size if isinstance(size, tuple | list) else (size, size)
    if size is None:
        pair = (_NO_BOUND, _NO_BOUND)
    if len(pair) != 2 or not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in pair):
        raise ValueError(
            "local_window_size must be a non-negative integer or a pair (left, right) of them, "
            f"got {size!r}."
        )
    before, after = (operator.index(n) if n < _NO_BOUND else None for n in pair)
    return before, 0 if is_causal else after


def options(
    x: Arrays,
    scale: Any,
    is_causal: bool,
    window: int | tuple[int, int] | None,
    rate: float,
    precision: lax.PrecisionLike,
    implementation: str | None,
) -> AttentionOptions:
    fused.check_implementation("attention", implementation, x["query"].dtype)
    if isinstance(rate, jax.core.Tracer) or not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be a Python number in [0, 1), got {rate!r}.")
    if implementation in ("cudnn", "tokamax") and rate:
        raise ValueError(
            f"implementation={implementation!r} has no dropout that is the same in every layout, "
            f"got dropout_rate={rate}. Use implementation='xla'."
        )
    lengths = x["query"].shape[-3], x["key"].shape[-3]
    if implementation not in (None, "xla") and is_exported(*lengths):
        raise ValueError(
            f"implementation={implementation!r} needs static lengths, but there are {lengths[0]} "
            f"queries and {lengths[1]} keys. Export with implementation='xla'."
        )
    # The kernel is traced later, perhaps outside the caller's `jax.default_matmul_precision`.
    precision = jax.default_matmul_precision.value if precision is None else precision
    empty = any(0 in a.shape for a in x.values())
    return AttentionOptions(
        1 / math.sqrt(max(1, x["query"].shape[-1])) if scale is None else float(scale),
        *_window(window, is_causal),
        dropout_rate=float(rate),
        precision=tuple(precision) if isinstance(precision, list) else precision,
        implementation="xla" if empty else implementation or "xla",
    )
