"""Every kernel, forward and backward, through the real TPU and GPU compilers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jshard
from compile_tests.support import TARGETS, TPUS, assert_only_exchanges, on_each
from jshard import ops
from jshard.report import targets
from tests.support import on

# Odd, lopsided, with an empty and a one-row shard.
SIZES = (301, 0, 1, 150, 299, 77, 128, 44)
ROWS = sum(SIZES)
# Lowering Pallas to Mosaic checks block shapes and operations, and needs no TPU compiler.
LOWERED = {"lowered": None}


def array(shape, spec=("x",), sizes=SIZES, dtype=jnp.float32, mesh=8):
    return jshard.shard(jax.ShapeDtypeStruct(shape, dtype), on(mesh, *spec), sizes)


def sequence():
    return array((2, ROWS, 4, 64), (None, "x"), dtype=jnp.bfloat16)


def grid(*spatial):
    return array((1, *spatial, 2, 64), (None, "x", "y"), None, jnp.bfloat16, (4, 2))


def with_backward(fn):
    def both(*args):
        out, pullback = jax.vjp(fn, *args)
        return out, [g for g in pullback(out) if g.dtype != jax.float0]

    return both


class KernelsTest(parameterized.TestCase):
    def check(self, target, fn, *args, moves=True):
        report = jshard.explain(with_backward(fn), *args, target=target)
        assert_only_exchanges(report, largest_reduction=1024)
        self.assertEqual(report.collective_bytes > 0, moves, report)
        return report

    @on_each(TARGETS)
    def test_cross(self, target):
        self.check(target, ops.cross, array((ROWS, 3)), array((ROWS, 3)), moves=False)

    @on_each(TARGETS)
    def test_attention(self, target):
        fn = functools.partial(ops.attention, is_causal=True)
        report = self.check(target, fn, *[sequence()] * 3)
        forward = sum(t.nbytes for t in report.transfers if not t.backward)
        # Seven steps of the ring, each with one block of keys and one of values.
        self.assertBetween(forward / (7 * 2 * (2 * max(SIZES) * 4 * 64 * 2)), 1, 1.3)

    @on_each(TARGETS)
    def test_na1d(self, target):
        fn = functools.partial(ops.na1d, kernel_size=33, dilation=2, is_causal=True)
        self.check(target, fn, *[sequence()] * 3)

    @on_each(TARGETS)
    def test_na2d(self, target):
        fn = functools.partial(ops.na2d, kernel_size=7, periodic=(False, True))
        self.check(target, fn, *[grid(61, 45)] * 3)

    @on_each(TARGETS)
    def test_na3d(self, target):
        self.check(target, functools.partial(ops.na3d, kernel_size=3), *[grid(13, 9, 6)] * 3)

    @on_each(TARGETS)
    def test_resize(self, target):
        fn = lambda x: ops.resize(x, (2 * ROWS + 1, 24), "cubic")
        self.check(target, fn, array((ROWS, 16)))

    @on_each(TARGETS)
    def test_take_and_scatters(self, target):
        def fn(table, indices):
            rows = ops.take(table, indices)
            scatters = ops.scatter_add, ops.scatter_max, ops.scatter_min, ops.scatter_update
            return [scatter(table, indices, rows) for scatter in scatters]

        self.check(target, fn, array((ROWS, 32)), array((2003,), sizes=None, dtype=jnp.int32))

    @on_each(TARGETS)
    def test_routes(self, target):
        def fn(table, indices):
            return ops.scatter_add(table, indices, jnp.sin(table[indices]))

        table = jshard.shard(np.ones((ROWS, 32), np.float32), on(8, "x"), SIZES)
        indices = jshard.shard(np.arange(2003, dtype=np.int32) // 3, on(8, "x"))
        self.check(target, fn, table, jshard.route(indices, table))

    @on_each(TARGETS)
    def test_searches(self, target):
        def fn(points, queries):
            return ops.knn(points, queries, 4)[1], ops.radius_search(points, queries, 0.5, 4)[1]

        self.check(target, fn, array((ROWS, 3)), array((203, 3), sizes=None))

    @on_each(TARGETS)
    def test_search_that_prunes(self, target):
        fn = lambda points: ops.knn(points, points, 16, box=1.0)[1]
        self.check(target, fn, array((200_003, 3), sizes=None))

    @on_each(TARGETS)
    def test_geometry(self, target):
        def fn(points, vertices, faces):
            distances, closest = ops.signed_distance(points, vertices, faces)
            return distances, closest[ops.farthest_points(points, 4)]

        faces = array((20_003, 3), sizes=None, dtype=jnp.int32)
        self.check(target, fn, array((ROWS, 3)), array((10_003, 3), sizes=None), faces)

    @on_each(TARGETS)
    def test_convolution_and_run_time_sizes(self, target):
        def fn(image, points):
            smoothed = jax.lax.conv(image, jnp.ones((8, 8, 3, 3)), (1, 1), "SAME")
            return smoothed, points - points.mean(0)

        points = array((ROWS, 3), sizes=jshard.Dynamic("points", 200))
        self.check(target, fn, array((1, 8, ROWS, 16), (None, None, "x")), points)


class PallasTest(parameterized.TestCase):
    def check(self, target, kernel, x, **options):
        fn = with_backward(functools.partial(kernel, implementation="pallas", **options))
        if target is None:
            lowered = jax.jit(jshard.jit(fn)).trace(x, x, x).lower(lowering_platforms=("tpu",))
        else:
            report = jshard.explain(fn, x, x, x, target=target)
            assert_only_exchanges(report, largest_reduction=1024)
            chips = targets.same_mesh_on(x.layout.mesh, targets.find_target(target).devices)
            lowered = jshard.jit(fn).lower(*[targets.abstract_on(chips, x)] * 3)
        # Off a TPU the kernels are interpreted, which would compile too.
        self.assertGreaterEqual(lowered.as_text().count("tpu_custom_call"), 2)

    @on_each(TPUS | LOWERED)
    def test_attention(self, target):
        self.check(target, ops.attention, sequence(), is_causal=True)

    @on_each(TPUS | LOWERED)
    def test_na1d(self, target):
        self.check(target, ops.na1d, sequence(), kernel_size=33)

    @on_each(TPUS | LOWERED)
    def test_na2d(self, target):
        self.check(target, ops.na2d, grid(61, 45), kernel_size=7, periodic=(False, True))

    @on_each(TPUS | LOWERED)
    def test_na3d(self, target):
        self.check(target, ops.na3d, grid(13, 9, 6), kernel_size=3)

    @on_each(TPUS | LOWERED)
    def test_one_row_a_shard(self, target):
        x = array((1, 7, 2, 64), (None, "x"), None)
        self.check(target, ops.attention, x)
        self.check(target, ops.na1d, x, kernel_size=3)
