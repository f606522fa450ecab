"""Reading and writing Zarr, HDF5 and netCDF, as their libraries and xarray make them."""

import itertools
import pathlib
import tempfile
from unittest import mock

import h5netcdf
import h5py
import jax.numpy as jnp
import netCDF4
import numpy as np
import tensorstore as ts
import xarray as xr
import zarr
from absl.testing import parameterized

import jshard
from jshard.io import chunks
from jshard.testing import poison
from library_tests.run_worker import Counting
from tests.support import normal, on

SIZES = (5, 0, 15, 3)
CHUNKS = {"time": 1, "lat": 4, "lon": 6}


def weather():
    """Descending latitudes, dims in two orders, holes, and variables without a latitude."""
    t2m = 280 + 10 * normal(2, 23, 10)
    t2m[0, 3:9, 2] = np.nan
    cover = np.arange(230.0).reshape(23, 10) % 7
    cover[20] = np.nan
    return xr.Dataset(
        {
            "t2m": (("time", "lat", "lon"), t2m),
            "depth": (("lon", "lat"), t2m[0].T * 2),
            "cover": (("lat", "lon"), cover),
            "count": (("lat",), np.arange(23, dtype=np.int16)),
            "forcing": (("time",), [0.5, 1.5]),
            "level": 850.0,
        },
        {"lat": np.linspace(90, -90, 23), "lon": np.arange(10) * 36.0},
    )


def encoding(chunk_key):
    found = {
        "t2m": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
        "depth": {"_FillValue": -9999.0},
        "cover": {"dtype": "uint8", "_FillValue": 255},
    }
    return {
        k: v | {chunk_key: tuple(CHUNKS[d] for d in weather()[k].dims)} for k, v in found.items()
    }


class StoreTestCase(parameterized.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path, self.rows = self.folder / "weather.zarr", on(4, "x")
        self.enter_context(mock.patch.object(chunks, "_TILE_BYTES", 0))

    def to_zarr(self, version=3):
        options = {"zarr_format": version, "consolidated": version == 2}
        weather().to_zarr(self.path, encoding=encoding("chunks"), **options)

    def opened(self, store=None, **options):
        return xr.open_zarr(store or self.path, consolidated=False, **{"chunks": None} | options)

    def assert_read(self, x, expected):
        """``x`` is the ``DataArray``, split along its latitude."""
        values = jnp.asarray(expected.values)
        self.assertEqual(x.dtype, values.dtype, expected.name)
        np.testing.assert_array_equal(np.asarray(x), values, expected.name)
        self.assertEqual(
            list(x.layout.sharded), [d for d, n in enumerate(expected.dims) if n == "lat"]
        )


class ReadingTest(StoreTestCase):
    @parameterized.product(version=[2, 3], auto=[False, True])
    def test_zarr_arrives_as_xarray_decodes_it(self, version, auto):
        self.to_zarr(version)
        rows, expected = on(4, "x", auto=auto), self.opened().load()
        self.assertTrue(expected.t2m.isnull().any())
        for dataset in self.opened(), self.opened(chunks={}), expected:
            found = jshard.shard(dataset, rows, SIZES, dims="lat")
            self.assertCountEqual(found, expected.data_vars)
            for name, x in found.items():
                self.assert_read(x, expected[name])
        for name in "t2m", "depth", "cover", "count":
            x = jshard.shard(zarr.open_group(self.path)[name], rows, dims="lat")
            self.assert_read(x, expected[name])

    def test_netcdf_and_hdf5_arrive_as_xarray_decodes_them(self):
        weather().to_netcdf(path := self.folder / "a.nc", encoding=encoding("chunksizes"))
        expected = xr.load_dataset(path)
        for opener in xr.open_dataset, netCDF4.Dataset, h5py.File, h5netcdf.File:
            with opener(path) as file:
                for name in "t2m", "depth", "cover", "count":
                    x = jshard.shard(file[name], self.rows, SIZES, dims="lat")
                    self.assert_read(x, expected[name])
                self.assertEqual(float(jshard.shard(file["level"], on(4))), 850)

    def test_cells_of_classic_netcdf_that_were_never_written(self):
        with netCDF4.Dataset(self.folder / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
            file.createDimension("n", 5)
            for name in "f4", "i4":
                file.createVariable(name, name, ("n",))[:4] = 1
            x = jshard.shard(file["f4"], self.rows)
            np.testing.assert_array_equal(np.asarray(x), [1, 1, 1, 1, np.nan])
            with self.assertRaisesRegex(ValueError, "masked"):
                jshard.shard(file["i4"], self.rows)

    def test_chunks_are_not_read_over_and_over_through_any_view(self):
        self.to_zarr()
        store = Counting(zarr.storage.LocalStore(self.path, read_only=True))
        views = [
            lambda x: x,
            lambda x: x.sortby("lat"),
            lambda x: x.isel(lat=slice(None, None, -1)),
            lambda x: x.sel(lat=slice(70, -80)).isel(time=1, lon=slice(1, None, 2)),
            lambda x: x.isel(lat=slice(1, None)).transpose("lon", "time", "lat"),
        ]
        # dask sorts into new chunks, each of which it reads from several of the file's.
        cases = [*itertools.product(views, [None]), *((v, {}) for v in views if v is not views[1])]
        for view, dask in cases:
            field = view(self.opened(store, chunks=dask).t2m)
            store.reads.clear()
            x = jshard.shard(field, on((4, 2), "x", "y"), dims=("lat", "lon"))
            # Only through dask does xarray tell how a view has moved the chunks of its file.
            moved_dims = 0 if dask == {} else (0, 1, 1, 2, 1)[views.index(view)]
            self.assertBetween(max(store.reads.values()), 1, 2**moved_dims)
            np.testing.assert_array_equal(np.asarray(x), field.values.astype(np.float32))
        array = zarr.open_group(store, mode="r")["t2m"]
        store.reads.clear()
        jshard.shard(array, on(8, None, "x"))
        self.assertEqual(list(store.reads.values()), [1] * 24)

    def test_sizes_and_layouts_by_name(self):
        grid = on((2, 4), "x", "y")
        sizes = {"lat": jshard.Dynamic("lat", 16, SIZES), "lon": (3, 7)}
        found = jshard.shard(weather(), grid, sizes, dims=("lon", "lat"))
        self.assertEqual([found["depth"].sizes(d) for d in (0, 1)], [(3, 7), SIZES])
        self.assertEqual([found["t2m"].sizes(d) for d in (1, 2)], [SIZES, (3, 7)])
        like = jshard.shard(weather().cover, self.rows, SIZES).layout
        self.assertEqual(jshard.shard(weather().t2m, like, dims=("lat", "lon")).sizes(1), SIZES)

    def test_a_missing_chunk_is_fill_and_a_broken_one_raises(self):
        self.to_zarr(2)
        (self.path / "t2m/1.2.0").unlink()
        x = jshard.shard(self.opened().t2m, self.rows, dims="lat")
        self.assertTrue(np.isnan(np.asarray(x)[1, 8:12, :6]).all())
        self.assert_read(x, self.opened().t2m)
        (self.path / "t2m/1.2.0").write_bytes(b"half a chunk")
        with self.assertRaises(Exception) as caught:
            jshard.shard(self.opened(), self.rows, dims="lat")
        self.assertRegex(" ".join(caught.exception.__notes__), r"reading \[1:2, 8:.*'t2m'")

    def test_rectilinear_chunks(self):
        self.enter_context(zarr.config.set({"array.rectilinear_chunks": True}))
        data, store = normal(23, 10), Counting(zarr.storage.LocalStore(self.path))
        options = {"chunks": [[2, 14, 7], [9, 1]], "dimension_names": ["lat", "lon"]}
        array = zarr.open_group(store).create_array("a", shape=(23, 10), dtype="f4", **options)
        jshard.write(array, jshard.shard(data, self.rows, SIZES))
        for source in array, self.opened(store).a:
            store.reads.clear()
            np.testing.assert_array_equal(jshard.shard(source, self.rows, dims="lat"), data)
            self.assertEqual(list(store.reads.values()), [1] * 6)
        cropped = self.opened().a[3:12]
        np.testing.assert_array_equal(jshard.shard(cropped, self.rows, dims="lat"), data[3:12])

    def test_times_and_strings_stay_as_they_are_and_go_back(self):
        dataset = weather().assign(
            issued=("time", np.array(["2024-02-29T06", "NaT"], "datetime64[ns]")),
            lead=("time", np.array([6, 12], "timedelta64[h]").astype("timedelta64[s]")),
            station=("lat", [f"Ålesund {i}" for i in range(23)]),
            land=("lat", np.arange(23) % 3 == 0),
            span=(("time", "end"), np.arange(4).reshape(2, 2).astype("datetime64[h]")),
        )
        dataset["time"] = "time", dataset.span.values[:, 0], {"bounds": "span"}
        dataset.time.encoding["units"] = "hours since 1970-01-01"
        dataset.to_zarr(self.path, zarr_format=2, encoding=encoding("chunks"))
        dataset.to_netcdf(self.folder / "a.nc", encoding=encoding("chunksizes"))
        dataset.to_netcdf(self.folder / "classic.nc", format="NETCDF3_64BIT")
        for path in self.path, self.folder / "a.nc", self.folder / "classic.nc":
            before = xr.load_dataset(path, decode_timedelta=True)
            with xr.open_dataset(path, decode_timedelta=True) as opened:
                fields = jshard.shard(opened, self.rows, dims="lat")
                for name in "issued", "lead", "station":
                    xr.testing.assert_identical(fields[name], before[name])
                self.assertEqual(fields["land"].dtype, bool)
                jshard.write(path, fields)
            xr.testing.assert_identical(xr.load_dataset(path, decode_timedelta=True), before)
        others = {name: before[name] for name in ("issued", "lead", "station")}
        for path in self.folder / "new.zarr", self.folder / "new.nc":
            jshard.write(path, others)
            found = xr.load_dataset(path, decode_timedelta=True)
            for name, expected in others.items():
                self.assertEqual(found[name].dims, expected.dims)
                np.testing.assert_array_equal(found[name], expected)

    def test_a_pytree_of_datasets_and_arrays(self):
        self.to_zarr()
        tree = {"all": self.opened(), "some": (self.opened().depth, [self.opened().cover]), "n": 3}
        found = jshard.shard(tree, self.rows, SIZES, dims="lat")
        self.assertEqual(found["n"], 3)
        self.assert_read(found["all"]["t2m"], self.opened().t2m)
        self.assert_read(found["some"][0], self.opened().depth)
        self.assert_read(found["some"][1][0], self.opened().cover)

    def test_a_file_inside_jit_and_in_pieces_is_decoded(self):
        self.to_zarr()
        array, expected = zarr.open_group(self.path)["cover"], self.opened().cover
        self.assert_read(jshard.jit(lambda: jshard.shard(array, self.rows))(), expected)
        twice = jshard.from_shards([array, array], on(2, "x"))
        np.testing.assert_array_equal(twice, np.r_[expected, expected])

    def test_bad_names(self):
        for x, options, message in [
            (weather(), {"dims": "latitude"}, "'latitude'.*'time', 'lat', 'lon'"),
            (weather().forcing, {"dims": "lat"}, r"'lat'.*\('time',\)"),
            (self.path, {}, "Open a file with xarray"),
            (zarr.group(), {"dims": "lat"}, "got a Group"),
            (weather(), {}, "which of the Dataset's dims"),
            (weather(), {"dims": ("lat", "lon")}, "one name for each entry"),
            (weather(), {"dims": "lat", "sizes": {1: SIZES}}, "key 1"),
            (weather().assign(name=("lat", ["a"] * 23)).name, {"dims": "lat"}, "not hold numbers"),
            ({"a": weather().cover, "b": np.ones(23)}, {"dims": "lat"}, "ndarray has no names"),
        ]:
            with self.assertRaisesRegex((ValueError, TypeError), message):
                jshard.shard(x, self.rows, **options)


class WritingTest(StoreTestCase):
    @parameterized.parameters(2, 3)
    def test_xarray_reads_new_arrays_beside_old_ones(self, version):
        self.to_zarr(version)
        data = normal(23, 10).round()
        arrays = {
            "plain": poison(jshard.shard(data, on((4, 2), "x", "y"), {0: SIZES})),
            "copied": jshard.shard(data.astype(jnp.bfloat16), on((2, 4), None, "x", auto=True)),
            "dynamic": jshard.shard(data.astype(int), self.rows, jshard.Dynamic("n", 16, SIZES)),
            "pending": jshard.from_shards([data * 3, data * -2], on(2), {"x": "sum"}),
        }
        jshard.write(self.path, arrays, dims=("lat", "lon"))
        found = xr.open_zarr(self.path, consolidated=version == 2)
        for name in arrays:
            xr.testing.assert_equal(found[name].load(), weather().cover.copy(data=data))
        with self.assertRaisesRegex(ValueError, "'lon' has length 10"):
            jshard.write(self.path, {"other": arrays["plain"]}, dims=("lon", "y"))
        with self.assertRaisesRegex(ValueError, "Name the new array's"):
            jshard.write(self.path, {"other": arrays["plain"]})
        with self.assertRaisesRegex(ValueError, "'t2m'.*scale_factor=0.01"):
            jshard.write(self.path, {"t2m": arrays["plain"] * 400}, at=0)

    def test_a_part_of_any_kind_of_target(self):
        data, shape, names = normal(23, 10), (3, 12, 23), ("time", "lon", "lat")
        x = poison(jshard.shard(data, self.rows, SIZES))
        expected = np.zeros(shape, np.float32)
        expected[1, 2:] = data.T
        options = {"shape": shape, "dtype": "f4", "chunks": (2, 5, 4), "dimension_names": names}
        for name in "plain", "for tensorstore":
            zarr.create_array(self.folder / name, **options)
        store = {"driver": "file", "path": str(self.folder / "for tensorstore")}
        hdf5 = self.enter_context(h5py.File(self.folder / "a.h5", "w")).create_dataset(
            "a", shape, "f4"
        )
        for dim, name in zip(hdf5.dims, names):
            dim.label = name
        for target in (
            zarr.open_array(self.folder / "plain"),
            zarr.create_array(self.folder / "in shards", shards=(2, 10, 8), **options),
            ts.open({"driver": "zarr3", "kvstore": store}).result(),
            hdf5,
        ):
            jshard.write(target, x, dims=("lat", "lon"), at=np.s_[1, 2:])
            np.testing.assert_array_equal(np.asarray(target[...]), expected)

    def test_a_zip_file_and_attributes_that_make_no_sense(self):
        x = jshard.shard(np.arange(5), self.rows)
        with zarr.storage.ZipStore(self.folder / "a.zip", mode="w") as store:
            attributes = {"missing_value": "n/a", "units": [1, [2]]}
            zarr.group(store).create_array("old", shape=(5,), dtype="i2", attributes=attributes)
            jshard.write(store, {"old": x, "new": x})
        with zarr.storage.ZipStore(self.folder / "a.zip") as store:
            for _, array in zarr.open_group(store, mode="r").arrays():
                np.testing.assert_array_equal(array, x)

    def test_bad_targets(self):
        x, ints = jshard.shard(np.ones(5), self.rows), jshard.shard(np.arange(5) * 99, self.rows)
        named = zarr.create_array({}, shape=(5,), dtype="f4", dimension_names=["lat"])
        unsigned = zarr.create_array({}, shape=(5,), dtype="i2", attributes={"_Unsigned": "true"})
        for target, array, options, message in [
            (np.zeros(6), x, {}, r"shape \(5,\).*\(6,\)"),
            (np.zeros((2, 5)), x, {"at": 2}, "at=2"),
            (np.zeros(10), x, {"at": np.s_[::2]}, "without steps"),
            (np.zeros(5, int), x, {}, "cannot hold float32"),
            (np.zeros(5, np.int8), ints, {}, "198 does not fit"),
            (np.zeros(5, np.float16), ints * 1e3, {}, "99000.0 does not fit"),
            (unsigned, -ints, {}, "-99 does not fit.*_Unsigned"),
            (named, x, {"dims": "lon"}, "'lon'.*'lat'"),
            (named, np.ones(5), {}, "needs a ShardArray"),
            (self.path, x, {}, "name: array"),
            (self.path, {"a": {"b": x}}, {}, "dict in a dict"),
            (self.path, {"x": x}, {"dims": ("a", "b")}, "its own name"),
            (weather().lon[:5], x, {}, "cannot write into a DataArray"),
        ]:
            with self.assertRaisesRegex((ValueError, TypeError), message):
                jshard.write(target, array, **options)


class EncodingTest(StoreTestCase):
    def test_unsigned_bytes_of_netcdf_through_hdf5(self):
        data = xr.Dataset({"a": ("lat", np.arange(5, dtype=np.uint8) * 60)})
        unsigned = {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}
        data.to_netcdf(self.folder / "a.nc", engine="netcdf4", encoding={"a": unsigned})
        with h5py.File(self.folder / "a.nc") as file:
            np.testing.assert_array_equal(jshard.shard(file["a"], self.rows), data.a)


class SubgroupTest(StoreTestCase):
    @parameterized.parameters(2, 3)
    def test_xarray_finds_a_new_array(self, version):
        weather().to_zarr(self.path, group="run/day", zarr_format=version, consolidated=True)
        x = jshard.shard(np.arange(23.0), self.rows)
        jshard.write(zarr.open_group(self.path)["run/day"], {"new": x}, dims="lat")
        jshard.write(self.path / "run/day", {"by path": x}, dims="lat")
        for name in "new", "by path":
            np.testing.assert_array_equal(xr.open_zarr(self.path, group="run/day")[name], x)
