"""Splits a call's arguments and results into arrays, which are traced, and all else, which is not.

For ``f(x, {"act": jnp.tanh}, n=3)`` the arrays are ``[x, 3]``, and the `Skeleton` that remains
holds the structure and ``jnp.tanh``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.tree_util import PyTreeDef

from jshard.array import dispatch

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
# An argument's index, or its keyword.
Position = int | str
INEXACT = (float, complex, np.inexact)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays: its structure, and its static leaves by their places."""

    tree: PyTreeDef
    static: Mapping[int, Any]

    @staticmethod
    def of(tree: Any) -> tuple[list[Any], Skeleton]:
        """The arrays of ``tree``, and the rest of it."""
        leaves, structure = jax.tree.flatten(tree)
        static = {i: leaves[i] for i in static_places(leaves, structure)}
        return [x for i, x in enumerate(leaves) if i not in static], Skeleton(structure, static)

    def filled(self, arrays: Iterable[Any]) -> Any:
        """The pytree with these arrays."""
        leaves = list(arrays)
        for place, value in self.static.items():
            leaves.insert(place, value.value if type(value) is Static else value)
        return self.tree.unflatten(leaves)

    def arrays_of(self, leaves: Iterable[Any]) -> list[Any]:
        """Of one item for each leaf, those that belong to arrays."""
        return [x for i, x in enumerate(leaves) if i not in self.static]


@dataclasses.dataclass(frozen=True)
class Static:
    """A leaf that stands for a static ``value`` of any structure."""

    value: Any = dataclasses.field(compare=False)
    key: Any

    @staticmethod
    def of(value: Any) -> Static:
        return value if isinstance(value, Static) else Static(value, _exactly(value))


def _exactly(value: Any) -> tuple[type, Any]:
    """A key for ``value``. By ``==``, 1 is 1.0 and True, 0.0 is -0.0, and NaN is not NaN."""
    if isinstance(value, INEXACT):
        return type(value), np.asarray(value).tobytes()
    return type(value), tuple(map(_exactly, value)) if type(value) is tuple else value


@dataclasses.dataclass(frozen=True)
class Key:
    """Static leaves, as a key of a cache. Of floats it holds the bits, which tell 0.0 from -0.0."""

    values: tuple[Any, ...]
    floats: bytes = b""

    def __hash__(self) -> int:
        try:
            return hash(self.values)
        except TypeError as error:
            raise TypeError(
                f"jshard.jit got a leaf that is no array and so would be static ({error}), but it "
                "is not hashable. Make it hashable, or register it as a pytree."
            ) from None


def static_places(leaves: Sequence[Any], tree: PyTreeDef) -> list[int]:
    """Which leaves are static: all but arrays and numbers.

    Python's numbers are static too inside an equinox module, as under ``filter_jit``: its code
    branches on them, and they are not trained.
    """

    def is_traced(x: Any, in_module: bool) -> bool:
        if dispatch.is_sharded(x) or (hasattr(x, "dtype") and not isinstance(x, type)):
            return True
        return not in_module and (isinstance(x, numbers.Number) or core.valid_jaxtype(x))

    module = getattr(sys.modules.get("equinox"), "Module", ())
    inside = _inside(tree, module) if module else [False] * len(leaves)
    return [i for i, item in enumerate(zip(leaves, inside)) if not is_traced(*item)]


def _inside(tree: PyTreeDef, kind: Any) -> Iterator[bool]:
    """For each leaf, whether it lies in a node of that kind."""
    node = tree.node_data()
    if node is None or issubclass(node[0], kind):
        yield from [node is not None] * tree.num_leaves
    else:
        yield from (flag for child in tree.children() for flag in _inside(child, kind))


def positions(fn: Callable[..., Any], indices: Any, names: Any) -> frozenset[Position]:
    """The arguments that a pair of options names. As in JAX, either alone implies the other."""
    given = (keys for keys in (indices, names) if keys is not None)
    found = {key for keys in given for key in _as_tuple(keys)}
    if found and (indices is None or names is None):
        with contextlib.suppress(TypeError, ValueError):
            for i, p in enumerate(inspect.signature(fn).parameters.values()):
                if p.kind is p.POSITIONAL_OR_KEYWORD and found & {i, p.name}:
                    found |= {i, p.name}
    return frozenset(found)


def _as_tuple(keys: Any) -> tuple[Position, ...]:
    return (keys,) if isinstance(keys, str) or hasattr(keys, "__index__") else tuple(keys)


def made_static(chosen: Collection[Position], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments, with each of the ``chosen`` ones as one `Static` leaf."""
    at = lambda i: i in chosen or i - len(args) in chosen
    named = {name: Static.of(x) if name in chosen else x for name, x in kwargs.items()}
    return tuple(Static.of(x) if at(i) else x for i, x in enumerate(args)), named


def without_static(skeleton: Skeleton, arrays: Iterable[Any]) -> tuple[Args, Kwargs]:
    """The arguments as JAX's compiled functions take them, with the static ones left out."""
    blanks = {i: skeleton if type(x) is Static else None for i, x in skeleton.static.items()}
    args, kwargs = Skeleton(skeleton.tree, blanks).filled(arrays)
    named = {name: x for name, x in kwargs.items() if x is not skeleton}
    return tuple(x for x in args if x is not skeleton), named


def within(chosen: Collection[Position], args: Args, kwargs: Kwargs) -> Iterator[bool]:
    """For each leaf of the arguments, whether it lies in one of the ``chosen`` ones."""
    for (side, entry, *_), _ in jax.tree.leaves_with_path((args, kwargs)):
        keys = [entry.key] if side.idx else [entry.idx, entry.idx - len(args)]
        yield any(key in chosen for key in keys)


def labelled_leaves(fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, with its parameter's name and its path from there."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fn).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    leaves = []
    for (side, entry, *path), leaf in jax.tree.leaves_with_path((args, kwargs)):
        if side.idx == 0 and entry.idx >= len(names):
            name = f"argument {entry.idx - len(names)}"
        else:
            name = f"`{entry.key if side.idx else names[entry.idx]}`"
        leaves.append((name + jax.tree_util.keystr(tuple(path)), leaf))
    return leaves
