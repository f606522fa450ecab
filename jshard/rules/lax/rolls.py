"""Rolls and their gradients, which JAX writes in terms of arrays that need never be made.

``jnp.roll(x, shift)`` is a dynamic slice of ``concatenate([x, x])``, and its gradient adds the two
halves of some zeros with an update. Under ``vmap`` those are a gather and a scatter. An array of
twice the length has other boundaries, so making it would move nearly every row. The rules of those
primitives first try the functions here, which take the rows straight from ``x``.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import rows_from
from jshard.exchange.reorder import reorder
from jshard.exchange.ring import repeat
from jshard.layout.derived import settled
from jshard.layout.symbols import is_symbolic
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.points import as_int32
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Link
from jshard.plan.graph import LARGE, Equation, Offer, Placement, Shape, Value, converting, elements
from jshard.rules.history import is_plus_zero, made_by, number_in, operands_of
from jshard.rules.lax import run_time

# So many windows with constant starts each get an exchange of their own, which moves just a halo.
# A lattice in three dims has 27 directions.
_MOST_UNROLLED = 32


def known_starts(op: Op, starts: Sequence[Value], long: Shape, short: Shape) -> dict[int, int]:
    """The clamped start of each dim that is cut, where it depends on constants alone."""
    return {
        d: min(max(int(op.graph.contents(start)), 0), long[d] - short[d])
        for d, start in enumerate(starts)
        if start.known and isinstance(long[d] - short[d], int) and long[d] != short[d]
    }


def _pieces(x: Value, dim: int) -> tuple[Sequence[Value], list[int], Sequence[Value]]:
    """If ``x`` is joined or padded along ``dim`` alone: its arrays, their offsets, and any fill."""
    if pad := made_by(x, "pad"):
        config, padded = pad.op.params["padding_config"], pad.operands
        if not any(any(edges[2:] if d == dim else edges) for d, edges in enumerate(config)):
            return padded[:1], [config[dim][0]], padded[1:]
    pieces = [y for y in operands_of(x, "concatenate") if y.shape[dim] != x.shape[dim]]
    return pieces, list(itertools.accumulate((y.shape[dim] for y in pieces), initial=0)), ()


def static_roll(op: Op, x: Value, dim: int, start: int) -> list[Value] | None:
    """A slice across the seam of two sharded arrays of its own length, from the end of one and the
    start of the other."""
    (pieces, _, fill), length = _pieces(x, dim), op.shape[dim]
    if fill or [y.shape[dim] for y in pieces] != [length] * 2 or dim not in x.forward.sharded:
        return None
    if start in (0, length):
        # Like any slice, the result yields to the boundaries of what it meets.
        def place(offer: Offer) -> Placement:
            given = offer.layouts[0]
            p = given.partitions[dim]
            return converting(given.with_partitions({dim: p and p.descending_from(p)}))

        return op.node([pieces[start // length]], place).results
    part = functools.partial(lax.slice_in_dim, axis=dim)
    join = lambda a, b: lax.concatenate([part(a, start, length), part(b, 0, start)], dim)
    return op.expand(join, *pieces)


def slice_of_pieces(op: Op, x: Value, start: Value, dim: int) -> list[Value] | None:
    """A long slice of a join or a pad, as a roll is, straight from the arrays that make it up.

    A vector ``start`` has an entry for each of the first dim.
    """
    (pieces, offsets, fill), length = _pieces(x, dim), op.shape[dim]
    held = [y.forward.spec == x.forward.spec and y.forward.partitions[dim] for y in pieces]
    if not (pieces and all(p and p.length > 0 and p.capacity < length for p in held)):
        if not start.ndim:
            return None
        pieces, offsets, fill = [x], [0], ()
    (first,) = op.expand(lambda at: run_time.clamped(at, x.shape[dim] - length), start)
    return shifted(op, dim, first, pieces, offsets, *fill)


def shifted(
    op: Op, dim: int, first: Value, pieces: Sequence[Value], offsets: Sequence[int], *fill: Value
) -> list[Value]:
    """The rows from ``first`` on of ``pieces`` that lie at ``offsets``, with ``fill`` or zeros
    between. If ``first`` is a vector, the entries of the first dim take turns."""
    count, dims = len(pieces), range(len(op.shape))

    def compute(at: Blocks, *padded: jax.Array) -> jax.Array:
        result, shape = at.results[0], at.results[0].block_shape(op.shape)
        new, batch = result.partitions[dim], result.partitions[0] if first.ndim else None

        def take(start: jax.Array, blocks: Sequence[jax.Array], *fill: jax.Array) -> jax.Array:
            own = (1, *shape[1:]) if first.ndim else shape
            out = lax.full(own, fill[0] if fill else 0, blocks[0].dtype)
            for block, layout, offset in zip(blocks, at.operands[1:], offsets):
                old, axes = layout.partitions[dim], batch.axes if batch else ()
                out = reorder(block, dim, old, new, start - offset, out, in_step=axes)
            return out

        def local(starts: jax.Array, *rest: jax.Array) -> jax.Array:
            def entry(k: jax.Array, out: jax.Array) -> jax.Array:
                start, *blocks = (rows_from(y, 0, k, 1) for y in (starts, *rest[:count]))
                taken = take(start[0], blocks, *rest[count:])
                return lax.dynamic_update_slice_in_dim(out, taken, k, 0)

            if not first.ndim:
                return take(starts, rest[:count], *rest[count:])
            return repeat(len(starts), entry, jnp.zeros(shape, rest[0].dtype))

        return at.local(local, *padded)

    sources, length = [("old", i) for i in range(count)], op.shape[dim]
    link = Link(sources, dim, lambda *ps: settled(length, [*filter(None, ps)]), lambda *_: None)
    names = [[source if d == dim else d for d in dims] for source in sources]
    factors = Factors([dims[: first.ndim], *names, *[()] * len(fill)], [dims], links=[link])
    passing = pending.jointly(among=range(1, len(factors.operands)))
    return apply(op, [first, *pieces, *fill], factors, compute, passing=passing)


def is_long(access: Access, operands: Sequence[Value]) -> bool:
    """Whether the windows of a gather or a scatter are as long as a shard of some dim."""
    x, _, *updates = operands
    held = {d: x.forward.partitions[d] for d in access.windows}
    if updates and not x.forward.axes:
        held = {d: updates[0].forward.partitions[v] for d, v in access.windows.items()}
    static = not any(map(is_symbolic, (*x.shape, *access.values)))
    return static and any(p and p.capacity <= access.width(d) < x.shape[d] for d, p in held.items())


def shifted_dim(op: Op, access: Access, operands: Sequence[Value]) -> int | None:
    """The dim along which each entry of a batch has one long window, if they are best `shifted`.

    That takes a turn for each entry, which pays only for large ones.
    """
    x, indices, *_ = operands
    in_order = (access.batch, access.windows) == ({0: 0}, {d: d for d in range(1, x.ndim)})
    if not (in_order and indices.ndim == 2 and len(access.indexed) == 1):
        return None
    large = (
        elements(access.values[1:]) >= LARGE * op.graph.mesh.size and x.size < 2**30 * x.shape[0]
    )
    usable = large and is_long(access, operands) and not _by_window(access, operands)
    return access.indexed[0] if usable and access.indexed[0] in access.columns else None


def first_rows(access: Access, indices: jax.Array, dim: int) -> jax.Array:
    """The row of each update that a scatter of such windows puts in row 0, or one past its end."""
    starts = {d: as_int32(indices[:, column]) for d, column in access.columns.items()}
    kept = {d: jnp.clip(at, 0, access.shape[d] - access.width(d)) for d, at in starts.items()}
    fits = jnp.stack([kept[d] == starts[d] for d in starts]).all(0) | (not access.drops)
    return jnp.where(fits, -kept[dim], np.int32(access.width(dim)))


def _by_window(access: Access, operands: Sequence[Value]) -> Callable[..., jax.Array] | None:
    """For a few long windows at constant starts: a map over the first dim of the indices.

    That takes a function, the dim along which to join its results or ``None`` to add them, and
    pairs of an array and the dim to map over. The function sees those dims with length 1.
    """
    x, indices, *updates = operands
    if len(access.index_dims) != 1 or not is_long(access, operands):
        return None
    mapped = [(indices, 0), *((x, d) for d in access.batch)]
    mapped += [(y, access.index_dims[0]) for y in updates]
    count, is_split = indices.shape[0], any(y.forward.partitions[d] for y, d in mapped)
    if is_split or not indices.known or count > _MOST_UNROLLED:
        return None

    def each(
        fn: Callable[..., jax.Array], out: int | None, *given: tuple[jax.Array, int]
    ) -> jax.Array:
        found = [fn(*(lax.index_in_dim(y, k, d) for y, d in given)) for k in range(count)]
        return functools.reduce(lax.add, found) if out is None else lax.concatenate(found, out)

    return each


def windows_of_pieces(op: Op, access: Access, x: Value, indices: Value) -> list[Value] | None:
    """A gather of long windows, each straight from the arrays that ``x`` joins, if it is a join."""
    if not (each := _by_window(access, [x, indices])):
        return None
    join = made_by(x, "concatenate")
    join = join if join and join.op.params["dimension"] not in access.batch else None

    def gather(indices: jax.Array, *pieces: jax.Array) -> jax.Array:
        def window(start: jax.Array, *entries: jax.Array) -> jax.Array:
            own = entries or pieces
            return op.bind(join.op.bind(*own) if join else own[0], start)

        batched = ((y, d) for d in access.batch for y in pieces)
        return each(window, access.index_dims[0], (indices, 0), *batched)

    return op.expand(gather, indices, *(join.operands if join else [x]))


def updates_by_window(op: Op, access: Access, *operands: Value) -> list[Value] | None:
    """A scatter of long windows that each have their own entry of a batch."""
    if not (access.batch and (each := _by_window(access, operands))):
        return None
    dims = (*access.batch, 0, *access.index_dims)
    (y,) = op.expand(lambda *arrays: each(op.bind, dims[0], *zip(arrays, dims)), *operands)
    # To `slice_of_update` it is still the scatter that made it.
    y.equation = Equation(op, operands, 0)
    return [y]


def slice_of_update(op: Op, x: Value, dim: int) -> list[Value] | None:
    """Half of some zeros with a sharded update of half their length, straight from the update."""
    made = made_by(x, "dynamic_update_slice", "scatter-add")
    first, length = op.params["start_indices"][dim], op.shape[dim]
    if not made or x in op.graph.deferred or x.shape[dim] != 2 * length or length >= 2**29:
        return None
    zeros, update, *starts = made.operands
    if not is_plus_zero(op.graph, zeros):
        return None
    if made.op.name == "scatter-add":
        return _slice_of_windows(op, made.op, made.operands, dim)
    if update.shape != op.shape or dim not in update.forward.sharded:
        return None

    def padded(update: jax.Array, low: int, high: int) -> jax.Array:
        edges = [(low, high, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
        return lax.pad(update, jnp.zeros((), x.dtype), edges)

    def take(update: jax.Array, start: jax.Array) -> jax.Array:
        at, wide = first + length - run_time.clamped(start, length), padded(update, length, length)
        return lax.dynamic_slice_in_dim(wide, at, length, dim, allow_negative_indices=False)

    if known := known_starts(op, starts, x.shape, update.shape):
        shift = known[dim] - first
        return op.expand(lambda update: padded(update, shift, -shift), update)
    return op.expand(take, update, starts[dim])


def _slice_of_windows(
    op: Op, scatter: Op, operands: Sequence[Value], dim: int
) -> list[Value] | None:
    """The same for a sum of several such updates, or a batch of them."""
    (x, indices, updates), params = operands, scatter.params
    access = Access.of(params["dimension_numbers"], params["mode"], x.shape, updates.shape)
    alike = access.indexed == (dim,) and access.width(dim) == op.shape[dim]
    first, shape = op.params["start_indices"][dim], list(x.shape)
    if not alike or indices.shape[0] == 1:
        return None
    if shifted_dim(op, access, operands) == dim:
        (rows,) = op.expand(lambda indices: first_rows(access, indices, dim) + first, indices)
        return shifted(op, dim, rows, [updates], [0])
    if not (each := _by_window(access, operands)):
        return None
    for d in access.batch:
        shape[d] = 1

    def window(start: jax.Array, update: jax.Array) -> jax.Array:
        written = scatter.bind(jnp.zeros(shape, x.dtype), start, update)
        return lax.slice_in_dim(written, first, first + op.shape[dim], axis=dim)

    def halves(indices: jax.Array, updates: jax.Array) -> jax.Array:
        given = (indices, 0), (updates, access.index_dims[0])
        return each(window, next(iter(access.batch), None), *given)

    return op.expand(halves, indices, updates)


def padded_dims(op: Op, *_: Value) -> list[int]:
    """The dims that a ``pad`` changes."""
    return [d for d, edges in enumerate(op.params["padding_config"]) if any(n != 0 for n in edges)]


def pads_as_join(op: Op, a: Value, b: Value) -> list[Value] | None:
    """For a sum of two arrays that zeros pad to either end of a sharded dim: their concatenation.

    That is how JAX writes the gradient of a roll. As a sum, one term would have to move to the
    other's boundaries, zeros and all.
    """
    pieces, ends = [], []
    for y in (a, b):
        pad = made_by(y, "pad")
        if not (pad and y.forward.sharded and number_in(op.graph, pad.operands[1]) == 0):
            return None
        pieces.append(pad.operands[0])
        ends.append({d: tuple(pad.op.params["padding_config"][d]) for d in padded_dims(pad.op)})
    for dim in a.forward.sharded if not any(map(is_symbolic, op.shape)) else ():
        # A sum of cotangents moves misaligned operands, and a concatenation refuses them.
        if len({y.forward.with_partitions({dim: None}).declared() for y in (a, b)}) > 1:
            continue
        for (first, second), (before, after) in [(pieces, ends), (pieces[::-1], ends[::-1])]:
            m, n = first.shape[dim], second.shape[dim]
            if (before, after) == ({dim: (0, n, 0)}, {dim: (m, 0, 0)}):
                return op.expand(lambda *xs, dim=dim: lax.concatenate(xs, dim), first, second)
    return None
