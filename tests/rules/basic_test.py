import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jshard
from tests.support import LOPSIDED, assert_close, check, moved, normal, on, poison, split, traffic


class ReductionsTest(parameterized.TestCase):
    def test_mean_is_not_a_mean_of_means(self):
        self.assertEqual(float(split(np.arange(12.0).reshape(3, 4), (2, 1)).mean()), 5.5)
        self.assertEqual(float(split(np.arange(4.0).reshape(1, 4), (1, 0)).mean()), 1.5)

    @parameterized.parameters(False, True)
    def test_a_scalar_is_added_to_a_sum_once(self, keep_partial):
        x = split(np.arange(10.0), (5, 5))
        self.assertEqual(
            float(jshard.jit(lambda x: x.sum() + 10, keep_partial=keep_partial)(x)), 55
        )

    @parameterized.parameters(False, True)
    def test_statistics(self, auto):
        def statistics(x):
            kinds = (jnp.max, jnp.min, jnp.prod, jnp.var, jax.nn.softmax, jax.nn.logsumexp)
            tests = (x > 2).any(0), (x < 2).all(0), (x * 9).astype(np.int32).min(0)
            return [f(x, axis=0) for f in kinds], tests, x / jnp.linalg.norm(x, axis=1)[:, None]

        check(statistics, split(normal(17, 3), auto=auto))

    def test_a_true_nan_survives_a_maximum(self):
        x = normal(17, 2)
        x[6, 0] = np.nan
        out = check(lambda x: (x.max(0), x.min(0), x.argmax(0)), split(x), grad=False)
        self.assertEqual(np.isnan(out[0]).tolist(), [True, False])

    def test_products(self):
        def products(a, b, w):
            return a @ w, a.mT @ b, jnp.einsum("bni,bnj->ij", a, b), jnp.einsum("bni,bni->bn", a, b)

        sizes = {0: (1, 2), 1: LOPSIDED}
        a, b = (
            poison(jshard.shard(normal(3, 17, 4, seed=i), on((4, 2), "y", "x"), sizes))
            for i in (0, 1)
        )
        check(products, a, b, normal(4, 5))

    def test_blocks_have_local_extents(self):
        data = normal(6, 128, 10, 10, 2).astype(jnp.bfloat16)
        x = jshard.shard(data, on((2, 2, 2), "x", None, None, "y", "z"))
        self.assertEqual(x.padded.addressable_shards[0].data.shape, (3, 128, 10, 5, 1))
        assert_close(x.transpose(4, 0, 3, 1, 2) * 2, data.transpose(4, 0, 3, 1, 2) * 2, 0)


class BornInsideTest(absltest.TestCase):
    def test_random_bits_equal_one_device(self):
        def draws(x, key):
            keys = jax.random.split(key, 17)
            return (
                x + jax.random.uniform(key, x.shape),
                jnp.where(jax.random.bernoulli(key, 0.5, (17, 1)), x, 0),
                (x > 0) + jax.random.bits(key, x.shape, np.uint8),
                x + jax.vmap(lambda k: jax.random.uniform(k, (3,)))(keys),
                x + jax.random.uniform(key, (51,)).reshape(17, 3),
            )

        args = split(normal(17, 3).round()), jax.random.key(7)
        check(draws, *args, grad=False, tol=0)
        self.assertEqual(traffic(draws, *args), {})

    def test_other_generators_obey_on_gather(self):
        def noisy(x):
            return x + jax.random.uniform(jax.random.key(0, impl="rbg"), x.shape)

        check(noisy, split(normal(17, 3)), grad=False, gathers=True)
        with self.assertRaisesRegex(jshard.GatherError, "threefry"):
            jshard.jit(noisy, on_gather="raise")(split(normal(17, 3)))

    def test_born_values_are_born_sharded(self):
        def fn(x, key):
            place = jnp.linspace(0, 1, len(x))[:, None]
            noise = jnp.tanh(jax.random.normal(key, x.shape) @ jnp.ones((64, 64)))
            return jax.grad(jnp.mean)(x), jnp.zeros_like(x), x + jnp.cos(place) * noise

        x = jshard.shard(jax.ShapeDtypeStruct((100_003, 64), np.float32), on(8, "x"))
        compiled = jshard.jit(fn, on_gather="raise").lower(x, jax.random.key(0)).compile()
        memory, block = compiled.memory_analysis(), 12_501 * 64 * 4
        self.assertEqual(moved(compiled), {})
        self.assertLess(memory.output_size_in_bytes, 3.1 * block)
        self.assertLess(memory.temp_size_in_bytes, 5 * block)

    def test_one_constant_serves_two_partitions(self):
        def fn(a, b):
            ramp = jnp.arange(17.0)
            return a * ramp, b * ramp

        out = check(fn, split(normal(17)), split(normal(17), (0, 17, 0, 0)))
        self.assertEqual([y.sizes(0) for y in out], [LOPSIDED, (0, 17, 0, 0)])


class ReshapeTest(absltest.TestCase):
    def test_flatten_moves_nothing(self):
        x = split(normal(6, 256), (2, 2, 2, 0))
        self.assertEqual(x.reshape(-1).sizes(0), (512, 512, 512, 0))
        self.assertEqual(traffic(jnp.ravel, x), {})

    def test_splits_on_the_boundaries_move_nothing(self):
        x = split(normal(2, 3, 24), (8, 0, 12, 4), dim=2)
        heads = lambda x: x.reshape(2, 3, 6, 4)
        self.assertEqual(check(heads, x).sizes(2), (2, 0, 3, 1))
        self.assertEqual(traffic(heads, x), {})

    def test_other_splits_move_only_the_cut_rows(self):
        x = split(normal(400, 10), (101, 100, 99, 100))
        pairs = lambda x: x.reshape(100, 4, 10)
        check(pairs, x)
        self.assertEqual(traffic(pairs, x), {"collective-permute": 40})

    def test_merging_batch_and_rows_and_splitting_back_is_free(self):
        def fn(x, w):
            return jnp.tanh(x.reshape(-1, 3) @ w).reshape(2, 17, 5)

        args = split(normal(2, 17, 3), dim=1), normal(3, 5)
        self.assertEqual(check(fn, *args).sizes(1), LOPSIDED)
        self.assertEqual(traffic(fn, *args), {})

    @pytest.mark.slow
    def test_many_shapes_on_two_mesh_axes(self):
        def fn(x):
            patches = x.reshape(2, 4, 3, 3, 2, 2).transpose(0, 1, 3, 2, 4, 5).reshape(2, 12, 12)
            return patches, x.ravel().cumsum(), x.reshape(9, 32), x.reshape(24, 1, 12)

        sizes = {1: (5, 0, 6, 1), 2: (1, 5)}
        check(fn, poison(jshard.shard(normal(2, 12, 6, 2), on((4, 2), None, "x", "y"), sizes)))
