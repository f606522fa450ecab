"""Pooling and its derivatives, and the halos that convolution fetches in the same way."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import fill_block, local_mask, local_rows, on_shards, shifted, where_rows
from jshard.exchange.reduce import all_reduce, identity
from jshard.exchange.window import Window, assemble, fetch, fold
from jshard.layout import Layout, Partition
from jshard.layout.sliding import Reach, Sliding
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Link
from jshard.plan.graph import Value
from jshard.rules.fallback import gather_and_bind
from jshard.rules.table import rule

_FEW_STEPS = 3
_WINDOW = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")


def sliding_link(rows: Any, steps: Any, sliding: Sliding) -> Link:
    """The link from the factor that a window slides over to that of its steps."""
    return Link([rows], steps, sliding.steps_of, lambda _, p: sliding.rows_of(p))


def _window(reach: Reach) -> Window:
    return Window(reach.intervals, reach.width, starts=reach.starts)


def with_halos(
    padded: jax.Array, layout: Layout, reaches: Mapping[int, Reach], fill: Any
) -> tuple[jax.Array, Layout]:
    """The rows that each shard reads along each dim of ``reaches``, corners included."""
    for dim, reach in sorted(reaches.items()):
        padded, layout = fetch(padded, layout, dim, _window(reach), fill)
    return padded, layout


def own_steps(block: jax.Array, dim: int, reach: Reach, steps: Partition) -> jax.Array:
    """Inside `on_shards`: drops the steps that a shard took only to be in phase."""
    return shifted(block, dim, reach.skips, steps.axes, steps.capacity)


def _slidings(op: Op, rows: Sequence[Any], steps: Sequence[Any]) -> dict[int, Sliding]:
    """The window of each dim along which it is more than a pointwise one."""
    params, ones = op.params, (1,) * len(rows)
    gaps, dilations = params.get("window_dilation", ones), params.get("base_dilation", ones)
    every = {
        d: Sliding(
            rows[d],
            steps[d],
            (params["window_dimensions"][d] - 1) * gaps[d] + 1,
            params["window_strides"][d],
            params["padding"][d][0],
            dilations[d],
        )
        for d in range(len(rows))
    }
    return {d: sliding for d, sliding in every.items() if not sliding.is_pointwise}


def _names(ndim: int, slidings: Mapping[int, Sliding]) -> tuple[list[Any], range, list[Link]]:
    rows = [("rows", d) if d in slidings else d for d in range(ndim)]
    return rows, range(ndim), [sliding_link(rows[d], d, s) for d, s in slidings.items()]


def _reaches(slidings: Mapping[int, Sliding], steps: Layout) -> dict[int, Reach]:
    return {d: slidings[d].reach(p) for d, p in steps.sharded.items() if d in slidings}


def _padding(op: Op, reaches: Mapping[int, Reach]) -> tuple[tuple[int, int], ...]:
    own = enumerate(op.params["padding"])
    return tuple(reaches[d].padding if d in reaches else edges for d, edges in own)


def _loser(op: Op, x: Value) -> Any:
    """The value that a window never selects."""
    return identity("max" if op.params["select_prim"] is lax.ge_p else "min", x.dtype)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
@rule("reduce_window select_and_gather_add")
def _pool(op: Op, *operands: Value) -> list[Value]:
    count = len(op.avals) if op.name == "reduce_window" else len(operands)
    arrays, inits, kind = operands[:count], operands[count:], None
    if not all(x.known for x in inits):
        return gather_and_bind(op, *operands)
    if op.name == "select_and_gather_add":
        fills = [0, _loser(op, arrays[1])]
    elif inits:
        fills = [op.graph.contents(x).item() for x in inits]
    else:
        kind = op.name.removeprefix("reduce_window_")
        fills = [identity(kind, arrays[0].dtype)]
    passing = pending.jointly(pending.LINEAR if kind == "sum" else [kind]) if kind else []
    slidings = _slidings(op, arrays[0].shape, op.shape)
    rows, steps, links = _names(len(op.shape), slidings)

    def compute(at: Blocks, *padded: jax.Array) -> Any:
        held = at.operands[0].sharded
        if kind and any(_spans(s, held[d]) for d, s in slidings.items() if d in held):
            return at.local(functools.partial(_reduce_windows, at, slidings, kind), *padded)
        reaches = _reaches(slidings, at.results[0])

        def pool(*blocks: jax.Array) -> Any:
            out = op.bind(*blocks, padding=_padding(op, reaches))
            for d, reach in reaches.items():
                split = at.results[0].sharded[d]
                out = jax.tree.map(lambda y, d=d, r=reach, p=split: own_steps(y, d, r, p), out)
            return out

        halos = [with_halos(x, lay, reaches, f) for x, lay, f in zip(padded, at.operands, fills)]
        blocks, layouts = zip(*halos, *list(zip(padded, at.operands))[count:])
        return at.local(pool, *blocks, layouts=layouts)

    factors = Factors([rows] * count + [()] * len(inits), [steps] * len(op.avals), links=links)
    return apply(op, operands, factors, compute, passing=passing)


def _touched(sliding: Sliding, rows: Partition) -> int:
    """How many steps of the window can meet one shard's rows."""
    return min(
        sliding.steps,
        ((rows.capacity - 1) * sliding.dilation + sliding.span - 1) // sliding.stride + 1,
    )


def _spans(sliding: Sliding, rows: Partition) -> bool:
    """Whether a window is so wide and takes so few steps that it is better seen as a reduction."""
    few = _touched(sliding, rows) <= _FEW_STEPS
    return few and sliding.span > max(rows.capacity, 1) * sliding.dilation


def _reduce_windows(
    at: Blocks, slidings: Mapping[int, Sliding], kind: str, block: jax.Array
) -> jax.Array:
    """Each shard reduces its own part of every window, one dim after another, with no halo."""
    op, fill = at.op, identity(kind, block.dtype)
    gaps = op.params["window_dilation"]
    wide = {
        d: p for d, p in at.operands[0].sharded.items() if d in slidings and _spans(slidings[d], p)
    }
    for d, rows in wide.items():
        sliding, count = slidings[d], _touched(slidings[d], rows)
        places = local_rows(rows) * sliding.dilation + sliding.low
        first = jnp.clip((places[0] - sliding.span) // sliding.stride + 1, 0, sliding.steps - count)
        parts = []
        for i in range(count):
            place = places - (first + i) * sliding.stride
            inside = (
                local_mask(rows) & (place >= 0) & (place < sliding.span) & (place % gaps[d] == 0)
            )
            parts.append(getattr(lax, f"reduce_{kind}")(where_rows(inside, d, block, fill), (d,)))
        shape = [sliding.steps if e == d else n for e, n in enumerate(block.shape)]
        block = lax.dynamic_update_slice_in_dim(
            lax.full(shape, np.asarray(fill, block.dtype)), jnp.stack(parts, d), first, d
        )
    rest = {d: sliding for d, sliding in slidings.items() if d not in wide}
    reaches = _reaches(rest, at.results[0])
    for d, reach in reaches.items():
        held, window = at.operands[0].sharded[d], _window(reach)
        block = assemble(
            [(block, held, window.wanted(held.length))], d, window.partition(held.axes), fill
        )
    done = {
        name: [1 if d in wide else n for d, n in enumerate(op.params[name])] for name in _WINDOW
    }
    padding = tuple((0, 0) if d in wide else edges for d, edges in enumerate(_padding(op, reaches)))
    block = op.bind(block, padding=padding, **{name: tuple(n) for name, n in done.items()})
    block = all_reduce(block, [a for p in wide.values() for a in p.axes], kind)
    for d, steps in at.results[0].sharded.items():
        if d in reaches:
            block = own_steps(block, d, reaches[d], steps)
        elif d in wide:
            block = shifted(block, d, steps.offsets, steps.axes, steps.capacity)
    return block


def _to_first_extreme(op: Op, dims: Sequence[int], cotangent: jax.Array, x: jax.Array) -> jax.Array:
    """The gradient of one window over all of ``dims``: the first extreme gets it."""
    extreme = jnp.max if op.params["select_prim"] is lax.ge_p else jnp.min
    chosen = x == extreme(x, dims, keepdims=True)
    for dim in dims:
        rows = lax.broadcasted_iota(np.int32, x.shape, dim)
        chosen &= rows == jnp.where(chosen, rows, x.shape[dim]).min(dims, keepdims=True)
    return jnp.where(chosen, cotangent, 0)


@rule("select_and_scatter_add")
def _pool_gradient(op: Op, cotangent: Value, x: Value) -> list[Value]:
    slidings = _slidings(op, x.shape, cotangent.shape)
    if slidings and all((s.steps, s.span, s.low) == (1, s.length, 0) for s in slidings.values()):
        return op.expand(functools.partial(_to_first_extreme, op, tuple(slidings)), cotangent, x)
    rows, steps, links = _names(x.ndim, slidings)

    def compute(at: Blocks, cotangents: jax.Array, padded: jax.Array) -> jax.Array:
        reaches = _reaches(slidings, at.operands[0])
        padded, layout = with_halos(padded, at.operands[1], reaches, _loser(op, x))

        def scatter(cotangents: jax.Array, block: jax.Array) -> jax.Array:
            cotangents = fill_block(cotangents, at.operands[0])
            return op.bind(cotangents, block, padding=_padding(op, reaches))

        padded = on_shards(scatter, [at.operands[0], layout], layout)(cotangents, padded)
        for d, reach in reaches.items():
            padded, layout = fold(padded, layout, d, _window(reach), at.results[0].sharded[d])
        return padded

    return apply(op, [cotangent, x], Factors([steps, rows], [rows], links=links), compute)
