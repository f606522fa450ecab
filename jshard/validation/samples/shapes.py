"""Samples of the operations that add, drop, reorder, cut and join dims."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.validation.sample import FLOAT, PRODUCT, VARIANT, Sample, indices


def _variant(op: str, fn: Any, label: str, dims: str = "rows columns", **options: Any) -> Sample:
    return Sample(op, fn, dims, label=label, effort=VARIANT, **options)


def _merged_and_back(x: jax.Array) -> jax.Array:
    return jnp.sin(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _pad(*config: tuple[int, int, int]) -> Any:
    return lambda x, fill: lax.pad(x, fill, config)


_START = indices("cut", beyond=2)

SAMPLES = [
    Sample("broadcast_in_dim", lambda x: jnp.broadcast_to(x, (2, x.shape[0], 3)), "rows 1"),
    Sample("broadcast_in_dim", lambda x: lax.broadcast(x, (3,)), ""),
    Sample("transpose", lambda x: x.transpose(2, 0, 1), "rows columns channels"),
    Sample("squeeze", lambda x: lax.squeeze(x, [1]), "rows 1 columns"),
    Sample("stack", lambda *xs: lax.stack(xs, 1), "rows, rows", effort=PRODUCT),
    Sample("unstack", lambda x: lax.unstack(x, 1), "rows cut", static="cut"),
    Sample("iota", lambda x: jnp.sin(x) * lax.broadcasted_iota(x.dtype, x.shape, 0)),
    Sample("empty", lambda x: jnp.where(x == x, jnp.sin(x), lax.empty(x.shape, x.dtype)), "rows"),
    Sample("dim_as_value", lambda x: jnp.sin(x) / (2 * x.shape[0] + 1), "rows"),
    Sample(
        "reshape",
        lambda x: x.reshape(-1),
        "merged merged_too",
        label="merge",
        focus="merged merged_too",
        lengths={"merged_too": 4},
    ),
    Sample(
        "reshape",
        lambda x: x.reshape(-1, 2, x.shape[1]),
        "cut columns",
        label="split",
        static="cut",
    ),
    _variant("reshape", lambda x: x.reshape(-1, 4), "both", "cut merged", static="*"),
    _variant("reshape", _merged_and_back, "and back", "batch rows columns", focus="rows"),
    _variant(
        "reshape",
        lambda x: lax.reshape(x, (x.size,), (1, 0)),
        "transposed",
        "cut merged",
        static="*",
    ),
    Sample("slice", lambda x: x[1:7], "cut columns"),
    _variant("slice", lambda x: x[2::3, 1:], "strided", "cut cut_too"),
    _variant("slice", lambda x: x[5], "one row", "cut columns", static="cut"),
    Sample("split", lambda x: jnp.split(x, [3, 4]), "cut columns", static="cut"),
    Sample("tile", lambda x: lax.tile(x, (2, 1)), "tiled columns"),
    Sample("pad", _pad((2, 1, 0), (0, 0, 0)), "padded columns, ", effort=PRODUCT),
    _variant("pad", _pad((-1, 3, 1), (1, -1, 0)), "interior", "padded padded_too, "),
    _variant(
        "concatenate",
        lambda x: jnp.pad(x, [(3, 2), (0, 0)], "reflect"),
        "reflect",
        "joined columns",
        static="joined",
    ),
    _variant("concatenate", lambda x: jnp.roll(x, 3, 0), "roll", "joined columns"),
    Sample(
        "concatenate",
        lambda *xs: lax.concatenate(xs, 0),
        "joined columns, joined_too columns",
        focus="joined joined_too",
        lengths={"joined_too": 5},
        effort=PRODUCT,
    ),
    Sample("rev", lambda x: x[::-1], "reversed columns"),
    Sample(
        "dynamic_slice",
        lambda x, i: lax.dynamic_slice_in_dim(x, i, 5),
        "cut columns, ",
        [FLOAT, _START],
        static="cut",
    ),
    _variant(
        "dynamic_slice",
        lambda x, i: lax.dynamic_index_in_dim(x, i),
        "one row",
        "cut columns, ",
        args=[FLOAT, _START],
        static="cut",
    ),
    _variant(
        "dynamic_slice",
        lambda x: lax.dynamic_slice_in_dim(x, np.int32(6), 3),
        "known",
        "cut columns",
        static="cut",
    ),
    Sample(
        "dynamic_update_slice",
        lambda x, update, i: lax.dynamic_update_slice_in_dim(x, update, i, 0),
        "cut columns, written columns, ",
        [FLOAT, FLOAT, _START],
        lengths={"written": 5},
        static="cut written",
        focus="cut written",
        effort=PRODUCT,
    ),
]
