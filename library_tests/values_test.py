"""Values of every dtype through every format: a reader gets the same ones, or `write` raises."""

import functools
import itertools
import math
import pathlib
import tempfile

import h5py
import hypothesis
import jax
import jax.numpy as jnp
import netCDF4
import numcodecs
import numpy as np
import tensorstore as ts
import xarray as xr
import zarr
import zarr.codecs.numcodecs
from absl.testing import parameterized
from hypothesis import strategies as st

import jshard
from library_tests.faults import files
from library_tests.stores_test import SIZES, StoreTestCase, weather
from tests.support import on, split

REAL = [
    np.dtype(code)
    for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
]
NARROW = [jnp.dtype(t) for t in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4)]
DTYPES = [*REAL, np.dtype("c8"), np.dtype("c16"), *NARROW]
NEAR = list(itertools.product((1, -1), (-1, 0, 1)))
# What xarray is told to store, and the most that this may move a float which is not large.
ENCODINGS = [
    ({"dtype": "i2", "_FillValue": -1}, 0),
    ({"dtype": "i4", "_FillValue": -1}, 0),
    ({"dtype": "i8", "_FillValue": -1}, 0),
    ({"dtype": "f4", "_FillValue": -1.0}, 0),
    ({"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}, 0),
    ({"dtype": "i2", "scale_factor": 0.25, "add_offset": 100.0, "_FillValue": -32768}, 0.125),
    ({"dtype": "i4", "scale_factor": 0.5}, 0.25),
    *(({"dtype": dtype, "_FillValue": None}, 0) for dtype in REAL[1:] if dtype != np.float16),
]


def extremes(dtype):
    """The ends of the range of ``dtype``, and the numbers near the ends of every other's."""
    edges = [s * 2**bits + d for bits in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63) for s, d in NEAR]
    if dtype.kind == "b":
        return [False, True]
    if jnp.issubdtype(dtype, np.integer):
        info = jnp.iinfo(dtype)
        return [n for n in (0, 1, -1, info.min, info.max, *edges) if info.min <= n <= info.max]
    info = jnp.finfo(dtype)
    most = float(info.max)
    found = [0, -1, 0.1, 2.5, most, -most, float(info.tiny), math.nan, math.inf, -math.inf]
    found += [float(n) for n in edges if abs(n) <= most]
    return found + [complex(1, n) for n in found] * (dtype.kind == "c")


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(DTYPES))
    chosen = draw(st.lists(st.sampled_from(extremes(dtype)), min_size=1, max_size=2))
    return array_of(draw(st.permutations([*chosen, *[1] * (5 - len(chosen))])), dtype)


def array_of(numbers, dtype):
    return np.array(numbers, float if dtype in NARROW else dtype).astype(dtype)


def assert_kept(found, values, relative, absolute=0):
    """Compares Python's numbers, whose integers have no limit."""
    for got, wanted in zip(np.asarray(found).tolist(), values.tolist(), strict=True):
        for a, b in (got.real, wanted.real), (got.imag, wanted.imag):
            if isinstance(wanted, int) or not math.isfinite(b):
                assert a == b or (a != a and b != b), (found, values)
            else:
                assert abs(a - b) <= absolute + relative * abs(b), (found, values)


def precision(dtype):
    """How far a float may move in ``dtype``, relatively and absolutely."""
    info = jnp.finfo(dtype if jnp.issubdtype(dtype, np.inexact) else np.float32)
    return float(info.eps), float(info.tiny)


def settings(count):
    return hypothesis.settings(max_examples=count, deadline=None, derandomize=True, database=None)


def on_devices(values):
    return jshard.shard(values, on(3, "x"), (1, 0, 4))


class PropertyTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(jax.enable_x64())
        self.root = self.enter_context(tempfile.TemporaryDirectory())

    def folder(self):
        return pathlib.Path(tempfile.mkdtemp(dir=self.root))

    def check_reading(self, source, expected):
        """`shard` gives the values, with 64 bits and with 32, or an error with a remedy."""
        for x64, tolerance in (True, (0, 0)), (False, precision(np.float32)):
            try:
                with jax.enable_x64(x64):
                    found = np.asarray(on_devices(source))
            except ValueError as error:
                self.assertRegex(str(error), "mask_and_scale" if x64 else "x64|mask_and_scale")
            else:
                assert_kept(found, expected, *tolerance)

    @parameterized.parameters("2.zarr", "3.zarr", "a.nc", "classic.nc")
    def test_a_new_variable_of_every_dtype(self, name):
        for dtype in DTYPES:
            path = self.folder() / name
            if name.endswith("zarr"):
                zarr.create_group(path, zarr_format=int(name[0]))
            elif name == "classic.nc":
                netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET").close()
            values = array_of(extremes(dtype), dtype)
            x = {"a": jshard.shard(values, on(3, "x"))}
            write = functools.partial(jshard.write, path, x, dims="n")
            too_long = name == "classic.nc" and dtype.char in "IlL"
            if too_long or (name.endswith("nc") and dtype.kind == "c"):
                self.assertRaisesRegex((TypeError, ValueError), "does not fit|complex", write)
                continue
            write()
            assert_kept(xr.load_dataset(path).a, values, 0)

    @parameterized.parameters("2.zarr", "3.zarr", "a.nc")
    def test_an_encoded_variable(self, name):
        outcomes = set()

        @settings(70)
        @hypothesis.given(arrays(), st.sampled_from(ENCODINGS))
        def check(values, case):
            (encoding, step), path = case, self.folder() / name
            old = xr.Dataset({"a": ("n", np.full(5, 3.0))})
            if name.endswith("zarr"):
                old.to_zarr(path, zarr_format=int(name[0]), encoding={"a": encoding})
            else:
                old.to_netcdf(path, encoding={"a": encoding})
            before = files(path.parent)
            try:
                jshard.write(path, {"a": on_devices(values)})
            except (TypeError, ValueError) as error:
                self.assertRegex(str(error), "Cannot write 'a'")
                self.assertEqual(files(path.parent), before)
                return outcomes.add("raised")
            outcomes.add("written")
            relative, least = precision(encoding["dtype"])
            with xr.open_dataset(path) as found:
                assert_kept(found.a, values, relative, least + step)
                self.check_reading(found.a, values if values.dtype.kind in "iu" else found.a.values)
            if name.endswith("zarr"):
                self.check_reading(zarr.open_group(path)["a"], xr.load_dataset(path).a.values)

        check()
        self.assertEqual(outcomes, {"raised", "written"})

    @parameterized.parameters("zarr", "tensorstore", "hdf5", "memmap", "checkpoint")
    def test_an_open_array(self, kind):
        @settings(25 if kind == "checkpoint" else 100)
        @hypothesis.given(arrays(), st.sampled_from(DTYPES[: -len(NARROW)]))
        def check(values, dtype):
            path = self.folder() / "a"
            if kind == "checkpoint":
                jshard.checkpoint.save(path, on_devices(values))
                found = np.asarray(jshard.checkpoint.restore(path))
                return self.assertEqual(found.tobytes(), values.tobytes())
            spec = {"driver": "zarr3", "kvstore": "memory://"}
            target = {
                "zarr": lambda: zarr.create_array({}, shape=(5,), chunks=(2,), dtype=dtype),
                "tensorstore": lambda: ts.open(spec, create=True, shape=[5], dtype=dtype).result(),
                "hdf5": lambda: h5py.File(path, "w").create_dataset("a", (5,), dtype),
                "memmap": lambda: np.memmap(path, dtype, "w+", shape=(5,)),
            }[kind]()
            try:
                jshard.write(target, on_devices(values))
            except (TypeError, ValueError):
                self.assertFalse(np.can_cast(values.dtype, dtype) and values.itemsize < 8)
                return np.testing.assert_array_equal(np.asarray(target[...]), 0)
            assert_kept(target[...], values, *precision(dtype))
            self.check_reading(target, np.asarray(target[...]))

        check()


class KnownCasesTest(StoreTestCase):
    def test_a_stored_time_in_milliseconds(self):
        dataset = weather().assign(stamp=("lat", np.r_[np.zeros(22, int), 1700000000000]))
        dataset.to_zarr(self.path)
        for source in self.opened(), self.opened().stamp, zarr.open_group(self.path)["stamp"]:
            with self.assertRaisesRegex(ValueError, "stamp' holds 1700000000000.*jax_enable_x64"):
                jshard.shard(source, self.rows, dims="lat")
        with jax.enable_x64():
            jshard.write(self.path, jshard.shard(self.opened(), self.rows, dims="lat"))
        xr.testing.assert_identical(self.opened().load(), dataset)

    @parameterized.parameters(("i4", 16777217), ("i8", 2**53 + 1))
    def test_an_integer_with_a_fill_value(self, dtype, value):
        with netCDF4.Dataset(path := self.folder / "a.nc", "w") as file:
            file.createDimension("n", 3)
            file.createVariable("id", dtype, ("n",), fill_value=-1)[:2] = [1, value]
        for opener in xr.open_dataset, netCDF4.Dataset, h5py.File:
            with opener(path) as file:
                with self.assertRaisesRegex(ValueError, "id' holds the integer.*mask_and_scale"):
                    jshard.shard(file["id"], self.rows)
                with jax.enable_x64():
                    if dtype == "i8":
                        self.assertRaises(ValueError, jshard.shard, file["id"], self.rows)
                    else:
                        found = jshard.shard(file["id"], self.rows)
                        np.testing.assert_array_equal(found, [1, value, np.nan])
        with jax.enable_x64(), xr.open_dataset(path, mask_and_scale=False) as file:
            self.assertEqual(jshard.shard(file["id"], self.rows).tolist(), [1, value, -1])

    @parameterized.parameters("2.zarr", "3.zarr", "a.nc")
    def test_a_refused_write_changes_nothing(self, name):
        old = xr.Dataset({key: ("lat", np.ones(23, np.float32)) for key in "uv"})
        encoding = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -2}}
        if (path := self.folder / name).suffix == ".nc":
            old.to_netcdf(path, encoding=encoding)
        else:
            old.to_zarr(path, zarr_format=int(name[0]), encoding=encoding)
        before, good = files(self.folder), split(np.zeros(23, np.float32), SIZES)
        last = lambda value: split(np.r_[np.zeros(22), value].astype(np.float32), SIZES)
        for others, message in [
            ({"v": split(np.zeros(22), (11, 11))}, r"shape \(22,\)"),
            ({"v": last(20000)}, "'v': 20000.0 does not fit"),
            ({"v": last(np.inf)}, "'v': inf does not fit"),
            ({"v": last(-1.1)}, "would be read as nan"),
            ({"w": split(np.zeros(22), (11, 11))}, "length 23"),
            ({"w/x": good}, "w/x"),
            ({"w": np.array([len] * 23)}, "does not fit"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                jshard.write(path, {"new": good, "u": good} | others, dims="lat")
            self.assertEqual(files(self.folder), before)
        with self.assertRaisesRegex(ValueError, "length 23"):
            jshard.write(self.folder / f"new {name}", {"a": good, "b": good[1:]}, dims="lat")
        self.assertEqual([entry.name for entry in self.folder.iterdir()], [name])

    @parameterized.parameters(np.float32, np.float64)
    def test_an_integer_with_a_scale_of_one(self, dtype):
        with netCDF4.Dataset(path := self.folder / "a.nc", "w") as file:
            file.createDimension("n", 2)
            file.createVariable("id", "i4", ("n",))[:] = [1, 16777217]
            file["id"].scale_factor = dtype(1)
        for opener in xr.open_dataset, netCDF4.Dataset, h5py.File:
            with opener(path) as file, self.assertRaisesRegex(ValueError, "id' holds the integer"):
                jshard.shard(file["id"], self.rows)

    @parameterized.parameters(2, 3)
    def test_the_path_of_an_array_does_not_become_a_group(self, version):
        zarr.create_array(self.path, data=np.ones(23), zarr_format=version)
        before = files(self.folder)
        with self.assertRaisesRegex(ValueError, "array"):
            jshard.write(self.path, {"a": split(np.zeros(23), SIZES)}, dims="lat")
        self.assertEqual(files(self.folder), before)

    @parameterized.parameters("a.zarr", "a.nc")
    def test_a_name_is_not_both_a_scalar_and_a_dim(self, name):
        x = split(np.zeros(23), SIZES)
        jshard.write(path := self.folder / name, {"a": x, "time": 0}, dims="lat")
        before = files(self.folder)
        for arrays, options in ({"lat": 1.0}, {}), ({"b": x}, {"append_dim": "time"}):
            with self.assertRaisesRegex(ValueError, "xarray cannot open"):
                jshard.write(path, arrays, dims="lat", **options)
            self.assertEqual(files(self.folder), before)

    def test_packing_by_a_filter_of_zarr(self):
        filters = [numcodecs.FixedScaleOffset(offset=280, scale=100, dtype="f4", astype="i2")]
        target = zarr.create_array({}, shape=(2,), dtype="f4", filters=filters, zarr_format=2)
        jshard.write(target, split(np.float32([271.234, 300]), (1, 1)))
        for value in 700, np.nan:
            with self.assertRaisesRegex(ValueError, "does not fit"):
                jshard.write(target, split(np.float32([280, value]), (1, 1)))
        np.testing.assert_allclose(target[...], [271.23, 300], atol=1e-4)

    @parameterized.parameters((2, numcodecs.Delta), (3, zarr.codecs.numcodecs.Delta))
    def test_differences_that_a_filter_would_wrap(self, version, delta):
        # Neighbours are close in the whole array, but not from row to row within a chunk.
        values = np.int32([[0, 100, 200, 300], [400, 500, 600, 700]])
        options = {"shape": (2, 4), "chunks": (2, 2), "dtype": "i4", "zarr_format": version}
        narrow, wide = (
            zarr.create_array({}, filters=[delta(dtype="i4", astype=astype)], **options)
            for astype in ("i1", "i4")
        )
        with self.assertRaisesRegex(TypeError, "Delta filter.*int8"):
            jshard.write(narrow, split(values, (1, 1)))
        self.assertEqual(narrow.nchunks_initialized, 0)
        jshard.write(wide, split(values, (1, 1)))
        np.testing.assert_array_equal(wide[...], values)

    def test_an_open_netcdf_variable_with_a_valid_range(self):
        with netCDF4.Dataset(self.folder / "a.nc", "w") as file:
            file.createDimension("n", 2)
            target = file.createVariable("a", "i2", ("n",), fill_value=-1)
            target.setncatts({"scale_factor": 0.1, "valid_range": np.int16([0, 1000])})
            jshard.write(target, split(np.float32([12.34, np.nan]), (1, 1)))
            with self.assertRaisesRegex(ValueError, "101.0 does not fit.*valid_range"):
                jshard.write(target, split(np.float32([1, 101]), (1, 1)))
            np.testing.assert_allclose(target[:].filled(np.nan), [12.3, np.nan])
