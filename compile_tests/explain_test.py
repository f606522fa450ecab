"""`jshard.explain` with a target."""

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import lax
from jax.sharding import PartitionSpec as P

import jshard
from compile_tests.support import TARGETS, on_each
from tests.support import mesh, normal, on


def rows(*shape):
    return jshard.shard(jax.ShapeDtypeStruct(shape, jnp.float32), on(8, "x"))


class ExplainTest(parameterized.TestCase):
    @on_each(TARGETS)
    def test_loops_and_lines_are_those_of_the_cpu(self, target):
        def fn(x):
            x = lax.fori_loop(2, 9, lambda _, x: jnp.sin(x - x.sum(0)), x)
            return jshard.unshard(x)

        reports = [jshard.explain(fn, rows(1003, 128), target=t) for t in (None, target)]
        self.assertEqual(reports[0].transfers, reports[1].transfers)
        self.assertEqual(reports[1].collective_bytes, 7 * 128 * 4 + 1008 * 128 * 4)

    @parameterized.named_parameters(
        ("v5e", "tpu:v5e:2x4", 6, True),
        ("v5e_too_small", "tpu:v5e:2x4", 10, False),
        ("v6e", "tpu:v6e:2x4", 10, True),
        ("h100", "gpu:h100:8", 30, True),
        ("h100_too_small", "gpu:h100:8", 50, False),
    )
    def test_says_whether_an_input_and_an_output_fit(self, target, gib_each, fits):
        report = jshard.explain(jnp.sin, rows(gib_each * 2**16, 2**15), target=target)
        self.assertIs(report.fits, fits, report)
        self.assertIn(": fits in" if fits else ": does not fit in", str(report))

    def test_names_the_array_that_does_not_fit(self):
        fn = lambda x: jnp.sort(jnp.sin(x[:, :1] * jnp.arange(2.0**17)), 1)[:, -1]
        report = jshard.explain(fn, rows(8 * 2**15, 2), target="tpu:v5e:2x4")
        self.assertEqual((report.fits, report.temp_bytes), (False, None))
        self.assertEqual(report.largest[0].nbytes, 2**34)
        self.assertIn("The compiler gave up", str(report))

    def test_one_chip(self):
        self.assertEqual(jshard.explain(jnp.sin, normal(8), target="tpu:v5e:1x1").devices, 1)

    def test_a_donated_argument_counts_once(self):
        in_place = jshard.jit(jnp.sin, donate_argnums=0)
        self.assertTrue(
            jshard.explain(in_place, rows(10 * 2**16, 2**15), target="tpu:v5e:2x4").fits
        )

    def test_a_function_may_name_the_cpu_mesh(self):
        fn = lambda x, y: (jshard.shard(x, on(8, "x")) * y).sum(0)
        report = jshard.explain(fn, normal(17, 128), rows(17, 128), target="tpu:v5e:2x4")
        self.assertEqual((report.device_kind, report.collective_bytes), ("TPU v5 lite", 512))
        with jax.set_mesh(mesh(8)):
            fn = lambda x: jshard.shard(x, P("x")).sum(0)
            report = jshard.explain(fn, normal(17, 128), target="tpu:v5e:2x4")
        self.assertEqual((report.devices, report.collective_bytes), (8, 512))

    def test_the_mesh_and_the_slice_must_exist(self):
        with self.assertRaisesRegex(ValueError, "has 256 devices, but .* has 8. .*AbstractMesh"):
            jshard.explain(jnp.sin, rows(17), target="tpu:v5e:16x16")
        with self.assertRaisesRegex(ValueError, "cannot describe 3x3"):
            jshard.explain(jnp.sin, rows(17), target="tpu:v5e:3x3")
