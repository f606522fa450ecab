"""The forward, tangent and backward passes, as functions of one device's named blocks.

Query, output and their derivatives are `[*batch, *spatial, kv_heads, group, dim]`, where `group`
counts the query heads that share a key head. Key and value are `[*batch, *spatial, kv_heads, dim]`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jshard.ops.derivatives import Arrays
from jshard.ops.neighborhood import local
from jshard.ops.neighborhood.local import GridPlace, Inputs, NeighborhoodOptions

WHOLE = ("dim", "value dim", "additional keys")


def factors(name: str, query_ndim: int, spec: NeighborhoodOptions) -> list[str]:
    """The factor of each dim of a named operand, result or derivative."""
    spatial = [f"spatial {i}" for i in range(len(spec.windows))]
    batch = [f"batch {i}" for i in range(query_ndim - len(spatial) - 3)]
    grid = batch + spatial
    return {
        "query": [*grid, "heads", "group", "dim"],
        "out": [*grid, "heads", "group", "value dim"],
        "key": [*grid, "heads", "dim"],
        "value": [*grid, "heads", "value dim"],
        "additional_keys": [*batch, "additional keys", "heads", "dim"],
        "additional_values": [*batch, "additional keys", "heads", "value dim"],
        "key_mask": grid,
    }[name.removeprefix("d_")]


def _merge_heads(x: jax.Array) -> jax.Array:
    return lax.collapse(x, -3, -1)


def _split_heads(x: jax.Array, query: jax.Array) -> jax.Array:
    return x.reshape(*query.shape[:-1], x.shape[-1])


def _inputs(arrays: Arrays) -> Inputs:
    inputs = Inputs(*(arrays.get(name) for name in Inputs._fields))
    return inputs._replace(query=_merge_heads(inputs.query))


def forward(arrays: Arrays, spec: NeighborhoodOptions, placement: GridPlace) -> Arrays:
    out = local.forward(spec, placement, _inputs(arrays), arrays.get("key_mask"))
    return {"out": _split_heads(out, arrays["query"])}


def tangent(arrays: Arrays, spec: NeighborhoodOptions, placement: GridPlace) -> Arrays:
    moved = {
        name: arrays[f"d_{name}"] if f"d_{name}" in arrays else jnp.zeros_like(arrays[name])
        for name in Inputs._fields
        if name in arrays
    }
    out = local.tangent(spec, placement, _inputs(arrays), arrays.get("key_mask"), _inputs(moved))
    return {"d_out": _split_heads(out, arrays["query"])}


def backward(arrays: Arrays, spec: NeighborhoodOptions, placement: GridPlace) -> Arrays:
    d_out = _merge_heads(arrays["d_out"])
    grads = local.backward(spec, placement, _inputs(arrays), arrays.get("key_mask"), d_out)
    grads = grads._replace(query=_split_heads(grads.query, arrays["query"]))
    return {f"d_{name}": x for name, x in grads._asdict().items() if x is not None}
