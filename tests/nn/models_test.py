"""Stock flax models train on lopsided shards as they do on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest
from flax import linen, nnx
from jax import lax

import jshard
from tests.support import (
    LOPSIDED,
    assert_close,
    check,
    compilations,
    moved,
    normal,
    on,
    poison,
    split,
    whole,
)


class MLP(nnx.Sequential):
    def __init__(self, rngs):
        super().__init__(
            nnx.Linear(3, 16, use_bias=False, rngs=rngs),
            nnx.BatchNorm(16, rngs=rngs),
            nnx.gelu,
            nnx.Dropout(0.3, rngs=rngs),
            nnx.LayerNorm(16, rngs=rngs),
            nnx.Linear(16, 3, rngs=rngs),
        )


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(3, 4, (3, 3), padding="CIRCULAR", rngs=rngs)
        self.norm = nnx.GroupNorm(4, num_groups=2, rngs=rngs)
        self.down = nnx.Conv(4, 4, (4, 4), strides=2, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (5, 5), strides=4, rngs=rngs)
        self.last = nnx.Conv(8, 3, (1, 1), rngs=rngs)

    def __call__(self, x):
        skip = nnx.silu(self.norm(self.first(x)))
        low = nnx.max_pool(self.down(skip), (2, 2), (2, 2))
        return self.last(jnp.concatenate([self.up(low), skip], -1))


class LinenUNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        skip = linen.GroupNorm(2)(linen.Conv(4, (3, 3), padding="REFLECT")(x))
        low = linen.Conv(4, (3, 3), strides=2, padding="CIRCULAR")(linen.gelu(skip))
        low = linen.avg_pool(low, (3, 3), (2, 2), "SAME", count_include_pad=False)
        low = jax.image.resize(low, (len(x), 10, 4, 4), "nearest")
        return linen.Dense(3)(
            linen.ConvTranspose(4, (3, 3), (2, 2), padding="CIRCULAR")(low) + skip
        )


class FourierOperator(nnx.Module):
    def __init__(self, rngs):
        self.lift, self.project = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
        self.modes = nnx.Param(rngs.normal((2, 2, 3, 3, 4, 4)) / 4)

    def __call__(self, x):
        h, weights = self.lift(x), lax.complex(*self.modes[...])
        spectrum = jnp.fft.rfft2(h, axes=(1, 2))
        mixed = jnp.zeros_like(spectrum)
        for rows, w in zip((slice(3), slice(-3, None)), weights):
            mixed = mixed.at[:, rows, :3].set(
                jnp.einsum("bxyi,xyio->bxyo", spectrum[:, rows, :3], w)
            )
        return self.project(nnx.gelu(h + jnp.fft.irfft2(mixed, x.shape[1:3], (1, 2))))


class Transolver(nnx.Module):
    """Points are softly assigned to a few slices, which attend to each other."""

    def __init__(self, rngs):
        self.lift, self.project = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.norm, self.assign = nnx.LayerNorm(8, rngs=rngs), nnx.Linear(4, 5, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(1, 4, use_bias=False, decode=False, rngs=rngs)

    def __call__(self, x):
        h = self.lift(x)
        heads = self.norm(h).reshape(*h.shape[:2], 2, 4).transpose(0, 2, 1, 3)
        weights = nnx.softmax(self.assign(heads))
        slices = jnp.einsum("bhnc,bhng->bhgc", heads, weights) / (weights.sum(2)[..., None] + 1e-5)
        spread = jnp.einsum("bhgc,bhng->bnhc", self.attend(slices), weights)
        return self.project(h + spread.reshape(h.shape))


def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda m: ((m(x) - jnp.sin(x)) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def new(model_class):
    def build():
        model = model_class(nnx.Rngs(params=0, dropout=1, default=2))
        return model, nnx.Optimizer(model, optax.adam(1e-2, eps=1e-4), wrt=nnx.Param)

    return nnx.jit(build)()


def arrays(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


def field():
    return split(normal(2, 20, 8, 3), (7, 0, 12, 1), dim=1)


class ModelsTest(absltest.TestCase):
    def assert_trains_alike(self, model_class, x):
        ours, step = new(model_class), jshard.nn.jit(train_step, on_gather="raise")
        theirs, reference = nnx.clone(ours), nnx.jit(train_step)
        everywhere = jax.NamedSharding(x.layout.mesh, jax.P())
        nnx.update(ours, jax.device_put(nnx.state(ours), everywhere))
        self.assertNotIn("all-gather", moved(step.lower(*ours, x).compile()))
        for _ in range(3):
            assert_close(step(*ours, x), reference(*theirs, whole(x)))
        assert_close(arrays(ours), arrays(theirs), 1e-4)

    def test_mlp(self):
        self.assert_trains_alike(MLP, split(normal(17, 3)))

    @pytest.mark.slow
    def test_unet(self):
        self.assert_trains_alike(UNet, field())

    @pytest.mark.slow
    def test_fourier_neural_operator(self):
        self.assert_trains_alike(FourierOperator, field())

    @pytest.mark.slow
    def test_transolver(self):
        self.assert_trains_alike(Transolver, split(normal(2, 17, 3), dim=1))

    @pytest.mark.slow
    def test_linen_unet_on_two_mesh_axes(self):
        def train(params, x):
            def step(params, _):
                gradients = jax.grad(lambda p: (LinenUNet().apply(p, x) ** 2).mean())(params)
                return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), None

            return lax.scan(step, params, length=3)[0]

        sizes = {1: (7, 0, 12, 1), 2: (5, 3)}
        x = poison(jshard.shard(normal(2, 20, 8, 3), on((4, 2), None, "x", "y"), sizes))
        check(train, jax.jit(LinenUNet().init)(jax.random.key(0), whole(x)), x, grad=False)

    def test_wave_solver_through_50_steps(self):
        def solve(u, speed):
            def step(state, _):
                old, u = state
                curvature = (
                    u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
                )
                new = (
                    (2 * u - old)
                    .at[1:-1, 1:-1]
                    .add(0.2 * nnx.sigmoid(speed[1:-1, 1:-1]) * curvature)
                )
                return (u, new.at[0].set(0)), new[8, 3]

            return lax.scan(step, (u, u), length=50)

        check(solve, split(normal(17, 6)), split(normal(17, 6, seed=1)), tol=1e-4)

    def test_group_norm_statistics_in_bfloat16(self):
        x = (normal(2, 257, 256) + np.linspace(0, 8, 257)[:, None]).astype(jnp.bfloat16)
        norm = nnx.GroupNorm(256, num_groups=32, rngs=nnx.Rngs(0))
        check(lambda x: norm(x), split(x, (129, 128), dim=1), grad=False, tol=1e-4)

    @pytest.mark.slow
    def test_transolver_over_30_samples_compiles_once(self):
        ours, step = new(Transolver), jshard.nn.jit(train_step, on_gather="raise")
        theirs = nnx.clone(ours)
        # Ten lengths, each split in three ways, since the reference compiles for every length.
        random = np.random.default_rng(0)
        sizes = [random.multinomial(n, random.dirichlet([0.7] * 4)) for n in [*range(4, 34, 3)] * 3]
        self.assertLen(set(map(tuple, sizes)), 30)
        self.assertIn(0, np.concatenate(sizes))
        samples = [
            poison(
                jshard.shard(
                    normal(1, sum(s), 3), on(4, None, "x"), jshard.Dynamic("points", 32, s)
                )
            )
            for s in sizes
        ]
        with compilations() as seen:
            losses = [step(*ours, x) for x in samples]
        self.assertLen([name for name in seen if "train_step" in name], 1)
        reference = nnx.jit(train_step)
        assert_close(losses, [reference(*theirs, whole(x)) for x in samples], 1e-4)
        assert_close(arrays(ours), arrays(theirs), 1e-4)


class StatefulJitTest(absltest.TestCase):
    def test_plain_jit_refuses_to_lose_an_update(self):
        norm, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), split(normal(17, 3))
        with self.assertRaisesRegex(ValueError, "`norm`.*jshard.nn.jit"):
            jshard.jit(lambda norm, x: norm(x))(norm, x)

    def test_shared_and_new_variables_and_sharded_state(self):
        class Tracker(nnx.Module):
            def __init__(self, total):
                self.total = total

        @jshard.nn.jit(static_argnames="scale")
        def track(first, second, x, scale):
            first.total[...] += x
            second.total[...] *= scale
            first.seen = nnx.Variable(x.sum())
            return second

        x = split(np.arange(17, dtype=np.float32))
        total = nnx.Variable(jshard.shard(np.ones(17), on(4, "x"), LOPSIDED))
        first, second = Tracker(total), Tracker(total)
        self.assertIs(track(first, second, x, scale=2), second)
        assert_close(total.get_value(), 2 * whole(x) + 2)
        self.assertEqual(first.seen[...], 136)
