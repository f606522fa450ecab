"""Joins arrays with every row left on its device, and takes such a join apart again.

``ravel_pytree`` joins the flattened leaves of a state into one vector, which a solver works on and
then splits. With consecutive rows on each shard, the first devices would get the first leaf, and
nearly every row would move both ways. So each device joins its own blocks, which gives a `Joined`
layout, and the split takes them apart where they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax import lax

from jshard.exchange.local import on_shards
from jshard.layout import DimLayout, Layout
from jshard.layout.compound import Joined
from jshard.layout.derived import fair_capacity
from jshard.plan.describe import Analysis, Op
from jshard.plan.graph import LARGE, Offer, Placement, Value, computing
from jshard.plan.lineage import is_backward


class Vectors(Analysis):
    """The joins of vectors that a program takes apart, by the lengths of their pieces."""

    def __init__(self) -> None:
        # Each with whether that split belongs to a backward pass.
        self.splits: frozenset[tuple[tuple[int, ...], bool]] = frozenset()
        self.layouts: dict[tuple[int, ...], Joined] = {}


def vectors(op: Op, operands: Sequence[Value], dim: int) -> list[Value] | None:
    """A join of vectors, if the program has a split that undoes it and it would move most rows.

    Stacks of such vectors, as of a trajectory, are joined in the same way.
    """
    known, lengths = op.graph.analysis(Vectors), tuple(x.shape[dim] for x in operands)
    # The split in the gradient of a join is no reason.
    is_split = bool({(lengths, False), (lengths, is_backward(op.site))} & known.splits)
    is_undone = is_split if len(op.shape) == 1 else lengths in known.layouts
    if not is_undone or len(set(operands)) == 1:
        return None
    pieces = [x for x in operands if x.shape[dim]]
    held = [p for x in pieces if (p := x.forward.partitions[dim])]
    others = (x.forward.with_partitions({dim: None}).axes for x in pieces)
    if not held or any(p.is_dynamic for p in held) or any(others):
        return None
    # All joins of these lengths are alike, so that a solver's state and its change are aligned.
    layout = known.layouts.get(lengths) or _first_layout(pieces, held)
    if not (layout and all(set(p.axes) <= set(layout.axes) for p in held)):
        return None
    known.layouts[lengths] = layout
    return join(op, pieces, dim, layout, op.graph.whole(len(op.shape)))


def _first_layout(pieces: Sequence[Value], held: Sequence[DimLayout]) -> Joined | None:
    model = max(held, key=lambda p: (p.shards, p.length))
    alike = [p for p in held if p.axes == model.axes]

    def layout_of(x: Value) -> DimLayout:
        own = x.forward.partitions[0]
        fitting = [p for p in (own, *alike) if p in alike and p and p.length == x.size]
        if own or (fitting and x.size >= LARGE):
            return fitting[0] if fitting else model.balanced(x.size)
        # From one shard, a plain piece can go back to all devices without a gather.
        return model.derive([x.size, *[0] * (model.shards - 1)])

    layout = Joined([p.descending_from(p) for p in map(layout_of, pieces)])
    # A block has room for the largest part of each piece, wherever that lies.
    fits = layout.capacity <= 1.5 * fair_capacity(layout) + 8
    return layout if fits and sum(p.capacity < p.length for p in layout.parts) > 1 else None


def join(op: Op, pieces: Sequence[Value], dim: int, layout: Joined, rest: Layout) -> list[Value]:
    """The ``pieces`` in that layout of ``dim``, with the other dims as in ``rest``."""
    blocks = lambda *blocks: lax.concatenate(blocks, dim)
    return _on_blocks(op, pieces, dim, layout.parts, layout, rest, blocks)


def part(op: Op, x: Value) -> list[Value] | None:
    """The result of a slice, if that is one piece of such a join."""
    cut = [d for d in range(x.ndim) if op.shape[d] != x.shape[d]]
    if len(cut) != 1 or not isinstance(whole := x.forward.partitions[cut[0]], Joined):
        return None
    (dim,), first = cut, op.params["start_indices"][cut[0]]
    own = whole.part(first, op.params["limit_indices"][dim])
    if not own or own.length != op.shape[dim]:
        return None
    start = next(row for row, begins, _ in whole.places() if begins == first)
    take = lambda block: lax.slice_in_dim(block, start, start + own.capacity, axis=dim)
    rest = x.forward.with_partitions({dim: None}).with_partial(None)
    return _on_blocks(op, [x], dim, [whole], own.descending_from(own), rest, take)


def _on_blocks(
    op: Op,
    operands: Sequence[Value],
    dim: int,
    given: Sequence[DimLayout],
    made: DimLayout,
    rest: Layout,
    fn: Callable[..., jax.Array],
) -> list[Value]:
    """Applies ``fn`` to blocks that have the ``given`` partitions of ``dim``, and ``rest``."""

    def place(offer: Offer) -> Placement:
        result = rest.with_partitions({dim: made})
        for more in (*(layout.sharded for layout in offer.layouts), *offer.preferences):
            usable = {d: p for d, p in more.items() if offer.banned.isdisjoint(p.axes)}
            result = result.adding(usable)
        needs = [result.with_partitions({dim: p}) for p in given]
        return computing(needs, [result], lambda *padded: on_shards(fn, needs, result)(*padded))

    return op.node(operands, place, rigid=True).results
