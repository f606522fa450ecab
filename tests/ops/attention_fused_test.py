"""The fused block kernels, as far as a CPU can check them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.experimental.pallas import tpu as pltpu

import jshard
from jshard.ops import attention
from tests.ops.attention_reference import build, compare, expected, inputs, using
from tests.support import assert_close, normal, split, whole, with_gradients


class PallasTest(parameterized.TestCase):
    def test_ring_in_tpu_interpret_mode(self):
        query, key, value = inputs(7, 10, batch=1, key_heads=1)
        args = split(query, (6, 1), 1), split(key, (1, 9), 1), split(value, (1, 9), 1)
        with pltpu.force_tpu_interpret_mode():
            compare(using(implementation="pallas", is_causal=True), *args)

    def test_many_tiles_with_every_kind_of_mask(self):
        use = using(
            implementation="pallas",
            bias=normal(2, 1, 700),
            mask=normal(601, 700) > -1,
            local_window_size=(150, 20),
            segment_ids=(np.arange(601) // 400, np.arange(700) // 450),
            key_value_seq_lengths=np.array([700, 130]),
            dropout_rate=0.2,
            dropout_rng=jax.random.key(0),
        )
        args = inputs(601, 700, key_heads=1)
        with pltpu.force_tpu_interpret_mode():
            compiled = build(with_gradients(functools.partial(use, attention)), *args, jit=jax.jit)
        assert_close(compiled(*args), expected(use, *args))


class CudnnTest(parameterized.TestCase):
    """JAX's own XLA attention stands in for cuDNN, so this checks only what surrounds the call."""

    def setUp(self):
        super().setUp()
        self.calls = []
        stock = jax.nn.dot_product_attention

        def stand_in(*args, implementation, **options):
            self.calls.append(options)
            self.assertEqual((implementation, args[0].shape[-1] % 8), ("cudnn", 0))
            wide = [x.astype(jnp.float32) for x in args]
            return [x.astype(args[0].dtype) for x in stock(*wide, **options)]

        self.enter_context(mock.patch.object(jax.nn, "dot_product_attention", stand_in))
        query, key, value = (x.astype(np.float16) for x in inputs(17, 13, heads=4, key_heads=2))
        self.args = split(query, dim=1), *(split(x, (1, 6, 0, 6), 1) for x in (key, value))

    @parameterized.parameters(
        ({"key_value_seq_lengths": np.array([0, 9])}, "key_value_seq_lengths"),
        ({"is_causal": True, "mask": normal(17, 13) > 0, "bias": normal(4, 1, 13)}, "mask"),
    )
    def test_values(self, options, passed):
        fn = with_gradients(functools.partial(attention, implementation="cudnn", **options))
        found = build(fn, *self.args, on_gather="allow")(*self.args)
        self.assertIn(passed, self.calls[0])
        widen = functools.partial(jax.tree.map, lambda x: x.astype(np.float32))
        assert_close(
            widen(whole(found)), expected(using(**options), *widen(whole(self.args))), 5e-3
        )

    def test_gathering_the_keys_is_not_silent(self):
        fn = functools.partial(attention, implementation="cudnn")
        with self.assertRaisesRegex(jshard.GatherError, "gathers dim 1"):
            jshard.jit(fn, on_gather="raise")(*self.args)
