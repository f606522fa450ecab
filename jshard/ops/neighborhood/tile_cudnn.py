"""Tiles as a masked batch for cuDNN's fused attention. `tile_xla` describes the signature."""

import functools

import jax
import jax.numpy as jnp

from jshard import compat
from jshard.ops import fused
from jshard.ops.attention.cudnn import round_up
from jshard.ops.neighborhood.tile_xla import Tiles


def _forward(tiles: Tiles, mask: jax.Array, scale: float) -> jax.Array:
    query, key, value = tiles
    queries, value_dim = query.shape[1], value.shape[3]
    # The call wants one head dim, a multiple of 8. With a mask, cuDNN wants even lengths, and
    # reads the mask in rows of 16 bytes.
    dim = -(-max(query.shape[3], value_dim) // 8) * 8
    query, key, value = (round_up(x, (1, 8, 1, dim)) for x in (query, key, value))
    mask = round_up(mask.swapaxes(1, 2), (1, 8, 8))
    # cuDNN's backward pass loses a wholly masked row to rounding, so such a row sees every key
    # and is dropped afterwards.
    sees_any = mask.any(axis=2, keepdims=True)
    out = jax.nn.dot_product_attention(
        query, key, value, mask=(mask | ~sees_any)[:, None], scale=scale, implementation="cudnn"
    )
    return jnp.where(sees_any[..., None], out, 0)[:, :queries, :, :value_dim]


def _backward(tiles: Tiles, d_out: jax.Array, mask: jax.Array, scale: float) -> Tiles:
    return tuple(compat.cudnn_backward(lambda *tiles: _forward(tiles, mask, scale), tiles, d_out))


forward = functools.partial(fused.enter, _forward)
backward = functools.partial(fused.enter, _backward)
