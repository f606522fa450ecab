"""Changes the layout of an array: `reshard`, `align` and `unshard`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jshard.array import blocks, dispatch, markers, seal, sources
from jshard.array.shard_array import ShardArray, reject
from jshard.layout import Layout, Partition
from jshard.layout.layout import same_mesh
from jshard.layout.request import (
    Request,
    ShardingLike,
    Sizes,
    aligned_layout,
    request,
    restated,
)


def sealed(padded: jax.Array, wanted: Request) -> ShardArray:
    """The ``ShardArray`` around a padded array that already has the layout asked for."""
    layout = wanted.layout
    sizes: dict[str, tuple[int, ...]] = {}
    for dim, counts in wanted.run_time_sizes.items():
        name = str(layout.sharded[dim].name)
        if sizes.setdefault(name, counts) != counts:
            raise ValueError(
                f"Two dims called {name!r} have sizes {sizes[name]} and {counts}. Give each its "
                "own name."
            )
    leaves = seal.make_seal(layout, sizes)
    if leaves and isinstance(layout.mesh, Mesh):
        everywhere = NamedSharding(layout.mesh, PartitionSpec())
        place = functools.partial(jax.make_array_from_process_local_data, everywhere)
        with jax.ensure_compile_time_eval():
            leaves = jax.tree.map(place, leaves)
    return ShardArray(padded, layout, leaves)


def abstract(shape: Sequence[int], dtype: Any, layout: Layout, kind: str | None) -> ShardArray:
    """An array with a type and a layout but no values."""

    def struct(shape: Sequence[int], dtype: Any, sharding: NamedSharding) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    zeros = {name: [0] * p.shards for name, p in seal.dynamic_partitions(layout).items()}
    everywhere = NamedSharding(layout.mesh, PartitionSpec())
    leaves = jax.tree.map(
        lambda a: struct(a.shape, a.dtype, everywhere), seal.make_seal(layout, zeros)
    )
    padded = struct(layout.padded_shape(shape), dtype, blocks.stored_sharding(layout, kind))
    return ShardArray(padded, layout, leaves)


def reshard(x: Any, sharding: ShardingLike | None = None, sizes: Sizes = None) -> Any:
    """Gives ``x`` new boundaries or a new spec, moving only the rows that change owner.

    With no arguments it rebalances. With ``sizes`` alone, dims that it does not name keep their
    boundaries. It resolves pending reductions, runs on device, and is differentiable.

    >>> x = jshard.shard(np.ones(17), rows, sizes=(5, 0, 9, 3))
    >>> jshard.reshard(x).sizes(0), jshard.reshard(x, sizes=(0, 0, 17, 0)).sizes(0)
    ((5, 4, 4, 4), (0, 0, 17, 0))
    """
    if dispatch.inside_program.value:
        return markers.state(_logical(x), sharding, sizes)
    kind = blocks.memory_kind(sharding if isinstance(sharding, NamedSharding) else x)
    x = in_memory(_as_shard_array(x), None)
    if isinstance(x, ShardArray):
        wanted = restated(x.layout, x.shape, sharding, sizes, x._static_layout)
    elif sharding is None:
        raise TypeError(f"reshard got a plain {type(x).__name__} and no sharding. Pass one.")
    else:
        wanted = request(x.shape, sharding, sizes)
    return in_memory(_moved(x, wanted), kind)


def in_memory(x: Any, kind: str | None) -> Any:
    """A ``ShardArray`` in the memory of that kind, which by default is the devices' own."""
    if not isinstance(x, ShardArray) or not x._is_concrete or blocks.memory_kind(x) == kind:
        return x
    padded = jax.device_put(x.padded, blocks.stored_sharding(x.layout, kind))
    return ShardArray(padded, x.layout, x._seal, x._route)


def align(x: Any, like: Any) -> Any:
    """Reshards ``x`` to the boundaries of ``like``, with dims matched from the right.

    >>> a = jshard.shard(np.ones((17, 3)), rows, sizes=(5, 0, 9, 3))
    >>> jshard.align(jshard.shard(np.ones((17, 1)), rows), like=a).sizes(0)
    (5, 0, 9, 3)
    """
    if dispatch.inside_program.value:
        return markers.like(_logical(x), _logical(like))
    if not isinstance(like, ShardArray):
        raise TypeError(f"`like` must be a ShardArray, got {type(like).__name__}. Shard it first.")
    x = _as_shard_array(x)
    if not like._is_concrete and seal.dynamic_partitions(like.layout):
        return dispatch.run(markers.like, x, like)
    ours = x._static_layout if isinstance(x, ShardArray) else None
    if ours is None or not same_mesh(ours.mesh, like.layout.mesh):
        ours = Layout(like.layout.mesh, [None] * x.ndim)
    layout = aligned_layout(ours, x.shape, like.layout, like.shape)
    sizes = {d: like.sizes(d - x.ndim) for d, p in layout.sharded.items() if p.is_dynamic}
    return _moved(x, Request(layout, sizes))


def unshard(tree: Any) -> Any:
    """Replaces each ``ShardArray`` in a pytree by a whole, replicated ``jax.Array``.

    >>> jshard.unshard({"x": jshard.shard(np.arange(3), rows)})
    {'x': Array([0, 1, 2], dtype=int32)}
    """

    def whole(x: Any) -> Any:
        if dispatch.inside_program.value:
            return markers.whole(x) if isinstance(_logical(x), jax.core.Tracer) else x
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            x = _as_shard_array(x)
        if not isinstance(x, ShardArray):
            return x
        if x._is_concrete and seal.dynamic_partitions(x.layout):
            # On device, each new length would cost a compilation.
            everywhere = NamedSharding(x.layout.mesh, PartitionSpec())
            return jax.make_array_from_process_local_data(everywhere, np.asarray(x))
        return dispatch.run(markers.whole, x)

    return jax.tree.map(whole, tree, is_leaf=dispatch.is_sharded)


def _logical(x: Any) -> Any:
    return reject(x) if isinstance(x, ShardArray) else x


def _as_shard_array(x: Any) -> Any:
    """A ``jax.Array`` that is split over a mesh, seen as the ``ShardArray`` that it equals."""
    if not isinstance(x, jax.Array):
        return x if isinstance(x, ShardArray) else sources.unmasked(x)
    sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
    if not isinstance(sharding, NamedSharding) or x.is_fully_replicated or not x.size:
        return x
    return ShardArray(x, request(x.shape, sharding).layout)


def _stated(x: jax.Array, layout: Layout) -> jax.Array:
    return markers.state(x, layout, None)


def _moved(x: Any, wanted: Request) -> ShardArray:
    """``x`` in the layout asked for. Run-time sizes are moved as the static sizes they now are."""
    layout = wanted.static_layout
    if isinstance(x, ShardArray):
        if x._seal and x._seal.sizes:
            x = sealed(x.padded, Request(x._static_layout, {}))
        if not same_mesh(x.layout.mesh, layout.mesh):
            x = _on_other_mesh(x, layout)
    elif isinstance(layout.mesh, Mesh) and not isinstance(x, jax.core.Tracer):
        x = jax.device_put(x, NamedSharding(layout.mesh, PartitionSpec()))
    out = dispatch.run(_stated, x, layout)
    if not isinstance(out, ShardArray):
        return ShardArray(out, layout)
    return sealed(out.padded, wanted) if wanted.run_time_sizes else out


def _on_other_mesh(x: ShardArray, target: Layout) -> ShardArray:
    """``x`` on the mesh of ``target``, split over the same mesh axes as it, with no gather.

    JAX moves only evenly split arrays between meshes. So the rows are packed to the front, in a
    length that both meshes divide.
    """
    packed_here: dict[int, Partition | None] = {}
    packed_there: dict[int, Partition | None] = {}
    margins = [(0, 0)] * x.ndim
    for dim, length in enumerate(x.shape):
        ends = x.layout.partitions[dim], target.partitions[dim]
        unit = math.lcm(*(p.shards for p in ends if p))
        total = max(-(-length // unit), 1) * unit if any(ends) else length
        for packed, p in zip((packed_here, packed_there), ends):
            if p:
                rows = total // p.shards
                sizes = np.clip(length - rows * np.arange(p.shards), 0, rows)
                packed[dim] = Partition(p.axes, sizes, rows)
        margins[dim] = (0, 0 if ends[0] else total - length)
    there = target.with_partial(None).with_partitions(packed_there)
    here = reshard(x, x.layout.with_partial(None).with_partitions(packed_here))
    with jax.set_mesh(here.layout.mesh):
        padded = jnp.pad(here.padded, margins)
    with jax.set_mesh(blocks.concrete_mesh(there)):
        moved = jax.device_put(padded, there.stored_sharding)
        return ShardArray(moved[tuple(map(slice, there.padded_shape(x.shape)))], there)
