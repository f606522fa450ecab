"""What the exchanges of one program share: its run-time sizes, and what was already fetched."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
from jax.extend import core

_scope: contextvars.ContextVar[tuple[Mapping[str, jax.Array], dict[Any, Any]]] = (
    contextvars.ContextVar("jshard_scope")
)


@contextlib.contextmanager
def program_scope(sizes: Mapping[str, jax.Array]) -> Iterator[None]:
    """Surrounds the evaluation of a program, whose ``Dynamic`` names have the traced ``sizes``."""
    token = _scope.set((sizes, {}))
    try:
        yield
    finally:
        _scope.reset(token)


def named_sizes(name: str) -> jax.Array:
    """The traced sizes of a ``Dynamic`` name."""
    return _scope.get()[0][name]


def remember(key: Hashable, make: Callable[[], Any], *keep_alive: Any) -> Any:
    """``make()``, once for each ``key`` and trace. ``keep_alive`` pins the ids in the key."""
    memory = _scope.get(({}, {}))[1]
    trace = core.find_top_trace(())
    if (id(trace), key) not in memory:
        memory[id(trace), key] = make(), trace, keep_alive
    return memory[id(trace), key][0]
