"""No value changes unseen on its way to the devices or back, with NumPy and TensorStore alone."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from absl.testing import parameterized
from flax import nnx

import jshard
from tests.support import LOPSIDED, normal, on, split


def in_last_row(value, dtype):
    values = np.zeros(17, dtype)
    values[-1] = value
    return values


class NarrowingTest(parameterized.TestCase):
    @parameterized.parameters(
        (1700000000000, np.int64),
        (-(2**31) - 1, ">i8"),
        (2**32, np.uint64),
        (-1e39, np.float64),
        (1e39, np.longdouble),
        (complex(np.nan, 1e39), np.complex128),
    )
    def test_a_value_that_does_not_fit_32_bits_raises(self, value, dtype):
        x, rows = in_last_row(value, dtype), on(4, "x")
        builds = [
            lambda: jshard.shard(x, rows),
            lambda: jshard.shard(list(x), rows),
            lambda: jshard.from_shards([x[:9], x[9:]], on(2, "x")),
            lambda: jshard.jit(lambda: jshard.shard(x, rows))(),
        ]
        if x.dtype.isnative and dtype is not np.longdouble:
            builds.append(lambda: jshard.shard(ts.array(x), rows))
        for build in builds:
            with self.assertRaisesRegex(ValueError, "does not fit.*jax_enable_x64"):
                build()
        with self.assertRaisesRegex(ValueError, "'inputs/time' holds"):
            jshard.shard({"inputs": {"time": x}}, rows)
        with jax.enable_x64():
            np.testing.assert_array_equal(jshard.shard(x, rows), x)

    def test_a_list_of_integers_does_not_become_floats(self):
        for x in [2**63 + 1, 1], [np.uint64([2**53 + 1]), [-1]]:
            with self.assertRaisesRegex(ValueError, "would round to floats"):
                jshard.shard(x, on(4, "x"))

    def test_the_ends_of_the_range_and_rounding_pass(self):
        for x in (
            np.array([-(2**31), 2**31 - 1]),
            np.array([2**32 - 1], np.uint64),
            np.array([0.1, 1e-300, np.inf, -np.inf, np.nan, float(np.finfo(np.float32).max)]),
        ):
            found = jshard.shard(x, on(4, "x"))
            np.testing.assert_array_equal(found, x.astype(found.dtype) if x.dtype == float else x)


class PytreeTest(parameterized.TestCase):
    def test_arrays_are_split_and_the_rest_stays(self):
        x, times = normal(17, 3), np.arange(17).astype("datetime64[h]")
        pair = collections.namedtuple("Pair", "first second")
        tree = {
            "arrays": [x, (jnp.asarray(x), split(x, (17, 0, 0, 0)))],
            "pair": pair(ts.array(x), x.tolist()),
            "others": (times, np.array(["a"]), "title", 3, None, [], ["a", "b"]),
            "with a count": (x, 3),
            "scalar": np.float32(2),
        }
        found = jshard.shard(tree, on(4, "x"), LOPSIDED)
        arrays = found["arrays"][0], *found["arrays"][1], *found["pair"], found["with a count"][0]
        for array in arrays:
            self.assertEqual(array.sizes(0), LOPSIDED)
            np.testing.assert_array_equal(array, x)
        self.assertIsInstance(found["pair"], pair)
        self.assertIs(found["others"][0], times)
        self.assertEqual(found["others"][2:], tree["others"][2:])
        self.assertEqual((found["with a count"][1], float(found["scalar"])), (3, 2))
        self.assertEqual(found["scalar"].sharding, on(4))

    def test_a_node_that_has_a_shape_is_kept(self):
        layer = nnx.Linear(17, 17, rngs=nnx.Rngs(0))
        found = jshard.shard(layer, on(4, "x"), LOPSIDED)
        self.assertEqual(jax.tree.structure(found), jax.tree.structure(layer))
        self.assertEqual([x.sizes(0) for x in jax.tree.leaves(found)], [LOPSIDED] * 2)
        np.testing.assert_array_equal(found.kernel.get_value(), layer.kernel.get_value())

    def test_inside_jit(self):
        stated = jshard.jit(lambda x: jshard.shard({"a": x, "b": x.sum()}, on(4, "x"), LOPSIDED))
        found = stated(np.ones(17))
        self.assertEqual((found["a"].sizes(0), float(found["b"])), (LOPSIDED, 17))

    def test_an_error_says_which_leaf(self):
        with self.assertRaisesRegex(ValueError, "sum to 17") as caught:
            jshard.shard({"a": np.ones(17), "b": np.ones(16)}, on(4, "x"), LOPSIDED)
        self.assertIn("'b'", caught.exception.__notes__[0])


class WritingTest(parameterized.TestCase):
    @parameterized.parameters(
        (123456789, np.int32, np.float32),
        (257, np.int32, jnp.bfloat16),
        (-1, np.int32, np.uint64),
        (2**53 + 1, np.int64, np.float64),
        (2**63 - 1, np.int64, np.complex128),
        (2**63, np.uint64, np.int64),
        (8, np.int8, jnp.int4),
        (70000, np.float32, np.float16),
        (np.inf, np.float32, jnp.float8_e4m3fn),
        (10, np.float32, jnp.float4_e2m1fn),
        (1e39j, np.complex128, np.complex64),
    )
    def test_a_value_in_the_last_shard_raises_before_any_is_written(self, value, ours, theirs):
        self.enter_context(jax.enable_x64())
        target = np.ones(17, theirs)
        with self.assertRaisesRegex(ValueError, "does not fit"):
            jshard.write(target, jshard.shard(in_last_row(value, ours), on(4, "x"), LOPSIDED))
        np.testing.assert_array_equal(target.astype(complex), 1)
        jshard.write(target, jshard.shard(in_last_row(4, ours), on(4, "x"), LOPSIDED))
        np.testing.assert_array_equal(target.astype(complex), in_last_row(4, complex))

    def test_a_chunk_that_holds_several_shards_is_replaced_once(self):
        writes = []

        class Recording(np.ndarray):
            chunks = (17, 3)

            def __setitem__(self, box, values):
                writes.append(box)
                super().__setitem__(box, values)

        target, x = np.zeros((17, 3), np.float32).view(Recording), normal(17, 3)
        jshard.write(target, jshard.shard(x, on((4, 2), "x", "y"), {0: LOPSIDED}))
        self.assertEqual(writes, [np.s_[0:17, 0:3]])
        np.testing.assert_array_equal(np.asarray(target), x)

    def test_a_transaction_of_tensorstore_holds_the_whole_write_back(self):
        spec, x = {"driver": "zarr3", "kvstore": "memory://"}, normal(17, 3)
        store = ts.open(spec, create=True, shape=x.shape, dtype=ts.float32).result()
        with ts.Transaction() as transaction:
            jshard.write(store.with_transaction(transaction), split(x))
            np.testing.assert_array_equal(store, 0)
        np.testing.assert_array_equal(store, x)

    def test_a_jax_array_and_bad_values(self):
        target, x = np.zeros((16, 3), np.float32), normal(16, 3)
        jshard.write(target, jax.device_put(x, on((2, 4), "y")))
        np.testing.assert_array_equal(target, x)
        keys = jshard.shard(jax.random.split(jax.random.key(0), 16), on(4, "x"))
        with self.assertRaisesRegex(TypeError, "cannot hold key"):
            jshard.write(target[:, 0], keys)
        with self.assertRaisesRegex(TypeError, "outside jit"):
            jshard.jit(lambda x: jshard.write(target, x))(split(x, (8, 8)))
