"""The neighborhood attention layer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from flax import nnx

import jshard
from jshard.nn import NeighborhoodAttention
from jshard.testing import compare
from tests import support
from tests.support import normal


class Transformer(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Linear(3, 16, rngs=rngs)
        self.norm = nnx.LayerNorm(16, rngs=rngs)
        self.attention = NeighborhoodAttention(
            4, 16, (5, 3), dilation=(1, 2), periodic=(False, True), num_kv_heads=2, rngs=rngs
        )
        self.registers = nnx.Param(jnp.asarray(normal(1, 2, 16)))
        self.head = nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, x, sea):
        x = self.embed(x)
        x += self.attention(self.norm(x), key_mask=sea, context=self.registers[...])
        return self.head(nnx.gelu(x))


def train_step(model, optimizer, x, sea):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x, sea) - x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


class NeighborhoodAttentionTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_a_transformer_trains_equal_to_one_device(self):
        x, sea = normal(2, 17, 9, 3), normal(17, 9) > -0.5
        sizes = {1: support.LOPSIDED, 2: (2, 7)}
        sharded = support.poison(jshard.shard(x, support.on((4, 2), None, "x", "y"), sizes))
        model = Transformer()
        state = model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        on_mesh = jax.device_put(state, support.on((4, 2)))

        def train(step, state, x):
            return [step(*state, x, sea) for _ in range(3)], nnx.state(state[0])

        step = jshard.nn.jit(train_step, on_gather="raise")
        losses, weights = train(step, on_mesh, sharded)
        whole_step = nnx.jit(train_step)
        stock = lambda x: train(whole_step, nnx.clone(state), x)
        # The keys' bias learns only rounding error.
        again = lambda seed: stock(compare.nudged(x, seed))
        compare.assert_close((losses, weights), stock(x), 1e-5, again=again)
        self.assertLess(losses[2], losses[0])
        moved = support.moved(step.lower(*on_mesh, sharded, sea).compile())
        self.assertEqual(moved.keys(), {"collective-permute", "all-reduce"})

    def test_a_window_over_everything_equals_the_stock_layer_with_the_same_weights(self):
        x = normal(2, 6, 8)
        stock = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=nnx.Rngs(0))
        layer = NeighborhoodAttention(2, 8, kernel_size=6, rngs=nnx.Rngs(1))
        nnx.update(layer, nnx.state(stock, nnx.Param))
        support.assert_close(*jax.jit(lambda: (layer(x), stock(x)))())

    @parameterized.parameters(
        ({"num_heads": 3}, "num_heads is 3"),
        ({"num_kv_heads": 3}, "num_kv_heads is 3"),
        ({"stride": (1, 4)}, "dim 1, stride is 4"),
        ({"implementation": "triton"}, "unknown implementation"),
    )
    def test_bad_arguments_raise_at_construction(self, changes, message):
        arguments = {"num_heads": 2, "in_features": 8, "kernel_size": 3} | changes
        with self.assertRaisesRegex(ValueError, message):
            NeighborhoodAttention(**arguments, rngs=nnx.Rngs(0))

    def test_input_without_a_batch_dim(self):
        layer = NeighborhoodAttention(2, 8, 3, rngs=nnx.Rngs(0))
        with self.assertRaisesRegex(ValueError, r"\[batch, \*spatial, features\]"):
            layer(np.ones((5, 8)))
