"""The rule for neighborhood attention's forward, tangent and backward primitives.

Query, key and value share their spatial factors, so they must be aligned. For a window of 3 rows,
the step fetches one row of keys from each neighbour.
"""

import dataclasses
import functools
from typing import Any

from jshard.ops.neighborhood import sharded
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Value
from jshard.rules.table import rule

_LABELS = {
    "query": "the query, with its heads grouped by key head",
    "key": "the key",
    "value": "the value",
    "key_mask": "key_mask",
    "relative_bias": "relative_bias, with its heads grouped by key head",
}


@rule("jshard_neighborhood jshard_neighborhood_tangent jshard_neighborhood_backward")
def _neighborhood(op: Op, *operands: Value) -> list[Value]:
    options, outputs = op.params["options"], op.params["outputs"]
    # The derivatives recompute what they need of the output.
    named = {name: x for name, x in zip(op.params["inputs"], operands) if name != "out"}
    types = {name: x.aval for name, x in named.items()} | dict(zip(outputs, op.avals))
    factors = functools.partial(sharded.factors, query_ndim=named["query"].ndim, options=options)
    op = dataclasses.replace(op, site=op.site.renamed(f"jshard.ops.na{len(options.windows)}d"))
    for name, x in named.items():
        x.label = x.label or _LABELS.get(name, "")

    def compute(at: Blocks, *padded: Any) -> list[Any]:
        layouts = dict(zip([*named, *outputs], [*at.operands, *at.results]))
        results = sharded.run(dict(zip(named, padded)), outputs, layouts, types, options)
        return [results[name] for name in outputs]

    ordered = {f for name in named for f in factors(name) if not f.startswith("batch")}
    ins, outs = [*map(factors, named)], [*map(factors, outputs)]
    names = Factors(ins, outs, whole=sharded.WHOLE, ordered=ordered)
    return apply(op, list(named.values()), names, compute, rigid=True)
