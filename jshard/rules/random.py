"""Random bits that equal the one-device bits, each made on the device that holds it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.convert import convert
from jshard.exchange.local import local_rows, per_row
from jshard.layout import Layout
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.shapes import true_length
from jshard.rules.value import Step, Value


@rule("random_bits random_split", any_order=True)
def _random(op: Op, key: Value) -> list[Value]:
    with op.eqn.ctx.manager:
        partitionable = jax.threefry_partitionable.value
    single = len(op.avals) == 1 and op.params.get("order") is None
    by_index = partitionable and key.dtype.name == "key<fry>" and single
    drawn = range(key.ndim, len(op.shape))

    def compute(at: Placement, keys: jax.Array) -> Any:
        layout = at.results[0]
        split = {d: None for d in drawn if layout.partitions[d]}
        if split and by_index:
            bits = _from_words(op, _threefry(keys, layout, op.shape, drawn), keys)
            return [bits] if op.primitive.multiple_results else bits
        with jax.threefry_partitionable(partitionable):
            whole = op.bind(keys)
        return jax.tree.map(lambda x: convert(x, layout.with_partitions(split), layout), whole)

    def drawn_whole(direct: Callable[[Layout], Step], final: Layout) -> Step:
        reason = (
            f"draws all of its {op.shape} values on every device, which is a gather in effect. "
            "Only threefry keys, with jax_threefry_partitionable on, are drawn shard by shard."
        )
        split = any(final.partitions[d] for d in drawn)
        return direct(final)._replace(gathers=reason if split else None)

    factors = Factors([range(key.ndim)], [range(len(op.shape))] * len(op.avals))
    results = apply(op, [key], factors, compute, any_order=True)
    for bits in () if by_index else results:
        bits.step = functools.partial(drawn_whole, bits.step)
    return results


def _threefry(keys: jax.Array, layout: Layout, shape: Sequence[Any], drawn: range) -> Any:
    """The two words that JAX hashes from the key and each element's logical flat index."""
    padded = layout.padded_shape(shape)
    high, low = jnp.zeros(padded, np.uint32), jnp.zeros(padded, np.uint32)
    for dim in drawn:
        partition = layout.partitions[dim]
        rows = per_row(local_rows, partition) if partition else lax.iota(np.int32, padded[dim])
        index = lax.broadcast_in_dim(rows.astype(np.uint32), padded, (dim,))
        length = jnp.asarray(true_length(shape[dim]), np.uint32)
        carried, low = low, low * length + index
        if math.prod(padded[drawn.start : dim + 1]) > 2**32:
            high = high * length + _high_word(carried, length) + (low < index).astype(np.uint32)
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    if keys.ndim:
        words = tuple(lax.broadcast_in_dim(w, padded, range(keys.ndim)) for w in words)
    return _hash(*words, high, low)


@jax.jit
def _hash(key0: jax.Array, key1: jax.Array, a: jax.Array, b: jax.Array) -> Any:
    """Threefry-2x32 with 20 rounds. On CPU, JAX's own is a loop over four full-size buffers."""
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    a, b = a + keys[0], b + keys[1]
    for i in range(1, 6):
        for turn in (13, 15, 26, 6) if i % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << turn | b >> (32 - turn)) ^ a
        a, b = a + keys[i % 3], b + keys[(i + 1) % 3] + i
    return a, b


def _from_words(op: Op, words: Sequence[jax.Array], keys: jax.Array) -> jax.Array:
    if op.name == "random_split":
        return jax.random.wrap_key_data(jnp.stack(words, -1), impl=jax.random.key_impl(keys))
    first, second = (w.astype(op.avals[0].dtype) for w in words)
    return first << 32 | second if op.params["bit_width"] == 64 else first ^ second


@rule("mulhi", any_order=True)
def _mulhi(op: Op, a: Value, b: Value) -> list[Value]:
    return op.expand(_high_word, a, b)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """``lax.mulhi`` by half words: XLA in JAX 0.10 cannot partition a program that has one."""
    half = 4 * a.dtype.itemsize
    words = (x.astype(f"uint{2 * half}") for x in (a, b))
    (a1, a0), (b1, b0) = ((w >> half, w & (2**half - 1)) for w in words)
    middle = a1 * b0 + (a0 * b0 >> half)
    carry = a0 * b1 + (middle & (2**half - 1))
    high = (a1 * b1 + (middle >> half) + (carry >> half)).astype(a.dtype)
    return high - (b & -(a < 0).astype(a.dtype)) - (a & -(b < 0).astype(a.dtype))
