"""Tells whether an output is the gradient or the updated value of an argument.

A jaxpr does not say whose gradient a value is. What it shows is which equations belong to a
backward pass, and from which arrays of its own shape an output is made. If ``w`` is plain and
``x`` is sharded, ``w - 0.1 * grad(lambda w: (w * x).sum())(w)`` is computed in shards. It is a term
``w`` plus a gradient, so it comes back plain.
"""

from __future__ import annotations

from collections.abc import Sequence

from jshard import compat
from jshard.plan.graph import Node, Value
from jshard.source import Site


def is_backward(site: Site) -> bool:
    """Whether JAX made the equation by transposing another."""
    return bool(site.name_stack) and "transpose" in compat.transforms(site.name_stack)


def is_differentiated(site: Site) -> bool:
    """Whether the equation belongs to either pass of a derivative."""
    return bool(site.name_stack) and "jvp" in compat.transforms(site.name_stack)


def stands_for_plain(y: Value, alike: Sequence[Value]) -> bool:
    """Whether a sharded output is to come back plain. ``alike`` are the inputs of its shape."""
    if all(x.forward.axes for x in alike):
        return False
    gradients, terms, others = _sources(y)
    if not gradients or any(x.forward.sharded or _is_stated(x) for x in (*terms, *others)):
        return False
    if any(x in terms for x in alike) or not any(x.forward.axes for x in alike):
        return True
    return all(map(_is_for_plain, gradients))


def stands_for_sharded(y: Value, alike: Sequence[Value]) -> bool:
    """Whether the dims of the output ``y`` that nothing has split are to be like ``alike``'s."""
    if not alike or not all(x.forward.sharded for x in alike):
        return False
    gradients, terms, others = _sources(y)
    return bool(gradients or not y.from_plain) and not any(map(_is_stated, (*terms, *others)))


def is_gradient(y: Value) -> bool:
    """Whether ``y`` is a gradient or is updated by one, and has no constraint of its own."""
    return bool(_sources(y)[0]) and (is_backward(y.site) or y.site.op != "sharding_constraint")


def is_new_weight(y: Value) -> bool:
    """Whether the program makes ``y`` from nothing and uses it whole on sharded data, as a model's
    ``init`` does. Then it has a sharded length only by chance."""
    stack, seen = [y] if y.created_dims and y.from_plain else [], set[Node]()
    while stack:
        x = stack.pop()
        for user in set(x.users) - seen:
            seen.add(user)
            whole = not any(need.axes for z, need in user.inputs if z is x)
            if whole and any(need.sharded for _, need in user.inputs):
                return True
            stack += [z for z in user.results if z.from_plain and z.size == x.size]
    return False


def _is_stated(x: Value) -> bool:
    """Whether the user has said how ``x`` is split."""
    return x.site.op == "jshard_state"


def _alike(x: Value) -> list[Value]:
    """The operands that ``x`` is made from and that have its shape."""
    # A pairwise value has no node, or that of a loop over its tiles.
    if x.equation and (not x.node or "loop" in x.node.params):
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
        elif _is_stated(x) or not operands:
            ends[is_term and not _is_stated(x)].add(x)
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
    others = (z for product in products for z in product.operands if z is not factor)
    partners = [z for z in others if z.shape == factor.shape]
    if factor.from_plain:
        return all(z.from_plain for z in partners)
    return bool(partners) and all(z.from_plain and z not in passed for z in partners)
