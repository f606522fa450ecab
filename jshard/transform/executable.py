"""Compiles a program on padded arrays, and calls it with ``ShardArray``s.

This is the only place where ``jax.jit`` sees padding: an `Executable` packs the arguments on their
way in, and wraps the results on their way out.

A program's tables are arguments too, but only planning finds them. So a function that has any is
called in two steps: one ``jax.jit`` looks up the plan for the arguments' types, and the plan's own
``jax.jit`` runs it with its tables.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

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
from jshard.transform import inspection
from jshard.transform.program import Program

_committed = operator.attrgetter("committed")
_T = TypeVar("_T")
_STATIC = {"static": True}
# The plan that found the first tables, so that the lookup which follows need not make it again.
_raised: contextvars.ContextVar[_Planned | None] = contextvars.ContextVar("jshard_planned")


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

    ``placed`` has the specs of the plain inputs that are split over Auto axes, by place.
    ``plan`` is a place in the executable's list, since JAX's caches would keep a plan itself alive.
    """

    sizes: Mapping[str, Any]
    tables: Sequence[Any] | None = None
    placed: tuple[tuple[int, PartitionSpec], ...] = dataclasses.field(default=(), metadata=_STATIC)
    plan: int | None = dataclasses.field(default=None, metadata=_STATIC)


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


class _Planned:
    """A program that is planned for one set of types."""

    def __init__(self, run: Callable[..., Any], tables: Sequence[Table]) -> None:
        self.run, self.tables = run, tables
        self._on = _kept_on_devices(lambda mesh: [table.on(mesh) for table in tables])

    def arrays(self, abstract: bool) -> list[Any] | None:
        """The padded arrays of the tables, or their types."""
        if not self.tables:
            return None
        mesh = self.tables[0].layout.mesh
        if abstract:
            return [table.abstract(mesh) for table in self.tables]
        return self._on(mesh if isinstance(mesh, Mesh) else jax.sharding.get_mesh())


class _HasTables(Exception):
    """Ends the first trace whose plan, its argument, needs tables that the call did not pass."""


@dataclasses.dataclass(frozen=True)
class _Traced:
    """JAX's traced program. ``jax.export`` stores no arrays, so it gets the one with no tables."""

    traced: jax.stages.Traced
    embedding: Callable[[], jax.stages.Traced]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.traced, name)

    def lower(self, **options: Any) -> jax.stages.Lowered:
        traced = self.embedding() if compat.lowers_for_export(options) else self.traced
        return traced.lower(**options)


class Executable:
    """The program of ``plan(packed inputs)`` under ``jax.jit``. ``plan`` also gives a note.

    With ``meshless``, fresh arrays are committed with `no_mesh` and not with the mesh. ``around``
    gives a context for each trace.
    """

    def __init__(
        self,
        plan: Callable[[Sequence[Any]], tuple[Program, Any]],
        site: Site,
        labels: Sequence[str],
        donated: Sequence[bool],
        meshless: bool,
        around: Callable[[], AbstractContextManager[None]],
        jit_options: Mapping[str, Any],
    ) -> None:
        def planned(extras: _Extras, *inputs: Any) -> _Planned:
            with around():
                program, note = plan(inputs)
                padded = program.plan(inputs, dict(extras.placed))
            run = padded.run if padded else lambda inputs, sizes, _: program.run(inputs, sizes)

            def outputs(extras: _Extras, inputs: Sequence[Any]) -> tuple[list[Any], Outputs]:
                with around():
                    arrays = run(inputs, extras.sizes, extras.tables)
                return arrays, Outputs([i for i, y in enumerate(arrays) if type(y) is Packed], note)

            return _Planned(outputs, padded.tables if padded else ())

        def padded(extras: _Extras, *inputs: Any) -> tuple[list[Any], Outputs]:
            if not compat.is_tracing():
                # Under `jax.debug_nans`, JAX has found one, and runs this again op by op.
                with around():
                    inspection.raise_at_first_nan(plan(inputs)[0], inputs, extras.sizes)
            found = planned(extras, *inputs) if extras.plan is None else self._plans[extras.plan]
            if found.tables and extras.plan is None:
                raise _HasTables(found)
            return found.run(extras, inputs)

        def look_up(extras: _Extras, *inputs: Any) -> Outputs:
            self._plans.append(_raised.get(None) or planned(extras, *inputs))
            return Outputs((), len(self._plans) - 1)

        padded.__name__ = padded.__qualname__ = site.op
        gifts = [i for i, is_gift in enumerate(donated, 1) if is_gift]
        # An unused argument may be the only one that says which devices to run on.
        self.jitted = jax.jit(padded, donate_argnums=gifts, **{"keep_unused": True, **jit_options})
        self._look_up = jax.jit(look_up)
        self._plans: list[_Planned] = []
        self._site, self._labels, self._meshless = site, labels, meshless

    def pack(self, inputs: Sequence[Any], kinds: Inputs) -> tuple[list[Any], RunTimeSizes]:
        """The inputs as ``jitted`` takes them, and the sizes of each ``Dynamic`` name."""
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

    def call(
        self, packed: Sequence[Any], sizes: RunTimeSizes, compiled: Any = None
    ) -> tuple[list[Any], Any]:
        """The outputs and the note for what `pack` gave."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # The padded program has an abstract mesh, and cannot run op by op.
            with jax.disable_jit(False):
                return self.call(packed, sizes, compiled)
        mesh = _local_mesh(packed) if sizes else None
        arrays = {name: _sizes_on(mesh, tuple(counts)) for name, counts in sizes.items()}
        if compiled:
            placed, plan = compiled.in_tree.children()[0].children()[0].node_data()[1]
            tables = None if plan is None else self._plans[plan].arrays(False)
            return unpacked(compiled(_Extras(arrays, tables, placed, plan), *packed), sizes)
        return unpacked(self._with_tables(self.jitted, arrays, packed, False), sizes)

    def trace(self, packed: Sequence[Any]) -> _Traced:
        """The traced program for inputs that `pack` gave, which may be abstract."""

        def trace(extras: _Extras, *inputs: Any) -> _Traced:
            embedding = dataclasses.replace(extras, tables=None)
            traced = self.jitted.trace(extras, *inputs)
            return _Traced(traced, functools.partial(self.jitted.trace, embedding, *inputs))

        named = (item for x in packed if isinstance(x, Packed) for item in x.named.items())
        sizes = {name: _sizes_on(_local_mesh(packed), (0,) * p.shards) for name, p in named}
        return self._with_tables(trace, sizes, packed, True)

    def _with_tables(
        self, fn: Callable[..., _T], sizes: Mapping[str, Any], packed: Sequence[Any], abstract: bool
    ) -> _T:
        """``fn(extras, *packed)``."""
        extras, found = _Extras(sizes, placed=_placed(packed)), None
        if not self._plans:
            try:
                return fn(extras, *packed)
            except _HasTables as raised:
                (found,) = raised.args
        token = _raised.set(found)
        try:
            plan = self._look_up.eval_shape(extras, *packed).note
        finally:
            _raised.reset(token)
        tables = self._plans[plan].arrays(abstract)
        return fn(dataclasses.replace(extras, tables=tables, plan=plan), *packed)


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
    layouts = {id(x.layout): x.layout for x in packed if type(x) is Packed}.values()
    mesh = next(iter(layouts)).mesh if layouts else None
    spare = set(mesh.auto_axes if mesh else ()).difference(*(layout.axes for layout in layouts))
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
