"""Computes masked attention on a batch of tiles, by matmuls or by a fused kernel of `attention`.

`Tiles` are a query `[tiles, queries, heads, dim]`, key and value `[tiles, keys, kv_heads, dim]`,
and perhaps a bias `[tiles, kv_heads, keys, group * queries]`. The mask is `[tiles, keys, queries]`.
A tile holds all the keys of its queries, so the backward pass recomputes the softmax and needs
nothing from the forward pass::

    (out,) = derivative([query, key, value], [], None, mask, scale, "xla")
    d_query, d_key, d_value = derivative([query, key, value], [], d_out, mask, scale, "xla")
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jshard.ops.attention import attention
from jshard.ops.attention.fused import Implementation

Tiles = list[jax.Array]


def derivative(
    tiles: Tiles,
    directions: Sequence[Tiles],
    d_out: jax.Array | None,
    mask: jax.Array,
    scale: float,
    implementation: Implementation,
) -> Tiles:
    """The output's derivative along each of the `directions`, or with `d_out` its cotangents."""

    def fused(tiles: Tiles) -> jax.Array:
        (query, key, value), pairs = tiles, mask.mT[:, None]
        return attention(query, key, value, mask=pairs, scale=scale, implementation=implementation)

    def along(direction: Tiles, lower: Callable[[Tiles], jax.Array], tiles: Tiles) -> jax.Array:
        return jax.jvp(lower, [tiles], [direction])[1]

    plain = implementation == "xla" or directions
    fn = functools.partial(_forward, mask=mask, scale=scale) if plain else fused
    for direction in directions:
        fn = functools.partial(along, direction, fn)
    if d_out is None:
        return [fn(tiles)]
    if plain and not directions:
        return _backward(tiles, d_out, mask, scale)
    out, pull_back = jax.vjp(fn, tiles)
    return pull_back(d_out.astype(out.dtype))[0]


def _stack_groups(x: jax.Array, kv_heads: int) -> jax.Array:
    """`[tiles, rows, heads, dim]` to `[tiles, kv_heads, group * rows, dim]`."""
    tiles, rows, heads, dim = x.shape
    return x.swapaxes(1, 2).reshape(tiles, kv_heads, heads // kv_heads * rows, dim)


def _unstack_groups(x: jax.Array, heads: int) -> jax.Array:
    """Undo `_stack_groups`."""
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


def _forward(tiles: Tiles, mask: jax.Array, scale: float) -> jax.Array:
    query, key, value, *relative = tiles
    heads, kv_heads = query.shape[2], key.shape[2]
    query, key, value = (_stack_groups(x, kv_heads) for x in (query, key, value))
    weights, norm = _weights(query, key, mask, scale, *relative)
    return _unstack_groups(_matmul("chkq,chkd->chqd", weights, value) * norm[..., None], heads)


def _backward(tiles: Tiles, d_out: jax.Array, mask: jax.Array, scale: float) -> Tiles:
    """The transpose of `_forward`, whose results stay in float32 or wider."""
    query, key, value, *relative = tiles
    heads, kv_heads = query.shape[2], key.shape[2]
    query, key, value, d_out = (_stack_groups(x, kv_heads) for x in (query, key, value, d_out))
    weights, norm = _weights(query, key, mask, scale, *relative)
    d_out = (d_out * norm[..., None]).astype(value.dtype)
    d_weights = _matmul("chkd,chqd->chkq", value, d_out)
    mean = (weights * d_weights).sum(axis=2) * norm
    d_scores = weights * (d_weights - mean[:, :, None])
    return [
        _unstack_groups(_matmul("chkq,chkd->chqd", d_scores, key) * scale, heads),
        _matmul("chkq,chqd->chkd", d_scores, query).swapaxes(1, 2) * scale,
        _matmul("chkq,chqd->chkd", weights, d_out).swapaxes(1, 2),
        *(d_scores for _ in relative),
    ]
