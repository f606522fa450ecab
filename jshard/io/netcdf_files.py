"""Writes into a netCDF file so that it is either as it was or has the whole write.

A program that dies inside the netCDF or HDF5 library can leave the whole file unreadable. So a
file that is given by its path is copied, the copy is changed, and a rename puts it in place. A
``netCDF4.Dataset`` that the caller has opened is changed where it is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import pathlib
import shutil
import uuid
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jshard.io import chunks
from jshard.io.encoding import MARKS, Encoding, numpy_dtype
from jshard.io.stores import NewArray, Store, Target, taking_stored_values, targets_of

try:
    import netCDF4
except ModuleNotFoundError as error:
    error.add_note("jshard.write needs the package netCDF4 to write into a netCDF file.")
    raise


class NetcdfFile(Store):
    """A netCDF file, which need not exist yet, or an open dataset or group."""

    one_writer = True

    def __init__(self, target: pathlib.Path | netCDF4.Dataset, shared: bool) -> None:
        self._path = target.resolve() if isinstance(target, pathlib.Path) else None
        self._dataset: Any = None if self._path else target
        self._copy: pathlib.Path | None = None
        if shared and not self._path:
            raise TypeError("Several processes cannot write into an open dataset. Pass its path.")
        self.targets, self._model = {}, "NETCDF4"
        # The length of each dim, and whether it can grow.
        self._dims: dict[Hashable, tuple[int, bool]] = {}
        self._without_fill: dict[Hashable, str] = {}
        self._new: dict[str, NewArray] = {}
        self._grown: list[str] = []
        self._marked: list[str] = []
        self._append_dim: Hashable = None
        self._planned_for = self._version()
        if self._path and not self._path.exists():
            return
        opened: Any = netCDF4.Dataset(self._path) if self._path else contextlib.nullcontext(target)
        with opened as group:
            self._model = group.data_model
            self.targets = targets_of(group.variables)
            self._without_fill = _without_fill_elsewhere(group)
            while group is not None:
                own = {name: (len(d), d.isunlimited()) for name, d in group.dimensions.items()}
                self._dims, group = own | self._dims, group.parent

    def _version(self) -> tuple[int, int] | None:
        """What changes when the file is replaced or written to."""
        found = self._path.stat() if self._path and self._path.exists() else None
        return found and (found.st_ino, found.st_mtime_ns)

    def _check_unchanged(self) -> None:
        if self._version() != self._planned_for:
            raise RuntimeError(f"Another program has just written {self._path}. Write again.")

    def append_at(self, dim: Hashable, labels: np.ndarray | None) -> int:
        length, can_grow = self._dims.get(dim, (0, True))
        if not can_grow:
            raise ValueError(
                f"The file's dim {dim!r} has a fixed length. Make it unlimited when you create the "
                f"file, as xarray's `to_netcdf(path, unlimited_dims=[{dim!r}])` does."
            )
        if other := self._without_fill.get(dim):
            raise ValueError(
                f"The variable {other!r} of another group grows with the dim {dim!r} too, and has "
                "no fill value, so its new rows would be read as numbers. Give it a "
                "`missing_value` of its `get_fill_value()`, or give its group a dim of its own."
            )
        self._append_dim = dim
        return length

    def plan_new(self, name: str, array: NewArray) -> None:
        if array.names is None or "/" in name:
            raise ValueError(
                f"Cannot create {name!r} with dims={array.names}. A netCDF variable needs a name "
                "without a slash, and a name for each dim in `dims`."
            )
        for dim, length in zip(array.names, array.shape):
            if dim != self._append_dim and self._dims.get(dim, (length,))[0] != length:
                raise ValueError(
                    f"The dim {dim!r} has length {self._dims[dim][0]} in the file, but the new "
                    f"array has shape {array.shape} and dims {array.names}. Correct its dims."
                )
        dtype = self._stored_dtype(array)
        attributes = {"dtype": "bool"} if array.dtype == bool else {}
        encoding = Encoding(dtype, attributes, array.time_units)
        cuts = chunks.cuts_of(array.shape, array.chunk)
        self._new[name], self.targets[name] = (
            array,
            Target(array.shape, array.names, cuts, encoding),
        )

    def _stored_dtype(self, array: NewArray) -> np.dtype:
        dtype, classic = numpy_dtype(array.dtype), self._model != "NETCDF4"
        if dtype.kind in "cS" or (classic and dtype.kind == "O"):
            raise TypeError(
                f"jshard.write cannot create a variable of {array.dtype} in a {self._model} file. "
                "Convert it, or write into a Zarr group."
            )
        if classic and (dtype.kind == "u" or dtype == np.int64):
            return np.dtype(np.float64 if array.time_units else np.int32)
        return np.dtype({"?": np.int8, "e": np.float32}.get(dtype.char, dtype)).newbyteorder("=")

    def plan_growth(self, name: str, shape: tuple[int, ...]) -> None:
        self._grown.append(name)
        self.targets[name] = dataclasses.replace(
            self.targets[name], shape=shape, cuts=chunks.cuts_of(shape)
        )

    def check_plan(self) -> None:
        # A rename would replace the file, whatever its permissions.
        if self._path and self._path.exists() and not os.access(self._path, os.W_OK):
            raise PermissionError(f"{self._path} is read-only.")

    def begin(self) -> str:
        token = uuid.uuid4().hex
        if self._path:
            self._copy = self._copy_path(token)
            self._copy.parent.mkdir(parents=True, exist_ok=True)
            self._copy.touch()
            # These are of killed writes. One that is still running raises when it misses its copy.
            pattern = f".{glob.escape(self._path.name)}.{'[0-9a-f]' * len(token)}.partial"
            for other in set(self._copy.parent.glob(pattern)) - {self._copy}:
                other.unlink(missing_ok=True)
            self._check_unchanged()
            if self._path.exists():
                shutil.copy(self._path, self._copy)
            else:
                netCDF4.Dataset(self._copy, "w").close()
        with self._file(token) as file:
            for name, array in self._new.items():
                self._create(file, name, array)
            for name in (*self._new, *self._grown) if not self._path else ():
                self._mark_unwritten_cells(file[name])
        return token

    def _create(self, file: Any, name: str, array: NewArray) -> None:
        target = self.targets[name]
        for dim, length in zip(target.names, target.shape):
            if dim not in self._dims and dim not in file.dimensions:
                file.createDimension(dim, None if dim == self._append_dim else length)
        dtype = target.encoding.dtype
        variable = file.createVariable(
            name,
            str if dtype.kind == "O" else dtype,
            target.names,
            chunksizes=array.chunk if array.shape and dtype.kind != "O" else None,
            fill_value=np.nan if dtype.kind == "f" else None,
        )
        variable.setncatts({**target.encoding.attributes, **array.time_units})

    def _mark_unwritten_cells(self, variable: Any) -> None:
        """Until the commit, makes xarray read netCDF's default fill value as missing."""
        fill = variable.get_fill_value()
        if fill is not None and not set(MARKS) & set(variable.ncattrs()):
            variable.setncattr("missing_value", fill)
            self._marked.append(variable.name)

    @contextlib.contextmanager
    def opened(self, token: str) -> Iterator[Mapping[str, Any]]:
        with self._file(token) as file, contextlib.ExitStack() as stack:
            variables = file.variables.items()
            yield {k: stack.enter_context(taking_stored_values(v)) for k, v in variables}

    def commit(self, token: str, names: list[str]) -> None:
        if not (self._path and self._copy):
            with self._file(token) as file:
                for name in self._marked:
                    file[name].delncattr("missing_value")
            return
        try:
            self._check_unchanged()
            with self._copy.open("r+b") as copy:
                os.fsync(copy.fileno())
            self._copy.replace(self._path)
        finally:
            self.abandon()

    def abandon(self) -> None:
        if self._copy:
            self._copy.unlink(missing_ok=True)

    def _copy_path(self, token: str) -> pathlib.Path:
        assert self._path
        return self._path.with_name(f".{self._path.name}.{token}.partial")

    @contextlib.contextmanager
    def _file(self, token: str) -> Iterator[Any]:
        if not self._path:
            yield self._dataset
            self._dataset.sync()
            return
        if not self._copy_path(token).exists():
            raise RuntimeError(
                f"Another program is writing {self._path} too, or the processes do not see the "
                "same files. Give all of them one path that they share, and one program at a time."
            )
        with netCDF4.Dataset(self._copy_path(token), "r+") as file:
            yield file


def _without_fill_elsewhere(group: netCDF4.Dataset) -> dict[Hashable, str]:
    """For each dim of a group, any variable of another group that shares it and has no fill."""
    dims: dict[str, netCDF4.Dimension] = {}
    root = group
    while True:
        dims = root.dimensions | dims
        if root.parent is None:
            break
        root = root.parent
    found: dict[Hashable, str] = {}
    for other in (groups := [root]):
        groups += other.groups.values()
        for name, variable in other.variables.items() if other is not group else ():
            if not set(MARKS) & set(variable.ncattrs()):
                shared = (d.name for d in variable.get_dims() if d in dims.values())
                found |= dict.fromkeys(shared, str(pathlib.PurePosixPath(other.path, name)))
    return found
