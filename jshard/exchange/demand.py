"""The exchange on demand: each shard asks the others for the rows that its indices name.

The indices are run-time data and shapes are static, so rows travel in messages of one size, as many
as it takes. All shards ask the shard one step on round the ring at once, then two steps on, and so
on. A step at which none needs a row costs nothing. Everything here runs inside `on_shards`:

    slots, table = demand.survey(owners, rows, asked, axes)
    ghosts = demand.fetch(block, table, 0)  # Point i has its row at slots[i], if that is < room.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import all_offsets, all_sizes, shard_index
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import rotate_by
from jshard.layout import Partition

_Carry = TypeVar("_Carry")

# Stands for no row, in a message that is not full.
NO_ROW = np.iinfo(np.int32).max
# A block takes this many messages. So the unused ends of messages add at most this share of a ring.
_MESSAGES_A_BLOCK = 32
_LEAST_MESSAGE_BYTES = 512
# Up to this many possible rows a point, a flag for each row is cheaper than a sort of the points.
_DENSE = 32


class _Table(NamedTuple):
    """What one shard needs of the others, step after step.

    Attributes:
      own: where each step's rows start in ``rows``, and their count last.
      shared: where they start among the slots, which leave room for the neediest shard.
      rows: distinct rows, each numbered within its owner's block.
    """

    own: jax.Array
    shared: jax.Array
    rows: jax.Array


@dataclasses.dataclass(frozen=True)
class Demand:
    """The static part of an exchange among the ``shards`` of mesh ``axes``.

    Attributes:
      rows: the capacity of a block.
      points: how many indices a shard has.
      message: the rows of one message, if the user has chosen that.
    """

    axes: tuple[str, ...]
    shards: int
    rows: int
    points: int
    message: int | None = None

    @property
    def fits(self) -> bool:
        """Whether int32 can number every remote row, and a block more."""
        return (self.shards + 1) * self.rows < NO_ROW

    @property
    def most(self) -> int:
        """The most distinct remote rows that a shard can name."""
        return min(self.points, (self.shards - 1) * self.rows)

    @property
    def room(self) -> int:
        """How many ghost rows a shard holds at a time."""
        return min(self.rows, 2 * self.points)

    @property
    def table_length(self) -> int:
        return 2 * self.shards + self.most

    def width(self, row_bytes: int) -> int:
        """The rows of one message."""
        usual = max(self.room // _MESSAGES_A_BLOCK, _LEAST_MESSAGE_BYTES // max(row_bytes, 1))
        return max(min(self.message or usual, self.rows, self.points), 1)

    def survey(
        self, owners: jax.Array, rows: jax.Array, asked: jax.Array, axes: Sequence[str]
    ) -> tuple[jax.Array, jax.Array]:
        """The slot of each point, or -1 unless it is ``asked`` of another shard, and the table.

        A point names one of the ``rows`` in the block of one of the ``owners``. ``axes`` are all
        the mesh axes along which points differ: their devices must send as many messages.
        """
        steps = (owners - shard_index(self.axes)) % self.shards
        asked, limit = asked & (steps != 0), (self.shards - 1) * self.rows
        keys = jnp.where(asked, (steps - 1) * self.rows + rows, limit).ravel().astype(np.int32)
        firsts = np.arange(self.shards, dtype=np.int32) * self.rows

        def distinct_keys() -> tuple[jax.Array, jax.Array]:
            rank = _rank_by_flags if limit <= _DENSE * self.points else _rank_by_sort
            ranks = rank(keys, limit)
            return ranks, none.at[jnp.where(keys < limit, ranks, NO_ROW)].set(keys, mode="drop")

        # Most chunks of indices that stay near home name no remote row at all.
        none = jnp.full(self.most, limit, np.int32)
        ranks, distinct = lax.cond(asked.any(), distinct_keys, lambda: (keys, none))
        own = _count_below(distinct, firsts, "left")
        counts = all_reduce(jnp.diff(own), axes, "max")
        shared = jnp.cumulative_sum(counts, include_initial=True, dtype=np.int32)
        slots = ranks.reshape(asked.shape) + jnp.take(shared - own, steps - 1, mode="clip")
        return jnp.where(asked, slots, -1), jnp.concatenate([own, shared, distinct % self.rows])

    def in_passes(
        self, table: jax.Array, visit: Callable[[jax.Array, _Carry], _Carry], carry: _Carry
    ) -> _Carry:
        """Updates ``carry = visit(first, carry)`` with the first of every `room` slots in use."""
        passes = -(-self._opened(table).shared[-1] // self.room)
        return lax.fori_loop(np.int32(0), passes, lambda i, c: visit(i * self.room, c), carry)

    def fetch(self, block: jax.Array, table: jax.Array, first: jax.Array) -> jax.Array:
        """The ghost rows from slot ``first`` on, of blocks whose rows are along dim 0."""
        return _fetch(self, block, table, first)

    def send(
        self,
        ghosts: Any,
        table: jax.Array,
        first: jax.Array,
        width: int,
        receive: Callable[[_Carry, jax.Array, Any], _Carry],
        carry: _Carry,
    ) -> _Carry:
        """Sends ghost rows to their owners, which do ``carry = receive(carry, rows, values)``.

        The arrays of ``ghosts`` start at slot ``first``, and have ``room + width`` rows. The rows
        of one message are distinct.
        """

        def visit(carry: _Carry, place: jax.Array, step: jax.Array, rows: jax.Array) -> _Carry:
            part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, place, width), ghosts)
            return receive(carry, *rotate_by((rows, part), self.axes, step))

        return self._each_message(table, first, width, visit, carry)

    def _opened(self, table: jax.Array) -> _Table:
        return _Table(*jnp.split(table, [self.shards, 2 * self.shards]))

    def _each_message(
        self, table: jax.Array, first: jax.Array, width: int, visit: Callable[..., Any], carry: Any
    ) -> Any:
        own, shared, distinct = self._opened(table)
        last, lane = jnp.minimum(first + self.room, shared[-1]), lax.iota(np.int32, width)

        def message(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            slot, carry = state
            step = (shared <= slot).sum(dtype=np.int32)
            at = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
            stop = jnp.minimum(jnp.minimum(slot + width, at(shared, step)), last)
            places = at(own, step - 1) + slot - at(shared, step - 1) + lane
            wanted = (places < at(own, step)) & (slot + lane < stop)
            rows = jnp.where(wanted, jnp.take(distinct, places, mode="clip"), NO_ROW)
            return stop, visit(carry, slot - first, step, rows)

        return lax.while_loop(lambda state: state[0] < last, message, (first, carry))[1]


@functools.partial(jax.jit, static_argnums=0)
def _fetch(demand: Demand, block: jax.Array, table: jax.Array, first: jax.Array) -> jax.Array:
    """A function of its own, so that the layers of a net share one trace."""
    width = demand.width(block.nbytes // len(block))

    def visit(ghosts: jax.Array, place: jax.Array, step: jax.Array, rows: jax.Array) -> jax.Array:
        answer = jnp.take(block, rotate_by(rows, demand.axes, step), 0, mode="clip")
        answer = rotate_by(answer, demand.axes, -step)
        # The next message overwrites the unused end of this one.
        return lax.dynamic_update_slice_in_dim(ghosts, answer, place, 0)

    ghosts = jnp.zeros((demand.room + width, *block.shape[1:]), block.dtype)
    return demand._each_message(table, first, width, visit, ghosts)


def holders(partition: Partition, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shard that holds each of some global ``rows``, and the row of its block."""
    offsets = jnp.asarray(all_offsets(partition))
    shards = _count_below((offsets + all_sizes(partition))[:-1], rows, "right")
    return shards, rows - jnp.take(offsets, shards, mode="clip")


def _count_below(ascending: jax.Array, values: Any, side: str) -> jax.Array:
    few = len(ascending) <= 64
    found = jnp.searchsorted(ascending, values, side, method="scan_unrolled" if few else "scan")
    return found.astype(np.int32)


def _rank_by_flags(keys: jax.Array, limit: int) -> jax.Array:
    """How many distinct keys are below each, for those that are below ``limit``."""
    flags = jnp.zeros(limit // 32 * 32 + 32, bool).at[keys].set(True).reshape(-1, 32)
    bits = np.uint32(1) << np.arange(32, dtype=np.uint32)[None]
    words = jnp.where(flags, bits, 0).sum(1, np.uint32)
    counts = lax.population_count(words).astype(np.int32)
    word, below = keys >> 5, (np.uint32(1) << (keys & 31).astype(np.uint32)) - 1
    within = lax.population_count(words[word] & below).astype(np.int32)
    return (counts.cumsum(dtype=np.int32) - counts)[word] + within


def _rank_by_sort(keys: jax.Array, limit: int) -> jax.Array:
    ordered = lax.sort(keys, is_stable=False)
    ranks = (jnp.diff(ordered, prepend=ordered[:1]) != 0).cumsum(dtype=np.int32)
    return ranks[_count_below(ordered, keys, "left")]
