"""Computes attention's derivatives of the second order and above, one block of keys at a time.

The output is a ratio of two sums over the keys: the weighted values, and the weights. Those sums'
derivatives along every subset of the given directions are sums over the keys too. Side by side
along the features they are a row's *moments*, from which the output's derivative follows with no
more keys. Memory is linear in the length, and doubles with each order.

With 8 value features and two directions, a row has (8 + 1) * 4 = 36 moments.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jshard.ops.attention.blockwise import block_kernel, reciprocal, scores_of, spread
from jshard.ops.attention.operands import DIFFERENTIABLE
from jshard.ops.attention.tiles import Columns, Products, Rows, TileStep
from jshard.ops.derivatives import Arrays, directions_of


def width(x: Arrays) -> int:
    """How many moments a row has."""
    return (x["value"].shape[-1] + 1) << len(directions_of(x))


def output(moments: jax.Array, order: int) -> jax.Array:
    """The output's derivative along all of `order` directions, from `[..., width]`."""
    if not order:
        return moments[..., :-1] * reciprocal(moments[..., -1:])
    lower, moved = jnp.split(moments, 2, -1)
    return jax.jvp(functools.partial(output, order=order - 1), (lower,), (moved,))[1]


def _tile(columns: Columns, dot: Products) -> tuple[Callable[[Arrays], jax.Array], Arrays]:
    """The function from a tile's operands to its moments, `[width, g, t]`, and those operands."""
    rows, drop = columns.rows, columns.dropout()
    # Any constant scale cancels in the ratio. This one keeps the sums near 1.
    peak, share = spread(rows["peak"]), spread(reciprocal(rows["total"]))

    def read(operand: str, name: str) -> jax.Array:
        return (rows[name] if operand == "query" else columns[name]).astype(dot.sum_dtype)

    def sums(x: Arrays) -> jax.Array:
        scores = scores_of(dot.against(x["query"])(x["key"]), columns, x.get("bias"))
        weights = jnp.exp(scores - peak) * share
        parts = dot.over_keys(drop(weights), x["value"]), weights.sum(-3, keepdims=True)
        return jnp.concatenate(parts, -3)

    def along(names: dict[str, str], lower: Callable[[Arrays], jax.Array], x: Arrays) -> jax.Array:
        moved = {operand: read(operand, name) for operand, name in names.items()}
        both = jax.jvp(lambda part: lower(x | part), ({n: x[n] for n in moved},), (moved,))
        return jnp.concatenate(both, -3)

    fn: Callable[[Arrays], jax.Array] = sums
    for names in directions_of(rows.x):
        fn = functools.partial(along, names, fn)
    return fn, {name: read(name, name) for name in DIFFERENTIABLE if name in rows.x}


@block_kernel
def moments(rows: Rows, dot: Products) -> TileStep:
    """Adds to "moments"."""

    def step(columns: Columns, old: Arrays) -> tuple[Arrays, Arrays]:
        fn, operands = _tile(columns, dot)
        return {"moments": old["moments"] + fn(operands)}, {}

    return step


@block_kernel
def backward(rows: Rows, dot: Products) -> TileStep:
    """Adds to any of "d_query", "d_key", "d_value" and "d_bias", given "moments_cotangent"."""

    def step(columns: Columns, old: Arrays) -> tuple[Arrays, Arrays]:
        fn, operands = _tile(columns, dot)
        (found,) = jax.vjp(fn, operands)[1](rows["moments_cotangent"])
        parts = {f"d_{name}": x for name, x in found.items()}
        return {name: a + parts[name] for name, a in old.items()}, parts

    return step
