"""The hook that puts `jshard.ops.attention` into flax's attention layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn.dtypes import promote_dtype

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.attention import attention


@accepts_shard_arrays
def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: jax.typing.DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    *,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    **options: Any,
) -> Any:
    """flax's `dot_product_attention` on any boundaries, for `attention_fn=` in nnx and linen.

    Query, key and value are `[*batch, length, heads, features]`. `bias` and `mask` broadcast to
    `[*batch, heads, queries, keys]`, and a pair attends where the mask is not zero. Dropout drops
    the weights that flax would. Unlike in flax, a wholly masked query gives zeros. Other `options`
    go to `jshard.ops.attention`: bind them with `functools.partial`.

    >>> from flax import nnx
    >>> layer = nnx.MultiHeadAttention(
    ...     2, 8, attention_fn=jshard.nn.attention_fn, decode=False, rngs=nnx.Rngs(0)
    ... )
    >>> tokens = jshard.shard(np.ones((17, 8), np.float32), rows, sizes=(5, 0, 9, 3))
    >>> jshard.jit(lambda layer, x: layer(x))(layer, tokens).sizes(0)
    (5, 0, 9, 3)
    """
    if module is not None:
        raise ValueError(
            "jshard.nn.attention_fn never forms the attention weights, so it cannot sow them. "
            "Pass sow_weights=False, or use flax's own attention_fn for that call."
        )
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError(
            "jshard.nn.attention_fn does its own matrix products. Leave the layer's "
            "qk_attn_weights_einsum_cls and attn_weights_value_einsum_cls unset."
        )
    return attention(
        *promote_dtype((query, key, value), dtype=dtype),
        bias=bias,
        mask=None if mask is None else jnp.asarray(mask).astype(bool),
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        **options,
    )
