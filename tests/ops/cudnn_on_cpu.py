"""Runs JAX's real cuDNN wrapper on CPU devices, with its checks, derivative and partitioning.

Only the two custom calls at its bottom are replaced, by dense attention, and its question for
cuDNN's version. What cuDNN leaves undefined is NaN here.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper  # noqa: TID251
from jax.interpreters import mlir

_backward_calls = []


def _scores(query, key, bias, query_lengths, key_lengths, scale, mask_type, variadic_args, **_):
    """`[batch, heads, t, s]`, and which queries and keys count."""
    t, s = jnp.arange(query.shape[1]), jnp.arange(key.shape[1])
    live = [jnp.ones((len(query), len(index)), bool) for index in (t, s)]
    if "PADDING" in mask_type.name:
        live = [t < query_lengths[:, None], s < key_lengths[:, None]]
    scores = jnp.einsum("bthd,bshd->bhts", query, key.repeat(query.shape[2] // key.shape[2], 2))
    scores = scores * scale + (bias if variadic_args[0] else 0)
    allowed = live[1][:, None, None] & ((s <= t[:, None]) | ("CAUSAL" not in mask_type.name))
    return jnp.where(allowed, scores, -jnp.inf), *(x[..., None, None] for x in live)


def _widened(*arrays):
    return [x.astype(jnp.float32) for x in arrays]


def _forward(query, key, value, bias, query_lengths, key_lengths, *_, is_training, **params):
    dtype, (query, key, value, bias) = query.dtype, _widened(query, key, value, bias)
    scores, live, _ = _scores(query, key, bias, query_lengths, key_lengths, **params)
    value = value.repeat(query.shape[2] // key.shape[2], 2)
    out = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), value)
    log_sum = jnp.where(live[..., 0].mT, jax.nn.logsumexp(scores, -1), jnp.nan)
    return [jnp.where(live, out, jnp.nan).astype(dtype), log_sum][: 1 + is_training]


def _backward(query, key, value, bias, query_lengths, key_lengths, *rest, **params):
    _backward_calls.append(params["variadic_args"])
    dtype, group = query.dtype, query.shape[2] // key.shape[2]
    query, key, value, bias, log_sum, out, d_out = _widened(query, key, value, bias, *rest[4:7])
    scores, queries, keys = _scores(query, key, bias, query_lengths, key_lengths, **params)
    weights = jnp.where(queries.swapaxes(1, 2), jnp.exp(scores - log_sum[..., None]), 0)
    out, d_out = jnp.where(queries, out, 0), jnp.where(queries, d_out, 0)
    d_weights = jnp.einsum("bthd,bshd->bhts", d_out, value.repeat(group, 2))
    d_scores = weights * (d_weights - (out * d_out).sum(-1).mT[..., None]) * params["scale"]

    def onto_keys(pairs, rows):
        each = jnp.einsum("bhts,bthd->bshd", pairs, rows)
        return jnp.where(keys, each.reshape(*key.shape[:3], group, -1).sum(3), jnp.nan)

    d_query = jnp.einsum("bhts,bshd->bthd", d_scores, key.repeat(group, 2))
    found = [jnp.where(queries, d_query, jnp.nan), onto_keys(d_scores, query)]
    found += [onto_keys(weights, d_out), jnp.full_like(bias, jnp.nan)]
    return [x.astype(dtype) for x in found[: 3 + params["variadic_args"][1]]]


mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


@contextlib.contextmanager
def installed():
    """Gives a list that gains `(has a bias, computes its gradient)` for each backward call."""
    _backward_calls.clear()
    with mock.patch.object(wrapper, "check_cudnn_version", lambda: 91300):
        yield _backward_calls
