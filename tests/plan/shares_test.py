"""Each device holds and computes only its share, whatever a program makes inside."""

import pathlib
import runpy
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.plan import rebalance
from jshard.testing import assert_no_gather, poison
from jshard.validation.shares import MOST_IN_A_PROGRAM, of_program
from tests.plan.random_programs import program
from tests.support import assert_close, check, moved, normal, on, shares, split, traffic, whole

KEY = jax.random.key(0)


def abstract(*shape, devices=8, dtype=np.float32):
    return jshard.shard(jax.ShapeDtypeStruct(shape, dtype), on(devices, "x"))


def masked_mean(x):
    h = x[::2, ::2]
    mask = jax.random.bernoulli(KEY, 0.5, h.shape)
    return (h * mask).sum() / mask.sum()


def noise_through_a_loop(x):
    noise = jax.random.normal(KEY, x[1:].shape)
    return lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h), noise) * x[1:]


def deep_noise(x):
    h = jax.random.normal(KEY, x.shape)
    for _ in range(8):
        h = jnp.tanh(h + jnp.pad(h[1:], [(0, 1), (0, 0)]))
    return h * x


def there_and_back(x, m):
    return jnp.einsum("lk,kjc->ljc", m, jnp.tanh(jnp.einsum("kl,ljc->kjc", m, x)))


def resized(x):
    return jax.image.resize(x, (361, 720, 16), "linear")


def low_modes(x):
    """The modes that a Fourier layer keeps lie on one device, but their spectrum must not."""
    waves = jnp.fft.rfft2(x, axes=(0, 1))
    kept = jnp.zeros_like(waves).at[:12, :12].set(waves[:12, :12])
    return jnp.fft.irfft2(kept, x.shape[:2], (0, 1))


def grid_to_mesh(x, senders, receivers, w):
    """The latent nodes are tied to the grid by indices alone."""
    latent = jax.ops.segment_sum(x[senders], receivers, 40_962)
    return jnp.tanh(jnp.tanh(latent @ w) @ w.T)[receivers].sum(0)


class SharesTest(parameterized.TestCase):
    @parameterized.parameters(range(6))
    def test_random_programs(self, seed):
        fn, steps = program(seed)
        x = poison(jshard.shard(normal(8003, 16), on(8, "x", auto=seed % 2)))
        ours = jshard.jit(fn, on_gather="raise").lower(KEY, x).compile()
        theirs = jax.jit(fn).lower(KEY, whole(x)).compile()
        for found, expected in zip(ours(KEY, x), theirs(KEY, whole(x))):
            scale = np.abs(expected).max()
            assert_close(whole(found) / scale, expected / scale, 1e-4)
        memory, arithmetic = shares(ours, theirs)
        self.assertLessEqual(memory, 2, steps)
        self.assertLessEqual(arithmetic, 3, steps)
        self.assertNotIn("all-gather", moved(ours))

    @parameterized.parameters(
        (masked_mean, [(721, 1440, 16)], 2),
        (noise_through_a_loop, [(100_003, 64)], 2),
        (deep_noise, [(100_003, 64)], 2),
        (there_and_back, [(721, 1440, 16), (721, 721)], 2.5),
        (resized, [(721, 1440, 16)], 2.5),
        (low_modes, [(4003, 362, 3)], 2),
    )
    def test_values_made_inside_and_dense_products(self, fn, shapes, most):
        types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        ours = jshard.jit(fn, on_gather="raise").lower(abstract(*shapes[0]), *types[1:]).compile()
        memory, arithmetic = shares(ours, jax.jit(fn).lower(*types).compile())
        self.assertLessEqual(memory, most)
        self.assertLessEqual(arithmetic, 3)
        self.assertNotIn("all-gather", moved(ours))

    @parameterized.parameters(
        (lambda x: x.reshape(-1), (6, 349_525), (None, ("x", "y"))),
        (lambda x: x.reshape(5, 2, 324, -1).reshape(3195, -1), (5, 648, 639), (None, "y", "x")),
        (lambda x: jnp.sin(x.reshape(56, -1)).reshape(-1), (728, 728, 4), ("x", "y")),
        (lambda x: jnp.roll(x, x.argmax(), 1), (9, 1251, 186), (None, ("y", "x"))),
        (lambda x: jnp.roll(x, 30_000, 0), (100_003, 16), (("x", "y"),)),
        (lambda x: jnp.concatenate([x, x * x], 1), (38, 42, 1001), (None, "x", "y")),
        (lambda x: jnp.roll(x.reshape(16, -1), 8, 0), (16 * 65_537,), (("x", "y"),)),
    )
    def test_rows_change_places_in_little_memory(self, fn, shape, spec):
        data = jax.ShapeDtypeStruct(shape, np.float32)
        x = jshard.shard(data, on((2, 4), *spec))
        self.assertLessEqual(of_program(fn, x, data), MOST_IN_A_PROGRAM)

    @parameterized.parameters(
        (lambda x: x[2:] + x[:-2] - 2 * x[1:-1], 0, 1.1),
        (lambda x: jnp.take(x, lax.optimization_barrier(jnp.arange(803)[::-1]), 1), 1, 2.3),
    )
    def test_blocks_of_temp_memory(self, fn, dim, most):
        x = jshard.shard(jax.ShapeDtypeStruct((803, 803), np.float32), on(8, *[None] * dim, "x"))
        temp = jshard.jit(fn).lower(x).compile().memory_analysis().temp_size_in_bytes
        self.assertLess(temp, most * 101 * 803 * 4)

    @parameterized.parameters(
        lambda x: jnp.concatenate([jnp.sin(x).T.ravel(), x.ravel()]),
        lambda x: (lambda y: jnp.concatenate([-y[1:], y]))(jnp.sin(x.ravel())),
        lambda x: jnp.pad(jnp.sin(x.ravel()), (0, x.size)),
    )
    def test_the_gradient_of_a_piece_does_not_stay_on_half_of_the_devices(self, join):
        def fn(x):
            y, pullback = jax.vjp(join, x)
            return y, pullback(jnp.cos(y))

        def blocks_of_temp():
            x = jshard.shard(jax.ShapeDtypeStruct((1463, 1449), np.float32), on((2, 4), "x", "y"))
            held = jshard.jit(lambda x: fn(x)).lower(x).compile().memory_analysis()
            return 8 * held.temp_size_in_bytes / x.nbytes

        with mock.patch.object(rebalance, "is_backward", return_value=False):
            left_in_place = blocks_of_temp()
        self.assertLess(blocks_of_temp(), left_in_place - 0.9)
        for mesh, sizes in ((2, 4), None), ((1, 8), {1: (10, 0, 10, 9, 10, 9, 10, 9)}):
            x = poison(jshard.shard(normal(151, 67), on(mesh, "x", "y"), sizes))
            with mock.patch.object(rebalance, "_balancing", wraps=rebalance._balancing) as spy:
                check(fn, x, grad=False)
            spy.assert_called()

    def test_the_gradient_of_a_piece_is_summed_where_it_lies(self):
        loss = lambda b, x, z: (jnp.concatenate([x + b, x - b]) * z).sum()
        found = traffic(jax.grad(loss), normal(16), abstract(40_003, 16), abstract(80_006, 16))
        self.assertEqual(list(found), ["all-reduce"])

    def test_the_gradient_of_a_piece_stays_if_its_argument_is_as_lopsided(self):
        x = jshard.shard(
            jax.ShapeDtypeStruct((4000, 16), np.float32), on(8, "x"), [1000] * 4 + [0] * 4
        )
        loss = lambda x, z: jnp.sin(jnp.pad(x, ((0, 4000), (0, 0))) * z).sum()
        self.assertEqual(traffic(jax.grad(loss), x, abstract(8000, 16)), {})

    def test_a_reshape_with_run_time_sizes_takes_one_exchange(self):
        data = jax.ShapeDtypeStruct((110_383, 19), np.float32)
        x = jshard.shard(data, on(8, "x"), jshard.Dynamic("points", 13_798))
        compiled = jshard.jit(lambda x: jnp.sin(x).reshape(19, -1)).lower(x).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1.5 * 13_798 * 19 * 4)

    def test_two_traced_rolls_store_no_index_for_each_element(self):
        x = jshard.shard(jax.ShapeDtypeStruct((803, 803), np.float32), on(8, None, "x"))
        twice = jshard.jit(lambda x, shift: jnp.roll(jnp.sin(jnp.roll(x, shift, 1)), shift, 1))
        stored = twice.lower(x, 3).compile().as_text().partition("ENTRY")[2]
        self.assertIn("f32[803,101", stored)
        self.assertNotIn("s32[803,101", stored)

    def test_a_gradient_is_split_like_its_argument_along_every_mesh_axis(self):
        x, w = poison(jshard.shard(normal(5, 19, 3), on((2, 4), "x", "y"))), normal(2, 19)
        gradient = check(jax.grad(lambda x: jnp.sin(w @ x).sum()), x, grad=False)
        self.assertEqual(gradient.layout, x.layout)

    @parameterized.parameters(((8,), (None, "x")), ((2, 4), ("x", "y")))
    def test_a_field_that_is_decoded_from_a_summary_is_split(self, mesh, spec):
        def fn(x, encoder, decoder):
            decode = lambda x: jnp.sin(decoder @ jnp.tanh(encoder @ x))
            return decode(x), jax.grad(lambda x: (decode(x) ** 2).mean())(x)

        args = normal(2, 1003, 160), normal(4, 1003) / 30, normal(2001, 4)
        x = poison(jshard.shard(args[0], on(mesh, *spec)))
        ours = jshard.jit(fn, on_gather="raise").lower(x, *args[1:]).compile()
        theirs = jax.jit(fn).lower(*args).compile()
        assert_close(ours(x, *args[1:]), theirs(*args), 1e-4)
        self.assertLessEqual(shares(ours, theirs)[0], 2)

    def test_a_matrix_that_the_program_makes_is_split_beside_a_batch_axis(self):
        def fn(x):
            k = jnp.arange(x.shape[2], dtype=x.dtype)
            return x @ jnp.cos(k[:, None] * k / 2**20)

        data = normal(2, 101, 1001)
        x = poison(jshard.shard(data, on((2, 4), "x", "y")))
        ours = jshard.jit(fn, on_gather="raise").lower(x).compile()
        assert_close(ours(x), fn(data), 1e-4)
        self.assertLess(ours.memory_analysis().temp_size_in_bytes, 0.5 * 4 * 1001**2)

    def test_latent_nodes_are_split(self):
        edges = abstract(100_003, dtype=np.int32)
        args = abstract(100_003, 8), edges, edges, jnp.ones((8, 256))
        jshard.jit(grid_to_mesh, max_whole_bytes=2**16).trace(*args)

    def test_a_sum_as_a_product_adds_no_gather_of_an_even_field(self):
        def fn(x):
            f = jnp.einsum("ij,iab->jab", jnp.tri(8), x)
            return x * (f + jnp.pad(f, [(1, 0), (0, 0), (0, 0)])[:-1])

        check(fn, jshard.shard(normal(8, 64, 32), on(4, "x")))

    def test_a_window_over_all_rows_is_a_reduction(self):
        fn = lambda x: lax.reduce_window(x, 0.0, lax.add, x.shape, (1, 1), "VALID")
        found = traffic(fn, abstract(721, 1440))
        self.assertEqual(list(found), ["all-reduce"])
        self.assertLess(found["all-reduce"], 64)

    def test_a_value_stays_where_an_all_to_all_left_it(self):
        fn = jshard.jit(lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2))
        self.assertEqual(fn.lower(abstract(721, 1440)).as_text().count("stablehlo.all_to_all"), 2)


class NamesTest(absltest.TestCase):
    def test_no_name_of_a_function_or_a_file_counts(self):
        source = (
            "import jax, jax.numpy as jnp\n"
            "@jax.jit\n"
            "def _resize(x): return jnp.ones((17, 17)) @ x + x\n"
            "def both(x): return _resize(x), jnp.zeros(x.shape)\n"
        )
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "my_initializers.py")
        path.write_text(source)
        for y in check(runpy.run_path(str(path))["both"], split(normal(17, 3)), grad=False):
            self.assertIsInstance(y, jshard.ShardArray)


class WholeTest(absltest.TestCase):
    @staticmethod
    def fn(x):
        table = jnp.sin(jnp.arange(5000.0))
        return x * table.sum()

    def test_explain_lists_it_with_its_line_and_the_reason(self):
        largest = jshard.explain(self.fn, split(normal(17, 3))).whole[0]
        self.assertEqual((largest.shape, largest.nbytes), ((5000,), 20_000))
        self.assertIn("shares_test.py", largest.source)
        self.assertIn("meets a sharded one", largest.reason)

    def test_a_limit_forbids_it_but_not_a_plain_argument(self):
        x = split(normal(17, 3))
        with self.assertRaisesRegex(jshard.GatherError, "shares_test.py.*20000 bytes"):
            jshard.jit(self.fn, max_whole_bytes=19_999)(x)
        with self.assertRaisesRegex(AssertionError, "20000 bytes"):
            assert_no_gather(self.fn, x, max_whole_bytes=19_999)
        assert_no_gather(lambda x, w: x * jnp.sin(w).sum(), x, normal(5000), max_whole_bytes=100)


class PlainTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda w, x: ((x[-6:] * w) ** 2).sum(), (6, 8)),
        (lambda w, x: (jnp.concatenate([w, x]) ** 2 * jnp.arange(18)[:, None]).sum(), (1, 8)),
    )
    def test_the_gradient_and_the_update_of_a_plain_argument_are_plain(self, loss, shape):
        optimizer, w, x = optax.adam(0.1), jnp.asarray(normal(*shape)), split(normal(17, 8))

        def step(w, state, x):
            gradient = jax.grad(loss)(w, x)
            updates, state = optimizer.update(gradient, state)
            return gradient, optax.apply_updates(w, updates), state

        out = check(step, w, optimizer.init(w), x, grad=False), jax.grad(jshard.jit(loss))(w, x)
        for leaf in jax.tree.leaves(out, lambda y: isinstance(y, jshard.ShardArray)):
            self.assertNotIsInstance(leaf, jshard.ShardArray)


if __name__ == "__main__":
    absltest.main()
