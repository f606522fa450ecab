"""Hugging Face's Flax ViT runs unmodified, and stores no queries-by-keys matrix."""

import jax
import numpy as np
from absl.testing import absltest

import jshard
from jshard.testing.compare import with_gradients
from library_tests import cases
from tests.support import check, moved, normal, on, split


def compiled_for(patches):
    """The gradients for an image of ``patches`` x ``patches``, from shapes alone."""
    model = cases.vit(4 * patches)
    shape = jax.ShapeDtypeStruct((1, 3, 4 * patches, 4 * patches), np.float32)
    step = with_gradients(lambda image, weights: model(image, params=weights).logits)
    image = jshard.shard(shape, on(8, None, None, "x"))
    return jshard.jit(step, on_gather="raise").lower(image, model.params_shape_tree).compile()


class VitTest(absltest.TestCase):
    def test_values_and_gradients_with_lopsided_and_empty_shards(self):
        model = cases.vit(28, attention_probs_dropout_prob=0.1)

        def train(image, weights):
            options = {"train": True, "dropout_rng": jax.random.key(1)}
            return model(image, params=weights, output_hidden_states=True, **options).to_tuple()

        # The boundaries cut through patches.
        images = split(normal(2, 3, 28, 28), (5, 0, 22, 1), dim=2)
        check(train, images, cases.random_weights(model), tol=1e-4)

    def test_memory_is_linear_in_the_tokens(self):
        small, big = compiled_for(363), compiled_for(2 * 363)
        temp = small.memory_analysis().temp_size_in_bytes
        # At 131,770 tokens, a device's rows of one layer's matrix would take 17 GB.
        self.assertLess(temp, 200e6)
        self.assertLess(big.memory_analysis().temp_size_in_bytes, 4.1 * temp)
        self.assertNotIn("all-gather", moved(small))
