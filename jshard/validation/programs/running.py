"""Runs random programs on shards and on one device, and shrinks those for which they differ.

>>> sweep_programs(2).failures
[]
"""

from __future__ import annotations

import collections
import dataclasses
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jshard import compat
from jshard.array import dispatch
from jshard.errors import GatherWarning, RunTimeSizeError, ShardAlignmentError
from jshard.report.hlo import collectives
from jshard.testing.cases import request_devices
from jshard.testing.compare import assert_close, is_close, nudged
from jshard.transform import jit
from jshard.validation.data import read
from jshard.validation.programs.drawing import IMPORTS, Program, draw

# Turns a function into one that takes a ``ShardArray``, as `jshard.jit` does.
Transform = Callable[[Callable[..., Any]], Callable[..., Any]]

RIGHT, GATHERS = "right", "right, with a gather that jshard reports"
REFUSED, UNSTABLE = "refused with an error of jshard's", "too ill-conditioned to judge"
WRONG, RAISES, HIDES = "wrong", "raises", "gathers silently"
FAULTS = (WRONG, RAISES, HIDES)
# JAX's caches keep compiled programs mapped, and Linux allows a process 65,530 mappings by default.
_PROGRAMS_BETWEEN_CLEARS = 250
_NUDGES = 8


class Verdict(NamedTuple):
    """What became of a program."""

    program: Program
    kind: str
    message: str = ""

    def __str__(self) -> str:
        return f"program {self.program.seed}: {self.kind}. {textwrap.shorten(self.message, 500)}"

    def script(self) -> str:
        """A script that replays the program, and fails while the fault stands."""
        check = (
            "jshard.testing.assert_no_gather(program, x)"
            if self.kind == HIDES
            else "jshard.testing.assert_matches_unsharded(\n"
            '    program, x, check_grads=False, on_gather="allow"\n)'
        )
        return (
            f"{textwrap.indent(textwrap.fill(str(self), 98), '# ')}\n{self.program.script()}{check}"
        )


@dataclasses.dataclass
class ProgramReport:
    """The result of `sweep_programs`. It prints a script for each failure, and then the counts."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    failures: list[Verdict] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        counts = "; ".join(f"{count} {kind}" for kind, count in self.counts.most_common())
        summary = f"# {self.counts.total()} programs: {counts}"
        return "\n\n".join([*(failure.script() for failure in self.failures), summary])


def sweep_programs(
    count: int,
    seed: int = 0,
    transform: Transform = jit,
    progress: Callable[[str], Any] | None = None,
) -> ProgramReport:
    """Runs random chains of operations on sharded arrays, and compares each with one device.

    It needs 8 devices, and simulates them if JAX has not yet computed anything.

    Args:
      count: how many programs to run.
      seed: that of the first program. The next has ``seed + 1``, so any can be run alone.
      transform: how a program is run, such as ``jax.jit``, or ``lambda fn: fn`` for op by op.
      progress: gets a line of text as each program ends.

    Returns:
      A report whose ``failures`` are shrunk, and each have a ``script()``.
    """
    request_devices(8)
    report = ProgramReport()
    for i in range(1, count + 1):
        verdict = judge(draw(seed + i - 1), transform)
        report.counts[verdict.kind] += 1
        if progress:
            progress(f"[{i}/{count}] {verdict}")
        if verdict.kind in FAULTS:
            report.failures.append(shrink(verdict, transform))
        if i % _PROGRAMS_BETWEEN_CLEARS == 0:
            jax.clear_caches()
    return report


def shrink(failure: Verdict, transform: Transform = jit) -> Verdict:
    """A program with the same kind of fault, from which nothing more can be left out."""
    tried = {(failure.program.source, failure.program.x64, failure.program.optimised)}
    while True:
        for program in failure.program.simpler():
            if (key := (program.source, program.x64, program.optimised)) not in tried:
                tried.add(key)
                if (verdict := judge(program, transform)).kind == failure.kind:
                    failure = verdict
                    break
        else:
            return failure


def judge(program: Program, transform: Transform = jit) -> Verdict:
    """Runs one program."""
    names: dict[str, Any] = {}
    with jax.enable_x64(program.x64), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        exec(IMPORTS + program.source, names)
        fn, data, x = names["program"], names["data"], names["x"]
        try:
            sharded, text = transform(fn), ""
            if transform is jit:
                options = None if program.optimised else compat.QUICK_COMPILE
                sharded = jit(fn).lower(x).compile(options)
                text = sharded.as_text() or ""
            results = [read(y) for y in jax.tree.leaves(sharded(x), dispatch.is_sharded)]
        except AssertionError as error:
            return Verdict(program, WRONG, f"{error!r}")
        except Exception as error:
            dynamic = any(s.dynamic for s in program.splits)
            allowed = (ShardAlignmentError, RunTimeSizeError) if dynamic else ShardAlignmentError
            kind = REFUSED if isinstance(error, allowed) else RAISES
            return Verdict(program, kind, f"{type(error).__name__}: {error}")
        whole = jax.jit(fn).lower(data).compile(compat.QUICK_COMPILE)
        kind, message = _compare(results, lambda x: jax.device_get(jax.tree.leaves(whole(x))), data)
    if kind == RIGHT and any(w.category is GatherWarning for w in caught):
        return Verdict(program, GATHERS)
    if kind == RIGHT and "all-gather" in text:
        for found in (c for c in collectives(text) if c.kind == "all-gather"):
            return Verdict(program, HIDES, f"It has an all-gather in {found.scope}.")
    return Verdict(program, kind, message)


def _compare(
    results: list[np.ndarray], whole: Callable[[np.ndarray], list[np.ndarray]], data: np.ndarray
) -> tuple[str, str]:
    expected = whole(data)
    for i, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        try:
            assert_close(ours, theirs, what=f"Result {i}")
        except AssertionError as error:
            # One device may disagree with itself as much, for inputs that differ only by rounding.
            others = [whole(nudged(data, seed))[i] for seed in range(_NUDGES)]
            noise = np.max([abs(other - theirs).max() for other in others])
            if is_close(ours, theirs, 0, 4 * noise):
                return UNSTABLE, ""
            return WRONG, " ".join(str(error).split())
    return RIGHT, ""
