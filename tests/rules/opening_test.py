"""Primitives that have no rule are opened where their implementation is JAX code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

import jshard
from tests.primitives import primitive
from tests.support import assert_close, check, mesh, normal, on, split

X = normal(17, 3)


def centered(x, *, scale):
    return (x - x.mean(0)) * scale


def implemented(fn, impl=None, **options):
    p = primitive(fn, **options)
    p.def_impl(impl or fn)
    return p


def compiled_eagerly(fn):
    """A primitive whose implementation only compiles it, as JAX's guide to extensions has it."""
    p = primitive(fn)
    p.def_impl(lambda *args, **params: jax.jit(functools.partial(p.bind, **params))(*args))
    return p


class OpeningTest(parameterized.TestCase):
    @parameterized.product(make=[implemented, compiled_eagerly], auto=[False, True])
    def test_nested_and_in_a_loop_that_starts_from_zeros(self, make, auto):
        inner = make(centered)
        outer = make(lambda x: jnp.sin(inner.bind(x, scale=2.0)))
        fn = lambda x: lax.fori_loop(0, 2, lambda _, c: outer.bind(c) + x, jnp.zeros(x.shape))
        check(fn, split(X, auto=auto))

    def test_several_results_under_set_mesh(self):
        p = implemented(lambda x, w: (x @ w, x.max()), multiple_results=True)
        x, w = split(X), normal(3, 2)
        with jax.set_mesh(mesh(4)):
            found = jshard.jit(p.bind, on_gather="raise")(x, w)
        assert_close(found, [X @ w, X.max()])

    def test_what_is_not_jax_code_is_gathered(self):
        for impl in (lambda x: np.flip(np.asarray(x), 0), lambda x: x.sum()):
            flip = implemented(lambda x: x[::-1], impl).bind
            check(flip, split(X), grad=False, gathers=True)
            with self.assertRaisesRegex(jshard.GatherError, "register_rule"):
                jshard.jit(flip, on_gather="raise").trace(split(X))

    def test_an_error_inside_names_the_primitive_and_its_caller(self):
        p = implemented(lambda x, y: x + y, name="joined")
        fn = lambda x, y: p.bind(x, y)
        where = rf"\(in joined\) at .*opening_test.py:{fn.__code__.co_firstlineno}\b"
        with self.assertRaisesRegex(jshard.ShardAlignmentError, where):
            jshard.jit(fn).trace(split(X), split(X, (3, 9, 0, 5)))

    def test_an_implementation_that_computes_with_a_run_time_length(self):
        def pairs(x):
            return x.sum() * (1.0 / x.shape[0] ** 2) if x.size else jnp.float32(-1)

        p = implemented(jnp.sum, pairs)
        step = jshard.jit(p.bind)
        for n, expected in [(50_000, 1 / 50_000), (0, -1)]:
            x = jshard.shard(np.ones(n, np.float32), on(4, "x"), jshard.Dynamic("p", 12_500))
            np.testing.assert_allclose(step(x), expected, rtol=1e-6)

    def test_a_kernel_stays_closed_on_plain_operands(self):
        kernel = primitive(jnp.sin)
        wrapped = custom_partitioning(lambda x: kernel.bind(x))
        wrapped.def_partition(partition=None, sharding_rule="i -> i")
        traced = jshard.jit(lambda x, w: x * wrapped(w)).trace(split(X, auto=True), normal(3))
        self.assertIn("custom_partitioning", str(traced.jaxpr))


class LeastSquaresTest(parameterized.TestCase):
    """What lineax and optimistix solve with: a raw QR, and its few top rows whole."""

    @parameterized.parameters((np.float32, False), (np.complex64, True))
    def test_the_raw_qr_of_a_tall_matrix(self, dtype, auto):
        def fn(a):
            packed, taus = jnp.linalg.qr(a, "raw")
            return packed, taus, jnp.linalg.inv(jnp.triu(packed.T[:3]) + 1)

        a = (X + (1j * normal(17, 3, seed=1) if dtype is np.complex64 else 0)).astype(dtype)
        step = jshard.jit(fn, on_gather="raise")
        reduced = np.triu(a) * np.array([1, 0, 1], dtype)
        for matrix in (a, reduced):
            assert_close(step(split(matrix, auto=auto)), fn(matrix), 1e-4)
        assert_close(step(split(a * 1e-25, auto=auto))[1], fn(a)[1], 1e-4)
