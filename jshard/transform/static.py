"""Carries leaves that are not arrays, such as an activation function, through ``jax.jit``."""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend import core

from jshard.array import dispatch


@dataclasses.dataclass(frozen=True)
class _Hidden:
    """A pytree with no leaves, which turns into ``value`` when it is next unflattened."""

    # 1, 1.0 and True are equal.
    kind: type
    value: Any


jax.tree_util.register_pytree_node(_Hidden, lambda x: ((), x), lambda x, _: x.value)


def hidden(tree: Any) -> Any:
    """``tree`` with its static leaves in its structure, or ``tree`` itself if it has none.

    Python's numbers are static only inside an equinox module, as under ``filter_jit``: its code
    branches on them, and they are not trained.
    """

    def hide(tree: Any, in_module: bool) -> Any:
        def is_unit(x: Any) -> bool:
            return dispatch.is_sharded(x) or (not in_module and _is_module(x))

        def changed(x: Any) -> Any:
            if dispatch.is_sharded(x):
                return x
            if is_unit(x):
                return hide(x, True)
            has_values = hasattr(x, "dtype") and not isinstance(x, type)
            if has_values or (isinstance(x, numbers.Number) and not in_module):
                return x
            return x if core.valid_jaxtype(x) and not in_module else _hashed(x)

        old, treedef = jax.tree.flatten(tree, is_unit)
        new = list(map(changed, old))
        return tree if all(a is b for a, b in zip(new, old)) else jax.tree.unflatten(treedef, new)

    return hide(tree, False)


def has_traced_numbers(tree: Any) -> bool:
    """Whether an equinox module in ``tree`` has a tracer that may stand for a Python number."""
    modules = list(filter(_is_module, jax.tree.leaves(tree, _is_module)))
    leaves = jax.tree.leaves(modules, dispatch.is_sharded)
    types = (jax.typeof(x) for x in leaves if isinstance(x, jax.core.Tracer))
    return any(not aval.ndim and (aval.weak_type or aval.dtype == bool) for aval in types)


def _is_module(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("equinox"), "Module", ()))


def _hashed(x: object) -> _Hidden:
    if not isinstance(x, Hashable):
        raise TypeError(
            f"jshard.jit got a leaf of type {type(x).__name__}, which is no array and so would be "
            "static, but it is not hashable. Make it hashable, or register it as a pytree."
        )
    return _Hidden(type(x), x)
