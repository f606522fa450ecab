"""Makes a ``ShardArray`` from a whole array or from its pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jshard.array import blocks, dispatch, seal
from jshard.array.relayout import reshard, sealed
from jshard.array.shard_array import ShardArray
from jshard.layout import Dynamic, Layout
from jshard.layout.layout import shard_count
from jshard.layout.request import ShardingLike, Sizes, mesh_and_axes, request, sizes_by_dim


def shard(x: Any, sharding: ShardingLike, sizes: Sizes = None) -> Any:
    """Splits ``x`` over a mesh, at any boundaries.

    Args:
      x: anything with ``shape``, ``dtype`` and slicing, such as a memmap; each process reads only
        its own parts. A ``jax.ShapeDtypeStruct`` gives an abstract array for ``.lower``.
      sharding: a ``NamedSharding``, a ``PartitionSpec`` under ``jax.set_mesh``, or a `Layout`.
      sizes: each shard's row count, or a `Dynamic`; ``{dim: sizes}`` for several sharded dims. By
        default sizes differ by at most one, the larger first.

    Inside `jshard.jit` it states the layout of ``x``.

    >>> jshard.shard(np.ones((17, 3)), rows).sizes(0)
    (5, 4, 4, 4)
    """
    if not hasattr(x, "shape"):
        x = np.asarray(x)
    if isinstance(x, ShardArray | jax.core.Tracer) or dispatch.inside_program.value:
        return reshard(x, sharding, sizes)
    shape, dtype = tuple(x.shape), jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    wanted = request(shape, sharding, sizes)
    layout = wanted.layout
    if isinstance(x, jax.ShapeDtypeStruct):
        return _abstract(shape, dtype, layout)
    on_devices = isinstance(x, jax.Array) and not x.is_fully_replicated
    if layout.partial or jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return reshard(x, sharding, sizes)
    if on_devices and isinstance(x.sharding, NamedSharding):
        return reshard(x, sharding, sizes)
    source = np.asarray(x) if isinstance(x, jax.Array) else x
    static = wanted.static_layout
    read: dict[str, Any] = {}

    def piece(_: Any, place: dict[str, int]) -> Any:
        rows = blocks.global_rows(static, place)
        if str(rows) not in read:
            read[str(rows)] = source[rows]
        return read[str(rows)]

    return sealed(blocks.build_padded(shape, dtype, static, piece), wanted)


def _abstract(shape: Sequence[int], dtype: Any, layout: Layout) -> ShardArray:
    def struct(shape: Sequence[int], dtype: Any, sharding: NamedSharding) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    zeros = {name: [0] * p.shards for name, p in seal.dynamic_partitions(layout).items()}
    everywhere = NamedSharding(layout.mesh, PartitionSpec())
    leaves = jax.tree.map(
        lambda a: struct(a.shape, a.dtype, everywhere), seal.make_seal(layout, zeros)
    )
    padded = struct(layout.padded_shape(shape), dtype, layout.stored_sharding)
    return ShardArray(padded, layout, leaves)


def from_shards(
    pieces: Sequence[Any],
    sharding: ShardingLike,
    partial: Mapping[str, str] | None = None,
    *,
    sizes: Sizes = None,
) -> ShardArray:
    """Builds an array from one piece for each local device, in mesh order.

    Sizes are read from the pieces; every process of the mesh must make the call. Devices that
    differ only along a mesh axis which splits nothing hold the same piece, unless ``partial``
    (``{mesh axis: "sum" | "mean" | "max" | "min"}``) makes their pieces contributions to a pending
    reduction. ``sizes`` takes a `Dynamic`, or ``{dim: Dynamic}``, to make sizes run-time data.

    >>> jshard.from_shards([np.ones((n, 2)) for n in (3, 3, 3, 1)], rows).shape
    (10, 2)
    """
    if any(isinstance(p, jax.core.Tracer) for p in pieces):
        raise TypeError(
            "from_shards takes concrete pieces, but got a tracer. Call it outside jit and grad, "
            "or join the pieces with jnp.concatenate and call jshard.shard."
        )
    arrays = [np.asarray(p) for p in pieces]
    mesh, axes = mesh_and_axes(sharding, arrays[0].ndim if arrays else len(_spec(sharding)))
    if isinstance(sharding, Layout) and partial is None:
        partial = sharding.partial
    mesh = blocks.concrete_mesh(Layout(mesh, (), partial))
    places = blocks.local_places(mesh)
    dtype = _common_dtype(arrays, len(places), partial or {})
    shapes = _all_shapes(mesh, dict(zip(places, arrays)), dtype)
    found = {dim: _dim_sizes(mesh, shapes, dim, dim_axes) for dim, dim_axes in enumerate(axes)}
    shape = tuple(sum(found[dim]) for dim in found)

    given = sizes_by_dim(sizes, axes)
    for dim, wish in given.items():
        if isinstance(wish, Dynamic) and wish.sizes is None:
            given[dim] = Dynamic(wish.name, wish.capacity, found[dim])
    for dim, dim_axes in enumerate(axes):
        stated = sharding.partitions[dim] if dim_axes and isinstance(sharding, Layout) else None
        if stated and stated.name:
            given.setdefault(dim, Dynamic(stated.name, stated.capacity, found[dim]))
        elif dim_axes and not stated:
            given.setdefault(dim, found[dim])
    wanted = request(shape, sharding, given).with_partial(partial)
    layout = wanted.static_layout
    for dim, partition in layout.sharded.items():
        if partition.sizes != found[dim]:
            raise ValueError(
                f"The pieces have sizes {found[dim]} along dim {dim}, but {partition.sizes} were "
                "asked for. Build the array first, then call jshard.reshard."
            )
    by_device = dict(zip(places, arrays))
    _check_replicas(by_device, places, layout)
    return sealed(blocks.build_padded(shape, dtype, layout, lambda d, _: by_device[d]), wanted)


def _spec(sharding: Any) -> Any:
    return getattr(sharding, "spec", sharding)


def _common_dtype(arrays: Sequence[np.ndarray], devices: int, partial: Mapping[str, str]) -> Any:
    if len(arrays) != devices:
        raise ValueError(
            f"Got {len(arrays)} pieces, but this process has {devices} devices in the mesh. "
            "Give one piece a device, with zero rows for an empty shard."
        )
    dtypes = [jax.dtypes.canonicalize_dtype(a.dtype) for a in arrays]
    for i, array in enumerate(arrays):
        if dtypes[i] != dtypes[0]:
            raise ValueError(
                f"Piece {i} has dtype {array.dtype}, but piece 0 has dtype {arrays[0].dtype}. "
                "Cast the pieces to one dtype with `astype`."
            )
        if array.ndim != arrays[0].ndim:
            raise ValueError(
                f"Piece {i} has shape {array.shape}, but piece 0 has shape {arrays[0].shape}. "
                "Give every piece the same number of dims, empty ones too."
            )
    if "mean" in partial.values() and not jnp.issubdtype(dtypes[0], np.inexact):
        raise ValueError(f"A pending mean of {dtypes[0]} would be rounded. Use a float dtype.")
    return dtypes[0]


def _all_shapes(mesh: Any, arrays: Mapping[Any, np.ndarray], dtype: Any) -> np.ndarray:
    """The shape of every device's piece, in an array shaped like the mesh plus one dim."""
    ndim = next(iter(arrays.values())).ndim
    shapes = np.zeros((*mesh.devices.shape, ndim), np.int32)
    for place, device in np.ndenumerate(mesh.devices):
        if device in arrays:
            shapes[place] = arrays[device].shape
    if len(arrays) == mesh.size:
        return shapes
    kind = np.frombuffer(f"{dtype} with {ndim} dims".ljust(32).encode(), np.uint8)
    kinds = {bytes(k).decode().strip() for k in multihost_utils.process_allgather(kind)}
    if len(kinds) > 1:
        raise ValueError(f"The processes' pieces differ: {sorted(kinds)}. Make them agree.")
    return multihost_utils.process_allgather(shapes).sum(0)


def _dim_sizes(mesh: Any, shapes: np.ndarray, dim: int, axes: Sequence[str]) -> tuple[int, ...]:
    first: dict[int, tuple[int, tuple[int, ...]]] = {}
    for i, place in enumerate(np.ndindex(mesh.devices.shape)):
        number = blocks.shard_number(mesh, dict(zip(mesh.axis_names, place)), axes)
        shape = tuple(shapes[place].tolist())
        j, other = first.setdefault(number, (i, shape))
        if shape[dim] != other[dim]:
            why = f"both hold shard {number} of it" if axes else "it is not sharded"
            raise ValueError(
                f"Piece {i} has shape {shape} and piece {j} has shape {other}. They must agree "
                f"in dim {dim}, since {why}. Fix the pieces, or split that dim in the spec."
            )
    return tuple(first[n][1][dim] for n in range(shard_count(mesh, axes)))


def _check_replicas(
    arrays: Mapping[Any, np.ndarray], places: Mapping[Any, dict[str, int]], layout: Layout
) -> None:
    first: dict[tuple[int, ...], tuple[int, np.ndarray]] = {}
    for i, (device, array) in enumerate(arrays.items()):
        j, other = first.setdefault(tuple(places[device][a] for a in layout.axes), (i, array))
        if other is not array and not np.array_equal(array, other, equal_nan=True):
            raise ValueError(
                f"Pieces {j} and {i} differ, but the spec {layout.spec} makes them copies of one "
                "shard. Give equal pieces, split a dim over the other mesh axes, or pass "
                "`partial` if they are contributions to a reduction."
            )
