"""Plans a jaxpr of logical shapes, and runs it on padded arrays.

`Program.plan` takes a program through the passes of `jshard.plan`. What it returns can be run
under ``jax.jit``: ``program.plan(inputs).run(inputs, sizes)``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard import compat
from jshard.array import ShardArray, dispatch
from jshard.array.alignment import check_meshes
from jshard.array.packed import Packed, interned
from jshard.exchange.scope import program_scope
from jshard.layout import Layout, computed, shape_guards
from jshard.layout.layout import all_auto, entry_axes
from jshard.layout.request import request
from jshard.layout.shape_guards import Ledger
from jshard.plan import outputs, whole
from jshard.plan.choose import choose
from jshard.plan.constants import Table
from jshard.plan.describe import Graph
from jshard.plan.emit import Schedule
from jshard.plan.graph import Need, Node, Value, live_nodes
from jshard.plan.policies import Policies
from jshard.plan.rebalance import rebalance
from jshard.rules import apply_rule
from jshard.rules.indexing import provenance
from jshard.rules.indexing.streaming import Streaming
from jshard.rules.lax.joined import Vectors
from jshard.rules.pairwise import stored
from jshard.rules.pairwise.split_features import SplitFeatures
from jshard.source import Site
from jshard.transform import contents, rewrite

_log = logging.getLogger("jshard.plan")


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would scan the whole heap again as the graph grows.

    A graph that is gone before the pause ends is freed in one pass over the young objects.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr at logical shapes, with what is needed to plan it.

    Attributes:
      labels: a name for each of the jaxpr's arguments, for messages.
      out_layouts: the layouts of some outputs, by their places, with ``None`` for a plain array.
        The others follow from the inputs.
      ledger: what the traced code was told about run-time lengths. Planning may ask more.
    """

    jaxpr: Any
    options: Policies
    site: Site
    labels: Sequence[str]
    out_layouts: Mapping[int, Layout | None] = dataclasses.field(default_factory=dict)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)

    @property
    def closed_over(self) -> tuple[ShardArray, ...]:
        """The ``ShardArray``s among the constants. As constants, XLA would hold them whole."""
        return contents.of(self.jaxpr).closed_over

    def retraced(self, fn: Callable[..., Any], *more: jax.core.ShapedArray) -> core.ClosedJaxpr:
        """The jaxpr of ``fn``, which takes this program's arguments and ``more``, traced alike."""
        avals = [*self.jaxpr.in_avals, *more]
        mesh = avals[-1].sharding.mesh if avals else jax.sharding.get_abstract_mesh()
        asking = shape_guards.recording(self.ledger)
        with dispatch.inside_program(True), jax.sharding.use_abstract_mesh(mesh), asking:
            return jax.make_jaxpr(fn)(*avals)

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, jax.Array]) -> list[Any]:
        """Plans the program and runs it, with all its constants embedded."""
        planned = self.plan(inputs)
        return planned.run(inputs, sizes) if planned else core.jaxpr_as_fun(self.jaxpr)(*inputs)

    @without_collection()
    @compat.without_constant_folding()
    def plan(
        self, inputs: Sequence[Any], placed: Mapping[int, PartitionSpec] = {}, again: bool = False
    ) -> PaddedProgram | None:
        """The program for inputs of these types and layouts, or ``None`` if nothing is sharded.

        ``inputs`` are the arguments and then the arrays that are `closed_over`, each `Packed` or
        plain. ``placed`` says how some of the plain ones are split over Auto axes. A program is
        planned ``again`` if it gained nothing from making a sum over split features pairwise.
        """
        labels = [*self.labels, *["a closed-over array"] * len(self.closed_over)]
        mesh = mesh_of(inputs, labels, self.site) or stated_mesh(self.jaxpr)
        if mesh is None:
            return None
        named = (item for x in inputs if isinstance(x, Packed) for item in x.named.items())
        most, ledger = dict(sorted((name, p.padded_length) for name, p in named)), self.ledger

        def rewritten(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
            jaxpr = rewrite.without_refs(jaxpr)
            return rewrite.with_exact_lengths(jaxpr, most, ledger) if most else jaxpr

        def stage(fn: Callable[..., Any], *types: Any) -> core.ClosedJaxpr:
            with shape_guards.recording(ledger if most else None):
                staged = jax.make_jaxpr(fn)(*types)
            return rewritten(staged)

        jaxpr = rewritten(self.jaxpr)
        graph = Graph(mesh, self.options, apply_rule, stage)
        graph.analysis(SplitFeatures).may_pair = not again
        graph.analysis(Vectors).splits = contents.of(self.jaxpr).splits
        leaves: list[Value] = []
        shapes = [x.shape for x in (*jaxpr.in_avals, *self.closed_over)]
        values = [self._input(graph, leaves, *x) for x in zip(inputs, labels, shapes, strict=True)]
        for value in values:
            graph.lengths.declare_input(value)
        count, avals = len(jaxpr.in_avals), jaxpr.out_avals
        graph.closed_over = dict(zip(map(id, self.closed_over), values[count:]))
        results = graph.describe(jaxpr, values[:count], self.site)
        live = live_nodes([*graph.effects, *(y.node for y in results if y.node)])
        rebalance(live, results, graph.lengths.declared)
        ends = self._outputs(graph, values, list(zip(results, avals)), placed)
        if graph.analysis(SplitFeatures).was_in_vain(graph, ends):
            return self.plan(inputs, placed, again=True)
        plan = choose(graph, ends)
        _log.debug("The plan of %s:\n%s", self.site.op, plan)
        graph.analysis(Streaming).add_loops(graph)
        notes = list(stored.account(plan))
        finals = [Need(y, plan.layout(y)) for end in ends for y in end.results]
        needs = [need._replace(fill=0) if need.layout.axes else need for need in finals]
        schedule = graph.schedule(needs, self.site, leaves, graph.effects)
        passed = list(map({value: i for i, value in enumerate(values)}.get, results))
        notes += whole.account(graph)
        layouts = [need.layout for need in needs]
        return PaddedProgram(graph, schedule, leaves, avals, layouts, passed, notes)

    def _outputs(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        results: Sequence[tuple[Value, jax.core.ShapedArray]],
        placed: Mapping[int, PartitionSpec],
    ) -> list[Node]:
        """The nodes by which the results leave the program."""
        shardings = {inputs[i]: NamedSharding(graph.mesh, spec) for i, spec in placed.items()}
        splits = {x: request(x.shape, sharding).layout for x, sharding in shardings.items()}
        layouts = outputs.kinds(graph, inputs, results, splits)
        for i, stated in self.out_layouts.items():
            layouts[i] = stated and computed.inside(stated, results[i][1].shape)
        # A step's next state must be split like its last, or it would compile again.
        states = {x.shape for x in inputs if x.forward.sharded}
        fixed = (
            i in self.out_layouts or any(aval.sharding.spec) or (layouts[i] and y.shape in states)
            for i, (y, aval) in enumerate(results)
        )
        return [
            outputs.leave(graph, y, layout, not is_fixed)
            for (y, _), layout, is_fixed in zip(results, layouts, fixed)
        ]

    def _input(
        self, graph: Graph, leaves: list[Value], x: Any, label: str, shape: Sequence[Any]
    ) -> Value:
        """The value of an input, which the jaxpr has seen with that shape."""
        if not isinstance(x, Packed):
            aval = jax.typeof(x)
            leaves.append(value := Value(aval, graph.whole(aval.ndim), self.site, label=label))
            if isinstance(aval, jax.core.ShapedArray):
                value.typed_layout = outputs.even_layout(graph, aval)
            return value
        padded = jax.typeof(x.padded)
        layout = computed.inside(Layout(graph.mesh, x.layout.partitions, x.layout.partial), shape)
        aval = jax.core.ShapedArray(shape, padded.dtype, padded.weak_type)
        leaves.append(value := Value(aval, layout, self.site, label=label))
        if x.route:
            enter = lambda p: self._input(graph, leaves, p, f"the route of {label}", p.shape)
            route = jax.tree.map(enter, x.route, is_leaf=lambda p: isinstance(p, Packed))
            provenance.add_argument(graph, value, route)
        return value


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedProgram:
    """A planned program. It holds no tracer, so any trace can run it.

    Attributes:
      leaves: the value of each array among the inputs, those of their routes included.
      avals, layouts: the outputs' logical types and final layouts.
      passed: for each output that is one of the inputs, the place of that input.
      notes: under `jshard.explain`, the large values that are whole or stored.
    """

    graph: Graph
    schedule: Schedule
    leaves: Sequence[Value]
    avals: Sequence[jax.core.ShapedArray]
    layouts: Sequence[Layout]
    passed: Sequence[int | None]
    notes: Sequence[tuple[object, ...]]

    @functools.cached_property
    def tables(self) -> list[Table]:
        """The constants of which a device needs only its own rows."""
        return [Table(self.graph.contents(x), layout) for x, layout in self.schedule.outer]

    @without_collection()
    @compat.without_constant_folding()
    def run(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[str, jax.Array],
        tables: Sequence[jax.Array] | None = None,
    ) -> list[Any]:
        """The outputs, each `Packed` if it is sharded or pending.

        ``sizes`` has the traced sizes of each ``Dynamic`` name, and ``tables`` the padded arrays of
        the tables. Without those, they are embedded in the program.
        """
        mesh, schedule = self.graph.mesh, self.schedule
        for note in self.notes:
            # An equation that compiles to nothing, and that `jshard.explain` finds in the jaxpr.
            checkpoint_name(jnp.zeros(()), note)
        given = [
            _on_device(x) if value.forward.axes else x
            for x, value in zip(jax.tree.leaves(inputs), self.leaves, strict=True)
        ]
        meshless = [jax.typeof(x).sharding.mesh.empty for x in given]
        # A program with a callback may have only one concrete mesh, so this one is a last resort.
        on = all_auto(mesh.abstract_mesh if any(isinstance(x, Packed) for x in inputs) else mesh)

        def evaluate(
            arrays: list[Any], sizes: Mapping[str, jax.Array], tables: Sequence[jax.Array] | None
        ) -> list[jax.Array]:
            with program_scope(sizes, self.graph.spare_axes()):
                held = map(_pinned, arrays, self.leaves, meshless)
                outer = [t.embedded() for t in self.tables] if tables is None else tables
                padded = schedule.run(
                    dict(zip(self.leaves, held)), dict(zip(schedule.outer, outer))
                )
            return [_placed(*output, on) for output in zip(padded, self.avals, self.layouts)]

        specs = [
            layout.stored_spec if layout.axes else aval.sharding.spec
            for layout, aval in zip(self.layouts, self.avals)
        ]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            arrays = _with_auto_axes(evaluate, mesh, specs)(given, dict(sizes), tables)
        routes = [None if i is None else getattr(inputs[i], "route", None) for i in self.passed]
        return [
            Packed(x, interned(layout), route) if layout.axes else x
            for x, layout, route in zip(arrays, self.layouts, routes)
        ]


def _on_device(x: jax.Array) -> jax.Array:
    on_host = jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if on_host else x


def mesh_of(inputs: Sequence[Any], labels: Sequence[str], site: Site) -> Mesh | AbstractMesh | None:
    """The one mesh of the inputs that are `Packed`, with devices if any of them names those."""
    layouts = [(label, x.layout) for label, x in zip(labels, inputs) if isinstance(x, Packed)]
    check_meshes(layouts, site)
    return _best([layout.mesh for _, layout in layouts])


def stated_mesh(jaxpr: core.ClosedJaxpr) -> Mesh | AbstractMesh | None:
    """The mesh of the `shard` calls in a program."""
    meshes = (m or jax.sharding.get_abstract_mesh() for m in contents.of(jaxpr).meshes)
    return _best([mesh for mesh in meshes if not mesh.empty])


def _best(meshes: Sequence[Mesh | AbstractMesh]) -> Mesh | AbstractMesh | None:
    return max(meshes, key=lambda mesh: isinstance(mesh, Mesh), default=None)


def _placed(x: jax.Array, aval: Any, layout: Layout, mesh: Mesh | AbstractMesh) -> jax.Array:
    """An output with its sharding pinned, and with the weak type that masks and exchanges lose."""
    if jax.typeof(x).weak_type != aval.weak_type:
        x = lax.convert_element_type_p.bind(
            x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    if not layout.axes:
        # A mesh with devices is given only where no input says which devices to run on.
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * aval.ndim)
        named = isinstance(mesh, Mesh)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, free)) if named else x
    return lax.with_sharding_constraint(x, NamedSharding(mesh, layout.stored_sharding.spec))


def _pinned(x: jax.Array, value: Value, meshless: bool) -> jax.Array:
    """Left to choose, XLA may split an argument that has no sharding yet, and then gather it."""
    is_loose = meshless and value.ndim and not value.forward.axes
    return lax.with_sharding_constraint(x, PartitionSpec()) if is_loose else x


def _with_auto_axes(fn: Any, mesh: Mesh | AbstractMesh, specs: Sequence[PartitionSpec]) -> Any:
    """``fn`` with all mesh axes left to XLA. Its results are typed by ``specs``."""
    explicit = mesh.explicit_axes
    if not explicit:
        return fn

    def typed(entry: Any) -> Any:
        return tuple(a for a in entry_axes(entry) if a in explicit) or None

    shardings = [NamedSharding(mesh, PartitionSpec(*map(typed, spec))) for spec in specs]
    return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=shardings)
