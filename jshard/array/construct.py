"""Makes a ``ShardArray`` from a whole array or from its pieces."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jshard.array import blocks, dispatch, seal
from jshard.array.relayout import reshard, sealed
from jshard.array.shard_array import ShardArray
from jshard.errors import ShardAlignmentError
from jshard.layout import Dynamic, Layout
from jshard.layout.layout import shard_count
from jshard.layout.request import ShardingLike, Sizes, mesh_and_axes, request, sizes_by_dim

_MOST_DIMS = 64


def shard(x: Any, sharding: ShardingLike, sizes: Sizes = None) -> Any:
    """Splits ``x`` over a mesh, at any boundaries.

    Args:
      x: anything with ``shape``, ``dtype`` and slicing, such as a memmap; each process reads only
        its own parts. A ``jax.ShapeDtypeStruct`` gives an abstract array for ``.lower``.
      sharding: a ``NamedSharding``, a ``PartitionSpec`` under ``jax.set_mesh``, or a `Layout`.
      sizes: each shard's row count, or a `Dynamic`; ``{dim: sizes}`` for several sharded dims. By
        default sizes differ by at most one, the larger first.

    Inside `jshard.jit` it states the layout of ``x``.

    >>> jshard.shard(np.ones((17, 3)), rows).sizes(0)
    (5, 4, 4, 4)
    """
    if not hasattr(x, "shape"):
        x = np.asarray(x)
    if isinstance(x, ShardArray | jax.core.Tracer) or dispatch.inside_program.value:
        return reshard(x, sharding, sizes)
    shape, dtype = tuple(x.shape), jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    if isinstance(x, jax.ShapeDtypeStruct):
        return _abstract(shape, dtype, request(shape, sharding, sizes).layout)
    _check_processes_agree(shape, dtype, sharding, sizes)
    wanted = request(shape, sharding, sizes)
    layout = wanted.layout
    on_devices = isinstance(x, jax.Array) and not x.is_fully_replicated
    if layout.partial or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return reshard(x, sharding, sizes)
    if on_devices and isinstance(x.sharding, NamedSharding):
        return reshard(x, sharding, sizes)
    source = np.asarray(x) if isinstance(x, jax.Array) else x
    static = wanted.static_layout
    read: dict[str, Any] = {}

    def piece(_: Any, place: dict[str, int]) -> Any:
        rows = blocks.global_rows(static, place)
        if str(rows) not in read:
            read[str(rows)] = source[rows]
        return read[str(rows)]

    return sealed(blocks.build_padded(shape, dtype, static, piece), wanted)


def _from_every_process(value: Any) -> list[Any]:
    """Each process's ``value``, which is JSON data."""
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Each new length costs a compilation.
    padded = np.frombuffer(text.ljust(max(1 << longest.bit_length(), 256)), np.uint8)
    return [json.loads(text.tobytes()) for text in multihost_utils.process_allgather(padded)]


def _check_processes_agree(shape: Any, dtype: Any, sharding: ShardingLike, sizes: Sizes) -> None:
    """Processes with different layouts would run different programs, and hang or be wrong."""
    mesh = mesh_and_axes(sharding, _MOST_DIMS)[0]
    if not isinstance(mesh, Mesh) or not mesh.is_multi_process:
        return
    try:
        ours = f"{dtype}{list(shape)} in {request(shape, sharding, sizes).static_layout.partitions}"
    except ValueError as error:
        ours = f"the error '{error}'"
    first, *others = _from_every_process(ours)
    for process, theirs in enumerate(others, 1):
        if theirs != first:
            raise ShardAlignmentError(
                f"jshard.shard gives {first} on process 0, but {theirs} on process {process}. Pass "
                "the whole array and the same sizes on every process, or use jshard.from_shards."
            )


def _abstract(shape: Sequence[int], dtype: Any, layout: Layout) -> ShardArray:
    def struct(shape: Sequence[int], dtype: Any, sharding: NamedSharding) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    zeros = {name: [0] * p.shards for name, p in seal.dynamic_partitions(layout).items()}
    everywhere = NamedSharding(layout.mesh, PartitionSpec())
    leaves = jax.tree.map(
        lambda a: struct(a.shape, a.dtype, everywhere), seal.make_seal(layout, zeros)
    )
    padded = struct(layout.padded_shape(shape), dtype, layout.stored_sharding)
    return ShardArray(padded, layout, leaves)


def from_shards(
    pieces: Sequence[Any],
    sharding: ShardingLike,
    partial: Mapping[str, str] | None = None,
    *,
    sizes: Sizes = None,
) -> ShardArray:
    """Builds an array from one piece for each local device, in mesh order.

    Sizes are read from the pieces; every process of the mesh must make the call. Devices that
    differ only along a mesh axis which splits nothing hold the same piece, unless ``partial``
    (``{mesh axis: "sum" | "mean" | "max" | "min"}``) makes their pieces contributions to a pending
    reduction. ``sizes`` takes a `Dynamic`, or ``{dim: Dynamic}``, to make sizes run-time data.

    >>> jshard.from_shards([np.ones((n, 2)) for n in (3, 3, 3, 1)], rows).shape
    (10, 2)
    """
    if any(isinstance(p, jax.core.Tracer) for p in pieces):
        raise TypeError(
            "from_shards takes concrete pieces, but got a tracer. Call it outside jit and grad, "
            "or join the pieces with jnp.concatenate and call jshard.shard."
        )
    arrays = [np.asarray(p) for p in pieces]
    mesh, axes = mesh_and_axes(sharding, _MOST_DIMS)
    if isinstance(sharding, Layout) and partial is None:
        partial = sharding.partial
    mesh = blocks.concrete_mesh(Layout(mesh, (), partial))
    used = [*(a for dim_axes in axes for a in dim_axes), *(partial or {})]
    every = _describe_all(mesh, arrays, copied=shard_count(mesh, used) < mesh.size)
    dtype = _common_dtype(every, partial or {})
    _, axes = mesh_and_axes(sharding, len(every[0].shape))
    found = {dim: _dim_sizes(mesh, every, dim, dim_axes) for dim, dim_axes in enumerate(axes)}
    shape = tuple(sum(found[dim]) for dim in found)

    given = sizes_by_dim(sizes, axes)
    for dim, wish in given.items():
        if isinstance(wish, Dynamic) and wish.sizes is None:
            given[dim] = Dynamic(wish.name, wish.capacity, found[dim])
    for dim, dim_axes in enumerate(axes):
        stated = sharding.partitions[dim] if dim_axes and isinstance(sharding, Layout) else None
        if stated and stated.name:
            given.setdefault(dim, Dynamic(stated.name, stated.capacity, found[dim]))
        elif dim_axes and not stated:
            given.setdefault(dim, found[dim])
    wanted = request(shape, sharding, given).with_partial(partial)
    layout = wanted.static_layout
    for dim, partition in layout.sharded.items():
        if partition.sizes != found[dim]:
            raise ValueError(
                f"The pieces have sizes {found[dim]} along dim {dim}, but {partition.sizes} were "
                "asked for. Build the array first, then call jshard.reshard."
            )
    _check_replicas(mesh, every, layout)
    by_device = dict(zip(blocks.local_places(mesh), arrays))
    return sealed(blocks.build_padded(shape, dtype, layout, lambda d, _: by_device[d]), wanted)


class _Piece(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int


def _describe_all(mesh: Any, arrays: Sequence[np.ndarray], copied: bool) -> list[_Piece]:
    """Every device's piece, in mesh order. Checks of these fail on all processes or on none."""

    def describe(x: np.ndarray) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return x.shape, dtype.name, zlib.crc32(x.astype(dtype).tobytes()) if copied else 0

    described = {jax.process_index(): [describe(x) for x in arrays]}
    if mesh.is_multi_process:
        described = dict(enumerate(_from_every_process(described[jax.process_index()])))
    owners = [device.process_index for device in mesh.devices.flat]
    for process, pieces in described.items():
        if len(pieces) != owners.count(process):
            who = f"process {process}" if mesh.is_multi_process else "this process"
            raise ValueError(
                f"Got {len(pieces)} pieces, but {who} has {owners.count(process)} devices in the "
                "mesh. Give one piece a device, with zero rows for an empty shard."
            )
    ordered = (described[process].pop(0) for process in owners)
    return [_Piece(tuple(shape), jnp.dtype(dtype), checksum) for shape, dtype, checksum in ordered]


def _common_dtype(pieces: Sequence[_Piece], partial: Mapping[str, str]) -> np.dtype:
    shape, dtype, _ = pieces[0]
    for i, piece in enumerate(pieces):
        if piece.dtype != dtype:
            raise ValueError(
                f"Piece {i} has dtype {piece.dtype}, but piece 0 has dtype {dtype}. "
                "Cast the pieces to one dtype with `astype`."
            )
        if len(piece.shape) != len(shape):
            raise ValueError(
                f"Piece {i} has shape {piece.shape}, but piece 0 has shape {shape}. "
                "Give every piece the same number of dims, empty ones too."
            )
    if "mean" in partial.values() and not jnp.issubdtype(dtype, np.inexact):
        raise ValueError(f"A pending mean of {dtype} would be rounded. Use a float dtype.")
    return dtype


def _dim_sizes(
    mesh: Any, pieces: Sequence[_Piece], dim: int, axes: Sequence[str]
) -> tuple[int, ...]:
    first: dict[int, tuple[int, tuple[int, ...]]] = {}
    for i, place in enumerate(np.ndindex(mesh.devices.shape)):
        number = blocks.shard_number(mesh, dict(zip(mesh.axis_names, place)), axes)
        shape = pieces[i].shape
        j, other = first.setdefault(number, (i, shape))
        if shape[dim] != other[dim]:
            why = f"both hold shard {number} of it" if axes else "it is not sharded"
            raise ValueError(
                f"Piece {i} has shape {shape} and piece {j} has shape {other}. They must agree "
                f"in dim {dim}, since {why}. Fix the pieces, or split that dim in the spec."
            )
    return tuple(first[n][1][dim] for n in range(shard_count(mesh, axes)))


def _check_replicas(mesh: Any, pieces: Sequence[_Piece], layout: Layout) -> None:
    first: dict[int, int] = {}
    for i, place in enumerate(np.ndindex(mesh.devices.shape)):
        number = blocks.shard_number(mesh, dict(zip(mesh.axis_names, place)), layout.axes)
        j = first.setdefault(number, i)
        if pieces[i].checksum != pieces[j].checksum:
            raise ValueError(
                f"Pieces {j} and {i} differ, but the spec {layout.spec} makes them copies of one "
                "shard. Give equal pieces, split a dim over the other mesh axes, or pass "
                "`partial` if they are contributions to a reduction."
            )
