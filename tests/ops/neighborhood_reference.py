"""Neighborhood attention as dense masked attention, with windows listed one query at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def axis_mask(*window):
    return axis_offsets(*window) >= 0


def axis_offsets(length, kernel, stride=1, dilation=1, causal=False, periodic=False):
    """For each query and key, the index into a relative bias, or -1 if the key is not seen."""
    offsets = np.full((length, length), -1)
    for i in range(length):
        group = range(i % dilation, length, dilation)
        position = group.index(i)
        block = group[position - position % stride :][:stride]
        leader = group.index(block[-1] if causal else block[min(stride // 2, len(block) - 1)])
        if causal:
            seen = list(range(leader - kernel + 1, position + 1))
        else:
            seen = list(range(leader - kernel // 2, leader - kernel // 2 + kernel))
        if not periodic and causal:
            seen = [p for p in seen if p >= 0]
        elif not periodic:
            shift = max(-seen[0], 0) - max(seen[-1] - len(group) + 1, 0)
            seen = [p + shift for p in seen]
        for p in seen:
            assert abs(p - position) < kernel
            offsets[i, (group[0] + p * dilation) % length] = p - position + kernel - 1
    return offsets


def dense(
    query, key, value, kernel_size, stride=1, dilation=1, is_causal=False, scale=None,
    additional_keys=None, additional_values=None, *, periodic=False, key_mask=None,
    relative_bias=None,
):  # fmt: skip
    batch, *spatial, heads, dim = query.shape
    arguments = (kernel_size, stride, dilation, is_causal, periodic)
    columns = [np.broadcast_to(x, len(spatial)).tolist() for x in arguments]
    mask = functools.reduce(np.kron, map(axis_mask, spatial, *columns))[None, None]
    if key_mask is not None:
        mask = mask & jnp.broadcast_to(key_mask, (batch, *spatial)).reshape(batch, 1, 1, -1)
    query, key, value = (x.reshape(batch, -1, *x.shape[-2:]) for x in (query, key, value))
    if additional_keys is not None:
        key = jnp.concatenate([key, additional_keys], axis=1)
        value = jnp.concatenate([value, additional_values], axis=1)
        mask = jnp.pad(mask, [(0, 0)] * 3 + [(0, additional_keys.shape[1])], constant_values=True)
    key, value = (x.repeat(heads // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * (dim**-0.5 if scale is None else scale)
    if relative_bias is not None:
        cells = np.indices(spatial).reshape(len(spatial), -1)
        offsets = [x[np.ix_(at, at)] for x, at in zip(map(axis_offsets, spatial, *columns), cells)]
        bias = jnp.asarray(relative_bias)[:, *offsets]
        scores += jnp.pad(bias, [(0, 0), (0, 0), (0, key.shape[1] - query.shape[1])])[None]
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e30)) * mask
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(batch, *spatial, heads, -1)
