"""Moving points along a space-filling curve, and back."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jshard
from jshard.ops import reorder, restore_order
from tests.support import assert_close, check, normal, on, split


class CurveTest(absltest.TestCase):
    def test_the_curve_goes_from_each_site_of_a_grid_to_a_neighbour(self):
        for side, dims in (16, 2), (8, 3):
            sites = np.random.default_rng(0).permutation(
                np.indices([side] * dims).reshape(dims, -1).T
            )
            # The second word of a place orders a grid that a far corner has shrunk.
            for far in side, side * 2 ** min(32 // dims, 12):
                points = np.float32([*(sites + 0.5), [0] * dims, [far] * dims, [np.nan] * dims])
                order = np.asarray(reorder(points)[2])
                self.assertEqual(order[-1], len(points) - 1)
                steps = np.diff(sites[order[order < len(sites)]], axis=0)
                np.testing.assert_array_equal(abs(steps).sum(1), 1)

    def test_values_gradients_and_the_inverse(self):
        def fn(points, mass):
            moved, features, order = reorder(points, {"mass": mass}, box=[1, np.inf])
            return moved * features["mass"][:, None], restore_order(moved, order), order

        points = normal(17, 2)
        points[3] = points[11]
        points, mass = split(points), split(normal(17))
        moved, back, _ = check(fn, points, mass)
        self.assertEqual(moved.layout, points.layout)
        assert_close(back, points, 0)

    def test_run_time_sizes(self):
        points, sizes = normal(17, 2), jshard.Dynamic("points", 9, (5, 0, 9, 3))
        assert_close(reorder(jshard.shard(points, on(4, "x"), sizes)), jax.jit(reorder)(points))

    def test_bad_input_is_named(self):
        with self.assertRaisesRegex(ValueError, r"features\['mass'\] has shape \(3,\).* 4 points"):
            reorder(jnp.ones((4, 2)), {"mass": jnp.ones(3)})
        with self.assertRaisesRegex(ValueError, r"float32\[4\].*\[n, dims\]"):
            reorder(jnp.ones(4))


if __name__ == "__main__":
    absltest.main()
