"""Turns the Swin U-Net and the graph model into training steps, and shards their inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jshard
from benchmarks.grid_to_mesh import Edges, Graph


def functional(build):
    """A function of weights and inputs, and random weights, for ``build(rngs)``'s model."""
    structure, shapes = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    rng = np.random.default_rng(0)

    def draw(x):
        return rng.standard_normal(x.shape, np.float32) / np.float32(np.prod(x.shape[:-1]) ** 0.5)

    def apply(weights, *inputs):
        return nnx.merge(structure, weights)(*inputs)

    return apply, jax.tree.map(draw, shapes)


def adam_step(build, true_lengths=()):
    """``step(state, target, *inputs)``, and its first state.

    ``true_lengths`` has those of the target's leading dims, if it has been padded by hand.
    """
    apply, weights = functional(build)
    adam = optax.adam(1e-3)

    def loss(weights, target, *inputs):
        errors = jnp.square(apply(weights, *inputs) - target)
        true = True
        for dim, length in enumerate(true_lengths):
            true &= jax.lax.broadcasted_iota(int, errors.shape, dim) < length
        return errors.mean(where=true if true_lengths else None)

    def step(state, target, *inputs):
        weights, moments = state
        value, gradients = jax.value_and_grad(loss)(weights, target, *inputs)
        updates, moments = adam.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    return step, (weights, jax.device_get(jax.jit(adam.init)(weights)))


def shard_graph(graph, field):
    """Gives each device the nodes and edges that lie in its band of ``field``'s latitudes."""
    rows = jax.NamedSharding(field.layout.mesh, jax.P("x"))
    latitudes, longitudes, _ = field.shape
    bands = np.cumsum([0, *field.sizes(0)])
    heights = np.cos(np.pi * np.clip((bands - 0.5) / (latitudes - 1), 0, 1))
    grid_starts, mesh_starts = bands * longitudes, np.searchsorted(-graph.nodes[:, 2], -heights)
    points = jax.ShapeDtypeStruct((latitudes * longitudes,), np.float32)
    grid = jshard.shard(points, rows, np.diff(grid_starts))
    mesh = jshard.shard(graph.nodes, rows, np.diff(mesh_starts))

    def split(edges, sources, targets, owners, starts):
        sizes = np.diff(np.searchsorted(owners, starts))
        senders, receivers, features = (jshard.shard(x, rows, sizes) for x in edges)
        return Edges(jshard.route(senders, sources), jshard.route(receivers, targets), features)

    _, to_mesh, on_mesh, to_grid = graph
    return Graph(
        mesh,
        split(to_mesh, grid, mesh, to_mesh.senders, grid_starts),
        split(on_mesh, mesh, mesh, on_mesh.receivers, mesh_starts),
        split(to_grid, mesh, grid, to_grid.receivers, grid_starts),
    )
