"""Slices and updates whose start is an array.

A window of at most one block, as in ``lax.dynamic_slice_in_dim(x, i, 1)``, is sent to every device.
A longer one, as in a roll, stays split, and only the rows that change owner move.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_offset, rows_from
from jshard.exchange.ragged import broadcast_rows, rows_at
from jshard.exchange.reorder import reorder
from jshard.exchange.scope import true_length
from jshard.exchange.window import moved
from jshard.layout import Partition
from jshard.layout.derived import settled
from jshard.layout.symbols import is_symbolic
from jshard.ops.platforms import apart_from_its_target
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Link
from jshard.plan.graph import Shape, Value
from jshard.rules.lax import rolls, run_time
from jshard.rules.lax.slices import linked, padding_link, slice_of_zeros
from jshard.rules.table import resized_dims, rule, tile_across


def _long_run_time_dim(long: Shape, short: Shape) -> int | None:
    """A run-time dim along which the window has several rows. One is sent to all shards."""
    return run_time.changed_dim([1 if n == 1 else m for m, n in zip(long, short)], short)


@rule("dynamic_slice", tile_across(resized_dims))
def _dynamic_slice(op: Op, x: Value, *starts: Value) -> list[Value]:
    if zeros := slice_of_zeros(op, x):
        return zeros
    sizes = op.shape
    cut = [d for d in range(x.ndim) if sizes[d] != x.shape[d]]
    if (dim := _long_run_time_dim(x.shape, sizes)) is not None:
        return run_time.dynamic_slice(op, x, starts, dim)
    if known := rolls.known_starts(op, starts, x.shape, sizes):
        if len(cut) == 1 and (rolled := rolls.static_roll(op, x, cut[0], known[cut[0]])):
            return rolled

        def static_first(x: jax.Array, *starts: jax.Array) -> jax.Array:
            for d, start in known.items():
                x = lax.slice_in_dim(x, start, start + sizes[d], axis=d)
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

        return op.expand(static_first, x, *starts)
    fits = all(not is_symbolic(x.shape[d]) and x.shape[d] < 2**31 for d in cut)
    if len(cut) == 1 and fits and (joined := rolls.slice_of_pieces(op, x, starts[cut[0]], cut[0])):
        return joined

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        def take(block: jax.Array, *starts: jax.Array) -> jax.Array:
            # Whole dims first, since that makes what travels smaller.
            for d in sorted(cut, key=lambda d: d in at.operands[0].sharded):
                old, new = at.operands[0].partitions[d], at.results[0].partitions[d]
                start = run_time.clamped(starts[d], true_length(x.shape[d] - sizes[d]))
                if old and new and sizes[d] > old.capacity:
                    block = reorder(block, d, old, new, start)
                    continue
                if old:
                    block = broadcast_rows(block, d, old, start, sizes[d])
                else:
                    block = rows_from(block, d, start, sizes[d])
                if new:
                    block = rows_at(block, d, local_offset(new), new.capacity)
            return block

        return at.local(take, *padded)

    if not cut:
        return [x]
    links = [
        Link([("old", d)], d, lambda p, n=sizes[d]: settled(n, [p]), lambda *_: None) for d in cut
    ]
    factors = linked(x.ndim, links, len(starts))
    passing = pending.jointly(among=[0])
    return apply(op, [x, *starts], factors, compute, passing=passing, by_params=True)


@rule("dynamic_update_slice", tile_across(lambda op, _, update, *__: resized_dims(op, update)))
def _dynamic_update(op: Op, x: Value, update: Value, *starts: Value) -> list[Value]:
    sizes, dims = update.shape, range(x.ndim)
    cut = [d for d in dims if sizes[d] != x.shape[d]]
    if 0 in sizes:
        return [x]
    if (dim := _long_run_time_dim(x.shape, sizes)) is not None:
        return run_time.dynamic_update(op, x, update, starts, dim)
    known = rolls.known_starts(op, starts, x.shape, sizes)

    def link(d: int) -> Link:
        def backward(_: int, p: Partition) -> Partition | None:
            return p.balanced(sizes[d]) if sizes[d] > p.capacity else None

        def forward(p: Partition) -> Partition:
            named = is_symbolic(x.shape[d]) and op.graph.lengths.partition_of(x.shape[d])
            return named or settled(x.shape[d], [p])

        if d in known:
            return padding_link(("update", d), d, sizes[d], x.shape[d], known[d])
        return Link([("update", d)], d, forward, backward)

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        def write(block: jax.Array, patch: jax.Array, *starts: jax.Array) -> jax.Array:
            patch = apart_from_its_target(patch)
            places, masks = [jnp.int32(0)] * x.ndim, {}
            for d in cut:
                own, held = at.results[0].partitions[d], at.operands[1].partitions[d]
                places[d] = start = run_time.clamped(starts[d], true_length(x.shape[d] - sizes[d]))
                if own is None:
                    continue
                if held and (d in known or sizes[d] > own.capacity):
                    if d in known:
                        patch = moved(patch, d, held, own, -known[d])
                    elif cut == [d]:
                        return reorder(patch, d, held, own, -start, into=block)
                    else:
                        patch = reorder(patch, d, held, own, -start)
                    places[d] = jnp.int32(0)
                    first = local_offset(own) - start
                else:
                    rows = min(sizes[d], own.capacity)
                    places[d] = jnp.clip(start - local_offset(own), 0, own.capacity - rows)
                    first = local_offset(own) + places[d] - start
                    whole = broadcast_rows(patch, d, held, 0, sizes[d]) if held else patch
                    patch = rows_at(whole, d, first, rows)
                row = first + lax.broadcasted_iota(np.int32, (patch.shape[d],), 0)
                masks[d] = (row >= 0) & (row < sizes[d])
            old = lax.dynamic_slice(block, places, patch.shape)
            for d, mask in masks.items():
                patch = lax.select(lax.broadcast_in_dim(mask, patch.shape, (d,)), patch, old)
            return lax.dynamic_update_slice(block, patch, places)

        return at.local(write, *padded)

    names = [("update", d) if d in cut else d for d in dims]
    factors = Factors([dims, names, *[()] * len(starts)], [dims], links=[link(d) for d in cut])
    operands = [x, update, *starts]
    op = dataclasses.replace(op, params={"known": tuple(known.items())})
    passing = pending.jointly(among=[0, 1])
    return apply(op, operands, factors, compute, passing=passing, by_params=True)
