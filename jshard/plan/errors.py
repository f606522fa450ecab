"""Puts the user's operation and line into errors about sizes."""

from __future__ import annotations

from types import TracebackType

from jax.extend import core

from jshard.errors import RunTimeSizeError
from jshard.layout.symbols import names_in
from jshard.source import Site


class run_time_errors:
    """A context that restates such errors as those of the operation at ``site``."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, RunTimeSizeError) and error.__cause__ is None:
            raise RunTimeSizeError(
                f"{self._site} has no rule for run-time sizes. {error}"
            ) from error
        if isinstance(error, OverflowError) and error.__cause__ is None:
            raise OverflowError(
                f"{self._site} overflows ({error}), as it does for a sharded dim of 2**31 rows or "
                "more. If that comes from flattening, keep the dims apart: write (a * b).sum() for "
                "jnp.vdot(a, b)."
            ) from error
        if isinstance(error, core.InconclusiveDimensionOperation):
            raise RunTimeSizeError(
                f"{self._site} has no rule for the run-time sizes of {names_in(str(error))}. "
                "Shard with static sizes in place of jshard.Dynamic."
            ) from error
