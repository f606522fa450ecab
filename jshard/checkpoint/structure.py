"""A pytree's containers and Python values as JSON. Reading it imports and unpickles nothing."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
_PARSERS: dict[str, Any] = {"float": float, "complex": complex, "bytes": bytes.fromhex}
_LEAF = jax.tree.structure(0)


def to_json(value: Any) -> Any:
    """A Python value, or tuples, lists and dicts of them. Raises ``TypeError`` for any other."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (float, complex):
        return {kind.__name__: repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind in _SEQUENCES.values():
        return {kind.__name__: [to_json(item) for item in value]}
    if kind is dict:
        return {"dict": [[to_json(k), to_json(v)] for k, v in value.items()]}
    if isinstance(value, type):
        return {"class": [value.__module__, value.__qualname__]}
    raise TypeError(
        f"A {kind.__name__} is no array, number, string or bytes. Save the values that it is made "
        "of, or leave it out."
    )


def leaf_to_json(value: Any) -> Any:
    """`to_json` of a leaf. Unlike a container, a class that is not found again has no stand-in."""
    data = to_json(value)
    try:
        from_json(data)
    except ValueError:
        raise TypeError(
            f"{value} could not be found again by its name. Define it at the top of a module, or "
            "leave it out."
        ) from None
    return data


def from_json(data: Any) -> Any:
    """Undoes `to_json`. Raises ``ValueError`` for a class that has not been imported."""
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(from_json, content))
    if kind == "dict":
        return {from_json(k): from_json(v) for k, v in content}
    if kind != "class":
        return _PARSERS[kind](content)
    found: Any = sys.modules.get(content[0])
    for name in content[1].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, type):
        raise ValueError(
            f"It is the class {'.'.join(content)}, which no imported module has. Import "
            f"{content[0]} first, or put None in its place in `like`."
        )
    return found


def key_names(path: Sequence[Any]) -> tuple[str, ...]:
    """A leaf's path, alike for a dict's keys and for the attributes of a class."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def label(keys: Sequence[str]) -> str:
    """What an error calls the leaf at a path."""
    return f"`{'/'.join(keys)}`" if keys else "the root"


@contextlib.contextmanager
def naming(verb: str, keys: Sequence[str]) -> Iterator[None]:
    """Says which leaf an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Cannot {verb} {label(keys)}. {error}") from error


def describe(tree: Any) -> Any:
    """The containers of ``tree``, with "leaf" for each leaf."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return "leaf"
    treedef: Any
    children, treedef = jax.tree.flatten_with_path(tree, lambda x: x is not tree)
    try:
        node = to_json(treedef.node_data())
    except TypeError:
        node = None
    return {"node": node, "children": [[*key_names(path), describe(x)] for path, x in children]}


def rebuild(description: Any, leaves: Iterator[Any]) -> Any:
    """The tree that was described. A container that cannot be made again becomes a dict."""
    if description is None:
        return None
    if description == "leaf":
        return next(leaves)
    children = [(key, rebuild(child, leaves)) for key, child in description["children"]]
    try:
        node = from_json(description["node"])
    except (LookupError, ValueError):
        node = None
    if node is None:
        return dict(children)
    registry = jax.tree_util.default_registry
    treedef = PyTreeDef.from_node_data_and_children(registry, node, [_LEAF] * len(children))
    return treedef.unflatten(child for _, child in children)
