"""Writes that are stopped at each of their steps in turn, and what a reader may find afterwards.

Zarr changes each file in one step. So what a kill leaves is the store as it is between two such
steps, and one write that copies the store before each of them stands for every kill.
"""

import asyncio
import contextlib
import errno
import fcntl
import itertools
import shutil

import numpy as np
import xarray as xr
import zarr

import jshard

ROWS = 7
TASKS = ("new", "append", "overwrite")
PACKED = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


class Watched(zarr.storage.WrapperStore):
    """A folder, each change of which is made inside ``with step(verb)``."""

    def __init__(self, store, step=None):
        super().__init__(store)
        self.step, self.lock = step, asyncio.Lock()

    def _with_store(self, store):
        return Watched(store, self.step)

    _supports_sync_io = False

    async def changing(self, verb, *args):
        async with self.lock:
            with self.step(verb):
                await getattr(self._store, verb)(*args)

    async def set(self, key, value):
        await self.changing("set", key, value)

    async def set_if_not_exists(self, key, value):
        await self.changing("set_if_not_exists", key, value)

    async def delete(self, key):
        await self.changing("delete", key)

    async def delete_dir(self, prefix):
        await self.changing("delete_dir", prefix)


def copied_at_each_step(path, copies):
    """The store at ``path``, which is copied to ``copies/<n>`` before any process changes it."""
    copies.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def step(verb):
        with open(f"{copies}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.copytree(path, copies / str(len(list(copies.iterdir()))))
            yield

    return Watched(zarr.storage.LocalStore(path), step)


def full_after(path, count):
    """The store at ``path``, on a disk that takes ``count`` more files from this process."""
    written = itertools.count()

    def step(verb):
        if verb.startswith("set") and next(written) >= count:
            raise OSError(errno.ENOSPC, "No space left on device")
        return contextlib.nullcontext()

    return Watched(zarr.storage.LocalStore(path), step)


def weather(steps):
    """No value is zero, but for a whole chunk of ``count``."""
    values = 1 + np.arange(steps * ROWS).reshape(steps, ROWS)
    count = (values * (np.arange(ROWS) > 3)).astype(np.int32)
    fields = {"t2m": values.astype(np.float32), "count": count}
    times = np.datetime64("2024-01-01", "ns") + np.arange(steps) * np.timedelta64(6, "h")
    return xr.Dataset({k: (("time", "lat"), v) for k, v in fields.items()}, {"time": times})


def create(path, version=3, consolidated=True):
    """A store of three steps, or a netCDF file if there is no Zarr ``version``."""
    if not version:
        return weather(3).to_netcdf(path, encoding={"t2m": PACKED}, unlimited_dims=["time"])
    encoding = {"t2m": PACKED | {"chunks": (2, 4)}, "count": {"chunks": (1, 4)}}
    options = {"zarr_format": version, "consolidated": consolidated, "write_empty_chunks": True}
    weather(3).to_zarr(path, encoding=encoding, **options)


def after(task, step=3):
    """What xarray reads after a task."""
    if task == "append":
        return weather(step + 1)
    first = weather(3).isel(time=0, drop=True)
    new = {"mean": first["t2m"], "total": first["count"]}
    return weather(3).assign(new if task == "new" else {"t2m": weather(3).t2m + 100})


def run(task, target, rows, step=3):
    """Writes new variables, appends a step, or overwrites a variable."""
    names = {"new": ["mean", "total"], "append": ["t2m", "count"], "overwrite": ["t2m"]}[task]
    wanted, options = after(task, step)[names], {}
    if task == "append":
        wanted = wanted.isel(time=step)
        options = {"append_dim": "time"}
    fields = jshard.shard(wanted, rows, dims="lat")
    fields |= {"time": wanted.time.values} if options else {}
    jshard.write(target, fields, dims={k: v.dims for k, v in wanted.items()}, **options)


def check_what_is_left(task, path):
    """Whatever xarray finds is as before, or is what was to be written. Says if all of it is."""
    found = xr.load_dataset(path, engine="zarr" if path.is_dir() else "netcdf4")
    old, new = weather(3), after(task)
    if task == "overwrite":
        assert ((found.t2m == old.t2m) | (found.t2m == new.t2m)).all(), found.t2m
        xr.testing.assert_equal(found.drop_vars("t2m"), old.drop_vars("t2m"))
    elif task == "append":
        xr.testing.assert_equal(found, new if found.sizes["time"] > 3 else old)
    else:
        xr.testing.assert_equal(found, new[list({*found, *old})])
    return found.equals(new)
