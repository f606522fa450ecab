"""The rule for attention's forward, tangent and backward primitives."""

from typing import Any

from jshard.array.alignment import Operand, align_factors
from jshard.errors import RunTimeSizeError
from jshard.layout import Layout, Merged, Partition
from jshard.ops.attention import sharded
from jshard.ops.attention.operands import Options, dims_of, varying_dims
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Value


def _in_order(op: Op, name: str, x: Value) -> Value:
    """Positions in a sequence need consecutive rows. Batch entries may come in any order."""
    merged = [d for d, p in x.layout.sharded.items() if isinstance(p, Merged)]
    in_batch = all(isinstance(dims_of(name, x.ndim)[d], int) for d in merged)
    return x if in_batch else op.contiguous(x)


def _align(op: Op, given: dict[str, Value], dims: dict[str, Any]) -> dict[Any, Partition]:
    """Runs the checker with the operands under the names of their roles."""
    lenient = op.planner.options.on_misaligned == "reshard"
    if heads := _ungrouped_heads(given["query"], given["key"]):
        align_factors(heads, op.site, lenient)
    described = [
        Operand(f"the {name.replace('_', ' ')}", x.shape, x.layout, dims[name])
        for name, x in given.items()
    ]
    return align_factors(described, op.site, lenient)


def _ungrouped_heads(query: Value, key: Value) -> list[Operand]:
    """The query's heads as declared, and the key's. Grouping made the first derived, to yield."""
    (heads, group), theirs = query.shape[-3:-1], key.layout.partitions[-2]
    origins = [o for p in query.layout.partitions[-3:-1] if p for o in p.origins]
    ours = [o for o in origins if not o.is_dynamic and o.length == heads * group]
    if not ours or not theirs or theirs.derived or theirs.is_dynamic:
        return []
    served = Partition(theirs.axes, [size * group for size in theirs.sizes])
    labels = "the query's heads", f"the key's heads, each counted for its {group} query heads"
    return [
        Operand(label, (heads * group,), Layout(key.layout.mesh, [partition]), ["heads"])
        for label, partition in zip(labels, (ours[0], served))
    ]


def _with_all_keys(name: str, dims: Any, keys: Partition | None, options: Options) -> Any:
    """`dims` with the keys unsplit."""
    if "s" in dims and keys and keys.is_dynamic:
        raise RunTimeSizeError(
            f"implementation='cudnn' needs all the keys of {keys.name!r} on each device. Use 'xla'."
            if options.needs_all_keys
            else f"A {name} of queries by keys cannot be split along both, and {keys.name!r} must "
            "be. Use is_causal, local_window_size, segment_ids, or one that broadcasts over the "
            "queries."
        )
    return tuple(None if dim == "s" else dim for dim in dims)


@rule("jshard_attention jshard_attention_tangent jshard_attention_backward", any_order=True)
def _attention(op: Op, *operands: Value) -> list[Value]:
    options, outputs = dict(op.params["static"])["options"], op.params["outputs"]
    given = {name: _in_order(op, name, x) for name, x in zip(op.params["inputs"], operands)}
    types = {name: x.aval for name, x in given.items()} | dict(zip(outputs, op.avals))
    dims = {name: varying_dims(name, t.shape) for name, t in types.items()}
    agreed = _align(op, given, dims)
    on_ring = "t" in agreed and "s" in agreed and set(agreed["t"].axes) & set(agreed["s"].axes)
    for name, names in dims.items():
        # One mesh axis cannot split both sequences of a bias, so it stays with its queries.
        if options.needs_all_keys or (on_ring and "t" in names):
            dims[name] = _with_all_keys(name, names, agreed.get("s"), options)

    def compute(at: Placement, *padded: Any) -> list[Any]:
        layouts = dict(zip([*given, *outputs], [*at.operands, *at.results]))
        results = sharded.run(dict(zip(given, padded)), outputs, layouts, types, options)
        return [results[name] for name in outputs]

    ins, outs = ([dims[name] for name in group] for group in (given, outputs))
    factors = Factors(ins, outs, whole=("d", "e"), ring=("t", "s"))
    results = apply(op, list(given.values()), factors, compute)
    return [
        _like_primal(x, given.get(name.removeprefix("d_"))) for name, x in zip(outputs, results)
    ]


def _like_primal(derivative: Value, primal: Value | None) -> Value:
    """Gives a derivative back the splits that its primal had to give up."""
    if primal is None or primal.layout.sharded.keys() <= derivative.layout.sharded.keys():
        return derivative
    return derivative.moved(primal.layout.with_partial(None).adding(derivative.layout.sharded))
