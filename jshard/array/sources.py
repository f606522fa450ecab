"""Turns values on the host into ones that JAX can hold, and raises where that would change them.

JAX itself wraps a 64-bit integer round to 32 bits without a word.

>>> from jshard.array.sources import narrowed
>>> narrowed(np.array([7, 2**31 - 1])).dtype
dtype('int32')
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

X64 = 'Call `jax.config.update("jax_enable_x64", True)` first'


def unmasked(x: ArrayLike) -> np.ndarray:
    """``x`` as a plain NumPy array. ``np.asarray`` alone would turn masked cells into data."""
    if isinstance(x, list | tuple):
        items = [item if np.isscalar(item) else unmasked(item) for item in x]
        joined = np.asarray(items)
        are_integers = (np.asarray(item).dtype.kind in "iub" for item in items)
        if joined.dtype == float and joined.size and all(are_integers):
            raise ValueError(
                f"Got a list of integers from {joined.min():.0f} to {joined.max():.0f}, which "
                "NumPy would round to floats. Make it an array with `np.array(x, dtype)`."
            )
        return joined
    x = np.asanyarray(x)
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(
            f"Got a masked array with {np.ma.count_masked(x)} of {x.size} cells masked, and JAX "
            "has no masks. Give those cells a value with `.filled(np.nan)` or `.filled(0)`, and "
            "pass `np.ma.getmaskarray(x)` as an array of its own."
        )
    return np.asarray(x)


def holds_numbers(dtype: object) -> bool:
    """Whether ``dtype`` is a NumPy dtype of numbers or booleans, and not of times or strings."""
    if not isinstance(dtype, np.dtype) or dtype.kind in "mMT":
        return False
    return dtype.kind == "b" or jnp.issubdtype(dtype, np.number)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which JAX holds an array of ``dtype``."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return dtype
    dtype = np.dtype(dtype)
    if not holds_numbers(dtype):
        raise TypeError(f"An array of {dtype} does not hold numbers. Convert it, or leave it out.")
    widest = {"g": np.dtype(np.float64), "G": np.dtype(np.complex128)}
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    return jax.dtypes.canonicalize_dtype(widest.get(dtype.char, native))


def narrowed(x: ArrayLike, label: str = "The array") -> np.ndarray:
    """``x`` in its `device_dtype`. Floats may round, but none overflows and no integer changes."""
    values = unmasked(x)
    dtype = device_dtype(values.dtype)
    with np.errstate(over="ignore"):
        result = values.astype(dtype, copy=False)
    if dtype.itemsize < values.itemsize and (lost := changed(values, result)).any():
        raise ValueError(
            f"{label} holds {values[lost][0]}, which does not fit the {dtype} in which JAX keeps "
            f"{values.dtype}. {X64}, or bring the values into range."
        )
    return result


def changed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Where a conversion has changed an integer, or what is finite, infinite or NaN in floats."""
    if before.dtype.kind == "c":
        return changed(before.real, after.real) | changed(before.imag, after.imag)
    if before.dtype.kind == "f":
        return (np.isnan(before) != np.isnan(after)) | (np.isinf(before) != np.isinf(after))
    lost = np.asarray(before != after)
    if before.itemsize == 8 and after.dtype.kind in "fc":
        # NumPy compared those as float64, in which neighbouring integers are equal.
        with np.errstate(invalid="ignore"):
            lost |= after.real.astype(before.dtype) != before
        lost |= after.real >= np.float64(np.iinfo(before.dtype).max)
    return lost
