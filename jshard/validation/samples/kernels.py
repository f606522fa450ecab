"""Samples of the kernels in `jshard.ops`, and of others' kernels."""

import functools
from typing import Any

import jax
from jax.experimental import pallas

from jshard import ops
from jshard.validation.sample import (
    COVER,
    FLOAT,
    PRODUCT,
    VARIANT,
    Sample,
    booleans,
    indices,
    integers,
    primitives,
)

_QKV = "batch queries heads depth, batch keys heads depth, batch keys heads 2"
_SMALL = {"batch": 2, "heads": 2, "depth": 2}


def _tangent(fn: Any) -> Any:
    return lambda *args: jax.jvp(fn, args, tuple(x * x for x in args))[1]


def _pallas(x: jax.Array) -> jax.Array:
    def kernel(given: Any, result: Any) -> None:
        result[...] = given[...] - given[...].mean()

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def _cudnn(q: jax.Array) -> jax.Array:
    """In a branch that is planned and not run, so that a gather shows with no GPU at hand."""
    params = {"scale": 1.0, "seed": 0, "dropout_rate": 0.0, "variadic_args": (False, False)}
    params |= {"mask_type": None, "layout": 0, "sliding_window_length": None}

    def both_passes() -> jax.Array:
        given = (q, q, q, *[jax.numpy.zeros(0, q.dtype)] * 7)
        forward, backward = (primitives()[f"dot_product_attention_{x}wd_wrapper"] for x in "fb")
        out, residual = forward.bind(*given, is_training=True, **params)
        return backward.bind(*given, residual, out, out, **params)[0]

    return jax.lax.platform_dependent(default=lambda: q, neuron=both_passes)


def _attention(op: str, fn: Any, label: str, dims: str = _QKV, **options: Any) -> Sample:
    options = {"effort": VARIANT, "focus": "keys", "lengths": _SMALL | {"queries": 5}, **options}
    return Sample(op, fn, dims, label=label, static="depth heads", **options)


def _neighborhood(op: str, fn: Any, label: str, grid: str, **options: Any) -> Sample:
    options = {
        "effort": VARIANT,
        "focus": "grid",
        "lengths": _SMALL | {"grid_too": 5, "grid_too_too": 3},
        **options,
    }
    dims = ", ".join(f"batch {grid} heads {depth}" for depth in ("depth", "depth", 2))
    return Sample(op, fn, dims, label=label, static=f"{grid} depth heads", **options)


_SELF = _QKV.replace("queries", "keys")
_NA1D = functools.partial(ops.na1d, kernel_size=3)
_KNN = functools.partial(ops.knn, k=3)
_RADIUS_SEARCH = functools.partial(ops.radius_search, radius=2.0, max_neighbors=4)
_CLOUDS = "points coordinates, queries coordinates"

SAMPLES = [
    _attention(
        "jshard_attention jshard_attention_backward",
        ops.attention,
        "",
        effort=COVER,
        focus="keys queries",
    ),
    _attention(
        "jshard_attention", functools.partial(ops.attention, is_causal=True), "causal", _SELF
    ),
    _attention(
        "jshard_attention",
        ops.attention,
        "bias and mask",
        f"{_QKV}, 1 heads queries keys, batch 1 1 keys",
        args=[FLOAT] * 4 + [booleans(0.7)],
        focus="queries keys",
    ),
    _attention("jshard_attention_tangent", _tangent(ops.attention), "", grad=False, effort=COVER),
    _neighborhood(
        "jshard_neighborhood jshard_neighborhood_backward", _NA1D, "na1d", "grid", effort=COVER
    ),
    _neighborhood(
        "jshard_neighborhood",
        functools.partial(ops.na2d, kernel_size=(3, 2), dilation=(2, 1), stride=(1, 2)),
        "na2d",
        "grid grid_too",
    ),
    _neighborhood(
        "jshard_neighborhood",
        functools.partial(
            ops.na3d,
            kernel_size=(5, 3, 2),
            periodic=(True, False, False),
            is_causal=(False, True, False),
        ),
        "na3d",
        "grid grid_too grid_too_too",
        grad=False,
    ),
    Sample(
        "jshard_neighborhood jshard_neighborhood_backward",
        lambda x, bias: _NA1D(x, x, x, relative_bias=bias),
        "batch grid heads depth, heads 5",
        label="relative bias",
        focus="grid",
        lengths=_SMALL,
        static="grid depth heads",
        effort=VARIANT,
    ),
    _neighborhood(
        "jshard_neighborhood_tangent", _tangent(_NA1D), "", "grid", grad=False, effort=COVER
    ),
    Sample("jshard_search", _KNN, _CLOUDS, label="knn", static="coordinates"),
    Sample(
        "jshard_search",
        _RADIUS_SEARCH,
        _CLOUDS,
        label="radius_search",
        focus="points queries",
        static="coordinates",
        effort=VARIANT,
        grad=False,
    ),
    *(
        Sample(
            "jshard_search",
            lambda x, y, ids, theirs, search=search: search(x, y, segment_ids=(ids, theirs)),
            f"{_CLOUDS}, points, queries",
            [FLOAT, FLOAT, *[integers(0, 2)] * 2],
            f"{search.func.__name__} in segments",
            focus="points queries",
            static="coordinates",
            effort=VARIANT,
            grad=False,
        )
        for search in (_KNN, _RADIUS_SEARCH)
    ),
    Sample(
        "jshard_surface",
        lambda points, vertices, faces: ops.signed_distance(points, vertices, faces)[0],
        "queries 3, vertices 3, faces 3",
        [FLOAT, FLOAT, indices("vertices")],
        label="signed_distance",
        focus="faces",
        lengths={"vertices": 8},
        effort=VARIANT,
        grad=False,
    ),
    Sample(
        "jshard_cross",
        ops.cross,
        "rows components, rows components",
        static="components",
        effort=PRODUCT,
    ),
    Sample(
        "jshard_resize",
        lambda x: ops.resize(x, (13, x.shape[1]), "linear"),
        "resized columns",
        static="*",
    ),
    Sample(
        "jshard_resize",
        lambda x: ops.resize(x, (3, 5), "cubic"),
        "resized resized_too",
        static="*",
        effort=VARIANT,
    ),
    Sample("jshard_cross", ops.cross, "rows columns 3, 1 3", label="broadcast", effort=VARIANT),
    Sample("pallas_call", jax.vmap(_pallas), "batch 4", grad=False, static="*", effort=VARIANT),
    Sample(
        "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper",
        _cudnn,
        "batch 2 1 2",
        grad=False,
        effort=VARIANT,
    ),
]
