"""Computes attention between one block of queries and one block of keys, in plain JAX.

Each pass adds a block's share to running sums, so that the blocks can come in any order::

    sums = forward(x, empty_softmax(x), place, options)
    out = sums["out"] * reciprocal(sums["total"])[..., None]

Scores are laid out keys by queries, so that three of the backward pass's products read them
untransposed.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jshard.ops.attention.operands import AttentionOptions, Place
from jshard.ops.attention.sweep import sweep
from jshard.ops.attention.tiles import Columns, Products, Rows, TileStep
from jshard.ops.derivatives import Arrays
from jshard.ops.platforms import for_platform

# Takes the operands, the running sums, the place and the options. Returns the new sums.
BlockKernel = Callable[[Arrays, Arrays, Place, AttentionOptions], Arrays]


def scores_of(products: jax.Array, columns: Columns, bias: jax.Array | None = None) -> jax.Array:
    """The scaled products plus `bias`, by default the tile's own, and -inf where none attend."""
    scores = products * columns.rows.options.scale
    if "bias" in columns.rows.x:
        scores += (columns["bias"] if bias is None else bias).astype(scores.dtype)
    return jnp.where(columns.allowed(), scores, -jnp.inf)


def spread(x: jax.Array) -> jax.Array:
    """A number for each query, `[g, t]`, as `[1, g, t]`."""
    return x[..., None, :, :]


def reciprocal(total: jax.Array) -> jax.Array:
    """`1 / total`, but 0 for a row that attends to nothing."""
    return jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))


def block_kernel(begin: Callable[[Rows, Products], TileStep]) -> BlockKernel:
    """Makes a pass over a block from what it does with one tile of queries."""

    def kernel(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
        return for_platform(sweep, sums, begin, x, sums, place, options)

    return kernel


@block_kernel
def forward(rows: Rows, dot: Products) -> TileStep:
    """One step of the online softmax: updates "peak", "total" and the undivided "out"."""
    with_query = dot.against(rows["query"])

    def step(columns: Columns, old: Arrays) -> tuple[Arrays, Arrays]:
        scores = scores_of(with_query(columns["key"]), columns)
        peak = jnp.maximum(old["peak"], scores.max(-3))
        weights = jnp.exp(scores - spread(peak))
        decay = jnp.exp(old["peak"] - peak)
        part = dot.over_keys(columns.dropout()(weights), columns["value"])
        total = old["total"] * decay + weights.sum(-3)
        return {"out": old["out"] * spread(decay) + part, "peak": peak, "total": total}, {}

    return step


@block_kernel
def tangent(rows: Rows, dot: Products) -> TileStep:
    """Adds to "d_out", given any of "d_query", "d_key", "d_value" and "d_bias"."""
    given, scale = rows.x.keys(), rows.options.scale
    with_query = dot.against(rows["query"])
    with_d_query = dot.against(rows["d_query"]) if "d_query" in given else None
    out, peak, share = rows["out"], rows["peak"], reciprocal(rows["total"])

    def step(columns: Columns, old: Arrays) -> tuple[Arrays, Arrays]:
        key, drop = columns["key"], columns.dropout()
        weights = jnp.exp(scores_of(with_query(key), columns) - spread(peak))
        d_scores = jnp.zeros_like(weights)
        if with_d_query:
            d_scores += with_d_query(key) * scale
        if "d_key" in given:
            d_scores += with_query(columns["d_key"]) * scale
        if "d_bias" in given:
            d_scores += jnp.where(columns.allowed(), columns["d_bias"], 0).astype(peak.dtype)
        d_weights = weights * d_scores
        part = dot.over_keys(drop(d_weights), columns["value"])
        part -= spread(d_weights.sum(-3)) * out.astype(part.dtype)
        if "d_value" in given:
            part += dot.over_keys(drop(weights), columns["d_value"])
        return {"d_out": old["d_out"] + part * spread(share)}, {}

    return step


@block_kernel
def backward(rows: Rows, dot: Products) -> TileStep:
    """Adds to any of "d_query", "d_key", "d_value" and "d_bias", given "d_out" and "mean"."""
    query, peak, scale = rows["query"], rows["peak"], rows.options.scale
    # Dividing the cotangent by the total spares dividing every weight.
    share = reciprocal(rows["total"])
    d_out, mean = rows["d_out"].astype(peak.dtype) * spread(share), rows["mean"] * share
    with_query, with_d_out = dot.against(query), dot.against(d_out)
    onto_query, onto_d_out = dot.onto(query), dot.onto(d_out)

    def step(columns: Columns, old: Arrays) -> tuple[Arrays, Arrays]:
        key, drop = columns["key"], columns.dropout()
        weights = jnp.exp(scores_of(with_query(key), columns) - spread(peak))
        d_scores = weights * (drop(with_d_out(columns["value"])) - spread(mean))
        d_query = dot.over_keys(d_scores, key) * scale
        return {name: a + d_query for name, a in old.items()}, {
            "d_key": onto_query(d_scores) * scale,
            "d_value": onto_d_out(drop(weights)),
            "d_bias": d_scores,
        }

    return step
