"""Tells a mismatch of run-time lengths, which is a misalignment, from a wrong shape."""

from collections.abc import Sequence
from typing import Any

from jshard.errors import ShardAlignmentError
from jshard.layout.symbols import is_symbolic, name_of
from jshard.ops.exported import is_exported


def check_run_time_lengths(op: str, shapes: dict[str, Sequence[Any]]) -> None:
    """Raises if two labelled shapes, matched from the right, differ in a run-time length."""
    (label, ours), (other, theirs) = shapes.items()
    for a, b in zip(ours[::-1], theirs[::-1]):
        run_time = any(is_symbolic(n) and not is_exported(n) for n in (a, b))
        if run_time and a != b and 1 not in (a, b):
            raise ShardAlignmentError(
                f"jshard.ops.{op} needs its operands split at the same boundaries, but one dim has "
                f"{_describe(a)} in {label} and {_describe(b)} in {other}. Shard every array that "
                "has that dim with the same jshard.Dynamic."
            )


def _describe(length: Any) -> str:
    name = name_of(length)
    return f"the run-time sizes {name!r}" if name else f"the length {length}"
