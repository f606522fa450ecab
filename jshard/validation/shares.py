"""Checks that a rule leaves each device only its share of memory and arithmetic.

A *share* is the figure of the one-device program, divided by the number of devices. The figures are
the compiler's, for a sample with one dim made a million rows long. Nothing runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType

from jshard import compat
from jshard.array import ShardArray, dispatch
from jshard.array.construct import shard
from jshard.errors import GatherError
from jshard.layout.layout import shard_count
from jshard.plan.policies import Policies
from jshard.testing.cases import make_mesh
from jshard.transform import jit
from jshard.validation import padded
from jshard.validation.sample import Sample

DEVICES = 8
# It divides by 2, 3, 4 and 5, for the samples that reshape, and not by the number of devices.
_ROWS = 1_048_500


class Cost(NamedTuple):
    """The bytes of a device's arguments, results and temporaries, and its operations."""

    memory: float
    arithmetic: float


MOST = Cost(memory=2, arithmetic=3)
MOST_IN_A_PROGRAM = 2.5


def _cost(compiled: jax.stages.Compiled) -> Cost:
    bytes_, work = compiled.memory_analysis(), compiled.cost_analysis()
    assert bytes_ and isinstance(work, dict)
    memory = bytes_.argument_size_in_bytes + bytes_.output_size_in_bytes + bytes_.temp_size_in_bytes
    return Cost(memory, max(work.get("flops", 0), 0) + work.get("transcendentals", 0))


def shares(sharded: jax.stages.Compiled, whole: jax.stages.Compiled, devices: int) -> Cost:
    """How many shares of the one-device program ``whole`` a device of ``sharded`` takes.

    The compiler counts nothing for moving a number, and some operations for masking it. So a
    program is taken to do at least one operation for each byte that it holds.
    """
    ours, theirs = _cost(sharded), _cost(whole)
    work = max(theirs.arithmetic, theirs.memory)
    return Cost(devices * ours.memory / theirs.memory, devices * ours.arithmetic / work)


class Measurement(NamedTuple):
    """The shares ``taken`` when a factor of a sample is long and split, or why none are known."""

    sample: Sample
    factor: str
    taken: Cost | None = None
    skipped: str = ""

    def excesses(self) -> list[Excess]:
        """Each resource of which a device takes too much."""
        counts = zip(Cost._fields, self.taken or (), MOST)
        return [Excess(resource, count) for resource, count, most in counts if count > most]


class Excess(NamedTuple):
    """A device takes so many ``shares`` of "memory" or "arithmetic"."""

    resource: str
    shares: float


def measure(
    sample: Sample, fn: Any, compile: Callable[[jax.stages.Lowered], jax.stages.Compiled]
) -> Iterator[Measurement]:
    """Measures ``fn``, the sample under ``jax.jit``, for each factor in focus."""
    mesh = make_mesh([DEVICES], (AxisType.Auto if sample.auto else AxisType.Explicit,))
    for factor in sample.focused:
        if sample.gathers:
            yield Measurement(sample, factor, skipped="a gather is what the sample asks for")
            continue
        lengths = {**sample.lengths, factor: _ROWS}
        types = [
            jax.ShapeDtypeStruct([lengths[f] for f in term], arg.dtype)
            for term, arg in zip(sample.terms, sample.operands)
        ]
        split = [
            shard(x, jax.NamedSharding(mesh, jax.P(*[None] * term.index(factor), "x")))
            if factor in term
            else x
            for x, term in zip(types, sample.terms)
        ]
        program = jax.jit(lambda xs: padded.run(fn, Policies(on_gather="raise"), xs))
        try:
            with dispatch.inside_program(True):
                whole = fn.lower(*types)
        except (TypeError, ValueError):
            # As for the rows of an update.
            yield Measurement(sample, factor, skipped="the sample's other lengths bound this one")
            continue
        try:
            lowered = program.lower(padded.enter(split))
        except GatherError:
            yield Measurement(sample, factor, skipped="the rule gathers, and says so")
            continue
        yield Measurement(sample, factor, shares(compile(lowered), compile(whole), DEVICES))


def of_program(fn: Callable[..., Any], x: ShardArray, data: jax.ShapeDtypeStruct) -> float:
    """The shares of memory that ``fn`` takes on each device of ``x``, which is ``data`` split."""
    whole = jax.jit(fn).lower(data)
    ours, theirs = (lowered.compile(compat.QUICK_COMPILE) for lowered in (jit(fn).lower(x), whole))
    return shares(ours, theirs, shard_count(x.layout.mesh, x.layout.axes)).memory
