"""The operation that makes a tile agree with the extremes which an earlier loop found in it.

No compiler promises that two loops round a value alike. So the loop that finds a row's largest
elements keeps a `Record` of them, and a later loop writes those into its own tile, and holds the
others below them. Where both loops do round alike, that changes nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching

from jshard.ops.primitive import BatchDims, batch_at_front

_Array = TypeVar("_Array")
# With fewer ties than this, as a point has among the cells of a grid, all are known by their index.
MOST_TIES = 9


class Record(NamedTuple, Generic[_Array]):
    """The best elements along one dim. Each array has that dim, at a length of its own.

    Attributes:
      values: the best values, in order. A maximum or a minimum has just one.
      places: the index of each, or for a single value those of its first ties. The largest int32
        stands for none.
      bound: the best value that is worse than the last of ``values``.
    """

    values: _Array
    places: _Array
    bound: _Array


@dataclasses.dataclass(eq=False)
class Wanted:
    """What the program reads of a `Record`, which is all that its loop has to find.

    Attributes:
      largest: whether larger values are better.
      ranked: whether it is that of a ``top_k``, with a value for each place.
      places: how many places are read. It grows until all the program's loops are known.
      bound: whether any value is pinned to it.
    """

    largest: bool
    ranked: bool
    places: int = 0
    bound: bool = False


def pinned(x: jax.Array, index: jax.Array, record: Record, dim: int, wanted: Wanted) -> jax.Array:
    """``x`` in agreement with ``record``. ``index`` numbers ``dim``, where ``x`` may not vary."""
    signed = jnp.asarray if wanted.largest else jnp.negative
    given, x, values, bound = x, signed(x), signed(record.values), signed(record.bound)
    first, last = (lax.index_in_dim(values, i, dim) for i in (0, -1))
    # Ties past the recorded places are known by being nearer to the last value than to the bound.
    tied = (x >= last) | (x - bound > last - x)
    if x.shape[dim] < len(index):
        # A tile that a mask rules out stays cheap only if nothing in it varies along the dim.
        y = jnp.where(tied, jnp.clip(x, last, first), jnp.minimum(x, bound))
        return jnp.where((y == x) | jnp.isnan(last), given, signed(y))
    index = jnp.expand_dims(index, [d for d in range(x.ndim) if d != dim])
    tied &= index > lax.index_in_dim(record.places, wanted.places - 1, dim)
    y = jnp.where(jnp.isnan(last), x, jnp.where(tied, last, jnp.minimum(x, bound)))

    def write(i: jax.Array | int, y: jax.Array) -> jax.Array:
        value = first if values.shape[dim] == 1 else lax.dynamic_index_in_dim(values, i, dim)
        return jnp.where(index == lax.dynamic_index_in_dim(record.places, i, dim), value, y)

    if wanted.places > MOST_TIES:
        y = lax.fori_loop(0, wanted.places, write, y, unroll=MOST_TIES)
    else:
        y = functools.reduce(lambda y, i: write(i, y), range(wanted.places), y)
    return jnp.where(y == x, given, signed(y))


def _on_whole(x: jax.Array, *record: jax.Array, dim: int, wanted: Wanted) -> jax.Array:
    return pinned(x, lax.iota(np.int32, x.shape[dim]), Record(*record), dim, wanted)


def _batch(
    args: Sequence[jax.Array], dims: BatchDims, *, dim: int, wanted: Wanted
) -> tuple[jax.Array, int]:
    return pin_p.bind(*batch_at_front(args, dims), dim=dim + 1, wanted=wanted), 0


# Bound as `pin_p.bind(x, *record, dim=dim, wanted=wanted)`, and only while a program is planned.
pin_p = core.Primitive("jshard_pin")
pin_p.def_impl(_on_whole)
pin_p.def_abstract_eval(lambda x, *_, **__: x)
batching.primitive_batchers[pin_p] = _batch
