"""Other people's savers store the logical array, or raise an error that names jshard's own."""

import threading

import coordax
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import xarray as xr
from absl.testing import parameterized

import jshard
from library_tests.stores_test import StoreTestCase
from tests.support import LOPSIDED, normal, on, split

X = normal(16, 3)


def arrays():
    """Arrays whose logical values are ``X``, by whether their shards are of equal size."""
    even = [
        split(X, (4, 4, 4, 4)),
        jshard.shard(X, on(4, "x"), jshard.Dynamic("n", 9)),
        jshard.from_shards([X * 2, -X], on(2), {"x": "sum"}),
        jax.jit(lambda w, x: w * (x.sum() != 0))(X, split(normal(17))),
    ]
    uneven = [
        split(X, (5, 0, 9, 2)),
        jshard.shard(X, on((3, 2), "x")),
        jshard.shard(X, on((2, 2), "x"), (10, 6)),
        jshard.shard(X, on(4, "x"), jshard.Dynamic("n", 9, (5, 5, 3, 3))),
    ]
    return even, uneven


def through_numpy(path, x):
    np.save(f"{path}.npy", x)
    return np.load(f"{path}.npy")


def through_flax(path, x):
    return flax.serialization.from_bytes({"x": x}, flax.serialization.to_bytes({"x": x}))["x"]


def through_equinox(path, x):
    eqx.tree_serialise_leaves(path, [x])
    return eqx.tree_deserialise_leaves(path, [jnp.zeros(x.shape)])[0]


def through_xarray(path, x):
    xr.Dataset({"x": (("a", "b"), x)}).to_zarr(path, consolidated=False)
    return xr.open_zarr(path, consolidated=False).x.values


class SaversTest(StoreTestCase):
    @parameterized.parameters(through_numpy, through_flax, through_equinox, through_xarray)
    def test_those_that_take_the_whole_array(self, through):
        for number, x in enumerate(jax.tree.leaves(arrays())):
            np.testing.assert_array_equal(through(self.folder / str(number), x), X)

    @parameterized.parameters(
        (ocp.StandardCheckpointHandler, ocp.args.StandardSave),
        (ocp.PyTreeCheckpointHandler, ocp.args.PyTreeSave),
    )
    def test_orbax(self, handler, args):
        (even, uneven), saver = arrays(), ocp.Checkpointer(handler())
        saver.save(self.folder / "even", args=args(even))
        like = ocp.args.StandardRestore([np.zeros_like(X)] * len(even))
        found = ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(
            self.folder / "even", like
        )
        np.testing.assert_array_equal(found, [X] * len(even))
        running = set(threading.enumerate())
        for number, x in enumerate(uneven):
            with self.assertRaisesRegex(ValueError, r"jshard\.checkpoint"):
                saver.save(self.folder / str(number), args=args([x]))
        # After an error, Orbax's threads still write to the folder, which is about to be removed.
        for thread in set(threading.enumerate()) - running:
            threading.Thread.join(thread, timeout=10)


class LabelledArraysTest(StoreTestCase):
    @parameterized.parameters(jax.jit, jshard.jit)
    def test_a_field_of_coordax_stays_sharded(self, jit):
        x = split(normal(17, 3))
        found = jit(lambda field: field * 2)(coordax.field(x, "lat", "lon"))
        self.assertEqual((found.dims, found.data.sizes(0)), (("lat", "lon"), LOPSIDED))
        np.testing.assert_array_equal(found.data, 2 * np.asarray(x))

    @parameterized.parameters(jax.jit, jshard.jit)
    def test_a_dataset_of_xarray_stays_sharded_and_is_written(self, jit):
        # xarray does not register its classes as pytrees, so the function wraps the array itself.
        def anomaly(x):
            field = xr.DataArray(x, dims=("lat", "lon"))
            return (field - field.mean("lat", skipna=False)).data

        x = normal(17, 3)
        dataset = xr.Dataset({"a": (("lat", "lon"), jit(anomaly)(split(x)))})
        doubled = dataset.a * 2
        self.assertEqual(doubled.data.sizes(0), LOPSIDED)
        self.assertEqual(jshard.shard(doubled, on(2, "x"), dims="lon").sizes(1), (2, 1))
        jshard.write(self.path, {"a": doubled})
        self.assertEqual(self.opened().a.dims, ("lat", "lon"))
        np.testing.assert_allclose(self.opened().a, 2 * (x - x.mean(0)), atol=1e-5)
