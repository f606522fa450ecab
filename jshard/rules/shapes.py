"""Operations that add, drop or reorder dims, and those that make an array from a shape."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.local import local_rows, on_shards, per_row
from jshard.exchange.scope import named_sizes
from jshard.layout import Layout, Partition, symbols
from jshard.rules import pending
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Need, Step, Value


def _rearranged(op: Op, operands: Any, factors: Factors, *compute: Any, **options: Any) -> Any:
    passing = pending.jointly(operands)
    return apply(op, operands, factors, *compute, passing=passing, any_order=True, **options)


@rule("broadcast_in_dim", any_order=True)
def _broadcast(op: Op, x: Value) -> list[Value]:
    dims = op.params["broadcast_dimensions"]
    names = [d if n == op.shape[d] else None for d, n in zip(dims, x.shape)]

    def compute(at: Placement, padded: jax.Array) -> jax.Array:
        return at.spmd(lambda block: op.bind(block, shape=at.shape()), padded)

    (result,) = _rearranged(op, [x], Factors([names], [range(len(op.shape))]), compute)
    if x.owner:
        result.step = functools.partial(_on_owner, op, *x.owner, names, result.step)
    return [result]


def _on_owner(op: Op, row: Partition, share: Value, names: Any, usual: Any, final: Layout) -> Step:
    """Leaves a value on the one shard that both has it and wants it, as edge padding's gradient."""
    if not any(d not in names and p.same_boundaries(row) for d, p in final.sharded.items()):
        return usual(final)
    partitions = [None if d is None else final.partitions[d] for d in names]
    given = Layout(final.mesh, partitions, share.layout.partial)
    broadcast = functools.partial(op.bind, shape=final.block_shape(op.shape))
    return Step([Need(share, given)], lambda x: on_shards(broadcast, [given], final)(x))


@rule("transpose", any_order=True)
def _transpose(op: Op, x: Value) -> list[Value]:
    factors = Factors([range(x.ndim)], [op.params["permutation"]])
    return _rearranged(op, [x], factors, keeps_zeros=True)


@rule("squeeze", any_order=True)
def _squeeze(op: Op, x: Value) -> list[Value]:
    names = [None if d in op.params["dimensions"] else d for d in range(x.ndim)]
    factors = Factors([names], [[d for d in names if d is not None]])
    return _rearranged(op, [x], factors, keeps_zeros=True)


@rule("stack", any_order=True)
def _stack(op: Op, *operands: Value) -> list[Value]:
    names: list[Any] = list(range(operands[0].ndim))
    stacked = [*names[: op.params["axis"]], None, *names[op.params["axis"] :]]
    return _rearranged(op, operands, Factors([names] * len(operands), [stacked]), keeps_zeros=True)


@rule("iota")
def _iota(op: Op) -> list[Value]:
    dim = op.params["dimension"]

    def compute(at: Placement) -> jax.Array:
        partition = at.results[0].partitions[dim]
        if partition is None:
            return op.bind(shape=at.shape())
        rows = per_row(local_rows, partition).astype(op.params["dtype"])
        return lax.broadcast_in_dim(rows, at.shape(), (dim,))

    return apply(op, [], Factors([], [range(len(op.shape))]), compute, any_order=True)


@rule("empty")
def _empty(op: Op) -> list[Value]:
    return op.expand(lambda: jnp.zeros(op.shape, op.avals[0].dtype))


def true_length(length: Any) -> Any:
    """A logical length as a number, which is traced if the sizes are run-time data."""
    if not symbols.is_symbolic(length):
        return length
    return symbols.evaluate(length, lambda name: named_sizes(name).sum())


@rule("dim_as_value")
def _dim_as_value(op: Op) -> list[Value]:
    aval = op.avals[0]

    def compute() -> jax.Array:
        return lax.full_like(0, true_length(op.params["dim"]), aval.dtype)

    return [Value(aval, op.planner.whole(0), lambda _: Step([], compute), op.site)]
