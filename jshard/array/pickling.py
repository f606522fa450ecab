"""Pickles a ``ShardArray``. Devices cannot be pickled, so a mesh is stored by their ids.

>>> import pickle
>>> pickle.loads(pickle.dumps(jshard.shard(np.ones(5), rows, (2, 0, 2, 1)))).sizes(0)
(2, 0, 2, 1)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jshard.array import blocks
from jshard.array.packed import Packed
from jshard.layout import Layout, Partition

_REMEDY = "Use jshard.checkpoint, which restores on any mesh, or pickle np.asarray(x)."


class _StoredMesh(NamedTuple):
    platform: str
    device_ids: np.ndarray
    axis_names: tuple[str, ...]
    axis_types: tuple[AxisType, ...]


class _StoredArray(NamedTuple):
    padded: np.ndarray
    partitions: tuple[Partition | None, ...]
    partial: dict[str, str]
    # Older pickles lack these.
    weak: bool = False
    memory_kind: str | None = None


def reduced(
    make: Callable[..., Any], x: Packed, sizes: Mapping[str, tuple[int, ...]]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The ``__reduce__`` of the array ``make(x.padded, x.layout, sizes, x.route)``."""
    mesh = x.layout.mesh
    if not isinstance(mesh, Mesh) or mesh.is_multi_process:
        raise TypeError(f"Cannot pickle a ShardArray on {mesh}, which is not local. {_REMEDY}")

    def stored(x: Packed) -> _StoredArray:
        values = jax.device_get(x.padded), x.layout.partitions, dict(x.layout.partial)
        return _StoredArray(*values, jax.typeof(x.padded).weak_type, blocks.memory_kind(x))

    where = mesh.devices.flat[0].platform, mesh.device_ids, mesh.axis_names, mesh.axis_types
    arrays = jax.tree.map(stored, (x, x.route), is_leaf=lambda x: isinstance(x, Packed))
    return _restored, (make, _StoredMesh(*where), arrays, dict(sizes))


def _restored(
    make: Callable[..., Any], stored: _StoredMesh, arrays: Any, sizes: Mapping[str, Any]
) -> Any:
    present = {d.id: d for d in jax.local_devices() if d.platform == stored.platform}
    if stored.platform == "cpu":
        present = {d.id: d for d in jax.local_devices(backend="cpu")}
    if not present.keys() >= set(stored.device_ids.flat):
        raise ValueError(
            f"This ShardArray was pickled on the {stored.platform} devices "
            f"{stored.device_ids.tolist()}, and this process has {sorted(present)}. {_REMEDY}"
        )
    devices = np.vectorize(present.get, [object])(stored.device_ids)
    mesh = Mesh(devices, stored.axis_names, stored.axis_types)

    def placed(x: _StoredArray) -> Packed:
        layout = Layout(mesh, x.partitions, x.partial)
        padded = jax.device_put(x.padded, blocks.stored_sharding(layout, x.memory_kind))
        return Packed(blocks.weakened(padded, x.weak), layout)

    x, route = jax.tree.map(placed, arrays, is_leaf=lambda x: isinstance(x, _StoredArray))
    return make(x.padded, x.layout, sizes, route)
