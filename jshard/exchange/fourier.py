"""A Fourier transform along a sharded last dim, of any length. It runs inside `on_shards`.

A vector of ``a * b`` elements is read as an ``a`` by ``b`` matrix. Its transform is one along each
side with a phase between, and an all-to-all turns the matrix so that each side is whole in turn.
A length with no such factors becomes a convolution with a chirp (Bluestein), of a length that has.

For example, 64 elements on 8 shards are an 8 by 8 matrix, of which each shard has one row.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange import bits
from jshard.exchange.local import shard_index
from jshard.exchange.window import moved
from jshard.layout import Partition
from jshard.layout.derived import ceil_div

# Indices of the chirp, up to twice this, must leave a bit spare in 32.
LONGEST = 2**29 - 1


@jax.numpy_dtype_promotion("standard")
def fft(
    block: jax.Array, held: Partition, new: Partition, kind: lax.FftType, length: int
) -> jax.Array:
    """This shard's block, under ``new``, of ``lax.fft(x, kind, (length,))``."""
    last, inverse = block.ndim - 1, kind in (lax.FftType.IFFT, lax.FftType.IRFFT)
    sides = _sides(length, held.shards)
    a, b = sides or _longer_sides(length, held.shards)
    before, after = _packed(held, a, b), _packed(held, *((b, a) if sides else (a, b)))
    x = moved(block, last, held, before)
    x = x.astype(jnp.result_type(x.dtype, np.complex64)).reshape(*x.shape[:-1], -1, b)
    if kind == lax.FftType.IRFFT:
        # Each frequency stands for its mirror image too, unless it is its own.
        twice = 2 * _flat_index(x.shape[-2:], held)
        x = jnp.where((twice == 0) | (twice == length), x, 2 * x)
    x = x.conj() if inverse else x
    if sides:
        y = _turn(_transform(_turn(x, a, held), b, held), a, held)
    else:
        y = _by_chirp(x, a, length, held)
    y = y.conj() / length if inverse else y
    y = (y.real if kind == lax.FftType.IRFFT else y).reshape(*y.shape[:-2], after.capacity)
    return moved(y, last, after, new)


def _sides(length: int, shards: int) -> tuple[int, int] | None:
    """Two factors of ``length`` that both spread over the shards, if it has any."""

    def largest_block(sides: tuple[int, int]) -> int:
        return max(ceil_div(a, shards) * b for a, b in (sides, sides[::-1]))

    pairs = [(a, length // a) for a in range(math.isqrt(length), 0, -1) if length % a == 0]
    best = min(pairs, key=largest_block)
    return best if largest_block(best) <= 2 * ceil_div(length, shards) else None


def _longer_sides(length: int, shards: int) -> tuple[int, int]:
    """Two sides with small factors only, whose product is a little over ``length``."""

    def smooth(n: int) -> int:
        return n if pow(2 * 3 * 5 * 7, 32, n) == 0 else smooth(n + 1)

    a = shards * smooth(ceil_div(math.isqrt(length), shards))
    return a, smooth(ceil_div(length, a))


def _packed(like: Partition, a: int, b: int) -> Partition:
    """The partition of a flattened matrix whose ``a`` rows fill the first shards."""
    each = ceil_div(a, like.shards)
    sizes = [min(max(a - i * each, 0), each) * b for i in range(like.shards)]
    return Partition(like.axes, sizes, each * b)


def _turn(x: jax.Array, rows: int, held: Partition) -> jax.Array:
    """The transpose of a packed matrix with that many ``rows``, packed again."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % held.shards)])
    swap = lambda x: lax.all_to_all(x, held.axes, x.ndim - 1, x.ndim - 2, tiled=True)
    return bits.moved(swap, x)[..., :rows, :].mT


def _indices(shape: tuple[int, ...], held: Partition) -> tuple[jax.Array, jax.Array]:
    """The global row and the column of each element of a block of a packed matrix."""
    rows, columns = (lax.broadcasted_iota(np.int32, shape, d) for d in range(2))
    return rows + shard_index(held.axes) * shape[0], columns


def _flat_index(shape: tuple[int, ...], held: Partition) -> jax.Array:
    rows, columns = _indices(shape, held)
    return rows * shape[1] + columns


def _phase(steps: jax.Array, period: int, like: jax.Array) -> jax.Array:
    """``exp(-2j * pi * steps / period)``, in the dtype of ``like`` and with its rank."""
    steps = jnp.where(steps > period // 2, steps - period, steps)
    angle = steps.astype(like.real.dtype) * (-2 * math.pi / period)
    return lax.broadcast_to_rank(lax.complex(jnp.cos(angle), jnp.sin(angle)), like.ndim)


def _transform(x: jax.Array, rows: int, held: Partition) -> jax.Array:
    """The transform of the vector that runs down the columns of a matrix with that many ``rows``.

    It runs down the columns of the result, whose sides are exchanged.
    """
    steps = jnp.multiply(*_indices(x.shape[-2:], held))
    x = jnp.fft.fft(x) * _phase(steps, rows * x.shape[-1], x)
    return jnp.fft.fft(_turn(x, rows, held))


def _by_chirp(x: jax.Array, a: int, length: int, held: Partition) -> jax.Array:
    """The transform of the first ``length`` elements of a packed matrix with ``a`` rows.

    The convolution is twice as long as the matrix. Its even and its odd frequencies take turns.
    """
    b = x.shape[-1]
    size, x = a * b, _turn(x, a, held)
    rows, columns = _indices(x.shape[-2:], held)
    index = columns * b + rows

    def chirp(n: jax.Array, like: jax.Array) -> jax.Array:
        return _phase(_square_mod(n, 2 * length), 2 * length, like)

    def half(odd: jax.Array, total: jax.Array) -> jax.Array:
        one = jnp.ones((1, 1), x.dtype)
        # A whole period changes nothing, but keeps XLA from storing the chirps outside the loop.
        near, mirror = (chirp(n + 2 * length * odd, one) for n in (index, size - index))
        kernel = (near + jnp.where(odd, -mirror, mirror)).conj()
        kernel = _transform(kernel * _phase(odd * index, 2 * size, one), b, held)
        shift = _phase(odd * index, 2 * size, x)
        product = _transform(x * shift, b, held) * lax.broadcast_to_rank(kernel, x.ndim)
        return total + (_transform(product.conj(), a, held) * shift).conj()

    x = x * chirp(index, x)
    total = lax.fori_loop(np.int32(0), np.int32(2), half, jnp.zeros_like(x))
    return _turn(total * chirp(index, x) / (2 * size), b, held)


def _square_mod(n: jax.Array, modulus: int) -> jax.Array:
    """``n * n % modulus``, exactly, by as many bits at a time as cannot overflow."""
    bits, divisor = modulus.bit_length(), np.uint32(modulus)
    n, step = abs(n).astype(np.uint32) % divisor, 31 - bits
    total = jnp.zeros_like(n)
    for shift in reversed(range(0, bits, step)):
        total = ((total << step) + n * (n >> shift & (1 << step) - 1)) % divisor
    return total.astype(np.int32)
