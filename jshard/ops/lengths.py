"""Tells the symbolic lengths of `jax.export` from those of jshard's run-time sizes.

A kernel never meets a run-time size: the transform hands it blocks of a static capacity. An
exported length stays a symbol all the way down, so tiles are chosen for a stand-in::

    rows = stand_in(x.shape[0], 1024)  # The length itself, unless it is exported.
"""

from collections.abc import Sequence

from jshard.errors import ShardAlignmentError
from jshard.layout.symbols import Length, is_ours, is_symbolic, name_of


def is_exported(*lengths: Length) -> bool:
    """Whether any of the lengths comes from a user's `jax.export.symbolic_shape`."""
    return any(is_symbolic(n) and not is_ours(n) for n in lengths)


def stand_in(length: Length, typical: int) -> int:
    """The number by which to tune for `length`."""
    return typical if is_exported(length) else length


def check_run_time_lengths(op: str, shapes: dict[str, Sequence[Length]]) -> None:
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


def broadcasts_to(shape: Sequence[Length], target: Sequence[Length]) -> bool:
    """Whether an array of ``shape`` can be broadcast to ``target``, with symbolic lengths too."""
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))


def _describe(length: Length) -> str:
    name = name_of(length)
    return f"the run-time sizes {name!r}" if name else f"the length {length}"
