"""Pooling and its derivatives, and the halos that convolution fetches in the same way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jshard.exchange.local import fill_block, on_shards, shifted
from jshard.exchange.reduce import identity
from jshard.exchange.window import Window, fetch, fold
from jshard.layout import Layout, Partition
from jshard.layout.sliding import Reach, Sliding
from jshard.rules import pending
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors, Link
from jshard.rules.fallback import gather_and_bind
from jshard.rules.op import Op, rule
from jshard.rules.slices import ordered
from jshard.rules.value import Value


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


@rule("reduce_window_sum reduce_window_max reduce_window_min", any_order=True)
@rule("reduce_window select_and_gather_add", any_order=True)
def _pool(op: Op, *operands: Value) -> list[Value]:
    count = len(op.avals) if op.name == "reduce_window" else len(operands)
    arrays, inits, passing = operands[:count], operands[count:], None
    if not all(x.known for x in inits):
        return gather_and_bind(op, *operands)
    if op.name == "select_and_gather_add":
        fills = [0, _loser(op, arrays[1])]
    elif inits:
        fills = [op.planner.constant(x).item() for x in inits]
    else:
        kind = op.name.removeprefix("reduce_window_")
        fills = [identity(kind, arrays[0].dtype)]
        passing = pending.jointly(arrays, pending.LINEAR if kind == "sum" else [kind])
    slidings = _slidings(op, arrays[0].shape, op.shape)
    rows, steps, links = _names(len(op.shape), slidings)

    def compute(at: Placement, *padded: jax.Array) -> Any:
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
    operands = (*(ordered(op, x, list(slidings)) for x in arrays), *inits)
    return apply(op, operands, factors, compute, passing=passing, any_order=True)


@rule("select_and_scatter_add", any_order=True)
def _pool_gradient(op: Op, cotangent: Value, x: Value) -> list[Value]:
    slidings = _slidings(op, x.shape, cotangent.shape)
    rows, steps, links = _names(x.ndim, slidings)

    def compute(at: Placement, cotangents: jax.Array, padded: jax.Array) -> jax.Array:
        reaches = _reaches(slidings, at.operands[0])
        padded, layout = with_halos(padded, at.operands[1], reaches, _loser(op, x))

        def scatter(cotangents: jax.Array, block: jax.Array) -> jax.Array:
            cotangents = fill_block(cotangents, at.operands[0])
            return op.bind(cotangents, block, padding=_padding(op, reaches))

        padded = on_shards(scatter, [at.operands[0], layout], layout)(cotangents, padded)
        for d, reach in reaches.items():
            padded, layout = fold(padded, layout, d, _window(reach), at.results[0].sharded[d])
        return padded

    operands = [ordered(op, y, list(slidings)) for y in (cotangent, x)]
    return apply(op, operands, Factors([steps, rows], [rows], links=links), compute, any_order=True)
