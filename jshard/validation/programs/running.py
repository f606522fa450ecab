"""Runs random programs on shards and on one device, and shrinks those for which they differ.

>>> jshard.validation.sweep_programs(1, seed=31, run="jshard.jit").failures
[]
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jshard import compat
from jshard.errors import GatherWarning, RunTimeSizeError, ShardAlignmentError
from jshard.report.hlo import collectives
from jshard.testing.cases import request_devices
from jshard.testing.compare import assert_close, is_close, nudged
from jshard.transform import jit
from jshard.validation import shares
from jshard.validation.data import read
from jshard.validation.programs.drawing import IMPORTS, RUNS, Program, draw

RIGHT, GATHERS = "right", "right, with a gather that jshard reports"
REFUSED, UNSTABLE = "refused with an error of jshard's", "too ill-conditioned to judge"
WITHIN = "within their share of memory"
WRONG, RAISES, HIDES, EXCEEDS = "wrong", "raises", "gathers silently", "holds more than its share"
FAULTS = (WRONG, RAISES, HIDES, EXCEEDS)
# JAX's caches keep compiled programs mapped, and Linux allows a process 65,530 mappings by default.
_PROGRAMS_BETWEEN_CLEARS = 250
_NUDGES = 8
_SHARES_CHECK = """from jshard.validation import shares

assert shares.of_program(program, x, data) <= shares.MOST_IN_A_PROGRAM"""


class Verdict(NamedTuple):
    """What became of a program."""

    program: Program
    kind: str
    message: str = ""

    def __str__(self) -> str:
        message = textwrap.shorten(self.message, 500)
        return f"program {self.program.seed}, {self.program.run}: {self.kind}. {message}".rstrip()

    def script(self) -> str:
        """A script that replays the program, and fails while the fault stands."""
        fn = "jax.jit(program)" if self.program.run == "jax.jit" else "program"
        option = 'on_gather="allow"' if self.program.run == "jshard.jit" else "jit=False"
        check = f"assert_matches_unsharded({fn}, x, check_grads=False, {option})"
        check = "assert_no_gather(program, x)" if self.kind == HIDES else check
        note = textwrap.indent(textwrap.fill(str(self), 98), "# ")
        check = _SHARES_CHECK if self.program.run == "shares" else f"jshard.testing.{check}"
        return f"{note}\n{self.program.script()}{check}"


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
    run: str | None = None,
    progress: Callable[[str], Any] | None = None,
) -> ProgramReport:
    """Runs random chains of operations on sharded arrays, and compares each with one device.

    It needs 8 devices, and simulates them if JAX has not yet computed anything.

    Args:
      count: how many programs to run.
      seed: that of the first program. The next has ``seed + 1``, so any can be run alone.
      run: "jshard.jit", "jax.jit", "eager", or "shares", which only compiles a program at a large
        size and checks a device's memory. By default each seed picks one of the other three.
      progress: gets a line of text as each program ends.

    Returns:
      A report whose ``failures`` are shrunk, and each have a ``script()``.
    """
    if run is not None and run not in RUNS:
        raise ValueError(f"Unknown way to run a program: {run!r}. Use one of {list(RUNS)}.")
    request_devices(8)
    report = ProgramReport()
    for i in range(1, count + 1):
        program = draw(seed + i - 1)
        verdict = judge(dataclasses.replace(program, run=run or program.run))
        report.counts[verdict.kind] += 1
        if progress:
            progress(f"[{i}/{count}] {verdict}")
        if verdict.kind in FAULTS:
            report.failures.append(shrink(verdict))
        if i % _PROGRAMS_BETWEEN_CLEARS == 0:
            jax.clear_caches()
    return report


def shrink(failure: Verdict) -> Verdict:
    """A program with the same kind of fault, from which nothing more can be left out."""

    def key(program: Program) -> tuple[object, ...]:
        return program.source, program.x64, program.optimised, program.run

    tried = {key(failure.program)}
    while True:
        for program in failure.program.simpler():
            if key(program) not in tried:
                tried.add(key(program))
                if (verdict := judge(program)).kind == failure.kind:
                    failure = verdict
                    break
        else:
            return failure


def judge(program: Program) -> Verdict:
    """Runs one program."""
    names: dict[str, Any] = {}
    with jax.enable_x64(program.x64), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        exec(IMPORTS + program.source, names)
        fn, data, x = names["program"], names["data"], names["x"]
        try:
            if program.run == "shares":
                taken = shares.of_program(fn, x, data)
                if any(w.category is GatherWarning for w in caught):
                    return Verdict(program, GATHERS)
                kind = EXCEEDS if taken > shares.MOST_IN_A_PROGRAM else WITHIN
                return Verdict(program, kind, f"A device holds {taken:.1f} shares.")
            with _optimising(program.optimised):
                out, text = _run(program, fn, x)
            # An argument that comes back untouched still has its poison.
            results = [np.asarray(y) if y is x else read(y) for y in jax.tree.leaves(out)]
        except AssertionError as error:
            return Verdict(program, WRONG, f"{error!r}")
        except Exception as error:
            # Outside jshard.jit, an array with run-time sizes has the length that it has now.
            dynamic = program.run in ("jshard.jit", "shares") and any(
                s.dynamic for s in program.splits
            )
            allowed = (ShardAlignmentError, RunTimeSizeError) if dynamic else ShardAlignmentError
            kind = REFUSED if isinstance(error, allowed) else RAISES
            return Verdict(program, kind, f"{type(error).__name__}: {error}")
        whole = jax.jit(fn).lower(data).compile(compat.QUICK_COMPILE)
        kind, message = _compare(results, whole, data)
        if kind == WRONG and _compare(results, fn, data)[0] == RIGHT:
            # XLA has miscompiled the reference, and op by op one device agrees with the shards.
            kind, message = RIGHT, ""
    if kind == RIGHT and any(w.category is GatherWarning for w in caught):
        return Verdict(program, GATHERS)
    if kind == RIGHT and "all-gather" in text:
        for found in (c for c in collectives(text) if c.kind == "all-gather"):
            return Verdict(program, HIDES, f"It has an all-gather in {found.scope}.")
    return Verdict(program, kind, message)


def _run(program: Program, fn: Callable[[Any], Any], x: Any) -> tuple[Any, str]:
    """The results, and the text of the compiled program if there is just one."""
    if program.run != "jshard.jit":
        return (jax.jit(fn) if program.run == "jax.jit" else fn)(x), ""
    compiled = jit(fn).lower(x).compile(None if program.optimised else compat.QUICK_COMPILE)
    return compiled(x), compiled.as_text() or ""


@contextlib.contextmanager
def _optimising(fully: bool) -> Iterator[None]:
    option = "jax_disable_most_optimizations"
    before = jax.config.values[option]
    jax.config.update(option, not fully)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _compare(
    results: list[np.ndarray], fn: Callable[[jax.Array], Any], data: np.ndarray
) -> tuple[str, str]:
    def whole(x: np.ndarray) -> list[np.ndarray]:
        return jax.device_get(jax.tree.leaves(fn(jax.device_put(x))))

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
