"""Calls a Pallas kernel that is written for TPUs, and has other platforms interpret it.

``call(kernel, x, out_shape=x)`` is ``pl.pallas_call(kernel, out_shape=x)(x)`` on a TPU, and the
same with ``interpret=True`` elsewhere.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jshard.ops.attention.fused import enter
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform

_ONE_PASS = (
    *(None, lax.Precision.DEFAULT, "default", "bfloat16", "fastest"),
    *(lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.BF16_BF16_F32, "BF16_BF16_F32"),
)


def call(kernel: Callable[..., None], *args: Any, **options: Any) -> Any:
    """``pl.pallas_call(kernel, **options)(*args)``, where the first argument is an array."""

    def interpreted(first: jax.Array, *rest: Any) -> Any:
        first = for_platform(_warn_on_gpu, first, first)
        return pl.pallas_call(kernel, interpret=True, **options)(first, *rest)

    def run(*args: Any) -> Any:
        compiled = pl.pallas_call(kernel, **options)
        return lax.platform_dependent(*args, tpu=compiled, default=interpreted)

    return enter(run, *args)


def _warn_on_gpu(platform: Platform, x: jax.Array) -> jax.Array:
    if platform == "gpu":
        warnings.warn(
            "implementation='pallas' is a TPU kernel. On a GPU it runs in Pallas's interpreter, "
            "which is very slow. Use 'xla', 'tokamax' or 'cudnn'.",
            stacklevel=1,
        )
    return x


def dot(
    left: jax.Array, right: jax.Array, dims: tuple[int, int], precision: lax.PrecisionLike = None
) -> jax.Array:
    """Inside a kernel: the float32 product of two matrices of one dtype, summed over ``dims``.

    Mosaic knows only the lowest and the highest precision, and for bfloat16, whose products are
    exact anyway, only the lowest.
    """
    asked = jax.default_matmul_precision.value if precision is None else precision
    one_pass = all(p in _ONE_PASS for p in (asked if type(asked) is tuple else (asked,)))
    exact = left.dtype == jnp.float32 and not one_pass
    return lax.dot_general(
        left,
        right,
        (((dims[0],), (dims[1],)), ((), ())),
        precision=lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )
