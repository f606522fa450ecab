"""Gather plus ``segment_sum`` through a route, against XLA's partitioning; and planning time."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.spatial import Delaunay

import jshard
from benchmarks import harness
from jshard.report import hlo

NODES, FEATURES = 100_003, 64


def shuffled_mesh(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Both directions of each edge of a triangulation of random points."""
    starts, senders = Delaunay(np.random.default_rng(0).random((nodes, 2))).vertex_neighbor_vertices
    return senders, np.repeat(np.arange(nodes), np.diff(starts))


def shuffled_lattice(side: int) -> tuple[np.ndarray, np.ndarray]:
    """A triangular lattice with shuffled ids, which is quicker to make than a triangulation."""
    ids = np.random.default_rng(0).permutation(side * side).reshape(side, side).astype(np.int32)
    ends = [(ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1]), (ids[1:, 1:], ids[:-1, :-1])]
    a, b = (np.concatenate([x.ravel() for x in end]) for end in zip(*ends))
    return np.concatenate([a, b]), np.concatenate([b, a])


def step(x: jax.Array, senders: jax.Array, receivers: jax.Array) -> Any:
    """One round of message passing, forward and backward."""

    def loss(x: jax.Array) -> jax.Array:
        return jnp.square(jax.ops.segment_sum(x[senders], receivers, len(x))).sum()

    return jax.value_and_grad(loss)(x)


def routed(graph: Any, x: np.ndarray, rows: NamedSharding) -> tuple[Any, ...]:
    """The arguments of `step` for jshard."""
    nodes = jshard.shard(x, rows, graph.node_sizes)
    ends = (jshard.shard(i, rows, graph.edge_sizes) for i in (graph.senders, graph.receivers))
    return nodes, *(jshard.route(i, into=nodes) for i in ends)


def evenly_padded(graph: Any, x: np.ndarray, rows: NamedSharding) -> list[jax.Array]:
    """The arguments for XLA, in the same partitioned order, so that it has the same locality."""

    def pad(a: np.ndarray, fill: int) -> jax.Array:
        widths = [(0, -len(a) % rows.mesh.size)] + [(0, 0)] * (a.ndim - 1)
        return jax.device_put(np.pad(a, widths, constant_values=fill), rows)

    return [pad(x, 0), pad(graph.senders, 0), pad(graph.receivers, len(x) + rows.mesh.size)]


def busiest_bytes(graph: Any) -> int:
    """The weight of the distinct remote rows of the device that names the most."""
    bounds = np.cumsum([0, *graph.node_sizes])
    named = map(np.unique, np.split(graph.senders, np.cumsum(graph.edge_sizes)[:-1]))
    remote = (((i < lo) | (i >= hi)).sum() for i, lo, hi in zip(named, bounds, bounds[1:]))
    return int(max(remote)) * FEATURES * 4


def against_xla(edges: tuple[np.ndarray, np.ndarray], devices: int) -> None:
    rows = NamedSharding(harness.line_mesh(devices), P("x"))
    graph = jshard.graph.partition(*edges, NODES, devices)
    x = np.random.default_rng(1).standard_normal((NODES, FEATURES), np.float32)
    args, plain = routed(graph, x, rows), evenly_padded(graph, x, rows)
    ours = jshard.jit(step, on_gather="raise").lower(*args).compile()
    xla = jax.jit(step, out_shardings=(None, rows)).lower(*plain).compile()
    if devices == 2:
        np.testing.assert_allclose(ours(*args)[1], xla(*plain)[1][:NODES], rtol=1e-4, atol=1e-3)
        times = harness.interleaved({"ours": lambda: ours(*args), "xla": lambda: xla(*plain)})
        harness.report(
            "2 devices, XLA's time over ours", times["xla"] / times["ours"], at_least=1.4
        )
        return
    moved, theirs = (hlo.total_bytes(hlo.collectives(c.as_text())) for c in (ours, xla))
    print(f"{devices} devices, MB a device: {moved / 1e6:.2f} against XLA's {theirs / 1e6:.0f}")
    harness.report("bytes over the least", moved / (2 * busiest_bytes(graph)), at_most=1.4)
    harness.report("XLA's bytes over ours", theirs / moved, at_least=100)
    harness.report(
        "XLA's temp memory over ours",
        harness.temp_bytes(xla) / harness.temp_bytes(ours),
        at_least=3,
    )


def planning_seconds(side: int) -> float:
    senders, receivers = shuffled_lattice(side)
    start = time.perf_counter()
    graph = jshard.graph.partition(senders, receivers, side * side, 8)
    rows = NamedSharding(harness.line_mesh(8), P("x"))
    jax.block_until_ready(routed(graph, np.zeros(side * side, np.float32), rows))
    seconds = time.perf_counter() - start
    print(f"partition plus route, {side * side:,} nodes, {len(senders):,} edges: {seconds:.1f} s")
    return seconds


def main() -> None:
    harness.simulate_devices()
    edges = shuffled_mesh(NODES)
    for devices in (8, 2):
        against_xla(edges, devices)
    small, large = map(planning_seconds, (500, 1000))
    harness.report("time for a million nodes over 10 s", large / 10, at_most=1)
    harness.report("time for 4 times the nodes", large / small)


if __name__ == "__main__":
    main()
