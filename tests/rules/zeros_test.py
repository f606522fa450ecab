"""Rows keep their bits as they travel, whatever their dtype and the sign of their zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.exchange import bits
from jshard.testing import poison
from tests.support import on, split, whole


def travels(x, i):
    """Each result is made of rows of ``x``, and most of them come from another device."""
    last = lax.scan(lambda _, row: (row, None), x[0], x)[0]
    in_step = lax.scan(lambda _, row: (lax.select(i[0] < 0, x[1], row), None), x[0], x)[0]
    square = jnp.broadcast_to(x[:, 0], (17, 17)) * jnp.ones_like(x[:, :1])
    picks = [jnp.diagonal(square), square] if x.dtype == np.float32 else []
    return x[4], lax.dynamic_index_in_dim(x, i[3]), x[i[:3]], x[i], last, in_step, picks


def assert_same_bits(actual, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (whole(actual), expected)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes(), (ours, theirs)


class ZerosTest(parameterized.TestCase):
    def test_rows_of_every_dtype_arrive_as_they_were(self):
        x = np.resize([-0.0, -0.0, np.inf, 0.0, -0.0, -1 / 3, -0.0], (17, 3))
        arrays = [x.astype(t) for t in (np.float32, np.float64, jnp.bfloat16, bool)]
        arrays += [np.conj(x.astype(np.complex128)), -(np.arange(51).reshape(17, 3) << 31)]
        fn = lambda xs, i: [travels(x, i) for x in xs]
        with jax.enable_x64():
            args = list(map(split, arrays)), split(np.arange(17)[::-1])
            assert_same_bits(jshard.jit(fn)(*args), jax.jit(fn)(*whole(args)))

    def test_sums_leave_a_negative_zero_that_nothing_changes(self):
        def fn(x, i, table):
            total = lax.scan(lambda c, row: (c + row, None), x[0], x)[0]
            square = x[:, :1] * (1 + x[:, 0])
            hit = square.at[jnp.arange(17), i].add(2.0)
            # Ones of both signs meet in row 0, and row 9 gets zeros.
            cancelling = table.at[i].add(jnp.zeros(17).at[0].set(1).at[16].set(-1))
            added = x.at[i].add(x - 1), table.at[i].add(1.0), cancelling
            return total, added, hit.max(1), hit.min(1)

        args = -np.zeros((17, 3), np.float32), np.arange(17) % 2 * 9, -np.zeros(12, np.float32)
        placed = [poison(jshard.shard(a, on((2, 2), axis))) for a, axis in zip(args, "xxy")]
        assert_same_bits(jshard.jit(fn)(*placed), jax.jit(fn)(*args))

    @pytest.mark.slow
    def test_a_float64_as_a_tpu_keeps_it(self):
        x = np.array(
            [-np.inf, -1 - 2**-40, -1, -1 + 2**-40, -0.0, 0, 3 - 2**-30, 3, np.inf, np.nan]
        )
        on_a_tpu = lambda *args, tpu, default: tpu(*args)
        self.enter_context(absltest.mock.patch.object(lax, "platform_dependent", on_a_tpu))
        with jax.enable_x64():
            keys, words = bits.in_total_order(jnp.array(x)), bits.to_words(jnp.array(x))
            self.assertTrue((keys[1:] > keys[:-1]).all())
            back = bits.from_total_order(keys, x.dtype), bits.from_words(words, x.dtype)
            assert_same_bits(back, (x, x))
            fn = lambda x: (x.sum(0), x.max(0), x.argmin(0), jnp.sort(x[:, 0]), x[4], x[1:] * 1j)
            x = np.random.default_rng(0).integers(-(2**40), 2**40, (17, 3)) / 64
            assert_same_bits(jshard.jit(fn)(split(x)), jax.jit(fn)(x))


if __name__ == "__main__":
    absltest.main()
