import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.report import hlo
from tests.support import assert_close, check, normal, on, poison, split, traffic, whole


class ScansTest(absltest.TestCase):
    def test_cumsum_uses_the_true_boundaries(self):
        self.assertEqual(
            split(np.arange(1, 8), (2, 5)).cumsum().tolist(), [1, 3, 6, 10, 15, 21, 28]
        )

    def test_family(self):
        scans = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp
        x = split(normal(17, 3), (0, 5, 0, 9, 3))
        check(
            lambda x: [f(x, 0, reverse) for f in scans for reverse in (False, True)], x, grad=False
        )
        check(lambda x: (x.cumsum(0), x.cumprod(0)), split(normal(6), (1, 0, 5)))

    def test_searches_take_the_first_of_equals(self):
        def fn(x):
            best = [lax.top_k(y, k, axis=0) for y, k in ((x, 12), (x, 1), (x.astype(np.int8), 17))]
            return x.argmax(0), x.argmin(), (x > 0).argmax(0), best

        x = normal(17, 4).round()
        x[:, 2], x[7:, 3] = -np.inf, np.nan
        check(fn, split(x), grad=False, tol=0)

    def test_top_k_gradient(self):
        check(lambda x: lax.top_k(x, 3), split(normal(2, 17), dim=1))

    def test_reduce_with_any_function(self):
        check(lambda x: lax.reduce(x, 0.0, jnp.hypot, (0,)), split(normal(17, 3)), grad=False)


class WholeDimsTest(parameterized.TestCase):
    def test_ffts(self):
        def fn(x):
            filtered = jnp.fft.irfft2(jnp.fft.rfft2(x)[:, :4], x.shape)
            return filtered, jnp.fft.rfft(x, axis=0), jnp.fft.ifft(x, 20, axis=0)

        check(fn, split(normal(17, 12)))

    def test_fft_along_an_unsharded_dim_moves_nothing(self):
        self.assertEqual(traffic(jnp.fft.fft, split(normal(17, 8))), {})

    def test_odd_axis_of_a_real_fft_stays_sharded(self):
        for spec in (("x", "y"), (None, "x", "y")):
            x = poison(jshard.shard(normal(16, 16, 16), on((2, 2), *spec)))
            out = check(jnp.fft.rfftn, x, grad=False)
            self.assertEqual((out.shape, out.sharding), ((16, 16, 9), x.sharding))

    def test_sort(self):
        x = split(normal(17, 6))
        out = check(lambda x: (jnp.sort(x, 0), jnp.argsort(x, 0), jnp.median(x, 0)), x)
        self.assertEqual(out[0].layout, x.layout)

    @parameterized.parameters((5, 0, 9, 3), (100, 0, 200, 60))
    def test_fft_along_the_only_dim(self, *sizes):
        def fn(x):
            return jnp.fft.irfft(jnp.fft.rfft(x) ** 2, len(x)), jnp.fft.ifft(x * (1 + 1j))

        check(fn, split(normal(sum(sizes)), sizes), grad=sum(sizes) > 17)

    def test_a_long_fft_of_prime_length_keeps_its_precision(self):
        x = normal(100_003)
        out = check(jnp.fft.fft, jshard.shard(x, on(8, "x")), grad=False)
        exact = np.fft.fft(x.astype(float))
        self.assertLess(np.linalg.norm(np.asarray(out) - exact) / np.linalg.norm(exact), 2e-6)

    def test_a_filter_in_two_dims_takes_two_all_to_alls(self):
        fn = jshard.jit(lambda x, k: jnp.fft.irfft2(jnp.fft.rfft2(x) * k), on_gather="raise")
        text = fn.lower(split(normal(17, 16)), normal(17, 9)).compile().as_text()
        self.assertEqual([c.kind for c in hlo.collectives(text)], ["all-to-all"] * 2)

    def test_tall_matrices_have_the_factors_of_one_device(self):
        def fn(a, b):
            pivoted = lax.linalg.qr(a, pivoting=True, full_matrices=False)[:2]
            return pivoted, jnp.linalg.svd(a.T, full_matrices=False), jnp.linalg.lstsq(a, b)[:2]

        sizes = (2, 0, 30, 1, 7)
        check(fn, split(normal(40, 4), sizes), split(normal(40), sizes), tol=1e-4)

    def test_the_q_of_a_singular_matrix_is_orthonormal(self):
        a = normal(17, 2) @ (normal(2, 5) + 1j)
        q, r = whole(jshard.jit(jnp.linalg.qr, on_gather="raise")(split(a, (6, 0, 1, 8, 2))))
        assert_close((q.conj().T @ q, q @ r), (np.eye(5, dtype=q.dtype), a))

    def test_batched_linear_algebra(self):
        def fn(a, b):
            square = a @ a.mT + jnp.eye(3)
            solved = jnp.linalg.solve(square, b[..., None])
            return solved, jnp.linalg.eigvalsh(square), jnp.linalg.cholesky(square)

        check(fn, split(normal(17, 3, 3)), split(normal(17, 3)), tol=1e-4)
