"""Gathers and scatters that are slices or pads, whose rules move only a halo.

JAX writes ``x.at[1:-1].add(y)`` as a scatter, and ``x[1:]`` of a run-time dim as a gather. They
become ``dynamic_slice`` and ``dynamic_update_slice``. A ``vmap`` of rolls is several such
windows, and ``zeros.at[::2, ::2].set(y)`` is a pad of ``y``.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.layout.symbols import is_symbolic
from jshard.ops.indexing.access import Access
from jshard.ops.indexing.points import as_int32
from jshard.plan.describe import Op
from jshard.plan.graph import Equation, Value
from jshard.rules.indexing.partitioning import axes_of
from jshard.rules.indexing.static_indices import StaticIndices
from jshard.rules.lax import rolls

_COMBINE = {
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-max": jnp.maximum,
    "scatter-min": jnp.minimum,
}
# A pad writes every element, so the updates should be at least this part of them.
_LEAST_DENSITY = 1 / 64


def as_slice(
    op: Op, access: Access, operands: Sequence[Value], static: StaticIndices | None
) -> list[Value] | None:
    """The result, if the access has one of those forms."""
    if all(n == 1 for n in operands[1].shape[:-1]):
        return _one_window(op, access, operands, static)
    if (dim := rolls.shifted_dim(op, access, operands)) is not None:
        return _batch_of_windows(op, access, operands, dim)
    if op.name == "gather":
        return rolls.windows_of_pieces(op, access, *operands)
    if batched := rolls.updates_by_window(op, access, *operands):
        return batched
    return _as_pad(op, access, operands, static) if static else None


def _batch_of_windows(
    op: Op, access: Access, operands: Sequence[Value], dim: int
) -> list[Value] | None:
    """The result, if each entry of the first dim has its own window along ``dim``."""
    x, indices, *updates = operands
    if not updates:
        (starts,) = op.expand(lambda indices: indices[:, access.columns[dim]], indices)
        return None if access.drops else rolls.slice_of_pieces(op, x, starts, dim)

    def write(x: jax.Array, new: jax.Array, first: jax.Array) -> jax.Array:
        rows = lax.broadcasted_iota(np.int32, x.shape, dim)
        rows += lax.broadcast_in_dim(first, x.shape, (0,))
        inside = (rows >= 0) & (rows < access.width(dim))
        return lax.select(inside, _COMBINE[op.name](x, new) if op.name in _COMBINE else new, x)

    (first,) = op.expand(lambda indices: rolls.first_rows(access, indices, dim), indices)
    (y,) = op.expand(write, x, *rolls.shifted(op, dim, first, updates, [0]), first)
    # To `rolls.slice_of_update` it is still the scatter that made it.
    y.equation = Equation(op, operands, 0)
    return [y]


def _as_pad(
    op: Op, access: Access, operands: Sequence[Value], static: StaticIndices
) -> list[Value] | None:
    """Sharded updates at even steps in an array made from a shape, which is then split alike."""
    x, _, updates = operands
    dense = updates.size >= _LEAST_DENSITY * x.size and not any(map(is_symbolic, x.shape))
    is_new = not x.forward.axes and x.created_dims.issuperset(access.indexed)
    if not (dense and is_new and updates.forward.sharded) or not (steps := static.steps()):
        return None
    order = [steps[d][0] if d in steps else access.tied[d] for d in range(x.ndim)]
    if sorted(order) != list(range(updates.ndim)):
        return None
    edges = [(0, 0, 0)] * x.ndim
    for d, (along, first, step) in steps.items():
        edges[d] = first, x.shape[d] - 1 - first - (updates.shape[along] - 1) * step, step - 1

    def write(x: jax.Array, updates: jax.Array) -> jax.Array:
        updates = lax.transpose(updates, order)
        new = lax.pad(updates, jnp.zeros((), x.dtype), edges)
        written = lax.pad(jnp.ones(updates.shape, bool), False, edges)
        return lax.select(written, _COMBINE[op.name](x, new) if op.name in _COMBINE else new, x)

    return op.expand(write, x, updates)


def _one_window(
    op: Op, access: Access, operands: Sequence[Value], static: StaticIndices | None
) -> list[Value] | None:
    """The result, if the window has a known start, is long, or cuts a run-time dim."""
    (x, _, *updates), dims = operands, range(len(access.shape))
    sizes, collapsed = list(map(access.width, dims)), [d for d in dims if d not in access.windows]
    cut = [d for d in access.indexed if d in access.windows]
    known = None
    if not any(is_symbolic(x.shape[d]) or is_symbolic(sizes[d]) for d in cut):
        tied = (a for y in updates for a in axes_of(y.forward.sharded, access.tied.values()))
        crossed = set(tied).intersection(axes_of(x.forward.sharded, access.indexed))
        known = static.only_start() if static and not crossed else None
        if crossed or (known is None and not rolls.is_long(access, operands)):
            return None

    def index(x: jax.Array, indices: jax.Array, *updates: jax.Array) -> jax.Array:
        given = as_int32(indices).ravel() if known is None else known
        zero = np.zeros((), given.dtype)
        starts = [given[access.columns[d]] if d in access.columns else zero for d in dims]
        fitting = ((starts[d] >= 0) & (starts[d] <= x.shape[d] - sizes[d]) for d in access.columns)
        fits = functools.reduce(operator.and_, fitting if access.drops else (), np.True_)
        starts = starts if known is None else [max(start, zero) for start in starts]
        if not updates or op.name in _COMBINE:
            old = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        if updates:
            new = lax.expand_dims(lax.squeeze(updates[0], access.index_dims), collapsed)
            if op.name in _COMBINE:
                new = _COMBINE[op.name](old, new)
                new, fits = new if fits is np.True_ else jnp.where(fits, new, old), np.True_
            out = lax.dynamic_update_slice(x, new, starts, allow_negative_indices=False)
        else:
            out = lax.expand_dims(lax.squeeze(old, collapsed), access.index_dims)
        if fits is np.True_:
            return out
        return jnp.where(
            fits, out, x if updates else lax.full((), op.params["fill_value"], x.dtype)
        )

    return op.expand(index, *operands)
