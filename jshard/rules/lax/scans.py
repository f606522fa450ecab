"""Cumulative sums and their family, searches for extremes, and reductions with any function.

For ``cumsum``, each shard scans its own block and then adds the total of the shards before it,
which it learns in a logarithmic number of steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import fill_block, local_mask, local_rows, shard_index, where_rows
from jshard.exchange.reduce import all_reduce, identity
from jshard.exchange.ring import reduce_shards, rotate, scan_shards
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.emit import Schedule
from jshard.plan.factors import Factors
from jshard.plan.graph import Need, Value
from jshard.rules.lax.reductions import reduction_tile
from jshard.rules.table import rule, tile_across

_CUMULATIVE: dict[str, tuple[Callable[..., Any], str]] = {
    "cumsum": (jnp.add, "sum"),
    "cumprod": (jnp.multiply, "prod"),
    "cummax": (jnp.maximum, "max"),
    "cummin": (jnp.minimum, "min"),
    "cumlogsumexp": (jnp.logaddexp, "max"),
}


@rule(" ".join(_CUMULATIVE), tile_across("axis"))
def _cumulative(op: Op, x: Value) -> list[Value]:
    (combine, kind), dims = _CUMULATIVE[op.name], range(x.ndim)
    dim, reverse = op.params["axis"], op.params["reverse"]

    def compute(at: Blocks, padded: jax.Array) -> jax.Array:
        partition = at.results[0].partitions[dim]
        if partition is None:
            return at.spmd(op.bind, padded)
        axes = partition.axes

        def scan(block: jax.Array) -> jax.Array:
            own = op.bind(where_rows(local_mask(partition), dim, block, identity(kind, x.dtype)))
            totals = scan_shards(combine, lax.index_in_dim(own, -(not reverse), dim), axes, reverse)
            first = shard_index(axes) == (partition.shards - 1 if reverse else 0)
            return jnp.where(first, own, combine(rotate(totals, axes, -1 if reverse else 1), own))

        return at.local(scan, padded)

    kinds = {"cumsum": pending.LINEAR, "cummax": ["max"], "cummin": ["min"]}.get(op.name, ())
    factors = Factors([dims], [dims], ordered=[dim])
    return apply(op, [x], factors, compute, passing=pending.jointly(kinds))


@rule("argmax argmin", reduction_tile)
def _argmax(op: Op, x: Value) -> list[Value]:
    (dim,), dtype = op.params["axes"], op.avals[0].dtype

    kind, last = op.name.removeprefix("arg"), np.iinfo(np.int32).max

    def row_of(extreme: jax.Array, value: jax.Array, row: jax.Array) -> jax.Array:
        return jnp.where((value == extreme) | (value != value), row, last)

    def better(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        extreme = getattr(lax, kind)(a[0], b[0])
        return extreme, lax.min(row_of(extreme, *a), row_of(extreme, *b))

    def compute(at: Blocks, padded: jax.Array) -> jax.Array:
        own = at.operands[0].partitions[dim]
        if own is None:
            return at.spmd(op.bind, padded)

        def search(block: jax.Array) -> jax.Array:
            fill = jnp.asarray(identity(kind, x.dtype), x.dtype)
            block = where_rows(local_mask(own), dim, block, fill)
            rows = jnp.where(local_mask(own), local_rows(own), last)
            rows = lax.broadcast_in_dim(rows, block.shape, (dim,))
            # In one pass, so that XLA stores neither of the two.
            ours = lax.reduce((block, rows), (fill, np.int32(last)), better, (dim,))
            first = row_of(all_reduce(ours[0], own.axes, kind), *ours)
            return all_reduce(first, own.axes, "min").astype(dtype)

        return at.local(search, padded)

    factors = Factors([range(x.ndim)], [[d for d in range(x.ndim) if d != dim]])
    return apply(op, [x], factors, compute)


@rule("reduce")
def _reduce(op: Op, *operands: Value) -> list[Value]:
    """The initial values count once, so they cannot be the fill. A flag tells true rows instead."""
    count, dims, summed = len(op.avals), range(operands[0].ndim), op.params["dimensions"]

    def compute(at: Blocks, *padded: jax.Array) -> Any:
        def reduce(*blocks: jax.Array) -> Sequence[jax.Array]:
            inits = blocks[count:]
            if not at.reduced:
                return op.bind(*blocks)

            def flagged(arrays: Sequence[jax.Array], over: Sequence[int]) -> Sequence[jax.Array]:
                return lax.reduce(tuple(arrays), (*inits, np.False_), _skipping(op), over)

            def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> Sequence[jax.Array]:
                return flagged([jnp.stack(pair) for pair in zip(a, b)], (0,))

            true = fill_block(jnp.ones(blocks[0].shape, bool), at.operands[0], False)
            total = reduce_shards(combine, flagged([*blocks[:count], true], summed), at.reduced)
            first = [jnp.broadcast_to(x, total[0].shape) for x in (*inits, jnp.bool_(True))]
            return combine(first, total)[:count]

        return at.local(reduce, *padded)

    kept = [d for d in dims if d not in summed]
    factors = Factors([dims] * count + [()] * count, [kept] * count, ordered=summed)
    return apply(op, operands, factors, compute)


def _skipping(op: Op) -> Callable[..., tuple[jax.Array, ...]]:
    """The function of a ``reduce``, for tuples whose last entry says whether the others count."""
    # Its jaxpr is typed for the user's mesh, and a schedule runs under any.
    scalars = [Value(aval, op.graph.whole(0), op.site) for aval in op.params["jaxpr"].in_avals]
    results = op.graph.describe(op.params["jaxpr"], scalars, op.site)
    schedule = Schedule([Need(y, y.forward) for y in results], op.site, op.graph.policies, scalars)

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        both = schedule.run(dict(zip(scalars, [*a[:-1], *b[:-1]])))
        chosen = (lax.select(a[-1], lax.select(b[-1], z, x), y) for x, y, z in zip(a, b, both))
        return (*chosen, a[-1] | b[-1])

    return combine
