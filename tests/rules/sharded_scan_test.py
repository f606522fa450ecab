"""Scans along a sharded dim, and the samplers that loop over elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from jax import lax, random

import jshard
from jshard.report import hlo
from tests.support import check, normal, on, split, traffic, whole, with_gradients

W = normal(3, 3) / 2


def recurrence(w, x, reverse=False):
    def step(carry, row):
        h, key = carry
        key, own = random.split(key)
        h = jnp.tanh(h @ w + row + random.uniform(own))
        return (h, key), h

    (h, _), hs = lax.scan(step, (jnp.ones(3), random.key(0)), x, reverse=reverse)
    return h, hs


def mapped(w, x, **options):
    return lax.map(lambda row: jnp.sin(row @ w), x, **options)


class AlongTest(absltest.TestCase):
    def test_a_map_is_local_and_its_gradient_one_sum(self):
        x = split(normal(17, 3))
        self.assertEqual(check(mapped, W, x).layout, x.layout)
        self.assertEqual(traffic(with_gradients(mapped), W, x), {"all-reduce": W.nbytes})

    def test_batches_leave_the_result_split_like_the_rows(self):
        x = jshard.shard(normal(2003, 3), on(8, "x"))
        fn = lambda w, x: mapped(w, x, batch_size=16)
        self.assertEqual(check(fn, W, x, grad=False).layout, x.layout)
        self.assertLess(sum(traffic(fn, W, x).values()), x.nbytes / 16)

    def test_a_carry_goes_from_shard_to_shard(self):
        check(recurrence, W, split(normal(17, 3), auto=True))
        x = jshard.shard(normal(2000, 3), on(8, "x"))
        text = jshard.jit(recurrence).lower(W, x).compile().as_text()
        self.assertLess(sum(c.runs for c in hlo.collectives(text)), 20)

    def test_a_body_that_needs_all_rows(self):
        def fn(x):
            def step(total, row):
                distances = jnp.square(x - row).sum(1)
                return total / 2 + distances, distances.mean()

            return lax.scan(step, x[:, 0], x, reverse=True)

        x = split(normal(17, 3))
        self.assertEqual(check(fn, x)[1].sizes(0), x.sizes(0))

    def test_two_mesh_axes(self):
        x = jshard.shard(normal(17, 3), on((2, 2), "x", "y"))
        check(
            lambda x: (mapped(W, x), recurrence(W, x), lax.map(jnp.sin, x.ravel())), x, grad=False
        )

    def test_the_body_never_sees_padding(self):
        def halvings(x):
            return lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (x, 0))[1]

        check(lambda x: lax.map(halvings, x), split(np.arange(1, 18)), grad=False)

    def test_run_time_sizes(self):
        def fn(x):
            return mapped(W, x), recurrence(W, x, True), lax.map(lambda row: (x @ row).max(), x)

        compiled = jshard.jit(fn, on_gather="raise")
        for sizes in [(5, 0, 9, 3), (0, 1, 0, 0)]:
            x = normal(sum(sizes), 3)
            out = compiled(jshard.shard(x, on(4, "x"), jshard.Dynamic("points", 9, sizes)))
            jshard.testing.compare.assert_close(out, jax.jit(fn)(x), 1e-5)

    @pytest.mark.slow
    def test_gamma_has_the_numbers_of_one_device(self):
        a = np.exp(2 * normal(3, 700))
        sharded, key = split(a, (300, 0, 399, 1), dim=1), random.key(1)
        check(lambda a: random.gamma(key, a), sharded, tol=1e-4)
        keys = random.split(key, 3)
        a[0, :4] = np.nan, np.inf, 0, -3
        fn = lambda a: jax.vmap(random.loggamma)(keys, a)
        out = jshard.jit(fn, on_gather="raise")(split(a, (300, 0, 399, 1), dim=1))
        np.testing.assert_allclose(whole(out), fn(a), 1e-4, 1e-5)


if __name__ == "__main__":
    absltest.main()
