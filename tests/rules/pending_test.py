"""Pending reductions: where they come from, what they pass through, and what they save."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st
from jax import lax

import jshard
from jshard import testing
from jshard.report import hlo
from tests.support import LOPSIDED, assert_close, moved, normal, on, split, traffic, whole

KINDS = ("sum", "mean", "max", "min")


def pending(kind, *shape, seed=0, auto=False):
    """An array with a different contribution on each of 4 devices."""
    return jshard.from_shards(list(normal(4, *shape, seed=seed)), on(4, auto=auto), {"x": kind})


def kind_of(x):
    return x.layout.partial.get("x") if isinstance(x, jshard.ShardArray) else None


def collectives(fn, *args):
    return hlo.collectives(fn.lower(*args).compile().as_text())


class SourcesTest(testing.ShardedTestCase):
    @parameterized.product(kind=KINDS, shape=[(), (5, 2)])
    def test_the_value_is_the_reduction_of_the_pieces(self, kind, shape):
        x, pieces = pending(kind, *shape), normal(4, *shape)
        self.assertEqual((x.shape, x.layout.partial), (shape, {"x": kind}))
        np.testing.assert_array_equal(x.local_shards(), pieces)
        resolved = jshard.unshard(x)
        self.assertTrue(resolved.is_fully_replicated)
        assert_close(resolved, np.asarray(getattr(np, kind)(pieces, 0)))

    def test_beside_a_sharded_dim_and_with_mixed_kinds(self):
        parts = normal(2, 2, 5)
        pieces = [p[rows] for p in parts.reshape(4, 5) for rows in (slice(4), slice(4, 5))]
        x = jshard.from_shards(pieces, on((2, 2, 2), "z"), {"x": "sum", "y": "max"})
        self.assertEqual(x.sizes(0), (4, 1))
        assert_close(testing.poison(x), parts.max(1).sum(0))
        assert_close(jshard.jit(lambda x: -x + 1)(x), 1 - parts.max(1).sum(0))

    @parameterized.parameters([LOPSIDED], [jshard.Dynamic("n", 9, LOPSIDED)])
    def test_keep_partial_leaves_reductions_and_contractions_pending(self, sizes):
        fn = lambda x: (x.sum(), x.mean(0), x.max(), x.min(0), x.T @ x)
        x = self.shard(normal(17, 3), sizes)
        out = jshard.jit(fn, keep_partial=True)(x)
        self.assertEqual([*map(kind_of, out)], ["sum", "sum", "max", "min", "sum"])
        assert_close(out, fn(jnp.asarray(normal(17, 3))))
        self.assertEqual(traffic(fn, x, keep_partial=True), {})
        self.assertEqual([*map(kind_of, jshard.jit(fn)(x))], [None] * 5)

    @parameterized.parameters(*KINDS)
    def test_reshard_resolves_by_reduce_scatter(self, kind):
        x, rows = pending(kind, 17, 2), on(4, "x")
        out = jshard.reshard(x, rows, LOPSIDED)
        self.assertEqual((out.sizes(0), out.layout.partial), (LOPSIDED, {}))
        assert_close(out, getattr(np, kind)(normal(4, 17, 2), 0))
        found = collectives(jshard.jit(lambda x: jshard.reshard(x, rows, LOPSIDED)), x)
        self.assertEqual(
            [c.kind for c in found], ["reduce-scatter" if kind in KINDS[:2] else "all-to-all"]
        )

    def test_a_maximum_over_two_axes_scattered_in_either_order(self):
        x = jshard.from_shards(list(normal(4, 17)), on((2, 2)), {"x": "max", "y": "max"})
        for axes in [("x", "y"), ("y", "x"), "y"]:
            assert_close(jshard.reshard(x, on((2, 2), axes)), normal(4, 17).max(0))

    def test_bad_input(self):
        ints = list(np.ones((4, 2), np.int32))
        for sharding, partial, message in [
            (on(4), {"x": "median"}, "Unknown reduction"),
            (on(4), {"y": "sum"}, "Unknown mesh axis"),
            (on(4, "x"), {"x": "sum"}, "used twice"),
            (on(4), {"x": "mean"}, "float dtype"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                jshard.from_shards(ints, sharding, partial)


# A function, the kinds of its operands (None for a replicated one), and the kind of its result.
STAYS = [
    (jnp.add, ("sum", "sum"), "sum"),
    (jnp.subtract, ("mean", "mean"), "mean"),
    (jnp.add, ("sum", None), "sum"),
    (lambda x: x + 10, ("sum",), "sum"),
    (jnp.multiply, ("sum", None), "sum"),
    (jnp.divide, ("mean", None), "mean"),
    (jnp.maximum, ("max", "max"), "max"),
    (jnp.minimum, ("min", None), "min"),
    (jnp.negative, ("max",), "min"),
    (jnp.negative, ("min",), "max"),
    (jnp.subtract, (None, "max"), "min"),
    (jnp.exp, ("max",), "max"),
    (jnp.sum, ("sum",), "sum"),
    (jnp.max, ("max",), "max"),
    (lambda x, y: x @ y.T if x.ndim else jnp.dot(x, y), ("sum", None), "sum"),
    *[(lambda x: jnp.stack([x, x]).T.reshape(-1)[::-1][1:], (kind,), kind) for kind in KINDS],
    (lambda x: jnp.pad(x[None], 1, constant_values=3), ("sum",), "sum"),
]
RESOLVES = [
    (jnp.exp, ("sum",)),
    (jnp.abs, ("max",)),
    (jnp.multiply, ("max", None)),
    (jnp.divide, (None, "sum")),
    (jnp.maximum, ("sum", "sum")),
    (lambda x: x.astype(np.int32), ("sum",)),
    (lambda x: jnp.stack([x, 2 * x]).max(), ("sum",)),
    (lambda x: jnp.stack([x, x]).sum(), ("max",)),
]
# Here one operand is resolved, and the other may stay pending.
MIXED = [
    (jnp.multiply, ("sum", "sum")),
    (jnp.add, ("max", "max")),
    (jnp.add, ("sum", "mean")),
    (jnp.maximum, ("max", "min")),
]


class RulesTest(testing.ShardedTestCase):
    def run_all(self, table, shape):
        """The results of a table's rows, checked against one device, and what they move."""
        operand = lambda i, kind: pending(kind, *shape, seed=i) if kind else normal(*shape)
        args = [[operand(*item) for item in enumerate(row[1])] for row in table]
        fn = lambda args: [row[0](*own) for row, own in zip(table, args)]
        compiled = jshard.jit(fn).lower(args).compile()
        out = compiled(args)
        assert_close(out, jax.jit(fn)(whole(args)))
        return [*map(kind_of, out)], moved(compiled)

    @parameterized.parameters([()], [(3, 2)])
    def test_what_stays_pending_moves_nothing(self, shape):
        self.assertEqual(self.run_all(STAYS, shape), ([row[2] for row in STAYS], {}))

    @parameterized.parameters([()], [(3, 2)])
    def test_the_rest_is_resolved_first(self, shape):
        self.assertEqual(self.run_all(RESOLVES + MIXED, shape)[0][: len(RESOLVES)], [None] * 8)

    def test_operators_outside_jit_and_a_sharded_partner(self):
        total = pending("sum", 17) * 2 + pending("sum", 17, seed=1)
        self.assertEqual(kind_of(total), "sum")
        out = total * split(normal(17))
        self.assertEqual((kind_of(out), out.sizes(0)), (None, LOPSIDED))
        assert_close(out, (2 * normal(4, 17) + normal(4, 17, seed=1)).sum(0) * normal(17))

    def test_a_scalar_is_added_once(self):
        x = jshard.shard(np.arange(10.0), on(2, "x"))
        self.assertEqual(float(jshard.jit(lambda x: x.sum() + 10, keep_partial=True)(x)), 55)

    @parameterized.parameters(*KINDS)
    def test_gradients_from_inside_and_outside(self, kind):
        fn, args = lambda x, w: (jnp.sin(x) * w, x * w), (pending(kind, 3, auto=True), normal(3))
        testing.assert_matches_unsharded(fn, *args)
        testing.assert_matches_unsharded(jshard.jit(fn), *args)

    def test_a_nan_in_one_contribution_is_kept(self):
        pieces = [np.float32(x) for x in (1, np.nan, 3, 2)]
        for kind in ("max", "min"):
            self.assertTrue(np.isnan(float(-jshard.from_shards(pieces, on(4), {"x": kind}))))

    def test_tree_map_outside_jit_is_right(self):
        x, value = pending("sum", 3), normal(4, 3).sum(0)
        assert_close(jax.tree.map(lambda a, b: a / 8 + b, x, x), value * 1.125)
        for fn in (jnp.square, lambda a: a + 1):
            assert_close(jax.tree.map(fn, x), fn(value))

    @hypothesis.settings(max_examples=10, deadline=None, derandomize=True, database=None)
    @hypothesis.given(st.sampled_from(KINDS), st.lists(st.integers(0, 7), min_size=2, max_size=5))
    def test_chains(self, kind, steps):
        def fn(x, y):
            for step in steps:
                x = [-x, x + y, x * -2, jnp.tanh(x), jnp.maximum(x, y), x.T, 1 - x, x.cumsum(0)][
                    step
                ]
            return x

        args = pending(kind, 3, 3), pending(KINDS[steps[0] % 4], 3, 3, seed=1)
        testing.assert_matches_unsharded(fn, *args, check_grads=False)


class ScatterUpdateTest(testing.ShardedTestCase):
    @parameterized.parameters(*KINDS)
    def test_replicated_updates_count_once(self, kind):
        x, rows, updates = pending(kind, 6, 2), np.array([4, 0]), normal(2, 2)
        out = jshard.ops.scatter_update(x, rows, updates)
        self.assertEqual(kind_of(out), kind)
        assert_close(out, jnp.asarray(whole(x)).at[rows].set(updates))
        self.assertEqual(traffic(jshard.ops.scatter_update, x, rows, updates), {})

    def test_pending_and_sharded_updates(self):
        x, rows = pending("sum", 6, 2), np.array([4, 0, 1])
        for args in [(rows, pending("sum", 3, 2)), (split(rows, (1, 0, 2, 0)), normal(3, 2))]:
            self.assertEqual(kind_of(jshard.ops.scatter_update(x, *args)), "sum")
            testing.assert_matches_unsharded(jshard.ops.scatter_update, x, *args)


class MicrobatchTest(testing.ShardedTestCase):
    def setUp(self):
        super().setUp()
        self.params = {"w": normal(3, 4), "b": normal(4), "out": normal(4, 1)}
        self.data = normal(8, 17, 3)
        self.gradient = jax.grad(
            lambda p, x: jnp.mean((jnp.tanh(x @ p["w"] + p["b"]) @ p["out"]) ** 2)
        )
        each = jax.vmap(self.gradient, (None, 0))(self.params, self.data)
        self.expected = jax.tree.map(lambda g: g.sum(0), each)

    def assert_one_all_reduce(self, fn, *args):
        """XLA merges those of the leaves: one instruction, which carries each gradient once."""
        compiled = fn.lower(*args).compile()
        self.assertEqual(moved(compiled), {"all-reduce": 4 * (12 + 4 + 4)})
        self.assertEqual(compiled.as_text().count(" all-reduce("), 1)

    def test_a_call_for_each_microbatch(self):
        first = jshard.jit(self.gradient, keep_partial=True)
        add = lambda total, p, x: jax.tree.map(jnp.add, total, self.gradient(p, x))
        step = jshard.jit(add, keep_partial=True)
        batches = [split(x) for x in self.data]
        total = first(self.params, batches[0])
        self.assertEqual(collectives(first, self.params, batches[0]), [])
        self.assertEqual(collectives(step, total, self.params, batches[1]), [])
        for x in batches[1:]:
            total = step(total, self.params, x)
        self.assert_one_all_reduce(jshard.jit(jshard.unshard), total)
        assert_close(jshard.unshard(total), self.expected)

    @parameterized.parameters("scan", "unrolled")
    def test_one_program(self, loop):
        def accumulate(p, batches):
            step = lambda total, x: (jax.tree.map(jnp.add, total, self.gradient(p, x)), None)
            total = jax.tree.map(jnp.zeros_like, p)
            if loop == "scan":
                return jshard.unshard(lax.scan(step, total, batches)[0])
            for x in batches:
                total, _ = step(total, x)
            return jshard.unshard(total)

        fn, batches = jshard.jit(accumulate, keep_partial=True), split(self.data, dim=1)
        self.assert_one_all_reduce(fn, self.params, batches)
        assert_close(fn(self.params, batches), self.expected)
