import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest
from flax import nnx

import jshard
from jshard.testing import compare
from tests.ops.attention_reference import build
from tests.support import (
    assert_close,
    moved,
    normal,
    split,
    whole,
    with_gradients,
)

WIDTH, PATCH = 8, 2


class VisionTransformer(nnx.Module):
    def __init__(self, attention_fn, patches):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Conv(3, WIDTH, (PATCH, PATCH), PATCH, rngs=rngs)
        self.token = nnx.Param(normal(1, 1, WIDTH))
        self.positions = nnx.Param(normal(1, patches + 1, WIDTH))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2, WIDTH, attention_fn=attention_fn, decode=False, rngs=rngs
        )
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 3, rngs=rngs)

    def __call__(self, images):
        x = self.embed(images).reshape(images.shape[0], -1, WIDTH)
        token = jnp.broadcast_to(self.token[...], (images.shape[0], 1, WIDTH))
        x = jnp.concatenate([token, x], 1) + self.positions[...]
        x += self.attention(self.norm(x))
        x += nnx.gelu(self.mlp(x))
        return self.head(x[:, 0] + x.mean(1))


class AttentionFnTest(absltest.TestCase):
    @pytest.mark.slow
    def test_vision_transformer_trains_as_on_one_device(self):
        images, labels = normal(2, 14, 6, 3), np.array([0, 2])

        def train(attention_fn, images, **options):
            graph, params = nnx.split(VisionTransformer(attention_fn, patches=21))

            def loss(params, images):
                logits = nnx.merge(graph, params)(images)
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

            def step(params, images):
                value, gradients = jax.value_and_grad(loss)(params, images)
                return value, jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients)

            compiled, losses = build(step, params, images, **options), []
            for _ in range(3):
                value, params = compiled(params, images)
                params = whole(params)
                losses.append(value)
            return (losses, jax.tree.leaves(params)), moved(compiled)

        sharded = split(images, (5, 0, 6, 3), 1)
        found, traffic = train(jshard.nn.attention_fn, sharded, on_gather="raise")
        stock = lambda images: train(nnx.dot_product_attention, images, jit=jax.jit)[0]
        # The keys' bias learns only rounding error.
        again = lambda seed: stock(compare.nudged(images, seed))
        compare.assert_close(found, stock(images), 1e-5, again=again)
        self.assertLess(found[0][-1], found[0][0])
        self.assertNotIn("all-gather", traffic)

    @pytest.mark.slow
    def test_linen_with_mask_bias_and_dropout(self):
        def apply(attention_fn, params, x, bias):
            layer = flax.linen.MultiHeadDotProductAttention(
                2, dropout_rate=0.25, attention_fn=functools.partial(attention_fn, bias=bias)
            )
            mask = flax.linen.make_causal_mask(x[..., 0])
            return layer.apply(
                params, x, mask=mask, deterministic=False, dropout_rng=jax.random.key(3)
            )

        x, bias = normal(2, 17, WIDTH), normal(2, 17, 17)
        shapes = jax.eval_shape(flax.linen.MultiHeadAttention(2).init, jax.random.key(0), x)
        params = jax.tree.map(lambda p: normal(*p.shape) / 3, shapes)
        ours, theirs = (
            with_gradients(functools.partial(apply, f))
            for f in (jshard.nn.attention_fn, flax.linen.dot_product_attention)
        )
        args = params, split(x, dim=1), bias
        found = build(ours, *args, on_gather="raise")(*args)
        expected = build(theirs, params, x, bias, jit=jax.jit)
        # The gradient of the keys' bias is only rounding error.
        again = lambda seed: expected(*compare.nudged((params, x, bias), seed))
        compare.assert_close(found, expected(params, x, bias), 1e-5, again=again)

    def test_drops_the_weights_that_flax_does_under_x64(self):
        x = normal(5, 2, 4)
        with jax.enable_x64():
            ours, theirs = (
                jax.jit(functools.partial(f, dropout_rate=0.3))(
                    x, x, x, dropout_rng=jax.random.key(1)
                )
                for f in (jshard.nn.attention_fn, nnx.dot_product_attention)
            )
        assert_close(ours, theirs)

    def test_promotes_dtypes_and_ignores_dropout_when_deterministic(self):
        x = normal(5, 2, 4)
        fn = functools.partial(jshard.nn.attention_fn, dropout_rate=0.5, deterministic=True)
        self.assertEqual(jax.eval_shape(fn, x.astype(jnp.bfloat16), x, x).dtype, jnp.float32)
        narrow = functools.partial(fn, dtype=jnp.bfloat16)
        self.assertEqual(jax.eval_shape(narrow, x, x, x).dtype, jnp.bfloat16)

    def test_refuses_what_needs_the_weights(self):
        x = normal(5, 2, 4)
        with self.assertRaisesRegex(ValueError, "sow_weights=False"):
            jshard.nn.attention_fn(x, x, x, module=nnx.Module())
        with self.assertRaisesRegex(ValueError, "own matrix products"):
            jshard.nn.attention_fn(x, x, x, qk_attn_weights_einsum=jnp.einsum)
