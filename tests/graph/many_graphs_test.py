"""One compilation of a message-passing model serves graphs of every size."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jshard
from jshard.testing import poison
from tests.support import assert_close, compilations, moved, normal, on

NODES, EDGES, WIDTH, RATE = 12, 48, 4, 0.1


def predict(xp, segment_sum, w, nodes, edges, senders, receivers):
    states = xp.tanh(nodes @ w["encode"])
    messages = xp.tanh((states[senders] - states[receivers] + edges) @ w["message"])
    states = states + segment_sum(messages, receivers, nodes.shape[0])
    return (states - states.mean(0)) @ w["decode"]


def loss(w, nodes, *rest):
    return ((predict(jnp, jax.ops.segment_sum, w, nodes, *rest) - nodes[:, :1]) ** 2).mean()


def step(w, *graph):
    value, gradients = jax.value_and_grad(loss)(w, *graph)
    return jax.tree.map(lambda w, g: w - RATE * g, w, gradients), value


def reference_step(w, nodes, *rest):
    """`step` on the unpadded graph in NumPy, where 30 shapes cost no compilation.

    The imaginary part of a function at ``w + ih`` is ``h`` times its derivative, to rounding.
    """

    def segment_sum(values, indices, count):
        return (np.arange(count)[:, None] == indices) @ values

    def loss(w):
        return ((predict(np, segment_sum, w, nodes, *rest) - nodes[:, :1]) ** 2).mean()

    w = {name: np.float64(x) for name, x in w.items()}
    new = {}
    for name, x in w.items():
        nudges = 1e-20j * np.eye(x.size).reshape(-1, *x.shape)
        gradient = [loss(w | {name: x + nudge}).imag / 1e-20 for nudge in nudges]
        new[name] = np.float32(x - RATE * np.reshape(gradient, x.shape))
    return new, np.float32(loss(w))


def sample(count):
    """A random graph of ``count`` nodes, whole and sharded. One shard in three samples is empty."""
    rng = np.random.default_rng(count)
    ends = rng.integers(count, size=(2, 2 * count - 3))
    empty = [count % 4] if count % 3 == 0 else []
    parts = jshard.graph.partition(*ends, count, 4 - len(empty))
    node_sizes, edge_sizes = (np.insert(s, empty, 0) for s in (parts.node_sizes, parts.edge_sizes))
    nodes, edges = normal(count, 3), normal(ends.shape[1], WIDTH)

    rows, each_edge = on(4, "x"), jshard.Dynamic("edges", EDGES, edge_sizes)
    x = jshard.shard(nodes[parts.node_order], rows, jshard.Dynamic("nodes", NODES, node_sizes))
    routes = [
        jshard.route(jshard.shard(ids, rows, each_edge), x, ghost_capacity=NODES)
        for ids in (parts.senders, parts.receivers)
    ]
    sharded = x, jshard.shard(edges[parts.edge_order], rows, each_edge), *routes
    return (nodes, edges, *ends), poison(sharded)


class ManyGraphsTest(absltest.TestCase):
    def test_thirty_graphs_one_compilation(self):
        shapes = {"encode": (3, WIDTH), "message": (WIDTH, WIDTH), "decode": (WIDTH, 1)}
        w = {name: jnp.asarray(normal(*shape) / 2) for name, shape in shapes.items()}
        jitted, compiled, with_empty_shards = jshard.jit(step, on_gather="raise"), [], 0
        for count in range(2, 32):
            with compilations() as programs:
                whole, sharded = sample(count)
                expected = reference_step(w, *whole)
                w, value = jitted(w, *sharded)
            assert_close((w, value), expected)
            compiled.append(programs)
            with_empty_shards += 0 in sharded[0].sizes(0)
        self.assertEqual(compiled[0].count("jit(step)"), 1)
        # Sharding and routing the later graphs compiles nothing either.
        self.assertEqual(compiled[1:], [[]] * 29)
        self.assertGreater(with_empty_shards, 9)
        assert_close(jitted(w, *sharded), jax.jit(step)(jax.device_get(w), *whole))
        self.assertNotIn("all-gather", moved(jitted.lower(w, *sharded).compile()))


if __name__ == "__main__":
    absltest.main()
