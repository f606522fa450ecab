"""Changes the layout of an array: `reshard`, `align` and `unshard`.

>>> x = jshard.shard(np.arange(17.0), rows)
>>> jshard.reshard(x, sizes=(5, 0, 9, 3)).sizes(0)
(5, 0, 9, 3)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jshard.array import blocks, dispatch, markers, sources
from jshard.array.shard_array import ShardArray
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


def from_stored(padded: jax.Array, wanted: Request) -> ShardArray:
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
    return ShardArray(padded, layout, sizes)


def abstract(
    shape: Sequence[int], dtype: Any, layout: Layout, kind: str | None, weak: bool = False
) -> ShardArray:
    """An array with a type and a layout but no values."""
    sharding = blocks.stored_sharding(layout, kind)
    padded = jax.ShapeDtypeStruct(
        layout.padded_shape(shape), dtype, sharding=sharding, weak_type=weak
    )
    return ShardArray(padded, layout)


def reshard(x: Any, sharding: ShardingLike | None = None, sizes: Sizes = None) -> Any:
    """Gives ``x`` new boundaries or a new spec, moving only the rows that change owner.

    With no arguments it rebalances. With ``sizes`` alone, dims that it does not name keep their
    boundaries. It resolves pending reductions, runs on device, and is differentiable.

    >>> x = jshard.shard(np.ones(17), rows, sizes=(5, 0, 9, 3))
    >>> jshard.reshard(x).sizes(0), jshard.reshard(x, sizes=(0, 0, 17, 0)).sizes(0)
    ((5, 4, 4, 4), (0, 0, 17, 0))
    """
    if dispatch.is_traced(x):
        return markers.state(x, sharding, sizes)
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
    with jax.core.eval_context():
        return x._with(jax.device_put(x.padded, blocks.stored_sharding(x.layout, kind)))


def align(x: Any, like: Any) -> Any:
    """Reshards ``x`` to the boundaries of ``like``, with dims matched from the right.

    >>> a = jshard.shard(np.ones((17, 3)), rows, sizes=(5, 0, 9, 3))
    >>> jshard.align(jshard.shard(np.ones((17, 1)), rows), like=a).sizes(0)
    (5, 0, 9, 3)
    """
    if dispatch.is_traced(x, like):
        return markers.like(x, like)
    if not isinstance(like, ShardArray):
        raise TypeError(f"`like` must be a ShardArray, got {type(like).__name__}. Shard it first.")
    x = _as_shard_array(x)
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
        if dispatch.is_traced(x):
            return markers.whole(x) if isinstance(x, jax.core.Tracer | ShardArray) else x
        x = _as_shard_array(x) if isinstance(x, jax.Array) else x
        if not isinstance(x, ShardArray):
            return x
        everywhere = NamedSharding(x.layout.mesh, PartitionSpec())
        with jax.core.eval_context():
            if x._static_layout is not x.layout:
                # On device, each new length costs a compilation. But NumPy lacks some types.
                if sources.holds_numbers(x.dtype) and not x.weak_type:
                    return jax.make_array_from_process_local_data(everywhere, np.asarray(x))
                x = ShardArray(x.padded, x._static_layout)
            return jax.device_put(dispatch.run(markers.whole, x), everywhere)

    return jax.tree.map(whole, tree)


def _as_shard_array(x: Any) -> Any:
    """A ``jax.Array`` that is split over a mesh, seen as the ``ShardArray`` that it equals."""
    if isinstance(x, ShardArray):
        return x
    if not isinstance(x, jax.Array):
        return sources.narrowed(x)
    sharding = x.sharding
    if not isinstance(sharding, NamedSharding) or x.is_fully_replicated or not x.size:
        return x
    return ShardArray(x, request(x.shape, sharding).layout)


def _moved(x: Any, wanted: Request) -> ShardArray:
    """``x`` in the layout asked for. Run-time sizes are moved as the static sizes they now are."""
    layout = wanted.static_layout
    # Under a transformation that has no tracer in `x`, the result is still a constant.
    with jax.core.eval_context():
        if isinstance(x, ShardArray):
            x = ShardArray(x.padded, x._static_layout) if x._sizes else x
            if not same_mesh(x.layout.mesh, layout.mesh):
                x = _on_other_mesh(x, layout)
        elif isinstance(layout.mesh, Mesh):
            x = jax.device_put(x, NamedSharding(layout.mesh, PartitionSpec()))
        out = dispatch.run(markers.state, x, layout, None)
        if not isinstance(out, ShardArray):
            return ShardArray(jax.device_put(out, layout.stored_sharding), layout)
    return from_stored(out.padded, wanted) if wanted.run_time_sizes else out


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
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):  # JAX cannot pad keys.
            words = jnp.pad(jax.random.key_data(here.padded), [*margins, (0, 0)])
            padded = jax.random.wrap_key_data(words, impl=jax.random.key_impl(here.padded))
        else:
            padded = jnp.pad(here.padded, margins)
    with jax.set_mesh(blocks.concrete_mesh(there)):
        moved = jax.device_put(padded, there.stored_sharding)
        return ShardArray(moved[tuple(map(slice, there.padded_shape(x.shape)))], there)
