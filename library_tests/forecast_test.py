"""A rollout goes into the store that it came from."""

import datetime
import os

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from absl.testing import parameterized

import jshard
from library_tests import faults
from library_tests.stores_test import SIZES, StoreTestCase, encoding, weather
from tests.support import on, split

HOURS = np.timedelta64(6, "h")
TIMES = np.datetime64("2024-02-28T12", "ns") + HOURS * np.arange(2)
NAMES = ("2.zarr", "3.zarr", "a.nc", "classic.nc")


class AppendTest(StoreTestCase):
    def save(self, dataset, name, encoding=None):
        path = self.folder / name
        if name.endswith("zarr"):
            dataset.to_zarr(path, zarr_format=int(name[0]), encoding=encoding)
        else:
            kind = "NETCDF3_64BIT" if name == "classic.nc" else "NETCDF4"
            dataset.to_netcdf(path, format=kind, encoding=encoding, unlimited_dims=["time"])
        return path

    @parameterized.parameters(*NAMES)
    def test_a_rollout_into_a_packed_store(self, name):
        packing = encoding("chunks" if name.endswith("zarr") else "chunksizes")["t2m"]
        path = self.save(weather().assign_coords(time=TIMES), name, {"t2m": packing})
        step, before = jshard.jit(lambda t: t * 1.001), xr.load_dataset(path)
        with xr.open_dataset(path) as opened:
            t2m = jshard.shard(opened.t2m[-1].T, on((4, 2), "x", "y"), dims=("lat", "lon"))
            for i in range(3):
                t2m = step(t2m)
                fields = {"t2m": t2m, "forcing": i, "time": TIMES[-1] + HOURS * (i + 1)}
                jshard.write(path, fields, dims=("lon", "lat"), append_dim="time")
        found = xr.load_dataset(path)
        xr.testing.assert_identical(found.isel(time=slice(2)), before)
        np.testing.assert_array_equal(found.time, TIMES[0] + HOURS * np.arange(5))
        np.testing.assert_array_equal(found.forcing[2:], [0, 1, 2])
        np.testing.assert_allclose(found.t2m[-1].T, t2m, atol=0.00501, rtol=0)
        self.assertEqual(found.t2m.encoding["dtype"], np.int16)

        jshard.write(path, {"t2m": t2m * np.nan}, dims=("lon", "lat"), at={"time": 3})
        missing = xr.load_dataset(path).t2m.isnull().all(["lat", "lon"])
        self.assertEqual(missing.values.tolist(), [False, False, False, True, False])

    @parameterized.parameters("a.zarr", "a.nc")
    def test_the_first_append_creates_the_store(self, name):
        path, expected = self.folder / "runs" / name, faults.weather(5)
        times = [pd.Timestamp("2024-01-01"), datetime.datetime(2024, 1, 1, 6)]
        for steps, time in (0, times[0]), (1, times[1]), (slice(2, 5), expected.time[2:]):
            part = expected.isel(time=steps)
            fields = jshard.shard(part, self.rows, dims="lat") | {"time": time}
            jshard.write(path, fields, dims=part.t2m.dims, append_dim="time")
        xr.testing.assert_equal(xr.load_dataset(path), expected)

    def test_into_an_open_netcdf_dataset(self):
        faults.create(path := self.folder / "a.nc", None)
        with netCDF4.Dataset(path, "r+") as file:
            for step in 3, 4:
                faults.run("append", file, self.rows, step)
        xr.testing.assert_equal(found := xr.load_dataset(path), faults.weather(5))
        self.assertEqual(found["count"].dtype, np.int32)

    @parameterized.parameters("3.zarr", "a.nc")
    def test_other_calendars_and_days_as_floats(self, name):
        dates = xr.date_range("2024-02-28", periods=3, freq="25h", calendar="noleap").values
        units = {"time": {"units": "days since 1850-01-01", "dtype": "f8"}}
        path = self.save(xr.Dataset(coords={"time": dates[:2]}), name, units)
        jshard.write(path, {"time": dates[2]}, append_dim="time")
        self.assertLess(abs(xr.load_dataset(path).time.values[2] - dates[2]).total_seconds(), 1e-3)

    @parameterized.parameters("2.zarr", "3.zarr", "a.nc")
    def test_what_cannot_be_appended_changes_nothing(self, name):
        units = {"time": {"units": "hours since 2024-01-01", "dtype": "i4"}}
        path = self.save(weather()[["t2m", "count"]].assign_coords(time=TIMES), name, units)
        before, x = faults.files(self.folder), split(np.ones((23, 10), np.float32), SIZES)
        good = {"t2m": x, "time": TIMES[-1] + HOURS}
        for fields, options, message in [
            ({"t2m": x}, {}, r"\['time'\] have the dim 'time' too"),
            (good | {"time": TIMES[-1] + np.timedelta64(90, "m")}, {}, "hours since 2024"),
            (good | {"time": TIMES + 2 * HOURS}, {}, "same number of rows"),
            (good | {"time": "tomorrow"}, {}, "cannot hold"),
            (good | {"t2m": x[1:]}, {}, r"shape \(22, 10\)"),
            (good | {"count": np.arange(23)}, {}, "'count' along 'time'"),
            (good | {"new": x}, {"dims": ("lat", "lon")}, "2 rows already"),
            (good, {"at": 0}, "Give one of them"),
            (good, {"append_dim": "tme"}, "along 'tme'"),
            ({"t2m": x}, {"append_dim": None, "at": {"tme": 0}}, "'tme', which no target has"),
        ]:
            with self.assertRaisesRegex((TypeError, ValueError), message):
                jshard.write(path, fields, **{"append_dim": "time"} | options)
            self.assertEqual(faults.files(self.folder), before)

    def test_lengths_that_jshard_did_not_leave_uneven_are_not_repaired(self):
        faults.create(self.path, consolidated=False)
        zarr.open_group(self.path)["count"].append(np.ones((1, faults.ROWS), np.int32))
        with self.assertRaisesRegex(ValueError, "differ in their length along 'time'"):
            faults.run("append", self.path, self.rows)


class NetcdfPathTest(StoreTestCase):
    def test_a_dim_of_fixed_length(self):
        faults.weather(3).to_netcdf(path := self.folder / "a.nc")
        with self.assertRaisesRegex(ValueError, "unlimited_dims"):
            faults.run("append", path, self.rows)

    def test_a_dim_that_another_group_shares(self):
        with netCDF4.Dataset(path := self.folder / "a.nc", "w") as file:
            for group in file, file.createGroup("own"):
                group.createDimension("time", None)
            for name in "a", "own/b", "shared/c":
                file.createVariable(name, "f4", ("time",))[:] = [1]
        with self.assertRaisesRegex(ValueError, "'/shared/c'.*no fill value"):
            jshard.write(path, {"a": 2.0}, append_dim="time")
        with netCDF4.Dataset(path, "a") as file:
            with self.assertRaisesRegex(ValueError, "'/a'.*no fill value"):
                jshard.write(file["shared"], {"c": 2.0}, append_dim="time")
            file["shared/c"].missing_value = file["shared/c"].get_fill_value()
        jshard.write(path, {"a": 2.0}, append_dim="time")
        np.testing.assert_array_equal(xr.load_dataset(path).a, [1, 2])
        np.testing.assert_array_equal(xr.load_dataset(path, group="shared").c, [1, np.nan])

    def test_a_link_and_the_permissions_stay(self):
        faults.create(path := self.folder / "no suffix", None)
        path.chmod(0o640)
        (link := self.folder / "latest.nc").symlink_to(path)
        faults.run("new", os.fspath(link), self.rows)
        self.assertTrue(link.is_symlink() and faults.check_what_is_left("new", link))
        self.assertEqual(path.stat().st_mode & 0o777, 0o640)

    def test_another_kind_of_file_is_left_alone(self):
        (path := self.folder / "notes.nc").write_text("mine")
        self.assertRaises(OSError, faults.run, "new", path, self.rows)
        self.assertEqual(faults.files(self.folder), {"notes.nc": b"mine"})
