"""What a tile of a pairwise value is made from.

In ``jnp.exp(x @ y.T)``, the exponential and the product have a `Recipe` each, and ``x`` and ``y.T``
are the leaves. One array may come up as several `Term`s, as ``x`` does in ``x @ x.T``.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jshard.array.alignment import Factor
from jshard.layout import DimLayout, Partition
from jshard.plan.describe import Analysis, Op
from jshard.plan.factors import Names
from jshard.plan.graph import Shape, Value
from jshard.rules.table import TileForm, tile_form

SEARCHES = ("reduce_max", "reduce_min", "argmax", "argmin", "top_k")


class Pairing(NamedTuple):
    """The ``partitions`` of the two dims of a pairwise value that want one mesh axis.

    ``others`` has those of its other split dims. ``serial`` is that of the first pairwise value
    that this one is made from. The value's own layout only says how it would be stored, which a
    sharding constraint may have ``stated``.
    """

    partitions: dict[int, Partition]
    others: dict[int, Partition]
    serial: int
    stated: bool = False


class Pairings(Analysis):
    """Which values of a program are pairwise."""

    def __init__(self) -> None:
        self.of_value: dict[Value, Pairing] = {}
        # The partitions of the pairwise values of each shape, unless other values have it too.
        self.of_shape: dict[Shape, dict[int, Partition] | None] = {}


def pairing_of(x: Value) -> Pairing | None:
    """``None`` unless ``x`` is pairwise."""
    return x.equation and x.equation.op.graph.analysis(Pairings).of_value.get(x)


def paired_dims(x: Value) -> dict[int, Partition]:
    """The partitions of the rows and of the columns, by dim. Empty unless ``x`` is pairwise."""
    return found.partitions if (found := pairing_of(x)) else {}


class Side(enum.IntEnum):
    """The two dims that want one mesh axis."""

    ROWS = 0
    COLUMNS = 1


# A dim is one of the sides, or is split over other mesh axes, as a batch is, or is whole.
Label = Side | Partition | None


class Term(NamedTuple):
    """A value, with a label for each of its dims."""

    value: Value
    labels: tuple[Label, ...]

    @property
    def is_thin(self) -> bool:
        """Whether it lacks one of the sides, or both."""
        return not all(side in self.labels for side in Side)


class Recipe(NamedTuple):
    """An operation on terms. ``labels`` has those of its factors that have one."""

    op: Op
    form: TileForm
    labels: Mapping[Factor | None, Side | Partition]
    operands: Sequence[Term]

    @property
    def kept(self) -> tuple[Label, ...]:
        """The labels of the results."""
        return tuple(map(self.labels.get, self.form.result))

    @property
    def reduced(self) -> list[Side | Partition]:
        return [label for f, label in self.labels.items() if f not in self.form.result]


def remade(x: Value, replaced: Mapping[Value, Value]) -> Value:
    """``x``, computed by its own operation from operands of which some are ``replaced``."""
    assert x.equation
    op, operands, place = x.equation
    return op.expand(op.bind, *(replaced.get(y, y) for y in operands))[place]


def is_float(x: Value | jax.core.ShapedArray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wanted(x: Value) -> dict[int, Partition]:
    """The partition that each dim wants. One row is not worth cutting into tiles."""
    return {d: p for d, p in _partitions(x).items() if x.shape[d] != 1}


def _partitions(x: Value) -> dict[int, Partition]:
    found = pairing_of(x)
    return dict(sorted((found.others | found.partitions).items())) if found else x.forward.sharded


def term_of(y: Value) -> Term:
    """A pairwise value, labelled by its own partitions."""
    labels = {d: p.declared() for d, p in _partitions(y).items()} | dict(zip(paired_dims(y), Side))
    return Term(y, tuple(map(labels.get, range(y.ndim))))


def recipe(
    op: Op,
    form: TileForm,
    operands: Sequence[Value],
    labels: Mapping[Factor | None, Side | Partition],
) -> Recipe:
    def term(x: Value, names: Names) -> Term:
        return Term(x, tuple(map(labels.get, names)))

    return Recipe(op, form, labels, list(map(term, operands, form.operands)))


def behind(
    roots: Iterable[Term], sides: Iterable[Partition], inside: Container[Value] = ()
) -> tuple[dict[Term, Recipe], list[Term]]:
    """The recipes of ``roots``, in the program's order, and the leaves that they start from.

    A thin term is a leaf, unless its value is to be made ``inside`` the loop.
    """
    axes = frozenset(a for p in sides for a in p.axes)
    recipes: dict[Term, Recipe] = {}
    leaves: dict[Term, None] = {}
    stack = list(roots)
    while stack:
        if (term := stack.pop()) in recipes or term in leaves:
            continue
        if (not term.is_thin or term.value in inside) and (made := _recipe_of(term, axes)):
            recipes[term] = made
            stack += made.operands
        else:
            leaves[term] = None
    return dict(sorted(recipes.items(), key=lambda item: item[0].value.serial)), list(leaves)


def _recipe_of(term: Term, axes: frozenset[str]) -> Recipe | None:
    """How to make a tile of ``term``, unless it is better read from memory."""
    x = term.value
    if not (x.equation and (form := tile_form(*x.equation[:2]))):
        return None
    op, operands, _ = x.equation
    # A product that is no larger than its operands, as in a dense layer, is dear to make again.
    contracts = op.name == "dot_general" and op.params["dimension_numbers"][0][0]
    if contracts and not pairing_of(x) and x.size <= sum(y.size for y in operands):
        return None
    # Made again, it might not agree with the extremes that were found where it is stored.
    if not pairing_of(x) and any(node.site.op in SEARCHES for node in x.users):
        return None
    labels = {f: label for f, label in zip(form.result, term.labels) if label is not None}
    if None in labels:
        return None
    for y, names in zip(operands, form.operands):
        for dim, p in wanted(y).items():
            if (factor := names[dim]) in labels:
                continue
            busy = axes.union(*(q.axes for q in labels.values() if isinstance(q, DimLayout)))
            summed = factor is not None and factor not in form.result
            if not (summed and form.fold in ("sum", "max", "min") and busy.isdisjoint(p.axes)):
                return None
            labels[factor] = p.declared()
    return recipe(op, form, operands, labels)
