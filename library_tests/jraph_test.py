"""jraph's layers, unmodified, on a partitioned mesh."""

import jax
import jax.numpy as jnp
import jraph
from absl.testing import absltest

import jshard
from benchmarks.route import busiest_bytes, shuffled_lattice
from jshard.report import hlo
from tests.support import assert_close, normal, on, poison, whole

SIDE = 120


class GraphConvolutionTest(absltest.TestCase):
    def test_self_edges_move_only_ghost_rows(self):
        def forward(weights, nodes, senders, receivers):
            counts = jnp.array([len(nodes)]), jnp.array([len(senders)])
            graph = jraph.GraphsTuple(nodes, None, receivers, senders, None, *counts)
            return jraph.GraphConvolution(lambda x: x @ weights, add_self_edges=True)(graph).nodes

        parts, rows = jshard.graph.partition(*shuffled_lattice(SIDE), SIDE**2, 8), on(8, "x")
        nodes = jshard.shard(normal(SIDE**2, 64), rows, parts.node_sizes)
        ends = (jshard.shard(i, rows, parts.edge_sizes) for i in (parts.senders, parts.receivers))
        args = poison((normal(64, 64) / 8, nodes, *(jshard.route(i, nodes) for i in ends)))
        gradient = jax.grad(lambda *args: jnp.sin(forward(*args)).sum(), 1)
        for fn, exchanges in (forward, 1), (gradient, 2):
            compiled = jshard.jit(fn, on_gather="raise").lower(*args).compile()
            assert_close(compiled(*args), jax.jit(fn)(*whole(args)), 1e-4)
            found = hlo.collectives(compiled.as_text())
            self.assertTrue(all(c.exact for c in found))
            ratio = hlo.total_bytes(found) / (exchanges * busiest_bytes(parts))
            self.assertLessEqual(ratio, 1.4)
