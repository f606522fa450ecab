"""A graph network that encodes a latitude-longitude grid on a mesh, works there, and decodes.

It is plain flax and knows nothing of jshard. Fields are ``[latitudes, longitudes, channels]``.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial
from flax import nnx


class Edges(NamedTuple):
    """The two ends of each edge, and the vector from one to the other."""

    senders: jax.Array
    receivers: jax.Array
    features: jax.Array


class Graph(NamedTuple):
    """The positions of the mesh's nodes from north to south, and the three sets of edges.

    Edges are in the order of their end on the grid, or on the mesh in that of their receivers.
    """

    nodes: jax.Array
    to_mesh: Edges
    on_mesh: Edges
    to_grid: Edges


def _on_sphere(colatitude, longitude):
    radius = np.sin(colatitude)
    xyz = radius * np.cos(longitude), radius * np.sin(longitude), np.cos(colatitude)
    return np.stack(np.broadcast_arrays(*xyz), -1).reshape(-1, 3).astype(np.float32)


def build_graph(latitudes, longitudes, count):
    """Triangulates a spiral of ``count`` nodes. A grid point writes to two and reads three."""
    grid = _on_sphere(
        np.linspace(0, np.pi, latitudes)[:, None], np.arange(longitudes) * 2 * np.pi / longitudes
    )
    turns = np.arange(count) + 0.5
    nodes = _on_sphere(np.arccos(1 - 2 * turns / count), np.pi * (1 + 5**0.5) * turns)
    nearest = scipy.spatial.KDTree(nodes).query(grid, 3)[1]
    triangles = scipy.spatial.ConvexHull(nodes).simplices
    pairs = triangles[:, [[0, 1], [1, 0], [1, 2], [2, 1], [0, 2], [2, 0]]].reshape(-1, 2)
    receivers, senders = np.unique(pairs, axis=0).T

    def edges(starts, senders, ends, receivers):
        return Edges(np.int32(senders), np.int32(receivers), ends[receivers] - starts[senders])

    points = np.arange(len(grid))
    return Graph(
        nodes,
        to_mesh=edges(grid, points.repeat(2), nodes, nearest[:, :2].ravel()),
        on_mesh=edges(nodes, senders, nodes, receivers),
        to_grid=edges(nodes, nearest.ravel(), grid, points.repeat(3)),
    )


@dataclasses.dataclass(frozen=True)
class Config:
    """The model's sizes. Only XLA's own partitioning needs ``constrain``.

    ``depth`` is the number of layers on the mesh. ``constrain`` is applied to every array of nodes
    or edges.
    """

    channels: int = 69
    width: int = 256
    depth: int = 4
    constrain: Callable[[jax.Array], jax.Array] = lambda x: x


def mlp(inputs, width, rngs):
    hidden, out = nnx.Linear(inputs, width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
    return nnx.Sequential(hidden, nnx.silu, out, nnx.LayerNorm(width, rngs=rngs))


class Interaction(nnx.Module):
    """Updates each edge from its two ends, and then each receiver from the sum of its edges."""

    def __init__(self, config, rngs):
        self.constrain, width = config.constrain, config.width
        self.edge, self.node = mlp(3 * width, width, rngs), mlp(2 * width, width, rngs)

    def __call__(self, sources, nodes, latents, edges):
        ends = self.constrain(sources[edges.senders]), self.constrain(nodes[edges.receivers])
        messages = self.constrain(self.edge(jnp.concatenate([latents, *ends], -1)))
        received = self.constrain(jax.ops.segment_sum(messages, edges.receivers, len(nodes)))
        nodes += self.node(jnp.concatenate([nodes, received], -1))
        return self.constrain(nodes), latents + messages


class Forecaster(nnx.Module):
    def __init__(self, config, rngs):
        self.constrain, width = config.constrain, config.width
        self.embed_grid, self.embed_mesh = mlp(config.channels, width, rngs), mlp(3, width, rngs)
        self.embed_edges = nnx.List([mlp(3, width, rngs) for _ in range(3)])
        self.encode, self.decode = Interaction(config, rngs), Interaction(config, rngs)
        self.layers = nnx.List([Interaction(config, rngs) for _ in range(config.depth)])
        self.out = nnx.Linear(width, config.channels, rngs=rngs)

    def __call__(self, field, graph):
        grid = self.constrain(self.embed_grid(field.reshape(-1, field.shape[-1])))
        to_mesh, on_mesh, to_grid = (
            embed(edges.features) for embed, edges in zip(self.embed_edges, graph[1:])
        )
        mesh, _ = self.encode(grid, self.embed_mesh(graph.nodes), to_mesh, graph.to_mesh)
        for layer in self.layers:
            mesh, on_mesh = layer(mesh, mesh, on_mesh, graph.on_mesh)
        grid, _ = self.decode(mesh, grid, to_grid, graph.to_grid)
        return field + self.out(grid).reshape(field.shape)
