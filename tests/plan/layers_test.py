"""A deep net costs the compiler no more kernels than a shallow one, and its layers stay apart."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.testing import poison
from tests.support import check, compilations, normal, on, split


def conv(x, w):
    return lax.conv_general_dilated(x, w[None].repeat(3, 0), [1], "SAME", None, None, _NHC)


_NHC = ("NHC", "HIO", "NHC")


def dense(x, w):
    return x + jnp.tanh(x @ w) @ w


def residual(x, w):
    return jax.nn.relu(x + conv(x, w) * w[0])


def attention(x, w):
    return x + jax.nn.softmax(x @ w @ x.mT) @ x


def lowered(layer, depth):
    def loss(weights, x):
        for w in weights:
            x = layer(x, w)
        return jnp.sin(x).sum()

    x = jshard.shard(jax.ShapeDtypeStruct((1, 1003, 8), np.float32), on(8, None, "x"))
    return jshard.jit(jax.grad(loss)).lower([normal(8, 8)] * depth, x)


def largest_kernel(program):
    """The most arrays that one fused kernel reads."""
    operands = re.findall(r" fusion\((.*?)\), kind=kLoop", program.compile().as_text())
    return max(names.count("%") for names in operands)


class LayersTest(parameterized.TestCase):
    @parameterized.parameters(dense, residual)
    def test_no_kernel_reads_all_the_layers(self, layer):
        self.assertEqual(*(largest_kernel(lowered(layer, depth)) for depth in (8, 16)))

    def test_what_comes_from_thin_arrays_is_not_stored(self):
        def nearest(x, centres):
            apart = x[:, None] - centres
            squares = sum(apart[..., i] ** 2 for i in range(6))
            return squares.min(1), squares.argmin(1)

        x = jshard.shard(jax.ShapeDtypeStruct((8003, 6), np.float32), on(8, "x"))
        compiled = jshard.jit(nearest).lower(x, normal(512, 6)).compile()
        whole = jax.jit(nearest).lower(normal(8003, 6), normal(512, 6)).compile()
        ours, theirs = (c.memory_analysis().temp_size_in_bytes for c in (compiled, whole))
        self.assertLess(ours, theirs / 8 + 1001 * 512)

    def test_equal_layers_share_their_loops(self):
        few, many = (lowered(attention, depth).as_text() for depth in (3, 6))
        self.assertEqual(many.count("collective_permute"), few.count("collective_permute"))

    def test_equal_indices_are_computed_once(self):
        rows = np.random.default_rng(0).integers(-1003, 1003, 5000)

        def count(depth):
            with compilations() as seen:
                lowered(lambda x, w: x @ w + x[:, rows][:, :1003], depth)
            return len(seen)

        count(1)
        self.assertEqual(count(4), count(2))

    def test_layers_that_nearly_match_keep_their_differences(self):
        def fn(x):
            pairs = lambda: x @ x.T
            sums = [jax.nn.softmax(pairs() * scale) @ x for scale in (0.5, 2.0)]
            powers = [(pairs() ** n).sum(1) for n in (2, 3)]
            twice = [(a * jnp.sin(b)).sum(1) for a, b in [[pairs()] * 2, (pairs(), x @ -x.T)]]
            taken = [x[(jnp.arange(17) * k) % 17] for k in (3, 5)]
            written = [lax.dynamic_update_slice_in_dim(x, -x[:12], i, 0) for i in (1, 4)]
            return sums, powers, twice, taken, written

        check(fn, split(normal(17, 3)), grad=False)

    def test_values_and_gradients_of_long_chains(self):
        def fn(x, w):
            for layer in [residual] * 6 + [dense] * 3:
                x = layer(x, w)
            return x

        check(fn, split(normal(1, 531, 8), (200, 0, 330, 1), 1), normal(8, 8) / 5, tol=1e-4)

    @pytest.mark.slow
    def test_long_chains_and_shared_loops_on_two_mesh_axes(self):
        def fn(x, w):
            for layer in [residual] * 6 + [attention] * 2:
                x = layer(x, w)
            return x

        x = jshard.shard(normal(3, 531, 8) / 4, on((4, 2), "y", "x"), {1: (200, 0, 330, 1)})
        check(fn, poison(x), normal(8, 8) / 5, tol=1e-4)


if __name__ == "__main__":
    absltest.main()
