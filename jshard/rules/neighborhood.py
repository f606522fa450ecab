"""The rule for neighborhood attention's forward, tangent and backward primitives."""

import dataclasses
import functools
from typing import Any

from jshard.layout import Merged
from jshard.ops.neighborhood import passes, sharded
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Value

_LABELS = {
    "query": "the query, with its heads grouped by key head",
    "key": "the key",
    "value": "the value",
    "key_mask": "key_mask",
}


@rule(
    "jshard_neighborhood jshard_neighborhood_tangent jshard_neighborhood_backward", any_order=True
)
def _neighborhood(op: Op, *operands: Value) -> list[Value]:
    spec, outputs = dict(op.params["static"])["spec"], op.params["outputs"]
    # The derivatives recompute what they need of the output.
    named = {name: x for name, x in zip(op.params["inputs"], operands) if name != "out"}
    types = {name: x.aval for name, x in named.items()}
    factors = functools.partial(passes.factors, query_ndim=named["query"].ndim, spec=spec)
    op = dataclasses.replace(op, site=op.site.renamed(f"jshard.ops.na{len(spec.windows)}d"))
    for name, x in named.items():
        x.label = x.label or _LABELS.get(name, "")
        merged = (factors(name)[d] for d, p in x.layout.sharded.items() if isinstance(p, Merged))
        if not all(factor.startswith("batch") for factor in merged):
            named[name] = op.contiguous(x)

    def compute(at: Placement, *padded: Any) -> list[Any]:
        layouts = dict(zip([*named, *outputs], [*at.operands, *at.results]))
        results = sharded.run(dict(zip(named, padded)), outputs, layouts, types, spec)
        return [results[name] for name in outputs]

    names = Factors([*map(factors, named)], [*map(factors, outputs)], whole=passes.WHOLE)
    return apply(op, list(named.values()), names, compute)
