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

from jshard.array import ShardArray
from jshard.exchange.demand import Demand
from jshard.exchange.ring import permute
from jshard.layout import Partition

STALE = (
    "{} found that the route of {} no longer fits its indices: a function given to jax.tree.map "
    "under jax.jit changed them both. Compute on the indices inside jshard.jit, or pass is_leaf so "
    "that the function gets whole ShardArrays."
)


class GhostRound(NamedTuple):
    """One ``ppermute`` of ``rows`` ghost rows, between (owner, user) ``pairs`` of shards."""

    pairs: tuple[tuple[int, int], ...]
    rows: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static part of a route: the partition that it serves, and the rounds over mesh ``axes``.

    ``rounds`` is ``None`` where rows are asked for as the program runs. A ``tame`` route has no
    index below -1 or above the length, so that narrowing them, or wrapping them round a longer dim,
    changes no other.
    """

    into: Partition
    axes: tuple[str, ...]
    rounds: tuple[GhostRound, ...] | None
    ghost_capacity: int | None = None
    tame: bool = False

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
    owners: ShardArray | None
    checksum: jax.Array
    plan: Plan = dataclasses.field(metadata={"static": True})


@jax.jit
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


def is_readable(x: Any) -> bool:
    """Whether ``x`` has a route whose leaves still have their types."""
    route = getattr(x, "_route", None)
    if route is None or x.dtype.kind not in "iu":
        return False
    leaves = (route.slots.padded, route.table.padded, route.checksum)
    types = [(np.int32, x.padded.ndim), (np.int32, 1), (np.uint32, 0)]
    return [(leaf.dtype, leaf.ndim) for leaf in leaves] == types


def is_traced(x: ShardArray) -> bool:
    """Whether ``x`` has a route that only the running program can check."""
    return is_readable(x) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((x.padded, x._route))
    )


def without_stale_route(x: Any) -> Any:
    """``x``, less a route that ``jax.tree.map`` has changed along with the indices."""
    if not is_readable(x) or not x._is_concrete or is_traced(x):
        return x
    if "_route_intact" not in vars(x):
        route = x._route
        with jax.ensure_compile_time_eval():
            found = checksum(x.padded, route.slots.padded, route.table.padded)
        vars(x)["_route_intact"] = int(np.asarray(found)) == int(np.asarray(route.checksum))
    return x if vars(x)["_route_intact"] else ShardArray(x.padded, x.layout, x._seal)


def owners(label: str, x: Any) -> list[tuple[str, ShardArray]]:
    """The labelled array that has the run-time sizes for which the route of ``x`` was made."""
    found = x._route.owners if is_readable(x) else None
    return [] if found is None else [(f"the route of {label}", found)]
