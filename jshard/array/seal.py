"""The small leaves beside the padded one, made so that no pytree map corrupts them unseen.

Run-time sizes must be a leaf, and ``jax.tree.map`` applies its function to every leaf. So they
are stored as bits, after a sample 0 and a sample 1. Any pointwise function that tells 0 from 1
leaves them readable, and any other is found out. Each bit is followed later by its opposite, so
that a product or a maximum of two samples' bits does not read as a third set of sizes.

Contributions to a pending sum survive only linear functions, and those to a pending maximum only
comparisons with their like. A probe leaf shows what kind of function was applied.

Neither is data. A map that reduces each leaf drops them (`ShardArray.tree_unflatten`). For code
that adds up ``jax.tree.leaves`` itself, both end in an alarm: finite numbers whose sum or norm is
infinite, so that the result cannot pass for a right one.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jshard.layout import Layout, Partition

# A NumPy array, or a JAX array that may be traced.
Array: TypeAlias = Any

_PROBE = np.array([1, 0, -2, 2.0**-14, 2.0**15, -(2.0**15)], np.float32)
_ALARM = np.full(2, 2.0**127, np.float32)
# A gradient's bits are tiny and have no alarm, so that a norm over its leaves is right.
_GRADIENT_UNIT = 2.0**-40

LOST_SIZES = (
    "{} found that the run-time sizes of {!r} were lost: a function given to jax.tree.map outside "
    "jshard.jit made them constant, or mixed samples of different sizes. Do that step inside "
    "jshard.jit, or pass is_leaf so that it gets whole ShardArrays. For optax, use "
    "jshard.nn.wrap_optimizer."
)
LOST_PENDING = (
    "{} found that a function given to jax.tree.map outside jshard.jit was applied to each "
    "contribution of the pending reduction {}, which is not the same as applying it to their "
    "result. Do that step inside jshard.jit, or resolve the reduction first with jshard.unshard or "
    "jshard.reshard. For optax, use jshard.nn.wrap_optimizer."
)
REDUCED_PENDING = (
    "{} reduces each contribution of the pending reduction {}, which is not the same as reducing "
    "their result. Do that step inside jshard.jit, wrap an optax transformation in "
    "jshard.nn.wrap_optimizer, or resolve the reduction first with jshard.unshard."
)


class Seal(NamedTuple):
    """The bits of each ``Dynamic`` name's sizes, and the probe of a pending reduction."""

    sizes: dict[str, Array]
    probe: Array


def dynamic_partitions(layout: Layout) -> dict[str, Partition]:
    """The partitions of ``layout`` that have run-time sizes, by name."""
    return {p.name: p for p in layout.sharded.values() if p.name}


def make_seal(layout: Layout, sizes: Mapping[str, Array]) -> Seal | None:
    """The seal of an array with ``layout``, given the sizes of each name, traced or not."""
    codes = {}
    for name, partition in dynamic_partitions(layout).items():
        xp = _namespace(sizes[name])
        bits = (xp.asarray(sizes[name])[:, None] >> _places(partition)[None]) & 1
        bits = bits.ravel().astype(np.float32)
        codes[name] = xp.concatenate([np.arange(2, dtype=np.float32), bits, 1 - bits, _ALARM])
    if not codes and not layout.partial:
        return None
    return Seal(codes, np.concatenate([_PROBE, _ALARM]) if layout.partial else None)


def gradient_seal(seal: Seal | None) -> Seal | None:
    """The seal for the gradient of an array that has ``seal``."""

    def tiny(code: Array) -> Array:
        is_alarm = np.arange(code.shape[-1]) >= code.shape[-1] - len(_ALARM)
        return jnp.where(is_alarm, 0, code) * _GRADIENT_UNIT

    return seal and seal._replace(sizes={name: tiny(c) for name, c in seal.sizes.items()})


def read_sizes(code: Array, partition: Partition) -> tuple[Array, Array]:
    """The sizes that ``code`` holds, and whether it is still readable."""
    xp, places = _namespace(code), _places(partition)
    # Stacking samples stacks their codes, and only one set of sizes can describe the stack.
    codes = _rows(code, 2 + 2 * partition.shards * len(places))
    zero, one, values = codes[:, :1], codes[:, 1:2], codes[:, 2:]
    bits = abs(values - one) < abs(values - zero)
    near = abs(values - xp.where(bits, one, zero)) < abs(one - zero) / 1024
    own, opposite = bits[0].reshape(2, -1, len(places))
    sizes = (own.astype(np.int32) << places[None]).sum(1, np.int32)
    agree = (bits == bits[:1]).all() & (own != opposite).all()
    return sizes, near.all() & agree & (sizes <= partition.capacity).all()


def probe_intact(probe: Array, layout: Layout) -> Array:
    """Whether the contributions have been through nothing that changes their meaning."""
    probes = _rows(probe, len(_PROBE))
    linear = set(layout.partial.values()) <= {"sum", "mean"}
    expected = _PROBE[None] * (probes[:, :1] if linear else 1)
    return (abs(probes - expected) <= abs(expected) / 64).all()


def _rows(leaf: Array, width: int) -> Array:
    """One row for each sample that ``leaf`` holds, without the alarm."""
    rows = _namespace(leaf).asarray(leaf).reshape(-1, width + len(_ALARM))
    return rows[:, :width].astype(np.float32)


def _places(partition: Partition) -> np.ndarray:
    return np.arange(partition.capacity.bit_length(), dtype=np.int32)


def _namespace(x: object) -> ModuleType:
    return jnp if isinstance(x, jax.core.Tracer) else np
