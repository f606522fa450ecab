"""The rule for neighborhood attention's forward, tangent and backward primitives."""

import functools
from collections.abc import Callable
from typing import Any

from jshard.ops.neighborhood import primitives, sharded
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Value

_WHOLE = ("dim", "value dim", "additional keys")


def _factors(name: str, mapped: int, rank: int) -> list[str]:
    batch = [f"batch {i}" for i in range(mapped + 1)]
    grid = batch + [f"spatial {i}" for i in range(rank)]
    return {
        "query": [*grid, "heads", "group", "dim"],
        "out": [*grid, "heads", "group", "value dim"],
        "key": [*grid, "heads", "dim"],
        "value": [*grid, "heads", "value dim"],
        "additional_keys": [*batch, "additional keys", "heads", "dim"],
        "additional_values": [*batch, "additional keys", "heads", "value dim"],
        "key_mask": grid,
    }[name.removeprefix("d_")]


def _neighborhood(step: Callable[..., Any], op: Op, *operands: Value) -> list[Value]:
    spec, outputs = dict(op.params["static"])["spec"], op.params["outputs"]
    # The derivatives recompute what they need of the output.
    named = {name: x for name, x in zip(op.params["inputs"], operands) if name != "out"}
    factors = functools.partial(_factors, mapped=op.params["mapped"], rank=len(spec.windows))

    def compute(at: Placement, *padded: Any) -> list[Any]:
        layouts, out_layouts = dict(zip(named, at.operands)), dict(zip(outputs, at.results))
        results = sharded.run(step, dict(zip(named, padded)), layouts, out_layouts, spec)
        return [results[name] for name in outputs]

    names = Factors([*map(factors, named)], [*map(factors, outputs)], whole=_WHOLE)
    return apply(op, list(named.values()), names, compute)


rule(primitives.KERNEL.forward_p.name)(functools.partial(_neighborhood, primitives.forward))
rule(primitives.KERNEL.tangent_p.name)(functools.partial(_neighborhood, primitives.tangent))
rule(primitives.KERNEL.backward_p.name)(functools.partial(_neighborhood, primitives.backward))
