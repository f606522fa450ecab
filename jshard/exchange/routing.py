"""``jshard.route``."""

from __future__ import annotations

import operator
import warnings

import numpy as np

from jshard.array import ShardArray, blocks, dispatch
from jshard.array.alignment import check_meshes
from jshard.array.construct import shard
from jshard.array.processes import allgather
from jshard.errors import ShardAlignmentError
from jshard.exchange.route import Plan, Route, checksum
from jshard.exchange.route_tables import tabulate
from jshard.layout import Dynamic, Layout, Partition
from jshard.source import Site


def route(
    indices: ShardArray, into: ShardArray, *, dim: int = 0, ghost_capacity: int | None = None
) -> ShardArray:
    """The same index array, carrying a plan for exchanging the rows of ``into`` that it names.

    Inside `jshard.jit`, ``x[indices]``, ``jnp.take``, ``x.at[indices]`` and the ``segment_sum``
    family then move each remote row once, for any ``x`` that is split like ``into``. An index that
    is computed on loses its route, and stays right. Every process of the mesh makes the call, and
    reads only its own indices.

    Args:
      indices: global indices of any shape, split over at least the mesh axes of ``into``'s dim.
      into: an array that is split like those to be indexed. Only its partition is read.
      dim: the dim of ``into`` that the indices name.
      ghost_capacity: the most distinct rows that a shard may name of any one other shard. The
        plan's shape then does not depend on the indices, so with `Dynamic` sizes a new graph
        needs no new compilation.

    >>> nodes = jshard.shard(np.arange(17.0) * 10, rows, sizes=(5, 0, 9, 3))
    >>> senders = jshard.route(jshard.shard(np.array([0, 5, 5, 13, 16]), rows), into=nodes)
    >>> jshard.jit(lambda x, i: x[i])(nodes, senders).tolist()
    [0.0, 50.0, 50.0, 130.0, 160.0]
    """
    target = _target(indices, into, dim)
    if ghost_capacity is not None:
        ghost_capacity = _checked_capacity(ghost_capacity)
    layout, mesh = indices.layout, blocks.concrete_mesh(indices.layout)
    today = Partition(target.axes, into.sizes(dim), target.capacity)
    numbers = {
        device: blocks.shard_number(mesh, place, layout.axes)
        for device, place in blocks.local_places(mesh).items()
    }
    local = blocks.local_pieces(indices.padded, indices._static_layout)
    pieces = {numbers[device]: piece for device, (_, piece) in local.items()}

    def merge(x: np.ndarray) -> np.ndarray:
        return allgather(x, mesh).max(0)

    if merge(np.array(any((i != i.astype(np.int32)).any() for i in pieces.values()))):
        raise ValueError(
            f"Some of the indices {indices} do not fit int32, to which JAX narrows them. Mark an "
            "index that names no row with the length of the dim."
        )
    tables = tabulate(
        today if today.length else _one_row(today),
        {a: mesh.shape[a] for a in layout.axes},
        {n: _rows(piece, today.length) for n, piece in pieces.items()},
        [n for n, piece in pieces.items() if piece.min(initial=0) < 0],
        ghost_capacity,
        merge,
    )
    plan = Plan(target, layout.axes, tuple(r for r in tables.rounds if r.rows), ghost_capacity)
    table = tables.table
    if ghost_capacity is None and any(p.is_dynamic for p in (target, *layout.sharded.values())):
        warnings.warn(
            "With jshard.Dynamic sizes, a route needs a ghost_capacity; without one, whole blocks "
            f"go round the ring. These indices need a ghost_capacity of {tables.largest} or more.",
            stacklevel=2,
        )
        plan, table = Plan(target, layout.axes, None), table[:, -1:]
    slots = blocks.build_padded(
        indices.shape, np.int32, layout, lambda device, _: tables.slots[numbers[device]]
    )
    each = Partition(layout.axes, [table.shape[1]] * len(table))
    sharded_table = shard(table.ravel(), Layout(mesh, [each]))
    owners = None
    if target.name:
        sizes = Dynamic(target.name, target.capacity, today.sizes)
        owners = shard(np.zeros(today.length, bool), Layout(mesh, [today]).stored_sharding, sizes)
    total = checksum(indices.padded, slots, sharded_table.padded)
    carried = Route(ShardArray(slots, layout), sharded_table, owners, total, plan)
    routed = ShardArray(indices.padded, layout, indices._seal, carried)
    vars(routed)["_route_intact"] = True
    return routed


def _rows(indices: np.ndarray, length: int) -> np.ndarray:
    """The row that ``x[indices]`` reads."""
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + length, indices).clip(0, max(length - 1, 0))


def _one_row(empty: Partition) -> Partition:
    """Gives indices into an empty sample, which are all out of range, a row of padding to name."""
    return Partition(empty.axes, (1, *empty.sizes[1:]), empty.capacity)


def _checked_capacity(capacity: int) -> int:
    if isinstance(capacity, bool) or not hasattr(capacity, "__index__") or capacity < 0:
        raise ValueError(
            f"ghost_capacity must be an integer from 0 up, got {capacity!r}. Give the most "
            "rows that a shard names of any one other shard."
        )
    return operator.index(capacity)


def _target(indices: ShardArray, into: ShardArray, dim: int) -> Partition:
    """The partition that a route will serve, once the arguments have been checked."""
    if dispatch.inside_program.value:
        raise TypeError(
            "jshard.route reads the indices on the host, so it cannot run inside jshard.jit. "
            "Call it before, and pass its result as an argument."
        )
    for name, x in (("indices", indices), ("into", into)):
        if not isinstance(x, ShardArray):
            raise TypeError(
                f"jshard.route needs a ShardArray as `{name}`, got {type(x).__name__}. Split it "
                "with jshard.shard first."
            )
    if not indices._is_concrete:
        raise TypeError(
            f"jshard.route reads the indices on the host, but {indices} has no values. Call it on "
            "concrete arrays, outside jit and grad."
        )
    if indices.dtype.kind not in "iu":
        raise TypeError(
            f"jshard.route needs integer indices, got {indices.dtype}. Use `astype(int)`."
        )
    if indices.layout.partial:
        raise ValueError(f"{indices} has a pending reduction. Resolve it with jshard.reshard.")
    if not -into.ndim <= dim < into.ndim or not (target := into.layout.partitions[dim]):
        raise ValueError(
            f"jshard.route found no sharded dim {dim} in {into}. Pass the `dim` that the indices "
            "name; a dim that is whole on every device needs no route."
        )
    site = Site.here("jshard.route")
    check_meshes([("`indices`", indices.layout), ("`into`", into.layout)], site)
    if not set(target.axes) <= set(indices.layout.axes):
        raise ShardAlignmentError(
            f"{site} needs the indices split over the mesh axes {target.axes} that split dim {dim} "
            f"of `into`, but they are split over {indices.layout.axes}. Move them with "
            "jshard.reshard, or index with no route."
        )
    return target.declared()
