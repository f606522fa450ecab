"""Tells the symbolic lengths of `jax.export` from those of jshard's run-time sizes.

A kernel never meets a run-time size: the transform hands it blocks of a static capacity. An
exported length stays a symbol all the way down, so tiles are chosen for a stand-in:

    rows = stand_in(x.shape[0], 1024)  # The length itself, unless it is exported.
"""

from jshard.layout import symbols
from jshard.layout.symbols import Length


def is_exported(*lengths: Length) -> bool:
    """Whether any of the lengths comes from a user's `jax.export.symbolic_shape`."""
    return any(symbols.is_symbolic(n) and not symbols.is_ours(n) for n in lengths)


def stand_in(length: Length, typical: int) -> int:
    """The number by which to tune for `length`."""
    return typical if is_exported(length) else length
