import sys
from unittest import mock

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import jshard
from jshard.graph.curve import curve_order


def shuffled_grid(side):
    """The edges of a square grid, in one direction only, and its nodes' positions."""
    ids = np.random.default_rng(0).permutation(side * side).reshape(side, side)
    positions = np.stack(np.divmod(np.argsort(ids.ravel()), side), 1)
    senders = np.concatenate([ids[1:].ravel(), ids[:, 1:].ravel()])
    return senders, np.concatenate([ids[:-1].ravel(), ids[:, :-1].ravel()]), positions


def owners(graph):
    return np.repeat(np.arange(len(graph.node_sizes)), graph.node_sizes)


def cut(graph):
    return (owners(graph)[graph.senders] != owners(graph)[graph.receivers]).sum()


class PartitionTest(parameterized.TestCase):
    def checked(self, senders, receivers, nodes, parts, positions=None):
        graph = jshard.graph.partition(senders, receivers, nodes, parts, positions)
        equal = np.testing.assert_array_equal
        equal(np.sort(graph.node_order), np.arange(nodes))
        equal(np.sort(graph.edge_order), np.arange(len(senders)))
        equal(graph.node_order[graph.senders], np.asarray(senders)[graph.edge_order])
        equal(graph.node_order[graph.receivers], np.asarray(receivers)[graph.edge_order])
        equal(graph.receivers, np.sort(graph.receivers))
        equal(owners(graph)[graph.receivers], np.repeat(np.arange(parts), graph.edge_sizes))
        self.assertEqual((len(graph.node_sizes), sum(graph.node_sizes)), (parts, nodes))
        return graph

    @hypothesis.settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        st.integers(0, 60),
        st.integers(0, 150),
        st.integers(1, 9),
        st.sampled_from([0, 1, 2, 3, 20]),
    )
    def test_any_graph_is_the_same_graph_afterwards(self, nodes, edges, parts, dims):
        rng = np.random.default_rng([nodes, edges])
        senders, receivers = rng.integers(max(nodes, 1), size=(2, edges if nodes else 0))
        positions = rng.integers(3, size=(nodes, dims)) if dims else None
        self.checked(senders, receivers, nodes, parts, positions)

    @parameterized.product(parts=(3, 8), by_curve=(False, True))
    def test_shuffled_grid_is_cut_evenly_along_short_lines(self, parts, by_curve):
        senders, receivers, positions = shuffled_grid(64)
        graph = self.checked(senders, receivers, 64**2, parts, positions if by_curve else None)
        self.assertLessEqual(max(graph.node_sizes), 1.04 * 64**2 / parts)
        # Under one side of the grid a part; a split by the shuffled ids cuts over 5000 edges.
        self.assertLess(cut(graph), 64 * parts)

    def test_components_are_kept_whole_and_isolated_nodes_spread(self):
        senders, receivers, _ = shuffled_grid(10)
        copies = 110 * np.arange(4)[:, None]
        graph = self.checked((senders + copies).ravel(), (receivers + copies).ravel(), 440, 4)
        self.assertEqual((graph.node_sizes, cut(graph)), ((110,) * 4, 0))

    def test_repeats_self_loops_and_edge_order_do_not_move_nodes(self):
        senders, receivers, _ = shuffled_grid(20)
        loops = np.arange(400)
        noisy = (
            np.r_[loops, receivers, senders, senders],
            np.r_[loops, senders, receivers, receivers],
        )
        np.testing.assert_array_equal(
            self.checked(*noisy, 400, 4).node_order,
            self.checked(senders, receivers, 400, 4).node_order,
        )

    @parameterized.parameters(1, 2, 3, 4)
    def test_curve_steps_from_each_cell_to_a_neighbour(self, dims):
        cells = np.indices((8,) * dims).reshape(dims, -1).T
        flat = np.c_[cells, np.ones(len(cells))]
        np.testing.assert_array_equal(abs(np.diff(cells[curve_order(flat)], axis=0)).sum(1), 1)

    @parameterized.parameters(
        (([0, 5], [1, 2], 5, 2), r"senders\[1\] is 5.*\[0, 5\)"),
        (([0, 1], [-1, 2], 5, 2), r"receivers\[0\] is -1"),
        (([0.0], [1], 5, 2), "dtype float64"),
        (([[0, 1]], [1], 5, 2), r"shape \(1, 2\)"),
        (([0, 1], [1], 5, 2), "2 senders and 1 receivers"),
        (([0], [1], 5, 0), "parts must be.*got 0"),
        (([0], [1], 5.0, 2), "num_nodes must be.*got 5.0"),
        (([0], [1], 2, 2, [[0, 0]]), r"shape \(1, 2\), but there are 2 nodes"),
        (([0], [1], 2, 2, [[0, 0], [np.nan, 0]]), r"positions\[1\]"),
    )
    def test_bad_input(self, args, message):
        with self.assertRaisesRegex(ValueError, message):
            jshard.graph.partition(*args)

    def test_only_the_curve_works_without_metis(self):
        with mock.patch.dict(sys.modules, pymetis=None):
            self.checked([0], [1], 2, 2, [0.0, 1.0])
            with self.assertRaisesRegex(ImportError, "pip install pymetis"):
                jshard.graph.partition([0], [1], 2, 2)


def part_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


class TwoSetsTest(parameterized.TestCase):
    @hypothesis.settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @hypothesis.given(st.tuples(*[st.integers(0, 30)] * 2), st.integers(1, 9), st.booleans())
    def test_any_graph_is_the_same_graph_afterwards(self, counts, parts, by_curve):
        rng, equal = np.random.default_rng(counts), np.testing.assert_array_equal
        senders, receivers = (rng.integers(max(n, 1), size=2 * min(counts)) for n in counts)
        positions = [rng.random((n, 2)) for n in counts] if by_curve else None
        graph = jshard.graph.partition(senders, receivers, counts, parts, positions)
        equal(np.sort(graph.sender_order), np.arange(counts[0]))
        equal(np.sort(graph.receiver_order), np.arange(counts[1]))
        equal(graph.sender_order[graph.senders], senders[graph.edge_order])
        equal(graph.receiver_order[graph.receivers], receivers[graph.edge_order])
        equal(part_of(graph.receiver_sizes)[graph.receivers], part_of(graph.edge_sizes))
        self.assertEqual((len(graph.sender_sizes), sum(graph.sender_sizes)), (parts, counts[0]))

    @parameterized.parameters(False, True)
    def test_cells_of_two_kinds_stay_with_their_nodes(self, by_curve):
        positions = shuffled_grid(64)[2]
        ids = np.argsort(positions @ [64, 1]).reshape(64, 64)
        squares = np.stack([ids[1:, 1:], ids[1:, :-1], ids[:-1, :-1], ids[:-1, 1:]], -1)
        cells = {
            "quad": squares[::2].reshape(-1, 4),
            "triangle": squares[1::2, :, :3].reshape(-1, 3),
        }
        mesh = jshard.graph.partition_cells(cells, 64**2, 4, positions if by_curve else None)
        self.assertLess(max(mesh.node_sizes), 1.05 * 64**2 / 4)
        for kind, block in cells.items():
            new, order = mesh.cells[kind], mesh.cell_order[kind]
            np.testing.assert_array_equal(np.sort(order), np.arange(len(block)))
            np.testing.assert_array_equal(mesh.node_order[new], block[order])
            away = part_of(mesh.node_sizes)[new] != part_of(mesh.cell_sizes[kind])[:, None]
            self.assertLess(away.mean(), 0.03)

    def test_cells_come_back_as_they_were_given(self):
        for cells, expected in [([[0, 1], [2, 1]], (2, 2)), ([np.zeros((0, 3), int)], (1, 0, 3))]:
            self.assertEqual(np.shape(jshard.graph.partition_cells(cells, 3, 2).cells), expected)

    @parameterized.parameters(
        (jshard.graph.partition, ([0], [2], (3, 2), 2), r"receivers\[0\] is 2.*\[0, 2\)"),
        (jshard.graph.partition, ([0], [0], (1, 1), 2, np.ones((2, 3))), "as a pair"),
        (jshard.graph.partition_cells, ({"line": [[0, 3]]}, 3, 2), r"cells\['line'\]\[0\] is"),
        (jshard.graph.partition_cells, ([[0, 1], [0, 1, 2]], 3, 2), "each number of corners"),
        (jshard.graph.partition_cells, ([0, 1, 2], 3, 2), r"shape \(3,\)"),
    )
    def test_bad_input(self, fn, args, message):
        self.assertRaisesRegex(ValueError, message, fn, *args)


if __name__ == "__main__":
    absltest.main()
