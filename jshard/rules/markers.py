"""The layouts and checks that a user states inside a program."""

from __future__ import annotations

from jshard.array.alignment import Operand, align_factors, check_meshes, with_broadcasting
from jshard.errors import RunTimeSizeError
from jshard.layout import Layout
from jshard.layout.request import aligned_layout, restated
from jshard.rules.op import Op, rule
from jshard.rules.value import Value


def _last_dims(x: Value, rank: int) -> tuple[Layout, tuple[int, ...]]:
    """The layout and shape that the user's code saw, without the leading dims of any vmap."""
    lead = x.ndim - rank
    return Layout(x.layout.mesh, x.layout.partitions[lead:]), x.shape[lead:]


def _with_lead(x: Value, last: Layout) -> Layout:
    lead = x.ndim - len(last.partitions)
    layout = Layout(x.layout.mesh, (None,) * lead + last.partitions, last.partial)
    return layout.adding(dict(enumerate(x.layout.partitions[:lead])))


@rule("jshard_state", any_order=True)
def _state(op: Op, x: Value, like: Value | None = None) -> list[Value]:
    wish, ranks = op.params["wish"], op.params["ranks"]
    old, shape = _last_dims(x, ranks[0])
    if like is not None:
        theirs, their_shape = _last_dims(op.contiguous(like), ranks[1])
        # A plain array has no boundaries to take.
        new = aligned_layout(old, shape, theirs, their_shape) if theirs.sharded else old
    elif wish == "whole":
        new = op.planner.whole(ranks[0])
    else:
        sharding, sizes, by_dim = wish
        wanted = restated(old.contiguous(), shape, sharding, dict(sizes) if by_dim else sizes)
        new = wanted.layout
        check_meshes([("the arguments", old), ("the sharding", new)], op.site)
        for dim in wanted.run_time_sizes:
            raise RunTimeSizeError(
                f"Inside jshard.jit, dim {dim} has the fixed length {shape[dim]}, so it cannot "
                f"become {new.sharded[dim].name!r}. Shard with jshard.Dynamic before the call."
            )
        op.planner.declare(new, shape)
    return [x.moved(_with_lead(x, new), op.site, may_gather=True, final=True)]


@rule("jshard_follow", any_order=True)
def _follow(op: Op, tangent: Value, new: Value, old: Value) -> list[Value]:
    """Gives a tangent the partitions of ``new``. Elsewhere it is left as it is, and yields."""
    rank = op.params["rank"]
    ours, _ = _last_dims(tangent, rank)
    layout, _ = _last_dims(op.contiguous(new), rank)
    layout = layout.adding({d: p.descending_from(p) for d, p in ours.sharded.items()})
    return [tangent.moved(_with_lead(tangent, layout), op.site, may_gather=True)]


@rule("jshard_check", any_order=True)
def _check(op: Op, *operands: Value) -> list[Value]:
    described = [
        Operand(label, x.shape, x.layout, (None,) * (x.ndim - len(factors)) + factors)
        for x, label, factors in zip(operands, op.params["labels"], op.params["factors"])
    ]
    site = op.site.renamed(op.params["op"])
    align_factors(with_broadcasting(described, site), site)
    return []
