"""Operations that need some dims whole: sorts, FFTs and linear algebra.

The mesh axes of those dims move to another dim by all-to-all, and stay there until something
needs them back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.local import fill_block
from jshard.layout.derived import settled
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Link
from jshard.plan.graph import LARGE, Value
from jshard.rules.lax.slices import linked
from jshard.rules.table import rule


def _on_blocks(at: Blocks, *padded: jax.Array) -> Any:
    """Left to itself, XLA gathers the other dims of these operations too."""
    return at.local(at.op.bind, *padded)


def _on_clean_blocks(at: Blocks, *padded: jax.Array) -> Any:
    """For an iterative method, which might not converge on what the padding holds."""
    return at.local(lambda *xs: at.op.bind(*map(fill_block, xs, at.operands)), *padded)


def along(op: Op, operands: Sequence[Value], dims: Sequence[int]) -> Factors:
    """The factors of an operation along ``dims``, whose operands all have one shape."""
    shape = operands[0].shape
    names = [d if n == op.shape[d] else None for d, n in enumerate(shape)]
    return Factors([range(len(shape))] * len(operands), [names] * len(op.avals), whole=dims)


@rule("sort")
def _sort(op: Op, *operands: Value) -> list[Value]:
    return apply(op, operands, along(op, operands, [op.params["dimension"]]), _on_blocks)


@rule("approx_top_k")
def _approx_top_k(op: Op, x: Value) -> list[Value]:
    return apply(op, [x], along(op, [x], [op.params["reduction_dimension"] % x.ndim]), _on_blocks)


@rule("fft")
def _fft(op: Op, x: Value) -> list[Value]:
    lengths, kind = op.params["fft_lengths"], op.params["fft_type"]
    dims = range(x.ndim - len(lengths), x.ndim)
    # An array that is whole so far may yet be split.
    sharded = x.forward.sharded or (dims if x.size >= LARGE else ())
    if len(dims) > 1 and any(d in sharded for d in dims):
        return op.expand(lambda x: _dim_by_dim(x, kind, lengths), x)
    links = [
        Link([("old", d)], d, lambda p, n=op.shape[d]: settled(n, [p]), lambda *_: None)
        for d in dims
        if x.shape[d] != op.shape[d]
    ]
    factors = linked(x.ndim, links)
    factors.whole = [factors.operands[0][d] for d in dims]
    factors.ordered = range(x.ndim)
    return apply(op, [x], factors, _on_blocks, passing=pending.jointly(pending.LINEAR))


def _dim_by_dim(x: jax.Array, kind: lax.FftType, lengths: Sequence[int]) -> jax.Array:
    """Each dim in turn, so that the others can take its mesh axes."""
    inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)
    dims = range(-len(lengths), 0)
    for dim in dims if inverse else reversed(dims):
        own = kind if dim == -1 else lax.FftType.IFFT if inverse else lax.FftType.FFT
        x = jnp.moveaxis(lax.fft(jnp.moveaxis(x, dim, -1), own, (lengths[dim],)), -1, dim)
    return x


@rule("cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd tridiagonal")
@rule("lu_pivots_to_permutation triangular_solve tridiagonal_solve")
def _matrices(op: Op, *operands: Value) -> list[Value]:
    """Leading dims are a batch, and so are the right-hand sides of a solve."""
    batch = max(x.ndim for x in operands) - (1 if op.name == "lu_pivots_to_permutation" else 2)
    names: list[list[Any]] = [
        [d if d < batch else (i, d) for d in range(x.ndim)] for i, x in enumerate(operands)
    ]
    whole = [f for own in names for f in own[batch:]]
    results = [[d if d < batch else None for d in range(aval.ndim)] for aval in op.avals]
    if op.name.endswith("_solve"):
        whole.remove(names[-1][-1 if op.params.get("left_side", True) else -2])
        results = names[-1:]
    return apply(
        op, operands, Factors(names, results, whole=whole, ordered=range(batch)), _on_clean_blocks
    )
