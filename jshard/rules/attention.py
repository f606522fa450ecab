"""The rule for attention's forward, tangent and backward primitives."""

from typing import Any

from jshard.layout import Merged
from jshard.ops.attention import sharded
from jshard.ops.attention.operands import dims_of, varying_dims
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Value


def _in_order(op: Op, name: str, x: Value) -> Value:
    """Positions in a sequence need consecutive rows. Batch entries may come in any order."""
    merged = [d for d, p in x.layout.sharded.items() if isinstance(p, Merged)]
    in_batch = all(isinstance(dims_of(name, x.ndim)[d], int) for d in merged)
    return x if in_batch else op.contiguous(x)


@rule("jshard_attention jshard_attention_tangent jshard_attention_backward", any_order=True)
def _attention(op: Op, *operands: Value) -> list[Value]:
    options, outputs = dict(op.params["static"])["options"], op.params["outputs"]
    given = {name: _in_order(op, name, x) for name, x in zip(op.params["inputs"], operands)}
    for name, x in given.items():
        x.label = x.label or f"the {name.replace('_', ' ')}"
    types = {name: x.aval for name, x in given.items()} | dict(zip(outputs, op.avals))
    dims = {name: varying_dims(name, t.shape) for name, t in types.items()}
    agreed = op.align(list(given.values()), [dims[name] for name in given])
    on_ring = "t" in agreed and "s" in agreed and set(agreed["t"].axes) & set(agreed["s"].axes)
    for name, names in dims.items():
        # One mesh axis cannot split both sequences of a bias, so it stays with its queries.
        if options.needs_all_keys or (on_ring and "t" in names):
            dims[name] = tuple(None if dim == "s" else dim for dim in names)

    def compute(at: Placement, *padded: Any) -> list[Any]:
        layouts = dict(zip([*given, *outputs], [*at.operands, *at.results]))
        results = sharded.run(dict(zip(given, padded)), outputs, layouts, types, options)
        return [results[name] for name in outputs]

    names = [[dims[name] for name in group] for group in (given, outputs)]
    factors = Factors(names[0], names[1], whole=("d", "e"), ring=("t", "s"))
    results = apply(op, list(given.values()), factors, compute)
    return [
        _like_primal(x, given.get(name.removeprefix("d_"))) for name, x in zip(outputs, results)
    ]


def _like_primal(derivative: Value, primal: Value | None) -> Value:
    """Gives a derivative back the splits that its primal had to give up."""
    if primal is None or primal.layout.sharded.keys() <= derivative.layout.sharded.keys():
        return derivative
    return derivative.moved(primal.layout.with_partial(None).adding(derivative.layout.sharded))
