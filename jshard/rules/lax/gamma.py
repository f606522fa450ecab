"""Gamma variates, on which JAX builds its beta, Dirichlet, chi-square and t variates.

JAX splits the key into one for each element, and runs Marsaglia and Tsang's rejection method on
that. It has no public call for the second half, so `_draw` repeats it, with the same draws.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax, random

from jshard.exchange.local import fill_block
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.fallback import gather_and_bind
from jshard.rules.lax.pointwise import broadcast_factors
from jshard.rules.table import rule


@rule("random_gamma")
def _gamma(op: Op, key: Value, a: Value) -> list[Value]:
    with op.eqn.ctx.manager:
        partitionable = jax.threefry_partitionable.value
    if key.dtype.name != "key<fry>" or not partitionable:
        return gather_and_bind(op, key, a)
    split = functools.partial(random.split, num=a.shape[key.ndim :])
    draw = functools.partial(_draw, log_space=op.params["log_space"])
    for _ in range(key.ndim):
        split = jax.vmap(split)
    for _ in range(a.ndim):
        draw = jax.vmap(draw)

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        with jax.threefry_partitionable(True):
            return at.local(lambda keys, a: draw(keys, fill_block(a, at.operands[1], 1)), *padded)

    with jax.threefry_partitionable(True):
        operands = [*op.expand(split, key), a]
    return apply(op, operands, broadcast_factors(op, operands), compute)


@rule("random_gamma_grad")
def _gamma_grad(op: Op, *operands: Value) -> list[Value]:
    """Its series might not converge on what the padding holds."""

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        clean = functools.partial(fill_block, fill=1)
        return at.local(lambda *blocks: op.bind(*map(clean, blocks, at.operands)), *padded)

    return apply(op, operands, broadcast_factors(op, operands), compute)


def _draw(key: jax.Array, a: jax.Array, log_space: bool) -> jax.Array:
    """One variate of shape ``a``, or its logarithm."""
    # A shape below 1 is drawn as one more, and then shrunk.
    d = jnp.where(a >= 1, a, a + 1) - 1 / 3
    c = (1 / 3) / jnp.sqrt(d)

    def normal(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        key, own = random.split(state[0])
        return key, random.normal(own, (), a.dtype)

    def attempt(state: list[jax.Array]) -> list[jax.Array]:
        key, for_x, for_u = random.split(state[0], 3)
        _, x = lax.while_loop(
            lambda s: 1 + s[1] * c <= 0, normal, (for_x, jnp.full_like(a, -jnp.inf))
        )
        root, u, square = 1 + x * c, random.uniform(for_u, (), a.dtype), x * x
        v = root * root * root
        outside_squeeze = u >= 1 - 0.0331 * (square * square)
        return [key, v, outside_squeeze & (jnp.log(u) >= square * 0.5 + d * (1 - v + jnp.log(v)))]

    key, for_shrinking = random.split(key)
    # No attempt is made for a shape that has no distribution.
    v = lax.while_loop(lambda s: s[2], attempt, [key, jnp.ones_like(a), jnp.isfinite(d)])[1]
    if not log_space:
        u = 1 - random.uniform(for_shrinking, (), a.dtype)
        return d * v * jnp.where(a >= 1, 1, u ** (1 / a))
    log_u = -random.exponential(for_shrinking, (), a.dtype)
    return jnp.log(d) + jnp.log(v) + jnp.where((a >= 1) | (log_u == 0), 0, log_u * (1 / a))
