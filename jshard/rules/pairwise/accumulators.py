"""What a loop over tiles carries for each kind of reduction, and how a tile adds to it.

A state is a tuple of arrays with the dims of the reduction's results.

For ``(x @ y.T).sum(1)`` it is one running sum for each row of ``x``, to which a tile adds the sums
of its own rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.reduce import all_reduce, from_owner, identity, widened
from jshard.exchange.ring import reduce_shards
from jshard.plan.factors import Names
from jshard.rules.lax.sorting import sortable, unsorted
from jshard.rules.pairwise.clamp import NO_PLACE, RECORDED_TIES, Wanted
from jshard.rules.pairwise.multipliers import arranged
from jshard.rules.pairwise.region import Label, Recipe, Term
from jshard.rules.pairwise.tile import Tile, reduced

State = tuple[jax.Array, ...]
_COMBINE = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


@dataclasses.dataclass
class Accumulator:
    """A sum, a product, a bitwise reduction, or an extreme of exact numbers."""

    recipe: Recipe

    @property
    def roots(self) -> Sequence[Term]:
        """The terms whose tiles `part` takes."""
        return self.recipe.operands

    @property
    def labels(self) -> tuple[Label, ...]:
        """Those of every result."""
        return self.recipe.kept

    @property
    def avals(self) -> Sequence[jax.core.ShapedArray]:
        """The logical types of the results."""
        return self.recipe.op.avals

    @property
    def kind(self) -> str:
        fold = str(self.recipe.form.fold)
        return "sum" if fold == "scatter" else fold

    def start(self, shape: Sequence[int]) -> State:
        dtype = self.recipe.op.avals[0].dtype
        narrow = jnp.issubdtype(dtype, np.floating) and dtype.itemsize < 4
        return (_full(shape, identity(self.kind, dtype), np.float32 if narrow else dtype),)

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        return (reduced(self.recipe, operands, tile),)

    def combine(self, a: State, b: State) -> State:
        return (_COMBINE[self.kind](a[0], b[0]),)

    def finish(self, state: State, axes: Sequence[str]) -> list[jax.Array]:
        """The results, from the states of the devices along ``axes``."""
        if self.kind in ("sum", "max", "min"):
            state = (all_reduce(state[0], axes, self.kind),)
        elif axes:
            state = reduce_shards(self.combine, state, axes)
        return [state[0].astype(self.avals[0].dtype)]


@dataclasses.dataclass
class Stored:
    """In an `Accumulator`'s place: a term that is kept, tile by tile."""

    term: Term

    def __post_init__(self) -> None:
        self.roots, self.labels, self.avals = [self.term], self.term.labels, [self.term.value.aval]

    def start(self, shape: Sequence[int]) -> State:
        return (jnp.zeros(shape, self.avals[0].dtype),)

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        return tuple(operands)

    def combine(self, old: State, new: State) -> State:
        return new

    def finish(self, state: State, axes: Sequence[str]) -> list[jax.Array]:
        return [from_owner(state[0], True, axes)]


Exit = Accumulator | Stored


def _full(shape: Sequence[int], fill: object, dtype: jax.typing.DTypeLike) -> jax.Array:
    return jnp.full(shape, np.asarray(fill).astype(dtype), dtype)


@dataclasses.dataclass
class Rescaled(Accumulator):
    """A sum whose terms each have a factor ``exp(scale * (x - level))``; see `online_softmax`.

    In a tile, ``level`` is the maximum of ``x`` there, and its dims have the sum's ``names``. In
    the result, it is the maximum of all. The state is a sum and its level.
    """

    level: Term
    names: Names
    scale: float

    @property
    def roots(self) -> Sequence[Term]:
        return [*self.recipe.operands, self.level]

    @property
    def avals(self) -> Sequence[jax.core.ShapedArray]:
        (aval,) = self.recipe.op.avals
        return [jax.core.ShapedArray(aval.shape, self._dtype(aval.dtype))]

    def _dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)

    def start(self, shape: Sequence[int]) -> State:
        dims = zip(shape, self.recipe.form.result, self.labels)
        own = [n if f in self.names or label is not None else 1 for n, f, label in dims]
        return *super().start(shape), _full(own, -np.inf, self._dtype(self.level.value.dtype))

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        level = arranged(widened(operands[-1]), self.names, self.recipe.form.result)
        return *super().part(operands[:-1], tile), level

    def combine(self, a: State, b: State) -> State:
        level = jnp.maximum(a[1], b[1])

        def rescaled(total: jax.Array, own: jax.Array) -> jax.Array:
            # A sum with a level of -inf is zero, and must stay so at any other level.
            gap = jnp.where(own < np.inf, own, 0) - finite_or_zero(level)
            return total * jnp.exp(gap * self.scale).astype(total.dtype)

        return rescaled(*a) + rescaled(*b), level

    def finish(self, state: State, axes: Sequence[str]) -> list[jax.Array]:
        level = all_reduce(state[1], axes, "max")
        return [all_reduce(self.combine(state, (jnp.zeros_like(state[0]), level))[0], axes)]


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


@dataclasses.dataclass
class Search(Accumulator):
    """A maximum or a minimum along one side, or its index. The results are those of a `Record`.

    A NaN wins, and then the first. The state has only what is ``wanted``.
    """

    wanted: Wanted

    @property
    def searched(self) -> Term:
        return self.recipe.operands[0]

    @property
    def dim(self) -> int:
        return self.searched.labels.index(self.recipe.reduced[0])

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(None if d == self.dim else k for d, k in enumerate(self.searched.labels))

    @property
    def lengths(self) -> tuple[int, ...]:
        """Those of the record's arrays along the dim."""
        return 1, RECORDED_TIES, 1

    @property
    def avals(self) -> list[jax.core.ShapedArray]:
        x = self.searched.value
        dtypes = x.dtype, np.dtype(np.int32), x.dtype
        return [
            jax.core.ShapedArray(self._resized(x.shape, n), dtype)
            for n, dtype in zip(self.lengths, dtypes)
        ]

    def _resized(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])

    def _worst(self, shape: Sequence[int] = ()) -> jax.Array:
        dtype = self.searched.value.dtype
        return _full(shape, identity("max" if self.wanted.largest else "min", dtype), dtype)

    def _best(self, x: jax.Array) -> jax.Array:
        return (x.max if self.wanted.largest else x.min)(self.dim, keepdims=True)

    def _rows(self, tile: Tile) -> jax.Array:
        (label,) = self.recipe.reduced
        rows = tile.filled(tile.indices(label), [label], [label], NO_PLACE)
        return jnp.expand_dims(rows, [d for d in range(len(self.labels)) if d != self.dim])

    def start(self, shape: Sequence[int]) -> State:
        places = _full(self._resized(shape, self.wanted.places), NO_PLACE, np.int32)
        state = self._worst(shape), places, self._worst(shape)
        return state[: 3 if self.wanted.bound else 2 if self.wanted.places else 1]

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        x = tile.searched(operands[0], self.searched.labels, self.dim, self._worst())
        best, rows = self._best(x), self._rows(tile)
        if not self.wanted.places:
            return (best,)
        # A CPU reduces floats far faster than integers, and they number a tile's rows exactly.
        order = lax.broadcasted_iota(np.float32, rows.shape, self.dim)
        order = jnp.where(rows < NO_PLACE, order, np.inf)
        if x.shape[self.dim] > 1:
            order = jnp.where(_ties(x, best), order, np.inf)
        order = _least(order, self.dim, self.wanted.places, np.inf)
        places = rows.ravel().at[order.astype(np.int32)].get(mode="clip")
        places = jnp.where(order < np.inf, places, NO_PLACE)
        places = jnp.broadcast_to(places, self._resized(best.shape, self.wanted.places))
        return best, places, *self._bound(x, best)

    def combine(self, a: State, b: State) -> State:
        best = self._best(x := jnp.concatenate([a[0], b[0]], self.dim))
        if not self.wanted.places:
            return (best,)
        rows = [jnp.where(_ties(own[0], best), own[1], NO_PLACE) for own in (a, b)]
        places = _least(jnp.concatenate(rows, self.dim), self.dim, self.wanted.places, NO_PLACE)
        return best, places, *self._bound(jnp.concatenate([x, *a[2:], *b[2:]], self.dim), best)

    def _bound(self, x: jax.Array, best: jax.Array) -> State:
        wanted = self.wanted.bound
        return (self._best(jnp.where(_ties(x, best), self._worst(), x)),) if wanted else ()

    def finish(self, state: State, axes: Sequence[str]) -> list[jax.Array]:
        if len(state) == 1:
            state = (all_reduce(state[0], axes, "max" if self.wanted.largest else "min"),)
        elif axes:
            state = reduce_shards(self.combine, state, axes)
        places = _full(self._resized(state[0].shape, RECORDED_TIES), NO_PLACE, np.int32)
        if len(state) > 1:
            places = lax.dynamic_update_slice_in_dim(places, state[1], 0, self.dim)
        return [state[0], places, state[2] if len(state) > 2 else state[0]]


def _ties(x: jax.Array, best: jax.Array) -> jax.Array:
    return (x == best) | (x != x)


def _least(x: jax.Array, dim: int, count: int, none: float) -> jax.Array:
    """The ``count`` least of the distinct numbers along ``dim``, in order, and then ``none``."""
    found = [x.min(dim, keepdims=True)]
    while len(found) < count:
        found.append(jnp.where(x > found[-1], x, none).min(dim, keepdims=True))
    return jnp.concatenate(found, dim)


class TopK(Search):
    """``top_k``, with one element to spare, so that the bound is clear of the last that counts.

    The state has the values as integers that ascend from the best.
    """

    @property
    def lengths(self) -> tuple[int, ...]:
        count = self.recipe.op.params["k"] + 1
        return count, count, 1

    def start(self, shape: Sequence[int]) -> State:
        dtype = sortable(self._worst()).dtype
        keys = _full(shape, jnp.iinfo(dtype).max, dtype)
        state = keys, _full(shape, NO_PLACE, np.int32), lax.index_in_dim(keys, 0, self.dim)
        return state[: 2 + self.wanted.bound]

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        x, count, dim = tile.full(operands[0], self.searched.labels), self.lengths[0], self.dim
        keys, rows = sortable(x), self._rows(tile)
        keys = tile.filled(keys, self.searched.labels, self.recipe.reduced, _lowest(keys))
        if count >= x.shape[dim]:
            found = ~keys, jnp.broadcast_to(rows, keys.shape)
            return (*found, *self.start(self._resized(x.shape, 1))[2:])

        def by_keys(keys: jax.Array) -> Sequence[jax.Array]:
            return lax.top_k(keys, count, axis=dim)

        def by_floats(keys: jax.Array) -> Sequence[jax.Array]:
            # A CPU sorts integers in full, and puts floats in their total order, NaNs included.
            last = jnp.moveaxis(unsorted(keys, x.dtype), dim, -1)
            best, places = (jnp.moveaxis(y, -1, dim) for y in lax.top_k(last, count))
            return [sortable(best), places]

        on_cpu = by_floats if jnp.issubdtype(x.dtype, np.floating) else by_keys
        best, places = lax.platform_dependent(keys, cpu=on_cpu, default=by_keys)
        return self._with_bound(~best, rows.ravel()[places], ~keys)

    def combine(self, a: State, b: State) -> State:
        both = [jnp.concatenate(pair, self.dim) for pair in zip(a, b)]
        ordered = lax.sort(both[:2], self.dim, False, 2)
        keys, rows = (lax.slice_in_dim(y, 0, self.lengths[0], axis=self.dim) for y in ordered)
        return self._with_bound(keys, rows, jnp.concatenate(both[::2], self.dim))

    def _with_bound(self, keys: jax.Array, rows: jax.Array, others: jax.Array) -> State:
        if not self.wanted.bound:
            return keys, rows
        worse = others > lax.index_in_dim(keys, -1, self.dim)
        return keys, rows, jnp.where(worse, others, ~_lowest(keys)).min(self.dim, keepdims=True)

    def finish(self, state: State, axes: Sequence[str]) -> list[jax.Array]:
        state = reduce_shards(self.combine, state, axes) if axes else state
        dtype, bound = self.searched.value.dtype, lax.index_in_dim(state[-1], 0, self.dim)
        bound = unsorted(~bound, dtype) if self.wanted.bound else self._worst(bound.shape)
        return [unsorted(~state[0], dtype), state[1], jnp.fmax(bound, self._worst())]


def _lowest(keys: jax.Array) -> np.ndarray:
    return np.asarray(jnp.iinfo(keys.dtype).min, keys.dtype)
