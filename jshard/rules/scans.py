"""Cumulative sums and their family, searches for extremes, and reductions with any function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import fill_block, local_mask, local_rows, shard_index, where_rows
from jshard.exchange.reduce import identity
from jshard.exchange.ring import reduce_shards, rotate, scan_shards
from jshard.layout.symbols import is_symbolic
from jshard.rules import pending
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.slices import ordered
from jshard.rules.value import Value
from jshard.rules.whole import needing_whole

_CUMULATIVE: dict[str, tuple[Callable[..., Any], str]] = {
    "cumsum": (jnp.add, "sum"),
    "cumprod": (jnp.multiply, "prod"),
    "cummax": (jnp.maximum, "max"),
    "cummin": (jnp.minimum, "min"),
    "cumlogsumexp": (jnp.logaddexp, "max"),
}


@rule(" ".join(_CUMULATIVE), any_order=True)
def _cumulative(op: Op, x: Value) -> list[Value]:
    (combine, kind), dims = _CUMULATIVE[op.name], range(x.ndim)
    dim, reverse = op.params["axis"], op.params["reverse"]

    def compute(at: Placement, padded: jax.Array) -> jax.Array:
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

    x = ordered(op, x, [dim])
    kinds = {"cumsum": pending.LINEAR, "cummax": ["max"], "cummin": ["min"]}.get(op.name, ())
    return apply(op, [x], Factors([dims], [dims]), compute, passing=pending.jointly([x], kinds))


@rule("argmax argmin", any_order=True)
def _argmax(op: Op, x: Value) -> list[Value]:
    (dim,), dtype = op.params["axes"], op.avals[0].dtype

    def first_extreme(x: jax.Array) -> jax.Array:
        extreme = (jnp.max if op.name == "argmax" else jnp.min)(x, dim, keepdims=True)
        rows = lax.broadcasted_iota(dtype, x.shape, dim)
        return jnp.where((x == extreme) | (x != x), rows, jnp.iinfo(dtype).max).min(dim)

    if x.layout.partitions[dim]:
        return op.expand(first_extreme, x)
    factors = Factors([range(x.ndim)], [[d for d in range(x.ndim) if d != dim]], whole=[dim])
    return apply(op, [x], factors, any_order=True)


@rule("top_k", any_order=True)
def _top_k(op: Op, x: Value) -> list[Value]:
    dim, k = op.params["axis"] % x.ndim, op.params["k"]
    partition = x.layout.partitions[dim]
    # Every device holds the result, so a long one would be a gather in effect.
    if not partition or is_symbolic(k) or k == 0 or k > max(partition.capacity, 64):
        return needing_whole(op, [x], [dim])

    def compute(at: Placement, padded: jax.Array) -> Any:
        own, last = at.operands[0].sharded[dim], np.iinfo(np.int32).max

        def merge(a: Any, b: Any) -> Any:
            both = [jnp.concatenate(pair, -1) for pair in zip(a, b)]
            return tuple(y[..., :k] for y in lax.sort(both, num_keys=2))

        def search(block: jax.Array) -> Any:
            keys, true = _sortable(jnp.moveaxis(block, dim, -1)), local_mask(own)
            lowest = jnp.iinfo(keys.dtype).min
            keys = where_rows(true, x.ndim - 1, keys, lowest)
            missing = max(k - own.capacity, 0)
            keys = jnp.pad(keys, [(0, 0)] * (x.ndim - 1) + [(0, missing)], constant_values=lowest)
            keys, places = lax.top_k(keys, k)
            rows = jnp.pad(
                jnp.where(true, local_rows(own), last), (0, missing), constant_values=last
            )
            keys, rows = reduce_shards(merge, (~keys, rows[places]), own.axes)
            return [jnp.moveaxis(y, -1, dim) for y in (_unsorted(~keys, x.dtype), rows)]

        return at.local(search, padded)

    kept = [None if d == dim else d for d in range(x.ndim)]
    factors = Factors([range(x.ndim)], [kept, kept])
    return apply(op, [ordered(op, x, [dim])], factors, compute, any_order=True)


def _sortable(x: jax.Array) -> jax.Array:
    """Integers in the order of ``top_k``, which for floats is the total one, NaNs included."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x.astype(np.int32) if x.dtype == bool else x
    bits = x.view(f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _unsorted(keys: jax.Array, dtype: Any) -> jax.Array:
    if not jnp.issubdtype(dtype, np.floating):
        return keys.astype(dtype)
    return _sortable(keys.view(dtype)).view(dtype)


@rule("reduce")
def _reduce(op: Op, *operands: Value) -> list[Value]:
    """XLA requires each initial value to be an identity of the function, so it can be the fill."""
    count, dims, summed = len(op.avals), range(operands[0].ndim), op.params["dimensions"]

    def compute(at: Placement, *padded: jax.Array) -> Any:
        def reduce(*blocks: jax.Array) -> Sequence[jax.Array]:
            inits = blocks[count:]

            def combine(a: Any, b: Any) -> Any:
                return op.bind(*map(jnp.stack, zip(a, b)), *inits, dimensions=(0,))

            out = op.bind(*map(fill_block, blocks[:count], at.operands, inits), *inits)
            return reduce_shards(combine, out, at.reduced) if at.reduced else out

        return at.local(reduce, *padded)

    kept = [d for d in dims if d not in summed]
    return apply(op, operands, Factors([dims] * count + [()] * count, [kept] * count), compute)
