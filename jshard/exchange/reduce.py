"""Reductions across devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def identity(kind: str, dtype: Any) -> Any:
    """The value that leaves a "sum", "prod", "max", "min", "and", "or" or "xor" unchanged."""
    if kind == "and":
        return int(~np.zeros((), dtype))
    if kind not in ("max", "min"):
        return int(kind == "prod")
    if dtype == np.bool_:
        return kind == "min"
    if jnp.issubdtype(dtype, np.integer):
        return jnp.iinfo(dtype).max if kind == "min" else jnp.iinfo(dtype).min
    # Some 8-bit floats have no infinity.
    top = np.inf if np.isinf(np.array(np.inf).astype(dtype)) else float(jnp.finfo(dtype).max)
    end = top if kind == "min" else -top
    return complex(end, end) if jnp.issubdtype(dtype, np.complexfloating) else end


def widened(x: jax.Array) -> jax.Array:
    """``x`` in a dtype that XLA can reduce across part of a mesh; it aborts on bfloat16."""
    if x.dtype == np.bool_:
        return x.astype(np.int32)
    narrow = jnp.issubdtype(x.dtype, np.floating) and x.dtype.itemsize < 4
    return x.astype(np.float32) if narrow else x


def all_reduce(x: jax.Array, axes: Sequence[str], kind: str = "sum") -> jax.Array:
    """Inside `on_shards`: the "sum", "mean", "max" or "min" of ``x`` over mesh ``axes``."""
    if not axes:
        return x
    wide, names = widened(x), tuple(axes)
    if kind in ("sum", "mean"):
        return (lax.psum if kind == "sum" else lax.pmean)(wide, names).astype(x.dtype)
    extreme = lax.pmax if kind == "max" else lax.pmin
    if jnp.issubdtype(x.dtype, np.complexfloating):
        real = all_reduce(x.real, axes, kind)
        rivals = jnp.where(x.real == real, x.imag, identity(kind, real.dtype))
        return lax.complex(real, all_reduce(rivals, axes, kind))
    if not jnp.issubdtype(x.dtype, np.floating):
        return extreme(wide, names).astype(x.dtype)
    # A collective maximum may drop a NaN, so a flag travels with the value.
    flag = jnp.isnan(wide).astype(wide.dtype) * (1 if kind == "max" else -1)
    value, flag = extreme(jnp.stack([wide, flag]), names)
    return jnp.where(flag != 0, np.nan, value).astype(x.dtype)
