"""Compiles a program on padded arrays, and calls it with ``ShardArray``s.

This is the only place where ``jax.jit`` sees padding: an `Executable` packs the arguments on their
way in, and wraps the results on their way out.

Some arguments are found only by tracing: the program's tables, and the ``ShardArray``s that it
closes over. A call passes those of the plan that last served arguments of its shapes, or none. If
``jax.jit`` has to trace that call and finds another plan, the trace ends and the call starts again.

So for ``jshard.jit(jnp.sin)`` and 17 rows on 4 devices, ``jax.jit`` compiles a function of 20 rows.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import core
from jax.extend.sharding import GSPMDSharding
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jshard import compat
from jshard.array import ShardArray, blocks, dispatch
from jshard.array.packed import Packed
from jshard.array.shard_array import RunTimeSizes
from jshard.array.validate import common_sizes
from jshard.layout import balanced_sizes, computed, symbols
from jshard.layout.layout import entry_axes
from jshard.plan.constants import Table
from jshard.source import Site
from jshard.transform import inspection, static_sizes
from jshard.transform.program import Program, without_collection

_committed = operator.attrgetter("committed")
_T = TypeVar("_T")
_STATIC = {"static": True}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """What a trace knows of its outputs: which are sharded, and whatever else it has to say."""

    sharded: Sequence[int]
    note: Any


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Which of a call's inputs are ``ShardArray``s, and which are JAX's own arrays."""

    sharded: Sequence[int]
    plain: Sequence[int]

    @staticmethod
    def of(inputs: Sequence[Any]) -> Inputs:
        arrays = [i for i, x in enumerate(inputs) if isinstance(x, jax.Array)]
        sharded = [i for i in arrays if dispatch.is_sharded(inputs[i])]
        return Inputs(sharded, sorted({*arrays} - {*sharded}))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Extras:
    """The first argument of a compiled program: all that the user does not pass.

    ``placed`` has the specs of the plain inputs that are split over Auto axes, by place. ``plan``
    is a key of the executable's plans, since JAX's caches would keep a plan itself alive. With a
    plan and no ``tables``, the program embeds them.
    """

    sizes: Mapping[str, Any]
    closed_over: Sequence[Packed] = ()
    tables: Sequence[Any] | None = None
    placed: tuple[tuple[int, PartitionSpec], ...] = dataclasses.field(default=(), metadata=_STATIC)
    plan: int | None = dataclasses.field(default=None, metadata=_STATIC)


_Run = Callable[[_Extras, Sequence[Any]], tuple[list[Any], Outputs]]


def _kept_on_devices(make: Callable[..., _T]) -> Callable[..., _T]:
    """Caches the arrays of ``make``, until a user who frees ``jax.live_arrays()`` deletes them."""
    cached = functools.lru_cache(maxsize=1024)(make)

    def kept(*key: Hashable) -> _T:
        arrays = cached(*key)
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(arrays)):
            cached.cache_clear()
            return cached(*key)
        return arrays

    return kept


class _Needs:
    """The arrays that a plan needs beside the user's arguments."""

    def __init__(self, closed_over: Sequence[Packed], tables: Sequence[Table]) -> None:
        self.closed_over, self.tables = closed_over, tables
        self._on = _kept_on_devices(lambda mesh: [table.on(mesh) for table in tables])

    def has_tables_of(self, other: _Needs) -> bool:
        contents = lambda own: [(x.layout, x.array.dtype, x.array.tobytes()) for x in own.tables]
        return contents(self) == contents(other)

    def arrays(self, abstract: bool) -> list[Any]:
        """The padded arrays of the tables, or their types."""
        mesh = self.tables[0].layout.mesh if self.tables else None
        if abstract or not mesh:
            return [table.abstract(table.layout.mesh) for table in self.tables]
        return self._on(mesh if isinstance(mesh, Mesh) else jax.sharding.get_mesh())


def _not_passed(program: Program, inputs: Sequence[Any]) -> list[Packed]:
    """The arrays that a program closes over, unless they are among ``inputs`` already."""
    missing = program.closed_over[len(inputs) - len(program.jaxpr.in_avals) :]
    return [static_sizes.fixed(x)._packed for x in missing]


class _OtherPlan(Exception):
    """Ends a trace that was not given the extras of its plan, whose key is the argument."""


class Traced(NamedTuple):
    """JAX's traced program, the one for ``jax.export``, and how to call the compiled one."""

    stage: jax.stages.Traced
    for_export: Callable[[], jax.stages.Traced]
    call: Callable[[Any, Sequence[Any], RunTimeSizes], tuple[list[Any], Any]]


class Executable:
    """The program of ``plan(packed inputs)`` under ``jax.jit``. ``plan`` also gives a note.

    With ``meshless``, fresh arrays are committed with `no_mesh` and not with the mesh. ``around``
    decorates the function that ``jax.jit`` traces.
    """

    def __init__(
        self,
        plan: Callable[[Sequence[Any]], tuple[Program, Any]],
        site: Site,
        labels: Sequence[str],
        donated: Sequence[bool],
        meshless: bool,
        jit_options: Mapping[str, Any],
        around: Callable[[Any], Any] = lambda fn: fn,
    ) -> None:
        # JAX's own cache gives one key for each set of types and of settings that affect a trace.
        keys = itertools.count()
        key_of = jax.jit(lambda *_: Outputs((), next(keys))).eval_shape

        @around
        def padded(extras: _Extras, *inputs: Any) -> tuple[list[Any], Outputs]:
            if not compat.is_tracing():
                # Under `jax.debug_nans`, JAX has found one, and runs this again op by op.
                given = [*inputs, *extras.closed_over]
                inspection.raise_at_first_nan(plan(inputs)[0], given, extras.sizes)
            key = extras.plan
            if key is None or extras.tables is not None:
                key = key_of(_Extras({}, placed=extras.placed), inputs).note
            if key in self._plans and extras.plan != key:
                raise _OtherPlan(key)
            if extras.plan in (key, None) and (run := self._untraced.pop(key, None)):
                return run(extras, inputs)
            program, note = plan(inputs)
            with without_collection():
                return self._planned(key, program, note, extras, inputs)

        padded.__name__ = padded.__qualname__ = site.op
        gifts = [i for i, is_gift in enumerate(donated, 1) if is_gift]
        # An unused argument may be the only one that says which devices to run on.
        self._jitted = jax.jit(padded, donate_argnums=gifts, **{"keep_unused": True, **jit_options})
        self._plans: dict[int, _Needs] = {}
        # A plan's graph is large, so it is kept only until the call has started again.
        self._untraced: dict[int, _Run] = {}
        self._last_plans: dict[Hashable, int | None] = {}
        self._site, self._labels, self._meshless = site, labels, meshless

    def _planned(
        self, key: int, program: Program, note: Any, extras: _Extras, inputs: Sequence[Any]
    ) -> tuple[list[Any], Outputs]:
        """Plans a program, and traces that if the call has passed its extras."""
        closed_over = _not_passed(program, inputs)
        padded = program.plan([*inputs, *closed_over], dict(extras.placed))
        needs = _Needs(closed_over, padded.tables if padded else [])

        def run(extras: _Extras, inputs: Sequence[Any]) -> tuple[list[Any], Outputs]:
            given = [*inputs, *extras.closed_over], extras.sizes
            arrays = padded.run(*given, extras.tables) if padded else program.run(*given)
            return arrays, Outputs([i for i, y in enumerate(arrays) if type(y) is Packed], note)

        if extras.plan != (needed := key if needs.tables or closed_over else None):
            self._plans |= {key: needs} if needed is not None else {}
            self._untraced[key] = run
            raise _OtherPlan(needed)
        if needed is not None and not needs.has_tables_of(self._plans[key]):
            # The function was traced again, and has read other constants this time.
            extras = dataclasses.replace(extras, tables=None)
        return run(extras, inputs)

    def pack(self, inputs: Sequence[Any], kinds: Inputs) -> tuple[list[Any], RunTimeSizes]:
        """The inputs as ``jax.jit`` takes them, and the sizes of each ``Dynamic`` name."""
        packed: list[Any] = list(inputs)
        sizes: RunTimeSizes = {}
        for i in kinds.sharded:
            packed[i], own = inputs[i]._packed, inputs[i]._sizes
            if own and not own.items() <= sizes.items():
                sizes = common_sizes(dict(zip(self._labels, inputs)), self._site) if sizes else own
        if kinds.sharded and not all(map(_committed, map(packed.__getitem__, kinds.plain))):
            self._commit(packed, kinds)
        return packed, sizes

    def _commit(self, packed: list[Any], kinds: Inputs) -> None:
        """Commits fresh arrays, or JAX would compile again when they come back from a step."""
        mesh = getattr(packed[kinds.sharded[0]].padded.sharding, "mesh", None)
        # Across processes, JAX would first compare the arrays of all of them.
        if isinstance(mesh, Mesh) and not mesh.is_multi_process:
            target = no_mesh(mesh) if self._meshless else NamedSharding(mesh, PartitionSpec())
            fresh = [i for i in kinds.plain if not packed[i].committed]
            for i, x in zip(fresh, jax.device_put([packed[i] for i in fresh], target)):
                packed[i] = x

    def call(self, packed: Sequence[Any], sizes: RunTimeSizes) -> tuple[list[Any], Any]:
        """The outputs and the note for what `pack` gave."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # The padded program has an abstract mesh, and cannot run op by op.
            with jax.disable_jit(False):
                return self.call(packed, sizes)
        return unpacked(self._with_extras(self._jitted, packed, sizes, False)[0], sizes)

    def trace(self, packed: Sequence[Any]) -> Traced:
        """The traced program for inputs that `pack` gave, which may be abstract."""
        named = (item for x in packed if isinstance(x, Packed) for item in x.named.items())
        zeros = {name: (0,) * p.shards for name, p in named}
        stage, extras = self._with_extras(self._jitted.trace, packed, zeros, True)

        def for_export() -> jax.stages.Traced:
            if extras.closed_over or len(packed) > len(self._labels):
                raise ValueError(
                    "Cannot export a function that closes over a ShardArray. Pass it as an "
                    "argument."
                )
            # `jax.export` stores no arrays.
            return self._jitted.trace(dataclasses.replace(extras, tables=None), *packed)

        def call(compiled: Any, packed: Sequence[Any], sizes: RunTimeSizes) -> Any:
            given = self._extras(extras.plan, packed, sizes, False)
            return unpacked(
                compiled(dataclasses.replace(given, placed=extras.placed), *packed), sizes
            )

        return Traced(stage, for_export, call)

    def _with_extras(
        self, fn: Callable[..., _T], packed: Sequence[Any], sizes: RunTimeSizes, abstract: bool
    ) -> tuple[_T, _Extras]:
        """``fn(extras, *packed)``, and the extras for which that succeeds."""
        key = self._last_plans.get(_outline(packed)) if self._last_plans else None
        extras = self._extras(key, packed, sizes, abstract)
        try:
            return fn(extras, *packed), extras
        except _OtherPlan as other:
            self._last_plans[_outline(packed)] = other.args[0]
        with without_collection():
            return self._with_extras(fn, packed, sizes, abstract)

    def _extras(
        self, key: int | None, packed: Sequence[Any], sizes: RunTimeSizes, abstract: bool
    ) -> _Extras:
        mesh = _local_mesh(packed) if sizes else None
        arrays = {name: _sizes_on(mesh, tuple(counts)) for name, counts in sizes.items()}
        if key is None:
            return _Extras(arrays, placed=_placed(packed))
        plan = self._plans[key]
        placed = _placed([*packed, *plan.closed_over])
        return _Extras(arrays, plan.closed_over, plan.arrays(abstract), placed, key)


def _outline(packed: Sequence[Any]) -> Hashable:
    """What tells most calls with different plans apart, and is quick to read."""
    return tuple((x.layout, x.padded.shape) if type(x) is Packed else np.shape(x) for x in packed)


def _local_mesh(packed: Sequence[Any]) -> Mesh | None:
    """The mesh of the sharded inputs, if they are concrete and all in this process."""
    first = next(x for x in packed if type(x) is Packed)
    mesh = first.layout.mesh if isinstance(first.padded, jax.Array) else None
    return mesh if isinstance(mesh, Mesh) and not mesh.is_multi_process else None


@_kept_on_devices
def _sizes_on(mesh: Mesh | None, counts: tuple[int, ...]) -> jax.Array | np.ndarray:
    """Run-time sizes as an argument. They stay on the devices for the next call that has them."""
    array = np.array(counts, np.int32)
    with core.eval_context():
        return jax.device_put(array, no_mesh(mesh)) if mesh else array


def _placed(packed: Sequence[Any]) -> tuple[tuple[int, PartitionSpec], ...]:
    """The specs of the plain inputs that are split over Auto axes which no other input uses."""
    layouts = (x.layout for x in packed if type(x) is Packed)
    first = next(layouts, None)
    spare = set(first.mesh.auto_axes).difference(first.axes) if first else set()
    if spare:
        spare.difference_update(*(layout.axes for layout in layouts))
    found = []
    for i, x in enumerate(packed if spare else ()):
        if isinstance(sharding := getattr(x, "sharding", None), NamedSharding):
            entries = [e if e and spare.issuperset(entry_axes(e)) else None for e in sharding.spec]
            found += [(i, PartitionSpec(*entries))] if any(entries) else []
    return tuple(found)


def unpacked(result: tuple[list[Any], Outputs], sizes: RunTimeSizes) -> tuple[list[Any], Any]:
    """A program's outputs as users get them, and its note."""
    arrays, outputs = result
    for i in outputs.sharded:
        arrays[i] = unpack(arrays[i], sizes)
    return arrays, outputs.note


def unpack(x: Packed, sizes: RunTimeSizes) -> ShardArray:
    """An output of a program that ran with these run-time sizes, or with none if it is abstract."""
    if not sizes and type(x.layout.mesh) is Mesh and type(x.padded) is not jax.ShapeDtypeStruct:
        return ShardArray._around(x, sizes)
    named = x.named if sizes else {}
    own = {symbols.in_words(name): _sizes_of(name, p.shards, sizes) for name, p in named.items()}
    return ShardArray(x.padded, computed.outside(x.layout), own, x.route)


def _sizes_of(name: str, shards: int, sizes: RunTimeSizes) -> tuple[int, ...]:
    if not symbols.is_formula(name):
        return sizes[name]
    length = symbols.fold(symbols.symbol(name), lambda n: sum(sizes[n]), symbols.INTEGERS)
    return balanced_sizes(max(length, 0), shards)


@functools.lru_cache(maxsize=64)
def no_mesh(mesh: Mesh) -> Sharding:
    """A copy on each device of ``mesh``, for an array whose type is to name no mesh.

    Without ``jax.set_mesh``, JAX cannot differentiate an array whose type has Explicit axes, and
    it traces a training step again when fresh weights come back with any mesh in their type.
    """
    return GSPMDSharding.get_replicated(tuple(mesh.devices.flat))


def without_meshes(
    arrays: Sequence[Any], places: Sequence[int], across_processes: bool = False
) -> list[Any]:
    """``arrays``, with no mesh in the types of the replicated ones among those at ``places``.

    ``jax.device_put`` refuses such an array if it spans processes, so that must be asked for.
    """
    arrays, chosen = list(arrays), {}
    for i in places if jax.sharding.get_abstract_mesh().empty else ():
        x = arrays[i]
        is_plain = not (dispatch.is_sharded(x) or isinstance(x, jax.core.Tracer))
        if not (is_plain and isinstance(getattr(x, "sharding", None), NamedSharding)):
            continue
        if not x.is_fully_replicated or blocks.memory_kind(x):
            continue
        target = no_mesh(x.sharding.mesh)
        if x.is_fully_addressable:
            chosen[i] = target
        elif across_processes and not x.weak_type:
            own = [shard.data for shard in x.addressable_shards]
            arrays[i] = jax.make_array_from_single_device_arrays(
                x.shape, target, own, dtype=x.dtype
            )
    moved = jax.device_put([arrays[i] for i in chosen], list(chosen.values())) if chosen else ()
    for i, x in zip(chosen, moved):
        arrays[i] = x
    return arrays
