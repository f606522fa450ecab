"""How a scatter's updates combine with a block, and with rows that other devices send back.

For ``x.at[i].add``, ghost rows start at zero and are added to their owners' rows. For
``x.at[i].set``, each row also carries the global position of its update, so that the last one wins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.reduce import all_reduce, identity, minus_zero, signed_sum
from jshard.ops.indexing.points import Points

_METHODS = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}
SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
    "set": lax.scatter,
}


class Accumulator(NamedTuple):
    """A block, and for an overwrite the global order of the update that each element holds."""

    block: jax.Array
    stamps: Any


class Updates(NamedTuple):
    """Values, with their coordinates and, for an overwrite, their global order."""

    coordinates: jax.Array
    values: jax.Array
    order: Any


class Combiner(NamedTuple):
    """How a scatter combines.

    Attributes:
      kind: "sum", "prod", "max", "min", "set", or "apply" for a function of the user's.
      scatter: the one-device scatter, called like ``lax.scatter_add``.
      lengths: if repeated indices must be told apart, the logical lengths of the values.
      signed_zeros: whether the operand may hold a -0, which a plain all-reduce would make +0.
    """

    kind: str
    scatter: Callable[..., jax.Array]
    lengths: Sequence[Any] | None = None
    signed_zeros: bool = True

    def identity(self, dtype: np.dtype) -> np.ndarray:
        """What a ghost row holds before any update."""
        if self.kind == "sum":
            return minus_zero(dtype)
        return np.asarray(0 if self.kind == "set" else identity(self.kind, dtype), dtype)

    def reduced(self, updates: jax.Array, axes: Sequence[str]) -> jax.Array:
        """What the devices along ``axes`` have written over the `identity`, combined."""
        if self.kind == "sum" and self.signed_zeros:
            return signed_sum(updates, axes)
        return all_reduce(updates, axes, self.kind)

    def target(self, points: Points, block: jax.Array) -> Accumulator:
        """``block``, before any update."""
        if self.lengths is None:
            return Accumulator(block, None)
        apart = (*points.access.indexed, *points.access.batch)
        shape = [n if d in apart else 1 for d, n in enumerate(block.shape)]
        return Accumulator(block, jnp.zeros(shape, np.int32))

    def write(self, points: Points, target: Accumulator, updates: Updates) -> Accumulator:
        """Applies the updates whose coordinates lie in the block."""
        (block, stamps), (coordinates, values, order) = target, updates
        if stamps is not None:
            stamps = points.write(lax.scatter_max, stamps, coordinates, order)
            latest = (points.read(stamps, coordinates) == order).reshape(*points.shape, 1)
            coordinates = jnp.where(latest, coordinates, -1)
        return Accumulator(points.write(self.scatter, block, coordinates, values), stamps)

    def merge(
        self, target: Accumulator, dim: int, rows: jax.Array, theirs: Accumulator
    ) -> Accumulator:
        """Combines ghost rows with distinct ``rows`` of ``dim``. Those past its end are dropped."""
        (block, stamps), at = target, (*[slice(None)] * dim, rows)
        if stamps is None:
            return Accumulator(getattr(block.at[at], _METHODS[self.kind])(theirs.block), None)
        latest = jnp.where(theirs.stamps > stamps[at], theirs.block, block[at])
        return Accumulator(block.at[at].set(latest), stamps.at[at].max(theirs.stamps))
