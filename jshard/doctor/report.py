"""Runs the checks, and prints a report in Markdown as it goes."""

import collections
import functools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jshard.doctor import checks
from jshard.doctor.cases import FUSED
from jshard.doctor.checks import Check, Verdict
from jshard.doctor.isolation import WorkerError

_say = functools.partial(print, flush=True)


def _row(check: Check, outcome: Verdict) -> str:
    error = "" if outcome.error is None else f"{outcome.error:.0e}"
    time = "" if outcome.seconds is None else f"{1e3 * outcome.seconds:.2f}"
    cells = *check, outcome.status, error, time
    return "| " + " | ".join(map(str.ljust, cells, (17, 14, 8, 7, 5, 8))) + " |"


def advice(outcomes: Mapping[Check, Verdict]) -> list[str]:
    """For each kernel that has a choice: the fastest implementation that passed all its checks."""
    seconds: dict[str, dict[str, float]] = {}
    for check, outcome in outcomes.items():
        if check.case in FUSED:
            times = seconds.setdefault(check.kernel, collections.defaultdict(float))
            times[check.implementation] += math.inf if outcome.seconds is None else outcome.seconds
    lines = []
    for kernel, times in seconds.items():
        passed = {way: took for way, took in times.items() if took < math.inf}
        if not passed:
            lines.append(f"- {kernel}: no implementation passed.")
            continue
        best = min(passed, key=passed.__getitem__)
        gain = best != "xla" and "xla" in passed
        note = f", {passed['xla'] / passed[best]:.1f}x as fast as the default" if gain else ""
        lines.append(f'- {kernel}: use `implementation="{best}"`{note}.')
    return lines


def examine(call: Callable[..., Any], kernels: Sequence[str], dtype: str | None) -> bool:
    """Whether all is well. ``call(fn, *args)`` is how anything that needs the devices is run."""
    _say("### jshard.doctor\n")
    try:
        machine, chosen = call(checks.machine), call(checks.choose, kernels, dtype)
    except WorkerError as error:
        _say(f"JAX could not start on this machine's devices.\n\n```\n{error}\n```")
        return False
    _say(*(f"- {line}" for line in machine), "", sep="\n")
    _say("| Kernel            | Implementation | Dtype    | Result  | Error | Time, ms |")
    _say("|-------------------|----------------|----------|---------|-------|----------|")
    outcomes = {}
    for check in chosen:
        try:
            outcomes[check] = call(checks.run, check)
        except WorkerError as error:
            outcomes[check] = Verdict("FAILED", str(error))
        _say(_row(check, outcomes[check]))
    _say("\nErrors are shares of the largest element. Times are forward plus backward.\n")
    _say(*advice(outcomes), sep="\n")
    details = collections.defaultdict(list)
    for check, outcome in outcomes.items():
        if outcome.detail:
            details[outcome.detail].append(f"{check.case} ({check.implementation})")
    for detail, names in details.items():
        _say(f"\n{'; '.join(names)}:\n\n{textwrap.indent(detail[:1500], '    ')}")
    return all(outcome.status in ("ok", "skipped") for outcome in outcomes.values())
