"""Operations that mix all the rows of some dims: FFTs and linear algebra.

The mesh axes of those dims move to another dim by all-to-all, and stay there until something
needs them back. Where no other dim has room for them, the operation works across the shards.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange import fourier, tsqr
from jshard.exchange.local import fill_block
from jshard.layout import Compound, DimLayout, Partition
from jshard.layout.derived import on_fullest_shard, settled
from jshard.layout.symbols import is_symbolic
from jshard.plan import pending
from jshard.plan.apply import Blocks, Description, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Link
from jshard.plan.graph import LARGE, Offer, Placement, Value
from jshard.rules.lax.slices import linked
from jshard.rules.table import rule


def _on_clean_blocks(at: Blocks, *padded: jax.Array) -> Any:
    """For an iterative method, which might not converge on what the padding holds."""
    return at.local(lambda *xs: at.op.bind(*map(fill_block, xs, at.operands)), *padded)


def _with_takers(factors: Factors, offer: Offer) -> Factors:
    """``factors``, with flattened dims in order if those may have to take mesh axes."""
    pairs = zip(factors.operands, offer.layouts)
    if not any(names[d] in factors.whole for names, layout in pairs for d in layout.sharded):
        return factors
    return dataclasses.replace(factors, ordered={*factors.ordered, *factors.kept})


def along(op: Op, operands: Sequence[Value], dims: Sequence[int]) -> Factors:
    """The factors of an operation along ``dims``, whose operands all have one shape."""
    shape = operands[0].shape
    names = [d if n == op.shape[d] else None for d, n in enumerate(shape)]
    return Factors([range(len(shape))] * len(operands), [names] * len(op.avals), whole=dims)


def stays_split(
    operands: Sequence[Value], offer: Offer, dim: int, takers: Sequence[int] | None = None
) -> bool:
    """Whether an operation along ``dim`` is to work across its shards, since none of the dims
    ``takers``, by default the others, could hold its mesh axes and leave few devices idle."""
    x = operands[0]
    given = [layout.partitions[dim] for layout in offer.layouts]
    held = next(filter(None, [*given, *(wish.get(dim) for wish in offer.preferences)]), None)
    if not held or (x.size < LARGE and not any(y.forward.partitions[dim] for y in operands)):
        return False

    def room(d: int) -> int:
        own = next(filter(None, (layout.partitions[d] for layout in offer.layouts)), None)
        if is_symbolic(x.shape[d]) or isinstance(own, Compound):
            return 0
        return max(own.sizes) if own else x.shape[d]

    takers = [d for d in range(x.ndim) if d != dim] if takers is None else takers
    most = max(map(room, takers), default=0)
    return held.is_dynamic or most < 2 or 3 * most < 2 * held.shards


@rule("fft")
def _fft(op: Op, x: Value) -> list[Value]:
    lengths, kind = op.params["fft_lengths"], op.params["fft_type"]
    dims = range(x.ndim - len(lengths), x.ndim)
    # An array that is whole so far may yet be split.
    sharded = x.forward.sharded or (dims if x.size >= LARGE else ())
    if len(dims) > 1 and any(d in sharded for d in dims):
        return op.expand(lambda x: _dim_by_dim(x, kind, lengths), x)
    last = x.ndim - 1

    def factors(offer: Offer) -> Factors:
        if len(dims) == 1 and _owner(offer.layouts[0].partitions[last]):
            resized = lambda p: on_fullest_shard(p, op.shape[last])
            return linked(x.ndim, [Link([("old", last)], last, resized, lambda *_: None)])
        static = not is_symbolic(x.shape[last]) and not is_symbolic(lengths[-1])
        across = static and len(dims) == 1 and 0 < lengths[0] <= fourier.LONGEST
        across = across and 0 not in x.shape and stays_split([x], offer, last)
        links = [link(d, across) for d in dims if x.shape[d] != op.shape[d]]
        found = linked(x.ndim, links)
        found.whole = [] if across else [found.operands[0][d] for d in dims]
        found.ordered = dims
        return _with_takers(found, offer)

    def link(d: int, across: bool) -> Link:
        backward = lambda _, p: settled(x.shape[d], [p]) if across else None
        return Link([("old", d)], d, lambda p: settled(op.shape[d], [p]), backward)

    def compute(at: Blocks, padded: jax.Array) -> jax.Array:
        held, new = at.operands[0].partitions[last], at.results[0].partitions[last]
        if held and new and not _owner(held):
            return at.local(lambda block: fourier.fft(block, held, new, kind, lengths[0]), padded)
        # Left to itself, XLA gathers the other dims too.
        return at.local(op.bind, padded)

    def place(offer: Offer) -> Placement:
        (given,) = offer.layouts
        if len(dims) == 1 and (owner := _owner(given.partitions[last])):
            offer = offer._replace(layouts=[given.with_partitions({last: owner})])
        return usual.place(offer)

    usual = Description(op, [x], factors, compute, passing=pending.jointly(pending.LINEAR))
    return op.node([x], place, usual.created_dims()).results


def _owner(p: DimLayout | None) -> Partition | None:
    """For a slice within one shard, or across one boundary of many: its rows on a single shard."""
    if not isinstance(p, Partition) or p.is_dynamic:
        return None
    holders = sum(map(bool, p.sizes))
    fits = holders == 1 or (holders == 2 and p.derived and p.shards > 3)
    return on_fullest_shard(p, p.length) if fits else None


def _dim_by_dim(x: jax.Array, kind: lax.FftType, lengths: Sequence[int]) -> jax.Array:
    """Each dim in turn, so that the others can take its mesh axes."""
    inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)
    dims = range(-len(lengths), 0)
    for dim in dims if inverse else reversed(dims):
        own = kind if dim == -1 else lax.FftType.IFFT if inverse else lax.FftType.FFT
        x = jnp.moveaxis(lax.fft(jnp.moveaxis(x, dim, -1), own, (lengths[dim],)), -1, dim)
    return x


@rule("cholesky eig eigh geqp3 hessenberg householder_product lu schur tridiagonal")
@rule("lu_pivots_to_permutation triangular_solve tridiagonal_solve")
def _matrices(op: Op, *operands: Value) -> list[Value]:
    factors = functools.partial(_with_takers, _whole_matrices(op, operands))
    return apply(op, operands, factors, _on_clean_blocks)


def _whole_matrices(op: Op, operands: Sequence[Value]) -> Factors:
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
    return Factors(names, results, whole=whole)


@rule("qr svd geqrf")
def _orthogonal(op: Op, x: Value) -> list[Value]:
    """The long side of a thin factorisation may stay split, in the one factor that has it.

    For the raw QR, which lineax uses, that is the matrix of reflectors.
    """
    usual, batch, sides = _whole_matrices(op, [x]), x.ndim - 2, x.shape[-2:]
    if any(map(is_symbolic, sides)):
        return apply(op, [x], functools.partial(_with_takers, usual), _on_clean_blocks)
    wide = sides[1] > sides[0]
    long = batch + wide
    has_long = [aval.ndim == x.ndim and aval.shape[long] == max(sides) for aval in op.avals]
    thin = all(aval.shape[batch:].count(max(sides)) <= own for aval, own in zip(op.avals, has_long))
    thin &= 0 < 2 * min(sides) <= max(sides) and 0 not in x.shape
    thin &= not (wide and op.name == "geqrf")

    def factors(offer: Offer) -> Factors:
        # The other results have dims of their own in the place of the long one.
        offer = offer._replace(preferences=list(itertools.compress(offer.preferences, has_long)))
        if not (thin and stays_split([x], offer, long, range(batch))):
            return _with_takers(usual, offer)
        factor = usual.operands[0][long]
        results = [
            [factor if own and d == long else f for d, f in enumerate(names)]
            for names, own in zip(usual.results, has_long)
        ]
        whole = [f for f in usual.whole if f != factor]
        return _with_takers(Factors(usual.operands, results, whole=whole, ordered=[factor]), offer)

    def compute(at: Blocks, padded: jax.Array) -> Any:
        held = at.operands[0].partitions[long]
        if not held:
            return _on_clean_blocks(at, padded)
        turned = jnp.matrix_transpose if wide else jnp.asarray

        def factorise(block: jax.Array) -> list[jax.Array]:
            short, expand = tsqr.shorten(turned(fill_block(block, at.operands[0])), held)
            found = zip(op.bind(turned(short)), has_long)
            return [turned(expand(turned(y))) if own else y for y, own in found]

        return at.local(factorise, padded)

    return apply(op, [x], factors, compute)
