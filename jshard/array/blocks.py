"""Which part of an array each device of a mesh holds, for code on the host.

A *place* gives a device's index along each mesh axis. Its *block* is its true rows, then padding.

>>> from jshard.array.blocks import global_rows
>>> global_rows(jshard.shard(np.ones(17), rows, sizes=(5, 0, 9, 3)).layout, {"x": 2})
(slice(5, 14, None),)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding

from jshard.array.processes import without_mesh
from jshard.layout import Layout

# On a CPU, JAX takes over a NumPy array that is aligned to this many bytes, and copies any other.
_ALIGNMENT = 64


def concrete_mesh(layout: Layout) -> Mesh:
    """The layout's mesh, which must have devices."""
    if not isinstance(layout.mesh, Mesh):
        raise ValueError(
            f"{layout.mesh} has no devices to hold data. Use a mesh from jax.make_mesh, or pass "
            "a jax.ShapeDtypeStruct for an abstract array."
        )
    return layout.mesh


def places(mesh: Mesh) -> dict[Any, dict[str, int]]:
    """The devices in mesh order, each with its place."""
    return {device: dict(zip(mesh.axis_names, at)) for at, device in np.ndenumerate(mesh.devices)}


def local_places(mesh: Mesh) -> dict[Any, dict[str, int]]:
    """Those of this process."""
    return {d: place for d, place in places(mesh).items() if d.process_index == jax.process_index()}


def shard_number(mesh: Mesh, place: dict[str, int], axes: Sequence[str]) -> int:
    """Which shard of ``axes`` the device at ``place`` holds."""
    number = 0
    for axis in axes:
        number = number * mesh.shape[axis] + place[axis]
    return number


def global_rows(layout: Layout, place: dict[str, int]) -> tuple[slice, ...]:
    """The part of the logical array that the device at ``place`` holds."""
    mesh = concrete_mesh(layout)
    return tuple(
        slice(*p.intervals[shard_number(mesh, place, p.axes)]) if p else slice(None)
        for p in layout.partitions
    )


def unpadded(rows: Sequence[slice]) -> tuple[slice, ...]:
    """The part of a block that holds these global ``rows``."""
    return tuple(slice(r.stop and r.stop - r.start) for r in rows)


def memory_kind(x: Any) -> str | None:
    """The memory kind of a sharding or of an array's, unless that is the devices' own memory."""
    x = getattr(x, "padded", x)
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", x)
    kind = getattr(sharding, "memory_kind", None)
    return None if kind == "device" else kind


def stored_sharding(layout: Layout, kind: str | None) -> NamedSharding:
    """The sharding of a padded array in the memory of that kind."""
    return layout.stored_sharding.with_memory_kind(kind) if kind else layout.stored_sharding


def build_padded(
    shape: Sequence[int],
    dtype: Any,
    layout: Layout,
    piece: Callable[[Any, dict[str, int]], Any],
    kind: str | None = None,
) -> jax.Array:
    """The padded array in which each local device holds ``piece(device, place)``, then zeros."""
    placed = []
    for device, place in local_places(concrete_mesh(layout)).items():
        rows = np.asarray(piece(device, place))
        block = zeros(layout.block_shape(shape), dtype)
        block[tuple(map(slice, rows.shape))] = rows
        placed.append(put(block.reshape(block.shape + (1,) * len(layout.partial)), device, kind))
    return joined(placed, shape, dtype, layout, kind)


def zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """A block to fill, which `put` hands to a CPU device without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + _ALIGNMENT, np.uint8)
    return np.ndarray(tuple(shape), dtype, spare, -spare.ctypes.data % _ALIGNMENT)


def put(block: np.ndarray, device: jax.Device, kind: str | None) -> jax.Array:
    """``block`` on ``device``, in the memory of that kind."""
    with jax.core.eval_context():  # Under jax.jit the block would become a tracer.
        return jax.device_put(block, make_single_device_sharding(device, memory_kind=kind))


def joined(
    placed: list[jax.Array], shape: Sequence[int], dtype: Any, layout: Layout, kind: str | None
) -> jax.Array:
    """The padded array of logical ``shape`` that has these blocks on this process's devices."""
    return jax.make_array_from_single_device_arrays(
        layout.padded_shape(shape), stored_sharding(layout, kind), placed, dtype=dtype
    )


def weakened(x: jax.Array, weak: bool) -> jax.Array:
    """``x`` with a weak type if ``weak``. Values lose theirs on a way through NumPy."""
    if not weak:
        return x
    with without_mesh(), jax.core.eval_context():
        y = jax.device_put(x, x.sharding.with_memory_kind("device")) if memory_kind(x) else x
        y = lax.convert_element_type_p.bind(y, new_dtype=x.dtype, weak_type=True, sharding=None)
        return jax.device_put(y, x.sharding) if x.committed else y


def local_pieces(padded: jax.Array, layout: Layout) -> dict[Any, tuple[tuple[slice, ...], Any]]:
    """Each local device's global rows and its unpadded piece, as a NumPy array, in mesh order."""
    padded = jax.device_put(padded, stored_sharding(layout, memory_kind(padded)))
    blocks = {s.device: s.data for s in padded.addressable_shards}
    pieces = {}
    for device, place in local_places(concrete_mesh(layout)).items():
        rows = global_rows(layout, place)
        index: Any = (*unpadded(rows), *[0] * len(layout.partial), ...)
        pieces[device] = rows, np.asarray(blocks[device])[index]
    return pieces
