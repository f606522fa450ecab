"""Samples of gathers and scatters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard import ops
from jshard.array import ShardArray
from jshard.exchange.routing import route
from jshard.validation.sample import FLOAT, PRODUCT, VARIANT, Sample, floats, indices

_ROWS, _ANY = indices("table"), indices("table", beyond=3)
_SCATTER = "table columns, points, points columns"
_POINTS = {"points": 7}


def _gather(fn: Any, label: str, dims: str = "table columns, points", **options: Any) -> Sample:
    options = {"args": [FLOAT, _ANY], "effort": VARIANT, "focus": "table points", **options}
    return Sample("gather", fn, dims, label=label, lengths=_POINTS, **options)


def _scatter(op: str, fn: Any, label: str = "", **options: Any) -> Sample:
    options = {"args": [FLOAT, _ANY, FLOAT], **options}
    return Sample(op, fn, _SCATTER, label=label, lengths=_POINTS, **options)


def _at(method: str) -> Any:
    return lambda x, i, updates: getattr(x.at[i], method)(updates)


def _routed(table: Any, rows: Any, *others: Any) -> Any:
    """Gives the indices a route, if the mesh axes of the table split them too."""
    into, own = (isinstance(x, ShardArray) and x.layout.partitions[0] for x in (table, rows))
    if into and own and set(into.axes) <= set(own.axes):
        rows = route(rows, into=table, ghost_capacity=8)
    return table, rows, *others


def _routed_inside(table: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(table, route(rows, into=table, ghost_capacity=2), 0, fill_value=7)


def _messages(x: jax.Array, near: jax.Array) -> jax.Array:
    """Its rows are wide enough for the gather, the products and the scatter to be streamed."""
    return x.at[near].add((rows := x[near]) * jnp.tanh(rows.mean(-1, keepdims=True)) / 64)


_ROUTED: dict[str, Any] = {"prepare": _routed, "focus": "table points", "effort": VARIANT}

SAMPLES = [
    _gather(ops.take, "routed", args=[FLOAT, _ROWS], **_ROUTED),
    _scatter("scatter-max", ops.scatter_max, "routed", args=[FLOAT, _ROWS, FLOAT], **_ROUTED),
    _scatter("scatter", ops.scatter_update, "routed", args=[FLOAT, _ROWS, FLOAT], **_ROUTED),
    Sample(
        "jshard_route",
        _routed_inside,
        "table columns, points",
        [FLOAT, _ANY],
        lengths=_POINTS,
        focus="table points",
        effort=VARIANT,
    ),
    _gather(_messages, "streamed", "table 256, points 64", args=[FLOAT, _ROWS], **_ROUTED),
    _gather(ops.take, "take", effort=PRODUCT),
    _gather(lambda x, i: jnp.take(x, i, 0, fill_value=7), "filled", focus="table"),
    _gather(
        lambda x, i: jnp.take_along_axis(x, i, 0),
        "batched",
        "table columns, points columns",
        args=[FLOAT, _ROWS],
        focus="table columns",
    ),
    _gather(lambda x, i: x[i, i % 3], "two dims", focus="table"),
    _gather(
        lambda x: x[np.array([6, 0, 3, 3])], "known", "table columns", args=FLOAT, focus="table"
    ),
    _scatter("scatter", ops.scatter_update, "scatter_update", focus="table points", effort=PRODUCT),
    _scatter("scatter-add", ops.scatter_add, "scatter_add", focus="table points"),
    _scatter("scatter-max", ops.scatter_max, "scatter_max"),
    _scatter("scatter-min", ops.scatter_min, "scatter_min", grad=False),
    _scatter("scatter-sub", _at("subtract"), grad=False),
    _scatter("scatter-mul", _at("multiply"), args=[FLOAT, _ANY, floats(-1.5, 1.5)], grad=False),
    Sample(
        "scatter-add",
        lambda x, i: jax.ops.segment_sum(x, i, 4),
        "points columns, points",
        [FLOAT, indices("columns", 1)],
        "segment_sum",
        effort=VARIANT,
    ),
    Sample(
        "scatter",
        lambda x, y: x.at[2:5].set(y),
        "sliced columns, 3 columns",
        label="known",
        static="sliced",
        effort=VARIANT,
    ),
]
