"""Takes a pairwise value out of a loop or a rematerialised body without storing it.

Its thin leaves leave in its place, and it is made again outside.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jshard import compat
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.pairwise.region import (
    behind,
    paired_dims,
    term_of,
)


def _as_function(y: Value) -> tuple[Callable[..., jax.Array], list[Value]]:
    """The leaves behind ``y``, and ordinary JAX code that makes it from them."""
    recipes, terms = behind([term_of(y)], paired_dims(y).values())
    leaves = list(dict.fromkeys(term.value for term in terms))

    def make(*arrays: jax.Array) -> jax.Array:
        made = dict(zip(leaves, arrays))
        for x in (term.value for term in recipes):
            assert x.equation
            op, operands, place = x.equation
            out = op.bind(*(made[z] for z in operands))
            made[x] = out[place] if op.primitive.multiple_results else out
        return made[y]

    return make, leaves


def outside(op: Op, y: Value, leave: Callable[[Value], Value]) -> Callable[[], Value]:
    """Has the leaves behind ``y`` leave a body, and returns what makes ``y`` from those."""
    make, leaves = _as_function(y)
    left = list(map(leave, leaves))
    return lambda: op.expand(make, *left)[0]


def summed(
    op: Op, init: Value, carry: Value, following: Value, stack: Callable[[Value], Value | None]
) -> Callable[[], Value]:
    """The same for the last value of a scan's ``carry``, to which each turn only adds.

    ``stack`` gives a leaf as it is in every turn, or ``None`` for one that never changes.
    """
    make, leaves = _as_function(following)
    others = [x for x in leaves if x is not carry]
    stacks = list(map(stack, others))

    def term(_: None, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(others, arrays)) | {carry: jnp.zeros(carry.shape, carry.dtype)}
        return make(*(given[x] for x in leaves))

    def total(first: jax.Array, *arrays: jax.Array) -> jax.Array:
        dims = [None, *(y and 0 for y in stacks)]
        terms = jax.vmap(term, dims, axis_size=op.params["length"])(None, *arrays)
        return first + terms.sum(0, first.dtype)

    return lambda: op.expand(total, init, *(y or x for x, y in zip(others, stacks)))[0]


def is_less_to_stack(
    op: Op, carry: Value, following: Value, changing: Callable[[Value], bool]
) -> bool:
    """Whether the ``changing`` leaves of all turns take less memory than the carry would."""
    leaves = [x for x in _as_function(following)[1] if x is not carry and changing(x)]
    dynamic = sum(map(is_symbolic, carry.shape)) > 1
    return dynamic or op.params["length"] * sum(x.size for x in leaves) < carry.size


def is_only_added_to(body: Any, argument: int, result: int) -> bool:
    """Whether an argument of a jaxpr has no use but as one term of a result."""
    jaxpr = compat.open_jaxpr(body)[0]
    var = jaxpr.invars[argument]
    while True:
        uses = [eqn for eqn in jaxpr.eqns for x in eqn.invars if x is var]
        places = [i for i, x in enumerate(jaxpr.outvars) if x is var]
        if places or len(uses) != 1 or not _is_sum(uses[0]):
            return places == [result] and not uses
        (var,) = uses[0].outvars


def _is_sum(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("add", "add_any")
