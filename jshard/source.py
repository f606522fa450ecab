"""Finds the user's line behind an operation."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import pathlib
import sysconfig
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

_PACKAGE = pathlib.Path(__file__).parent
_JAX = pathlib.Path(jax.__file__).parent
_STANDARD_LIBRARY = pathlib.Path(sysconfig.get_path("stdlib"))
_PUBLIC_NAMES = {
    "jshard_state": "jshard.reshard or unshard",
    "jshard_follow": "jshard.reshard or unshard",
    "jshard_route": "jshard.route",
    "jshard_search": "jshard.ops.knn or radius_search",
}


@functools.cache
def is_framework(file_name: str) -> bool:
    """Whether a file is part of JAX or of jshard. jshard's examples are programs like any other."""
    path = pathlib.Path(file_name)
    ours = path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "examples")
    return ours or path.is_relative_to(_JAX)


@functools.cache
def is_library(file_name: str) -> bool:
    """Whether a file is installed, or part of Python, and so is not where a user would look."""
    path = pathlib.Path(file_name)
    if path.is_relative_to(_PACKAGE):
        return is_framework(file_name)
    if file_name.startswith("<frozen ") or path.is_relative_to(_STANDARD_LIBRARY):
        return True
    return path.is_relative_to(_JAX) or any(map(_holds_installed_packages, path.parents))


@functools.cache
def _holds_installed_packages(folder: pathlib.Path) -> bool:
    if folder.name in ("site-packages", "dist-packages"):
        return True
    return folder.is_absolute() and any(folder.glob("*.dist-info"))


class Line(NamedTuple):
    """A line of source code. It prints as ``file:number``."""

    file_name: str
    number: int

    def __str__(self) -> str:
        return f"{self.file_name}:{self.number}"


def _own_line(lines: Iterable[Line]) -> Line | None:
    """The first of the user's own. A program that is itself installed has none."""
    lines = [line for line in lines if not is_framework(line.file_name)]
    own = (line for line in lines if not is_library(line.file_name))
    return next(own, lines[0] if lines else None)


def _running_lines() -> list[Line]:
    return [Line(frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(None)]


def running_statement(error: BaseException | None = None) -> str:
    """The user's statement that is running, or that led to ``error``, with its place."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    line = _own_line([Line(f.f_code.co_filename, n) for f, n in frames][::-1] + _running_lines())
    code = linecache.getline(*line).strip() if line else ""
    return (f"`{code}`" if code else "The code") + (f" at {line}" if line else "")


@dataclasses.dataclass(frozen=True)
class Site:
    """An operation's name, the named calls around it, and the traceback that leads to it."""

    op: str
    traceback: Any = None
    calls: tuple[str, ...] = ()
    name_stack: Any = None
    # The enclosing call's site or traceback, for when the operation's own has no user's line.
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
        line = _own_line([Line(f.file_name, f.line_num) for f in self.frames] + _running_lines())
        inside = f" (in {self.calls[-1].lstrip('_')})" if self.calls else ""
        name = _PUBLIC_NAMES.get(self.op, self.op.replace("jshard_", "jshard.ops."))
        return f"`{name}`{inside}" + (f" at {line}" if line else "")
