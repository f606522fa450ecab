"""Which part of an array each device of a mesh holds, for code on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jshard.layout import Layout


def concrete_mesh(layout: Layout) -> Mesh:
    """The layout's mesh, which must have devices."""
    if not isinstance(layout.mesh, Mesh):
        raise ValueError(
            f"{layout.mesh} has no devices to hold data. Use a mesh from jax.make_mesh, or pass "
            "a jax.ShapeDtypeStruct for an abstract array."
        )
    return layout.mesh


def local_places(mesh: Mesh) -> dict[Any, dict[str, int]]:
    """This process's devices in mesh order, each with its index along every mesh axis."""
    return {
        device: dict(zip(mesh.axis_names, place))
        for place, device in np.ndenumerate(mesh.devices)
        if device.process_index == jax.process_index()
    }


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


def build_padded(
    shape: Sequence[int], dtype: Any, layout: Layout, piece: Callable[[Any, dict[str, int]], Any]
) -> jax.Array:
    """The padded array in which each local device holds ``piece(device, place)``, then zeros."""
    blocks = []
    for device, place in local_places(concrete_mesh(layout)).items():
        rows = np.asarray(piece(device, place))
        block = np.zeros(layout.block_shape(shape), dtype)
        block[tuple(map(slice, rows.shape))] = rows
        blocks.append(
            jax.device_put(block.reshape(block.shape + (1,) * len(layout.partial)), device)
        )
    return jax.make_array_from_single_device_arrays(
        layout.padded_shape(shape), layout.stored_sharding, blocks, dtype=dtype
    )


def local_pieces(padded: jax.Array, layout: Layout) -> dict[Any, tuple[tuple[slice, ...], Any]]:
    """Each local device's global rows and its unpadded piece, as a NumPy array, in mesh order."""
    blocks = {
        s.device: s.data for s in jax.device_put(padded, layout.stored_sharding).addressable_shards
    }
    pieces = {}
    for device, place in local_places(concrete_mesh(layout)).items():
        rows = global_rows(layout, place)
        true = (slice(None if r.stop is None else r.stop - r.start) for r in rows)
        index: Any = (*true, *[0] * len(layout.partial), ...)
        pieces[device] = rows, np.asarray(blocks[device])[index]
    return pieces
