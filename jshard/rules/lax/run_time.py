"""Slices, pads and joins along a dim whose length is run-time data.

Each is made of `window`s and masks. A length that is no input's, such as ``n - 1`` or ``n + m``,
has balanced sizes wherever it turns up, so ``x[1:]`` and ``x[:-1]`` are aligned.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.errors import RunTimeSizeError
from jshard.exchange.local import on_shards
from jshard.exchange.reorder import is_consecutive, reorder
from jshard.exchange.scope import true_length
from jshard.layout import Compound, Layout, Partition
from jshard.layout.symbols import Length, is_symbolic
from jshard.plan.describe import Analysis, Op
from jshard.plan.factors import Factors
from jshard.plan.graph import LARGE, Offer, Placement, Shape, Value, computing


class Windows(Analysis):
    """The source and the first row of each window that is a plain range of rows."""

    def __init__(self) -> None:
        # By the window, its dim, and the mesh axes of that dim in the source.
        self.cut_from: dict[tuple[Value, int, tuple[str, ...]], tuple[Value, Value]] = {}


def changed_dim(old: Shape, new: Shape) -> int | None:
    """The first dim whose length changes, and is run-time data before or after."""
    pairs = enumerate(zip(old, new))
    return next((d for d, (a, b) in pairs if a != b and (is_symbolic(a) or is_symbolic(b))), None)


def _partition(op: Op, length: Length) -> Partition:
    if not (partition := op.graph.lengths.partition_of(length)):
        raise RunTimeSizeError(f"No argument has the sizes on which the length {length} depends.")
    return partition


def split(op: Op, x: Value, dim: int) -> Value:
    """``x``, split along ``dim`` if its length is run-time data, though a shape alone made it."""
    if x.forward.partitions[dim] or not is_symbolic(x.shape[dim]):
        return x
    partition = _partition(op, x.shape[dim])

    def place(offer: Offer) -> Placement:
        layout = _beside(offer, dim, partition, offer.layouts[0].sharded).adding({dim: partition})
        return computing([layout], [layout], lambda a: a)

    return op.giving(x.aval).node([x], place).results[0]


def _beside(offer: Offer, dim: int, partition: Partition, split: Mapping[Any, Partition]) -> Layout:
    """The layout of the other dims, which leave ``dim`` the mesh axes of ``partition``."""
    given = offer.layouts[0]
    layout = Layout(given.mesh, [None] * len(given.partitions)).adding({dim: partition})
    if set(given.partial).isdisjoint(partition.axes):
        layout = layout.with_partial(given.partial)
    return layout.adding(split).adding(offer.preferences[0]).with_partitions({dim: None})


def window(
    op: Op, x: Value, dim: int, length: Length, start: Value | Length, *into: Value, stride: int = 1
) -> Value:
    """``length`` rows of ``x`` from row ``start`` on, in steps of ``stride``.

    Those that it lacks are arbitrary, or else those of the one array ``into``.
    """
    if not isinstance(start, Value):
        (start,) = op.expand(lambda first=start: jnp.asarray(first, np.int32))
    x, scalar = split(op, x, dim), op.graph.whole(0)
    count, known, firsts = x.shape[dim], op.graph.analysis(Windows).cut_from, list[Value]()
    new = _partition(op, length if is_symbolic(length) else count)
    new = new if is_symbolic(length) else new.balanced(length)
    # A window of a window, as in a roll, takes its rows straight from the first source.
    if (x, dim, new.axes) in known:
        x, *firsts = known[x, dim, new.axes]
        (start,) = op.expand(lax.add, start, *firsts)

    names = [None if d == dim else d for d in range(x.ndim)]
    operands = [x, *into, start, *firsts]
    factors = Factors([names if y.ndim else () for y in operands], [names])

    def place(offer: Offer) -> Placement:
        agreed = op.align(factors.describe(operands, offer.layouts), offer)
        held, others = offer.layouts[0].partitions[dim], _beside(offer, dim, new, agreed)
        # Interleaved rows are put in order first, so that several windows share that exchange.
        in_order = not isinstance(held, Compound) or (stride == 1 and is_consecutive(held))
        if held and (not in_order or held.axes != new.axes):
            held = _partition(op, x.shape[dim]) if held.is_dynamic else new.balanced(held.length)
        if held and held.axes != new.axes:
            raise RunTimeSizeError(
                f"It would move rows from mesh axes {held.axes} to {new.axes}. Split the arrays "
                "over the same mesh axes."
            )
        need, out = others.with_partitions({dim: held}), others.with_partitions({dim: new})

        def local(block: jax.Array, *rest: jax.Array) -> jax.Array:
            old, (start, *first) = rest[: len(into)], rest[len(into) :]
            within = (first[0], first[0] + jnp.int32(true_length(count))) if first else None
            return reorder(block, dim, held, new, start, *old, stride=stride, within=within)

        needs = [need, *[out] * len(into), *[scalar] * (1 + len(firsts))]
        return computing(needs, [out], lambda *padded: on_shards(local, needs, out)(*padded))

    created_dims = x.created_dims.intersection(*(y.created_dims for y in into)) - {dim}
    aval = x.aval.update(shape=(*x.shape[:dim], length, *x.shape[dim + 1 :]))
    (y,) = op.giving(aval).node(operands, place, [created_dims]).results
    if stride == 1 and not into and (source := x.forward.partitions[dim]):
        known[y, dim, source.axes] = x, start
    return y


def _rows(like: jax.Array, dim: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, like.shape, dim)


def _take(
    x: jax.Array, dim: int, length: Length, row: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    return jnp.take(x, row(lax.iota(np.int32, length)), dim, mode="clip")


def whole_and_padded(op: Op, x: Value) -> Value:
    """``x`` on every device, with arbitrary rows up to the most that each length may be."""
    for dim in (d for d, n in enumerate(x.shape) if is_symbolic(n)):
        x = window(op, x, dim, _partition(op, x.shape[dim]).padded_length, 0)
    whole = op.graph.whole(x.ndim)
    # A few rows go to every device with static sizes too, and that is no gather.
    at = computing([whole], [whole], lambda a: a, may_gather=x.size < LARGE)
    return op.giving(x.aval).node([x], lambda _: at).results[0]


def slice_(op: Op, x: Value, dim: int) -> list[Value]:
    """``lax.slice``, which changes the run-time ``dim``."""
    starts, limits = list(op.params["start_indices"]), list(op.params["limit_indices"])
    strides, length = list(op.params["strides"] or (1,) * x.ndim), op.shape[dim]
    start, stride = starts[dim], strides[dim]
    starts[dim], limits[dim], strides[dim] = 0, length, 1
    if 0 in op.shape:
        return op.expand(lambda: jnp.zeros(op.shape, x.dtype))
    if is_symbolic(stride):
        (y,) = op.expand(lambda x: _take(x, dim, length, lambda row: start + row * stride), x)
    elif stride == 1:
        cut = lambda x: lax.dynamic_slice_in_dim(x, jnp.asarray(start, np.int32), length, dim)
        (y,) = op.expand(cut, x)
    else:
        y = window(op, x, dim, length, start, stride=stride)
    return op.expand(lambda y: lax.slice(y, starts, limits, strides), y)


def clamped(start: jax.Array, most: Any) -> jax.Array:
    """The ``start`` of a dynamic slice as an int32 from 0 to ``most``, as XLA would clamp it."""
    narrow = jnp.clip(start, 0, min(jnp.iinfo(start.dtype).max, 2**31 - 1)).astype(np.int32)
    return jnp.minimum(narrow, jnp.asarray(most, np.int32))


def dynamic_slice(op: Op, x: Value, starts: Sequence[Value], dim: int) -> list[Value]:
    """``lax.dynamic_slice``, which changes the run-time ``dim``."""
    (start,) = op.expand(lambda at: clamped(at, x.shape[dim] - op.shape[dim]), starts[dim])
    rest = lambda x, *starts: lax.dynamic_slice(x, starts, op.shape, allow_negative_indices=False)
    return op.expand(rest, window(op, x, dim, op.shape[dim], start), *starts)


def dynamic_update(
    op: Op, x: Value, update: Value, starts: Sequence[Value], dim: int
) -> list[Value]:
    """``lax.dynamic_update_slice``, whose update is shorter along the run-time ``dim``."""
    (back,) = op.expand(lambda at: -clamped(at, x.shape[dim] - update.shape[dim]), starts[dim])
    shape = (*update.shape[:dim], x.shape[dim], *update.shape[dim + 1 :])
    cut = lambda x, *starts: lax.dynamic_slice(x, starts, shape, allow_negative_indices=False)
    patch = window(op, update, dim, x.shape[dim], back, *op.expand(cut, x, *starts))
    if shape == x.shape:
        return [patch]
    write = lambda x, y, *at: lax.dynamic_update_slice(x, y, at, allow_negative_indices=False)
    return op.expand(write, x, patch, *starts)


def pad(op: Op, x: Value, fill: Value, dim: int) -> list[Value]:
    """``lax.pad`` along the run-time ``dim``, and then along the others."""
    config = list(op.params["padding_config"])
    (low, _, gap), count, length = config[dim], x.shape[dim], op.shape[dim]
    config[dim] = (0, 0, 0)
    if 0 in x.shape or 0 in op.shape:
        return op.expand(lambda fill: jnp.broadcast_to(fill, op.shape), fill)
    if gap == 0:
        spread = window(op, x, dim, length, -low)
    else:
        (spread,) = op.expand(lambda x: _take(x, dim, length, lambda r: (r - low) // (gap + 1)), x)

    def masked(spread: jax.Array, fill: jax.Array) -> jax.Array:
        row, rest = jnp.divmod(_rows(spread, dim) - low, gap + 1)
        true = (row >= 0) & (row < count) & (rest == 0)
        y = lax.select(true, spread, jnp.broadcast_to(fill, spread.shape))
        return lax.pad(y, fill, config) if any(n != 0 for own in config for n in own) else y

    return op.expand(masked, spread, fill)


def concatenate(op: Op, pieces: Sequence[Value], dim: int) -> list[Value]:
    """``lax.concatenate`` along a ``dim`` that has run-time length in some of ``pieces``."""
    starts = list(itertools.accumulate((x.shape[dim] for x in pieces), initial=0))
    length = op.shape[dim]
    if not is_symbolic(length):
        raise RunTimeSizeError(f"Pieces of run-time length add up to the fixed length {length}.")
    joined: list[Value] = []
    for x, start in zip(pieces, starts):
        joined = [window(op, x, dim, length, -start, *joined)]
    return joined


def reverse(op: Op, x: Value, dims: Sequence[int], dim: int) -> list[Value]:
    """``lax.rev`` along ``dims``, of which ``dim`` has run-time length."""
    length, others = x.shape[dim], [d for d in dims if d != dim]
    y = window(op, x, dim, length, length - 1, stride=-1)
    return op.expand(lambda y: lax.rev(y, others), y) if others else [y]
