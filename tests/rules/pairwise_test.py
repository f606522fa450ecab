"""Programs that pair all rows with all rows, as tiles round the ring."""

import collections
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import linen, nnx
from jax import lax

import jshard
from jshard import compat
from jshard.errors import RunTimeSizeError
from jshard.rules.pairwise import loop, split_features, tile
from jshard.testing import poison
from jshard.testing.compare import with_gradients
from tests import pairwise_programs as programs
from tests.pairwise_programs import PROGRAMS, distances, heads
from tests.support import LOPSIDED, check, moved, normal, on, split, traffic

X, Y, OTHER = normal(17, 4), normal(11, 4), (1, 7, 0, 3)


def together(*fns):
    return lambda *args: [fn(*args) for fn in fns]


def large(rows, *rest, dim=0):
    shape = (*[1] * dim, rows, *rest)
    return jshard.shard(jax.ShapeDtypeStruct(shape, np.float32), on(8, *[None] * dim, "x"))


def loops(fn, *args):
    """How many times the program goes round the ring."""
    equations = compat.equations(jshard.jit(fn).trace(*args).jaxpr)
    return sum(eqn.params.get("length") == 4 for eqn in equations)


def reductions(x, y):
    s = x @ y.T
    exact = (s > 2).any(0), jnp.bitwise_xor.reduce((9 * s).astype(int), 1), (s > 0).argmax(0)
    spoilt = jnp.where(s > 2, jnp.nan, 1.0)
    ties = lax.top_k((2 * s).astype(int), 9), spoilt.argmin(1), spoilt.max(0) > 0
    narrow = jnp.sign(s).astype("bfloat16") @ jnp.sign(y).astype("bfloat16")
    return s.var(0), s.max(), jnp.prod(1 + 0.1 * s, 0), exact, ties, narrow


def picks(x, y):
    s, i = x @ y.T, jnp.arange(len(x))
    taken = jnp.take_along_axis(s, (9 * x[:, :2]).astype(int), 1, mode="fill", fill_value=3)
    bias = (jnp.arange(9.0) * x.mean())[jnp.clip(i[:, None] - jnp.arange(len(y)), -4, 4) + 4]
    return taken, jnp.sin(s + bias).sum(0), distances(x, x).at[i, i].set(50.0).min(1)


def small_dims(x, y):
    def force(a, b):
        return jnp.cross(a[:3], b[:3]) * jnp.linalg.norm(jnp.concatenate([a, b]) @ X[:8])

    return jax.vmap(lambda a: jax.vmap(functools.partial(force, a))(y).sum(0))(x) / 9


def stored(x, y):
    s = x @ y.T
    return s, s.T > 0, jnp.cumsum(s, 1) @ y, jnp.sin(s.ravel())


def flat_sums(x, y):
    s, pairs = x @ y.T, (x[:, None] - y).reshape(-1, 4)
    messages = jnp.tanh(pairs @ X[:4] + x.mean(0)).reshape(len(x), len(y), 4).sum(1)
    messages += jnp.sin(pairs[:, :2].T[::-1]).mean()
    masked = jnp.where(jnp.arange(len(x) * len(y)) % 5 == 0, 0, s.ravel())
    weighted = masked.reshape(1, -1) * jnp.repeat(x[:, 0], len(y))
    return (
        jnp.vdot(jnp.eye(*s.shape), jnp.sin(s)),
        jax.nn.logsumexp(s.ravel()),
        weighted.mean(),
        messages,
    )


def flat_searches(x, y):
    s = jnp.round(x @ y.T)
    stacked = jnp.stack([s, jnp.where(s > 1, jnp.nan, s)]).reshape(2, -1)
    counts = jnp.bincount(jnp.abs(s).astype(int).ravel(), length=5)
    column = s[None].reshape(-1, 1)
    searches = s.argmin(), stacked.argmax(1), column.argmax(0), stacked.argmin(0).sum()
    return counts, searches, lax.top_k(s.ravel(), 13)


def split_late(x, _):
    def step(p, _):
        return p + 0.1 * jnp.tanh(distances(p, p)).mean(1, keepdims=True) * x, None

    return lax.scan(step, jax.random.normal(jax.random.key(0), x.shape), length=2)[0]


def second_derivative(x, y):
    return jax.jvp(jax.grad(lambda x: jnp.exp(-distances(x, y)).sum()), (x,), (x,))[1]


def with_options(x, y):
    """The last queries have no key left."""
    options = {"local_window_size": (2, 1), "key_value_seq_lengths": jnp.array([9])}
    keys, values = jnp.split(heads(y), 2, 2)
    return jax.nn.dot_product_attention(heads(x), keys, values, is_causal=True, **options)


def from_features(x):
    squares = ((x[:, :, None] - x[:, None]) ** 2).sum(-1)
    farthest = abs(x[:, :, None] - x[:, None] + 1).max(-1)
    return x + jax.nn.softmax(x @ x.mT) @ x, jnp.exp(-squares) @ x, farthest.min(1)


class ValuesTest(parameterized.TestCase):
    def setUp(self):
        # Blocks of 9 and 7 rows then have several tiles, which overlap and may be skipped.
        self.enter_context(mock.patch.object(loop, "_LEAST_AREA", 9))
        self.enter_context(mock.patch.dict(loop._ELEMENTS, cpu=1, other=1))

    def as_on_a_gpu(self):
        for module in (loop, tile):
            self.enter_context(mock.patch.object(module, "mesh_platform", lambda _: "gpu"))

    @parameterized.parameters(
        [[with_options, programs.forces, programs.contrastive, programs.gaussian_process]],
        [[picks, small_dims, stored, split_late, second_derivative]],
    )
    def test_values_and_gradients(self, fns):
        check(together(*fns), split(X), split(Y, OTHER), tol=1e-4)

    @pytest.mark.slow
    def test_the_loops_for_accelerators(self):
        self.as_on_a_gpu()
        check(together(programs.chamfer, stored), split(X), split(Y, OTHER), tol=1e-4)

    @pytest.mark.slow
    def test_flattened(self):
        check(flat_sums, split(X), split(Y, OTHER), tol=1e-4)
        check(flat_searches, split(X), split(Y, OTHER), grad=False)

    @pytest.mark.slow
    @parameterized.parameters("cpu", "gpu")
    def test_long_rings_with_equal_work_under_a_causal_mask(self, platform):
        def causal(x, y):
            s = jnp.where(jnp.arange(len(x))[:, None] >= jnp.arange(len(y)), x @ y.T, -1e9)
            return jax.nn.softmax(s) @ y, jnp.round(s).argmax(0)

        if platform == "gpu":
            self.as_on_a_gpu()
        self.enter_context(mock.patch.object(loop, "_LEAST_ROWS_TO_BALANCE", 2))
        self.enter_context(mock.patch.object(loop, "_LEAST_LOAD_TO_UNROLL", 0))
        check(causal, split(X), split(Y, OTHER), tol=1e-4)

    def test_reductions(self):
        check(reductions, split(X, auto=True), split(Y, OTHER, auto=True), grad=False)

    def test_a_skipped_tile_with_no_true_row_adds_nothing(self):
        def masked(x, y):
            i, j = jnp.arange(len(x))[:, None], jnp.arange(len(y))
            return jax.nn.softmax(jnp.where(j <= i, x @ y.T, -jnp.inf)) @ y, jnp.exp(
                jnp.where(j <= i + 20, x @ y.T, 1e9)
            ) @ y

        check(masked, split(X), split(Y, OTHER), tol=1e-4)

    @pytest.mark.slow
    def test_run_time_sizes(self):
        x, y = (
            poison(jshard.shard(a, on(4, "x"), jshard.Dynamic(name, 9, sizes)))
            for a, name, sizes in [(X, "n", LOPSIDED), (Y, "m", OTHER)]
        )
        fns = programs.attention_by_hand, programs.chamfer, programs.sinkhorn, programs.nearest
        fns += (lambda x, y: (jnp.vdot(x @ y.T, x @ y.T), (x @ y.T).argmax()),)
        check(together(*fns), x, y, tol=1e-4)
        with self.assertRaisesRegex(RunTimeSizeError, "pairs all rows.*is an output"):
            jshard.jit(lambda x, y: x @ y.T)(x, y)

    @parameterized.parameters((("x", "y"), ("x", "y")), (("x",), (("y", "x"),)))
    def test_two_mesh_axes(self, ours, theirs):
        x, y = (poison(jshard.shard(a, on((2, 3), *s))) for a, s in [(X, ours), (Y, theirs)])
        check(lambda x, y: (x @ y.T, programs.nearest(x, y)), x, y, tol=1e-4)

    @parameterized.parameters(
        ((4,), (None, None, "x"), {2: (2, 0, 1, 0)}),
        ((2, 3), ("x", None, "y"), {0: (2, 1), 2: (0, 2, 1)}),
    )
    def test_split_features(self, shape, spec, sizes):
        self.enter_context(mock.patch.object(split_features, "_LEAST_ELEMENTS", 0))
        x = poison(jshard.shard(normal(3, 17, 3), on(shape, *spec), sizes))
        for y in check(from_features, x, tol=1e-4)[:2]:
            self.assertEqual(y.layout, x.layout)

    def test_a_stored_matrix_and_a_vector_on_one_axis(self):
        check(lambda a, v: (a @ v, a * v), split(normal(17, 11)), split(normal(11), OTHER))

    @pytest.mark.slow
    def test_flax_layers_under_scan_and_remat(self):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layers(h, layer):
            return h + layer(h)

        def model(x):
            create = lambda key: nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(key))
            h = layers(x, nnx.vmap(create)(jax.random.split(jax.random.key(0), 2)))
            layer = linen.MultiHeadDotProductAttention(2, dropout_rate=0.2, deterministic=False)
            return layer.init_with_output(jax.random.key(1), h)[0]

        check(model, split(X[None], dim=1), tol=1e-4)


class CostTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_memory_is_linear(self):
        def step(*args):
            return [with_gradients(PROGRAMS[n])(*args) for n in ("stock_attention", "log_sinkhorn")]

        small, big = (
            jshard.jit(step, on_gather="raise").lower(*[large(n, 32)] * 2).compile()
            for n in (131_075, 4 * 131_075)
        )
        temp = small.memory_analysis().temp_size_in_bytes
        self.assertLess(temp, 200e6)
        self.assertLess(big.memory_analysis().temp_size_in_bytes, 4.1 * temp)
        self.assertNotIn("all-gather", moved(small))

    def test_split_features_hold_no_matrix_of_pairs(self):
        x = jshard.shard(jax.ShapeDtypeStruct((1, 20_003, 16), np.float32), on(8, None, None, "x"))
        fn = lambda x: (with_gradients(from_features)(x), jnp.exp(x @ x.mT))
        program = jshard.jit(fn, on_gather="raise").lower(x).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 50e6)

    def test_a_sum_over_few_rows_that_is_needed_whole_stays_plain(self):
        weight = jax.ShapeDtypeStruct((2048, 32, 64), np.float32)
        solve = lambda _, x: jnp.linalg.solve(x.T @ x, x.sum(0))
        for fn in solve, lambda w, x: w + (x.T @ x).reshape(w.shape):
            y = jshard.jit(fn, on_gather="raise").eval_shape(weight, large(100, 2048))
            self.assertNotIsInstance(y, jshard.ShardArray)

    def test_split_features_obey_constraints_and_must_be_aligned(self):
        def features(sizes=None):
            x = jax.ShapeDtypeStruct((4096, 8), np.float32)
            return jshard.shard(x, on(4, None, "x", auto=True), sizes)

        def attend(x, y):
            return lax.with_sharding_constraint(jnp.exp(x @ y.T) @ y, on(4, "x", auto=True))

        y = jshard.jit(attend).eval_shape(features(), features())
        self.assertEqual(list(y.layout.sharded), [0])
        with self.assertRaises(jshard.ShardAlignmentError):
            jshard.jit(attend).eval_shape(features(), features((5, 1, 1, 1)))

    def test_the_gradient_of_a_wide_weight_is_not_pairwise(self):
        step = jax.grad(lambda w, x: jnp.tanh(x @ w.reshape(2048, -1)).sum())
        weight = jax.ShapeDtypeStruct((2048, 32, 64), np.float32)
        self.assertEmpty(jshard.explain(step, weight, large(17, 2048)).pairwise)

    def test_operands_that_are_repeated_first_are_not_stored(self):
        def repeated(x, y):
            joined = jax.vmap(lambda a: jax.vmap(lambda b: jnp.concatenate([a, b]))(y))(x)
            return jnp.tanh(joined).sum(1), jnp.hypot(*jnp.meshgrid(x[:, 0], y[:, 0])).sum(0)

        program = jshard.jit(repeated, on_gather="raise").lower(*[large(40_003, 2)] * 2).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 20e6)

    @pytest.mark.slow
    def test_flattened_values_are_not_stored(self):
        def fn(x, y):
            return jnp.vdot(x @ x.T, x @ x.T), with_gradients(flat_sums)(y, y)

        program = (
            jshard.jit(fn, on_gather="raise").lower(large(131_075, 4), large(40_003, 4)).compile()
        )
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 30e6)
        self.assertEmpty(jshard.explain(flat_searches, *[large(40_003, 4)] * 2).pairwise)
        with self.assertRaisesRegex(OverflowError, r"pairwise_test.py.*2\*\*31 rows.*dims apart"):
            jshard.jit(lambda x: (x @ x.T).ravel().cumsum()).lower(large(131_075, 2))

    def test_rows_up_to_what_int32_can_number(self):
        x = large(2**31 - 3, 2)
        jshard.jit(lambda x, i: ((x @ x.T).max(1), lax.dynamic_slice_in_dim(x, i, 2**30))).lower(
            x, 1
        )
        with self.assertRaisesRegex(OverflowError, "4294967290 rows.*roll"):
            jshard.jit(lambda x, shift: jnp.roll(x, shift, 0)).lower(x, 1)

    def test_independent_reductions_share_a_loop(self):
        x, y = split(X), split(Y, OTHER)
        self.assertEqual(loops(programs.chamfer, x, y), 1)
        # One for the result, and one for the three gradients, with or without dropout.
        for fn in (programs.stock_attention, programs.attention_by_hand):
            self.assertEqual(loops(with_gradients(fn), x, y), 2)

    def test_a_causal_mask_gives_all_devices_equal_work(self):
        def causal(x):
            return jnp.tril(x @ x.T).sum(1)

        computed, made = collections.Counter(), tile._made

        def counting(term, recipe, operands, at):
            if recipe.op.name == "dot_general":
                jax.debug.callback(lambda i: computed.update([int(i)]), lax.axis_index("x"))
            return made(term, recipe, operands, at)

        with mock.patch.object(tile, "_made", counting):
            jshard.jit(causal)(jshard.shard(normal(4 * 1024, 2), on(4, "x"))).block_until_ready()
        jax.effects_barrier()
        # Of 8 by 8 tiles, 36 are on the diagonal or below it.
        self.assertEqual(computed, dict.fromkeys(range(4), 9))

    @pytest.mark.slow
    def test_stock_attention_moves_about_what_the_kernel_does(self):
        x = jshard.shard(jax.ShapeDtypeStruct((1, 4099, 4, 64), np.float32), on(2, None, "x"))
        stock, kernel = (
            sum(
                traffic(
                    jax.grad(lambda *a, fn=fn: (fn(*a) ** 2).sum(), (0, 1, 2)), x, x, x
                ).values()
            )
            for fn in (jax.nn.dot_product_attention, jshard.ops.attention)
        )
        self.assertLess(stock, 2 * kernel)

    def test_only_large_blocks_are_tiled_and_masked_tiles_are_skipped(self):
        causal = lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)
        small, big = (
            str(jshard.jit(causal).trace(large(n, 2, 8, dim=1)).jaxpr) for n in (80, 80_000)
        )
        self.assertEqual((small.count("scan["), big.count("scan[")), (1, 3))
        # One branch is for masked tiles. On CPUs others isolate each tile, and the scores in it.
        choices = [text.count("cond[") - text.count("branches_platforms=") for text in (small, big)]
        self.assertEqual(choices, [1, 4])

    def test_explain_names_what_is_stored(self):
        def loss(x, remat):
            layer = lambda h, _: (h + jnp.tanh(h @ h.T) @ h, None)
            return lax.scan(remat(layer), x, length=3)[0].sum()

        x = large(800, 4)
        report = jshard.explain(jax.grad(lambda x: loss(x, lambda f: f)), x)
        (value,) = report.pairwise
        self.assertEqual((value.shape, value.nbytes), ((3, 800, 800), 3 * 100 * 800 * 4))
        self.assertIn("pairwise_test.py", value.source)
        self.assertIn("jax.checkpoint", str(report))
        self.assertNotIn("gather", [t.kind for t in report.transfers])
        self.assertEmpty(jshard.explain(jax.grad(lambda x: loss(x, jax.checkpoint)), x).pairwise)


if __name__ == "__main__":
    absltest.main()
