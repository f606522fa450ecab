"""One view of the arrays that other libraries keep in files: their values, dim names and chunks.

None of those libraries is needed. An object of theirs exists only if its library is imported.
"""

from __future__ import annotations

import base64
import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jshard.array.chunks import Box, Cuts

_MARKS = ("_FillValue", "missing_value")
PACKING = ("scale_factor", "add_offset", "_Unsigned")


@dataclasses.dataclass(frozen=True)
class Readable:
    """An array that is read in parts.

    Attributes:
      dtype: that of the values which ``read`` gives, after any decoding.
      names: a name or ``None`` for each dim; empty if it has no names.
      cuts: where its chunks start along each dim; ``None`` if any part is as cheap as its size.
    """

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Box], Any]
    names: Sequence[Hashable] = ()
    cuts: Cuts | None = None


def is_a(x: Any, library: str, *classes: str) -> bool:
    """Whether ``x`` is of one of the classes of a library, which this does not import."""
    module = sys.modules.get(library)
    return module is not None and isinstance(x, tuple(getattr(module, c) for c in classes))


def unmasked(x: Any) -> np.ndarray:
    """``x`` as a plain NumPy array. ``np.asarray`` alone would turn masked cells into data."""
    if isinstance(x, list | tuple):
        return np.asarray([item if np.isscalar(item) else unmasked(item) for item in x])
    x = np.asanyarray(x)
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(
            f"Got a masked array with {np.ma.count_masked(x)} of {x.size} cells masked, and JAX "
            "has no masks. Give those cells a value with `.filled(np.nan)` or `.filled(0)`, and "
            "pass `np.ma.getmaskarray(x)` as an array of its own."
        )
    return np.asarray(x)


def open_source(x: Any) -> Readable:
    """The view of anything that has ``shape``, ``dtype`` and slicing."""
    shape = tuple(x.shape)
    names: Sequence[Hashable]
    cuts: Cuts | None
    if is_a(x, "xarray", "DataArray", "Variable"):
        x = getattr(x, "variable", x)
        return Readable(shape, x.dtype, x.__getitem__, x.dims, _xarray_cuts(x))
    if is_a(x, "tensorstore", "TensorStore"):
        x = x.translate_to[0] if shape else x
        grid = x.chunk_layout
        cuts = regular_cuts(shape, grid.read_chunk.shape, grid.grid_origin)
        names = tuple(label or None for label in x.domain.labels)
        return Readable(shape, x.dtype.numpy_dtype, lambda box: x[box].read().result(), names, cuts)
    if is_a(x, "netCDF4", "Variable"):
        return _netcdf(x)
    if is_a(x, "zarr", "Array"):
        names = getattr(x.metadata, "dimension_names", None) or x.attrs.get("_ARRAY_DIMENSIONS", ())
    elif is_a(x, "h5py", "Dataset"):
        # netCDF names a dim by attaching a dataset to it.
        names = [d.label or (d[0].name.rpartition("/")[2] if len(d) else None) for d in x.dims]
    elif is_a(x, "h5netcdf", "Variable"):
        names = x.dimensions
    else:
        chunks = getattr(x, "chunks", None)
        cuts = regular_cuts(shape, chunks) if isinstance(chunks, tuple) else None
        return Readable(shape, x.dtype, lambda box: x[box], (), cuts)
    source = Readable(shape, x.dtype, x.__getitem__, tuple(names), regular_cuts(shape, x.chunks))
    return _decoded(source, attributes) if (attributes := encoding_of(x)) else source


def regular_cuts(
    shape: Sequence[int], chunks: Sequence[Any] | None, origin: Sequence[Any] | None = None
) -> Cuts:
    """The cuts of chunks that start at ``origin``. Each of ``chunks`` is a length, or all of them.

    A dim without chunks can be cut anywhere.
    """
    cuts: list[Sequence[int]] = []
    unknown = [None] * len(shape)
    for n, chunk, first in zip(shape, chunks or unknown, origin or unknown):
        if isinstance(chunk, tuple):
            cuts.append(np.cumsum((0, *chunk[:-1])).tolist())
        else:
            starts = range((first or 0) % (chunk or 1), n, chunk or 1)
            cuts.append([0, *starts] if starts.start else starts)
    return cuts


def encoding_of(x: Any) -> dict[str, Any]:
    """The attributes by which a Zarr or HDF5 array says that it is packed, or has fill values."""
    found = {name: x.attrs[name] for name in (*_MARKS, *PACKING) if name in x.attrs}
    if is_a(x, "zarr", "Array"):
        # These are the two ways in which xarray keeps a fill value in Zarr.
        if "_ARRAY_DIMENSIONS" in x.attrs and x.fill_value is not None:
            found["_FillValue"] = x.fill_value
        elif isinstance(text := found.get("_FillValue"), str) and x.dtype.kind == "f":
            found["_FillValue"] = np.frombuffer(base64.b64decode(text), "<f8")[0]
    if np.dtype(x.dtype).kind not in "iuf":
        return {}
    # HDF5 gives netCDF's text as bytes.
    found = {name: v.decode() if isinstance(v, bytes) else v for name, v in found.items()}
    values = {name: np.asarray(value).squeeze()[()] for name, value in found.items()}
    # A mark that is NaN changes nothing.
    return {name: value for name, value in values.items() if np.any(value == value)}


def _decoded(source: Readable, attributes: Mapping[str, Any]) -> Readable:
    try:
        import xarray
    except ModuleNotFoundError as error:
        error.add_note(f"jshard needs xarray to decode an array that has {dict(attributes)}.")
        raise

    def decode(raw: Any) -> np.ndarray:
        dims = [str(dim) for dim in range(np.ndim(raw))]
        return xarray.decode_cf(xarray.Dataset({"raw": (dims, raw, attributes)}))["raw"].values

    dtype = decode(np.empty(0, source.dtype)).dtype
    return dataclasses.replace(source, dtype=dtype, read=lambda box: decode(source.read(box)))


def _netcdf(x: Any) -> Readable:
    """netCDF4 unpacks and masks by itself, but its ``dtype`` is that of the packed values."""
    dtype = np.asarray(x[(slice(0, 0),) * x.ndim]).dtype if x.ndim else np.asarray(x[...]).dtype
    if x.scale:
        packing = [x.getncattr(name) for name in PACKING[:2] if name in x.ncattrs()]
        dtype = np.result_type(dtype, *packing)
    if x.mask and dtype.kind in "iu" and set(_MARKS) & set(x.ncattrs()):
        dtype = np.promote_types(dtype, np.float32)

    def read(box: Box) -> Any:
        part = x[box or ...]
        return np.ma.filled(part.astype(dtype), np.nan) if dtype.kind == "f" else part

    chunks = x.chunking()
    cuts = regular_cuts(x.shape, chunks if isinstance(chunks, list) else None)
    return Readable(x.shape, dtype, read, x.dimensions, cuts)


def _xarray_cuts(x: Any) -> Cuts:
    """The cuts of a variable's dask chunks, or else of those in the file that it is a view of."""
    if x.chunks:
        return regular_cuts(x.shape, x.chunks)
    chunks = [x.encoding.get("preferred_chunks", {}).get(name) for name in x.dims]
    cuts = list(regular_cuts(x.shape, chunks))
    # Cropping or reversing a variable moves its chunks, and only this private key says how. Were
    # it to change, some chunks would be read twice, and the values would still be right.
    lazy: Any = getattr(x, "_data", None)
    while hasattr(lazy, "array") and not hasattr(lazy, "key"):
        lazy = lazy.array
    if not hasattr(lazy, "key"):
        return cuts
    kept = [(k, n) for k, n in zip(lazy.key.tuple, lazy.array.shape) if not np.isscalar(k)]
    for dim, (rows, length) in enumerate(kept):
        dim = int(np.argmax(rows.shape)) if np.ndim(rows) > 1 else dim
        if dim >= x.ndim or not isinstance(chunk := chunks[dim], int) or not x.shape[dim]:
            continue
        if isinstance(rows, slice):
            first, _, step = rows.indices(length)
            edges = np.arange(0, length, chunk)
            found = -((first - edges) // step) if step > 0 else (first - edges) // -step + 1
        else:
            found = np.flatnonzero(np.diff(rows.ravel() // chunk)) + 1
        cuts[dim] = [0, *np.unique(found[(found > 0) & (found < x.shape[dim])]).tolist()]
    return cuts
