"""Combines a scatter's updates with a block, and with the rows that other devices send back.

For ``x.at[i].add``, ghost rows start at zero and are added to their owners' rows. For
``x.at[i].set``, each row also carries the global position of its update, so that the last one wins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.reduce import all_reduce, identity, minus_zero, signed_sum
from jshard.ops.indexing.points import Coordinates, Points, only

# The kinds of scatter whose updates an all-reduce can combine.
FOLDS = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
_METHODS = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}


class Stamped(NamedTuple):
    """A block or some updates, and for an overwrite the global order of each update."""

    values: jax.Array
    stamps: jax.Array | None = None


class Combiner(NamedTuple):
    """How a scatter combines.

    Attributes:
      kind: "sum", "prod", "max", "min", "set", or "apply" for a function of the user's.
      scatter: the one-device scatter, called like ``lax.scatter_add``.
      signed_zeros: whether the operand may hold a -0, which a plain all-reduce would make +0.
    """

    kind: str
    scatter: Callable[..., jax.Array]
    signed_zeros: bool

    def identity(self, dtype: np.dtype) -> np.ndarray:
        """What a ghost row holds before any update."""
        if self.kind == "sum":
            return minus_zero(dtype)
        return np.asarray(identity(self.kind, dtype), dtype)

    def reduced(self, updates: jax.Array, axes: Sequence[str]) -> jax.Array:
        """What the devices along ``axes`` have written over the `identity`, combined."""
        if self.kind == "sum" and self.signed_zeros:
            return signed_sum(updates, axes)
        return all_reduce(updates, axes, self.kind)

    def write(self, points: Points, target: Stamped, at: Coordinates, updates: Stamped) -> Stamped:
        """Applies the updates whose coordinates lie in the block."""
        block, stamps = target
        if stamps is not None and updates.stamps is not None:
            stamps = points.write(lax.scatter_max, stamps, at, updates.stamps)
            at = only((points.read(stamps, at) == updates.stamps).reshape(points.shape), at)
        return Stamped(points.write(self.scatter, block, at, updates.values), stamps)

    def merge(self, target: Stamped, dim: int, rows: jax.Array, theirs: Stamped) -> Stamped:
        """Combines ghost rows with ``rows`` of ``dim``, which for an overwrite must be distinct.

        Those past its end are dropped.
        """
        (block, stamps), at = target, (*[slice(None)] * dim, rows)
        if stamps is None or theirs.stamps is None:
            combine = getattr(block.at[at], _METHODS[self.kind])
            return Stamped(combine(theirs.values, wrap_negative_indices=False))
        latest = jnp.where(theirs.stamps > stamps[at], theirs.values, block[at])
        return Stamped(block.at[at].set(latest), stamps.at[at].max(theirs.stamps))


def unwritten(points: Points, block: jax.Array) -> Stamped:
    """``block`` before any update. It has stamps if the points are ``single``."""
    apart = (*points.access.indexed, *points.access.batch)
    shape = [n if d in apart else 1 for d, n in enumerate(block.shape)]
    return Stamped(block, jnp.zeros(shape, np.int32) if points.single else None)
