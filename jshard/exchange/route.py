"""The routed exchange: each shard gets the remote rows that its indices name, once each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.ring import permute
from jshard.layout import Partition


class Round(NamedTuple):
    """One ``ppermute`` of ``rows`` ghost rows, between (owner, user) ``pairs`` of shards."""

    pairs: tuple[tuple[int, int], ...]
    rows: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static part of a route: the partition that it serves, and the rounds over mesh ``axes``.

    ``rounds`` is ``None`` where whole blocks go round the ring.
    """

    into: Partition
    axes: tuple[str, ...]
    rounds: tuple[Round, ...] | None

    @property
    def ghosts(self) -> int:
        """How many ghost rows follow a shard's own, round after round."""
        return sum(r.rows for r in self.rounds or ())

    def _spans(self) -> Iterator[tuple[Round, int, int]]:
        starts = itertools.accumulate((r.rows for r in self.rounds or ()), initial=0)
        return ((r, start, start + r.rows) for r, start in zip(self.rounds or (), starts))

    def extend(self, block: jax.Array, dim: int, table: jax.Array) -> jax.Array:
        """Inside `on_shards`: the block with its ghost rows after it."""
        ghosts = [
            permute(jnp.take(block, table[lo:hi], dim, mode="clip"), self.axes, r.pairs)
            for r, lo, hi in self._spans()
        ]
        return lax.concatenate([block, *ghosts], dim) if ghosts else block

    def returned(self, tree: Any, dim: int, table: jax.Array) -> Iterator[tuple[jax.Array, Any]]:
        """Inside `on_shards`: sends the ghost rows of extended blocks back to their owners.

        Yields, for each round, distinct rows of this shard and what came back for them. A row
        past the capacity stands for none.
        """
        for r, lo, hi in self._spans():
            first, last = self.into.capacity + lo, self.into.capacity + hi
            part = jax.tree.map(lambda x, a=first, b=last: lax.slice_in_dim(x, a, b, 1, dim), tree)
            yield table[lo:hi], permute(part, self.axes, [pair[::-1] for pair in r.pairs])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """What `jshard.route` attaches to an index array. The arrays are leaves, not constants.

    Attributes:
      slots: shaped and split like the indices: one more than the row of the extended block that
        each names, so that the padding is zero.
      table: for each shard, the rows that it sends, round after round, and then the row of its
        extended block that holds global row 0, to which JAX clamps negative indices.
      owners: if the target has run-time sizes, an array that has them too.
      checksum: of the indices and the tables, which shows whether a pytree map has changed them.
    """

    slots: Any
    table: Any
    owners: Any
    checksum: Any
    plan: Plan = dataclasses.field(metadata={"static": True})


def checksum(indices: jax.Array, slots: jax.Array, table: jax.Array) -> jax.Array:
    """A hash of the padded arrays of a route and of its true indices."""
    total = jnp.uint32(1)
    for x in (jnp.where(slots == 0, 0, indices), slots, table):
        words = x.astype(np.uint32)
        for dim in range(x.ndim):
            words = words * np.uint32(0x9E3779B1) + lax.broadcasted_iota(np.uint32, x.shape, dim)
            words = (words ^ (words >> 15)) * np.uint32(0x85EBCA6B)
        total = total * np.uint32(0x01000193) + (words ^ (words >> 13)).sum(dtype=np.uint32)
    return total
