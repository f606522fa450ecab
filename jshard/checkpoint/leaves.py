"""Turns each kind of leaf into a record and a plain array of logical shape, and back."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from jshard.array import ShardArray, blocks
from jshard.array.processes import without_mesh
from jshard.array.relayout import in_memory, reshard
from jshard.array.sources import holds_numbers, narrowed, unmasked
from jshard.checkpoint import placement, structure
from jshard.checkpoint.arrays import Stored
from jshard.exchange.routing import route
from jshard.io.loading import read_sharded
from jshard.io.pieces import resolved
from jshard.layout import Dynamic, Layout
from jshard.layout.request import request

Record = dict[str, Any]


def take_apart(x: Any) -> tuple[Record, Any]:
    """The record of a leaf, and the array to store for it if there is one."""
    padded = x.padded if isinstance(x, ShardArray) else x
    if isinstance(padded, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"A {type(padded).__name__} has no values. Save outside jit, after it ran.")
    if not isinstance(padded, jax.Array | np.ndarray | np.generic):
        return {"kind": "python", "value": structure.leaf_to_json(x)}, None
    record: Record = {"shape": list(x.shape)}
    if kind := blocks.memory_kind(x):
        record["memory_kind"] = kind
    if isinstance(x, ShardArray):
        sizes = [list(x.sizes(dim)) for dim in range(x.ndim)]
        record |= {"kind": "sharded", "layout": placement.describe_layout(x.layout), "sizes": sizes}
        if _has_route(x):
            record["route"] = _describe_route(x)
        x = resolved(x)
    elif isinstance(x, jax.Array):
        record |= {"kind": "jax", "sharding": placement.describe_sharding(x)}
        # Such a scalar gets its weak type back, so that it promotes as before.
        record["weak"] = not x.ndim and jax.typeof(x).weak_type
    elif holds_numbers(x.dtype):
        record["kind"] = "numpy scalar" if isinstance(x, np.generic) else "numpy"
        x = np.asarray(unmasked(x), x.dtype.newbyteorder("=") if not x.dtype.isnative else None)
    else:
        raise TypeError(f"An array of {x.dtype} does not hold numbers.")
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        record["key"] = str(jax.random.key_impl(getattr(x, "padded", x)))
        x = _with_rank(jax.random.key_data, x, 1)
    return record | {"stored_shape": list(x.shape), "dtype": x.dtype.name}, x


def _with_rank(fn: Any, x: Any, change: int) -> Any:
    """``fn``, which adds or takes away the last dim, the words of PRNG keys."""
    with without_mesh():
        if not isinstance(x, ShardArray):
            return fn(x)
        partitions = (*x.layout.partitions, None)[: x.ndim + change]
        return ShardArray(fn(x.padded), Layout(x.layout.mesh, partitions), x._sizes)


def put_together(record: Record, stored: Stored, like: Any) -> Any:
    """The array of a record, placed like ``like``, or as it was if that is ``None``."""
    _check_shape(record, like)
    where = _target(record, like)
    placed = isinstance(like, ShardArray | Layout | Sharding | PartitionSpec | jax.Array)
    placed = placed or getattr(like, "sharding", None) is not None
    kind = blocks.memory_kind(like) if placed else record.get("memory_kind")
    if kind and where is None:
        where = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    if kind and isinstance(where, Sharding):
        where = where.with_memory_kind(kind)
    if isinstance(where, NamedSharding):
        # Only a ShardArray can hold shards that differ in size.
        layout = request(record["shape"], where).layout
        where = layout if any(p.length % p.shards for p in layout.sharded.values()) else where
    lossy = jax.dtypes.canonicalize_dtype(stored.dtype) != stored.dtype
    if lossy and where is not np and record["kind"] in ("jax", "sharded"):
        raise ValueError(
            f"It holds {stored.dtype}, which would be rounded. Set jax_enable_x64, or put a NumPy "
            "array in its place in `like`."
        )
    x: Any
    if isinstance(where, Layout):
        with jax.set_mesh(blocks.concrete_mesh(where)):
            x = _sharded(record, stored, where, like, kind)
            x = in_memory(_routed(x, record.get("route"), like), kind)
    elif where is np:
        return stored[...][()] if record["kind"] == "numpy scalar" else stored[...]
    elif record.get("weak"):
        x = jax.device_put(blocks.weakened(jnp.asarray(stored[...]), True), where)
    elif where is None:
        x = jnp.asarray(narrowed(stored[...], "It"))
    else:
        dtype = jax.dtypes.canonicalize_dtype(stored.dtype)
        read = lambda rows: narrowed(stored[rows], "It")
        x = jax.make_array_from_callback(stored.shape, where, read, dtype)
    if "key" in record:
        x = _with_rank(lambda words: jax.random.wrap_key_data(words, impl=record["key"]), x, -1)
    return x


def _check_shape(record: Record, like: Any) -> None:
    if isinstance(like, ShardArray):
        # A run-time length belongs to the sample, and not to the layout.
        dims = zip(like.padded.shape, like.layout.partitions)
        shape = tuple(n if not p else p.name or p.length for n, p in dims)
    elif hasattr(like, "shape"):
        shape = tuple(like.shape)
    else:
        return
    saved = tuple(record["shape"])
    if len(shape) != len(saved) or any(a != b and type(a) is not str for a, b in zip(shape, saved)):
        raise ValueError(f"It has shape {saved}, but shape {shape} in `like`. Make them agree.")


def _target(record: Record, like: Any) -> Any:
    """A ``Layout``, a sharding, ``None`` for no device in particular, or ``np`` for the host."""
    kind = record["kind"]
    if isinstance(like, ShardArray | Layout):
        return like.layout if isinstance(like, ShardArray) else like
    if isinstance(like, Sharding | PartitionSpec):
        if kind == "sharded":
            return request(record["shape"], like).layout  # type: ignore[arg-type]
        return like if isinstance(like, Sharding) else NamedSharding(jax.sharding.get_mesh(), like)
    if isinstance(like, jax.Array):
        return like.sharding if like.committed or isinstance(like.sharding, NamedSharding) else None
    if isinstance(like, jax.ShapeDtypeStruct) and like.sharding is not None:
        if not isinstance(getattr(like.sharding, "mesh", None), AbstractMesh):
            return like.sharding
        if not jax.sharding.get_mesh().empty:
            return NamedSharding(jax.sharding.get_mesh(), like.sharding.spec)
    if kind.startswith("numpy") or (isinstance(like, np.ndarray) and "key" not in record):
        return np
    if kind == "sharded":
        return placement.layout_from(record["layout"])
    # Where `like` names no place, an array that was whole everywhere does not need its old mesh.
    split = record["sharding"] and any(record["sharding"]["spec"])
    return placement.sharding_from(record["sharding"]) if split or like is None else None


def _sharded(
    record: Record, stored: Any, layout: Layout, like: Any, kind: str | None = None
) -> ShardArray:
    sizes = {
        dim: Dynamic(p.name, p.capacity, _run_time_sizes(record, layout, dim, like))
        for dim, p in layout.sharded.items()
        if p.name
    }
    # A route or a pending reduction is made on the devices. Nothing else passes through them.
    plain = not (layout.partial or "route" in record or _has_route(like))
    x = read_sharded(stored, layout.with_partial(None), sizes, kind if plain else None)
    if layout.partial:
        x = reshard(x, layout, sizes)
    # Keeps the marks of derived partitions, so that the result has the tree structure of `like`.
    return ShardArray(x.padded, x.layout.with_partitions(layout.sharded), x._sizes)


def _run_time_sizes(record: Record, layout: Layout, dim: int, like: Any) -> Any:
    """Those of ``like`` if they have the saved length, else the saved ones if they fit."""
    p, length = layout.sharded[dim], record["shape"][dim]
    options = [like.sizes(dim)] if isinstance(like, ShardArray) and like._is_concrete else []
    options += [record["sizes"][dim]] if "sizes" in record else []
    fits = (s for s in options if (len(s), sum(s)) == (p.shards, length) and max(s) <= p.capacity)
    return next(fits, None)


def _has_route(x: Any) -> bool:
    return isinstance(x, ShardArray) and x._route is not None


def _describe_route(x: ShardArray) -> Record:
    """What `jshard.route` needs to make the route again. Its tables fit only today's boundaries."""
    into, capacity = x._route.plan.into, x._route.plan.ghost_capacity
    sizes = x._sizes[into.name] if into.name else into.sizes
    target = {"into": placement.describe_partition(into), "shape": [sum(sizes)]}
    return target | {"sizes": [list(sizes)], "ghost_capacity": capacity}


def _routed(x: ShardArray, saved: Record | None, like: Any) -> ShardArray:
    """``x`` with a route to the partition that ``like`` has one to, or else the saved array had."""
    owners = None
    if _has_route(like):
        into, capacity = like._route.plan.into, like._route.plan.ghost_capacity
        if into.name in like._sizes:
            sizes = like._sizes[into.name]
            owners = ShardArray(np.zeros(0), Layout(x.layout.mesh, [into]), {into.name: sizes})
        if not into.name or (not saved and like._is_concrete):
            saved = _describe_route(like)
    elif saved and not isinstance(like, ShardArray | Layout | Sharding | PartitionSpec):
        into, capacity = placement.partition_from(saved["into"]), saved["ghost_capacity"]
    else:
        return x
    if not saved:
        return x
    target = _sharded(saved, np.zeros(saved["shape"], bool), Layout(x.layout.mesh, [into]), owners)
    return route(x, target, ghost_capacity=capacity)
