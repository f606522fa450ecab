"""Defines `take` and the scatters, which check their arguments and then use JAX's own indexing.

``scatter_add(x, i, updates)`` traces to the same scatter as ``x.at[i].add(updates)``, so the same
rule plans both.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.lengths import check_run_time_lengths
from jshard.ops.primitive import AnyArray


@accepts_shard_arrays
def take(table: AnyArray, indices: AnyArray) -> Any:
    """``table[indices]``, by global index along dim 0, with no device holding the whole table.

    ``table`` is ``[rows, *features]``, and the result ``[*indices.shape, *features]``, split like
    the indices. Nothing need be aligned. Negative indices count from the end, and those out of
    range are clamped. Indices that have a `jshard.route` move only the rows that they name.

    >>> table = jshard.shard(np.arange(17.0) * 10, rows, sizes=(5, 0, 9, 3))
    >>> jshard.ops.take(table, jshard.shard(np.array([16, 0, 7, -2]), rows)).tolist()
    [160.0, 0.0, 70.0, 150.0]
    """
    table, indices = _checked("take", table, indices)
    spec = [*_spec(indices), *_spec(table)[1:]]
    return _typed(operator.getitem, spec, table, indices)


@accepts_shard_arrays
def scatter_add(operand: AnyArray, indices: AnyArray, updates: AnyArray) -> Any:
    """``operand.at[indices].add(updates)``, by global index along dim 0, in the operand's layout.

    ``operand`` is ``[rows, *features]`` and ``updates`` is ``[*indices.shape, *features]``, or a
    scalar. The updates must be aligned with the indices, and along the features with the operand.
    Negative indices count from the end, and those out of range are dropped.

    >>> counts = jshard.shard(np.zeros(5), rows)
    >>> jshard.ops.scatter_add(counts, jshard.shard(np.array([4, 0, 4]), rows), 1.0).tolist()
    [1.0, 0.0, 0.0, 0.0, 2.0]
    """
    return _scatter("scatter_add", "add", operand, indices, updates)


@accepts_shard_arrays
def scatter_max(operand: AnyArray, indices: AnyArray, updates: AnyArray) -> Any:
    """``operand.at[indices].max(updates)``, with the shapes and layouts of `scatter_add`.

    >>> highest = jshard.shard(np.zeros(5), rows)
    >>> jshard.ops.scatter_max(highest, np.array([4, 0, 4]), np.array([7.0, -1.0, 3.0])).tolist()
    [0.0, 0.0, 0.0, 0.0, 7.0]
    """
    return _scatter("scatter_max", "max", operand, indices, updates)


@accepts_shard_arrays
def scatter_min(operand: AnyArray, indices: AnyArray, updates: AnyArray) -> Any:
    """``operand.at[indices].min(updates)``, with the shapes and layouts of `scatter_add`.

    >>> lowest = jshard.shard(np.full(5, 9.0), rows)
    >>> jshard.ops.scatter_min(lowest, np.array([4, 0, 4]), np.array([7.0, -1.0, 3.0])).tolist()
    [-1.0, 9.0, 9.0, 9.0, 3.0]
    """
    return _scatter("scatter_min", "min", operand, indices, updates)


@accepts_shard_arrays
def scatter_update(operand: AnyArray, indices: AnyArray, updates: AnyArray) -> Any:
    """``operand.at[indices].set(updates)``, with the shapes and layouts of `scatter_add`.

    Of repeated indices the last in global order wins, on every layout, and alone gets the
    gradient. An operand with a pending reduction keeps it.

    >>> grid = jshard.shard(np.zeros(5), rows)
    >>> jshard.ops.scatter_update(grid, np.array([4, 0, 4]), np.array([7.0, -1.0, 3.0])).tolist()
    [-1.0, 0.0, 0.0, 0.0, 3.0]
    """
    return _scatter("scatter_update", "set", operand, indices, updates)


def _checked(name: str, operand: AnyArray, indices: AnyArray) -> tuple[jax.Array, jax.Array]:
    operand, indices = jnp.asarray(operand), jnp.asarray(indices)
    if not operand.ndim:
        raise ValueError(f"{name} indexes dim 0, but got a scalar. Give an array with rows.")
    if not jnp.issubdtype(indices.dtype, np.integer):
        raise TypeError(
            f"{name} needs integer indices, got {indices.dtype}. Cast them with `astype(int)`; "
            "for a mask, use jnp.where."
        )
    return operand, indices


def _scatter(
    name: str, method: str, operand: AnyArray, indices: AnyArray, updates: AnyArray
) -> jax.Array:
    (operand, indices), updates = _checked(name, operand, indices), jnp.asarray(updates)
    expected = (*indices.shape, *operand.shape[1:])
    need = (
        f"{name} needs updates of shape {expected}: that of the indices, {indices.shape}, then "
        f"the dims after dim 0 of the operand, {operand.shape}. Got shape {updates.shape}"
    )
    if updates.ndim not in (0, len(expected)):
        first = next(
            (d for d, (a, b) in enumerate(zip(updates.shape, expected)) if a != b),
            min(updates.ndim, len(expected)),
        )
        raise ValueError(
            f"{need}, of rank {updates.ndim} and not {len(expected)}, which differs from dim "
            f"{first} on. Reshape or broadcast the updates."
        )
    lead, trail = updates.shape[: indices.ndim], updates.shape[indices.ndim :]
    check_run_time_lengths(name, {"the indices": indices.shape, "the updates": lead})
    check_run_time_lengths(name, {"the operand": operand.shape, "the updates": trail})
    for dim, (given, wanted) in enumerate(zip(updates.shape, expected)):
        if given not in (1, wanted):
            raise ValueError(f"{need}, whose dim {dim} should have length {wanted}.")

    def scatter(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return getattr(operand.at[indices], method)(updates)

    return _typed(scatter, _spec(operand), operand, indices, updates)


def _spec(x: jax.Array) -> list[Any]:
    return list(jax.typeof(x).sharding.spec)


def _typed(fn: Callable[..., jax.Array], spec: Sequence[Any], *arrays: jax.Array) -> jax.Array:
    """``fn(*arrays)``. JAX asks for the result's spec if a plain array has Explicit axes."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays if any(_spec(x))]
    if not meshes:
        return fn(*arrays)
    axes = [set(jax.tree.leaves(entry)) for entry in spec]
    first = [None if a & set().union(*axes[:i]) else spec[i] for i, a in enumerate(axes)]
    with jax.sharding.use_abstract_mesh(meshes[0]):
        return jax.sharding.auto_axes(fn, out_sharding=PartitionSpec(*first))(*arrays)
