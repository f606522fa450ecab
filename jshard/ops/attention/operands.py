"""Names the dims of the arrays that attention's kernels are given, and holds the static options.

Every array has the same leading batch dims, then the dims that `DIMS` lists for its name:

    t  queries            k  key heads                   d  query and key features
    s  keys               g  query heads per key head    e  value features

Batch, `k` and `g` dims of length 1 broadcast, as do the `t` and `s` of a bias or a mask. A row is
*live* if it counts, and *dead* if it is padding or lies past its sequence's length.

>>> from jshard.ops.attention.operands import dims_of
>>> dims_of("d_key", 4)
(0, 's', 'k', 'd')
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jshard.exchange.ring import Index
from jshard.ops.derivatives import Arrays, Types, primal_of
from jshard.ops.lengths import is_exported

Dim = int | str  # a batch dim's position, or a letter

DIMS = {
    "query": "tkgd",
    "key": "skd",
    "value": "ske",
    "bias": "kgts",
    "mask": "kgts",
    "query_segments": "t",
    "key_segments": "s",
    "query_lengths": "",
    "key_lengths": "",
    # The dropout key's two words, and each head's number in the flattened weights.
    "seed": "w",
    "stream": "kg",
    "out": "tkge",
    # A row's largest score and its sum of exp(score - peak). One log-sum-exp would lose the
    # sum to rounding under a bias such as -1e9, and with it the gradient's scale.
    "peak": "tkg",
    "total": "tkg",
    # The mean of a row's weights' cotangents under the weights themselves: `d_out . out`.
    "mean": "tkg",
    # What a higher derivative sums over the keys, as `higher_order` describes.
    "moments": "tkge",
    "moments_cotangent": "tkge",
    # How many of a block's first rows count: neither padding nor past the sequence's length.
    "query_limit": "kg",
    "key_limit": "k",
}
DIFFERENTIABLE = ("query", "key", "value", "bias")


def letters_of(name: str) -> str:
    """The dims of the array `name` after its batch dims. A derivative has its primal's."""
    return DIMS[primal_of(name)]


def dims_of(name: str, ndim: int) -> tuple[Dim, ...]:
    """The names of all the dims of the array `name`."""
    return (*range(ndim - len(letters_of(name))), *letters_of(name))


def varying_dims(name: str, shape: Sequence[int]) -> tuple[Dim | None, ...]:
    """Like `dims_of`, with None for each dim along which the array broadcasts."""
    dims = dims_of(name, len(shape))
    if primal_of(name) in ("query", "key", "value", "out", "peak", "total"):
        return dims
    return tuple(None if length == 1 else dim for dim, length in zip(dims, shape))


def result_types(types: Types) -> dict[str, ShapedArray]:
    """The abstract values of the forward pass's results, given those of the operands."""
    query = types["query"].update(weak_type=False)
    rows = query.update(
        shape=query.shape[:-1],
        dtype=accumulator_dtype(query.dtype),
        sharding=query.sharding.update(spec=jax.P(*query.sharding.spec[:-1])),
    )
    shape = (*rows.shape, types["value"].shape[-1])
    return {"out": rows.update(shape=shape, dtype=query.dtype), "peak": rows, "total": rows}


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def as_int32(n: Index) -> Index:
    """A static number stays static."""
    return jnp.int32(n) if isinstance(n, jax.Array) or is_exported(n) else np.int32(n)


def is_always(x: Index | np.ndarray, value: int) -> bool:
    """Whether `x` is static, and all of it is `value`."""
    return not isinstance(x, jax.Array) and bool(np.all(x == value))


def extent_of(x: Arrays) -> dict[Dim, int]:
    """The blocks' length along each dim of the scores: the batch dims, "k", "g", "t" and "s"."""
    *batch, queries, heads, groups, _ = x["query"].shape
    return {
        **dict(enumerate(batch)),
        "k": heads,
        "g": groups,
        "t": queries,
        "s": x["key"].shape[-3],
    }


def live_rows(x: Arrays) -> tuple[jax.Array, jax.Array]:
    """Which queries of the blocks count, `[*batch, t, k, g]`, and which keys, `[*batch, s, k]`."""
    queries, keys = x["query"].shape[-4], x["key"].shape[-3]
    return (
        jnp.arange(queries)[:, None, None] < x["query_limit"][..., None, :, :],
        jnp.arange(keys)[:, None] < x["key_limit"][..., None, :],
    )


def empty_softmax(x: Arrays) -> Arrays:
    """The running sums of the online softmax before any key."""
    query = x["query"]
    rows, dtype = query.shape[:-1], accumulator_dtype(query.dtype)
    return {
        "out": jnp.zeros_like(query, dtype, (*rows, x["value"].shape[-1])),
        "peak": jnp.full_like(query, jnp.finfo(dtype).min, dtype, rows),
        "total": jnp.zeros_like(query, dtype, rows),
    }


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    """The static arguments. Query `t` sees keys `t - before` to `t + after`; None is no bound."""

    scale: float
    before: int | None = None
    after: int | None = None
    dropout_rate: float = 0.0
    precision: jax.lax.PrecisionLike = None
    implementation: str = "xla"

    @property
    def windowed(self) -> bool:
        return self.before is not None or self.after is not None

    def in_window(self, ahead: jax.Array) -> jax.Array | bool:
        """Whether a key that lies `ahead` of its query by so many rows is in its window."""
        inside: jax.Array | bool = True
        if self.before is not None:
            inside &= ahead >= -self.before
        if self.after is not None:
            inside &= ahead <= self.after
        return inside


class Place(NamedTuple):
    """Where a block of queries and a block of keys lie in their whole sequences."""

    query_offset: Index
    key_offset: Index
    query_length: Index
    key_length: Index
    on_ring: bool  # Only there can a whole block be out of a window's reach.
