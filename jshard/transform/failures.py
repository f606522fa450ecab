"""Restates the errors of a trace in terms of partitions and of the user's line.

JAX raises a plain ``TypeError`` for ``range(x.shape[0])`` if that length is symbolic, in words that
mean nothing to a user of ``Dynamic``. It has no error type for this, so only the text can tell.
"""

from __future__ import annotations

import contextlib
import pathlib
import re
import traceback
from collections.abc import Iterator, Sequence

from jshard.compat import lengths
from jshard.errors import RunTimeSizeError, ShardAlignmentError
from jshard.layout import Partition, symbols
from jshard.source import is_library, running_statement

_KERNELS = pathlib.Path(__file__).parents[1] / "ops"


def furthest(errors: Sequence[Exception]) -> Exception:
    """Of the errors from several traces of one function, the one that it raised last in its run."""

    def progress(error: Exception) -> list[int]:
        offsets, entry = [], error.__traceback__
        while entry:
            offsets.append(entry.tb_lasti)
            entry = entry.tb_next
        return offsets

    return max(errors, key=progress)


@contextlib.contextmanager
def restating(partitions: Sequence[Partition]) -> Iterator[None]:
    """Surrounds the trace of a function whose arguments have ``partitions``."""
    try:
        yield
    except (RunTimeSizeError, ShardAlignmentError):
        raise
    except Exception as error:
        if restated := _about_lengths(error, partitions):
            raise restated from error
        raise


def _about_lengths(error: Exception, partitions: Sequence[Partition]) -> Exception | None:
    """Whatever its words, an error that prints one of our symbols is about that length."""
    names, text = {p.name for p in partitions if p.name}, str(error)
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    explained = pathlib.Path(origin).is_relative_to(_KERNELS) and isinstance(error, ValueError)
    if not names or explained:
        return None
    where = running_statement(error)
    mentioned = [name for name in symbols.names_in(text) if name in names]
    fixed = {p.length for p in partitions if not p.name}
    meets_static = len(mentioned) == 1 and fixed.intersection(
        map(int, re.findall(r"\b\d+\b", text))
    )
    alone = is_library(origin) and len(mentioned) == 1 and not meets_static
    if lengths.needs_a_number(error) or (
        alone and isinstance(error, ValueError | NotImplementedError)
    ):
        return RunTimeSizeError(
            f"{where} needs, while tracing, the length of the partition "
            f"{' or '.join(map(repr, mentioned or sorted(names)))}, which is run-time data. "
            "Use `x.shape[dim]` in array arithmetic, as in `jnp.sqrt(x.shape[0])`, or shard "
            f"with static sizes in place of jshard.Dynamic. ({text.partition(chr(10))[0]})"
        )
    if not isinstance(error, TypeError | ValueError):
        return None
    if len(mentioned) > 1:
        return ShardAlignmentError(
            f"{where} has a dim with the run-time sizes of {mentioned[0]!r} in one operand and of "
            f"{mentioned[1]!r} in another: {text} Give dims that go together the same "
            "jshard.Dynamic name."
        )
    if mentioned and is_library(origin):
        return (ShardAlignmentError if meets_static else RunTimeSizeError)(
            f"{where} fails: {text} Here {symbols.symbol(mentioned[0])} is the run-time length of "
            f"the partition {mentioned[0]!r}, which matches no fixed length. Shard every array "
            "that has that dim with the same jshard.Dynamic."
        )
    return None
