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
def _search(op: Op, *operands: Value) -> list[Value]:
    points, queries = operands[:2]
    batch = [f"batch {i}" for i in range(points.ndim - 2)]
    each = [f"queries {i}" for i in range(queries.ndim - 1 - len(batch))]
    clouds = [[*batch, "points", "coordinates"], [*batch, *each, "coordinates"]]
    factors = Factors(
        [*clouds, [*batch, *each], [*batch, "coordinates"]][: len(operands)],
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

        def local(*held: jax.Array) -> list[jax.Array]:
            filled = (fill_block(x, on, np.nan) for x, on in zip(held, at.operands))
            offset = local_offset(partition) if partition else 0
            k = op.params["k"]
            return list(blocks.search(*filled, k=k, offset=offset, ring=ring, merged=merged))

        return at.local(local, *padded)

    return apply(op, operands, factors, compute, rigid=True)
