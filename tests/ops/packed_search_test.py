"""Neighbour searches within the clouds of a packed array, and at symbolic lengths."""

from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import jshard
from jshard.errors import ShardAlignmentError
from jshard.ops import knn, radius_search
from jshard.ops.search import candidates, exhaustive
from jshard.testing import poison
from tests.ops.search_test import assert_same, by_sorting, dynamic, small_trees
from tests.support import assert_close, normal, on, split, whole

# Neighbouring large ids are one float32, and -1 has all its bits set.
IDS = np.int32([0, -1, 2**24, 2**24 + 1, 2**31 - 1, 65_536])


def cloud_by_cloud(points, queries, ours, theirs, k, **options):
    found = [
        by_sorting(np.where((ours == i)[:, None], points, np.nan), query[None], k, **options)
        for query, i in zip(queries, theirs)
    ]
    return tuple(np.array([x[i] for x in found], t).reshape(-1, k) for i, t in enumerate("if"))


def sample(seed, *counts, dims=2):
    rng = np.random.default_rng(seed)
    clouds = [np.float32(rng.integers(5, size=(n, dims))) for n in counts]
    return *clouds, *(rng.choice(IDS, n) for n in counts)


class SegmentsTest(parameterized.TestCase):
    @hypothesis.settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @hypothesis.given(*[st.tuples(*[st.integers(0, 40)] * 4)] * 2)
    def test_any_run_time_sizes(self, ours, theirs):
        arrays = sample(ours + theirs, sum(ours), sum(theirs))
        placed = map(dynamic, arrays, ["points", "queries"] * 2, [40] * 4, [ours, theirs] * 2)
        points, queries, *ids = placed
        assert_same(knn(points, queries, 5, segment_ids=tuple(ids)), cloud_by_cloud(*arrays, 5))

    @pytest.mark.slow
    def test_trees_in_a_periodic_box(self):
        arrays = sample(0, 403, 211)
        points, queries, *ids = map(split, arrays, [(300, 0, 102, 1), (1, 90, 0, 120)] * 2)
        with small_trees():
            found = radius_search(points, queries, 1.0, 12, box=5, segment_ids=tuple(ids))
        assert_same(found, cloud_by_cloud(*arrays, 12, radius=1.0, box=5))

    def test_tiles_of_other_clouds_are_skipped_in_many_dims(self):
        points, ids = sample(0, 160, dims=9)[0], np.arange(160) // 20
        tiles, distances = [], candidates.distances

        def counted(*args):
            jax.debug.callback(lambda: tiles.append(1))
            return distances(*args)

        self.enter_context(mock.patch.object(exhaustive, "_NARROW_TILE", 20))
        self.enter_context(mock.patch.dict(candidates.PAIRS_A_TILE, cpu=400))
        self.enter_context(mock.patch.object(candidates, "distances", counted))
        best = exhaustive._absorb(
            "cpu",
            candidates.none_within(jnp.full((1, 160), np.inf), 3),
            *[np.float32(np.c_[points, ids * 2.0**100])[None]] * 2,
            jnp.int32(0),
            None,
            1,
        )
        assert_same([x[0] for x in best[::-1]], cloud_by_cloud(points, points, ids, ids, 3))
        self.assertLen(tiles, 8)

    @pytest.mark.slow
    def test_gradients_of_a_batch_on_two_axes_under_x64(self):
        def dense(x, ids):
            squares = ((x[:, :, None] - x[:, None]) ** 2).sum(-1)
            others = (ids[:, :, None] == ids[:, None]) & (squares > 0)
            return jnp.sqrt(jnp.where(others, squares, np.inf).min(-1)).sum()

        def ours(x, ids):
            return knn(x, x, 2, segment_ids=ids)[1][..., 1].sum()

        arrays = normal(3, 17, 3, dtype=np.float64), np.arange(51).reshape(3, 17) % 4 << 40
        with jax.enable_x64():
            placed = (poison(jshard.shard(x, on((2, 4), "x", "y"))) for x in arrays)
            actual = jshard.jit(jax.value_and_grad(ours), on_gather="raise")(*placed)
            assert_close(actual, jax.jit(jax.value_and_grad(dense))(*arrays))

    @parameterized.parameters(
        (np.zeros(17), TypeError, "must be integers, got float"),
        (np.zeros(17, int), ValueError, r"shape \(17,\).*each query: \(11,\).*tuple"),
        ((np.zeros(17, int),) * 3, ValueError, "got 3 items"),
        ((np.zeros(1, int),) * 2, ValueError, "each point"),
    )
    def test_bad_ids(self, ids, error, message):
        with self.assertRaisesRegex(error, message):
            knn(split(normal(17, 3)), normal(11, 3), 2, segment_ids=ids)

    def test_ids_must_be_aligned_with_their_points(self):
        x = split(normal(17, 3))
        with self.assertRaises(ShardAlignmentError):
            knn(x, x, 2, segment_ids=split(np.zeros(17, int), (4, 4, 4, 5)))


class ExportTest(absltest.TestCase):
    @pytest.mark.slow
    def test_one_export_serves_every_size(self):
        def fn(points, queries, ours, theirs):
            loss = lambda q: knn(points, q + 0.25, 1)[1].sum()
            near = radius_search(points, queries, 1.5, 4, box=5, segment_ids=(ours, theirs))
            return knn(points, queries, 4), near, jax.grad(loss)(queries)

        b, n, m = jax.export.symbolic_shape("b, n, m")
        shapes = (b, n, 2), (b, m, 2), (b, n), (b, m)
        types = map(jax.ShapeDtypeStruct, shapes, [np.float32] * 2 + [np.int32] * 2)
        exported = jax.export.export(jax.jit(fn), platforms=["cpu", "cuda", "tpu"])(*types)
        for counts in [(3, 1), (1100, 131)]:
            arrays = [np.stack(xs) for xs in zip(sample(0, *counts), sample(1, *counts))]
            found, near, gradient = whole(exported.call(*arrays))
            last = [x[1] for x in arrays]
            assert_same([x[1] for x in found], by_sorting(*last[:2], 4))
            assert_same([x[1] for x in near], cloud_by_cloud(*last, 4, radius=1.5, box=5))
            away = last[1] + 0.25 - last[0][by_sorting(last[0], last[1] + 0.25, 1)[0][:, 0]]
            assert_close(gradient[1], away / np.linalg.norm(away, axis=1, keepdims=True))


if __name__ == "__main__":
    absltest.main()
