"""A device holds only its own rows of a large constant."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.plan.describe import Graph
from jshard.testing import poison
from tests.support import assert_close, check, compilations, normal, on, shares, split, whole

SIZES = (400, 0, 501, 102)
TABLE = normal(1003, 32, seed=1)


def abstract(*shape, sharding=None):
    return jshard.shard(jax.ShapeDtypeStruct(shape, np.float32), sharding or on(8, "x"))


def scaled(x):
    return jnp.sin(x * TABLE[: len(x)])


class ConstantsTest(parameterized.TestCase):
    def assert_shares(self, fn, *shape):
        """The constants count too, which XLA's figures leave out while they are embedded."""
        ours = jshard.jit(fn, on_gather="raise", max_whole_bytes=2**15).lower(abstract(*shape))
        self.assertLess(len(ours.as_text()), 2**17)
        closed = jax.make_jaxpr(fn)(x := jax.ShapeDtypeStruct(shape, np.float32))
        passed = jax.jit(lambda consts, x: jax.core.eval_jaxpr(closed.jaxpr, consts, x))
        self.assertLessEqual(
            shares(ours.compile(), passed.lower(closed.consts, x).compile())[0], 2.5
        )

    @pytest.mark.slow
    def test_a_stack_of_masks(self):
        blocks = [normal(325, 325, seed=i) for i in range(8)]
        fn = lambda scores: jax.nn.softmax(scores + jnp.stack(blocks))
        self.assert_shares(fn, 8, 325, 325)
        check(fn, split(normal(8, 325, 325), (3, 0, 4, 1)), grad=False)

    @pytest.mark.slow
    def test_the_coefficients_of_a_spectral_stepper(self):
        terms = [jnp.asarray(normal(250, 126, seed=i) * (0.1 + 0.1j)) for i in range(6)]

        def step(u, _):
            hat = jnp.fft.rfft2(u)
            change = jnp.fft.rfft2(jnp.fft.irfft2(terms[0] * hat) * jnp.fft.irfft2(terms[1] * hat))
            return jnp.fft.irfft2(sum(terms[2:4]) * hat + terms[4] * terms[5] * change), None

        self.assert_shares(lambda u: lax.scan(step, u, length=3)[0], 250, 250)

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_values_and_gradients_in_bodies_and_in_merged_dims(self, auto):
        cube = normal(2, 1003, 16)

        def fn(x):
            looped = lax.fori_loop(0, 2, lambda _, h: jax.checkpoint(scaled)(h), x)
            flat = jnp.stack([x[:, :16], x[:, 16:]]).reshape(-1, 16) * cube.reshape(-1, 16)
            return lax.cond(x[0, 0] > 0, scaled, jnp.cos, looped), flat, x[1:] * TABLE[:-1]

        check(fn, poison(jshard.shard(normal(1003, 32), on((2, 2), "x", "y", auto=auto))))

    @parameterized.parameters(jax.jit, jshard.jit)
    def test_each_shape_compiles_once_and_may_be_donated(self, jit):
        fn = jit(scaled, donate_argnums=0)
        arrays = [
            split(normal(sum(s), 32), s) for s in (SIZES, (3, 0, 2, 1), (300,) * 3 + (0,)) * 2
        ]
        expected = [np.sin(whole(x) * TABLE[: len(x)]) for x in arrays]
        with compilations() as seen:
            found = list(map(fn, arrays))
        self.assertLen(seen, 3)
        assert_close(found, expected)

    def test_calls_that_differ_only_in_dtype_keep_their_own_tables_and_closed_over_arrays(self):
        weights = split(normal(1003, 32, seed=2), SIZES)
        fn = jshard.jit(lambda x: x * TABLE * weights if x.dtype == np.float32 else -x)
        floats, integers = (split(np.ones((1003, 32), t), SIZES) for t in (np.float32, np.int32))
        with compilations() as seen:
            found = [fn(x) for x in (floats, integers) * 2]
        self.assertLen(seen, 2)
        assert_close(found, [TABLE * whole(weights), -whole(integers)] * 2)

    @parameterized.parameters(jax.jit, jshard.jit)
    @pytest.mark.slow
    def test_they_are_freed_with_their_function(self, jit):
        x = split(normal(1003, 32), SIZES)
        copies = lambda: sum(y.shape == x.padded.shape for y in jax.live_arrays())
        gc.collect()
        fn, before = jit(lambda x: scaled(x).sum()), copies()
        fn(x)
        self.assertEqual(copies(), before + 1)
        del fn
        for _ in range(3):
            gc.collect()
        self.assertEqual(copies(), before)

    def test_a_compiled_function_does_not_keep_its_graph(self):
        def graphs():
            gc.collect()
            return sum(type(x) is Graph for x in gc.get_objects())

        x, fn, before = split(normal(1003, 32), SIZES), jshard.jit(scaled), graphs()
        assert_close(fn(x), scaled(whole(x)))
        self.assertLessEqual(graphs(), before)
        assert_close(fn.lower(x).compile()(x), scaled(whole(x)))

    def test_they_behave_as_embedded_constants_do(self):
        """No later change of the array reaches them, nor a transfer guard, nor freeing arrays."""
        table, x = TABLE.copy(), split(normal(1003, 32), SIZES)
        n = jshard.shard(normal(7), on(4, "x"), jshard.Dynamic("kept", 9, (0, 6, 0, 1)))
        before, expected = jax.live_arrays(), (normal(1003, 32) * TABLE, normal(7).sum())
        compiled = jshard.jit(lambda x, n: (lax.mul(x, table), n.sum())).lower(x, n).compile()
        table[:] = 0
        with jax.transfer_guard("disallow"):
            compiled(x, n)
        for array in jax.live_arrays():
            if not any(array is old for old in before):
                array.delete()
        assert_close(compiled(x, n), expected)

    def test_export_embeds_them(self):
        x = split(normal(1003, 32), SIZES)
        stored = jax.export.export(jshard.jit(scaled))(x).serialize()
        assert_close(jax.export.deserialize(stored).call(x), scaled(whole(x)))

    def test_one_that_stays_whole_is_reported(self):
        fn, x = lambda x: x @ TABLE.T, split(normal(17, 32))
        (listed,) = jshard.explain(fn, x).whole
        self.assertEqual((listed.nbytes, "constant" in listed.reason), (TABLE.nbytes, True))
        with self.assertRaisesRegex(jshard.GatherError, "constants_test.py.*a constant"):
            jshard.jit(fn, max_whole_bytes=2**16)(x)


if __name__ == "__main__":
    absltest.main()
