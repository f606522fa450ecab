"""Reductions and matrix products."""

from __future__ import annotations

import dataclasses
import functools

import jax

from jshard.exchange.local import constrain
from jshard.exchange.ring import reduce_shards
from jshard.rules import pending
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Value


@rule(
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor", any_order=True
)
def _reduce(op: Op, x: Value) -> list[Value]:
    kind = op.name.removeprefix("reduce_")
    if x.dtype == bool:
        kind = {"and": "min", "or": "max"}.get(kind, kind)
    kept = [d for d in range(x.ndim) if d not in op.params["axes"]]

    def compute(at: Placement, padded: jax.Array) -> jax.Array:
        if at.reduced and kind in ("and", "or", "xor"):
            # XLA has no bitwise all-reduce on every backend.
            combine = getattr(jax.lax, f"bitwise_{kind}")
            unreduced = dataclasses.replace(at, reduction=None)
            return unreduced.local(lambda b: reduce_shards(combine, op.bind(b), at.reduced), padded)
        # XLA's own all-reduce of a maximum may drop a NaN.
        by_hand = at.reduced and kind in ("max", "min")
        return (at.local if by_hand else at.spmd)(op.bind, padded)

    passing = pending.jointly([x], pending.LINEAR if kind == "sum" else [kind])
    factors = Factors([range(x.ndim)], [kept])
    reduce = functools.partial(apply, op, [x], factors, compute, reduction=kind, any_order=True)
    (result,) = reduce(passing=passing)
    split = [p for d, p in x.layout.sharded.items() if d not in kept]
    if kind == "sum" and len(split) == 1 and not (result.layout.partial or split[0].is_dynamic):
        row = split[0].derive([min(size, 1) for size in split[0].sizes])
        result.owner = (row, reduce(keep_partial=True)[0]) if row.length == 1 else None
    return [result]


@rule("dot_general", any_order=True)
def _dot(op: Op, lhs: Value, rhs: Value) -> list[Value]:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = op.params["dimension_numbers"]
    left = [("lhs", d) for d in range(lhs.ndim)]
    right = [("rhs", d) for d in range(rhs.ndim)]
    for ours, theirs in zip((*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch)):
        right[theirs] = left[ours]
    result = [left[d] for d in lhs_batch]
    result += [f for f in left if f not in right] + [f for f in right if f not in left]
    factors = Factors([left, right], [result])
    if "_resize" in op.site.calls:
        # Its result is as long as the summed dim, so the all-reduce would be a gather in effect.
        factors.whole, factors.movable = [left[d] for d in lhs_summed], False
    elif lhs.layout.sharded and rhs.layout.sharded and lhs_batch:
        # Moving heads instead would hide that stock attention holds a queries-by-keys matrix.
        factors.movable = not any(
            "dot_product_attention" in f.function_name for f in op.site.frames
        )

    def compute(at: Placement, *padded: jax.Array) -> jax.Array:
        # Left alone, XLA may split the result like a sharded weight and gather the rows.
        return constrain(at.spmd(op.bind, *padded), at.results[0])

    passing = pending.singly([lhs, rhs], pending.LINEAR)
    return apply(op, [lhs, rhs], factors, compute, reduction="sum", passing=passing, any_order=True)
