"""Computes planned values, each in the layouts that its users need."""

from __future__ import annotations

import urllib.parse
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core, source_info_util

from jshard.errors import GatherError, GatherWarning, RunTimeSizeError
from jshard.exchange.convert import convert, fill_padding, gathered_dims
from jshard.layout import Layout
from jshard.layout.symbols import is_symbolic, names_in
from jshard.plan.policies import explaining
from jshard.rules.op import RULES
from jshard.rules.value import Need, Step, Value
from jshard.source import Site

Key = tuple[Value, Layout]


def placeholder(aval: Any, layout: Layout, site: Site, **attributes: Any) -> Value:
    """A value whose padded array is given when a `Schedule` runs."""
    return Value(aval, layout, _given, site, **attributes)


def _given(layout: Layout) -> Step:
    raise AssertionError("A placeholder has no step.")


def key_of(value: Value) -> Key:
    """The key under which a placeholder's array is given."""
    return value, value.layout.declared()


class _Task(NamedTuple):
    key: Key
    inputs: list[tuple[Key, Any]]
    step: Step
    site: Site


class Schedule:
    """The steps that some needs take, in order, with each gather reported under ``on_gather``.

    Values older than ``floor`` belong to the program around a loop or a branch. They are not
    computed here: ``outer`` lists them, for the caller to give with the placeholders.
    """

    def __init__(self, needs: Sequence[Need], site: Site, on_gather: str, floor: int = -1) -> None:
        self._on_gather, self._floor = on_gather, floor
        self._tasks: list[_Task] = []
        self._masked: set[Key] = set()
        self.outer: list[Key] = []
        self._outputs = self._inputs(Step(needs, list), site)
        # A program can be thousands of steps deep, so this walk keeps its own stack.
        stack: list[Any] = [(key, site) for key, _ in reversed(self._outputs)]
        seen: set[Key] = set()
        while stack:
            item = stack.pop()
            if isinstance(item, _Task):
                self._tasks.append(item)
            elif item[0] not in seen:
                seen.add(item[0])
                if task := self._task(*item):
                    stack += [task, *((key, task.site) for key, _ in reversed(task.inputs))]

    def _inputs(self, step: Step, site: Site) -> list[tuple[Key, Any]]:
        inputs = []
        for value, layout, fill in step.needs:
            if value.resolved and layout.partial != value.layout.partial:
                value = value.resolved
            if not step.may_gather and (dims := gathered_dims(value.layout, layout)):
                self._report(site, value, dims[0])
            inputs.append(((value, layout.declared()), fill))
            if fill == 0:
                self._masked.add(inputs[-1][0])
        if step.gathers:
            self._warn(f"{site} {step.gathers}")
        return inputs

    def _task(self, key: Key, user: Site) -> _Task | None:
        value, layout = key
        if value.serial < self._floor:
            self.outer.append(key)
            return None
        with run_time_errors(value.site):
            made = value.nearest(layout)
            if made != layout:
                step = Step([], lambda padded: convert(padded, made, layout))
                return _Task(key, [((value, made), None)], step, user)
            if value.step is _given:
                return None
            _check_static(value, layout)
            step = value.step(layout)
        return _Task(key, self._inputs(step, value.site), step, value.site)

    def _report(self, site: Site, value: Value, dim: int) -> None:
        partition = value.layout.sharded[dim]
        with run_time_errors(site):
            sizes = partition.sizes
        self._warn(
            f"{site} gathers dim {dim} of {value.label or 'an array'} with shape {value.shape} "
            f"and sizes {sizes}, so that every device holds it whole. {_advice(site)}"
        )

    def _warn(self, message: str) -> None:
        if explaining.value:
            return
        message += ' To accept it, call jshard.unshard on the operand, or pass on_gather="allow".'
        if self._on_gather == "raise":
            raise GatherError(message)
        if self._on_gather == "warn":
            warnings.warn(message, GatherWarning, stacklevel=2)

    def run(self, given: Mapping[Key, Any]) -> list[Any]:
        """The padded arrays of the needs, from those of the placeholders and of ``outer``."""
        arrays: dict[tuple[Key, Any], Any] = {(key, None): array for key, array in given.items()}

        def read(key: Key, fill: Any) -> Any:
            if (key, fill) not in arrays:
                arrays[key, fill] = fill_padding(arrays[key, None], key[1], fill)
            return arrays[key, fill]

        names = source_info_util.current_name_stack()
        for key, inputs, step, site in self._tasks:
            name_stack = names + site.name_stack if site.name_stack else names
            if explaining.value:
                mark = "gather" if step.gathers else "step"
                name_stack = name_stack.extend(f"jshard.{mark}:{urllib.parse.quote(str(site), '')}")
            with source_info_util.user_context(site.traceback, name_stack=name_stack):
                with run_time_errors(site):
                    arrays[key, None] = step.fn(*(read(*i) for i in inputs))
                if explaining.value and isinstance(arrays[key, None], jax.core.Tracer):
                    _note_block(arrays[key, None], key[1], site)
                if not key[1].sharded:
                    continue
                if step.keeps_zeros and all(_is_zeroed(arrays, k) for k, _ in inputs):
                    arrays[key, 0] = arrays[key, None]
                elif key in self._masked:
                    # With one version for all users, XLA fuses the mask and keeps one buffer.
                    arrays[key, None] = read(key, 0)
        return [read(*output) for output in self._outputs]


def _note_block(padded: Any, layout: Layout, site: Site) -> None:
    """Leaves a device's share of a result in the jaxpr, in an equation that compiles to nothing."""
    if isinstance(aval := jax.typeof(padded), jax.core.ShapedArray):
        checkpoint_name(padded, ("jshard", str(site), layout.block_shape(aval.shape)))


def _is_zeroed(arrays: Mapping[Any, Any], key: Key) -> bool:
    return bool(key[1].sharded) and arrays.get((key, 0)) is arrays[key, None]


def _check_static(value: Value, layout: Layout) -> None:
    for length in filter(is_symbolic, layout.padded_shape(value.shape)):
        raise RunTimeSizeError(
            f"Its result of shape {value.shape} has a dim that is not split like the partition "
            f"{names_in(str(length))[0]!r}, on whose run-time sizes its length depends. Shard "
            "with static sizes in place of jshard.Dynamic."
        )


class run_time_errors:
    """Adds the operation and its line to an error about run-time sizes."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, RunTimeSizeError) and error.__cause__ is None:
            raise RunTimeSizeError(
                f"{self._site} has no rule for run-time sizes. {error}"
            ) from error
        if isinstance(error, core.InconclusiveDimensionOperation):
            raise RunTimeSizeError(
                f"{self._site} has no rule for the run-time sizes of {names_in(str(error))}. "
                "Shard with static sizes in place of jshard.Dynamic."
            ) from error


def _advice(site: Site) -> str:
    if "_resize" in site.calls:
        return "jax.image.resize is a dense product here; jshard.ops.resize moves only a halo."
    if site.op == "dot_general":
        return (
            "Two of its dims want the same mesh axis. If this is attention, use "
            "jshard.ops.attention, or attention_fn=jshard.nn.attention_fn in a flax layer."
        )
    if site.op not in RULES and not site.op.startswith("jshard"):
        return "jshard has no rule for this primitive; jshard.register_rule can add one."
    return "No other dim can take its mesh axes."
