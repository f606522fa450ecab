"""Operations that change a length which is run-time data."""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from jax import lax, random

import jshard
from tests.support import assert_close, check, compilations, normal, on, poison

SAMPLES = [(9, 0, 9, 3), (0, 4, 0, 0)]


def points(sizes, name="points", capacity=9):
    x = normal(sum(sizes), 3)
    return poison(jshard.shard(x, on(4, "x"), jshard.Dynamic(name, capacity, sizes))), x


class RunTimeTest(absltest.TestCase):
    def check(self, fn):
        """One compilation gives the one-device result for every sample."""
        other, whole_other = points((0, 1, 6, 0), "others")
        step = jshard.jit(fn, on_gather="raise")
        for i, sizes in enumerate(SAMPLES):
            x, whole = points(sizes)
            with compilations() as seen:
                out = step(x, other)
            self.assertEqual(bool(seen), i == 0)
            assert_close(out, jax.jit(fn)(whole, whole_other))

    def test_slices_pads_and_joins(self):
        def fn(x, y):
            joined = jnp.concatenate([x[1:] - x[:-1], np.ones((2, 3), np.float32), y])
            return jnp.pad(joined, ((1, 2), (0, 1))), x[2:-3:2, 1], x.at[-2:].set(2)

        self.check(fn)

    def test_slices_of_slices(self):
        def fn(x, y):
            rolled = jnp.roll(x, 3, 0), jax.grad(lambda x: (jnp.roll(x, -2, 0) * x).sum())(x)
            ends = jnp.concatenate([y[1:][-2:], x[1:-1], y[:3], x[1:][::2]])
            return rolled, ends, jnp.pad(x[2:-1], ((3, 4), (0, 0))), y.at[1:].set(y[:-1])

        self.check(fn)

    def test_slices_pads_and_joins_of_flattened_rows(self):
        def fn(x, y):
            cut = [(z[4:-2], jnp.pad(z, (5, 2)), jnp.roll(z, 4)) for z in (x.ravel(), x.T.ravel())]
            joined = lambda x: jnp.concatenate([x.T.ravel(), y.ravel(), y.T.ravel()[1:], x.ravel()])
            return cut, joined(x), jax.grad(lambda x: joined(x).cumsum().mean())(x)

        self.check(fn)

    def test_windows_of_large_flattened_blocks_on_two_mesh_axes(self):
        def fn(x):
            rows = x.reshape(2, -1)
            return rows[:, 5:-3], jnp.roll(rows, 200_001, 1), jnp.pad(rows, ((0, 0), (7, 1)))

        sizes = {1: jshard.Dynamic("points", 9001, (9000, 0, 1, 5000))}
        check(fn, poison(jshard.shard(normal(2, 14_001, 32), on((4, 2), "y", "x"), sizes)))

    def test_a_slice_of_flattened_rows_holds_no_further_block(self):
        sizes = jshard.Dynamic("points", 12_600)
        x = jshard.shard(jax.ShapeDtypeStruct((100_003, 32), np.float32), on(8, "x"), sizes)
        program = jshard.jit(lambda x: x.ravel()[5:-5]).lower(x).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 0.3 * 12_600 * 128)

    def test_a_roll_holds_no_further_block(self):
        sizes = jshard.Dynamic("points", 12_600)
        x = jshard.shard(jax.ShapeDtypeStruct((100_003, 16), np.float32), on(8, "x"), sizes)
        program = jshard.jit(lambda x: jnp.roll(x, 3, 0)).lower(x).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 0.6 * 12_600 * 64)

    def test_strides_and_reversals(self):
        def fn(x, y):
            whole = lax.iota(np.float32, x.shape[0])[::2]
            return x[::-1, ::-1], x[1:][::-1], x[1::3], x[::-2], y[2:-1:4], x[::50], whole

        self.check(fn)
        sizes = {0: jshard.Dynamic("points", 12, (12, 0, 9, 0)), 1: (2, 1)}
        x = poison(jshard.shard(normal(21, 3), on((2, 2, 2), ("z", "x"), "y"), sizes))
        check(lambda x: (x[::-1] * x, x[1::3]), x)

    def test_a_computed_length_is_taken_to_have_a_row(self):
        def fn(x, _):
            steps = jnp.diff(x, axis=0)
            return steps.max(0), steps.argmin(0), steps[-1], x[2:][np.array([1, 0])]

        self.check(fn)
        with self.assertRaisesRegex(ValueError, "points - 1 >= 1.*run_time_test.py.*fewer rows"):
            jshard.jit(fn)(points((0, 1, 0, 0))[0], None)

    def test_a_reversal_holds_one_more_block(self):
        sizes = jshard.Dynamic("points", 12_600)
        x = jshard.shard(jax.ShapeDtypeStruct((100_003, 16), np.float32), on(8, "x"), sizes)
        program = jshard.jit(lambda x: x[::-1]).lower(x).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 1.5 * 12_600 * 64)

    def test_a_join_keeps_its_other_dims_split_and_aligned(self):
        def grid(columns):
            sizes = {0: jshard.Dynamic("points", 9, SAMPLES[0]), 1: columns}
            return poison(jshard.shard(normal(21, 3), on((4, 2), "x", "y"), sizes))

        def fn(x, y):
            return jnp.concatenate([np.ones((2, 3), np.float32), x, jnp.zeros((1, 3)), y])

        self.assertEqual(check(fn, grid((2, 1)), grid((2, 1))).sizes(1), (2, 1))
        self.assertRaises(jshard.ShardAlignmentError, check, fn, grid((2, 1)), grid((0, 3)))

    def test_slices_of_one_length_are_aligned(self):
        self.check(lambda x, _: x[2:] - x[:-2])

        def stencils(x):
            return jnp.diff(x, 2, 0) + x[1:-1], x[4:] + x[2:-2] + x[1:-3], x[:3] + x[-3:]

        jshard.jit(stencils, on_gather="raise").lower(points(SAMPLES[0])[0])

    @pytest.mark.slow
    def test_sorting_and_batches(self):
        def fn(x, _):
            batched = lax.map(jnp.sin, x, batch_size=5)
            return batched, jnp.median(x.T), lax.top_k(x[:, 0], x.shape[0] // 2)

        self.check(fn)

    def test_top_k_of_many(self):
        x, whole = points((40, 0, 39, 1), capacity=40)
        fn = lambda x: lax.top_k(x[:, 0].round(), 70)
        assert_close(jshard.jit(fn, on_gather="raise")(x), fn(jnp.asarray(whole)))

    @pytest.mark.slow
    def test_sampling_without_replacement(self):
        def fn(x, _):
            key = random.key(0)
            rows = [random.choice(key, x, (4,), False, p) for p in (None, abs(x[:, 0]))]
            return rows, random.choice(key, x.shape[0], (64,), replace=False)

        step = jshard.jit(fn, on_gather="raise")
        # JAX sorts twice from 1,626 rows on.
        for sizes in [(900, 0, 725, 0), (900, 1, 725, 0)]:
            x, whole = points(sizes, capacity=900)
            assert_close(step(x, None), jax.jit(fn)(whole, None))
        with self.assertRaisesRegex(ValueError, "`choice` at .*fewer rows"):
            step(points((1, 0, 2, 0), capacity=900)[0], None)

    def test_an_empty_sample(self):
        fn = lambda x: (jnp.pad(x[1:], 1), x[:1].sum(), jnp.float32(x[1:].shape[0]))
        for sizes in [(0, 0, 0, 0), (0, 0, 1, 0)]:
            x, whole = points(sizes)
            assert_close(jshard.jit(fn)(x), fn(jnp.asarray(whole)))

    def test_an_empty_sample_raises_where_one_device_does(self):
        x, whole = points((0, 0, 0, 0))
        for fn in (lambda x: x[0], jnp.argmax, lambda x: x.min(0), lambda x: (x @ x.T).max(1)):
            with self.assertRaises((IndexError, ValueError)) as raised:
                fn(jnp.asarray(whole))
            self.assertRaises(type(raised.exception), jshard.jit(fn), x)
        fn = lambda x: (x.max(0, initial=-1), x[jnp.argsort(x[:, 0])], jax.nn.softmax(x @ x.T) @ x)
        assert_close(jshard.jit(fn)(x), fn(jnp.asarray(whole)))

    def test_take_along_axis_gives_zeros_for_an_empty_sample(self):
        def fn(x, i):
            return [jnp.take_along_axis(x, i, 0, mode) for mode in ("fill", "clip")]

        step, i = jshard.jit(fn), np.array([[0], [2], [7]])
        for sizes in [(0, 0, 0, 0), (0, 3, 1, 0)]:
            x, whole = points(sizes)
            for indices in i, jshard.shard(i, on(4, "x")):
                assert_close(step(x, indices), fn(jnp.asarray(whole), i))

    def test_top_k_of_flattened_integers_that_tie_with_the_padding(self):
        whole = np.zeros((4, 5), np.uint8)
        whole[3, 3] = 9
        x = jshard.shard(whole, on(2, None, "x"), jshard.Dynamic("n", 16, (2, 3)))
        check(lambda x: lax.top_k(x.ravel(), 8), x, grad=False)

    def test_the_nanmedian_of_an_empty_sample_is_that_of_one_device(self):
        fn = lambda x: jnp.nanmedian(x, 0)
        step = jshard.jit(fn)
        for x, whole in map(points, [(0, 3, 1, 0), (0, 0, 0, 0)]):
            try:
                expected = fn(jnp.asarray(whole))
            except (IndexError, TypeError):  # Older versions of JAX refuse the empty one.
                self.assertRaisesRegex(Exception, "Slice size at index 0", step, x)
            else:
                np.testing.assert_allclose(step(x), expected)

    def test_a_type_without_a_zero_keeps_its_mask(self):
        def fn(x):
            scales = jnp.abs(x).astype(jnp.float8_e8m0fnu)
            return x.sum(), scales, scales.astype(np.float32).sum()

        x, whole = points(SAMPLES[0])
        assert_close(jshard.jit(fn)(x)[2], fn(jnp.asarray(whole))[2])

    def test_under_x64(self):
        def fn(x, _):
            i = jnp.argsort(x[:, 0])
            moved = x.at[i].set(x), jshard.ops.restore_order(x, i), jnp.roll(x, i[0], 0), x[i[1]]
            # One device wraps some of these to 32 bits.
            far = np.array([2**32 + 1, -(2**32) + 2, 3, 2**31 + 5])
            moved += x[far], x.at[far].add(1), jnp.take_along_axis(x, far[:, None], 0, mode="clip")
            return moved, lax.map(lambda row: (x @ row).sum(), x), (x @ x.T).argmax(1), x[::-1]

        with jax.enable_x64():
            self.check(fn)

    def test_the_gradient_of_a_scan_that_has_only_a_carry(self):
        def last(x):
            return lax.scan(lambda c, row: (0.9 * c + row, None), jnp.zeros(3), x)[0].sum()

        self.check(lambda x, _: jax.grad(last)(x))

    def test_array_equal_is_right_or_raises(self):
        x, whole = points(SAMPLES[0])
        for fn in (lambda x: jnp.array_equal(x, whole), lambda x: jnp.array_equal(x[1:], x[-20:])):
            step = jshard.jit(fn)
            self.assertFalse(step(points(SAMPLES[1])[0]))
            with self.assertRaisesRegex(ValueError, "array_equal.*'points'.*run-time"):
                step(x)

    def test_callbacks_get_the_true_rows(self):
        def fn(x):
            jax.debug.print("{} of {n}", x[:2].astype(int), n=x.shape[0])
            jax.debug.callback(seen.append, x[-2:].T)

        step, seen = jshard.jit(fn, on_gather="raise"), []
        for sizes in [SAMPLES[0], (0, 0, 1, 0)]:
            x, whole = points(sizes)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                step(x)
                jax.effects_barrier()
            self.assertEqual(printed.getvalue(), f"{whole[:2].astype(int)} of {len(whole)}\n")
            np.testing.assert_array_equal(seen.pop(), whole[-2:].T)

    def test_a_result_has_a_name_and_a_gradient_outside(self):
        x, whole = points(SAMPLES[0])
        steps = x[1:]
        self.assertEqual((steps.layout.partitions[0].name, steps.shape), ("points - 1", (20, 3)))
        loss = lambda jit: lambda x: jit(lambda d: (d**2).mean())(jit(lambda x: x[1:] * 2)(x))
        assert_close(jax.grad(loss(jshard.jit))(x), jax.grad(loss(jax.jit))(whole))


if __name__ == "__main__":
    absltest.main()
