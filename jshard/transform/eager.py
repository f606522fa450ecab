"""Lets ``jax.grad`` work from outside with neither ``jax.jit`` nor ``jax.set_mesh`` around it.

There JAX cannot make the first cotangent of a value whose mesh has Explicit axes. So replicated
results are typed with the same mesh in Auto axes, and are typed back when they return as arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard import compat
from jshard.array import dispatch
from jshard.layout.layout import all_auto


def lacks_mesh() -> bool:
    """Whether the caller is under ``jax.grad`` or its like, with no jit and no ``jax.set_mesh``."""
    return compat.is_tracing() and not compat.under_jit() and jax.sharding.get_abstract_mesh().empty


def call(fn: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """``fn(args, kwargs)``, with results that ``jax.grad`` can start from."""
    leaves, treedef = jax.tree.flatten((args, kwargs), dispatch.is_sharded)
    mesh = next((x.layout.mesh for x in leaves if dispatch.is_sharded(x)), None)
    out = fn(*jax.tree.unflatten(treedef, [retyped(x, mesh) for x in leaves]))
    # The caller's own Explicit arrays could not meet Auto results.
    if any(map(_is_explicit, leaves)):
        return out
    return jax.tree.map(_with_auto_axes, out, is_leaf=dispatch.is_sharded)


def retyped(x: Any, mesh: Mesh | AbstractMesh | None) -> Any:
    """``x`` with the axis types of ``mesh``, if `call` has made them Auto."""
    if not (mesh and mesh.explicit_axes and isinstance(x, jax.core.Tracer)):
        return x
    if jax.typeof(x).sharding.mesh != all_auto(mesh.abstract_mesh):
        return x
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))


def _is_explicit(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _with_auto_axes(x: Any) -> Any:
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) and _is_explicit(x) else None
    if value is None or not value.is_fully_replicated:
        return x
    return jax.device_put(x, NamedSharding(all_auto(value.sharding.mesh), PartitionSpec()))
