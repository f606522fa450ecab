"""Reshapes, which move rows only where the boundaries cut through a new row.

If 12 rows are split as (6, 6), ``x.reshape(4, 3)`` has the sizes (2, 2) and moves nothing. If they
are split as (7, 5), one row first goes to the second shard.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.convert import convert, reshape_blocks
from jshard.layout import DimLayout, Layout, Partition
from jshard.layout.compound import Joined, merge
from jshard.layout.derived import largest_shift
from jshard.layout.reshaping import Group, capped, groups, unmerge
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import MOST_DRIFT, Analysis, Op
from jshard.plan.graph import Need, Offer, Placement, Shape, Step, Value
from jshard.plan.lineage import is_backward
from jshard.rules.history import before_reshaping
from jshard.rules.lax import run_time
from jshard.rules.table import TileForm, rule


class Reshapes(Analysis):
    """The layouts of the arrays that the forward pass has reshaped, by the two shapes.

    The backward pass undoes those reshapes from the last to the first.
    """

    def __init__(self) -> None:
        self.before: dict[tuple[Shape, Shape], list[Layout]] = collections.defaultdict(list)


def _flat(shape: Sequence[Any], partitions: Sequence[DimLayout | None], dims: range) -> Any:
    return merge([(shape[d], partitions[d]) for d in dims])


def _groups(x: Value, shape: Sequence[Any]) -> list[Group]:
    """The groups, with a dim of length 1 joined to the copies that `jnp.repeat` made of it."""
    found: list[Group] = []
    for old, new in groups(x.shape, shape):
        unsplit = not any(x.forward.partitions[d] for d in old)
        if found and not found[-1][1] and old and new and unsplit and old[0] in x.created_dims:
            old = range(found.pop()[0].start, old.stop)
        found.append((old, new))
    return found


def _tile(op: Op, x: Value) -> TileForm | None:
    """A reshape leaves a dim alone if it keeps its length, and that of all before it."""
    if op.params["dimensions"] is not None:
        return None
    old, new = (
        [None if n == 1 else (math.prod(shape[:d]), n) for d, n in enumerate(shape)]
        for shape in (x.shape, op.shape)
    )
    return TileForm(
        [[p if p in new else None for p in old]], [p if p in old else None for p in new]
    )


@rule("reshape", _tile)
def _reshape(op: Op, x: Value) -> list[Value]:
    shape, order = op.shape, op.params["dimensions"]
    if order is not None:
        return op.expand(lambda x: lax.transpose(x, order).reshape(shape), x)
    source = before_reshaping(x)
    if source is not x and source.forward.sharded and source not in op.graph.deferred:
        # The shape in between may be one that splits badly.
        return _reshape(op, source)
    if 0 in shape:
        return op.expand(lambda: jnp.zeros(shape, x.dtype))
    if found := capped(x.shape, shape):
        # The program checks that the sample has so many rows.
        dim, length, most = found
        fixed = [most if is_symbolic(n) else n for n in shape]
        if any(map(is_symbolic, x.shape)):
            return op.expand(lambda x: x.reshape(shape), run_time.window(op, x, dim, most, 0))
        (y,) = op.expand(lambda x: x.reshape(fixed), x)
        return [run_time.window(op, y, dim, length, 0)]
    pairs = _groups(x, shape)
    # A sharded dim of length 1 that vanishes, or lies inside a merge, is sent to all its devices.
    lone = [d for old, new in pairs for d in (old[1:] if new else old) if x.shape[d] == 1]
    group_of = {d: (old, new) for old, new in pairs for d in new}
    kept = {old[0] for old, new in pairs if len(old) == len(new) == 1}

    def parts(flat: DimLayout, lengths: Sequence[Any]) -> list[DimLayout | None]:
        return unmerge(flat, lengths, op.graph.mesh, op.graph.lengths.declared)

    earlier, undone = op.graph.analysis(Reshapes).before, None
    if not is_backward(op.site):
        earlier[x.shape, shape].append(x.forward)
    elif earlier[shape, x.shape]:
        undone = earlier[shape, x.shape].pop()

    def place(offer: Offer) -> Placement:
        (given,) = offer.layouts
        source = given.with_partitions(dict.fromkeys(lone)) if given.sharded else given
        joined = {d: p for d, p in source.sharded.items() if isinstance(p, Joined)}
        source = source.with_partitions({d: joined[d].balanced() for d in joined.keys() - kept})
        partitions: list[DimLayout | None] = []
        for old, new in pairs:
            flat = _flat(x.shape, source.partitions, old)
            cut = parts(flat, shape[new.start : new.stop]) if flat else [None] * len(new)
            # The rows of a gradient that move anyway go to where the forward pass had them.
            if undone and flat and not flat.same_boundaries(merge([*zip(shape[new.start :], cut)])):
                cut = list(map(_if_close, undone.partitions[new.start :], cut))
            partitions += cut
        preferences = {
            dim: p
            for dim, p in offer.preferences[0].items()
            if (old := group_of[dim][0]) and not any(source.partitions[d] for d in old)
            if set(p.axes).isdisjoint(given.axes) and (old[0] in kept or not isinstance(p, Joined))
        }
        final = Layout(given.mesh, partitions, given.partial).adding(preferences)
        before: list[DimLayout | None] = []
        for old, new in pairs:
            own, flat = source.partitions[old.start : old.stop], _flat(shape, final.partitions, new)
            # A dim that is only cut up is needed with its boundaries between the new rows.
            stays = any(own) and not (len(own) == 1 and type(own[0]) is type(flat) is Partition)
            before += own if stays or not flat else parts(flat, x.shape[old.start : old.stop])
        need = Layout(given.mesh, before, given.partial)
        return Placement([need], [final], functools.partial(_step, op, pairs, need, final))

    created_dims = frozenset(
        d for d, (old, _) in group_of.items() if x.created_dims.issuperset(old)
    )
    return op.node([x], place, [created_dims]).results


def _if_close(wanted: DimLayout | None, own: DimLayout | None) -> DimLayout | None:
    if not (isinstance(wanted, Partition) and isinstance(own, Partition)) or own.is_dynamic:
        return own
    alike = wanted.axes == own.axes and not wanted.is_dynamic and wanted.capacity <= own.capacity
    return (
        wanted.descending_from(own) if alike and largest_shift(wanted, own) <= MOST_DRIFT else own
    )


def _step(
    op: Op, pairs: Sequence[Group], given: Layout, final: Layout, operands: Sequence[Value]
) -> Step:
    (x,), shape, given, final = operands, op.shape, given.declared(), final.declared()
    flats = [
        Layout(
            on.mesh, [_flat(s, on.partitions, pair[side]) for pair in pairs], on.partial
        ).declared()
        for side, (s, on) in enumerate([(x.shape, given), (shape, final)])
    ]
    lengths = [math.prod(shape[d] for d in new) for _, new in pairs]

    def compute(padded: jax.Array) -> jax.Array:
        if flats[0] != flats[1]:
            moved = convert(reshape_blocks(padded, given, flats[0], lengths), flats[0], flats[1])
            return reshape_blocks(moved, flats[1], final, shape)
        split = (pair for pair, p in zip(pairs, flats[0].partitions) if p)
        if all(len(old) == len(new) == 1 for old, new in split):
            return op.bind(padded, new_sizes=final.padded_shape(shape))
        return reshape_blocks(padded, given, final, shape)

    signature = ("reshape", x.shape, shape, tuple(pairs), given, final) if final.sharded else None
    return Step([Need(x, given)], compute, flats[0] == flats[1], signature=signature)
