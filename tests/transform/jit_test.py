import dataclasses
import functools
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.transform import arguments
from tests.support import (
    LOPSIDED,
    assert_close,
    check,
    compilations,
    mesh,
    normal,
    on,
    split,
    whole,
)


class JitTest(parameterized.TestCase):
    def test_function_sees_logical_shapes_and_outputs_are_typed_by_layout(self):
        def fn(batch, scale):
            self.assertEqual(batch["x"].shape, (17, 3))
            return {"rows": jnp.exp(batch["x"]) * scale, "total": batch["x"].sum(0), "none": None}

        out = jshard.jit(fn)({"x": split(normal(17, 3))}, scale=2.0)
        self.assertNotIsInstance(out["total"], jshard.ShardArray)
        self.assertEqual(out["rows"].sizes(0), LOPSIDED)
        self.assertEqual(np.count_nonzero(out["rows"].padded), 17 * 3)

    def test_static_and_donated_arguments(self):
        @functools.partial(jshard.jit, static_argnames="mode", donate_argnums=0)
        def fn(x, mode):
            return getattr(jnp, mode)(x)

        x = split(normal(17, 3))
        out = fn(x, mode="sin")
        self.assertTrue(x.padded.is_deleted())
        assert_close(out, np.sin(normal(17, 3)))

    def test_static_numbers_are_told_apart_by_type_and_bits(self):
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Module:
            number: complex

        # Python's numbers are static in an equinox module.
        modules = {"equinox": mock.Mock(Module=Module)}
        self.enter_context(mock.patch.object(arguments, "sys", mock.Mock(modules=modules)))
        numbers = lambda: (0.0, -0.0, 1, 1.0, True, 0j, -0j, float("nan"))
        for wrap, static in (Module, ()), (lambda n: n, 0), (lambda n: (n,), 0):
            seen = []
            fn = jshard.jit(lambda x, seen=seen: seen.append(repr(x)), static_argnums=static)
            for number in numbers() + numbers():
                fn(wrap(number))
            self.assertEqual(seen, [repr(wrap(number)) for number in numbers()])

    def test_plain_arguments_and_nesting(self):
        inner = jshard.jit(lambda x: x - x.mean())
        assert_close(inner(normal(5)), normal(5) - normal(5).mean())
        check(lambda x: jax.jit(inner)(jax.checkpoint(inner)(x) ** 2), split(normal(17)))

    @parameterized.parameters(False, True)
    def test_under_set_mesh_with_closed_over_arrays(self, auto):
        with jax.set_mesh(mesh(4, auto=auto)):
            w, ramp = jnp.ones((3, 2)), jnp.arange(17.0)
            out = jshard.jit(lambda x: (x @ w).T * ramp)(split(normal(17, 3), auto=auto))
        assert_close(
            out, (normal(17, 3).sum(1) * np.arange(17, dtype=np.float32) * np.ones((2, 1), "f"))
        )

    def test_updating_with_a_closed_over_constant(self):
        patch, x = jnp.ones((2, 3)), split(normal(17, 3))
        loss = lambda w, x: jnp.sin(lax.dynamic_update_slice(x * w, patch, (4, 0))).sum()
        w = jax.device_put(normal(3), on(4))
        with jax.set_mesh(mesh(4)):
            gradients = jax.grad(jshard.jit(loss), (0, 1))(w, x)
        assert_close(gradients, jax.grad(loss, (0, 1))(normal(3), whole(x)))

    def test_a_stepping_loop_compiles_once(self):
        step = jshard.jit(lambda u: jnp.pad(u[2:] + u[:-2], 1) / 2)
        u = jshard.shard(normal(17), on(4, "x"), LOPSIDED)
        with compilations() as seen:
            for _ in range(3):
                u = step(u)
        self.assertLen(seen, 1)

    def test_callbacks_get_logical_values(self):
        seen = []

        def fn(x):
            jax.debug.callback(seen.append, x.sum())
            return x * 2

        jshard.jit(fn)(split(np.arange(17.0))).block_until_ready()
        jax.effects_barrier()
        self.assertEqual(seen, [136])

    def test_closing_over_a_shard_array(self):
        x, indices = split(normal(17)), split(np.arange(17)[::-1])
        inner = jax.jit(lambda c: c * x)
        fn = lambda y: lax.scan(lambda c, _: (inner(c), None), y[indices], length=2)[0]
        expected = normal(17)[::-1] * normal(17) ** 2
        for compiled in (jshard.jit(fn), jax.jit(fn), jshard.jit(fn).lower(x).compile()):
            assert_close(compiled(x), expected)
            with compilations() as seen:
                assert_close(compiled(x), expected)
            self.assertEmpty(seen)
        # As a constant, each device would have it whole.
        self.assertNotIn("[36]", jshard.jit(lambda: x * 2).lower().compile().as_text())

    def test_bad_options(self):
        with self.assertRaisesRegex(ValueError, "'ignore'.*allow"):
            jshard.jit(jnp.sin, on_gather="ignore")


class ConstantsTest(parameterized.TestCase):
    def test_python_scalars_are_returned_as_by_jax(self):
        fn = lambda x: (x * 2, True, 3, 0.5, 1j, jax.checkpoint(lambda: False)())
        check(fn, split(normal(17)), grad=False)


class GatherTest(absltest.TestCase):
    def test_policies(self):
        x, factor = split(normal(17, 17)), lambda x: x * jnp.linalg.cholesky(x + 9 * jnp.eye(17))
        with self.assertRaisesRegex(
            jshard.GatherError, r"cholesky.*jit_test.py:\d+.*\(5, 0, 9, 3\)"
        ):
            jshard.jit(factor, on_gather="raise")(x)
        with self.assertWarns(jshard.GatherWarning):
            self.assertEqual(jshard.jit(factor)(x).sizes(0), LOPSIDED)
        with warnings.catch_warnings(action="error"):
            check(factor, x, gathers=True)

    def test_a_primitive_with_no_rule_is_gathered_correctly(self):
        def fn(x):
            ranks = lambda a: np.argsort(np.argsort(a)).astype(np.float32)
            return x + jax.pure_callback(ranks, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        for auto in (False, True):
            check(fn, split(normal(17), auto=auto), grad=False, gathers=True)
        with self.assertRaisesRegex(jshard.GatherError, "pure_callback.*register_rule"):
            jshard.jit(fn, on_gather="raise")(split(normal(17)))


class OutsideDerivativeTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_padding_gives_no_nan(self, auto):
        def loss(w, x):
            h = x @ w
            return jnp.sin(h / jnp.linalg.norm(h, axis=1, keepdims=True)).sum()

        args = jnp.asarray(normal(3, 4)), split(normal(17, 3), auto=auto)
        gradient = lambda f: jax.value_and_grad(f, (0, 1))
        expected = gradient(loss)(*whole(args))
        assert_close(gradient(jshard.jit(loss))(*args), expected)
        assert_close(jax.jit(gradient(jshard.jit(loss)))(*args), expected)

    def test_custom_derivatives_are_kept(self):
        flipped = jax.custom_vjp(lambda x: x)
        flipped.defvjp(lambda x: (x, x.mean()), lambda mean, g: (mean - g,))
        loss, x = lambda x: jnp.sin(flipped(x)).sum(), split(normal(17))
        assert_close(jax.grad(jshard.jit(loss))(x), jax.grad(loss)(whole(x)))
        check(loss, x)

    def test_forward_mode_and_second_order(self):
        loss, x, w = lambda w, x: jnp.tanh(x @ w).var(), split(normal(17, 3)), jnp.ones(3)
        assert_close(jax.hessian(jshard.jit(loss))(w, x), jax.hessian(loss)(w, whole(x)))

    def test_through_operators(self):
        loss, x = lambda x: ((x - x.mean()) ** 2).sum(0).sum(), split(normal(17, 3))
        assert_close(jax.grad(loss)(x), jax.grad(loss)(jnp.asarray(whole(x))))


class ControlFlowTest(absltest.TestCase):
    def test_loops_and_branches(self):
        def fn(x, series, n):
            carry, ys = lax.scan(
                lambda c, s: (jnp.tanh(c + s), c[1:].sum(0) * s), jnp.zeros_like(x), series
            )
            branches = [jnp.zeros_like, lambda y: y[::-1], lambda y: y * x.mean()]
            chosen = [lax.switch(n + i, branches, carry) for i in range(3)]
            return ys, chosen, lax.fori_loop(0, 3, lambda i, y: jnp.roll(y, 1, 0) * i + x, x)

        check(fn, split(normal(17, 3)), split(normal(4, 17, 3), dim=1), np.int32(0))

    def test_while_loops(self):
        def halve(x):
            return lax.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y / 2, x)

        fn = lambda x: (halve(x), jax.vmap(halve)(x), jax.vmap(halve, 1)(x))
        check(fn, split(normal(17, 3)), grad=False)

    def test_an_iterative_solver(self):
        def solve(b):
            laplacian = lambda u: 3 * u - jnp.pad(u[1:], (0, 1)) - jnp.pad(u[:-1], (1, 0))
            return jax.scipy.sparse.linalg.cg(laplacian, b, tol=1e-7)[0]

        check(solve, split(normal(17)), tol=1e-4)

    def test_scan_along_a_sharded_dim_moves_the_axis(self):
        check(lambda x: lax.scan(lambda c, row: (c * row + 1,) * 2, x[0], x), split(normal(17, 8)))

    def test_misaligned_carry(self):
        a, b = split(normal(17)), split(normal(17), (17, 0, 0, 0))
        with self.assertRaises(jshard.ShardAlignmentError):
            jshard.jit(lambda a, b: lax.fori_loop(0, 2, lambda _, c: c + b, a))(a, b)

    def test_vmap_and_scan_from_outside(self):
        center = lambda x: x - x.mean()
        for auto in (False, True):
            x = split(normal(4, 17), dim=1, auto=auto)
            expected = jax.vmap(center)(whole(x))
            assert_close(jax.vmap(jshard.jit(center))(x), expected)
            assert_close(
                lax.scan(lambda _, row: (None, jshard.jit(center)(row)), None, x)[1], expected
            )

    def test_vmap_and_scan_from_outside_over_a_sharded_dim(self):
        for auto in (False, True):
            x, total = split(normal(17, 36), auto=auto), jshard.jit(jnp.sum)
            assert_close([jax.vmap(total)(x), lax.map(total, x)], [normal(17, 36).sum(1)] * 2)
            assert_close(jax.vmap(jnp.cumsum, 1, 0)(x), normal(17, 36).cumsum(0).T)
