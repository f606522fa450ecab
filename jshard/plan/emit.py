"""The last pass: computes each node once, and converts a value wherever another layout is needed.

It starts from the outputs, so dead values are never computed. A conversion that gathers a dim which
the arguments had split obeys ``on_gather``. ``Schedule([Need(y, layout)], site, policies, [x])``
lists the steps that give ``y`` in that layout, and its ``run({x: padded})`` traces them.
"""

from __future__ import annotations

import collections
import functools
import math
import urllib.parse
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util
from jax.sharding import PartitionSpec

from jshard.errors import GatherError, GatherWarning, RunTimeSizeError
from jshard.exchange.convert import convert, fill_padding, gathered_dims
from jshard.exchange.local import before_one_row, constrain, constrain_rest
from jshard.exchange.rebind import meshless
from jshard.layout import Layout, Partition
from jshard.layout.symbols import is_symbolic, names_in
from jshard.ops.platforms import kept_in_memory
from jshard.plan.errors import blaming
from jshard.plan.fusion import ArrayKey, Chains
from jshard.plan.graph import NO_OTHER_DIM, Need, Node, Step, Value
from jshard.plan.plan import Plan
from jshard.plan.policies import Policies, explaining
from jshard.source import Site


class _Task(NamedTuple):
    keys: list[ArrayKey]
    inputs: list[tuple[ArrayKey, Any]]
    step: Step
    site: Site


class Schedule:
    """The steps that some ``effects`` and ``needs`` take, in order.

    Args:
      parameters: the values whose arrays `run` takes. ``read`` lists those that are used.
      plan: by default, the layouts that follow from the arguments alone.
      floor: values older than this belong to the program around a loop or a branch.
      is_table: says whether a constant is to be an argument, in a layout and for a user.

    ``outer`` lists those older values and tables, which the caller of `run` has to give.
    """

    def __init__(
        self,
        needs: Sequence[Need],
        site: Site,
        policies: Policies,
        parameters: Sequence[Value] = (),
        plan: Plan | None = None,
        effects: Sequence[Node] = (),
        floor: int = -1,
        is_table: Callable[[Value, Layout, Site], bool] = lambda *_: False,
    ) -> None:
        self._policies, self._floor, self._is_table = policies, floor, is_table
        self._plan, self._parameters = plan or Plan(), dict.fromkeys(parameters)
        self._tasks: list[_Task] = []
        self._done: dict[Node, _Task] = {}
        self._masked: set[ArrayKey] = set()
        self.outer: list[ArrayKey] = []
        self.read: set[Value] = set()
        self._outputs = self._inputs(Step(needs, list), site, NO_OTHER_DIM)
        wanted = [*effects, *(key for key, _ in self._outputs)]
        # A program can be thousands of steps deep, so this walk keeps its own stack.
        stack: list[Any] = [(item, site) for item in reversed(wanted)]
        seen: set[ArrayKey | Node] = set()
        while stack:
            item = stack.pop()
            if isinstance(item, _Task):
                self._tasks.append(item)
            elif item[0] not in seen:
                seen.add(item[0])
                task = self._compute(item[0]) if isinstance(item[0], Node) else self._fetch(*item)
                if isinstance(task, Node):
                    stack.append((task, site))
                elif task:
                    stack += [task, *((key, task.site) for key, _ in reversed(task.inputs))]
        if sum(task.step.share is not None for task in self._tasks) > 1:
            self._tasks = _shared(self._tasks, {id(self._done[node]) for node in effects})

    def _made(self, value: Value) -> Layout:
        """The layout in which a value is computed or given."""
        if not value.node or value in self._parameters:
            return self._plan.layout(value).declared()
        return self._plan.placement(value.node).results[value.node.results.index(value)].declared()

    def _fetch(self, key: ArrayKey, user: Site) -> _Task | Node | None:
        """What gives the array of ``key``, unless the caller does."""
        value, layout = key
        if given := value in self._parameters:
            self.read.add(value)
        elif value.serial < self._floor or (value.constant and self._is_table(*key, user)):
            self.outer.append(key)
            return None
        if (made := self._made(value)) != layout:
            signature = "convert", value.forward, value.typed_layout, made, layout
            step = Step([], lambda x: _converted(value, x, made, layout), signature=signature)
            return _Task([key], [((value, made), None)], step, user)
        if constant := value.constant:
            return _Task([key], [], Step([], lambda: _embedded(constant.array)), value.site)
        return None if given else value.maker

    def _compute(self, node: Node) -> _Task:
        at, keys = self._plan.placement(node), [(y, self._made(y)) for y in node.results]
        assert at.step, f"{node.site} only ties values together."
        with blaming(node.site):
            for key in keys:
                _check_static(*key)
            step = _as_typed(node, keys, at.step(node.operands))
        self._done[node] = _Task(keys, self._inputs(step, node.site, node.advice), step, node.site)
        return self._done[node]

    def _inputs(self, step: Step, site: Site, advice: str) -> list[tuple[ArrayKey, Any]]:
        if not step.may_gather:
            report_gathers(step.needs, site, self._policies, advice)
        if step.gathers:
            _warn(f"{site} {step.gathers}", self._policies)
        inputs = [((value, layout.declared()), fill) for value, layout, fill in step.needs]
        self._masked.update(key for key, fill in inputs if fill == 0 and key[1].sharded)
        return inputs

    def run(
        self, parameters: Mapping[Value, jax.Array] = {}, outer: Mapping[ArrayKey, jax.Array] = {}
    ) -> list[jax.Array]:
        """The padded arrays of the needs."""
        given = {(x, self._made(x)): array for x, array in parameters.items()} | dict(outer)
        arrays: dict[tuple[ArrayKey, Any], Any] = {
            (key, None): array for key, array in given.items()
        }

        def read(key: ArrayKey, fill: Any) -> jax.Array:
            if (key, fill) not in arrays:
                arrays[key, fill] = fill_padding(arrays[key, None], key[1], fill)
            return arrays[key, fill]

        def store(key: ArrayKey, padded: jax.Array, zeroed: bool) -> None:
            in_memory = key[0] in self._plan.materialized
            arrays[key, None] = kept_in_memory(padded) if in_memory else padded
            if zeroed and key[1].sharded:
                arrays[key, 0] = arrays[key, None]
            elif key in self._masked:
                # With one version for all users, XLA fuses the mask and keeps one buffer.
                arrays[key, None] = read(key, 0)

        names = source_info_util.current_name_stack()
        uses = collections.Counter(task.step.signature for task in self._tasks)
        chains = Chains([key for task in self._tasks for key, _ in task.inputs])
        repeated: dict[Hashable, Callable[..., Any]] = {}
        for keys, inputs, step, site in self._tasks:
            if (fn := repeated.get(step.signature)) is None:
                fn = step.fn
                if step.signature and uses[step.signature] > 1:
                    fn = repeated[step.signature] = jax.jit(functools.partial(step.fn))
            name_stack = _name_stack(names, site, step)
            with (
                source_info_util.user_context(site.traceback, name_stack=name_stack),
                blaming(site),
            ):
                zeroed = step.keeps_zeros and all(_is_zeroed(arrays, k) for k, _ in inputs)
                joins = step.pointwise and step.keeps_zeros and len(inputs) > 1
                if joins and keys[0] in self._masked and chains.is_shared(keys[0]):
                    inputs, zeroed = [(key, 0) for key, _ in inputs], True
                out = fn(*(read(*i) for i in inputs))
                if step.pointwise and chains.ends_at(keys[0], [key for key, _ in inputs]):
                    out = jax.tree.map(kept_in_memory, out)
                for key, padded in zip(keys, out if isinstance(out, list | tuple) else [out]):
                    store(key, padded, zeroed)
                    _note_block(padded, key[1], site)
        return [read(*output) for output in self._outputs]


def _shared(tasks: Sequence[_Task], effects: Collection[int]) -> list[_Task]:
    """The tasks in rounds: first those that may share a step, then all that can follow them."""
    round_of: dict[ArrayKey, int] = {}
    rounds: dict[int, tuple[list[_Task], list[_Task]]] = collections.defaultdict(lambda: ([], []))
    last_effect = 0
    for task in tasks:
        number = max((round_of.get(key, 0) for key, _ in task.inputs), default=0)
        number += task.step.share is not None
        if id(task) in effects:
            number = last_effect = max(number, last_effect)
        round_of |= dict.fromkeys(task.keys, number)
        loops, rest = rounds[number]
        for i, other in enumerate(loops if task.step.share else ()):
            if other.step.share and (both := other.step.share(other.step, task.step)):
                keys, inputs = other.keys + task.keys, other.inputs + task.inputs
                loops[i] = _Task(keys, inputs, both, other.site)
                break
        else:
            (loops if task.step.share else rest).append(task)
    return [task for number in sorted(rounds) for part in rounds[number] for task in part]


def report_gathers(
    needs: Sequence[Need], site: Site, policies: Policies, advice: str = NO_OTHER_DIM
) -> None:
    """Obeys ``on_gather`` for each need that makes whole a dim which the arguments had split."""
    for value, layout, _ in needs:
        dims = gathered_dims(value.forward, layout)
        for dim in [d for d in dims if not _only_changes_axes(value, layout, d, needs)][:1]:
            held = value.forward.sharded[dim].contiguous()
            with blaming(site):
                if held.is_dynamic and (kept := [a for a in held.axes if a in layout.axes]):
                    raise RunTimeSizeError(
                        f"It would gather dim {dim} of the shape {value.shape} from the mesh axes "
                        f"{held.axes} onto {tuple(kept)}. Do that step before the reshape that "
                        "merged those axes, or shard with static sizes in place of jshard.Dynamic."
                    )
                sizes, left = held.sizes, layout.partitions[dim]
            result = f"only {left.axes} split it" if left else "every device holds it whole"
            _warn(
                f"{site} gathers dim {dim} of {value.label or 'an array'} with shape {value.shape} "
                f"and sizes {sizes}, so that {result}. {advice}",
                policies,
            )


def _only_changes_axes(x: Value, layout: Layout, dim: int, needs: Sequence[Need]) -> bool:
    """Whether a dim takes other mesh axes, in blocks no larger than the step has already."""

    def share(y: Value, on: Layout) -> float:
        return y.size / math.prod(p.shards for p in on.sharded.values())

    new = layout.partitions[dim]
    if not new or new.shards == 1 or set(new.axes) <= set(x.forward.sharded[dim].axes):
        return False
    return share(x, layout) <= max(share(y, y.forward) for y, *_ in needs if y.forward.sharded)


def _warn(message: str, policies: Policies) -> None:
    if explaining.value:
        return
    message += ' To accept it, call jshard.unshard on the operand, or pass on_gather="allow".'
    if policies.on_gather == "raise":
        raise GatherError(message)
    if policies.on_gather == "warn":
        warnings.warn(message, GatherWarning, stacklevel=2)


def _as_typed(node: Node, keys: Sequence[ArrayKey], step: Step) -> Step:
    """Obeys an ``out_sharding``: the Explicit axes that a result's type has and no operand's."""
    if not node.params or len(keys) != 1 or not (axes := _typed_axes(keys[0][0])):
        return step
    ((y, layout),) = keys
    if step.share or not axes.difference(layout.axes, *map(_typed_axes, node.operands)):
        return step

    def compute(*padded: jax.Array) -> jax.Array:
        return constrain_rest(jax.tree.leaves(step.fn(*padded))[0], layout, y.aval.sharding.spec)

    return step._replace(fn=compute, signature=None)


def _typed_axes(x: Value) -> set[str]:
    sharding = getattr(x.aval, "sharding", None)
    return set(jax.tree.leaves(tuple(sharding.spec))) if sharding and any(sharding.spec) else set()


def _embedded(array: Any) -> Any:
    """A constant that every device is to hold whole, typed for the mesh that is set."""
    if isinstance(array, np.ndarray) and jax.typeof(array).sharding.mesh.manual_axes:
        # A literal of a user's shard_map, which may now run with fewer manual axes.
        return np.asarray(array)
    if not isinstance(array, jax.Array) or jax.typeof(array).sharding.mesh.empty:
        return array
    if jax.sharding.get_abstract_mesh().empty:
        return meshless(array)
    # Its type still has the user's Explicit axes, which are Auto during emission.
    return jax.sharding.reshard(array, PartitionSpec())


def _converted(value: Value, padded: jax.Array, made: Layout, layout: Layout) -> jax.Array:
    if value.typed_layout:
        # XLA may have a plain argument split already, and would gather it to enter a shard_map.
        typed, needed = value.typed_layout.sharded.items(), layout.sharded.items()
        made = made.adding({d: p for d, p in typed if set(p.axes) <= set(layout.axes)})
        made = made.adding({d: p for d, p in needed if type(p) is Partition and not p.has_padding})
        padded = constrain(padded, made)
        padded = before_one_row(padded) if made.sharded else padded
    return convert(padded, made, layout, not gathered_dims(value.forward, layout))


def _name_stack(around: Any, site: Site, step: Step) -> Any:
    """That of a step's operations. Under `jshard.explain` it also has the site and any note."""
    names = around + site.name_stack if site.name_stack else around
    labels = {"gather" if step.gathers else "step": site, "note": step.note}
    for kind, text in labels.items() if explaining.value else ():
        names = (
            names.extend(f"jshard.{kind}:{urllib.parse.quote(str(text), '')}") if text else names
        )
    return names


def _note_block(padded: jax.Array, layout: Layout, site: Site) -> None:
    """Leaves a device's share of a result in the jaxpr, in an equation that compiles to nothing."""
    is_traced = explaining.value and isinstance(padded, jax.core.Tracer)
    if is_traced and isinstance(jax.typeof(padded), jax.core.ShapedArray):
        checkpoint_name(padded, ("jshard", str(site), layout.block_shape(padded.shape)))


def _is_zeroed(arrays: Mapping[tuple[ArrayKey, Any], jax.Array], key: ArrayKey) -> bool:
    return bool(key[1].sharded) and arrays.get((key, 0)) is arrays[key, None]


def _check_static(value: Value, layout: Layout) -> None:
    for length in filter(is_symbolic, layout.padded_shape(value.shape)):
        raise RunTimeSizeError(
            f"Its result of shape {value.shape} has a dim that is not split like the partition "
            f"{names_in(str(length))[0]!r}, on whose run-time sizes its length depends. Shard "
            "with static sizes in place of jshard.Dynamic."
        )
