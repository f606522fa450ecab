"""Attention with the whole matrix of scores, and the comparisons that its tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jshard
from tests.support import assert_close, moved, normal, on, poison, whole, with_gradients


def dense(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    dropout_rate=0.0,
    dropout_rng=None,
    broadcast_dropout=False,
    implementation=None,
):
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    scores = jnp.einsum("...thd,...shd->...hts", query, key)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    t, s = np.arange(query.shape[-3])[:, None], np.arange(key.shape[-3])
    allowed = jnp.ones(scores.shape, bool) & (True if mask is None else mask)
    if bias is not None:
        scores += bias
        allowed &= bias > -np.inf
    if is_causal:
        allowed &= s <= t
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        allowed &= (t - left <= s) & (s <= t + right)
    for index, lengths in ((t, query_seq_lengths), (s, key_value_seq_lengths)):
        if lengths is not None:
            allowed &= index < lengths[..., None, None, None]
    if segment_ids is not None:
        ours, theirs = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        allowed &= ours[..., None, :, None] == theirs[..., None, None, :]
    weights = jax.nn.softmax(jnp.where(allowed, scores, -1e30)) * allowed
    if dropout_rate:
        shape = weights.shape[-2:] if broadcast_dropout else weights.shape
        keeps = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)
        weights *= keeps / (1 - dropout_rate)
    return jnp.einsum("...hts,...shd->...thd", weights, value)


def inputs(queries=17, keys=17, batch=2, heads=2, key_heads=None, features=4, value_features=3):
    return (
        normal(batch, queries, heads, features),
        normal(batch, keys, key_heads or heads, features, seed=1),
        normal(batch, keys, key_heads or heads, value_features, seed=2),
    )


def placed(x, mesh, spec, sizes=None, auto=False):
    """`x` with poison in its padding. `spec` is text such as "y x", where "." is no axis."""
    axes = [None if word == "." else tuple(word) for word in spec.split()]
    return poison(jshard.shard(x, on(mesh, *axes, auto=auto), sizes))


def using(**options):
    return lambda attend, *args: attend(*args, **options)


def build(fn, *args, jit=jshard.jit, **options):
    return jit(fn, **options).lower(*args).compile()


def expected(use, *args):
    args = whole(args)
    return build(with_gradients(functools.partial(use, dense)), *args, jit=jax.jit)(*args)


def compare(use, *args, tol=2e-5, on_gather="raise"):
    """Checks `use(attend, *args)` against `dense`. Gives its value, gradients and traffic."""
    ours = with_gradients(functools.partial(use, jshard.ops.attention))
    compiled = build(ours, *args, on_gather=on_gather)
    traffic, found = moved(compiled), compiled(*args)
    assert on_gather == "allow" or "all-gather" not in traffic, traffic
    assert_close(found, expected(use, *args), tol)
    return *found, traffic
