"""Sums of shifted exponentials, which share the loop of the maximum that shifts them."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.rules.pairwise import loop
from jshard.testing import poison
from tests import pairwise_programs as programs
from tests.rules.pairwise_test import loops, together
from tests.support import LOPSIDED, assert_close, check, normal, on, split, whole

X, Y, OTHER = normal(17, 4), normal(11, 4), (1, 7, 0, 3)


def down_the_columns(x, y):
    return jax.nn.softmax(x @ y.T, 0).T @ x, jax.nn.logsumexp(x @ y.T, 0, b=x[:, :1] ** 2)


def soft_minimum(x, y):
    d = programs.distances(x, y)
    weights = jnp.exp(-(d - d.min(1, keepdims=True)) / 0.3)
    return (weights[..., None] * y).sum(1) / weights.sum(1, keepdims=True)


def some_rows_have_no_keys(x, y):
    allowed = jnp.arange(len(x))[:, None] % 6 > jnp.arange(len(y))
    return jax.nn.softmax(x @ y.T, where=allowed) @ y


def products_under_the_softmax(x, y):
    """Sums of the weights times ``a @ b.T``, with and without ``weights @ b`` beside them."""
    p, allowed = jax.nn.softmax(x @ y.T), jnp.arange(len(x))[:, None] % 6 > jnp.arange(len(y))
    spoilt = jnp.where(jnp.arange(len(y))[:, None] > 5, jnp.nan, lax.stop_gradient(y))
    hidden = jnp.where(allowed, p * (lax.stop_gradient(x) @ spoilt.T), 0).sum(1)
    heads = jnp.einsum("ih,jh->hij", x, y)
    sums = (-p * (y @ jnp.sin(x).T).T).sum(1), (p * heads).sum(2), (p * heads).sum((0, 2))
    return sums, lax.stop_gradient(hidden), p @ y, p @ jnp.sin(y), jnp.where(allowed, p, 0) @ y


def not_linear(x, y):
    p = jax.nn.softmax(x @ y.T)
    return (p * p) @ y, p.sum(0), (p * jnp.log(p)).sum(1), p.T @ x, (1 / p).sum(1) / 1e4


class OnlineTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(mock.patch.object(loop, "_LEAST_AREA", 9))
        self.enter_context(mock.patch.dict(loop._ELEMENTS, cpu=1))

    @parameterized.parameters(
        programs.stock_attention, programs.attention_by_hand, soft_minimum, some_rows_have_no_keys
    )
    def test_one_loop(self, fn):
        self.assertEqual(loops(fn, split(X), split(Y, OTHER)), 1)

    def test_one_loop_for_each_layer(self):
        layer = lambda x: x + jax.nn.softmax(jnp.sin(x) @ x.T) @ jnp.cos(x)
        self.assertEqual(loops(lambda x: layer(layer(x)), split(X)), 2)

    @pytest.mark.slow
    def test_values_and_gradients(self):
        fn = together(down_the_columns, soft_minimum, some_rows_have_no_keys, not_linear)
        check(fn, split(X), split(Y, OTHER), tol=1e-4)

    def test_sums_that_are_rearranged_or_shared(self):
        check(products_under_the_softmax, split(X), split(Y, OTHER), grad=False)

    def test_a_row_that_several_masks_empty_between_them_is_zero(self):
        def fn(x, y):
            rows, columns = jnp.arange(len(x))[:, None], jnp.arange(len(y))
            causal, padded = columns <= rows, columns < 3
            p = jax.nn.softmax(jnp.where(causal & ~padded, x @ y.T, -jnp.inf))
            masked = lambda a: jnp.where(causal, jnp.where(padded, 0, a), 0)
            return masked(p) @ y, masked(p * (jnp.where(rows < 3, jnp.nan, x) @ y.T)).sum(1)

        check(fn, split(X), split(Y, OTHER), grad=False)

    def test_rows_that_are_not_finite(self):
        def fn(x, y, rows, columns):
            s = x @ y.T + rows[:, None] + columns
            return jax.nn.softmax(s) @ y, jax.nn.logsumexp(s, 1)

        rows, columns = np.zeros(17, np.float32), np.zeros(11, np.float32)
        rows[:5], columns[:8] = (-np.inf, np.inf, np.nan, 1e30, -1e30), -np.inf
        args = split(X), split(Y, OTHER), split(rows), split(columns, OTHER)
        assert_close(jshard.jit(fn)(*args), jax.jit(fn)(*whole(args)))

    def test_float16_holds_no_sum_that_is_not_yet_divided(self):
        fn = lambda x, y: jax.nn.softmax(0 * x @ y.T) @ (20_000 + 0 * y)
        out = jshard.jit(fn)(split(np.float16(X)), split(np.float16(Y), OTHER))
        self.assertEqual(out.dtype, np.float16)
        np.testing.assert_allclose(whole(out), 20_000, rtol=1e-3)

    @pytest.mark.slow
    def test_run_time_sizes_and_keys_on_more_axes(self):
        x = jshard.shard(X, on((4, 2), "x"), jshard.Dynamic("n", 9, LOPSIDED))
        y = jshard.shard(Y, on((4, 2), ("x", "y")))
        check(programs.attention_by_hand, poison(x), poison(y), tol=1e-4)


if __name__ == "__main__":
    absltest.main()
