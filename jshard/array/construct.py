"""Makes a ``ShardArray`` from a whole array or from its pieces."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jshard.array import blocks, dispatch, sources
from jshard.array.processes import from_every_process, together
from jshard.array.relayout import abstract, in_memory, reshard, sealed
from jshard.array.shard_array import ShardArray
from jshard.errors import ShardAlignmentError
from jshard.layout import Dynamic, Layout
from jshard.layout.layout import shard_count
from jshard.layout.request import (
    DimSizes,
    ShardingLike,
    Sizes,
    mesh_and_axes,
    request,
    sizes_by_dim,
)

_MOST_DIMS = 64


def shard(
    x: Any,
    sharding: ShardingLike,
    sizes: Sizes | Mapping[Any, DimSizes] = None,
    *,
    dims: str | Sequence[Hashable] | None = None,
) -> Any:
    """Splits ``x`` over a mesh, at any boundaries.

    Args:
      x: anything with ``shape``, ``dtype`` and slicing, such as a memmap, a Zarr array, a
        TensorStore, an HDF5 or netCDF variable or an xarray ``DataArray``. Each process reads only
        its own rows, and each chunk once. An xarray ``Dataset`` gives a dict of its data variables.
        A ``jax.ShapeDtypeStruct`` gives an abstract array for ``.lower``.
      sharding: a ``NamedSharding``, a ``PartitionSpec`` under ``jax.set_mesh``, or a `Layout`.
      sizes: each shard's row count, or a `Dynamic`; ``{dim: sizes}`` for several sharded dims. By
        default sizes differ by at most one, the larger first.
      dims: if ``x`` has named dims, the name of the dim that each entry of the spec splits. They
        are then the keys of ``sizes`` too. The result has its dims in the order of ``x``.

    Inside `jshard.jit` it states the layout of ``x``.

    >>> jshard.shard(np.ones((17, 3)), rows).sizes(0)
    (5, 4, 4, 4)
    """
    if dims is not None or sources.is_a(x, "xarray", "Dataset"):
        return _shard_by_name(x, sharding, sizes, (dims,) if isinstance(dims, str) else dims)
    return shard_in(x, sharding, sizes, blocks.memory_kind(sharding))


def shard_in(x: Any, sharding: ShardingLike, sizes: Sizes, kind: str | None) -> Any:
    """`shard` into the memory of that kind, of which a `Layout` says nothing."""
    if isinstance(x, np.ma.MaskedArray) or not hasattr(x, "shape"):
        with _in_step(sharding):
            x = sources.unmasked(x)
    if isinstance(x, ShardArray | jax.core.Tracer) or dispatch.inside_program.value:
        return _resharded(x, sharding, sizes, kind)
    source = sources.open_source(x)
    shape, dtype = source.shape, _device_dtype(source.dtype)
    if isinstance(x, jax.ShapeDtypeStruct):
        return abstract(shape, dtype, request(shape, sharding, sizes).layout, kind)
    _check_processes_agree(shape, dtype, sharding, sizes)
    wanted = request(shape, sharding, sizes)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return _resharded(x, sharding, sizes, kind)
    if isinstance(x, jax.Array):
        split = not x.is_fully_replicated and isinstance(x.sharding, NamedSharding)
        if split or wanted.layout.partial:
            return _resharded(x, sharding, sizes, kind)
        source = sources.open_source(np.asarray(x))
    with _in_step(sharding):
        padded = blocks.read_padded(source, dtype, wanted.static_layout.with_partial(None), kind)
    x = sealed(padded, wanted.with_partial(None))
    return _resharded(x, sharding, sizes, kind) if wanted.layout.partial else x


def _shared_mesh(sharding: ShardingLike) -> Mesh | None:
    """The mesh of ``sharding``, if several processes have devices in it."""
    mesh = None if dispatch.inside_program.value else mesh_and_axes(sharding, _MOST_DIMS)[0]
    return mesh if isinstance(mesh, Mesh) and mesh.is_multi_process else None


def _in_step(sharding: ShardingLike) -> contextlib.AbstractContextManager[None]:
    mesh = _shared_mesh(sharding)
    return together(mesh) if mesh else contextlib.nullcontext()


def _device_dtype(dtype: Any) -> Any:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return dtype
    dtype = np.dtype(dtype)
    if dtype.kind in "mM" or not (jnp.issubdtype(dtype, np.number) or dtype.kind == "b"):
        raise TypeError(f"An array of {dtype} does not hold numbers. Convert it, or leave it out.")
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def _resharded(x: Any, sharding: ShardingLike, sizes: Sizes, kind: str | None) -> Any:
    if blocks.memory_kind(x) and isinstance(x, jax.Array):
        x = jax.device_put(x, x.sharding.with_memory_kind("device"))
    return in_memory(reshard(in_memory(x, None), sharding, sizes), kind)


def _shard_by_name(
    x: Any, sharding: ShardingLike, sizes: Any, dims: Sequence[Hashable] | None
) -> Any:
    """`shard`, where the entries of the spec are for the dims called ``dims``."""
    many = sources.is_a(x, "xarray", "Dataset")
    present = tuple(x.sizes) if many else sources.open_source(x).names
    if not any(present):
        raise ValueError(
            f"Got dims={dims!r}, but this {type(x).__name__} has no names for its dims. Leave "
            "`dims` out, and give the spec an entry for each dim in order."
        )
    if dims is None:
        raise ValueError(f"Say which of the Dataset's dims {present} to split, with `dims`.")
    for name in dims:
        if present.count(name) != 1 or list(dims).count(name) > 1:
            raise ValueError(
                f"Cannot split the dim {name!r} of dims={tuple(dims)}: the {type(x).__name__} has "
                f"the dims {present}. Name some of those, each once."
            )
    mesh, axes = mesh_and_axes(sharding, _MOST_DIMS)
    given = sharding if isinstance(sharding, PartitionSpec) else sharding.spec
    if any(axes[len(dims) :]) or len(given) < len(dims):
        raise ValueError(f"dims={tuple(dims)} does not fit {given}. Give one name for each entry.")
    if isinstance(sizes, Mapping):
        if unknown := [name for name in sizes if name not in dims]:
            raise ValueError(f"sizes has the key {unknown[0]!r}. Use the names {tuple(dims)}.")
        sizes = {list(dims).index(name): value for name, value in sizes.items()}
    by_entry = sizes_by_dim(sizes, axes)

    def one(x: Any) -> ShardArray:
        names = sources.open_source(x).names
        entries = [list(dims).index(name) if name in dims else None for name in names]
        if isinstance(sharding, Layout):
            partitions = [None if i is None else sharding.partitions[i] for i in entries]
            placed: ShardingLike = Layout(mesh, partitions, sharding.partial)
        else:
            spec = PartitionSpec(*(None if i is None else axes[i] or None for i in entries))
            placed = NamedSharding(mesh, spec, memory_kind=blocks.memory_kind(sharding))
        return shard(x, placed, {d: by_entry[i] for d, i in enumerate(entries) if i in by_entry})

    if not many:
        return one(x)
    arrays = {}
    # Zarr lists a group's arrays as their files arrive, so in another order in each process.
    for name in sorted(x.data_vars, key=str):
        try:
            arrays[name] = one(x[name])
        except Exception as error:
            error.add_note(f"That is the variable {name!r}. To leave it out, use `drop_vars`.")
            raise
    return arrays


def _check_processes_agree(shape: Any, dtype: Any, sharding: ShardingLike, sizes: Sizes) -> None:
    """Processes with different layouts would run different programs, and hang or be wrong."""
    if not (mesh := _shared_mesh(sharding)):
        return
    try:
        ours = f"{dtype}{list(shape)} in {request(shape, sharding, sizes).static_layout.partitions}"
    except ValueError as error:
        ours = f"the error '{error}'"
    (lowest, first), *others = from_every_process(ours, mesh).items()
    for process, theirs in others:
        if theirs != first:
            raise ShardAlignmentError(
                f"jshard.shard gives {first} on process {lowest}, but {theirs} on process "
                f"{process}. Pass the whole array and the same sizes on every process, or use "
                "jshard.from_shards."
            )


def from_shards(
    pieces: Iterable[Any],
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
    pieces = list(pieces)
    if any(isinstance(p, jax.core.Tracer) for p in pieces):
        raise TypeError(
            "from_shards takes concrete pieces, but got a tracer. Call it outside jit and grad, "
            "or join the pieces with jnp.concatenate and call jshard.shard."
        )
    with _in_step(sharding):
        arrays = [_whole(p) for p in pieces]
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
    kind = blocks.memory_kind(sharding)
    padded = blocks.build_padded(shape, dtype, layout, lambda d, _: by_device[d], kind)
    return sealed(padded, wanted)


def _whole(piece: Any) -> np.ndarray:
    if hasattr(piece, "shape") and not isinstance(piece, jax.Array | ShardArray):
        source = sources.open_source(piece)
        piece = source.read((slice(None),) * len(source.shape))
    values = sources.unmasked(piece)
    return values.astype(_device_dtype(values.dtype), copy=False)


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
        described = from_every_process(described[jax.process_index()], mesh)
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
                f"in dim {dim}, since {why}. Fix the pieces, or split that dim in the spec. For "
                "a batch of samples of different sizes, use jshard.shard_samples."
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
