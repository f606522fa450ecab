"""The search as one equation, and the derivative of the distances that it finds."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jshard.ops.primitive import batch_at_front
from jshard.ops.search import blocks

# Takes points [*batch, n, dims] and queries [*batch, ..., dims] of one float dtype, and gives
# distances and indices [*batch, ..., k].
search_p = core.Primitive("jshard_search")
search_p.multiple_results = True


def nearest(points: jax.Array, queries: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Indices and differentiable distances, for ``[n, dims]`` points and any queries."""
    distances, indices = search_p.bind(*lax.stop_gradient((points, queries)), k=k)
    if points.shape[0] == 0:
        return indices, distances
    return indices, _with_derivative(points, queries, indices, distances)


@jax.custom_jvp
def _with_derivative(points: Any, queries: Any, indices: Any, distances: jax.Array) -> jax.Array:
    """The search's own distances: computed again, they could round out of order."""
    return distances


@_with_derivative.defjvp
def _distance_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    distances, indices = _with_derivative(*primals), primals[2]
    # A distance has no derivative at zero; 0 is the subgradient that favours no direction.
    smooth = (indices >= 0) & (distances > 0)
    # JAX infers no sharding for a gather from points that are split over Explicit axes.
    sharding = jax.typeof(indices).sharding if any(jax.typeof(primals[0]).sharding.spec) else None

    def offsets(points: jax.Array, queries: jax.Array) -> jax.Array:
        neighbors = points.at[jnp.maximum(indices, 0)].get(mode="clip", out_sharding=sharding)
        return jnp.where(smooth[..., None], queries[..., None, :] - neighbors, 0)

    directions = offsets(*primals[:2]) / jnp.where(smooth, distances, 1)[..., None]
    return distances, (directions * offsets(*tangents[:2])).sum(-1)


def _abstract(points: Any, queries: Any, *, k: int) -> list[Any]:
    sharding = queries.sharding.update(spec=PartitionSpec(*queries.sharding.spec[:-1], None))
    like = queries.update(shape=(*queries.shape[:-1], k), sharding=sharding, weak_type=False)
    return [like, like.update(dtype=np.dtype(np.int32))]


def _on_plain_arrays(points: jax.Array, queries: jax.Array, *, k: int) -> list[jax.Array]:
    def search(*clouds: jax.Array) -> list[jax.Array]:
        return list(blocks.search(clouds[0], clouds[1], k))

    types = jax.typeof(points), jax.typeof(queries)
    mesh = max((t.sharding.mesh for t in types), key=lambda mesh: len(mesh.explicit_axes))
    if not mesh.explicit_axes:
        return search(points, queries)
    # Tiles have no sharding that a type could state, so the partitioning is left to XLA.
    spec = _abstract(*types, k=k)[0].sharding.spec
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(search, out_sharding=spec)(points, queries)


def _batch(args: Any, dims: Any, *, k: int) -> tuple[Any, list[int]]:
    if dims[0] is not None:
        return search_p.bind(*batch_at_front(args, dims), k=k), [0, 0]
    # More queries for the same points.
    place = args[0].ndim - 2
    return search_p.bind(args[0], jnp.moveaxis(args[1], dims[1], place), k=k), [place, place]


search_p.def_impl(jax.jit(_on_plain_arrays, static_argnames="k"))
search_p.def_abstract_eval(_abstract)
mlir.register_lowering(search_p, mlir.lower_fun(_on_plain_arrays, multiple_results=True))
batching.primitive_batchers[search_p] = _batch
