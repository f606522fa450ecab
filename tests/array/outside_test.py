"""ShardArrays outside ``jshard.jit``: sums over trees, optax, and copies on the host."""

import copy
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import jshard
from jshard.array import pickling
from tests.support import LOPSIDED, assert_close, mesh, normal, on, split, whole

X, W = normal(17, 3), normal(3, 2)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def points(x, auto=False):
    return jshard.shard(x, on(4, "x", auto=auto), jshard.Dynamic("points", 9, LOPSIDED))


def pending(auto=False):
    return jshard.jit(jax.grad(loss), keep_partial=True)(W, split(X, auto=auto))


def routed(auto=False):
    indices = jshard.shard(np.array([0, 5, 5, 13, 16]), on(4, "x", auto=auto))
    return jshard.route(indices, into=split(X, auto=auto))


def by_hand(tree):
    leaves = jax.tree.leaves(tree)
    return sum(jnp.sum(a) for a in leaves), jnp.sqrt(sum(jnp.sum(a * a) for a in leaves))


@parameterized.parameters(False, True)
class OutsideTest(parameterized.TestCase):
    def test_reductions_over_a_tree_see_only_data(self, auto):
        self.enter_context(jax.set_mesh(mesh(4, auto=auto)))
        gradient = jshard.jit(jax.grad(loss, 1))(W, points(X, auto))
        tree, reductions = {"x": gradient, "w": W / 100}, (optax.tree.norm, optax.tree.sum)
        for reduce in (*reductions, jax.jit(optax.tree.norm)):
            assert_close(reduce(tree), reduce(whole(tree)))
        self.assertEqual(optax.tree.sum(routed(auto)), 39)
        clip = optax.clip_by_global_norm(0.01)
        assert_close(clip.update(tree, ())[0], clip.update(whole(tree), ())[0])

    def test_sums_over_leaves_see_only_data(self, auto):
        for x in (pending(auto), points(X, auto), routed(auto)):
            assert_close(by_hand(x), by_hand(whole(x)))

    def test_pointwise_maps_keep_the_sizes(self, auto):
        for fn in (lambda a: a - 273, jnp.cos, lambda a: a > 0.5, lambda a: a.astype(np.float16)):
            assert_close(jax.tree.map(fn, points(X, auto)), fn(jnp.asarray(X)))

    def test_a_map_over_samples_of_different_sizes_is_found_out(self, auto):
        rows, sizes = on(4, "x", auto=auto), jshard.Dynamic("points", 9)
        x, y = (jshard.shard(X[:n], rows, sizes) for n in (17, 14))
        for fn in (jnp.multiply, jnp.maximum):
            with self.assertRaisesRegex(TypeError, "incompatible shapes"):
                np.asarray(jax.tree.map(fn, x, y))

    def test_a_wrapped_optimizer(self, auto):
        optimizer = optax.chain(
            optax.clip_by_global_norm(0.01), optax.adafactor(0.1, min_dim_size_to_factor=2)
        )

        def train(optimizer, params, gradients):
            state = optimizer.init(params)
            for _ in range(2):
                updates, state = optimizer.update(gradients, state, params)
                params = optax.apply_updates(params, updates)
            return params

        params = {"x": jshard.shard(X, on(4, "x", auto=auto), LOPSIDED), "w": W}
        gradients = {"x": split(X**2, auto=auto), "w": pending(auto)}
        found = train(jshard.nn.wrap_optimizer(optimizer), params, gradients)
        assert_close(
            found, jax.jit(train, static_argnums=0)(optimizer, *whole((params, gradients)))
        )
        self.assertEqual(found["x"].sizes(0), LOPSIDED)
        self.assertNotIsInstance(found["w"], jshard.ShardArray)

    def test_a_wrapped_optimizer_that_accumulates(self, auto):
        x = split(X, auto=auto)
        wrapped = jshard.nn.wrap_optimizer(optax.MultiSteps(optax.sgd(1), 2))
        _, state = wrapped.update(x, wrapped.init(x), x)
        assert_close(wrapped.update(x, state, x)[0], -X)

    def test_a_wrapped_optimizer_with_run_time_sizes(self, auto):
        x, lamb = points(X, auto), optax.lamb(0.1)
        wrapped = jshard.nn.wrap_optimizer(lamb)
        updates = wrapped.update(x * x, wrapped.init(x), x)[0]
        assert_close(
            optax.apply_updates(x, updates), X + jax.jit(lamb.update)(X * X, lamb.init(X), X)[0]
        )

    def test_device_get_pickle_and_copy(self, auto):
        keys = jshard.shard(jax.random.split(jax.random.key(0), 5), on(4, "x", auto=auto))
        arrays = [split(X, auto=auto), points(X, auto), pending(auto), routed(auto), keys]
        use = jshard.jit(lambda x, y, w, i, k: (x[i].mean(), y @ w, k), on_gather="raise")
        expected = use(*arrays)
        for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
            copies = list(map(duplicate, arrays))
            self.assertEqual([x.layout for x in copies], [x.layout for x in arrays])
            assert_close(use(*copies), expected)
        assert_close(use(*jax.device_get(arrays)), expected)
        self.assertIsInstance(jax.device_get(arrays[0]), np.ndarray)

    def test_reshard_keeps_masks_and_memory_kinds(self, auto):
        rows, masked = on(4, "x", auto=auto), np.ma.masked_equal([1.0, 2, -9999], -9999)
        self.assertRaisesRegex(ValueError, "masked", jshard.reshard, masked, rows)
        self.assertRaises((ValueError, TypeError), lambda: jshard.shard(np.ones(3), rows) + masked)
        x = jshard.reshard(split(X, auto=auto), rows.with_memory_kind("pinned_host"))
        x = jshard.reshard(x, sizes=(0, 0, 17, 0))
        self.assertEqual(x.sharding.memory_kind, "pinned_host")
        assert_close(x, X)

    def test_host_memory_goes_into_a_program_and_is_not_made_there(self, auto):
        host = on(4, "x", auto=auto).with_memory_kind("pinned_host")
        x = jshard.shard(X, host)
        found = x * 2, jshard.unshard(x), jshard.align(x, like=split(X, auto=auto))
        assert_close(found, (2 * X, X, X))
        self.assertEqual(jshard.testing.poison(x).sharding.memory_kind, "pinned_host")
        with self.assertRaisesRegex(ValueError, r"outside_test.py:\d+ asks for pinned_host"):
            jshard.jit(lambda x: jshard.reshard(x, host))(x)

    def test_weak_types_and_memory_kinds_survive_the_host(self, auto):
        rows, weak = on(4, "x", auto=auto), jnp.full(17, 2.0)
        host = rows.with_memory_kind("pinned_host")
        for x in points(weak, auto), jshard.shard(weak, host), jshard.shard(weak[:0], rows):
            again = pickle.loads(pickle.dumps(x))
            self.assertEqual(again.padded.sharding, x.padded.sharding)
            for y in x, again, jshard.testing.poison(x), jshard.unshard(x):
                self.assertEqual((y.weak_type, y.tolist()), (True, [2.0] * len(x)))
        self.assertTrue(jshard.shard(jax.eval_shape(lambda: weak), rows).weak_type)
        with jax.set_mesh(rows.mesh):
            self.assertTrue(jax.jit(lambda: jshard.shard(weak, rows))().weak_type)

    def test_a_pickle_without_weak_type_and_memory_kind_opens(self, auto):
        x = split(X, auto=auto)
        with mock.patch.object(pickling._StoredArray, "__getnewargs__", lambda self: self[:3]):
            data = pickle.dumps(x)
        assert_close(pickle.loads(data), X)

    def test_keys_are_made_whole_and_change_their_mesh(self, auto):
        keys = jax.random.split(jax.random.key(0), 17)
        x = points(keys, auto)
        assert_close((jshard.unshard(x), jshard.reshard(x, on(3, "x", auto=auto))), (keys, keys))

    def test_a_pickle_needs_its_devices(self, auto):
        data = pickle.dumps(split(X, auto=auto))
        with (
            mock.patch.object(jax, "local_devices", return_value=jax.devices()[:2]),
            self.assertRaisesRegex(ValueError, r"\[0, 1, 2, 3\].*jshard.checkpoint"),
        ):
            pickle.loads(data)
