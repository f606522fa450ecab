"""The forward, tangent and backward primitives, as functions of one device's named blocks.

Query, output and their derivatives are `[*batch, *spatial, kv_heads, group, dim]`, where `group`
counts the query heads that share a key head. Key and value are `[*batch, *spatial, kv_heads, dim]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.ops.neighborhood import local
from jshard.ops.neighborhood.local import Inputs, Placement, Spec
from jshard.ops.primitive import Arrays, Kernel


def _merge_heads(x: jax.Array) -> jax.Array:
    return lax.collapse(x, -3, -1)


def _split_heads(x: jax.Array, query: jax.Array) -> jax.Array:
    return x.reshape(*query.shape[:-1], x.shape[-1])


def _inputs(arrays: Arrays) -> Inputs:
    inputs = Inputs(*(arrays.get(name) for name in Inputs._fields))
    return inputs._replace(query=_merge_heads(inputs.query))


def forward(arrays: Arrays, spec: Spec, placement: Placement) -> Arrays:
    out = local.forward(spec, placement, _inputs(arrays), arrays.get("key_mask"))
    return {"out": _split_heads(out, arrays["query"])}


def tangent(arrays: Arrays, spec: Spec, placement: Placement) -> Arrays:
    moved = {
        name: arrays[f"d_{name}"] if f"d_{name}" in arrays else jnp.zeros_like(arrays[name])
        for name in Inputs._fields
        if name in arrays
    }
    out = local.tangent(spec, placement, _inputs(arrays), arrays.get("key_mask"), _inputs(moved))
    return {"d_out": _split_heads(out, arrays["query"])}


def backward(arrays: Arrays, spec: Spec, placement: Placement) -> Arrays:
    d_out = _merge_heads(arrays["d_out"])
    grads = local.backward(spec, placement, _inputs(arrays), arrays.get("key_mask"), d_out)
    grads = grads._replace(query=_split_heads(grads.query, arrays["query"]))
    return {f"d_{name}": x for name, x in grads._asdict().items() if x is not None}


def _on_one_device(step: Any, arrays: Arrays, *, spec: Spec, wrt: Sequence[str] = ()) -> Arrays:
    whole = Placement(jax.default_backend(), [None], [None] * len(spec.windows))
    results = step(arrays, spec, whole)
    return {name: x.astype(arrays["query"].dtype) for name, x in results.items()}


def _results(avals: Arrays, *, spec: Spec) -> Arrays:
    query = avals["query"]
    shape = (*query.shape[:-1], avals["value"].shape[-1])
    return {"out": query.update(shape=shape, weak_type=False)}


KERNEL = Kernel(
    "neighborhood",
    results=_results,
    forward=functools.partial(_on_one_device, forward),
    tangent=functools.partial(_on_one_device, tangent),
    backward=functools.partial(_on_one_device, backward),
)
