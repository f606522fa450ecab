"""The symbolic lengths that stand for run-time sizes while a program is traced."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import jax

_names: dict[str, str] = {}


@functools.cache
def _scope() -> jax.export.SymbolicScope:
    return jax.export.SymbolicScope()


@functools.cache
def symbol(name: str) -> Any:
    """The symbolic length of the ``Dynamic`` called ``name``."""
    text = re.sub(r"\W|^(?=\d|_|(?:min|max|mod|floordiv)$)", "n_", name, flags=re.ASCII)
    while text in _names:
        text += "_"
    _names[text] = name
    return jax.export.symbolic_shape(text, scope=_scope())[0]


def is_symbolic(length: Any) -> bool:
    """Whether a length depends on run-time sizes."""
    return jax.export.is_symbolic_dim(length)


def name_of(length: Any) -> str | None:
    """The ``Dynamic`` name whose length this is, if it is exactly one."""
    return _names.get(str(length)) if is_symbolic(length) else None


def names_in(text: str) -> list[str]:
    """The ``Dynamic`` names whose symbols appear in ``text``."""
    return [_names[word] for word in dict.fromkeys(re.findall(r"\w+", text)) if word in _names]


def evaluate(length: Any, total: Callable[[str], jax.Array]) -> jax.Array:
    """The value of a symbolic expression, where ``total(name)`` is the length of each name."""
    functions = {
        "floordiv": jax.numpy.floor_divide,
        "mod": jax.numpy.mod,
        "max": jax.numpy.maximum,
        "min": jax.numpy.minimum,
    }
    # JAX's only public view of an expression is its text, whose every word `symbol` has chosen.
    text = re.sub(
        r"\w+",
        lambda m: f"total({_names[m[0]]!r})" if m[0] in _names else m[0],
        str(length).replace("^", "**"),
    )
    return eval(text, {"__builtins__": {}, "total": total, **functions})
