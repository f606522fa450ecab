"""What attention's kernels are given: the arrays' dims by name, and the static options.

Every array has the same leading batch dims, then the dims that `DIMS` lists for its name:

    t  queries            k  key heads                   d  query and key features
    s  keys               g  query heads per key head    e  value features

Batch, `k` and `g` dims of length 1 broadcast, as do the `t` and `s` of a bias or a mask.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jshard.ops.derivatives import Arrays, Types

Index = int | np.integer | jax.Array  # a position or a count, static or traced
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
    # How many of a block's first rows count: neither padding nor past the sequence's length.
    "query_limit": "kg",
    "key_limit": "k",
}
DIFFERENTIABLE = ("query", "key", "value", "bias")
# "d_" marks a tangent or a cotangent.
DIMS |= {f"d_{name}": DIMS[name] for name in (*DIFFERENTIABLE, "out")}


def dims_of(name: str, ndim: int) -> tuple[Dim, ...]:
    """The names of all the dims of the array `name`."""
    return (*range(ndim - len(DIMS[name])), *DIMS[name])


def varying_dims(name: str, shape: Sequence[int]) -> tuple[Dim | None, ...]:
    """Like `dims_of`, with None for each dim along which the array broadcasts."""
    dims = dims_of(name, len(shape))
    if name.removeprefix("d_") in ("query", "key", "value", "out", "peak", "total"):
        return dims
    return tuple(None if length == 1 else dim for dim, length in zip(dims, shape))


def result_types(types: Types, options: "AttentionOptions") -> dict[str, ShapedArray]:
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
    return n.astype(jnp.int32) if isinstance(n, jax.Array) else np.int32(n)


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
    def needs_all_keys(self) -> bool:
        """Whether the block kernel cannot add to running sums, and so cannot run on a ring."""
        return self.implementation == "cudnn"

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
