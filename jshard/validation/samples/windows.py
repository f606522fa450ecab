"""Samples of convolution and pooling."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jshard.validation.sample import COVER, VARIANT, Sample

_LINE = "batch spatial channels, window channels features"
_SPATIAL = {"focus": "spatial", "static": "spatial spatial_too window window_too"}


def _convolution(
    label: str, dims: str = _LINE, strides: Any = (1,), focus: str = "spatial", **params: Any
) -> Sample:
    letters = "HW"[: len(strides)]
    numbers = f"N{letters}C", f"{letters}IO", f"N{letters}C"
    fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        dimension_numbers=numbers,
        **{"padding": "SAME", **params},
    )
    lengths = {
        "batch": 2,
        "channels": 4,
        "features": 6,
        "window": 3,
        "grouped_channels": 4,
        "grouped_features": 6,
        "spatial_too": 5,
    }
    options: dict[str, Any] = {**_SPATIAL, "focus": focus, "effort": VARIANT if label else COVER}
    return Sample("conv_general_dilated", fn, dims, label=label, lengths=lengths, **options)


def _pool(init: float, fn: Any, window: Any = (3, 1), strides: Any = (2, 1), **params: Any) -> Any:
    return lambda x: lax.reduce_window(x, init, fn, window, strides, "SAME", **params)


def _pooling(
    ops: str, fn: Any, label: str = "", dims: str = "spatial channels", **options: Any
) -> Sample:
    return Sample(ops, fn, dims, label=label, **{**_SPATIAL, **options})


def _max_pool_tangent(x: jax.Array, tangent: jax.Array) -> jax.Array:
    return jax.jvp(_pool(-np.inf, lax.max), [x], [tangent])[1]


SAMPLES = [
    _convolution(""),
    _convolution("strided", "batch spatial channels, 4 channels features", (2,)),
    _convolution("wide halo", rhs_dilation=(3,), padding=[(5, 1)], focus="spatial window"),
    _convolution("transposed", lhs_dilation=(2,), padding=[(2, 1)]),
    _convolution(
        "grouped",
        "batch spatial grouped_channels, window 2 grouped_features",
        feature_group_count=2,
    ),
    _convolution("corners", "1 spatial spatial_too 2, 3 2 2 1", (1, 2), "spatial spatial_too"),
    _pooling("reduce_window_sum", _pool(0.0, lax.add)),
    _pooling(
        "reduce_window_sum", _pool(0.0, lax.add, window_dilation=(2, 1)), "dilated", effort=VARIANT
    ),
    _pooling("reduce_window_max select_and_scatter_add", _pool(-np.inf, lax.max)),
    _pooling(
        "reduce_window_max",
        _pool(-np.inf, lax.max, (2, 2), (1, 2)),
        "corners",
        "spatial spatial_too",
        effort=VARIANT,
    ),
    _pooling("reduce_window_min", _pool(np.inf, lax.min)),
    _pooling("reduce_window", _pool(1.0, lambda a, b: a * b), grad=False),
    _pooling(
        "select_and_gather_add",
        _max_pool_tangent,
        dims="spatial channels, spatial channels",
        grad=False,
    ),
]
