"""The forward, tangent and backward passes, as functions of one device's named blocks.

Query, output and their derivatives are `[*batch, *spatial, kv_heads, group, dim]`, where `group`
counts the query heads that share a key head. Key and value are `[*batch, *spatial, kv_heads, dim]`.
The relative bias is `[*batch[:-1], kv_heads, group, *offsets]`: only vmap gives it batch dims.
"""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jshard.ops.attention.operands import Index
from jshard.ops.derivatives import Arrays, directions_of, primal_of
from jshard.ops.neighborhood import local
from jshard.ops.neighborhood.local import GridPlace, Inputs, NeighborhoodOptions
from jshard.ops.neighborhood.tiling import BlockRange
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform

# A fused kernel's tiles have the shape that suits its own platform, wherever it runs.
_HOME: dict[str, Platform] = {"pallas": "tpu", "cudnn": "gpu", "tokamax": "gpu"}

WHOLE = ("dim", "value dim", "additional keys", "offset 0", "offset 1", "offset 2")


def factors(name: str, query_ndim: int, spec: NeighborhoodOptions) -> list[str]:
    """The factor of each dim of a named operand, result or derivative."""
    spatial = [f"spatial {i}" for i in range(len(spec.windows))]
    batch = [f"batch {i}" for i in range(query_ndim - len(spatial) - 3)]
    grid, offsets = batch + spatial, [f"offset {i}" for i in range(len(spatial))]
    return {
        "query": [*grid, "heads", "group", "dim"],
        "out": [*grid, "heads", "group", "value dim"],
        "key": [*grid, "heads", "dim"],
        "value": [*grid, "heads", "value dim"],
        "additional_keys": [*batch, "additional keys", "heads", "dim"],
        "additional_values": [*batch, "additional keys", "heads", "value dim"],
        "relative_bias": [*batch[:-1], "heads", "group", *offsets],
        "key_mask": grid,
    }[primal_of(name)]


def _merge_heads(x: jax.Array) -> jax.Array:
    return lax.collapse(x, -3, -1)


def _split_heads(x: jax.Array, query: jax.Array) -> jax.Array:
    return x.reshape(*query.shape[:-1], x.shape[-1])


def _inputs(arrays: Arrays) -> Inputs:
    inputs = Inputs(*(arrays.get(name) for name in Inputs._fields))
    return inputs._replace(query=_merge_heads(inputs.query))


def _direction(arrays: Arrays, names: dict[str, str]) -> Inputs:
    """The direction whose parts have these names, with zeros for the other operands."""
    zeros = {name: jnp.zeros_like(arrays[name]) for name in Inputs._fields if name in arrays}
    return _inputs(zeros | {operand: arrays[name] for operand, name in names.items()})


def _run(
    platform: Platform,
    arrays: Arrays,
    outputs: Sequence[str],
    spec: NeighborhoodOptions,
    batch_sizes: Sequence[Index | None],
    extents: Sequence[BlockRange | None],
) -> Arrays:
    query = arrays["query"]
    given = spec, GridPlace(platform, batch_sizes, extents), _inputs(arrays), arrays.get("key_mask")
    directions = [_direction(arrays, names) for names in directions_of(arrays)]
    with (
        jax.default_matmul_precision(spec.precision) if spec.precision else contextlib.nullcontext()
    ):
        if "d_out" not in arrays:
            out = local.tangent(*given, directions) if directions else local.forward(*given)
            return {outputs[0]: _split_heads(out, query)}
        found = local.backward(*given, directions, _merge_heads(arrays["d_out"]))
    found = found._replace(query=_split_heads(found.query, query))
    return {name: getattr(found, primal_of(name)) for name in outputs}


def run(
    arrays: Arrays,
    outputs: Sequence[str],
    spec: NeighborhoodOptions,
    batch_sizes: Sequence[Index | None],
    extents: Sequence[BlockRange | None],
) -> Arrays:
    """This device's blocks of `outputs`, by the pass that gives them. `GridPlace` has the rest."""
    if spec.implementation in _HOME:
        return _run(_HOME[spec.implementation], arrays, outputs, spec, batch_sizes, extents)
    query = arrays["query"]

    def like(primal: str) -> jax.ShapeDtypeStruct:
        if primal == "out":
            return jax.ShapeDtypeStruct((*query.shape[:-1], arrays["value"].shape[-1]), query.dtype)
        return jax.ShapeDtypeStruct(arrays[primal].shape, jnp.promote_types(query.dtype, "float32"))

    results = {name: like(primal_of(name)) for name in outputs}
    return for_platform(_run, results, arrays, outputs, spec, batch_sizes, extents)
