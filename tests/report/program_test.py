import dataclasses
import inspect
import json
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from tests.support import LOPSIDED, mesh, normal, on, split


def program(w, x):
    def loss(w):
        h = jnp.tanh(x @ w)
        h = lax.scan(lambda h, _: (h - h.max(0), None), h, length=3)[0]
        return (h[1:] - h[:-1]).sum()

    whole = jshard.unshard(x)
    return jax.value_and_grad(loss)(w), whole


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def total(x):
    return x.sum(0)


class ExplainTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_gives_each_transfer_its_line_and_bytes(self, auto):
        w, x = normal(3, 8), split(normal(17, 3), auto=auto)
        report = jshard.explain(program, w, x)
        rows = {(t.kind, t.source, t.backward): t for t in reversed(report.transfers)}
        self.assertEqual(rows["gather", line_of(program, "unshard"), False].nbytes, 4 * 9 * 3 * 4)
        self.assertEqual(rows["reduction", line_of(program, "x @ w"), True].nbytes, 3 * 8 * 4)
        self.assertEqual(rows["reduction", line_of(program, "lax.scan"), False].count % 3, 0)
        self.assertIn(("exchange", line_of(program, "h[1:]"), False), rows)
        self.assertEqual(report.collective_bytes, sum(t.nbytes for t in report.transfers))
        self.assertAlmostEqual(report.padding, 1 - 17 / 36)
        memory = jshard.jit(program).lower(w, x).compile().memory_analysis()
        self.assertEqual(report.temp_bytes, memory.temp_size_in_bytes)
        self.assertIsNone(report.fits)
        self.assertRegex(str(report), r"gather +all-gather +1 +432 B .*whole = jshard.unshard")
        self.assertIn("transfers", json.loads(json.dumps(dataclasses.asdict(report))))

    def test_a_loop_counts_once_a_trip_and_says_when_it_cannot(self):
        x = split(normal(17, 3))
        center = lambda _, x: x - x.sum(0)
        report = jshard.explain(lambda x: lax.fori_loop(0, 7, center, x), x)
        self.assertEqual(report.collective_bytes, 7 * 12)
        report = jshard.explain(lambda x, n: lax.fori_loop(0, n, center, x), x, 7)
        self.assertEqual([(t.nbytes, t.exact) for t in report.transfers], [(12, False)])
        self.assertIn("depends on data", str(report))

    def test_names_the_lines_with_the_largest_blocks(self):
        def fn(x):
            h = jnp.tanh(x @ jnp.ones((3, 50)))
            _, stacked = lax.scan(lambda c, _: (jnp.sin(c), c), h, length=7)
            return stacked.sum()

        first, second, _ = jshard.explain(fn, split(normal(17, 3))).largest
        self.assertEqual((first.source, first.shape), (line_of(fn, "scan"), (7, 9, 50)))
        self.assertEqual((second.source, second.nbytes), (line_of(fn, "tanh"), 9 * 50 * 4))

    def test_a_cached_inner_function_gets_the_line_of_each_call(self):
        inner = jax.jit(lambda x: lax.reduce_max(x, (0,)))

        def twice(x):
            a = jnp.roll(x, 1, 0)
            return inner(jnp.roll(a, 1, 0))

        sources = {t.source for t in jshard.explain(twice, split(normal(17, 3))).transfers}
        self.assertContainsSubset([line_of(twice, "a = "), line_of(twice, "return")], sources)

    def test_lists_a_gather_whatever_the_policy_and_leaves_the_policy_alone(self):
        x, strict = split(normal(17, 17)), jshard.jit(lax.linalg.lu, on_gather="raise")
        self.assertEqual([t.kind for t in jshard.explain(strict, x).transfers], ["gather"])
        with self.assertRaises(jshard.GatherError):
            strict(x)

    def test_takes_static_keyword_and_bound_arguments(self):
        class Summer:
            @jshard.jit(static_argnums=0, static_argnames="axis")
            def along(self, x, *, axis):
                return x.sum(axis)

        x = split(normal(17, 3))
        self.assertEqual(jshard.explain(Summer().along, x, axis=0).collective_bytes, 12)
        self.assertIn("Nothing moves", str(jshard.explain(Summer().along, x=x, axis=1)))

    def test_takes_an_nnx_step_and_does_not_run_it(self):
        model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        step = jshard.nn.jit(lambda model, x: model(x))
        report = jshard.explain(step, model, split(normal(17, 3)))
        self.assertEqual(report.collective_bytes, 24)
        self.assertEqual([a.name for a in report.arguments], ["x"])
        self.assertTrue(all(t.source.startswith(__file__) for t in report.transfers))
        self.assertEqual(model.mean[...].tolist(), [0, 0, 0])

    def test_takes_abstract_arrays_and_meshes(self):
        shape = jax.ShapeDtypeStruct((17, 3), jnp.float32)
        for rows in (on(4, "x"), NamedSharding(AbstractMesh((4,), ("x",)), P("x"))):
            report = jshard.explain(total, jshard.shard(shape, rows, LOPSIDED))
            self.assertEqual((report.devices, report.collective_bytes), (4, 12))
            self.assertEqual(report.argument_bytes, 9 * 3 * 4)
        pod = NamedSharding(AbstractMesh((256,), ("x",)), P("x"))
        with self.assertRaisesRegex(ValueError, "256 devices, and JAX has 8. Pass a target"):
            jshard.explain(total, jshard.shard(shape, pod))

    def test_run_time_sizes(self):
        sizes, fn = jshard.Dynamic("n", 8), lambda x: x - x.mean(0)
        report = jshard.explain(fn, jshard.shard(normal(8, 3), on(4, "x"), sizes))
        self.assertEqual((report.padding, report.collective_bytes), (0.75, 12))
        abstract = jshard.shard(jax.ShapeDtypeStruct((8, 3), jnp.float32), on(4, "x"), sizes)
        self.assertIn("varies", str(jshard.explain(fn, abstract)))

    def test_plain_arrays(self):
        self.assertEqual(jshard.explain(total, normal(8, 3)).collective_bytes, 0)
        with jax.set_mesh(mesh(4)):
            report = jshard.explain(lambda x: jshard.shard(x, P("x")).sum(0), normal(17, 3))
        self.assertEqual((report.devices, report.collective_bytes), (4, 12))
        report = jshard.explain(total, jax.device_put(normal(8, 3), on(4, "x")))
        self.assertEqual([(t.kind, t.nbytes) for t in report.transfers], [("reduction", 12)])

    def test_html_is_escaped(self):
        def fn(arrays):
            return arrays["<script>"].sum(0)

        fn.__qualname__ = "<script>"
        page = jshard.explain(fn, {"<script>": split(normal(17, 3))})._repr_html_()
        self.assertNotIn("<script>", page)
        self.assertIn("arrays[&#x27;&lt;script&gt;&#x27;]", page)

    def test_a_function_under_jax_jit_counts_as_plain(self):
        self.assertEqual(jshard.explain(jax.jit(total), split(normal(17, 3))).collective_bytes, 12)

    def test_misalignment_still_raises(self):
        with self.assertRaises(jshard.ShardAlignmentError):
            jshard.explain(jnp.add, split(normal(17)), split(normal(17), (5, 4, 4, 4)))

    @parameterized.parameters("tpu", "v5e:2x4", "tpu:v9:2x4", "gpu:h100:0", "cpu:x:8", 8)
    def test_unknown_target(self, target):
        with self.assertRaisesRegex(ValueError, "Unknown target .*'tpu:v5e:16x16'"):
            jshard.explain(total, split(normal(17)), target=target)

    @parameterized.parameters(("tpu:v5e:16x16", r"jax\[tpu\]"), ("gpu:h100:8", "nvidia-cuda-nvcc"))
    def test_a_missing_compiler_is_named(self, target, package):
        absent = dict.fromkeys(["libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin"])
        x = split(normal(17))
        with mock.patch.dict(sys.modules, absent), pytest.raises(ImportError, match=package):
            jshard.explain(total, x, target=target)

    def test_loads_on_first_use(self):
        script = (
            "import sys, jshard; assert 'jshard.report' not in sys.modules; jshard.explain; "
            "assert not {'flax', 'matplotlib'} & set(sys.modules)"
        )
        self.assertEqual(subprocess.run([sys.executable, "-c", script]).returncode, 0)
