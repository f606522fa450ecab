"""Samples of the operations on each element alone, and of random bits."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.random import threefry2x32_p

from jshard.validation.sample import (
    BOOL,
    COMPLEX,
    COVER,
    FLOAT,
    INT,
    POSITIVE,
    PRODUCT,
    VARIANT,
    WORD,
    Arg,
    Sample,
    floats,
    integers,
    primitives,
)

_UNIT, _ABOVE_ONE, _HALF = floats(-0.875, 0.875), floats(1.25, 4), floats(dtype=jnp.bfloat16)
_SHIFT, _DIVISOR = integers(0, 8), integers(1, 5)


def _lax(name: str) -> Callable[..., Any]:
    """The function of this name, or else the primitive. Not every JAX has all of them."""
    return lambda *args: (getattr(lax, name, None) or primitives()[name].bind)(*args)


def _each(names: str, args: Sequence[Arg], **options: Any) -> list[Sample]:
    return [_vectors(name, _lax(name), args, **options) for name in names.split()]


def _vectors(op: str, fn: Any, args: Sequence[Arg], label: str = "", **options: Any) -> Sample:
    options.setdefault("effort", PRODUCT if len(args) > 1 else COVER)
    return Sample(op, fn, ", ".join(["rows"] * len(args)), args, label, **options)


def _keyed(fn: Callable[..., Any], impl: str = "threefry2x32") -> Callable[..., Any]:
    """``fn`` of keys that travel as their words."""

    def on_words(words: jax.Array, *args: Any) -> Any:
        out = fn(jax.random.wrap_key_data(words, impl=impl), *args)
        return jax.random.key_data(out) if jnp.issubdtype(out.dtype, jax.dtypes.prng_key) else out

    return on_words


def _noise(key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sin(x) * jax.random.uniform(key, x.shape)


def _convert(old: Arg, new: Any) -> Sample:
    label = f"{np.dtype(old.dtype)} to {np.dtype(new)}"
    return _vectors("convert_element_type", lambda x: x.astype(new), [old], label)


_ANY_FLOAT = (
    "abs asinh atan bessel_i0e bessel_i1e cbrt ceil cos cosh cospi erf erfc exp exp2 exp2m1 expm1 "
    "floor is_finite logistic neg one_minus_square round sign sin sinh sinpi square "
    "stop_gradient tanh atanpi"
)
_BINARY = "add sub mul div max min"

SAMPLES = [
    *_each(_ANY_FLOAT, [FLOAT]),
    *_each("acos acospi asin asinpi atanh erf_inv log1p log2p1 tan", [_UNIT]),
    *_each("tanpi", [floats(-0.375, 0.375)]),
    *_each("digamma lgamma log log2 rsqrt sqrt", [POSITIVE]),
    *_each("acosh", [_ABOVE_ONE]),
    *_each("conj imag real", [COMPLEX]),
    *_each("clz population_count not", [INT]),
    *_each("neg", [INT], label="integers"),
    *_each("not", [BOOL], label="booleans"),
    *_each("complex lt", [FLOAT] * 2),
    *_each("atan2 atan2pi eq ge gt le ne", [FLOAT] * 2, effort=COVER),
    *_each("eq_to le_to lt_to nextafter", [FLOAT] * 2, grad=False, effort=COVER),
    *_each("igamma pow", [POSITIVE] * 2, effort=COVER),
    *_each("igammac igamma_grad_a", [POSITIVE] * 2, grad=False, effort=COVER),
    *_each("zeta", [_ABOVE_ONE] * 2, grad=False, effort=COVER),
    *_each("rem", [FLOAT, POSITIVE], effort=COVER),
    *_each("and or", [BOOL] * 2),
    *_each("and or xor", [INT] * 2, label="integers", effort=COVER),
    *_each("mulhi", [integers(-(2**31), 2**31)] * 2, effort=COVER),
    *_each("mulhi", [WORD] * 2, label="unsigned", effort=VARIANT),
    *_each("shift_left shift_right_arithmetic shift_right_logical", [INT, _SHIFT], effort=COVER),
    *_each("fma fmuladd clamp", [FLOAT] * 3, effort=COVER),
    *_each("add mul", [INT] * 2, label="integers", effort=COVER),
    *_each("div", [INT, _DIVISOR], label="integers", effort=COVER),
    *[
        Sample(
            name, _lax(name), dims, [FLOAT, POSITIVE if name == "div" else FLOAT], effort=PRODUCT
        )
        for name in _BINARY.split()
        for dims in ("rows, rows", ", ")
    ],
    Sample("add", lax.add, "rows columns, rows columns", effort=PRODUCT),
    Sample("sub", lax.sub, "rows, ", effort=PRODUCT),
    Sample("add", lax.add, "rows 1, 1 columns", label="broadcast", effort=PRODUCT),
    Sample("mul", jnp.multiply, "rows columns, rows 1", _HALF, "bfloat16", effort=VARIANT),
    *[Sample(name, _lax(name), "") for name in ["abs", "cos", "exp", "neg", "square", "tanh"]],
    _vectors("add_any", _lax("add_any"), [FLOAT] * 2, lenient=True),
    _vectors(
        "polynomial", lambda x, c: _lax("polynomial")(x, [c, 2.0, c]), [FLOAT] * 2, effort=COVER
    ),
    _vectors("copy", jnp.copy, [FLOAT]),
    _vectors("name", lambda x: checkpoint_name(x, "x"), [FLOAT]),
    _vectors("integer_pow", lambda x: x**3, [FLOAT]),
    _vectors("reduce_precision", lambda x: lax.reduce_precision(x, 5, 4), [FLOAT]),
    _vectors("polygamma", lambda x: lax.polygamma(np.float32(1), x), [POSITIVE], grad=False),
    _vectors(
        "regularized_incomplete_beta",
        lambda x: lax.betainc(np.float32(2), np.float32(3), x),
        [floats(0.125, 0.875)],
    ),
    _vectors("select_n", lax.select, [BOOL, FLOAT, FLOAT]),
    Sample("select_n", lax.select_n, ", , , ", [integers(0, 3), FLOAT, FLOAT, FLOAT]),
    _convert(FLOAT, jnp.bfloat16),
    _convert(_HALF, np.float32),
    _convert(FLOAT, np.int32),
    _convert(FLOAT, np.complex64),
    _convert(INT, np.float32),
    _convert(INT, np.uint8),
    _convert(BOOL, np.int32),
    Sample("bitcast_convert_type", lambda x: lax.bitcast_convert_type(x, np.uint8), "rows", INT),
    Sample(
        "bitcast_convert_type",
        lambda x: lax.bitcast_convert_type(x, np.int32),
        "rows 2",
        integers(dtype=np.int16),
    ),
    Sample(
        "threefry2x32",
        lambda a, b: threefry2x32_p.bind(a, b, b, a),
        "rows, rows",
        WORD,
    ),
    Sample(
        "random_seed random_unwrap",
        lambda x: jax.random.key_data(jax.vmap(jax.random.key)(x)),
        "rows",
        INT,
    ),
    Sample("random_clone random_wrap", _keyed(jax.random.clone), "rows 2", WORD),
    Sample("random_fold_in", _keyed(jax.vmap(jax.random.fold_in)), "rows 2, rows", WORD),
    Sample("random_split", _keyed(jax.vmap(jax.random.split)), "rows 2", WORD),
    Sample(
        "random_gamma",
        _keyed(jax.random.gamma),
        "2, rows",
        [WORD, POSITIVE],
        grad=False,
        effort=VARIANT,
    ),
    Sample(
        "random_gamma_grad",
        lambda a: jax.random.gamma(jax.random.key(0), a),
        "rows",
        POSITIVE,
        effort=VARIANT,
    ),
    Sample("random_bits", _keyed(_noise), "2, rows columns", [WORD, FLOAT], focus="rows"),
    Sample(
        "random_bits",
        _keyed(jax.vmap(_noise)),
        "rows 2, rows columns",
        [WORD, FLOAT],
        effort=VARIANT,
    ),
]
