"""The Pallas block kernels in TPU interpret mode, which also checks their use of memory."""

import functools

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental.pallas import tpu as pltpu

from jshard.ops import attention
from tests.ops.attention_reference import build, compare, expected, inputs, using
from tests.support import assert_close, normal, split, with_gradients


class PallasTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_ring_in_tpu_interpret_mode(self):
        query, key, value = inputs(7, 10, batch=1, key_heads=1)
        args = split(query, (6, 1), 1), split(key, (1, 9), 1), split(value, (1, 9), 1)
        with pltpu.force_tpu_interpret_mode():
            compare(using(implementation="pallas", is_causal=True), *args)

    @pytest.mark.slow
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
