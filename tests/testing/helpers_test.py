"""`jshard.testing`, used as a user's suite would use it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.extend import core
from jax.interpreters import mlir

import jshard
from jshard import testing
from jshard.array import dispatch
from jshard.testing import compare
from tests.support import LOPSIDED, normal, on, traffic

PADDING = (np.arange(9) >= np.array(LOPSIDED)[:, None]).ravel()


class PoisonTest(testing.ShardedTestCase):
    @parameterized.parameters(
        *["float32", "bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn", "complex64"],
        *["int32", "uint8", "int4", "bool"],
    )
    def test_every_dtype(self, dtype):
        data = np.zeros(17, jnp.dtype(dtype))
        x = testing.poison(jshard.shard(data, on(4, "x"), LOPSIDED))
        np.testing.assert_array_equal(np.asarray(x.padded).astype(complex) != 0, PADDING)
        np.testing.assert_array_equal(np.asarray(x), data, strict=True)

    def test_keys(self):
        keys = jax.random.split(jax.random.key(0), 17)
        x = self.shard(keys, LOPSIDED)
        words = np.asarray(jax.random.key_data(x.padded))
        np.testing.assert_array_equal(words[~PADDING], jax.random.key_data(keys))
        self.assertTrue((words[PADDING] == 2**32 - 1).all())

    def test_trees_with_run_time_sizes_and_pending_reductions(self):
        pieces = [np.ones(n, np.float32) for n in (3, 3, 1, 1)]
        tree = {
            "dynamic": jshard.shard(np.ones(17), on(4, "x"), jshard.Dynamic("n", 9, LOPSIDED)),
            "pending": jshard.from_shards(pieces, on((2, 2), "x"), {"y": "sum"}),
            "grid": jshard.shard(np.ones((3, 3)), on((2, 2), "x", "y")),
            "plain": (jnp.ones(2), "text"),
        }
        out = testing.poison(tree)
        for name, count, value in [("dynamic", 19, 1), ("pending", 4, 2), ("grid", 7, 1)]:
            self.assertEqual(np.isnan(np.asarray(out[name].padded)).sum(), count)
            self.assertEqual(out[name].layout, tree[name].layout)
            self.assertTrue((np.asarray(out[name]) == value).all())
        self.assertEqual(out["dynamic"].sizes(0), LOPSIDED)
        self.assertIs(out["plain"][0], tree["plain"][0])

    def test_a_route_is_kept(self):
        table = self.shard(normal(17, 2), LOPSIDED)
        rows = jshard.route(jshard.shard(np.array([16, 0, 5, 5, 9]), on(4, "x")), into=table)
        poisoned = testing.poison(rows)
        self.assertEqual(np.asarray(poisoned.padded).max(), 2**31 - 1)
        take = lambda table, rows: table[rows]
        self.assertEqual(traffic(take, table, poisoned), traffic(take, table, rows))
        testing.assert_matches_unsharded(take, table, poisoned)

    def test_a_value_of_the_callers(self):
        x = testing.poison(jshard.shard(np.ones(17), on(4, "x"), LOPSIDED), -7)
        np.testing.assert_array_equal(x.padded, np.where(PADDING, -7, 1))

    def test_tracers_are_refused(self):
        with self.assertRaisesRegex(TypeError, "outside jit"):
            jax.jit(testing.poison)(self.shard(np.ones(17)))


class MatchesTest(testing.ShardedTestCase):
    @parameterized.named_parameters(testing.layouts((7, 3), dims=0, dynamic=True))
    def test_right_code_passes(self, layout):
        x = jshard.shard(normal(7, 3), layout)
        testing.assert_matches_unsharded(lambda x, w: (x - x.mean(0)) @ w, x, normal(3, 2))

    def test_trees_static_leaves_keys_and_stated_layouts(self):
        def fn(batch, mode, axis, key):
            x = jshard.reshard(batch["x"]) + jax.random.normal(key, batch["x"].shape)
            return {mode: getattr(x, mode)(axis), "count": batch["ids"].sum()}

        batch = {
            "x": self.shard(normal(17, 2), LOPSIDED),
            "ids": self.shard(np.arange(17), LOPSIDED),
        }
        testing.assert_matches_unsharded(fn, batch, "max", 0, jax.random.key(1))

    def test_a_jitted_function_keeps_its_policies(self):
        a, b = self.shard(normal(17), LOPSIDED), self.shard(normal(17), (4, 4, 4, 5))
        testing.assert_matches_unsharded(jshard.jit(jnp.multiply, on_misaligned="reshard"), a, b)
        with self.assertRaises(jshard.ShardAlignmentError):
            testing.assert_matches_unsharded(jnp.multiply, a, b)

    def test_reading_the_padding_fails(self):
        x = jshard.shard(normal(17), on(4, "x"), LOPSIDED)
        with self.assertRaisesRegex(AssertionError, "sharded value"):
            testing.assert_matches_unsharded(lambda x: getattr(x, "padded", x).sum(), x, jit=False)

    def test_a_wrong_gradient_alone_fails(self):
        def fn(x):
            sharded = dispatch.holds_sharded(x)
            return jax.tree.map(jax.lax.stop_gradient, x) * 0.5 + x * 0.5 if sharded else x

        x = self.shard(normal(17), LOPSIDED)
        testing.assert_matches_unsharded(fn, x, jit=False, check_grads=False)
        with self.assertRaisesRegex(AssertionError, r"gradient for args\[0\]"):
            testing.assert_matches_unsharded(fn, x, jit=False)

    @parameterized.product(sample=[(200_003, "float32"), (1001, "bfloat16")], auto=[False, True])
    def test_a_lost_gradient_fails_however_small(self, sample, auto):
        def mean(x):
            lost = dispatch.holds_sharded(x)
            return (jax.lax.stop_gradient(x) if lost else x).mean()

        x = jshard.shard(np.ones(sample[0], jnp.dtype(sample[1])), on(4, "x", auto=auto))
        testing.assert_matches_unsharded(jnp.mean, x)
        with self.assertRaisesRegex(AssertionError, "sharded gradient"):
            testing.assert_matches_unsharded(mean, x, jit=False)

    def test_a_gradient_that_is_zero_but_for_rounding_passes(self):
        def normalized(x, bias, weight):
            return jax.nn.standardize(x * weight + bias, 0)

        x = jshard.shard(normal(17, 3), on(4, "x"), LOPSIDED)
        testing.assert_matches_unsharded(normalized, x, normal(3), normal(17, 3, seed=1))

    def test_rounding_error_has_no_scale_of_its_own(self):
        bias = lambda x: jax.grad(lambda b: jnp.sin(x + b - (x + b).mean(0)).sum())(x[0])
        x, again = normal(17, 3), lambda seed: bias(compare.nudged(normal(17, 3), seed))
        compare.assert_close(bias(x[::-1]), bias(x), again=again)
        self.assertRaises(AssertionError, compare.assert_close, bias(x[::-1]), bias(x))
        with self.assertRaises(AssertionError):
            compare.assert_close(bias(x) + 1e-3, bias(x), again=again)


class AlignedTest(testing.ShardedTestCase):
    def test_outside_and_inside_jit(self):
        a, b = self.shard(normal(17), LOPSIDED), self.shard(normal(17), (4, 4, 4, 5))
        for check in (testing.assert_aligned, jshard.jit(lambda *x: testing.assert_aligned(*x))):
            check(a, a)
            with self.assertRaisesRegex(AssertionError, r"\(4, 4, 4, 5\)") as caught:
                check(a, b)
            self.assertIsInstance(caught.exception, jshard.ShardAlignmentError)


class NoGatherTest(testing.ShardedTestCase):
    def test_local_work_passes_on_abstract_arrays(self):
        x = jshard.shard(jax.ShapeDtypeStruct((17, 3), np.float32), on(4, "x"))
        testing.assert_no_gather(lambda x, axis: x - x.mean(axis), x, 0)

    def test_a_primitive_with_no_rule_fails(self):
        unknown = core.Primitive("unknown")
        unknown.def_abstract_eval(lambda x: x)
        mlir.register_lowering(unknown, lambda ctx, x: [x])
        for fn in (
            unknown.bind,
            jshard.jit(unknown.bind),
            jshard.jit(unknown.bind, on_gather="allow"),
        ):
            with self.assertRaisesRegex(AssertionError, "gather"):
                testing.assert_no_gather(fn, self.shard(normal(17)))

    def test_a_gather_that_was_asked_for_fails_beyond_max_bytes(self):
        x = self.shard(normal(16))
        testing.assert_no_gather(jshard.unshard, x, max_bytes=64)
        with self.assertRaisesRegex(AssertionError, r"\[64\] bytes"):
            testing.assert_no_gather(jshard.unshard, x, max_bytes=63)


class CasesTest(testing.ShardedTestCase):
    def test_layouts_cover_the_hard_sizes(self):
        found = dict(testing.layouts((12, 5), (2, 2)))
        for name, holds in {
            "even": lambda sizes: len(set(sizes)) == 1,
            "lopsided": lambda sizes: max(sizes) > 6,
            "one_row": lambda sizes: 1 in sizes,
            "empty": lambda sizes: 0 in sizes,
            "one_shard": lambda sizes: 12 in sizes,
        }.items():
            self.assertTrue(holds(found[f"dim0_{name}"].partitions[0].sizes), name)
        self.assertEqual(found["dims01_empty"].spec, jax.P("x", "y"))
        for layout in found.values():
            np.testing.assert_array_equal(jshard.shard(normal(12, 5), layout), normal(12, 5))
        with self.assertRaisesRegex(ValueError, "dims=2"):
            testing.layouts((12, 5), dims=2)

    def test_devices_asked_for_too_late(self):
        class Late(testing.ShardedTestCase):
            num_devices = jax.device_count() + 1

        with self.assertRaisesRegex(RuntimeError, "JAX_NUM_CPU_DEVICES"):
            Late.setUpClass()

    def test_under_absltest_main_with_no_setup(self):
        script = """
import numpy as np, jshard
from absl.testing import absltest, parameterized

class Test(jshard.testing.ShardedTestCase):
    num_devices = 12

    def test_it(self):
        self.assertEqual(self.mesh.size, 12)
        jshard.testing.assert_matches_unsharded(lambda x: x.mean(), self.shard(np.arange(5.0)))

absltest.main()
"""
        env = {k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
        done = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True
        )
        self.assertIn("Ran 1 test", done.stderr)
        self.assertEqual(done.returncode, 0, done.stderr)
