"""The rule of `jshard.ops.cross`."""

from __future__ import annotations

from jshard.ops.cross import cross_blocks
from jshard.rules import pending
from jshard.rules.apply import apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Value


@rule("jshard_cross", any_order=True)
def _cross(op: Op, a: Value, b: Value) -> list[Value]:
    dims = range(a.ndim)
    return apply(
        op,
        [a, b],
        Factors([dims, dims], [dims], whole=[dims[-1]]),
        lambda at, *padded: at.local(cross_blocks, *padded),
        passing=None
        if a.layout.partitions[-1] or b.layout.partitions[-1]
        else pending.singly([a, b], pending.LINEAR),
        any_order=True,
    )
