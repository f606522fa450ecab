"""Pickles a ``ShardArray``. Devices cannot be pickled, so a mesh is stored by their ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jshard.array.seal import Seal
from jshard.layout import Layout, Partition

_REMEDY = "Use jshard.checkpoint, which restores on any mesh, or pickle np.asarray(x)."


class _StoredLayout(NamedTuple):
    platform: str
    device_ids: np.ndarray
    axis_names: tuple[str, ...]
    axis_types: tuple[AxisType, ...]
    partitions: tuple[Partition | None, ...]
    partial: dict[str, str]


def reduced(
    make: Callable[..., Any], padded: jax.Array, layout: Layout, seal: Seal | None, route: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The ``__reduce__`` of the array ``make(padded, layout, seal, route)``."""
    mesh = layout.mesh
    if not isinstance(mesh, Mesh) or mesh.is_multi_process:
        raise TypeError(f"Cannot pickle a ShardArray on {mesh}, which is not local. {_REMEDY}")
    where = mesh.devices.flat[0].platform, mesh.device_ids, mesh.axis_names, mesh.axis_types
    stored = _StoredLayout(*where, layout.partitions, dict(layout.partial))
    return _restored, (make, stored, *jax.device_get((padded, seal)), route)


def _restored(
    make: Callable[..., Any], stored: _StoredLayout, padded: Any, seal: Seal | None, route: Any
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
    layout = Layout(mesh, stored.partitions, stored.partial)
    seal = jax.device_put(seal, NamedSharding(mesh, PartitionSpec()))
    return make(jax.device_put(padded, layout.stored_sharding), layout, seal, route)
