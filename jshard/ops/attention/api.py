"""Defines `jshard.ops.attention`, which checks its arguments and binds one primitive.

However long ``x`` is, ``attention(x, x, x)`` traces to one ``jshard_attention`` equation between a
few reshapes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.attention import arguments, sharded
from jshard.ops.attention.fused import Implementation
from jshard.ops.attention.operands import result_types
from jshard.ops.derivatives import Passes
from jshard.ops.primitive import AnyArray

_PASSES = Passes("attention", results=result_types, run=sharded.run)


@accepts_shard_arrays
def attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    bias: AnyArray | None = None,
    mask: AnyArray | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: AnyArray | None = None,
    key_value_seq_lengths: AnyArray | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    segment_ids: AnyArray | tuple[AnyArray, AnyArray] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: lax.PrecisionLike = None,
) -> Any:
    """`jax.nn.dot_product_attention` on any boundaries, in memory linear in the length.

    A query that may attend to no key gives zeros. Query and key may be split differently along
    the sequence, or not at all; every other dim that two operands share must be aligned.

    Args:
        query: `[*batch, queries, heads, features]`.
        key: `[*batch, keys, key_heads, features]`, where `key_heads` divides `heads`.
        value: `[*batch, keys, key_heads, value_features]`.
        bias: added to the scores; broadcasts to `[*batch, heads, queries, keys]`.
        mask: bool, true where a pair attends; broadcasts like `bias`.
        scale: multiplies the scores; by default `1 / sqrt(features)`.
        is_causal: whether query `t` sees only the keys up to `t`.
        query_seq_lengths: integers `[*batch]`; later queries give zeros.
        key_value_seq_lengths: integers `[*batch]`; later keys are ignored.
        local_window_size: `(left, right)`, or one number for both. Query `t` sees the keys from
            `t - left` to `t + right`, and only that halo moves between devices.
        implementation: "xla", the default, runs anywhere. "pallas" is a fused TPU kernel.
            "tokamax" and "cudnn" are fused GPU kernels.
        return_residual: also return each row's log-sum-exp, `[*batch, queries, heads]`, which
            has no gradient.
        segment_ids: integers `[*batch, length]`, or a tuple of the queries' and the keys'. Only
            pairs with equal ids attend.
        dropout_rate: the share of the attention weights to drop.
        dropout_rng: the random key for dropout. The same weights drop in every layout.
        broadcast_dropout: whether all batch entries and heads drop the same weights.
        precision: of the matrix products, as in `jax.numpy.matmul`.

    Returns:
        `[*batch, queries, heads, value_features]`, split like `query`.

    >>> x = jshard.shard(np.ones((17, 2, 8), np.float32), rows, sizes=(5, 0, 9, 3))
    >>> jshard.ops.attention(x, x, x, is_causal=True).sizes(0)
    (5, 0, 9, 3)
    """
    x = arguments.inputs(query, key, value)
    dtype = x["query"].dtype
    if scale is not None and jnp.ndim(scale):
        raise ValueError(f"scale must be one number, got shape {jnp.shape(scale)}.")
    if isinstance(scale, jax.core.Tracer):
        x["query"], scale = x["query"] * scale.astype(dtype), 1.0
    options = arguments.options(
        x, scale, is_causal, local_window_size, dropout_rate, precision, implementation
    )
    x |= arguments.masking(x, bias, mask, query_seq_lengths, key_value_seq_lengths)
    x |= arguments.segments(x, segment_ids)
    if options.dropout_rate:
        x |= arguments.dropout(x, dropout_rng, broadcast_dropout)
    results = _PASSES(arguments.grouped(x), options)
    added = tuple(range(x["query"].ndim - jnp.ndim(query)))
    out = lax.squeeze(lax.collapse(results["out"], -3, -1), added)
    if not return_residual:
        return out
    peak, total = results["peak"], results["total"]
    # JAX's own finite stand-in for the logarithm of 0.
    residual = jnp.where(
        total == 0, -0.7 * float(jnp.finfo(jnp.float32).max), peak + jnp.log(total)
    )
    return out, lax.squeeze(lax.collapse(residual, -2).astype(dtype), added)
