"""Masked attention on a batch of tiles, as plain matmuls.

Every tile kernel takes `Tiles`, a query `[tiles, queries, heads, dim]` with key and value
`[tiles, keys, kv_heads, dim]`, and a mask `[tiles, keys, queries]`. A tile holds all the keys of
its queries, so the backward pass recomputes the softmax and needs nothing from the forward pass.
Only this kernel takes a fourth tile, a bias `[tiles, kv_heads, keys, group * queries]`.
"""

import jax
import jax.numpy as jnp

Tiles = tuple[jax.Array, ...]


def stack_groups(x: jax.Array, kv_heads: int) -> jax.Array:
    """`[tiles, rows, heads, dim]` to `[tiles, kv_heads, group * rows, dim]`."""
    tiles, rows, heads, dim = x.shape
    return x.swapaxes(1, 2).reshape(tiles, kv_heads, heads // kv_heads * rows, dim)


def unstack_groups(x: jax.Array, heads: int) -> jax.Array:
    """Undo `stack_groups`."""
    tiles, kv_heads, rows, dim = x.shape
    return x.reshape(tiles, heads, rows * kv_heads // heads, dim).swapaxes(1, 2)


def _matmul(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    wide = jnp.promote_types(right.dtype, jnp.float32)
    return jnp.einsum(spec, left.astype(right.dtype), right, preferred_element_type=wide)


def _weights(
    query: jax.Array,
    key: jax.Array,
    mask: jax.Array,
    scale: float,
    relative: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Softmax numerators `[tiles, kv_heads, keys, queries]` and their sums' reciprocals.

    The reciprocal is 0 for a wholly masked query.
    Queries come last because their count, unlike that of the keys, is a multiple of the vector
    width, and because the sums then run across vectors and not within them.
    """
    scores = _matmul("chkd,chqd->chkq", key, query)
    hidden = jnp.finfo(scores.dtype).min / 2
    mask = jnp.tile(mask, (1, 1, query.shape[2] // mask.shape[2]))
    # Without the barrier, XLA works the mask out from indices again for every head.
    bias = jax.lax.optimization_barrier(jnp.where(mask, 0, hidden).astype(scores.dtype))
    scores = scores * scale + bias[:, None]
    if relative is not None:
        scores += relative.astype(scores.dtype)
    peak = jax.lax.stop_gradient(scores).max(axis=2)
    weights = jnp.exp(scores - peak[:, :, None])
    return weights, jnp.where(peak > hidden / 2, 1 / weights.sum(axis=2), 0)


def forward(tiles: Tiles, mask: jax.Array, scale: float) -> jax.Array:
    query, key, value, *relative = tiles
    heads, kv_heads = query.shape[2], key.shape[2]
    query, key, value = (stack_groups(x, kv_heads) for x in (query, key, value))
    weights, norm = _weights(query, key, mask, scale, *relative)
    return unstack_groups(_matmul("chkq,chkd->chqd", weights, value) * norm[..., None], heads)


def backward(tiles: Tiles, d_out: jax.Array, mask: jax.Array, scale: float) -> Tiles:
    query, key, value, *relative = tiles
    heads, kv_heads = query.shape[2], key.shape[2]
    query, key, value, d_out = (stack_groups(x, kv_heads) for x in (query, key, value, d_out))
    weights, norm = _weights(query, key, mask, scale, *relative)
    d_out = (d_out * norm[..., None]).astype(value.dtype)
    d_weights = _matmul("chkd,chqd->chkq", value, d_out)
    mean = (weights * d_weights).sum(axis=2) * norm
    d_scores = weights * (d_weights - mean[:, :, None])
    return (
        unstack_groups(_matmul("chkq,chkd->chqd", d_scores, key) * scale, heads),
        _matmul("chkq,chqd->chkd", d_scores, query).swapaxes(1, 2) * scale,
        _matmul("chkq,chqd->chkd", weights, d_out).swapaxes(1, 2),
        *(d_scores for _ in relative),
    )
