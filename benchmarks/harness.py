"""What the benchmarks share: simulated devices, interleaved timing, and lines of a report."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AxisType, Mesh


def simulate_devices(count: int = 8) -> None:
    """Call before JAX first computes anything."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def line_mesh(devices: int) -> Mesh:
    """A mesh with the one Auto axis "x", on which XLA's own partitioning can run as the peer."""
    return jax.make_mesh((devices,), ("x",), (AxisType.Auto,))


def interleaved(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = 9,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that a slow spell hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = clock()
            jax.block_until_ready(call())
            times[name].append(clock() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def temp_bytes(compiled: jax.stages.Compiled) -> int:
    """The temp memory that a compiled program needs on each device."""
    return compiled.memory_analysis().temp_size_in_bytes


def report(what: str, ratio: float, *, at_most: float = 0, at_least: float = 0) -> None:
    """Prints a ratio beside its target, if it has one."""
    line = f"{what}: {ratio:.2f}x"
    if at_most or at_least:
        met = ratio <= at_most if at_most else ratio >= at_least
        target = f"at most {at_most}x" if at_most else f"at least {at_least}x"
        line += f" (target {target}: {'met' if met else 'MISSED'})"
    print(line, flush=True)
