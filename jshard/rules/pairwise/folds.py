"""What a loop over tiles carries for each kind of reduction, and how a tile adds to it.

A state is a tuple of arrays with the dims of the reduction's results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import where_rows
from jshard.exchange.reduce import all_reduce, identity
from jshard.exchange.ring import reduce_shards
from jshard.rules.lax.sorting import sortable, unsorted
from jshard.rules.pairwise.region import Recipe
from jshard.rules.pairwise.tile import Tile, reduced

State = tuple[jax.Array, ...]
_NO_ROW = np.iinfo(np.int32).max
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
class Fold:
    """A sum, a product, an extreme or a bitwise reduction."""

    recipe: Recipe

    @property
    def kind(self) -> str:
        fold = str(self.recipe.form.fold)
        return "sum" if fold == "scatter" else fold.removeprefix("arg")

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
        if len(state) == 1 and self.kind in ("sum", "max", "min"):
            state = (all_reduce(state[0], axes, self.kind),)
        elif axes:
            state = reduce_shards(self.combine, state, axes)
        return [x.astype(y.dtype) for x, y in zip(self.results(state), self.recipe.op.avals)]

    def results(self, state: State) -> State:
        return state


def _full(shape: Sequence[int], fill: object, dtype: jax.typing.DTypeLike) -> jax.Array:
    return jnp.full(shape, np.asarray(fill).astype(dtype), dtype)


class Search(Fold):
    """``argmax`` or ``argmin``: the extreme so far and its row. A NaN wins, and then the first."""

    def start(self, shape: Sequence[int]) -> State:
        dtype = self.recipe.operands[0].value.dtype
        return _full(shape, identity(self.kind, dtype), dtype), _full(shape, _NO_ROW, np.int32)

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        (label,), labels = self.recipe.reduced, self.recipe.operands[0].labels
        x = tile.filled(operands[0], labels, [label], identity(self.kind, operands[0].dtype))
        dim = labels.index(label)
        extreme = getattr(x, self.kind)(dim, keepdims=True)
        rows = tile.filled(tile.indices(label), [label], [label], _NO_ROW)
        rows = lax.broadcast_in_dim(rows, x.shape, (dim,))
        return extreme.squeeze(dim), jnp.where((x == extreme) | (x != x), rows, _NO_ROW).min(dim)

    def combine(self, a: State, b: State) -> State:
        extreme = _COMBINE[self.kind](a[0], b[0])
        rows = (jnp.where((x == extreme) | (x != x), row, _NO_ROW) for x, row in (a, b))
        return extreme, jnp.minimum(*rows)

    def results(self, state: State) -> State:
        return state[1:]


class Top(Fold):
    """``top_k``: the best so far as integers that ascend, and their rows."""

    @property
    def dim(self) -> int:
        return self.recipe.operands[0].labels.index(self.recipe.reduced[0])

    def start(self, shape: Sequence[int]) -> State:
        dtype = sortable(jnp.zeros((), self.recipe.op.avals[0].dtype)).dtype
        return _full(shape, jnp.iinfo(dtype).max, dtype), _full(shape, _NO_ROW, np.int32)

    def part(self, operands: Sequence[jax.Array], tile: Tile) -> State:
        (label,), k = self.recipe.reduced, self.recipe.op.params["k"]
        x = jnp.moveaxis(tile.full(operands[0], self.recipe.operands[0].labels), self.dim, -1)
        rows, true = tile.filled(tile.indices(label), [label], [label], _NO_ROW), tile.mask(label)
        keys = sortable(x)
        if true is not None:
            keys = where_rows(true, x.ndim - 1, keys, jnp.iinfo(keys.dtype).min)
        if jnp.issubdtype(x.dtype, np.floating) and k < len(rows):
            # Far quicker than a sort. The padding is the NaN that lies below all other floats.
            best, places = lax.top_k(unsorted(keys, x.dtype), k)
            keys, rows = sortable(best), rows[places]
        found = ~keys, jnp.broadcast_to(rows, keys.shape)
        return tuple(jnp.moveaxis(y, -1, self.dim) for y in found)

    def combine(self, a: State, b: State) -> State:
        both = lax.sort([jnp.concatenate(pair, self.dim) for pair in zip(a, b)], self.dim, False, 2)
        return tuple(lax.slice_in_dim(y, 0, a[0].shape[self.dim], axis=self.dim) for y in both)

    def results(self, state: State) -> State:
        return unsorted(~state[0], self.recipe.op.avals[0].dtype), state[1]


def fold_of(recipe: Recipe) -> Fold:
    return {"argmax": Search, "argmin": Search, "top_k": Top}.get(recipe.op.name, Fold)(recipe)
