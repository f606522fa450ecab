"""Against shapes with a closed form. `library_tests/geometry_test.py` compares with libigl."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jshard
from jshard.ops import farthest_points, signed_distance
from jshard.testing import poison
from tests.support import assert_close, moved, normal, on, split, whole


def cube(cuts):
    """The surface of ``[-1, 1]^3`` with each side cut in squares, facing outward."""
    line = np.linspace(-1, 1, cuts + 1)
    side = np.stack(np.meshgrid(line, line, 1, indexing="ij"), -1).reshape(-1, 3)
    first = np.arange(len(side)).reshape(cuts + 1, -1)[:-1, :-1].reshape(-1, 1)
    faces = np.concatenate([first + [0, cuts + 1, cuts + 2], first + [0, cuts + 2, 1]])
    sides = [np.roll(side * [1, s, s], r, 1) for r, s in itertools.product(range(3), (1, -1))]
    faces = np.concatenate([faces + i * len(side) for i in range(6)])
    return np.float32(np.concatenate(sides)), np.int32(faces)


def to_cube(points, size=1):
    """The signed distance to ``[-size, size]^3``."""
    beyond = abs(points) - size
    outside = beyond.max(-1) > 0
    apart = jnp.where(outside[..., None], jnp.maximum(beyond, 0), 1)
    return jnp.where(outside, jnp.linalg.norm(apart, axis=-1), beyond.max(-1))


def dynamic(x, name, capacity, sizes=None):
    return poison(jshard.shard(x, on(4, "x"), jshard.Dynamic(name, capacity, sizes)))


class SignedDistanceTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_a_cube_of_any_size_with_holes_and_degenerate_faces(self):
        vertices, faces = cube(12)
        points = normal(200, 3)
        points[:20, 2], points[20:30], points[30] = 1, vertices[::100][:10], np.nan
        expected = np.asarray(jax.jit(to_cube)(points))
        # Faces that are a point, a line, left out, or at a vertex that is not finite.
        extra = [[5, 5, 5], [0, 1, 1], [0, 1, 2], [-1, 7, 900], [0, 500, len(vertices)]]
        vertices = np.concatenate([vertices, np.float32([[np.inf, 0, 0]])])
        faces = np.concatenate([np.int32(extra), faces])
        search = jshard.jit(signed_distance, on_gather="raise")

        def run(points, faces, scale=1.0, sizes=None):
            found = search(
                dynamic(points * np.float32(scale), "points", 120, (79, 0, 120, 1)),
                dynamic(vertices * np.float32(scale), "vertices", 300),
                dynamic(faces, "faces", 900, sizes),
            )
            return [x / scale for x in whole(found)]

        for scale, sizes in [(1, None), (1e-10, (900, 0, 1, 832)), (1e8, None)]:
            distances, closest = run(points, faces, scale, sizes)
            np.testing.assert_allclose(distances, expected, atol=1e-6)
            np.testing.assert_allclose(np.delete(to_cube(closest), 30), 0, atol=1e-6)
            apart = np.linalg.norm(points - closest, axis=1)
            np.testing.assert_allclose(apart, abs(expected), atol=1e-6)
        np.testing.assert_allclose(run(points, faces[:, ::-1])[0], expected, atol=1e-6)
        clear = abs(expected) > 0.05
        with_holes = run(points, np.delete(faces, np.s_[::40], 0))[0]
        np.testing.assert_array_equal(with_holes[clear] < 0, expected[clear] < 0)
        distances, closest = run(points, faces[:0])
        self.assertTrue((np.delete(distances, 30) == np.inf).all() and np.isnan(closest).all())

    @pytest.mark.slow
    def test_derivatives_on_a_grid_of_points_under_vmap(self):
        vertices, faces = cube(1)
        points = normal(17, 2, 3)
        points[0] = [0.25, 0.5, 1], [-1, 0.5, -0.25]

        def derivatives(distance):
            def loss(points, sizes):
                return jnp.sin(jax.vmap(distance, (None, 0))(points, sizes)).sum()

            gradient = jax.value_and_grad(loss, (0, 1))
            return lambda *args: jax.jvp(gradient, args, jax.tree.map(jnp.cos, args))

        ours = derivatives(lambda x, size: signed_distance(x, vertices * size, faces)[0])
        sizes = np.float32([1, 0.4])
        found = jshard.jit(ours, on_gather="raise")(split(points), sizes)
        assert_close(found, jax.jit(derivatives(to_cube))(points, sizes), 1e-4)

    @parameterized.parameters(
        (normal(5, 2), [[0, 1, 2]], ValueError, r"points of shape \(5, 2\)"),
        (normal(5, 3), [[0, 1, 2, 3]], ValueError, "Cut other polygons"),
        (normal(5, 3), [[2, 3, 4]], ValueError, "the id 4, but there are 4 vertices"),
        (normal(5, 3), [[0.0, 1, 2]], TypeError, "integer faces"),
    )
    def test_bad_input(self, points, faces, kind, message):
        with self.assertRaisesRegex(kind, message):
            signed_distance(points, normal(4, 3), faces)


def greedily(points, count, start=0):
    left = [i for i in range(len(points)) if np.isfinite(points[i]).all()]
    chosen = []
    while left and len(chosen) < count:
        gaps = ((points[left, None] - points[chosen]) ** 2).sum(-1).min(1, initial=np.inf)
        chosen.append(left.pop(left.index(start) if start in left else gaps.argmax()))
    return chosen + [-1] * (count - len(chosen))


class FarthestPointsTest(absltest.TestCase):
    def test_ties_repeats_and_nan_for_any_run_time_sizes(self):
        sample = jshard.jit(lambda x, start: farthest_points(x, 12, start=start), on_gather="raise")
        for start, sizes in enumerate([(0, 0, 0, 0), (9, 0, 1, 9), (0, 5, 0, 2), (9, 9, 9, 9)]):
            points = np.float32(np.random.default_rng(start).integers(3, size=(sum(sizes), 2)))
            points[2::5, 1] = np.nan
            found = sample(dynamic(points, "points", 9, sizes), np.int32(start))
            self.assertEqual(found.tolist(), greedily(points, 12, start))

    def test_a_batch_moves_only_the_chosen_points(self):
        points, starts = normal(2, 1001, 3), np.array([3, 1000])
        cloud = split(points, (500, 0, 1, 500), 1)
        sample = jshard.jit(lambda x: farthest_points(x, 9, start=starts), on_gather="raise")
        compiled = sample.lower(cloud).compile()
        expected = [greedily(x, 9, start) for x, start in zip(points, starts)]
        self.assertEqual(compiled(cloud).tolist(), expected)
        self.assertLess(sum(moved(compiled).values()), 9 * 2 * 64)

    def test_bad_input(self):
        self.assertRaisesRegex(ValueError, "count must be", farthest_points, normal(5, 3), 0)
        self.assertRaisesRegex(ValueError, r"shape \(5,\)", farthest_points, normal(5), 2)
        with self.assertRaisesRegex(ValueError, "start is 17.*the 17 points"):
            farthest_points(split(normal(17, 3)), 2, start=17)
