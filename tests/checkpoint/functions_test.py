import collections
import json
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import nnx
from hypothesis import strategies as st

import jshard
from jshard.checkpoint import arrays, placement, restore, save
from jshard.testing import poison
from tests.support import LOPSIDED, normal, on, split

HERE = pathlib.Path(__file__).parent
Pair = collections.namedtuple("Pair", "first second")
X = normal(17, 3)


def is_sharded(x):
    return isinstance(x, jshard.ShardArray)


def contents(x):
    if not hasattr(x, "dtype"):
        return repr(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.dtype, contents(jax.random.key_data(jshard.unshard(x)))
    return x.shape, x.dtype, np.asarray(x).tobytes()


def version_1_tree():
    """What `version_1*/` hold. Those folders must stay readable, so never write them again."""
    values = np.arange(10, dtype=np.float32).reshape(5, 2)
    rows = jshard.shard(values, on(2, "x"), (1, 4))
    return {
        "rows": rows,
        "dynamic": jshard.shard(np.arange(3), on(2, "x"), jshard.Dynamic("points", 4, (3, 0))),
        "pending": jshard.from_shards([values[0], values[1]], on(2), {"x": "sum"}),
        "routed": jshard.route(jshard.shard(np.array([4, 0]), on(2, "x")), rows),
        "others": [jax.random.key(7), jnp.ones(2, jnp.bfloat16), (np.zeros(0), 3, 0.5, None)],
    }


class CheckpointTestCase(parameterized.TestCase):
    def setUp(self):
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "a checkpoint"

    def assert_same(self, actual, expected, like=None):
        """``actual`` has the bits of ``expected``, and the containers and layouts of ``like``."""
        like = expected if like is None else like
        self.assertEqual(jax.tree.structure(actual), jax.tree.structure(like))
        for a, e, target in zip(
            *(jax.tree.leaves(t, is_sharded) for t in (actual, expected, like))
        ):
            self.assertEqual(contents(a), contents(e))
            self.assertIs(type(a), type(target))
            if isinstance(a, jax.Array):
                self.assertEqual((a.sharding, jax.typeof(a)), (target.sharding, jax.typeof(target)))
                self.assertEqual(a.committed, target.committed)


class RoundTripTest(CheckpointTestCase):
    def test_every_kind_of_leaf(self):
        keys = jax.random.split(jax.random.key(0), 5)
        tree = {
            "sharded": [split(X), split(X.astype(jnp.bfloat16), auto=True), split(X > 0)],
            "two dims": poison(jshard.shard(X, on((2, 2, 2), ("z", "x"), "y"))),
            "copied along y": jshard.shard(X, on((2, 4), None, "x")),
            "derived": split(X)[2:],
            "dynamic": jshard.shard(X, on(4, "x"), jshard.Dynamic("points", 12, LOPSIDED)),
            "pending": [
                jshard.from_shards([X[:n] * i for n in (3, 1) for i in (1, 2)], on((2, 2), "x"), p)
                for p in ({"y": "sum"}, {"y": "max"})
            ],
            "empty": (split(X[:0], (0, 0, 0, 0)), split(X[:, :0]), jnp.zeros((0, 2)), X[:0]),
            "keys": [keys[0], jax.random.key(1, impl="rbg"), jax.random.PRNGKey(2)],
            "sharded keys": jshard.shard(keys, on(4, "x")),
            "jax": Pair(jax.device_put(X[:16], on((2, 4), ("y", "x"))), jax.device_put(X, on(4))),
            "narrow": [jnp.ones(3, t) for t in (jnp.int4, jnp.float8_e4m3fn, np.float16)],
            "scalars": [jnp.asarray(1.5), jnp.int32(2), np.float64(0.1), np.array(2**60 + 1)],
            "python": collections.OrderedDict(
                b=[1, 2**80, 0.1, float("nan"), -float("inf"), True], a=(1j, "é/", b"\0", None)
            ),
            "odd keys": {3: {}, 4: (), 5: {"a/b": 1, "a": {"b": 2}}},
        }
        save(self.path, tree)
        self.assert_same(restore(self.path), tree)
        self.assert_same(restore(self.path, tree), tree)

    @parameterized.parameters(({},), (None,), (5,))
    def test_trees_without_arrays(self, tree):
        save(self.path, tree)
        self.assertEqual(restore(self.path), tree)

    @hypothesis.settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @hypothesis.given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.randoms())
    def test_any_boundaries_onto_any_others(self, sizes, random):
        x = normal(2, sum(sizes), 3)
        cuts = sorted(random.choices(range(sum(sizes) + 1), k=random.randrange(8)))
        like = jshard.shard(x * 0, on(len(cuts) + 1, None, "x"), np.diff([0, *cuts, sum(sizes)]))
        with mock.patch.object(arrays, "_CHUNK_BYTES", 40):
            save(self.path, split(x, sizes, dim=1))
        restored = restore(self.path, like)
        self.assert_same(restored, x, like)
        self.assertFalse(np.isnan(restored.padded).any())

    def test_every_kind_of_like(self):
        save(self.path, split(X[:16], (5, 0, 9, 2)))
        grid, struct = on((2, 3), "x", "y"), jax.ShapeDtypeStruct((16, 3), np.float32)
        uneven = jshard.shard(X[:16], grid, {0: (1, 15)})
        plain = jax.device_put(X[:16], grid)
        for like, expected in [
            (uneven.layout, uneven),
            (jshard.shard(struct, uneven.layout), uneven),
            (grid, jshard.shard(X[:16], grid)),
            (struct, split(X[:16], (5, 0, 9, 2))),
            (struct.update(sharding=grid), plain),
            (plain, plain),
            (jnp.zeros((16, 3), jnp.int8), jnp.asarray(X[:16])),
            (np.zeros((16, 3)), X[:16]),
        ]:
            self.assert_same(restore(self.path, like), expected)

    def test_a_sharding_that_does_not_divide_the_shape(self):
        save(self.path, [X, jnp.asarray(X), split(X)])
        rows = on(4, "x")
        like = [rows, rows, jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=rows)]
        self.assert_same(restore(self.path, like), [jshard.shard(X, rows)] * 3)

    def test_a_route_returns_to_its_mesh_under_another(self):
        indices = jshard.route(split(np.arange(17, dtype=np.int32)[::-1]), into=split(X))
        save(self.path, indices)
        with jax.set_mesh(on(2).mesh):
            restored = restore(self.path)
        self.assert_same(restored, indices)

    def test_run_time_sizes(self):
        def dynamic(x, shards, capacity, sizes=None):
            return jshard.shard(x, on(shards, "x"), jshard.Dynamic("points", capacity, sizes))

        save(self.path, dynamic(X, 4, 9, LOPSIDED))
        for like, sizes in [
            (dynamic(X, 4, 9, (0, 8, 9, 0)), (0, 8, 9, 0)),
            (dynamic(X[:3], 4, 20), LOPSIDED),
            (dynamic(jax.ShapeDtypeStruct((1, 3), np.float32), 4, 9), LOPSIDED),
            (dynamic(X[:3], 2, 9), (9, 8)),
            (split(X, (16, 1)), (16, 1)),
        ]:
            restored = restore(self.path, like)
            self.assertEqual((restored.layout, restored.sizes(0)), (like.layout, sizes))
            np.testing.assert_array_equal(np.asarray(restored), X)
        with self.assertRaisesRegex(ValueError, "needs capacity=9"):
            restore(self.path, dynamic(X[:3], 2, 8))

    @parameterized.parameters(False, True)
    def test_routes_are_made_again_for_the_saved_indices(self, dynamic):
        def graph(nodes, indices, sizes):
            rows = on(len(sizes), "x")
            nodes = jshard.shard(nodes, rows, jshard.Dynamic("n", 12, sizes) if dynamic else sizes)
            indices = jshard.shard(indices, rows, jshard.Dynamic("e", 4) if dynamic else None)
            return nodes, jshard.route(indices, nodes, ghost_capacity=4 if dynamic else None)

        indices = np.array([16, 0, 7, 7, 3, 14, 5])
        saved = graph(X, indices, LOPSIDED)
        save(self.path, saved)
        self.assert_same(restore(self.path), saved)
        # Another graph, whose tables would give wrong rows.
        other = graph(X[:9], indices[:5] % 9, (2, 7)) if dynamic else graph(X, indices * 0, (9, 8))
        restored = restore(self.path, other)
        self.assert_same(restored, graph(X, indices, (9, 8)))
        gathered = jshard.jit(lambda x, i: x[i])(*restored)
        np.testing.assert_array_equal(np.asarray(gathered), X[indices])

    def test_nnx_and_optax_state(self):
        def state(seed, sizes):
            rngs = nnx.Rngs(seed)
            model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
            model.embedding = nnx.Param(jshard.shard(X + seed, on(len(sizes), "x"), sizes))
            params = nnx.state(model, nnx.Param)
            adam = optax.adam(0.1)
            return model, nnx.state(model), adam.update(params, adam.init(params))[1]

        saved, fresh = state(1, LOPSIDED), state(2, (8, 9))
        save(self.path, saved)
        self.assert_same(restore(self.path, fresh), saved, fresh)
        self.assert_same(restore(self.path)[1:], saved[1:])

    def test_a_class_that_is_not_imported_becomes_a_dict(self):
        save(self.path, collections.namedtuple("Gone", "b a", module="gone")(1, 2))
        self.assertEqual(restore(self.path), {"a": 2, "b": 1})
        self.assertEqual(restore(self.path, {"a": 0, "b": 0}), {"a": 2, "b": 1})

    def test_a_class_as_a_leaf_needs_its_module(self):
        save(self.path, {"class": Pair, "step": 1})
        self.assertIs(restore(self.path)["class"], Pair)
        with mock.patch.dict(sys.modules):
            del sys.modules[__name__]
            with self.assertRaisesRegex(ValueError, f"`class`.*Pair.*Import {__name__} first"):
                restore(self.path)
            self.assertEqual(restore(self.path, {"class": None, "step": 0})["step"], 1)
            self.assertNotIn(__name__, sys.modules)

    def test_weak_scalars_keep_their_dtypes_under_x64(self):
        tree = [jnp.asarray(0.1), jnp.asarray(3), jax.device_put(0.5, on(4))]
        save(self.path, tree)
        with jax.enable_x64():
            self.assert_same(restore(self.path), tree)

    def test_orbax_reads_the_arrays_at_logical_shapes(self):
        save(self.path, split(X))
        np.testing.assert_array_equal(
            ocp.PyTreeCheckpointer().restore(self.path / "arrays-1")["0"], X
        )

    def test_weights_that_plain_jax_has_trained(self):
        step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.sin(x @ w).sum())(w))
        save(self.path, w := step(jnp.ones(3), split(X)))
        for like in None, w, jnp.zeros(3):
            np.testing.assert_array_equal(
                step(restore(self.path, like), split(X)), step(w, split(X))
            )
        self.assert_same(restore(self.path, w), w)

    def test_a_part_alone(self):
        def state(seed):
            model = nnx.Linear(3, 3, rngs=nnx.Rngs(seed))
            model.embedding = nnx.Param(jshard.shard(X + seed, on(4, "x"), LOPSIDED))
            return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), seed

        save(self.path, saved := state(1))
        # The last array is the optimizer's. Its files are not needed, and not looked for.
        shutil.rmtree(self.path / f"arrays-1/{len(jax.tree.leaves(saved, is_sharded)) - 2}")
        self.assert_same(restore(self.path, (state(2)[0], None, None)), (saved[0], None, None))
        self.assertEqual(restore(self.path, (None, None, 0)), (None, None, 1))
        with self.assertRaisesRegex(ValueError, "damaged"):
            restore(self.path, state(2))
        with self.assertRaisesRegex(ValueError, "only in the checkpoint.*None for a part"):
            restore(self.path, (saved[0], None))
        rows = restore(HERE / "version_1", dict.fromkeys(version_1_tree()) | {"rows": on(8, "x")})
        self.assertEqual((rows["others"], rows["rows"].sizes(0)[:6]), (None, (1, 1, 1, 1, 1, 0)))

    def test_a_layer_without_its_saved_bias_warns(self):
        save(self.path, nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
        with self.assertWarnsRegex(UserWarning, "`bias` is in the checkpoint"):
            restore(self.path, nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)))

    def test_a_mesh_returns_to_its_own_platform(self):
        tree = [split(X), jax.device_put(X[:16], on(4, "x"))]
        save(self.path, tree)
        devices = jax.devices
        # These stand for the accelerators of the default backend.
        for others in devices()[::-1], devices()[-1:]:
            by_platform = {None: others, "cpu": devices()}
            with mock.patch.object(jax, "devices", lambda name=None, d=by_platform: d[name]):
                self.assert_same(restore(self.path), tree)
        with mock.patch.object(jax, "devices", lambda name=None: by_platform[name]):
            old = restore(HERE / "version_1")
        self.assert_same(old, version_1_tree())

    def test_a_mesh_of_a_platform_that_is_absent_goes_to_the_default_one(self):
        saved = placement.describe_mesh(on(4).mesh) | {"platform": "no such platform"}
        self.assertEqual(placement.mesh_from(saved), on(4).mesh)

    def test_version_1_stays_readable(self):
        for fixture in "version_1", "version_1_with_checksum":
            self.assert_same(restore(HERE / fixture), version_1_tree())


KILLED_SAVE = """
import os, signal, sys, numpy as np, jshard
from jshard.checkpoint import arrays
write = arrays.write
def write_then_die(folder, rows):
    write(folder, {"0": rows["0"]})
    os.kill(os.getpid(), signal.SIGKILL)
arrays.write = write_then_die
jshard.checkpoint.save(sys.argv[1], [np.zeros((17, 3)), np.zeros(10**6)])
"""


class DamageTest(CheckpointTestCase):
    def test_a_killed_save_leaves_the_previous_checkpoint(self):
        save(self.path, split(X))
        (self.path / "notes.txt").write_text("mine")
        child = subprocess.run(
            [sys.executable, "-c", KILLED_SAVE, self.path], cwd=HERE.parent.parent
        )
        self.assertEqual(child.returncode, -signal.SIGKILL)
        self.assertLen(list(self.path.glob("arrays-*")), 2)
        self.assert_same(restore(self.path), split(X))

        dies_before_the_manifest = mock.patch.object(json, "dumps", self.failing(json.dumps))
        with dies_before_the_manifest, self.assertRaises(KeyboardInterrupt):
            save(self.path, split(X + 1))
        self.assert_same(restore(self.path), split(X))

        save(self.path, split(X + 2))
        self.assert_same(restore(self.path), split(X + 2))
        names = sorted(entry.name for entry in self.path.iterdir())
        self.assertEqual(names, ["arrays-4", "jshard.json", "notes.txt"])

    def failing(self, dumps):
        def interrupted(data, **options):
            if isinstance(data, dict) and "leaves" in data:
                raise KeyboardInterrupt
            return dumps(data, **options)

        return interrupted

    def test_any_truncated_or_missing_file_raises(self):
        shutil.copytree(HERE / "version_1", self.path)
        for file in [f for f in self.path.rglob("*") if f.is_file()]:
            data = file.read_bytes()
            file.write_bytes(data[:-1])
            with self.assertRaisesRegex(ValueError, f"damaged.*{file.name}"):
                restore(self.path)
            file.unlink()
            with self.assertRaisesRegex(ValueError, f"damaged.*{file.name}"):
                restore(self.path)
            file.write_bytes(data)

    def test_a_flipped_bit_raises(self):
        save(self.path, {"x": X})
        chunk = self.path / "arrays-1/0/c/0/0"
        data = bytearray(chunk.read_bytes())
        data[len(data) // 2] ^= 1
        chunk.write_bytes(data)
        with self.assertRaisesRegex(ValueError, "`x`.*damaged"):
            restore(self.path)

    def test_a_later_version_raises(self):
        self.path.mkdir()
        (self.path / "jshard.json").write_text('{"version": 2}')
        with self.assertRaisesRegex(ValueError, "version 2.*Upgrade"):
            restore(self.path)


class BadInputTest(CheckpointTestCase):
    def test_like_must_fit(self):
        save(self.path, {"x": split(X), "step": 1})
        for like, message in [
            ({"x": split(X[:16], (8, 8)), "step": 0}, r"`x`.*\(17, 3\).*\(16, 3\)"),
            ({"x": X[:, 0], "step": 0}, r"`x`.*\(17, 3\).*\(17,\)"),
            ({"x": split(X[:16], (8, 8)).layout, "step": 0}, "`x`.*sum to 16"),
            ({"x": X}, "`step` is only in the checkpoint"),
            ({"x": X, "step": 0, "y": [X]}, "`y/0` is only in `like`"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                restore(self.path, like)

    def test_too_few_devices_for_the_saved_mesh(self):
        save(self.path, split(X))
        two = jax.devices()[:2]
        with mock.patch.multiple(jax, device_count=lambda: 2, devices=lambda platform=None: two):
            with self.assertRaisesRegex(ValueError, "there are 2 now. Pass `like`"):
                restore(self.path)
            self.assert_same(restore(self.path, split(X, (8, 9))), split(X, (8, 9)))

    def test_float64_is_not_rounded(self):
        with jax.enable_x64():
            save(self.path, jnp.full(2, 0.1))
        with self.assertRaisesRegex(ValueError, "float64.*jax_enable_x64"):
            restore(self.path)

    def test_a_numpy_array_goes_to_a_device_as_it_does_in_jax(self):
        tree = [np.full(4, 0.1), np.arange(4)]
        save(self.path, tree)
        for like in jnp.zeros(4), on(4, "x"), split(np.zeros(4), (1, 3)):
            found = restore(self.path, [like, like])
            self.assertEqual([x.tolist() for x in found], [jnp.asarray(x).tolist() for x in tree])
        self.assertEqual(restore(self.path)[0].tolist(), [0.1] * 4)

    def test_nothing_is_written_for_a_leaf_that_cannot_be_saved(self):
        batch = jshard.shard_samples(
            lambda n, mesh: jshard.shard(np.ones(n), jax.NamedSharding(mesh, jax.P("y"))),
            [3, 3],
            on((2, 2), "x"),
        )
        with self.assertRaisesRegex(TypeError, "`samples`. A Batch is no array"):
            save(self.path, {"samples": batch})

        class Local:
            pass

        no_numbers = np.array(["a"]), np.array([1], "m8[s]")
        for leaf in (len, Local, type(None), *no_numbers, jax.ShapeDtypeStruct((), np.float32)):
            with self.assertRaisesRegex(TypeError, "Cannot save `a/1`"):
                save(self.path, {"a": [X, leaf]})
        with self.assertRaisesRegex(TypeError, "outside jit"):
            jax.jit(lambda x: save(self.path, x))(X)
        with self.assertRaisesRegex(FileNotFoundError, "No checkpoint"):
            restore(self.path)


if __name__ == "__main__":
    absltest.main()
