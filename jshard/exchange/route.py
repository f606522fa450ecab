"""The routed exchange: each shard gets the remote rows that its indices name, once each.

Those *ghost* rows follow the shard's own in an extended block. If shard 0 has the rows 0 to 4 and
the indices [1, 7, 7], then shard 1 sends it row 7, and the indices name rows [1, 5, 5] of its
extended block. A `Plan` says who sends how many rows to whom, and a `Route` says which.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.demand import Demand
from jshard.exchange.ring import permute
from jshard.layout import Partition


class GhostRound(NamedTuple):
    """One ``ppermute`` of ``rows`` ghost rows, between (owner, user) ``pairs`` of shards."""

    pairs: tuple[tuple[int, int], ...]
    rows: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static part of a route: the partition that it serves, and the rounds over mesh ``axes``.

    ``rounds`` is ``None`` where rows are asked for as the program runs. A ``bounded`` route has no
    index below -1 or above the length, so that narrowing them, or wrapping them round a longer dim,
    changes no other.
    """

    into: Partition
    axes: tuple[str, ...]
    rounds: tuple[GhostRound, ...] | None
    ghost_capacity: int | None = None
    bounded: bool = False

    @property
    def ghosts(self) -> int:
        """How many ghost rows follow a shard's own, round after round."""
        return sum(r.rows for r in self.rounds or ())

    @property
    def table_length(self) -> int:
        return self.ghosts + 1

    def _spans(self) -> Iterator[tuple[GhostRound, int, int]]:
        starts = itertools.accumulate((r.rows for r in self.rounds or ()), initial=0)
        return ((r, start, start + r.rows) for r, start in zip(self.rounds or (), starts))

    def fetch(self, block: jax.Array, dim: int, table: jax.Array) -> list[jax.Array]:
        """Inside `on_shards`: the ghost rows of each round."""
        return [
            permute(jnp.take(block, table[lo:hi], dim, mode="clip"), self.axes, r.pairs)
            for r, lo, hi in self._spans()
        ]

    def returned(
        self, tree: Any, dim: int, start: int, table: jax.Array
    ) -> list[tuple[jax.Array, Any]]:
        """Inside `on_shards`: sends the ghost rows, from row ``start`` on, back to their owners.

        Returns, for each round, distinct rows of this shard and what came back for them. A row
        past the capacity stands for none.
        """
        found = []
        for r, lo, hi in self._spans():
            first, last = start + lo, start + hi
            part = jax.tree.map(lambda x, a=first, b=last: lax.slice_in_dim(x, a, b, 1, dim), tree)
            found.append((table[lo:hi], permute(part, self.axes, [p[::-1] for p in r.pairs])))
        return found


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    """The static part of a route that the program makes, for indices split over mesh ``axes``."""

    into: Partition
    axes: tuple[str, ...]
    demand: Demand

    @property
    def table_length(self) -> int:
        return self.demand.table_length + 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """What `jshard.route` attaches to an index array. Its arrays are `Packed`, not constants.

    Attributes:
      slots: shaped and split like the indices: one more than the row of the extended block that
        each names, so that the padding is zero.
      table: for each shard, the rows that it sends, round after round, and then the row of its
        extended block that holds global row 0, to which JAX clamps negative indices.
    """

    slots: Any
    table: Any
    plan: Plan = dataclasses.field(metadata={"static": True})
