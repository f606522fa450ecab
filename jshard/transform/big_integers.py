"""Exact values of expressions in run-time lengths, however large, with no 64-bit integers.

A wide number is a vector of base-256 digits in two's complement, least significant first. Floats
would not do: JAX expands ``(n - m) ** 2`` into terms that cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jshard.layout import symbols


def evaluate(
    length: symbols.Length,
    total: Callable[[str], jax.Array],
    most: Mapping[str, int],
    dtype: DTypeLike,
) -> jax.Array:
    """``length`` in ``dtype``, where each name has ``total(name)`` rows of at ``most`` so many."""
    bound = symbols.bound(length, most)
    if bound < 2**31:
        return jnp.asarray(symbols.evaluate(length, total), dtype)
    # One bit is the sign, and one is for the doubled remainder of a division.
    places = np.arange((bound.bit_length() + 1) // 8 + 1, dtype=np.int32)

    def constant(number: int) -> jax.Array:
        return jnp.asarray([number >> 8 * i & 255 for i in places.tolist()], np.int32)

    def widened(name: str) -> jax.Array:
        return total(name).astype(np.int32) >> np.minimum(8 * places, 31) & 255

    # Sums are carried only when they are read. JAX multiplies them out, so none is a factor.
    arithmetic: symbols.Arithmetic = {
        "constant": constant,
        "add": jnp.add,
        "sub": jnp.subtract,
        "mul": _product,
        "floordiv": lambda a, b: _divmod(_carried(a), _carried(b))[0],
        "mod": lambda a, b: _divmod(_carried(a), _carried(b))[1],
        "max": lambda a, b: jnp.where(_is_negative(_carried(a - b)), b, a),
        "min": lambda a, b: jnp.where(_is_negative(_carried(a - b)), a, b),
    }
    digits = _carried(symbols.fold(length, widened, arithmetic))
    size = _signed(digits, _is_negative(digits)).astype(dtype)
    # A zero stays one, even at a place whose weight `dtype` cannot hold.
    number = lax.scan(lambda n, digit: (n * 256 + digit, None), size[-1], size[:-1], reverse=True)
    return jnp.where(_is_negative(digits), -number[0], number[0])


def _carried(sums: jax.Array) -> jax.Array:
    def step(carry: jax.Array, digit: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (carry + digit) >> 8, (carry + digit) & 255

    return lax.scan(step, jnp.int32(0), sums)[1]


def _is_negative(a: jax.Array) -> jax.Array:
    return a[-1] >= 128


def _signed(a: jax.Array, negate: jax.Array) -> jax.Array:
    return _carried(jnp.where(negate, -a, a))


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    shifted = jnp.stack([jnp.pad(b[: len(b) - i], (i, 0)) for i in range(len(b))])
    return _carried((a[:, None] * shifted).sum(0, np.int32))


def _divmod(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Python's ``divmod``, by long division in base 2."""
    one = np.eye(1, len(a), dtype=np.int32)[0]
    dividend, divisor = _signed(a, _is_negative(a)), _signed(b, _is_negative(b))

    def step(state: tuple[jax.Array, ...], bit: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        rest = _carried(2 * state[1] + bit * one)
        less = _carried(rest - divisor)
        fits = ~_is_negative(less)
        return (_carried(2 * state[0] + jnp.where(fits, one, 0)), jnp.where(fits, less, rest)), None

    bits = (dividend[:, None] >> np.arange(8, dtype=np.int32)[None] & 1).ravel()
    zeros: tuple[jax.Array, ...] = (jnp.zeros_like(one),) * 2
    quotient, rest = lax.scan(step, zeros, bits, reverse=True)[0]
    opposed = _is_negative(a) != _is_negative(b)
    rounds_up = opposed & (rest != 0).any()
    quotient = _signed(quotient + jnp.where(rounds_up, one, 0), opposed)
    return quotient, _signed(jnp.where(rounds_up, divisor - rest, rest), _is_negative(b))
