"""Runs tokamax's real GPU wrapper with no GPU: its checks, masks, padding and batching."""

import contextlib
import importlib
from typing import NamedTuple
from unittest import mock

import jax.numpy as jnp
from jax.extend import backend


class _H100(NamedTuple):
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    compute_capability: str = "9.0"
    core_count: int = 132


def as_if_on_an_h100():
    """tokamax picks its kernel by the default device, whatever the program is compiled for."""
    return mock.patch.object(backend, "get_default_device", _H100)


def _scores(query, key, bias, mask, start, stop, is_causal, logits_scale, **_):
    """`[heads, t, s]`. Past the end of a row's range is -inf, as in the kernel."""
    t, s = jnp.arange(len(query))[:, None], jnp.arange(len(key))
    allowed = (s <= t) | (not is_causal)
    allowed &= True if mask is None else mask
    allowed &= True if start is None else s >= start[..., None]
    allowed &= True if stop is None else s < stop[..., None]
    scores = jnp.einsum("thd,shd->hts", query, key) * logits_scale + (0 if bias is None else bias)
    return jnp.where(allowed, scores, -jnp.inf)


def _for_each_head(query, *arrays):
    return [x.repeat(query.shape[1] // x.shape[1], 1).astype(jnp.float32) for x in (query, *arrays)]


def _forward(query, key, value, *masks, out_dtype, **options):
    query, key, value = _for_each_head(query, key, value)
    scores = _scores(query, key, *masks, **options)
    peak = scores.max(-1)
    weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak)[..., None])
    total = weights.sum(-1)
    out = jnp.einsum("hts,shd->thd", weights / jnp.maximum(total, 1e-30)[..., None], value)
    return out.astype(out_dtype), (peak, total)


def _backward(query, key, value, softmax, out, d_out, *masks, **options):
    (peak, total), heads = (x[..., None] for x in softmax), key.shape[1]
    query, key, value, out, d_out = _for_each_head(query, key, value, out, d_out)
    weights = jnp.exp(_scores(query, key, *masks, **options) - peak) / total
    weights = jnp.where(total == 0, 0, weights)
    d_scores = jnp.einsum("thd,shd->hts", d_out, value) - (out * d_out).sum(-1).T[..., None]
    d_scores *= weights * options["logits_scale"]

    def onto_keys(pairs, rows):
        each = jnp.einsum("hts,thd->shd", pairs, rows)
        return each.reshape(len(key), heads, -1, rows.shape[-1]).sum(2)

    d_query = jnp.einsum("hts,shd->thd", d_scores, key)
    return d_query, onto_keys(d_scores, query), onto_keys(weights, d_out), None


@contextlib.contextmanager
def installed():
    """Dense attention takes the place of the two Mosaic kernels for H100s."""
    forward, backward = (
        importlib.import_module(f"tokamax._src.ops.attention.pallas_mosaic_gpu_{name}_sm90")
        for name in ("kernel", "vjp_kernel")
    )
    with (
        as_if_on_an_h100(),
        mock.patch.object(forward, "flash_attention_kernel", _forward),
        mock.patch.object(backward, "flash_attention_vjp_kernel", _backward),
    ):
        yield
