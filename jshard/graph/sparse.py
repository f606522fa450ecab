"""Shards a sparse matrix, so that its products move only ghost rows.

A ``BCOO`` has its row and column indices in one array, and a ``BCSR`` has no row indices. Each
needs a route of its own, so the subclasses here hold them apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from jshard.array import ShardArray, dispatch
from jshard.array.construct import shard
from jshard.exchange.routing import route
from jshard.layout import Layout, Partition


class _Routed:
    """What both formats share. The values are the first leaf, as ``sparse.grad`` expects."""

    _leaves: tuple[str, ...]
    _static = ("shape", "indices_sorted", "unique_indices")

    def tree_flatten(self) -> Any:
        leaves = tuple(getattr(self, name) for name in self._leaves)
        return leaves, tuple(getattr(self, name) for name in self._static)

    @classmethod
    def tree_unflatten(cls, aux_data: Sequence[Any], children: Sequence[Any]) -> Self:
        matrix = object.__new__(cls)
        vars(matrix).update(zip((*cls._static, *cls._leaves), (*aux_data, *children), strict=True))
        return matrix

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={vars(self)['shape']}, data={vars(self)['data']})"


@jax.tree_util.register_pytree_node_class
class RoutedBCOO(_Routed, sparse.BCOO):
    """A ``BCOO`` whose ``indices`` are stacked from routed ``rows`` and ``columns``."""

    _leaves = ("data", "rows", "columns")
    rows: jax.Array
    columns: jax.Array

    @property
    def indices(self) -> jax.Array:  # type: ignore[override]
        return _paired(self.rows, self.columns)


@jax.tree_util.register_pytree_node_class
class RoutedBCSR(_Routed, sparse.BCSR):
    """A ``BCSR`` with routed ``indices``, which also holds the routed row of each entry."""

    _leaves = ("data", "indices", "indptr", "rows")
    rows: jax.Array

    def to_bcoo(self) -> sparse.BCOO:
        return sparse.BCOO((self.data, _paired(self.rows, self.indices)), shape=self.shape)

    def __matmul__(self, other: Any) -> Any:
        return self.to_bcoo() @ other

    def __rmatmul__(self, other: Any) -> Any:
        return other @ self.to_bcoo()


@dispatch.accepts_shard_arrays
def _paired(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.stack([rows, columns], -1)


def shard_matrix(matrix: Any, x: ShardArray, y: ShardArray | None = None) -> Any:
    """``matrix``, sharded for products ``y = matrix @ x`` inside `jshard.jit`.

    Each entry goes to the device that has its row of ``y``, and the indices get routes. A product,
    its transpose and their gradients then move each remote row of a vector once. Entries keep
    their order if they were sorted by row. Every process makes the call, with the whole matrix.

    Args:
      matrix: a ``BCOO`` or ``BCSR`` with two sparse dims and no batch dim, or a SciPy sparse
        matrix. The result is a ``BCSR`` for a matrix in either library's CSR format, and otherwise
        a ``BCOO``.
      x: an array whose dim 0 is split like the matrix's columns. Only its partition is read.
      y: the same for its rows. By default it is ``x``.

    >>> from jax.experimental import sparse
    >>> x = jshard.shard(np.arange(5.0), rows)
    >>> shift = jshard.graph.shard_matrix(sparse.BCOO.fromdense(np.eye(5, k=1)), x)
    >>> jshard.jit(lambda a, x: a @ x)(shift, x).tolist()
    [1.0, 2.0, 3.0, 4.0, 0.0]
    """
    if dispatch.inside_program.value:
        raise TypeError(
            "shard_matrix reads the matrix on the host, so it cannot run inside jshard.jit. Call "
            "it before, and pass its result as an argument."
        )
    data, rows, columns, indptr = _entries(matrix)
    y = x if y is None else y
    _partition("x", x, matrix.shape, 1)
    owners = _partition("y", y, matrix.shape, 0)
    shards = np.searchsorted(owners.bounds[1:-1], rows, side="right")
    order = np.argsort(shards, kind="stable")
    sizes = np.bincount(shards, minlength=owners.shards)

    def split(array: np.ndarray, sizes: Any = sizes) -> ShardArray:
        partitions = [Partition(owners.axes, sizes), *[None] * (array.ndim - 1)]
        return shard(array, Layout(y.layout.mesh, partitions))

    values = split(data[order])
    rows, columns = route(split(rows[order]), y), route(split(columns[order]), x)
    flags = (getattr(matrix, name, False) for name in _Routed._static[1:])
    static = (tuple(map(int, matrix.shape)), *flags)
    if indptr is None:
        return RoutedBCOO.tree_unflatten(static, (values, rows, columns))
    starts = split(indptr, (*owners.sizes[:-1], owners.sizes[-1] + 1))
    return RoutedBCSR.tree_unflatten(static, (values, columns, starts, rows))


def _entries(matrix: Any) -> tuple[np.ndarray, Any, Any, np.ndarray | None]:
    """The value, row and column of each entry, and for the CSR format where each row starts."""
    ours = isinstance(matrix, sparse.BCOO | sparse.BCSR)
    if not (ours or hasattr(matrix, "tocoo")):
        raise TypeError(
            f"shard_matrix got a {type(matrix).__name__}. Give a BCOO, a BCSR or a SciPy sparse "
            "matrix; split a dense one with jshard.shard."
        )
    if (matrix.n_batch, matrix.n_sparse) != (0, 2) if ours else matrix.ndim != 2:
        raise ValueError(
            f"shard_matrix needs two sparse dims and no batch dim, got {matrix!r}. Convert it with "
            "`update_layout(n_batch=0)`, or split its arrays with jshard.shard."
        )
    if isinstance(matrix, sparse.BCOO):
        rows, columns = np.asarray(matrix.indices).T
        return np.asarray(matrix.data), rows, columns, None
    if ours or matrix.format == "csr":
        data, columns, indptr = map(np.asarray, (matrix.data, matrix.indices, matrix.indptr))
        rows = np.searchsorted(indptr, np.arange(len(columns)), side="right") - 1
        fits = len(indptr) <= np.iinfo(columns.dtype).max
        dtype = columns.dtype if fits else np.int32
        return data, rows.astype(dtype), columns.astype(dtype), indptr
    entries = matrix.tocoo()
    return entries.data, entries.row, entries.col, None


def _partition(name: str, vector: ShardArray, shape: Sequence[int], dim: int) -> Partition:
    """The partition of the vector that goes with ``dim`` of the matrix."""
    partition = next(iter(vector.layout.partitions), None) if dispatch.is_sharded(vector) else None
    if not partition:
        raise TypeError(
            f"shard_matrix needs `{name}` to be a ShardArray that is split along dim 0, got "
            f"{vector if dispatch.is_sharded(vector) else type(vector)}. Use jshard.shard."
        )
    if partition.is_dynamic:
        raise ValueError(
            f"A sparse matrix has a static shape, and `{name}` has run-time sizes. Route its rows "
            "and columns with jshard.route, and build the BCOO inside jshard.jit."
        )
    if partition.length != shape[dim]:
        raise ValueError(
            f"A matrix of shape {tuple(shape)} needs `{name}` to have {shape[dim]} rows, got "
            f"{partition.length}. Pass `x` for its columns and `y` for its rows."
        )
    return partition
