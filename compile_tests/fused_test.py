"""The shape of the programs that an H100 would run, and every fused path for its own platform."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import jshard
from compile_tests.kernels_test import ROWS, array, grid, sequence, with_backward
from jshard import ops
from jshard.report import targets
from tests.ops import cudnn_on_cpu, tokamax_on_cpu
from tests.ops import fused_test as cases


def for_h100s(fn, *args):
    """The scheduled HLO of the forward and backward pass."""
    mesh = targets.mesh_of(args)
    chips = targets.same_mesh_on(mesh, targets.find_target(f"gpu:h100:{mesh.size}").devices)
    with tokamax_on_cpu.as_if_on_an_h100():
        jitted = jshard.jit(with_backward(fn), on_gather="raise")
        return jitted.lower(*targets.abstract_on(chips, args)).compile().as_text()


def model(implementation, *options):
    return functools.partial(cases.model, cases.OURS, options, implementation=implementation)


class ScheduleTest(parameterized.TestCase):
    def assert_loops_are_counted(self, text):
        loops = [line for line in text.splitlines() if " while(" in line]
        self.assertNotEmpty(loops)
        self.assertEmpty([line for line in loops if "known_trip_count" not in line])

    @parameterized.parameters(("xla", False), ("tokamax", True))
    def test_h100_works_while_each_block_travels(self, implementation, is_causal):
        # XLA merges small transfers by itself, but not blocks of this size.
        x = array((1, 65_539, 8, 128), (None, "x"), None, jnp.bfloat16)
        fn = functools.partial(ops.attention, is_causal=is_causal, implementation=implementation)
        text = for_h100s(fn, x, x, x)
        self.assert_loops_are_counted(text)
        steps = r" (collective-permute(?:-start|-done)?|while)\("
        bodies = [re.findall(steps, c) for c in text.split("\n}\n") if "ENTRY" not in c]
        hops = [body for body in bodies if set(body) - {"while"}]
        # The forward and the backward ring: one transfer each, around the loop that computes.
        overlapped = ["collective-permute-start", "while", "collective-permute-done"]
        self.assertEqual(hops, [overlapped] * 2)

    def test_h100_never_waits_for_the_host(self):
        def fn(x, field, points):
            return (
                ops.attention(x, x, x, local_window_size=20, mask=x[:, None, None, :, 0, 0] > 0),
                ops.na2d(field, field, field, 7),
                # The derivative asks for remote rows, in as many messages as that takes.
                ops.knn(*jax.lax.stop_gradient((points, points)), 4)[1],
                jax.nn.dot_product_attention(x, x, x),
                ((points[:, None] - points) ** 2).sum(-1).min(1),
            )

        field = array((1, 600, 720, 4, 64), (None, "x"), None, jnp.bfloat16)
        text = for_h100s(fn, sequence(), field, array((ROWS, 3)))
        self.assert_loops_are_counted(text)
        self.assertNotIn(" conditional(", text)


class FusedTest(parameterized.TestCase):
    @parameterized.parameters(
        ("empty_and_one_row_shards", jnp.float16, cases.PACKED | cases.WINDOW),
        ("auto_4x2", jnp.bfloat16, cases.BIASED),
    )
    def test_tokamax_on_h100s(self, layout, dtype, options):
        fn = functools.partial(ops.attention, implementation="tokamax", **options)
        with jax.default_matmul_precision("highest"):
            text = for_h100s(fn, *cases.arguments(layout, dtype)[1:])
        self.assertIn("mosaic_gpu", text)

    def test_tokamax_na2d_on_h100s(self):
        fn = functools.partial(ops.na2d, kernel_size=7, implementation="tokamax")
        text = for_h100s(fn, *[grid(61, 45)] * 3)
        self.assertIn("mosaic_gpu", text)
        self.assertNotIn("all-gather", text)

    def lowered(self, platform, fn, layout, dtype):
        jitted = jax.jit(jshard.jit(with_backward(fn), on_gather="raise"))
        traced = jitted.trace(*cases.arguments(layout, dtype))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    @parameterized.parameters(zip(cases.LAYOUTS, itertools.cycle([jnp.bfloat16, jnp.float16])))
    def test_cudnn_lowered(self, layout, dtype):
        """cuDNN needs a device to compile."""
        with cudnn_on_cpu.installed():
            text = self.lowered("cuda", model("cudnn", cases.PLAIN, cases.WINDOW), layout, dtype)
        self.assertIn("__cudnn$fmhaSoftmaxBackward", text)
        self.assertIn("__cudnn$fmhaScaleBiasSoftmaxBackward", text)

    @parameterized.parameters(
        (layout, *case)
        for layout, case in zip(
            itertools.cycle(cases.LAYOUTS),
            itertools.product([jnp.bfloat16, jnp.float32], [None, "high", "highest"]),
        )
    )
    def test_pallas_lowered(self, layout, dtype, precision):
        with jax.default_matmul_precision(precision):
            text = self.lowered("tpu", model("pallas", cases.CAUSAL), layout, dtype)
        self.assertGreaterEqual(text.count("@tpu_custom_call"), 5)
