"""Tells whether an output is the gradient or the updated value of a plain argument.

A jaxpr does not say whose gradient a value is. What it shows is which equations belong to a
backward pass, and from which arrays of its own shape an output is made.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import jax

from jshard import compat
from jshard.plan.graph import Value
from jshard.source import Site

# The keys that lead to a leaf of a pytree.
Path = tuple[Hashable, ...]


def is_backward(site: Site) -> bool:
    """Whether JAX made the equation by transposing another."""
    return bool(site.name_stack) and compat.is_transposed(site.name_stack)


def stands_for_plain(y: Value, path: Path, inputs: Sequence[tuple[Path, Value]]) -> bool:
    """Whether the sharded output ``y``, at ``path`` in the results, is to come back plain."""
    alike = [(p, x) for p, x in inputs if x.shape == y.shape]
    if all(x.forward.axes for _, x in alike):
        return False
    gradients, terms, others = _sources(y)
    if any(x.site.op == "jshard_state" for x in others):
        return False
    # An output in the same place of a like container as an argument stands for that argument.
    shared = [(_shared_keys(path, p), x) for p, x in alike]
    most = max(count for count, _ in shared)
    twins = [x for count, x in shared if most and count == most]
    if twins and not any(x.forward.axes for x in twins):
        return bool(gradients) or any(x in terms or x in others for x in twins)
    if twins or not gradients or any(x.forward.sharded for x in (*terms, *others)):
        return False
    if any(x in terms for _, x in alike) or not any(x.forward.axes for _, x in alike):
        return True
    return all(map(_is_for_plain, gradients))


def _shared_keys(a: Path, b: Path) -> int:
    """How many keys two paths share at their ends. Places in tuples alone say nothing."""
    count = next(
        (i for i, (p, q) in enumerate(zip(a[::-1], b[::-1])) if p != q), min(len(a), len(b))
    )
    named = (not isinstance(key, jax.tree_util.SequenceKey) for key in a[len(a) - count :])
    return count if any(named) else 0


def _alike(x: Value) -> list[Value]:
    """The operands that ``x`` is made from and that have its shape."""
    if x.pairing and x.equation:
        return [z for z in x.equation.operands if z.shape == x.shape]
    return [z for z, _ in x.node.inputs if z.shape == x.shape] if x.node else []


def _sources(y: Value) -> tuple[list[Value], set[Value], set[Value]]:
    """Where the arrays of ``y``'s shape that lead to it begin: results of a backward pass, other
    arrays that are terms of ``y``, and the rest."""
    gradients: list[Value] = []
    ends: dict[bool, set[Value]] = {True: set(), False: set()}
    stack, seen = [(y, True)], set()
    while stack:
        if (item := stack.pop()) in seen:
            continue
        seen.add(item)
        x, is_term = item
        operands = _alike(x)
        if is_backward(x.site):
            gradients.append(x)
        elif x.site.op == "jshard_state" or not operands:
            ends[is_term and x.site.op != "jshard_state"].add(x)
        else:
            scaled = x.site.op in ("mul", "div", "select_n") and len(operands) > 1
            stack += [(z, is_term and not scaled) for z in operands]
    return gradients, ends[True], ends[False]


def _is_for_plain(gradient: Value) -> bool:
    """For a shape that both kinds of argument have: whether the last factor of a gradient is one
    by which the forward pass multiplied a plain array, or comes from plain arrays alone."""
    operands = _alike(gradient)
    factors = [x for x in operands if not is_backward(x.site)]
    if len(factors) != 1:
        return bool(operands) and not factors and all(map(_is_for_plain, operands))
    (factor,) = factors
    passed = {z for x in operands if x is not factor for z in _alike(x)}
    products = [u for u in factor.users if u.site.op == "mul" and not is_backward(u.site)]
    partners = [
        z for u in products for z in u.operands if z is not factor and z.shape == factor.shape
    ]
    if factor.free:
        return all(z.free for z in partners)
    return bool(partners) and all(z.free and z not in passed for z in partners)
