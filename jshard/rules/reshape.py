"""Reshapes, which move rows only where the boundaries cut through a new row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.convert import convert, reshape_blocks
from jshard.layout import Layout, Partition
from jshard.layout.merged import merge
from jshard.layout.reshaping import Group, groups, unmerge
from jshard.rules.op import Op, rule
from jshard.rules.value import Need, Step, Value


def _flat(shape: Sequence[Any], partitions: Sequence[Partition | None], dims: range) -> Any:
    return merge([(shape[d], partitions[d]) for d in dims])


def _groups(x: Value, shape: Sequence[Any]) -> list[Group]:
    """The groups, with a dim of length 1 joined to the copies that `jnp.repeat` made of it."""
    found: list[Group] = []
    for old, new in groups(x.shape, shape):
        unsplit = not any(x.layout.partitions[d] for d in old)
        if found and not found[-1][1] and old and new and unsplit and old[0] in x.born:
            old = range(found.pop()[0].start, old.stop)
        found.append((old, new))
    return found


@rule("reshape", any_order=True)
def _reshape(op: Op, x: Value) -> list[Value]:
    shape, order = op.shape, op.params["dimensions"]
    if order is not None:
        return op.expand(lambda x: lax.transpose(x, order).reshape(shape), x)
    if 0 in shape:
        return op.expand(lambda: jnp.zeros(shape, x.dtype))
    pairs = _groups(x, shape)
    # A sharded dim of length 1 that vanishes, or lies inside a merge, is sent to all its devices.
    lone = [d for old, new in pairs for d in (old[1:] if new else old) if x.shape[d] == 1]
    source = x.layout.with_partitions(dict.fromkeys(lone)) if x.layout.sharded else x.layout
    partitions: list[Partition | None] = []
    for old, new in pairs:
        flat = _flat(x.shape, source.partitions, old)
        partitions += unmerge(flat, shape[new.start : new.stop]) if flat else [None] * len(new)
    group_of = {d: (old, new) for old, new in pairs for d in new}

    def needed(final: Sequence[Partition | None], old: range, new: range) -> Sequence[Any]:
        """The operand's partitions in a group, given the result's."""
        own = source.partitions[old.start : old.stop]
        flat = _flat(shape, final, new)
        return own if any(own) or not flat else unmerge(flat, x.shape[old.start : old.stop])

    def adopts(dim: int, partition: Partition) -> bool:
        old, new = group_of[dim]
        if not old or any(source.partitions[d] for d in old):
            return False
        if set(partition.axes) & set(x.layout.axes):
            return False
        final = [partition if d == dim else None for d in range(len(shape))]
        ours = merge(list(zip(x.shape[old.start : old.stop], needed(final, old, new))))
        return x.born.issuperset(old) or bool(
            ours and ours.same_boundaries(_flat(shape, final, new))
        )

    def step(final: Layout) -> Step:
        mesh, partial = final.mesh, final.partial
        before = [p for pair in pairs for p in needed(final.partitions, *pair)]
        given = Layout(mesh, before, partial).declared()
        flats = [
            Layout(mesh, [_flat(s, ps, pair[side]) for pair in pairs], partial).declared()
            for side, (s, ps) in enumerate([(x.shape, before), (shape, final.partitions)])
        ]
        lengths = [math.prod(shape[d] for d in new) for _, new in pairs]

        def compute(padded: jax.Array) -> jax.Array:
            if all(
                len(old) == len(new) == 1 or not p
                for (old, new), p in zip(pairs, flats[0].partitions)
            ):
                return op.bind(padded, new_sizes=final.padded_shape(shape))
            if flats[0] == flats[1]:
                return reshape_blocks(padded, given, final, shape)
            moved = convert(reshape_blocks(padded, given, flats[0], lengths), *flats)
            return reshape_blocks(moved, flats[1], final, shape)

        return Step([Need(x, given)], compute, keeps_zeros=flats[0] == flats[1])

    layout = Layout(source.mesh, partitions, source.partial)
    born = frozenset(d for d, (old, _) in group_of.items() if x.born.issuperset(old))
    return [Value(op.avals[0], layout, step, op.site, adopts=adopts, born=born, known=x.known)]
