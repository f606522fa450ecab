"""The rule for attention's forward, tangent and backward primitives.

Queries and keys are ring factors, so both may be split over one mesh axis, at different boundaries.
For 17 queries and 30 keys, the output is split like the 17 queries.
"""

from typing import Any

from jshard.array.alignment import Operand
from jshard.errors import RunTimeSizeError
from jshard.layout import Layout, Partition
from jshard.ops.attention import sharded
from jshard.ops.attention.operands import dims_of, varying_dims
from jshard.plan.apply import Blocks, Description
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Offer, Placement, Value
from jshard.rules.table import rule


def _ungrouped_heads(query: Operand, key: Operand) -> list[Operand]:
    """The query's heads as declared, and the key's. Grouping made the first derived, to yield."""
    assert query.layout and key.layout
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


def _with_all_keys(name: str, dims: Any, keys: Partition | None) -> Any:
    """`dims` with the keys unsplit."""
    if "s" in dims and keys and keys.is_dynamic:
        raise RunTimeSizeError(
            f"A {name} of queries by keys cannot be split along both, and {keys.name!r} must "
            "be. Use is_causal, local_window_size, segment_ids, or one that broadcasts over the "
            "queries."
        )
    return tuple(None if dim == "s" else dim for dim in dims)


@rule("jshard_attention jshard_attention_tangent jshard_attention_backward")
def _attention(op: Op, *operands: Value) -> list[Value]:
    options, outputs = op.params["options"], op.params["outputs"]
    given = dict(zip(op.params["inputs"], operands))
    types = {name: x.aval for name, x in given.items()} | dict(zip(outputs, op.avals))
    varying = {name: varying_dims(name, t.shape) for name, t in types.items()}
    # Positions in a sequence need consecutive rows. Batch entries may come in any order.
    ordered = {d for name, t in types.items() for d in dims_of(name, t.ndim) if isinstance(d, str)}

    def factors_of(dims: dict[str, Any]) -> Factors:
        ins, outs = ([dims[name] for name in group] for group in (given, outputs))
        return Factors(ins, outs, whole=("d", "e"), ring=("t", "s"), ordered=ordered)

    def factors(offer: Offer) -> Factors:
        described = factors_of(varying).describe(operands, offer.layouts)
        named = {
            name: x._replace(label=f"the {name.replace('_', ' ')}")
            for name, x in zip(given, described)
        }
        op.align(_ungrouped_heads(named["query"], named["key"]), offer)
        agreed = op.align(list(named.values()), offer)
        on_ring = "t" in agreed and "s" in agreed and set(agreed["t"].axes) & set(agreed["s"].axes)
        # One mesh axis cannot split both sequences of a bias, so it stays with its queries.
        return factors_of(
            {
                name: _with_all_keys(name, dims, agreed.get("s"))
                if on_ring and "t" in dims
                else dims
                for name, dims in varying.items()
            }
        )

    def compute(at: Blocks, *padded: Any) -> list[Any]:
        layouts = dict(zip([*given, *outputs], [*at.operands, *at.results]))
        results = sharded.run(dict(zip(given, padded)), outputs, layouts, types, options)
        return [results[name] for name in outputs]

    def place(offer: Offer) -> Placement:
        at, layouts = usual.place(offer), dict(zip(given, offer.layouts))
        found = zip(outputs, at.restored or at.results)
        restored = [_like_primal(x, layouts.get(name.removeprefix("d_"))) for name, x in found]
        return at._replace(restored=None if restored == at.results else restored)

    usual = Description(op, operands, factors, compute)
    return op.node(operands, place, usual.created_dims(), terms=usual.terms(), rigid=True).results


def _like_primal(derivative: Layout, primal: Layout | None) -> Layout:
    """Gives a derivative back the splits that its primal had to give up."""
    if primal is None or primal.sharded.keys() <= derivative.sharded.keys():
        return derivative
    return primal.contiguous().with_partial(None).adding(derivative.sharded)
