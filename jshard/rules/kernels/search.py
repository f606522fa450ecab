"""The rule of `jshard.ops.knn` and `jshard.ops.radius_search`."""

from __future__ import annotations

import jax
import numpy as np

from jshard.exchange.local import fill_block, local_offset
from jshard.ops.search import blocks
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Value
from jshard.rules.table import rule


@rule("jshard_search")
def _search(op: Op, points: Value, queries: Value) -> list[Value]:
    batch = [f"batch {i}" for i in range(points.ndim - 2)]
    each = [f"queries {i}" for i in range(queries.ndim - 1 - len(batch))]
    factors = Factors(
        [[*batch, "points", "coordinates"], [*batch, *each, "coordinates"]],
        [[*batch, *each, None]] * 2,
        whole=["coordinates"],
        ring=["points", *each],
        ordered=[*batch, "points"],
    )

    def compute(at: Blocks, *padded: jax.Array) -> list[jax.Array]:
        partition = at.operands[0].partitions[-2]
        axes = partition.axes if partition else ()
        ring = [a for a in axes if a in at.operands[1].axes]
        merged = [a for a in axes if a not in ring]

        def local(*clouds: jax.Array) -> list[jax.Array]:
            points, queries = (fill_block(x, on, np.nan) for x, on in zip(clouds, at.operands))
            offset = local_offset(partition) if partition else 0
            return list(blocks.search(points, queries, op.params["k"], offset, ring, merged))

        return at.local(local, *padded)

    return apply(op, [points, queries], factors, compute, rigid=True)
