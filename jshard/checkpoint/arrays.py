"""Writes arrays of logical shape into an Orbax checkpoint, each process its own rows."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jshard.array import ShardArray, blocks
from jshard.array.construct import in_memory
from jshard.array.relayout import reshard
from jshard.io.pieces import chunk_shape
from jshard.layout import Partition
from jshard.layout.request import request

try:
    import orbax.checkpoint as ocp
    import tensorstore as ts
    from etils.epath import Path
except ModuleNotFoundError as error:
    error.add_note("jshard.checkpoint needs Orbax. Install jshard with its `checkpoint` extra.")
    raise

_CHUNK_BYTES = 1 << 25
_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1, "checksum": True}}]


def files_in(folder: Path) -> dict[str, Any]:
    """A folder as TensorStore's key-value store, whose every write is atomic and flushed."""
    if "://" in str(folder):
        return ts.KvStore.Spec(f"{folder}/").to_json()
    return {"driver": "file", "path": f"{folder}/"}


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """Zarr lacks some of JAX's narrow dtypes, so those are stored as their bytes."""
    return np.dtype(np.uint8) if dtype.itemsize == 1 and dtype.kind not in "biu" else dtype


class Pieces:
    """The parts of an array that this process writes, each with its place in the whole."""

    def __init__(self, x: ShardArray | jax.Array | np.ndarray) -> None:
        self.shape, self.dtype = x.shape, x.dtype
        sharding = getattr(x, "sharding", None)
        if isinstance(x, jax.Array) and isinstance(sharding, NamedSharding):
            x = x if x.is_fully_replicated else ShardArray(x, request(x.shape, sharding).layout)
        self.chunk = chunk_shape(x, _CHUNK_BYTES)
        self.parts: list[tuple[Any, np.ndarray]] = []
        if isinstance(x, ShardArray) and not x.padded.is_fully_addressable:
            self.parts = _first_copies(_on_whole_chunks(x, self.chunk))
        elif jax.process_index() == 0:
            self.parts = _first_copies(x) if isinstance(x, ShardArray) else [(..., np.asarray(x))]


def _on_whole_chunks(x: ShardArray, chunk: Sequence[int]) -> ShardArray:
    """``x`` with no chunk on two devices: on NFS, two hosts that update a file may lose a write."""
    layout, moved = x._static_layout, {}
    for dim, p in layout.sharded.items():
        if any(offset % chunk[dim] for offset in p.offsets if offset < p.length):
            rows = -(-p.length // (p.shards * chunk[dim])) * chunk[dim]
            sizes = [min(max(p.length - rows * i, 0), rows) for i in range(p.shards)]
            moved[dim] = Partition(p.axes, sizes)
    return reshard(in_memory(x, None), layout.with_partitions(moved)) if moved else x


def _first_copies(x: ShardArray) -> list[tuple[Any, np.ndarray]]:
    layout = x._static_layout
    places = blocks.local_places(blocks.concrete_mesh(layout))
    return [
        (rows, piece)
        for device, (rows, piece) in blocks.local_pieces(x.padded, layout).items()
        if piece.size and not any(i for a, i in places[device].items() if a not in layout.axes)
    ]


class _Handler(ocp.type_handlers.NumpyHandler):
    """Orbax's own handlers write even shards only. What this one writes, they read as NumPy."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        await asyncio.gather(*(_write(x, i.parent_dir / i.name) for x, i in zip(values, infos)))
        return []


async def _write(x: Pieces, folder: Path) -> None:
    if not x.parts:
        return
    dtype = _stored_dtype(x.dtype)
    grid = {"name": "regular", "configuration": {"chunk_shape": x.chunk}}
    spec = {
        "driver": "zarr3",
        "kvstore": files_in(folder),
        "metadata": {"chunk_grid": grid, "codecs": _CODECS},
        "store_data_equal_to_fill_value": True,
    }
    store = await ts.open(spec, create=True, open=True, shape=x.shape, dtype=dtype)
    await asyncio.gather(*(store[rows].write(piece.view(dtype)) for rows, piece in x.parts))


async def write_bare(folder: Path, arrays: dict[str, Pieces]) -> None:
    """Writes this process's rows of each array, and waits for no other process."""
    await asyncio.gather(*(_write(x, folder / name) for name, x in arrays.items()))


def holds_arrays(folder: Path) -> bool:
    """Whether a folder has an array that is named and compressed as those written here are."""
    for file in folder.glob("[0-9]*/zarr.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError, OSError):
            if json.loads(file.read_bytes())["codecs"][-1] == _CODECS[-1]:
                return not (folder / "zarr.json").exists()
    return False


def write(folder: Path, arrays: dict[str, Pieces]) -> None:
    """Makes an Orbax checkpoint of arrays that are not empty. Every process calls it."""
    # Orbax warns at each save unless it has a handler for jax.Array, and OCDBT files to merge.
    registry = ocp.type_handlers.create_type_handler_registry(
        (Pieces, _Handler()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=True, type_handler_registry=registry
    )
    handler.finalize = lambda directory: None
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, arrays)


class Stored:
    """An array in a checkpoint. Slicing it reads only the chunks that the slice touches."""

    def __init__(self, folder: Path, shape: Sequence[int], dtype: str) -> None:
        self._folder, self.shape, self.dtype = folder, tuple(shape), jnp.dtype(dtype)
        self.chunks: tuple[int | None, ...] | None = None
        if math.prod(shape):
            spec = {
                "driver": "zarr3",
                "kvstore": files_in(folder),
                "fill_missing_data_reads": False,
            }
            with self._reading():
                opening = ts.open(spec, read=True, shape=shape, dtype=_stored_dtype(self.dtype))
                self._store = opening.result()
            self.chunks = self._store.chunk_layout.read_chunk.shape

    def __getitem__(self, rows: Any) -> np.ndarray:
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)[rows]
        with self._reading():
            return self._store[rows].read().result().view(self.dtype)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"The checkpoint is damaged: {self._folder} cannot be read. Restore an older one."
            ) from error
