"""Static slices, pads, joins and reversals.

Their results get boundaries that leave the rows where they are. For an ``x`` that is split as
(5, 0, 9, 3), ``x[1:]`` is split as (4, 0, 9, 3), and nothing travels.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.local import rows_from, shifted
from jshard.exchange.window import assemble, moved, pieced
from jshard.layout import Compound, Partition
from jshard.layout.derived import ceil_div, end_to_end, mapped, settled
from jshard.layout.partition import Run
from jshard.layout.symbols import is_symbolic
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Link
from jshard.plan.graph import Value
from jshard.rules.history import is_plus_zero, made_by
from jshard.rules.lax import joined, rolls, run_time
from jshard.rules.table import resized_dims, rule, tile_across

# They only move rows, and do so in the same way in every layer that has the same params.
_moving = functools.partial(apply, passing=pending.jointly(), by_params=True, moves_rows=True)


def linked(ndim: int, links: Sequence[Link], scalars: int = 0) -> Factors:
    """The factors of one operand whose dim ``d`` is ``("old", d)`` where a link changes it."""
    changed = {link.target for link in links}
    old = [("old", d) if d in changed else d for d in range(ndim)]
    return Factors([old, *[()] * scalars], [range(ndim)], links=links)


def slice_of_zeros(op: Op, x: Value) -> list[Value] | None:
    """Zeros made anew, if ``x`` is zeros in no stated layout, as gradients start from."""
    unstated = all(p.is_dynamic for p in x.forward.sharded.values())
    if not (unstated and is_plus_zero(op.graph, x)):
        return None
    return op.expand(lambda: jnp.zeros(op.shape, x.dtype))


@rule("slice", tile_across(resized_dims))
def _slice(op: Op, x: Value) -> list[Value]:
    if found := slice_of_zeros(op, x) or joined.part(op, x):
        return found
    if (dim := run_time.changed_dim(x.shape, op.shape)) is not None:
        return run_time.slice_(op, x, dim)
    starts, strides = op.params["start_indices"], op.params["strides"] or (1,) * x.ndim
    cut = [d for d in range(x.ndim) if op.shape[d] != x.shape[d]]

    def link(d: int) -> Link:
        return Link(
            [("old", d)],
            d,
            lambda p: mapped(p, op.shape[d], lambda row: ceil_div(row - starts[d], strides[d])),
            lambda _, p: mapped(p, x.shape[d], lambda row: starts[d] + row * strides[d]),
        )

    def compute(at: Blocks, padded: jax.Array) -> jax.Array:
        split = {d: p for d, p in at.results[0].sharded.items() if d in cut}

        def take(block: jax.Array) -> jax.Array:
            ranges = [slice(None)] * x.ndim
            for d in cut:
                ranges[d] = slice(starts[d], op.params["limit_indices"][d], strides[d])
            for d, new in split.items():
                old, ranges[d] = at.operands[0].sharded[d], slice(None, None, strides[d])
                # A slice moves rows only if `fold_conversions` has given it other layouts.
                stays = not isinstance(old, Compound) and new.same_boundaries(link(d).forward(old))
                if not stays and strides[d] == 1:
                    block = moved(block, d, old, new, starts[d])
                    continue
                firsts = [starts[d] + a * strides[d] - b for a, b in zip(new.offsets, old.offsets)]
                used = [first for first, size in zip(firsts, new.sizes) if size] or [0]
                shifts = [first if size else used[0] for first, size in zip(firsts, new.sizes)]
                block = shifted(block, d, shifts, old.axes, (new.capacity - 1) * strides[d] + 1)
            return lax.slice(block, *zip(*(r.indices(n) for r, n in zip(ranges, block.shape))))

        return (at.local if split else at.spmd)(take, padded)

    if not cut:
        return [x]
    if len(cut) == 1 and strides[cut[0]] == 1 and (found := rolls.slice_of_update(op, x, cut[0])):
        return found
    factors, dense = linked(x.ndim, [link(d) for d in cut]), all(strides[d] == 1 for d in cut)
    return _moving(op, [x], factors, compute, moves_rows=dense, takes_compounds=dense)


@rule("split")
def _split(op: Op, x: Value) -> list[Value]:
    axis, bounds = op.params["axis"], list(itertools.accumulate(op.params["sizes"], initial=0))
    cuts = list(itertools.pairwise(bounds))
    return op.expand(lambda x: [lax.slice_in_dim(x, *cut, axis=axis) for cut in cuts], x)


@rule("unstack")
def _unstack(op: Op, x: Value) -> list[Value]:
    axis, rows = op.params["axis"], range(len(op.avals))
    return op.expand(lambda x: [lax.index_in_dim(x, i, axis, keepdims=False) for i in rows], x)


@rule("tile")
def _tile(op: Op, x: Value) -> list[Value]:
    def tile(x: jax.Array) -> jax.Array:
        for dim, count in enumerate(op.params["reps"]):
            if count != 1:
                before, (length, *after) = x.shape[:dim], x.shape[dim:]
                copies = jnp.broadcast_to(jnp.expand_dims(x, dim), (*before, count, length, *after))
                x = copies.reshape(*before, count * length, *after)
        return x

    return op.expand(tile, x)


def padding_link(source: Any, target: Any, old: int, new: int, low: int, step: int = 1) -> Link:
    """The link under which row ``r`` of ``old`` rows becomes row ``low + r * step`` of ``new``."""
    return Link(
        [source],
        target,
        lambda p: settled(new, [p], mapped(p, new, lambda row: low + row * step), growth=step),
        lambda _, p: mapped(p, old, lambda row: ceil_div(row - low, step)),
    )


@rule("pad", tile_across(rolls.padded_dims))
def _pad(op: Op, x: Value, fill: Value) -> list[Value]:
    config, padded_dims = op.params["padding_config"], rolls.padded_dims(op)
    for dim in (d for d in padded_dims if is_symbolic(x.shape[d]) or is_symbolic(op.shape[d])):
        return run_time.pad(op, x, fill, dim)

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        split = {d: p for d, p in at.results[0].sharded.items() if d in padded_dims}

        def pad(block: jax.Array, fill: jax.Array) -> jax.Array:
            for d, new in split.items():
                low, _, interior = config[d]
                block = _spread(block, d, at.operands[0].sharded[d], new, low, interior + 1, fill)
            rest = [(0, 0, 0) if d in split else config[d] for d in range(x.ndim)]
            return lax.pad(block, fill, rest)

        return (at.local if split else at.spmd)(pad, *padded)

    links = [
        padding_link(("old", d), d, x.shape[d], op.shape[d], config[d][0], config[d][2] + 1)
        for d in padded_dims
    ]
    dense = not any(gap for _, _, gap in config)
    return _moving(op, [x, fill], linked(x.ndim, links, 1), compute, takes_compounds=dense)


def _spread(
    block: jax.Array, dim: int, old: Partition, new: Partition, low: int, step: int, fill: Any
) -> jax.Array:
    """Moves each row ``r`` to row ``low + r * step`` of ``new``."""
    if step == 1:
        return moved(block, dim, old, new, -low, fill)
    gaps = [(0, step - 1, step - 1) if d == dim else (0, 0, 0) for d in range(block.ndim)]
    block, wanted = lax.pad(block, fill, gaps), []
    for lo, hi in new.intervals:
        # From true row to true row, so that nothing travels for the sake of a gap.
        first, last = ceil_div(lo - low, step) * step, (hi - 1 - low) // step * step
        wanted.append([(first + low - lo, first, max(last + 1 - first, 0))])
    held = old.derive([size * step for size in old.sizes], old.capacity * step)
    return assemble([(block, held, wanted)], dim, new, fill)


@rule("concatenate", tile_across("dimension"))
def _concatenate(op: Op, *operands: Value) -> list[Value]:
    dim = int(op.params["dimension"])
    pieces = [x for x in operands if x.shape[dim] != 0] or [operands[0]]
    if len(pieces) == 1:
        return pieces
    lengths = [x.shape[dim] for x in pieces]
    if any(map(is_symbolic, lengths)):
        return run_time.concatenate(op, pieces, dim)
    if in_place := joined.vectors(op, operands, dim):
        return in_place
    # A roll joins two slices of one sharded array, and takes their rows from it in one exchange.
    # Pieces that are split differently have to move first, and their whole sources should not.
    others = {x.forward.declared().with_partitions({dim: None}) for x in pieces if x.forward.axes}
    alike = len(others) == len({x.forward.spec for x in pieces if x.forward.axes}) == 1
    taken: dict[tuple[Value, int], list[Run]] = {}
    for x, start in zip(pieces, itertools.accumulate(lengths, initial=0)):
        source, first = _before_slicing(op, x, dim) if alike else (x, 0)
        # A source that is whole so far may be split later, for one place in the result.
        use = 0 if dim in source.forward.sharded else start
        taken.setdefault((source, use), []).append((start, first, x.shape[dim]))
    params = {"dimension": dim, "runs": tuple(map(tuple, taken.values()))}
    return _join(dataclasses.replace(op, params=params), [source for source, _ in taken])


def _before_slicing(op: Op, x: Value, dim: int) -> tuple[Value, int]:
    """The array of which ``x`` is some rows of a sharded ``dim``, and the first of those."""
    if x.node and (made := made_by(x, "slice")) and x not in op.graph.deferred:
        cut, (source,), _ = made
        held = source.forward.partitions[dim]
        in_order = isinstance(held, Partition) and max(cut.params["strides"] or [1]) == 1
        if in_order and x.node.moves_rows and resized_dims(cut, source) == [dim]:
            return source, cut.params["start_indices"][dim]
    return x, 0


def _join(op: Op, sources: Sequence[Value]) -> list[Value]:
    """Joins runs of rows. The params are not the primitive's: `pieced` describes the ``runs``."""
    dim, runs, dims = op.params["dimension"], op.params["runs"], range(len(op.shape))
    pieces = sorted((*run, i) for i, own in enumerate(runs) for run in own)

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        new = at.results[0].partitions[dim]

        def join(*blocks: jax.Array) -> jax.Array:
            if new is None:
                cuts = [rows_from(blocks[i], dim, first, count) for _, first, count, i in pieces]
                return lax.concatenate(cuts, dim)
            held = [layout.sharded[dim] for layout in at.operands]
            return pieced(list(zip(blocks, held, runs)), dim, new)

        return (at.local if new else at.spmd)(join, *padded)

    def forward(*held: Partition | None) -> Partition:
        parts = [(p := held[i]) and _cut(p, first, count) for _, first, count, i in pieces]
        return end_to_end([count for _, _, count, _ in pieces], parts)

    def backward(i: int, p: Partition) -> Partition:
        start, first, _ = runs[i][0]
        return _cut(p, start - first, sources[i].shape[dim])

    link = Link([("old", i) for i in range(len(sources))], dim, forward, backward)
    names = [[source if d == dim else d for d in dims] for source in link.sources]
    factors = Factors(names, [dims], links=[link])
    return _moving(op, sources, factors, compute, keeps_zeros=True, takes_compounds=True)


def _cut(p: Partition, first: int, count: int) -> Partition:
    """How ``p`` splits ``count`` rows from its row ``first`` on."""
    return p if (first, count) == (0, p.length) else mapped(p, count, lambda row: row - first)


@rule("rev", tile_across("dimensions"))
def _reverse(op: Op, x: Value) -> list[Value]:
    dims = list(map(int, op.params["dimensions"]))
    for dim in (d for d in dims if is_symbolic(x.shape[d])):
        return run_time.reverse(op, x, dims, dim)

    def compute(at: Blocks, padded: jax.Array) -> jax.Array:
        split = {d: p for d, p in at.results[0].sharded.items() if d in dims}

        def reverse(block: jax.Array) -> jax.Array:
            for d, p in split.items():
                # The mirrored rows go to the end of the block, which the reversal puts first.
                wanted = [[(p.capacity - b + a, p.length - b, b - a)] for a, b in p.intervals]
                block = assemble([(block, at.operands[0].sharded[d], wanted)], d, p)
            return op.bind(block)

        return (at.local if split else at.spmd)(reverse, padded)

    links = [Link([("old", d)], d, lambda p: p.derive(p.sizes), lambda _, p: p) for d in dims]
    return _moving(op, [x], linked(x.ndim, links), compute)
