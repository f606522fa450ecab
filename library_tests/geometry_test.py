"""Signed distance against libigl, and the partition of a mesh that meshio has read."""

import os
import tempfile

import igl
import jax
import meshio
import numpy as np
from absl.testing import absltest, parameterized
from scipy.spatial import Delaunay

import jshard
from benchmarks.geometry import torus
from jshard.testing import poison
from tests.support import moved, on, whole


def surfaces():
    rng = np.random.default_rng(0)
    vertices, faces = torus(60, 30)
    some, ends = faces[::9], vertices[faces[::9, :2]]
    middles = np.arange(len(some)) + len(vertices)
    lines = np.stack([some[:, 0], some[:, 1], middles], 1)
    degenerate = np.concatenate([faces, lines, some[:, [0, 0, 1]], some[:, [2, 2, 2]]])
    soup = np.float32(rng.normal(size=(300, 1, 3)) / 2 + rng.normal(size=(300, 3, 3)) / 3)
    return {
        "closed": (vertices, faces),
        "small_holes": (vertices, faces[rng.random(len(faces)) > 0.03]),
        "open": (vertices, faces[vertices[faces].mean(1) @ [0.2, 0, 1] < 0.25]),
        "degenerate": (np.concatenate([vertices, ends.mean(1)]), rng.permutation(degenerate)),
        "slivers": torus(3, 600),
        "overlapping": (
            np.concatenate([vertices, vertices + np.float32(0.3)]),
            np.concatenate([faces, faces + len(vertices)]),
        ),
        "soup": (soup.reshape(-1, 3), np.arange(900).reshape(-1, 3)),
        "one_triangle": (soup[0], np.arange(3)[None]),
    }


class SignedDistanceTest(parameterized.TestCase):
    @parameterized.product(name=list(surfaces()), spec=("x", "y"))
    def test_equals_libigl(self, name, spec):
        """Along "x" the triangles go round a ring. Along "y" they stay, and results are merged."""
        vertices, faces = surfaces()[name]
        rng = np.random.default_rng(1)
        points = np.float32(rng.uniform(-1, 1, (3001, 3)) * [1.6, 1.6, 0.6])
        points[:1000] = rng.choice(vertices, 1000) + rng.normal(size=(1000, 3)) / 100

        def rows(x, axis, name):
            return poison(jshard.shard(x, on((3, 2), axis), jshard.Dynamic(name, 3600)))

        given = rows(points, "x", "p"), rows(vertices, spec, "v"), rows(np.int32(faces), spec, "f")
        distances, closest = whole(jshard.ops.signed_distance(*given))

        points, vertices = np.float64(points), np.float64(vertices)
        squares, _, _ = igl.point_mesh_squared_distance(points, vertices, faces)
        turns = abs(igl.winding_number(vertices, faces, points))
        np.testing.assert_allclose(abs(distances), np.sqrt(squares), atol=2e-6)
        clear = (abs(turns - 0.5) > 1e-4) & (squares > 1e-10)
        np.testing.assert_array_equal(distances[clear] < 0, turns[clear] > 0.5)
        self.assertGreater(clear.mean(), 0.99)
        # Two points may be the closest, so this one need only be on the surface and as near.
        off, _, _ = igl.point_mesh_squared_distance(np.float64(closest), vertices, faces)
        np.testing.assert_allclose(np.sqrt(off), 0, atol=2e-6)
        np.testing.assert_allclose(
            np.linalg.norm(points - closest, axis=1), np.sqrt(squares), atol=2e-6
        )

    def test_no_device_holds_the_surface_or_a_matrix(self):
        def rows(count, dtype):
            return jshard.shard(jax.ShapeDtypeStruct((count, 3), dtype), on(8, "x"))

        args = rows(100_003, np.float32), rows(400_003, np.float32), rows(800_003, np.int32)
        search = jshard.jit(jshard.ops.signed_distance, on_gather="raise")
        compiled = search.lower(*args).compile()
        self.assertNotIn("all-gather", moved(compiled))
        # It holds 11 blocks of triangles, in several orders. The whole surface would be 8 more.
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 13 * 100_001 * 9 * 4)

    def test_gradients_equal_libigls_differences(self):
        (vertices, faces), rng = surfaces()["degenerate"], np.random.default_rng(2)
        points = np.float32(rng.uniform(-1, 1, (101, 3)))
        # A smooth motion, under which degenerate faces stay in the surface.
        moves = (
            np.float32(rng.normal(size=(101, 3))),
            vertices @ np.float32(rng.normal(size=(3, 3))),
        )

        def tangent(points, vertices, *moves):
            distance = lambda *args: jshard.ops.signed_distance(*args, faces)[0]
            return jax.jvp(distance, (points, vertices), moves)

        def theirs(step):
            at = (x + step * np.float64(move) for x, move in zip((points, vertices), moves))
            return np.sqrt(igl.point_mesh_squared_distance(*at, faces)[0])

        args = (jshard.shard(x, on(4, "x")) for x in (points, vertices, *moves))
        distances, found = whole(jshard.jit(tangent, on_gather="raise")(*args))
        expected = np.sign(distances) * (theirs(1e-7) - theirs(-1e-7)) / 2e-7
        np.testing.assert_allclose(found, expected, atol=2e-3)


class MeshioTest(absltest.TestCase):
    def test_a_mean_over_each_cell_moves_a_fraction_of_the_nodes(self):
        points = np.random.default_rng(0).random((20_000, 3))
        solid = Delaunay(points)
        path = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "solid.vtu")
        blocks = {"tetra": solid.simplices, "triangle": solid.convex_hull}
        meshio.write_points_cells(path, points, blocks)
        mesh = meshio.read(path)

        for positions in (None, mesh.points):
            split = jshard.graph.partition_cells(mesh.cells, len(points), 4, positions)
            for sizes in (split.node_sizes, split.cell_sizes[0]):
                self.assertLess(max(sizes), 1.1 * sum(sizes) / 4)
            nodes = jshard.shard(mesh.points[split.node_order], on(4, "x"), split.node_sizes)
            for block, cells, order, sizes in zip(
                mesh.cells, split.cells, split.cell_order, split.cell_sizes, strict=True
            ):
                routed = jshard.route(jshard.shard(cells, on(4, "x"), sizes), into=nodes)
                centers = jshard.jit(lambda x, i: x[i].mean(1)).lower(nodes, routed).compile()
                expected = points[block.data[order]].mean(1)
                np.testing.assert_allclose(whole(centers(nodes, routed)), expected, atol=1e-6)
                self.assertLess(sum(moved(centers).values()), 0.1 * points.size * 4)
