"""Rows move where that spreads the work, and nowhere else."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree

import jshard
from jshard.testing import poison
from tests.support import check, moved, normal, on, shares, split, traffic


def typed(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def abstract(*shape):
    return jshard.shard(typed(*shape), on(8, "x"))


def wide(x, w):
    return jnp.tanh(x[: len(x) // 8] @ w)


def wide_in_a_loop(x, w):
    rows = x[len(x) // 5 : len(x) // 3]
    return lax.fori_loop(0, 2, lambda _, h: h + jnp.tanh(h @ w) @ w.T / 64, rows)


def filtered_rings(x, lengths):
    """Each ring of a flat reduced grid, through its own FFT and back."""
    rings = [x[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
    waves = [jnp.fft.rfft(ring, axis=0)[:9] for ring in rings]
    return jnp.concatenate([jnp.fft.irfft(w, n, axis=0) for w, n in zip(waves, lengths)])


def spectral_steps(u):
    def step(state, _):
        hat, earlier = state
        return (jnp.fft.rfft2(jnp.sin(jnp.fft.irfft2(hat - earlier / 2))), hat), None

    hat = jnp.fft.rfft2(u)
    return jnp.fft.irfft2(lax.scan(step, (hat, hat), length=10)[0][0])


def streamed(x):
    """Each population of a lattice Boltzmann model moves in its own direction."""
    roll = lambda f, direction: jnp.roll(f, direction, (0, 1))
    return jax.vmap(roll, (-1, 0), -1)(x, jnp.array([(0, 0), (1, 0), (0, -1), (-1, 1)]))


def prolonged(x):
    """To a coarser grid and back. Its columns are as many as the fine grid's rows, by chance."""
    coarse = x[::2, ::2]
    return coarse + jnp.zeros_like(coarse).at[::2, ::2].set(coarse[::2, ::2])


class SlicesTest(parameterized.TestCase):
    @parameterized.parameters(wide, wide_in_a_loop)
    def test_much_work_on_a_slice_is_spread(self, fn):
        ours = jshard.jit(fn, on_gather="raise").lower(abstract(40_003, 16), typed(16, 1024))
        theirs = jax.jit(fn).lower(typed(40_003, 16), typed(16, 1024))
        self.assertLessEqual(max(shares(ours.compile(), theirs.compile())), 1.5)

    @pytest.mark.slow
    def test_values_and_gradients_of_spread_slices(self):
        x, w = split(normal(803, 4), (300, 0, 403, 100)), normal(4, 256)
        spread, _ = check(lambda x, w: (wide(x, w), wide_in_a_loop(x, w)), x, w, tol=1e-4)
        self.assertEqual(spread.sizes(0), (25,) * 4)

    @parameterized.parameters(
        lambda x, w: x[:5000] @ w,
        lambda x, w: lax.conv(x[:5000].T[None], w[..., None], [1], "SAME")[0].T,
        lambda x, _: jnp.exp(x[:5000] @ x[:4000].T).sum(1),
        lambda x, _: jshard.ops.attention(*[x[None, :5000, None]] * 3)[0],
        lambda x, _: jshard.ops.knn(x[:5000, :3], x[:5000, :3], 2)[0],
    )
    def test_products_and_searches_count_as_much_work(self, fn):
        y = jshard.jit(fn).eval_shape(abstract(40_003, 1024), typed(1024, 1024))
        self.assertEqual(y.sizes(0), (625,) * 8)

    def test_a_slice_of_rows_from_two_mesh_axes_is_spread(self):
        x = jshard.shard(typed(201, 199, 16), on((4, 2), "x", "y"))
        fn = lambda x, w: jnp.tanh(x.reshape(-1, 16)[:10_000] @ w)
        self.assertEqual(max(jshard.jit(fn).eval_shape(x, typed(16, 1024)).sizes(0)), 1250)

    @pytest.mark.slow
    def test_values_and_gradients_of_a_convolution_of_a_flattened_slice(self):
        def fn(x, w):
            return lax.conv(x.reshape(-1, 16)[:1100].T[None], w, [1], "SAME")

        x = jshard.shard(normal(101, 43, 16), on((4, 2), "x", "y"), {0: (34, 0, 34, 33)})
        y = check(fn, poison(x), normal(64, 16, 9) / 12, tol=1e-4)
        self.assertLessEqual(max(y.sizes(2)), 138)

    def test_values_and_gradients_of_pairs_of_slices(self):
        x = poison(jshard.shard(normal(203, 4), on((4, 2), "x", "y"), {0: (60, 0, 103, 40)}))
        y = check(lambda x: jax.nn.softmax(x[:40] @ x[70:110].T) @ x[70:110], x, tol=1e-4)
        self.assertEqual(y.sizes(0), (10,) * 4)

    def test_the_gradient_of_a_traced_roll_moves_as_much_as_the_roll(self):
        roll = lambda x, shift: jnp.roll(x, shift, 0)
        gradient = jax.grad(lambda x, shift: jnp.sin(roll(x, shift)).sum())
        forward, both = (traffic(fn, abstract(40_003, 16), 3) for fn in (roll, gradient))
        self.assertEqual(both, {kind: 2 * count for kind, count in forward.items()})

    def test_a_batch_of_traced_rolls_moves_as_much_as_each_alone(self):
        roll = lambda x, shift: jnp.roll(x, shift, 0)
        gradient = lambda fn: jax.grad(lambda *args: jnp.sin(fn(*args)).sum())
        alone = traffic(gradient(roll), abstract(40_003, 4), 3)
        x = jshard.shard(typed(5, 40_003, 4), on(8, None, "x"))
        together = traffic(gradient(jax.vmap(roll)), x, np.arange(5))
        self.assertEqual(together, {kind: 5 * count for kind, count in alone.items()})

    def test_a_split_batch_of_traced_rolls_holds_its_share(self):
        x = jshard.shard(typed(4, 40_003, 4), on((2, 4), "x", "y"))
        rolls = jax.vmap(lambda x, shift: jnp.roll(x, shift, 0))
        compiled = jshard.jit(rolls).lower(x, np.arange(4)).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2 * x.nbytes / 8)

    def test_values_and_gradients_of_a_split_batch_of_long_windows(self):
        def fn(x, starts):
            def one(x, start):
                crop = lax.dynamic_slice_in_dim(x, start, 600, allow_negative_indices=False)
                written = lax.dynamic_update_slice_in_dim(x, -crop, start // 2, 0)
                return jnp.roll(x, start, 0), crop, written

            return jax.vmap(one)(x, starts)

        sizes = {0: (1, 2), 1: (300, 0, 400, 1)}
        x = poison(jshard.shard(normal(3, 701, 57), on((2, 4), "x", "y"), sizes))
        check(fn, x, np.int32([-1, 350, 90]))

    def test_large_values_that_grow_from_a_few_rows_are_split(self):
        def fn(x):
            shifts = (1000 * x[:4, 0]).astype(int)
            return x[:4] @ x.T, jax.vmap(lambda shift: jnp.roll(x, shift, 0))(shifts)

        for y in jshard.jit(fn, on_gather="raise").eval_shape(abstract(40_003, 4)):
            self.assertEqual(y.sizes(1), abstract(40_003).sizes(0))
        check(fn, split(normal(3001, 4), (900, 0, 2100, 1)))

    def test_the_pieces_of_a_split_hold_a_share_together(self):
        pieces = jshard.jit(lambda x: jnp.split(x[3:], 4)).eval_shape(abstract(40_003, 4))
        self.assertEqual([y.sizes(0) for y in pieces], [(1250,) * 8] * 4)
        check(lambda x: jnp.split(x, 4), split(normal(400, 48), (99, 100, 101, 100)))

    def test_a_result_keeps_its_mesh_axes_though_an_argument_has_its_shape(self):
        x = jshard.shard(typed(200, 200), on((4, 2), "x", "y"))
        turned = jshard.jit(lambda x: jnp.roll(x, 1, 0).T).eval_shape(x)
        self.assertEqual(turned.layout.spec, jax.P("y", "x"))

    def test_many_rolls_of_one_array_are_reduced_as_they_are_made(self):
        lags = lambda x, shifts: jax.vmap(lambda shift: (x * jnp.roll(x, shift, 0)).sum())(shifts)
        compiled = jshard.jit(lags).lower(abstract(40_003, 2), np.arange(256)).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 32 * 5001 * 2 * 4)

    @pytest.mark.slow
    def test_values_and_gradients_of_long_windows_at_traced_starts(self):
        def fn(x, shifts):
            roll = lambda x, shift: jnp.roll(x, shift, 0)
            crop = lambda x, start: lax.dynamic_slice_in_dim(
                x, start, 600, allow_negative_indices=False
            )
            batched = [jax.vmap(f, (2, 0))(x, shifts) for f in (roll, crop)]
            return batched, jax.vmap(roll, (None, 0), 1)(x, shifts)

        x = jshard.shard(normal(701, 57, 3), on((4, 2), "x", "y"), {0: (300, 0, 400, 1)})
        check(fn, poison(x), np.int32([-1, 350, 90]))

    @parameterized.parameters(streamed, prolonged)
    def test_only_halos_move_in_both_passes(self, fn):
        x = jshard.shard(typed(361, 722, 4), on((4, 2), "x", "y"))
        found = traffic(jax.value_and_grad(lambda x: jnp.sin(fn(x)).sum()), x)
        self.assertLess(sum(found.values()), 0.15 * 91 * 361 * 4 * 4)

    def test_values_and_gradients_of_batched_rolls_and_strided_updates(self):
        def fn(x):
            rolls = jax.vmap(lambda shift: jnp.roll(x, shift, 0))(jnp.array([0, -20]))
            cut = lambda start: lax.dynamic_slice_in_dim(x, start, 12, allow_negative_indices=False)
            windows = jax.vmap(cut)(jnp.array([-2, 30]))
            coarse = jnp.ones((20, 9, 4)).at[2::2, :8:2].mul(x[::2, 1:5])
            return streamed(x), windows, rolls, prolonged(x), coarse

        x = poison(jshard.shard(normal(17, 6, 4), on((4, 2), "x", "y"), {0: (5, 0, 8, 4)}))
        check(fn, x)

    def test_a_strided_update_drops_what_is_out_of_range_and_leaves_an_argument_plain(self):
        def fn(w, y):
            places = np.stack([2 * np.arange(17), np.arange(17) % 2], 1)
            numbers = lax.ScatterDimensionNumbers((1,), (0,), (0, 1))
            return w.at[::2].add(y), lax.scatter_add(jnp.zeros_like(w), places, y, numbers)

        updated, _ = check(fn, normal(34, 3), split(normal(17, 3)), grad=False)
        self.assertNotIsInstance(updated, jshard.ShardArray)

    def test_a_roll_by_an_array_of_zeros_yields_like_any_other(self):
        rolls = lambda x, y: jax.vmap(lambda shift: jnp.roll(x, shift))(jnp.array([0, 1])) * y
        check(rolls, split(normal(17)), split(normal(17), (4, 4, 4, 5)), grad=False)

    @pytest.mark.slow
    def test_slices_of_an_update_of_zeros(self):
        def fn(x, start):
            y = lax.dynamic_update_slice_in_dim(jnp.zeros((34, 3)), x, start, 0)
            return y[:17], y[9:26], jnp.roll(x, start, 0)

        x = poison(jshard.shard(normal(17, 3), on((4, 2), "x", "y"), {0: (5, 0, 9, 3)}))
        starts = np.int8([-3, 0, 17, 100])
        check(
            lambda x, traced: [fn(x, start) for start in (*traced[:2], *jnp.array(starts))],
            x,
            starts,
        )

    def test_a_sum_of_slices_that_is_needed_far_away_moves_once(self):
        y = jshard.shard(typed(40_000, 16), on(8, "x"), (9000, 1000, *[5000] * 6))
        mean = lambda x, y: sum(x[i : 40_000 + i] for i in range(8)) * y
        self.assertLess(sum(traffic(mean, abstract(40_007, 16), y).values()), 4100 * 16 * 4)

    def test_little_work_is_done_in_place(self):
        found = traffic(lambda x: jnp.sin(x[:5000]).sum(), abstract(40_003, 16))
        self.assertEqual(found, {"all-reduce": 4})

    @pytest.mark.slow
    def test_only_the_rings_that_cross_a_boundary_move(self):
        lengths = [*range(20, 84, 4), *range(80, 16, -4)]
        found = traffic(lambda x: filtered_rings(x, lengths), abstract(1600, 16))
        self.assertLess(sum(found.values()), 0.4 * 1600 * 16 * 4)

    @pytest.mark.slow
    def test_values_and_gradients_of_rings(self):
        x = poison(jshard.shard(normal(90, 4), on((4, 2), "x", "y"), {0: (30, 0, 45, 15)}))
        check(lambda x: filtered_rings(x, (18, 21, 28, 23)), x, tol=1e-4)


class LoopsTest(absltest.TestCase):
    def test_a_state_stays_where_the_body_leaves_it(self):
        """A turn needs two all-to-alls, and none to bring the state back to the rows."""
        lowered = jshard.jit(spectral_steps, on_gather="raise").lower(abstract(250, 250))
        self.assertEqual(lowered.as_text().count("stablehlo.all_to_all"), 1 + 2 + 1)
        check(spectral_steps, split(normal(17, 12)), tol=1e-4)

    def test_folded_windows_under_a_scan_move_only_halos(self):
        def block(x, w):
            b, h, v, c = x.shape
            y = jnp.roll(x, (-3, -2), (1, 2)).reshape(b, h // 6, 6, v // 4, 4, c).swapaxes(2, 3)
            y = jnp.tanh(y.reshape(-1, 24, c) @ w).reshape(y.shape).swapaxes(2, 3)
            return x + jnp.roll(y.reshape(x.shape), (3, 2), (1, 2)), None

        fn = lambda x, weights: lax.scan(block, x, weights)[0]
        x = jshard.shard(typed(2, 192, 360, 4), on((2, 4), None, "x", "y"))
        found = traffic(jax.grad(lambda *args: fn(*args).var(), (0, 1)), x, typed(3, 4, 4))
        self.assertLess(sum(found.values()), 3 * 0.5 * x.nbytes / 8)
        x = jshard.shard(normal(2, 18, 8, 2), on((4, 2), None, "x", "y"), {1: (5, 0, 10, 3)})
        check(fn, poison(x), normal(2, 2, 2))

    def test_a_flattened_state_is_put_in_order_only_if_a_turn_needs_that(self):
        def looped(turn):
            return lambda x: lax.fori_loop(0, 9, lambda _, h: turn(h), x.ravel()).reshape(x.shape)

        x = jshard.shard(typed(40, 1003), on(4, None, "x"))
        self.assertEqual(traffic(looped(jnp.sin), x), {})
        self.assertLess(sum(traffic(looped(jnp.cumsum), x).values()), 3 * x.nbytes / 4)
        self.assertEqual(traffic(jax.grad(lambda x: (looped(jnp.sin)(x) * x).sum()), x), {})
        # The state is put in order once, and not each result or in each turn.
        trajectory = lambda x: lax.scan(lambda h, _: (jnp.sin(h), h), x.ravel(), length=9)[1]
        other = lambda x: x.T.reshape(17, -1).ravel()
        mixed = lambda x: lax.fori_loop(0, 9, lambda _, h: (h[1], sum(h)), (x.ravel(), other(x)))
        for fn in (trajectory, mixed):
            self.assertLess(sum(traffic(fn, x).values()), 4 * x.nbytes / 4)
        both = lambda x: (looped(jnp.sin)(x), looped(lambda h: h + h.cumsum() / 99)(x))
        check(both, split(normal(3, 17), dim=1))

    @pytest.mark.slow
    def test_a_solver_of_several_flattened_fields_moves_only_halos(self):
        def solve(x, w):
            rate = lambda s, t, w: (s[1], jnp.roll(s[0], 1, 1) - s[0] @ w, s[0].mean() - s[2])
            return odeint(rate, (x, x * x, jnp.ones(2)), jnp.arange(2) / 9, w, rtol=1e-6, atol=1e-6)

        x = jshard.shard(typed(3, 2003, 4), on((2, 4), "x", "y"))
        found = traffic(jax.grad(lambda *args: solve(*args)[0].var(), (0, 1)), x, typed(4, 4))
        self.assertLess(sum(found.values()), 2 * x.nbytes / 8)
        x = jshard.shard(normal(3, 7, 2), on((2, 4), "x", "y"), {1: (2, 0, 4, 1)})
        check(solve, poison(x), normal(2, 2), tol=1e-4)

    def test_a_flattened_tree_is_taken_apart_where_it_lies(self):
        def fn(x, y):
            flat, unravel = ravel_pytree([x, 2.0, y[1:], -x])
            return (
                unravel(jnp.sin(flat) / jnp.linalg.norm(flat)),
                unravel(flat.cumsum()),
                flat[5:-3],
            )

        x, y = split(normal(3, 17), dim=1), split(normal(17, 2), (1, 9, 7, 0))
        check(fn, x, y)
        self.assertEqual(list(traffic(lambda x, y: fn(x, y)[0][::3], x, y)), ["all-reduce"])

    def test_slices_of_one_vector_are_joined_in_order(self):
        again = lambda x: jnp.concatenate([jnp.sin(y) for y in jnp.split(x, 7)]) * x
        compiled = jshard.jit(again).lower(abstract(84_000)).compile()
        self.assertEqual(moved(compiled), {})
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2 * 84_000 * 4 / 8)

    def test_lengths_that_are_equal_by_chance_tie_nothing(self):
        def fn(x, columns):
            build = lambda i, table: table.at[i].set(jnp.cos(i * jnp.arange(columns)))
            table = lax.fori_loop(0, 40, build, jnp.zeros((40, columns)))
            use = lambda i, h: jnp.tanh(h + jnp.fft.fft(table * i)[i, :64].real + table[i].sum())
            return lax.fori_loop(0, 40, use, x)

        jitted = jshard.jit(fn, static_argnums=1, on_gather="raise")
        equal, fewer = (moved(jitted.lower(abstract(201, 64), n).compile()) for n in (201, 200))
        self.assertLessEqual(sum(equal.values()), 1.5 * sum(fewer.values()))


if __name__ == "__main__":
    absltest.main()
