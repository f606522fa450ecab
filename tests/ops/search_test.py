import contextlib
import itertools
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from scipy.spatial import cKDTree

import jshard
from jshard.ops import knn, radius_search
from jshard.ops.search import blocks, pruned
from jshard.testing import poison
from tests.support import assert_close, check, moved, normal, on, split, whole, with_gradients

POINTS, QUERIES = normal(17, 3), normal(11, 3)
QUERY_SIZES = (1, 7, 0, 3)


def from_tree(points, queries, k, radius=np.inf, box=None):
    distances, indices = cKDTree(points, boxsize=box).query(
        queries, range(1, k + 1), distance_upper_bound=radius
    )
    return np.where(indices < len(points), indices, -1).astype(np.int32), np.float32(distances)


def by_sorting(points, queries, k, radius=np.inf, box=np.inf):
    """For coordinates that are small integers, whose distances tie exactly."""
    apart = abs(queries[:, None] - points) % box
    distances = np.linalg.norm(np.minimum(apart, box - apart), axis=-1)
    distances[~(distances <= np.reshape(radius, (-1, 1)))] = np.inf
    distances = np.pad(distances, ((0, 0), (0, k)), constant_values=np.inf)
    indices = np.argsort(distances, kind="stable")[:, :k]
    distances = np.take_along_axis(distances, indices, 1)
    return np.where(distances < np.inf, indices, -1).astype(np.int32), np.float32(distances)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual[0]), expected[0])
    assert_close(tuple(actual), expected)


def dynamic(x, name, capacity, sizes=None):
    return poison(jshard.shard(x, on(4, "x"), jshard.Dynamic(name, capacity, sizes)))


def reached(points, queries):
    """Distances with zeros for none, so that a loss of them is finite."""
    indices, distances = radius_search(points, queries, 1.3, 4)
    return jnp.where(indices >= 0, distances, 0)


class ValuesTest(parameterized.TestCase):
    @parameterized.product(sharded_points=(False, True), sharded_queries=(False, True))
    def test_any_pairing_matches_scipy(self, sharded_points, sharded_queries):
        points = split(POINTS) if sharded_points else POINTS
        queries = split(QUERIES, QUERY_SIZES) if sharded_queries else QUERIES
        found = knn(points, queries, 20)
        assert_same(found, from_tree(POINTS, QUERIES, 20))
        assert_same(radius_search(points, queries, 1.2, 4), from_tree(POINTS, QUERIES, 4, 1.2))
        self.assertEqual(isinstance(found[0], jshard.ShardArray), sharded_queries)
        if sharded_queries:
            self.assertEqual((found[0].sizes(0), found[1].sizes(0)), (QUERY_SIZES, QUERY_SIZES))

    @parameterized.parameters(
        ((("x", "y"),), (("y", "x"),), False),
        ((("y", "x"),), ("x",), True),
        (("x",), ("y", "x"), False),
        (("x",), (None, "y"), True),
    )
    def test_two_mesh_axes_and_a_grid_of_queries(self, point_spec, query_spec, auto):
        grid = normal(5, 3, 3)
        points = jshard.shard(POINTS, on((2, 4), *point_spec, auto=auto))
        queries = jshard.shard(grid, on((2, 4), *query_spec, auto=auto))
        found = check(lambda p, q: knn(p, q, 3), poison(points), poison(queries), grad=False)
        assert_same(found, from_tree(POINTS, grid, 3))

    @hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @hypothesis.given(*[st.tuples(*[st.integers(0, 40)] * 4)] * 2)
    def test_ties_go_by_index_for_any_run_time_sizes(self, point_sizes, query_sizes):
        rng = np.random.default_rng(point_sizes + query_sizes)
        points, queries = (rng.integers(4, size=(sum(s), 2)) for s in (point_sizes, query_sizes))
        found = knn(
            dynamic(np.float32(points), "points", 40, point_sizes),
            dynamic(np.float32(queries), "queries", 40, query_sizes),
            5,
        )
        assert_same(found, by_sorting(points, queries, 5))

    def test_ties_go_by_index_across_tiles(self):
        points = np.random.default_rng(0).integers(16, size=(40_001, 3))
        assert_same(
            knn(split(points, (33_000, 7_001)), points[:21], 12),
            by_sorting(points, points[:21], 12),
        )

    def test_radius_is_inclusive_and_may_differ_by_query(self):
        line = split(np.arange(17.0)[:, None])
        radius = split(np.float32([0, 1, 2] * 5 + [np.inf] * 2))
        indices, _ = whole(radius_search(line, line, radius, 6))
        self.assertEqual((indices >= 0).sum(1).tolist(), [1, 3, 5] * 4 + [1, 3, 5, 6, 6])

    def test_close_points_far_from_the_origin_in_many_dims(self):
        points, queries = 1000 + normal(17, 19) / 100, 1000 + normal(11, 19) / 100
        assert_same(knn(split(points), queries, 4), from_tree(points, queries, 4))

    def test_bfloat16_is_ranked_in_float32(self):
        points, queries = POINTS.astype(jnp.bfloat16), QUERIES.astype(jnp.bfloat16)
        indices, distances = from_tree(np.float32(points), np.float32(queries), 5)
        assert_same(knn(points, queries, 5), (indices, distances.astype(jnp.bfloat16)))

    def test_empty_clouds_and_coordinates_that_are_not_finite(self):
        nothing = split(POINTS[:0], (0, 0, 0, 0))
        assert_same(knn(nothing, QUERIES, 2), by_sorting(POINTS[:0], QUERIES, 2))
        self.assertEqual(knn(split(POINTS), nothing, 2)[0].shape, (0, 2))
        indices, _ = knn([[np.nan], [np.inf], [0.0]], [[1.0], [np.nan]], 2)
        self.assertEqual(indices.tolist(), [[2, -1], [-1, -1]])

    def test_batches_of_clouds_broadcast(self):
        points, queries = normal(3, 17, 2), normal(2, 1, 11, 2)
        sharded = jshard.shard(points, on((2, 4), "x", "y"))
        found = whole(knn(poison(sharded), queries, 3))
        for i, j in np.ndindex(2, 3):
            assert_same([x[i, j] for x in found], from_tree(points[j], queries[i, 0], 3))

    @parameterized.parameters(False, True)
    def test_evenly_sharded_jax_arrays(self, auto):
        points, queries = jax.device_put((POINTS[:16], QUERIES[:8]), on(4, "x", auto=auto))
        assert_same(knn(points, queries, 3), from_tree(POINTS[:16], QUERIES[:8], 3))


@contextlib.contextmanager
def small_trees():
    """Hundreds of points then take several levels, steps and packets."""
    sizes = {"QUERIES_A_TILE": 4, "_POINTS_A_LEAF": 2, "_LEAVES_A_STEP": 4}
    with (
        mock.patch.multiple(pruned, **sizes, _FAN=8, _MOST_BOXES=16),
        mock.patch.object(blocks, "_COST_OF_A_ROW", 0),
    ):
        yield


class PrunedTest(parameterized.TestCase):
    SIZES = (150, 150, 150, 150), (0, 299, 1, 300), (3, 0, 0, 0)

    @classmethod
    def setUpClass(cls):
        """One program serves every cloud, and counts the packets that it moves."""
        super().setUpClass()
        cls.packets, rotate_by = [], pruned.rotate_by

        def counted(tree, *args):
            if isinstance(tree, pruned.Leaves):
                jax.debug.callback(lambda: cls.packets.append(1))
            return rotate_by(tree, *args)

        search = jshard.jit(lambda p, q, r, box: radius_search(p, q, r, 5, box=box))
        with small_trees(), mock.patch.object(pruned, "rotate_by", counted):
            cls.compiled = search.lower(*cls.operands(POINTS, QUERIES)).compile()

    @staticmethod
    def operands(points, queries, radius=np.inf, box=np.inf, sizes=None):
        radius = np.full(len(queries), radius, np.float32)
        return (
            dynamic(np.float32(points), "points", 300, sizes),
            *(dynamic(np.float32(x), "queries", 160) for x in (queries, radius)),
            np.full(3, box, np.float32),
        )

    def search(self, *args, **options):
        self.packets.clear()
        found = whole(self.compiled(*self.operands(*args, **options)))
        jax.effects_barrier()
        return found

    def test_matches_scipy(self):
        rng = np.random.default_rng(0)
        uniform = rng.random((1200, 3))
        clouds = {
            "uniform": uniform,
            "clustered": uniform[rng.integers(5, size=1200)] / 2 + uniform**4 / 100,
            "collinear": uniform[:, :1] * [1, 0.5, 0],
            "outliers": np.where(rng.random((1200, 1)) < 0.02, uniform * 1e9, uniform),
        }
        for name, cloud in clouds.items():
            for sizes in self.SIZES:
                points, queries = np.float32(cloud[: sum(sizes)]), np.float32(cloud[600:])
                points = points[np.argsort(points[:, 0])] if sizes[0] else points
                boxes = [None] if name == "outliers" else [None, 1]
                for radius, box in itertools.product([np.inf, 0.1], boxes):
                    with self.subTest(name, sizes=sizes, radius=radius, box=box):
                        found = self.search(points, queries, radius, box or np.inf, sizes)
                        indices, distances = from_tree(points, queries, 5, radius, box)
                        np.testing.assert_allclose(found[1], distances, rtol=1e-6)
                        # From an outlier, float32 cannot tell the other points apart.
                        near = ~(distances > 10).any(1) | (radius < np.inf)
                        np.testing.assert_array_equal(found[0][near], indices[near])

    @parameterized.product(side=(1, 3, 9), box=(np.inf, (3, np.inf, 8)))
    def test_ties_radii_and_coordinates_that_are_not_finite(self, side, box):
        rng = np.random.default_rng(side)
        for sizes in self.SIZES:
            points, queries = np.float32(rng.integers(side, size=(2, 600, 3)) - side // 2)
            points[2::7, 1], queries[::11, 2], points[1::50, 0] = np.nan, np.nan, np.inf
            points, radius = points[: sum(sizes)], rng.choice([0, 1, 2, np.inf, np.nan], 600)
            with np.errstate(invalid="ignore"):
                expected = by_sorting(points, queries, 5, radius, np.array(box))
            assert_same(self.search(points, queries, radius, box, sizes), expected)

    def test_only_the_boundaries_of_slabs_travel(self):
        points = np.random.default_rng(0).random((600, 3)) * [40, 1, 1]
        self.search(points, points)
        shuffled = len(self.packets)
        self.search(*[points[np.argsort(points[:, 0])]] * 2)
        # Each of four devices sends one packet to either side.
        self.assertEqual(len(self.packets), 4 * 2)
        self.assertGreater(shuffled, 4 * 3 * 3)

    def test_clouds_on_a_second_axis_take_different_numbers_of_packets(self):
        points = normal(3, 201, 2)
        points[0] = points[0, np.argsort(points[0, :, 0])]
        sharded = poison(jshard.shard(points, on((2, 3), "y", "x", auto=True)))
        # The second search has queries that are not split.
        both = jshard.jit(lambda x: (knn(x, x, 3), knn(x, points[:, :9] + 1, 3)))
        with small_trees():
            found, few = whole(both(sharded))
        for i, cloud in enumerate(points):
            assert_same([x[i] for x in found], from_tree(cloud, cloud, 3))
            assert_same([x[i] for x in few], from_tree(cloud, cloud[:9] + 1, 3))


class DerivativesTest(parameterized.TestCase):
    def test_gradients_are_those_of_the_norm(self):
        indices, _ = from_tree(POINTS, QUERIES, 4, 1.3)
        weights = normal(11, 4)

        def direct(p, q):
            return jnp.where(indices >= 0, jnp.linalg.norm(q[:, None] - p[indices], axis=-1), 0)

        def derivatives(fn):
            loss = lambda p, q: (fn(p, q) * weights).sum()
            return lambda p, q: jax.jvp(jax.value_and_grad(loss, (0, 1)), (p, q), (p * p, q * 0))

        sharded = jshard.jit(derivatives(reached))(split(POINTS), split(QUERIES, QUERY_SIZES))
        assert_close(sharded, jax.jit(derivatives(direct))(POINTS, QUERIES))

    def test_periodic_distances_and_their_gradients(self):
        box = np.float32([1.5, np.inf, 2])

        def ours(p, q, scale):
            return knn(p, q, 4, box=box + scale)[1]

        def direct(p, q, scale):
            apart, sides = q[:, None] - p, np.where(box < np.inf, box, 1e3) + scale
            apart -= jnp.round(apart / sides) * sides
            return jnp.sort(jnp.linalg.norm(apart, axis=-1))[:, :4]

        scale = np.float32(0.25)
        found = jshard.jit(with_gradients(ours))(split(POINTS), split(QUERIES, QUERY_SIZES), scale)
        assert_close(found, jax.jit(with_gradients(direct))(POINTS, QUERIES, scale))

    def test_plain_arrays_with_jit_disabled(self):
        points = np.array([[0.0], [1.0], [4.5]], np.float32)
        with jax.disable_jit():
            self.assertEqual(knn(points, points[:1], 2)[0].tolist(), [[0, 1]])
            found, _ = radius_search(points, points[:1], 0.75, 3, box=5)
        self.assertEqual(found.tolist(), [[0, 2, -1]])

    def test_vmap_over_boxes_and_radii(self):
        line = np.arange(7.0)[:, None]
        search = lambda radius, box: radius_search(line, line, radius, 4, box=box)
        each = jax.vmap(jax.vmap(search, (0, None)), (None, 0))
        found = each(np.float32([1, 2]), np.float32([7, 9]))
        for i, j in np.ndindex(2, 2):
            assert_same([x[i, j] for x in found], by_sorting(line, line, 4, 1 + j, 7 + 2 * i))

    def test_zero_and_infinite_distances_have_zero_gradient(self):
        def loss(p):
            return jnp.square(radius_search(p, p, 1e-3, 2)[1]).sum() + knn(p, p, 1)[1].sum()

        np.testing.assert_array_equal(whole(jshard.jit(jax.grad(loss))(split(POINTS))), 0)

    @parameterized.parameters((True, False), (False, True))
    def test_gradient_of_a_plain_operand(self, sharded_points, sharded_queries):
        points = split(POINTS) if sharded_points else POINTS
        check(reached, points, split(QUERIES, QUERY_SIZES) if sharded_queries else QUERIES)

    @pytest.mark.slow
    def test_under_vmap_remat_and_scan(self):
        def model(points, queries):
            def step(queries, scale):
                search = jax.checkpoint(jax.vmap(reached, (None, 0)))
                return queries + search(points * scale, queries)[..., :3] / 9, None

            queries = jax.lax.scan(step, queries, jnp.array([1.0, 0.9]))[0]
            return jax.vmap(reached, (0, None))(queries, points)

        check(model, split(POINTS, auto=True), split(normal(2, 11, 3), QUERY_SIZES, 1, auto=True))

    def test_gradient_from_outside_with_run_time_sizes(self):
        loss = lambda p, q: reached(p, q).mean()
        points = dynamic(POINTS, "points", 10, (5, 0, 9, 3))
        queries = dynamic(QUERIES, "queries", 8)
        expected = jax.jit(jax.grad(loss, (0, 1)))(POINTS, QUERIES)
        assert_close(jax.grad(jshard.jit(loss), (0, 1))(points, queries), expected)

    def test_gradient_on_evenly_sharded_jax_arrays(self):
        gradient = jax.jit(jax.grad(lambda p, q: reached(p, q).sum(), (0, 1)))
        expected = gradient(POINTS[:16], QUERIES[:8])
        with jax.set_mesh(on(4).mesh):
            assert_close(
                gradient(*jax.device_put((POINTS[:16], QUERIES[:8]), on(4, "x"))), expected
            )


class CostTest(absltest.TestCase):
    @pytest.mark.slow
    def test_no_matrix_and_no_whole_cloud(self):
        count, k = 200_003, 4
        cloud = jshard.shard(jax.ShapeDtypeStruct((count, 3), np.float32), on(8, "x"))
        compiled = jshard.jit(lambda p, q: knn(p, q, k)).lower(cloud, cloud).compile()
        # That counts one packet from each other shard, and the one number that says how many.
        self.assertLess(moved(compiled)["collective-permute"], count * 3 * 4 / 5)
        self.assertLess(sum(moved(compiled).values()) - moved(compiled)["collective-permute"], 32)
        results = count // 8 * k * 8
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 8 * results + 2**21)


class BadInputTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: knn(POINTS, QUERIES, 0), "k must be.*got 0"),
        (lambda: jax.jit(knn)(POINTS, QUERIES, 2), "must be static"),
        (lambda: knn(split(POINTS), QUERIES[:, :2], 2), r"\(17, 3\).*\(11, 2\)"),
        (lambda: knn(POINTS[:, 0], QUERIES[:, 0], 2), r"Give \[n, dims\]"),
        (lambda: knn(normal(2, 5, 3), normal(3, 5, 3), 2), "must broadcast"),
        (lambda: knn(POINTS, QUERIES, 2, box=(1, 0, 1)), r"positive sides, got \(1, 0, 1\)"),
        (lambda: knn(POINTS, QUERIES, 2, box=np.eye(3)), r"box has shape \(3, 3\)"),
        (lambda: radius_search(POINTS, QUERIES, -1, 2), "zero or more, got -1"),
        (lambda: radius_search(POINTS, QUERIES, np.nan, 2), "zero or more, got nan"),
        (lambda: radius_search(POINTS, QUERIES, np.ones(17), 2), r"radius has shape \(17,\)"),
        (lambda: radius_search(POINTS, QUERIES, 1.0, 2.5), "max_neighbors must be.*got 2.5"),
    )
    def test_raises(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            call()


if __name__ == "__main__":
    absltest.main()
