"""Makes a ``ShardArray`` from a whole array in memory, or from its pieces.

`jshard.shard` and `jshard.from_shards` add files and pytrees to these, in `jshard.io`.

Each device is given only its own rows, padded to the capacity:

>>> from jshard.array.construct import shard
>>> shard(np.arange(1, 6), rows, (2, 0, 2, 1)).padded.tolist()
[1, 2, 0, 0, 3, 4, 5, 0]
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jshard.array import blocks, dispatch, sources
from jshard.array.processes import from_every_process, together
from jshard.array.relayout import abstract, from_stored, in_memory, reshard
from jshard.array.shard_array import ShardArray
from jshard.errors import ShardAlignmentError
from jshard.layout import Dynamic, Layout
from jshard.layout.layout import shard_count
from jshard.layout.request import ShardingLike, Sizes, mesh_and_axes, request, sizes_by_dim

MOST_DIMS = 64


def shard(x: Any, sharding: ShardingLike, sizes: Sizes = None) -> Any:
    """Splits one array in memory over a mesh, as `jshard.shard` does."""
    return shard_in(x, sharding, sizes, blocks.memory_kind(sharding))


def shard_in(
    x: Any, sharding: ShardingLike, sizes: Sizes, kind: str | None, label: str = "The array"
) -> Any:
    """`shard` into the memory of that kind, of which a `Layout` says nothing."""
    if isinstance(x, ShardArray | jax.core.Tracer):
        return _resharded(x, sharding, sizes, kind)
    if dispatch.inside_program.value:
        x = x if isinstance(x, jax.Array) else sources.narrowed(x, label)
        return _resharded(x, sharding, sizes, kind)
    if isinstance(x, np.ma.MaskedArray) or not (hasattr(x, "shape") and hasattr(x, "dtype")):
        with _in_step(sharding):
            x = sources.unmasked(x)
    shape, dtype = tuple(x.shape), sources.device_dtype(x.dtype)
    weak = getattr(x, "weak_type", False)
    if isinstance(x, jax.ShapeDtypeStruct):
        return abstract(shape, dtype, request(shape, sharding, sizes).layout, kind, weak)
    if isinstance(x, jax.Array):
        split = not x.is_fully_replicated and isinstance(x.sharding, NamedSharding)
        pending = isinstance(sharding, Layout) and sharding.partial
        if split or pending or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            _check_processes_agree(shape, dtype, sharding, sizes)
            return _resharded(x, sharding, sizes, kind)
        x = np.asarray(x)

    def padded(layout: Layout, kind: str | None) -> jax.Array:
        def piece(_: jax.Device, place: dict[str, int]) -> np.ndarray:
            return sources.narrowed(x[blocks.global_rows(layout, place)], label)

        return blocks.weakened(blocks.build_padded(shape, dtype, layout, piece, kind), weak)

    return from_padded(padded, shape, dtype, sharding, sizes, kind)


def from_padded(
    padded: Callable[[Layout, str | None], jax.Array],
    shape: tuple[int, ...],
    dtype: np.dtype,
    sharding: ShardingLike,
    sizes: Sizes,
    kind: str | None,
) -> ShardArray:
    """The array around ``padded(layout, kind)``. If that raises in one process, it does in all."""
    _check_processes_agree(shape, dtype, sharding, sizes)
    wanted = request(shape, sharding, sizes)
    with _in_step(sharding):
        data = padded(wanted.static_layout.with_partial(None), kind)
    x = from_stored(data, wanted.with_partial(None))
    return _resharded(x, sharding, sizes, kind) if wanted.layout.partial else x


def _shared_mesh(sharding: ShardingLike) -> Mesh | None:
    """The mesh of ``sharding``, if several processes have devices in it."""
    mesh = None if dispatch.inside_program.value else mesh_and_axes(sharding, MOST_DIMS)[0]
    return mesh if isinstance(mesh, Mesh) and mesh.is_multi_process else None


def _in_step(sharding: ShardingLike) -> contextlib.AbstractContextManager[None]:
    mesh = _shared_mesh(sharding)
    return together(mesh) if mesh else contextlib.nullcontext()


def _resharded(x: Any, sharding: ShardingLike, sizes: Sizes, kind: str | None) -> Any:
    if blocks.memory_kind(x) and not isinstance(x, ShardArray):
        x = jax.device_put(x, x.sharding.with_memory_kind("device"))
    return in_memory(reshard(in_memory(x, None), sharding, sizes), kind)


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
    """Builds an array from one piece in memory a local device, as `jshard.from_shards` does."""
    with _in_step(sharding):
        arrays = [_on_host(piece, f"Piece {i}") for i, piece in enumerate(pieces)]
    mesh, axes = mesh_and_axes(sharding, MOST_DIMS)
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
    for dim, dim_axes in enumerate(axes):
        stated = sharding.partitions[dim] if dim_axes and isinstance(sharding, Layout) else None
        if stated and stated.name:
            given.setdefault(dim, Dynamic(stated.name, stated.capacity))
        elif dim_axes and not stated:
            given.setdefault(dim, found[dim])
        if isinstance(wish := given.get(dim), Dynamic) and wish.sizes is None:
            given[dim] = Dynamic(wish.name, wish.capacity, found[dim])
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
    return from_stored(padded, wanted)


def _on_host(piece: Any, label: str) -> np.ndarray:
    if isinstance(piece, jax.core.Tracer):
        raise TypeError(
            "from_shards takes concrete pieces, but got a tracer. Call it outside jit and grad, "
            "or join the pieces with jnp.concatenate and call jshard.shard."
        )
    return sources.narrowed(piece, label)


class _Piece(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int


def _describe_all(mesh: Mesh, arrays: Sequence[np.ndarray], copied: bool) -> list[_Piece]:
    """Every device's piece, in mesh order. Checks of these fail on all processes or on none."""
    own = [(x.shape, x.dtype.name, zlib.crc32(x.tobytes()) if copied else 0) for x in arrays]
    described = from_every_process(own, mesh)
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


def _holders(mesh: Mesh, axes: Sequence[str]) -> list[tuple[int, int]]:
    """For each piece, its shard of ``axes``, and the first piece that has that shard."""
    numbers = [blocks.shard_number(mesh, place, axes) for place in blocks.places(mesh).values()]
    firsts = np.unique(numbers, return_index=True)[1].tolist()
    return [(number, firsts[number]) for number in numbers]


def _dim_sizes(
    mesh: Mesh, pieces: Sequence[_Piece], dim: int, axes: Sequence[str]
) -> tuple[int, ...]:
    holders = _holders(mesh, axes)
    for i, (number, j) in enumerate(holders):
        if (shape := pieces[i].shape)[dim] != (other := pieces[j].shape)[dim]:
            why = f"both hold shard {number} of it" if axes else "it is not sharded"
            raise ValueError(
                f"Piece {i} has shape {shape} and piece {j} has shape {other}. They must agree "
                f"in dim {dim}, since {why}. Fix the pieces, or split that dim in the spec. For "
                "a batch of samples of different sizes, use jshard.shard_samples."
            )
    return tuple(pieces[j].shape[dim] for _, j in sorted(set(holders)))


def _check_replicas(mesh: Mesh, pieces: Sequence[_Piece], layout: Layout) -> None:
    for i, (_, j) in enumerate(_holders(mesh, layout.axes)):
        if pieces[i].checksum != pieces[j].checksum:
            raise ValueError(
                f"Pieces {j} and {i} differ, but the spec {layout.spec} makes them copies of one "
                "shard. Give equal pieces, split a dim over the other mesh axes, or pass "
                "`partial` if they are contributions to a reduction."
            )
