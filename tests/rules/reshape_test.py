"""Reshapes that merge sharded dims, alone and as a Swin transformer uses them."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jshard
from benchmarks import swin, training
from jshard.testing import poison
from tests.support import assert_close, check, moved, normal, on, split, traffic

SMALL = swin.Config(channels=8, width=8, heads=2, depth=1, patch=1, window=(2, 4))


class MergeTest(parameterized.TestCase):
    @parameterized.parameters(((2, 4), False), ((1, 8), True))
    def test_merging_a_batch_axis_with_a_domain_axis(self, mesh, auto):
        shapes = [(2, 4, 2), (2, 19, 5, 3), (19, 8, 5, 3)]
        arrays = [np.arange(math.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes]

        def reshapes(a, b, c):
            return (
                a.reshape(-1).reshape(2, -1),
                b.reshape(-1, 3).reshape(2, -1, 3),
                c.reshape(-1, 3).reshape(19, -1, 3),
                c.reshape(-1, 3).reshape(4, -1, 3),
            )

        check(reshapes, *(poison(jshard.shard(x, on(mesh, "x", "y", auto=auto))) for x in arrays))

    def test_a_few_points_of_a_merged_dim_leave_its_rows_in_place(self):
        def few(x, i):
            flat, known = x.reshape(-1, 2), np.array([0, 613, 613, 1199])
            written = flat.at[i].set(flat[known] * 2), flat.at[known].max(1.0, mode="drop")
            found = flat.at[i].get(mode="fill", fill_value=7), jax.lax.top_k(x.ravel().round(), 3)
            return found, [y.reshape(x.shape) for y in written]

        x = poison(jshard.shard(normal(40, 30, 2), on((4, 2), "x", "y"), {0: (9, 0, 30, 1)}))
        i = np.array([-1, 1200, 270, 270])
        check(few, x, i)
        check(few, x, poison(jshard.shard(i, on((4, 2), "y"), (1, 3))))
        self.assertLess(sum(traffic(few, x, i).values()), x.nbytes / 16)

    @parameterized.parameters(3, 40)
    def test_slices_pads_and_joins_read_a_merged_dim_where_it_lies(self, batch):
        def cuts(x, y):
            flat = lambda: (x * x).reshape(-1, 2)
            rolled = jnp.concatenate([(z := flat())[-7:], y, z[:-7]])
            return flat()[31:-9, 1:], jax.lax.pad(flat(), 3.0, ((-4, 50, 0), (0, 1, 0))), rolled

        for spec, sizes in [((None, "x"), {1: (9, 0, 7, 1)}), (("y", "x"), {0: (batch - 1, 1)})]:
            x = poison(jshard.shard(normal(batch, 17, 2), on((4, 2), *spec), sizes))
            check(cuts, x, normal(5, 2))
        gradient = jax.grad(lambda x: (x * x).reshape(-1, 2)[31:-9].std())
        self.assertEqual(jshard.jit(gradient).eval_shape(x).layout, x.layout)

    def test_a_slice_of_a_merged_dim_moves_only_its_own_rows(self):
        x = jshard.shard(jax.ShapeDtypeStruct((100, 20_001), np.float32), on(4, None, "x"))
        self.assertLess(sum(traffic(lambda x: x.ravel()[:5], x).values()), 100)
        joined = jshard.jit(lambda x: jnp.concatenate([x.ravel(), x.ravel()])).lower(x).compile()
        self.assertLess(joined.memory_analysis().temp_size_in_bytes, 0.5 * x.nbytes / 4)

    def test_a_pad_of_a_merged_dim_under_x64(self):
        with jax.enable_x64():
            check(lambda x: jnp.pad(x.ravel(), (2, 3)), split(normal(20, 17), dim=1))

    def test_work_along_other_dims_leaves_a_merged_dim_in_place(self):
        def fn(x):
            y = x.reshape(-1, 4, 4)
            solved = jnp.linalg.solve(y.mT @ y + jnp.eye(4), y), jnp.linalg.qr(y)[1]
            others = jnp.fft.fft(y, axis=1).real, y.cumsum(1)
            return [z.reshape(x.shape) for z in (*solved, *others)]

        x = poison(jshard.shard(normal(3, 7, 16), on((2, 4), "x", "y"), {1: (2, 0, 4, 1)}))
        check(fn, x, tol=1e-4)
        self.assertEqual(traffic(fn, x), {})

    def test_the_gradient_of_many_points_of_a_merged_dim(self):
        x = poison(jshard.shard(normal(7, 5, 2), on((4, 2), "x", "y")))
        check(lambda x, i: (x.reshape(-1, 2)[i], x.ravel()[np.arange(9) * 7]), x, np.arange(9) * 3)

    def test_a_pairwise_product_over_a_merged_dim(self):
        def attend(x):
            x = x.reshape(len(x), -1)
            return jax.numpy.sin(x @ x.T / 8) @ x

        check(attend, poison(jshard.shard(normal(7, 3, 5), on((2, 4), "x", None, "y"))))

    def test_a_mesh_axis_of_size_one_beside_split_weights(self):
        x = jshard.shard(normal(3, 8), on((1, 8), "x", auto=True))
        w = jax.device_put(normal(8, 8), on((1, 8), ("x", "y"), auto=True))
        check(lambda w, x: ((x @ w)[1] @ w, jshard.unshard(x @ w)), w, x, gathers=True)


def block(rngs, config=SMALL):
    return swin.Block(config, config.width, shifted=True, rngs=rngs)


def unet(rngs):
    return swin.UNet(SMALL, rngs)


def step_and_weights(build):
    apply, weights = training.functional(build)
    loss = lambda weights, x: ((apply(weights, x) - x[..., ::-1]) ** 2).mean()
    return jax.value_and_grad(loss, (0, 1)), weights


@functools.cache
def on_one_device(build):
    (step, weights), x = step_and_weights(build), normal(2, 19, 12, 8)
    return step, weights, x, jax.jit(step)(weights, x)


class SwinTest(parameterized.TestCase):
    def assert_matches(self, build, mesh, fsdp, auto):
        step, weights, x, expected = on_one_device(build)
        axes = ("x", "y", "z")[: len(mesh)]
        x = poison(jshard.shard(x, on(mesh, *axes, auto=auto)))
        place = lambda w: on(mesh, axes if fsdp and len(w) % 8 == 0 else None, auto=auto)
        weights = jax.device_put(weights, jax.tree.map(place, weights))
        step = jshard.jit(step, on_gather="raise")
        compiled = step.lower(weights, x).compile()
        assert_close(compiled(weights, x), expected, 1e-4)
        if not fsdp:
            self.assertNotIn("all-gather", moved(compiled))

    @parameterized.parameters(((2, 4), False, False), ((1, 8), True, True))
    def test_a_shifted_block(self, mesh, fsdp, auto):
        self.assert_matches(block, mesh, fsdp, auto)

    def test_a_shifted_block_and_its_gradient_move_only_halos(self):
        shape = jax.ShapeDtypeStruct((2, 181, 360, 192), np.float32)
        step, weights = step_and_weights(functools.partial(block, config=swin.Config()))
        bytes_ = traffic(step, weights, jshard.shard(shape, on((2, 4), "x", "y")))
        self.assertLess(sum(bytes_.values()), 10 * 2**20)

    @parameterized.product(mesh=[(2, 4), (1, 8), (2, 2, 2)], fsdp=[False, True])
    @pytest.mark.slow
    def test_a_unet(self, mesh, fsdp):
        self.assert_matches(unet, mesh, fsdp, auto=fsdp)
