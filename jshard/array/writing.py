"""Writes a ``ShardArray`` into a chunked file at its logical shape, each process its own rows."""

from __future__ import annotations

import collections
import math
import os
import pathlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.array import blocks, chunks, sources
from jshard.array.chunks import Box, Cuts
from jshard.array.construct import in_memory
from jshard.array.processes import together, without_mesh
from jshard.array.relayout import reshard
from jshard.array.shard_array import ShardArray

_CHUNK_BYTES = 1 << 23

DimNames = Sequence[Hashable]


def write(
    target: Any,
    x: ShardArray | Mapping[str, ShardArray],
    *,
    dims: DimNames | Mapping[str, DimNames] | None = None,
    at: Any = (),
) -> None:
    """Writes ``x`` into a Zarr store or a TensorStore, with no whole copy on a host or a device.

    Every process of the mesh makes the call, and writes its own rows. The chunks need not line up
    with the shards. When it returns, all rows are written.

    Args:
      target: a Zarr array or a TensorStore; in one process, also an HDF5 dataset or a memmap. For a
        dict, the path or store of a Zarr group, in which missing arrays are created.
      x: a ``ShardArray``, or a dict of them by name.
      dims: a name for each dim of ``x``; for a dict, either for all its arrays or by name. xarray
        needs them on a new array. An array that exists must have the same, in any order.
      at: integers and slices that choose the part of ``target`` to write, such as one time.

    >>> out = np.zeros((2, 5))
    >>> jshard.write(out, jshard.shard(np.arange(5.0), rows), at=1)
    >>> out[1].tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0]
    """
    if isinstance(x, Mapping):
        names = dims if isinstance(dims, Mapping) else dict.fromkeys(x, dims)
        for name in sorted(x, key=str):  # In one order in every process.
            try:
                array = _resolved(x[name])
                given = _names(names.get(name), array)
                _write(_member(target, name, array, given, at), array, given, at)
            except Exception as error:
                error.add_note(f"jshard.write was writing {name!r}.")
                raise
    elif not hasattr(target, "shape") or isinstance(dims, Mapping):
        raise TypeError(
            f"jshard.write got one array, for the target {target!r} with dims={dims!r}. To write "
            "into a Zarr group, pass {name: array}; else pass an open array and a list of names."
        )
    else:
        x = _resolved(x)
        _write(target, x, _names(dims, x), at)


def _resolved(x: Any) -> ShardArray:
    if not isinstance(x, ShardArray) or not x._is_concrete:
        raise TypeError(
            f"jshard.write needs a ShardArray with values, got {type(x).__name__} of shape "
            f"{np.shape(getattr(x, 'padded', x))}. Shard it first, and write outside jit."
        )
    if not x.layout.partial:
        return x
    with without_mesh():
        return reshard(in_memory(x, None), x._static_layout.with_partial(None))


def _names(dims: DimNames | None, x: ShardArray) -> tuple[Hashable, ...] | None:
    names = (dims,) if isinstance(dims, str) else dims
    if names is not None and not len(set(names)) == len(names) == x.ndim:
        raise ValueError(f"Got dims={dims!r} for shape {x.shape}. Give each dim its own name.")
    return None if names is None else tuple(names)


def _member(target: Any, name: str, x: ShardArray, dims: DimNames | None, at: Any) -> Any:
    """The array ``name`` of a Zarr group, which the first process creates if need be."""
    try:
        import zarr
    except ModuleNotFoundError as error:
        error.add_note("jshard.write needs the package zarr to write into a Zarr group.")
        raise
    if isinstance(target, zarr.Group):
        target = target.store_path
    store = os.fspath(target) if isinstance(target, os.PathLike) else target
    mesh = blocks.concrete_mesh(x.layout)
    with together(mesh):
        if jax.process_index() == mesh.devices.flat[0].process_index:
            group = zarr.open_group(store, mode="a", use_consolidated=False)
            if name not in group:
                if at != ():
                    raise ValueError(f"The group has no array {name!r} to take at={at!r} of.")
                _create(group, name, x, dims)
                # A reader would trust the old list of arrays, in any group above the new one.
                for parent in pathlib.PurePosixPath("/", group.path, name).parents:
                    above = zarr.open_group(group.store, path=str(parent)[1:], mode="r")
                    if above.metadata.consolidated_metadata is not None:
                        zarr.consolidate_metadata(group.store, above.path)
    with together(mesh):
        return zarr.open_group(store, mode="r+", use_consolidated=False)[name]


def _create(group: Any, name: str, x: ShardArray, dims: DimNames | None) -> None:
    for other, array in group.arrays():
        for dim, length in zip(sources.open_source(array).names, array.shape):
            if dim and not dims and x.ndim:
                raise ValueError(
                    f"The group's array {other!r} has named dims, and xarray could no longer open "
                    "a group in which one array has none. Name the new array's with `dims`."
                )
            if dims and dim in dims and x.shape[dims.index(dim)] != length:
                raise ValueError(
                    f"The dim {dim!r} has length {length} in the group's array {other!r}, but the "
                    f"new array has shape {x.shape} and dims {dims}. Correct or rename its dims."
                )
    # Zarr has none of JAX's narrow types, and float32 holds them all.
    dtype = x.dtype if x.dtype.kind in "biuc" or x.dtype.char in "efd" else np.dtype(np.float32)
    options: dict[str, Any] = {"dimension_names": dims}
    if group.metadata.zarr_format == 2:
        # There xarray takes any fill value for a mark of missing data.
        named = {"_ARRAY_DIMENSIONS": list(dims or ())} if dims or not x.ndim else None
        options = {"attributes": named, "fill_value": None}
    chunk = chunk_shape(x, _CHUNK_BYTES)
    group.create_array(name, shape=x.shape, dtype=dtype, chunks=tuple(chunk), **options)


def chunk_shape(x: ShardArray | jax.Array | np.ndarray, most_bytes: int) -> list[int]:
    """The shape for one file to hold: an even shard, or a part of it if that is large."""
    chunk = [max(n, 1) for n in x.shape]
    for dim, p in x.layout.sharded.items() if isinstance(x, ShardArray) else ():
        chunk[dim] = -(-chunk[dim] // p.shards)
    for dim in range(len(chunk)):
        while chunk[dim] > 1 and math.prod(chunk) * x.dtype.itemsize > most_bytes:
            chunk[dim] = -(-chunk[dim] // 2)
    return chunk


class _Region:
    """The part of a target that ``at`` chooses, and where each box of ``x`` lies in the target."""

    def __init__(self, target: Any, x: ShardArray, dims: DimNames | None, at: Any) -> None:
        self.shape = tuple(target.shape)
        index = at if isinstance(at, tuple) else (at,)
        if sum(i is ... for i in index) == 1:
            before = next(place for place, i in enumerate(index) if i is ...)
            rest = (slice(None),) * (len(self.shape) - len(index) + 1)
            index = (*index[:before], *rest, *index[before + 1 :])
        try:
            index += (slice(None),) * (len(self.shape) - len(index))
            self._rows = [range(n)[i] for n, i in zip(self.shape, index, strict=True)]
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"at={at!r} is no part of a target of shape {self.shape}. Give an integer in range "
                "or a slice for each of its first dims."
            ) from error
        kept = [dim for dim, rows in enumerate(self._rows) if isinstance(rows, range)]
        # The dim of the target that each dim of `x` goes to.
        self.places = kept
        names = sources.open_source(target).names
        if dims is not None and any(names):
            if collections.Counter(dims) != collections.Counter(names[dim] for dim in kept):
                raise ValueError(
                    f"Got dims={dims}, but the part to write has the dims "
                    f"{tuple(names[dim] for dim in kept)}. Use those names."
                )
            self.places = [next(dim for dim in kept if names[dim] == name) for name in dims]
        part = [self._rows[dim] for dim in self.places]
        if tuple(map(len, part)) != x.shape or any(rows.step != 1 for rows in part):
            raise ValueError(
                f"Cannot write shape {x.shape} into a part of shape {tuple(map(len, part))} of a "
                f"target of shape {self.shape}. Choose one of equal shape with `at`, without steps."
            )

    def box(self, rows: Box) -> Box:
        """Where ``rows`` of ``x`` go."""
        box = [slice(r, r + 1) if isinstance(r, int) else slice(0) for r in self._rows]
        for dim, part in zip(self.places, rows):
            first = self._rows[dim].start
            box[dim] = slice(first + part.start, first + part.stop)
        return tuple(box)

    def arranged(self, piece: np.ndarray) -> np.ndarray:
        """A view of a piece of ``x`` that has the target's dims."""
        chosen = tuple(dim for dim in range(len(self.shape)) if dim not in self.places)
        return np.expand_dims(piece.transpose(np.argsort(self.places).tolist()), chosen)


def _write(target: Any, x: ShardArray, dims: DimNames | None, at: Any) -> None:
    layout = x._static_layout
    mesh = blocks.concrete_mesh(layout)
    with together(mesh):
        target, dtype, cuts = _opened(target, x, mesh.is_multi_process)
        region = _Region(target, x, dims, at)
    boxes = {}
    for index, device in np.ndenumerate(mesh.devices):
        place = dict(zip(mesh.axis_names, index))
        box = region.box(chunks.bounded(blocks.global_rows(layout, place), x.shape))
        is_copy = any(i for axis, i in place.items() if axis not in layout.axes)
        if not is_copy and chunks.overlap(box, box) is not None:
            boxes[device] = box
    turns = _turns(boxes, cuts)
    for turn in range(max(turns.values(), default=0) + 1):
        with together(mesh):
            mine = turns.get(jax.process_index()) == turn
            for device, (_, piece) in blocks.local_pieces(x.padded, layout).items() if mine else ():
                if device in boxes:
                    box = boxes[device]
                    for tile in chunks.tiles([box], cuts, region.shape, dtype.itemsize):
                        values = region.arranged(piece)[chunks.within(tile, box)]
                        target[tile] = _cast(values, dtype)


def _opened(target: Any, x: ShardArray, shared: bool) -> tuple[Any, np.dtype, Cuts]:
    """The target, its dtype, and the cuts between the files that it writes whole."""
    if sources.is_a(target, "tensorstore", "TensorStore"):
        target = target.translate_to[0] if target.shape else target
        grid = target.chunk_layout
        cuts = sources.regular_cuts(target.shape, grid.write_chunk.shape, grid.grid_origin)
        return target, _checked(x, target.dtype.numpy_dtype), cuts
    if sources.is_a(target, "zarr", "Array"):
        # What Zarr calls a shard is one file of many chunks.
        cuts = sources.regular_cuts(target.shape, target.shards or target.chunks)
    elif shared or not (isinstance(target, np.ndarray) or sources.is_a(target, "h5py", "Dataset")):
        raise TypeError(
            f"jshard.write cannot write into a {type(target).__name__}"
            f"{' from several processes' * shared}. Give it a Zarr array or a TensorStore."
        )
    else:
        cuts = sources.regular_cuts(target.shape, getattr(target, "chunks", None))
    if hasattr(target, "attrs") and set(sources.PACKING) & set(target.attrs):
        raise ValueError(
            f"The target holds packed values ({sources.encoding_of(target)}), so these would be "
            "read back changed. Write into an array that is not packed."
        )
    return target, _checked(x, target.dtype), cuts


def _checked(x: ShardArray, dtype: np.dtype) -> np.dtype:
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    ours, theirs = ([jnp.issubdtype(t, kind) for kind in kinds] for t in (x.dtype, dtype))
    if not (any(ours) and any(theirs)) or ours.index(True) > theirs.index(True):
        raise TypeError(f"A target of {dtype} cannot hold {x.dtype}. Convert with `astype` first.")
    return dtype


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        cast = np.asarray(values, dtype)
    lost = cast != values if cast.dtype.kind in "iu" else np.isfinite(values) & ~np.isfinite(cast)
    if lost.any():
        raise ValueError(f"{values[lost][0]} does not fit the target's {dtype}.")
    return cast


def _turns(boxes: Mapping[jax.Device, Box], cuts: Cuts) -> dict[int, int]:
    """When each process writes, so that no two change one chunk at once, and lose a write."""
    touched = collections.defaultdict(list)
    for device, box in boxes.items():
        touched[device.process_index].append(chunks.chunks_of(box, cuts))
    turns: dict[int, int] = {}
    for process, ours in sorted(touched.items()):
        taken = {
            turn
            for other, turn in turns.items()
            if any(chunks.overlap(a, b) is not None for a in ours for b in touched[other])
        }
        turns[process] = min(set(range(len(taken) + 1)) - taken)
    return turns
