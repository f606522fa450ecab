"""Finds the user's line behind an operation."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pathlib
import traceback
from typing import Any

import jax
from jax.extend import source_info_util

_PACKAGE = pathlib.Path(__file__).parent
_PACKAGES = pathlib.Path(jax.__file__).parents[1]
_LIBRARIES = [_PACKAGE, *(_PACKAGES / n for n in ("jax", "flax", "optax", "chex"))]
_PUBLIC_NAMES = {
    "jshard_state": "jshard.reshard or unshard",
    "jshard_follow": "jshard.reshard or unshard",
    "jshard_search": "jshard.ops.knn or radius_search",
}


def is_library(file_name: str) -> bool:
    """Whether a file belongs to JAX, flax or jshard, and so is not where a user would look."""
    path = pathlib.Path(file_name)
    if path.is_relative_to(_PACKAGE / "examples"):
        return False
    return file_name == contextlib.__file__ or any(map(path.is_relative_to, _LIBRARIES))


@dataclasses.dataclass(frozen=True)
class Site:
    """An operation's name, the named calls around it, and the traceback that leads to it."""

    op: str
    traceback: Any = None
    calls: tuple[str, ...] = ()
    name_stack: Any = None
    # The traceback of the enclosing call, for when the operation's own has no user's line.
    around: Any = None

    @staticmethod
    def here(op: str) -> Site:
        """The site of the code that is running."""
        return Site(op, source_info_util.current().traceback)

    def renamed(self, op: str) -> Site:
        """The same place, for an operation that the user knows under another name."""
        return dataclasses.replace(self, op=op)

    @property
    def frames(self) -> list[Any]:
        """The traceback's frames, innermost first."""
        return [f for t in (self.traceback, self.around) if t for f in t.frames]

    def __str__(self) -> str:
        # JAX's tracebacks stop at a jit, so for an operator the user's line is on Python's stack.
        places = [(f.file_name, f.line_num) for f in self.frames]
        live = ((f.f_code.co_filename, n) for f, n in traceback.walk_stack(None))
        place = next((p for p in itertools.chain(places, live) if not is_library(p[0])), None)
        inside = f" (in {self.calls[-1].lstrip('_')})" if self.calls else ""
        line = f" at {place[0]}:{place[1]}" if place else ""
        name = _PUBLIC_NAMES.get(self.op, self.op.replace("jshard_", "jshard.ops."))
        return f"`{name}`{inside}{line}"
