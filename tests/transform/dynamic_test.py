import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from jax import lax

import jshard
from tests.support import LOPSIDED, assert_close, check, compilations, normal, on, poison, whole


def points(x, sizes=None, name="points", auto=False):
    return poison(jshard.shard(x, on(4, "x", auto=auto), jshard.Dynamic(name, 9, sizes)))


class RunTimeSizesTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_one_compilation_for_every_length(self, auto):
        def fn(x, w, key):
            h = jax.nn.standardize(x @ w, axis=0) * jax.random.bernoulli(key, 0.7, (x.shape[0], 4))
            rows = jnp.arange(x.shape[0])[:, None] / jnp.sqrt(x.shape[0])
            flat = jnp.tanh(jnp.stack([x, x]).reshape(-1, 3)).mean(0)
            outputs = jax.nn.softmax(h, 0), h.argmax(0), h.cumsum(0) + rows, h[:, 1:3].T @ x, flat
            return outputs, jshard.ops.cross(x, w[:, 0]), jax.grad(lambda x: (x @ w).var())(x)

        step, args = jshard.jit(fn, on_gather="raise"), (normal(3, 4), jax.random.key(1))
        samples = [
            points(normal(sum(s), 3), s, auto=auto) for s in (LOPSIDED, (0, 0, 2, 1), (9,) * 4)
        ]
        step(samples[0], *args)
        with compilations() as seen:
            results = [step(x, *args) for x in samples]
        self.assertEmpty(seen)
        assert_close(results, [jax.jit(fn)(whole(x), *args) for x in samples], 1e-4)

    def test_flattened_pairs_cannot_be_stored(self):
        with self.assertRaisesRegex(jshard.errors.RunTimeSizeError, "pairs all rows"):
            jshard.jit(lambda x: (x @ jnp.sin(x).T).reshape(-1)).trace(points(normal(8, 5)))

    def test_64_bit_indices_into_wide_rows(self):
        def fn(x):
            x = x.transpose(2, 0, 1).reshape(-1, 840)
            return jnp.take(x, jnp.arange(x.shape[0]) * lax.optimization_barrier(5) % x.shape[0], 0)

        with jax.enable_x64():
            x = jshard.shard(normal(280, 3, 6), on(4, None, None, "x"), {2: jshard.Dynamic("n", 3)})
            check(fn, poison(x), grad=False)

    def test_several_names_beside_static_sizes(self):
        def fn(a, b, c):
            return jnp.tanh(a * b.mean(0) + c.max(0)), b / a.shape[0], c * a.sum()

        fixed = poison(jshard.shard(normal(6, 3), on(4, "x")))
        check(fn, points(normal(17, 3), LOPSIDED), points(normal(5, 3), name="edges"), fixed)

    def test_single_rows(self):
        check(lambda x: (x[0], x[-1] * x, x[x[:, 0].argmax()]), points(normal(17, 3), (0, 9, 8, 0)))

    def test_concrete_array(self):
        pieces = [normal(n, 3) for n in LOPSIDED]
        x = jshard.from_shards(pieces, on(4, "x"), sizes=jshard.Dynamic("points", 16))
        self.assertEqual(
            (x.shape, x.sizes(0), len(x), x.padded.shape), ((17, 3), LOPSIDED, 17, (64, 3))
        )
        self.assertEqual(jshard.reshard(x).sizes(0), (5, 4, 4, 4))
        assert_close(jshard.unshard(x * 2), np.concatenate(pieces) * 2)

    def test_different_names_raise_while_tracing(self):
        a, b = points(normal(17)), points(normal(17), name="edges")
        with self.assertRaisesRegex(jshard.ShardAlignmentError, "points.*edges|edges.*points"):
            jshard.jit(jnp.add).lower(a, b)

    def test_a_name_against_static_sizes_is_misaligned(self):
        a, b = points(normal(17, 3)), jshard.shard(normal(17, 3), on(4, "x"))
        with self.assertRaisesRegex(jshard.ShardAlignmentError, "'points'"):
            jshard.ops.cross(a, b)
        # To an operator only today's boundaries count.
        assert_close(a * b, normal(17, 3) ** 2)

    def test_one_name_with_different_sizes(self):
        a, b, add = points(normal(17)), points(normal(17), LOPSIDED), jshard.jit(jnp.add)
        with self.assertRaisesRegex(
            jshard.ShardAlignmentError, r"(?s)\(5, 4, 4, 4\).*\(5, 0, 9, 3\)"
        ):
            add(a, b)
        self.assertRaises(jshard.ShardAlignmentError, jax.jit(add), a, b)
        assert_close(jax.jit(add)(a, jshard.align(b, like=a)), 2 * normal(17))

    def test_tree_map_optax_and_grad_keep_the_sizes(self):
        x = jshard.shard(normal(17, 3), on(4, "x"), jshard.Dynamic("points", 9, LOPSIDED))
        self.assertEqual(jax.tree.map(lambda a: a * 2, x).sizes(0), LOPSIDED)

        def descend(x, wrap):
            optimizer = optax.sgd(0.1, momentum=0.9)
            state, loss = optimizer.init(x), wrap(lambda x: jnp.sin(x).mean())
            for _ in range(2):
                updates, state = optimizer.update(jax.grad(loss)(x), state)
                x = optax.apply_updates(x, updates)
            return x

        assert_close(descend(x, jshard.jit), descend(whole(x), jax.jit))
        for y in (jax.tree.map(jnp.ones_like, x), descend(x, jax.jit), jnp.sin(x)):
            self.assertEqual((y.layout, y.sizes(0)), (x.layout, LOPSIDED))

    def test_past_the_capacity(self):
        with self.assertRaisesRegex(ValueError, "capacity 9.*needs capacity=10"):
            points(normal(37))

    @parameterized.named_parameters(
        ("len", lambda x: x / len(x)),
        ("sqrt", lambda x: x / math.sqrt(x.shape[0])),
        ("range", lambda x: [x for _ in range(x.shape[0])]),
        ("gram", lambda x: x @ x.T),
        ("convolution", lambda x: lax.conv(x.T[None], jnp.ones((2, 3, 3)), (2,), "SAME")),
    )
    def test_what_needs_the_length_names_the_partition(self, fn):
        with self.assertRaisesRegex((TypeError, ValueError), "(?s)'points'.*static sizes"):
            jshard.jit(fn)(points(normal(17, 3)))

    def test_jax_jit_sees_the_present_length(self):
        fn = jax.jit(lambda x: jnp.convolve(x, np.ones(len(x) // 4, np.float32), "same"))
        for length in (17, 9):
            assert_close(fn(points(normal(length))), fn(normal(length)))
