"""Plans a jaxpr of logical shapes, and runs it on padded arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard.array import ShardArray, dispatch
from jshard.array.alignment import check_meshes
from jshard.array.packed import Packed, interned
from jshard.exchange.scope import program_scope
from jshard.layout import Layout, computed, questions
from jshard.layout.layout import all_auto, entry_axes
from jshard.layout.questions import Ledger
from jshard.plan import outputs, whole
from jshard.plan.choose import choose
from jshard.plan.describe import Graph
from jshard.plan.emit import Schedule, key_of
from jshard.plan.graph import Need, Value
from jshard.plan.policies import Policies
from jshard.rules import apply_rule
from jshard.rules.pairwise import stored
from jshard.source import Site
from jshard.transform import contents, rewrite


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
        types = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding, weak_type=a.weak_type)
            for a in avals
        ]
        mesh = avals[-1].sharding.mesh if avals else jax.sharding.get_abstract_mesh()
        asking = questions.recording(self.ledger)
        with dispatch.inside_program(True), jax.sharding.use_abstract_mesh(mesh), asking:
            return jax.make_jaxpr(fn)(*types)

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, jax.Array]) -> list[Any]:
        """The outputs, each `Packed` if it is sharded or pending.

        ``inputs`` are the arguments and then the arrays that are `closed_over`, each `Packed` or
        plain. ``sizes`` has the traced sizes of each ``Dynamic`` name.
        """
        labels = [*self.labels, *["a closed-over array"] * len(self.closed_over)]
        mesh = mesh_of(inputs, labels, self.site) or stated_mesh(self.jaxpr)
        if mesh is None:
            return core.jaxpr_as_fun(self.jaxpr)(*inputs)
        named = (item for x in inputs if isinstance(x, Packed) for item in x.named.items())
        most = dict(sorted((name, p.padded_length) for name, p in named))
        jaxpr = self._rewritten(self.jaxpr, most)

        def stage(fn: Callable[..., Any], *types: Any) -> core.ClosedJaxpr:
            with questions.recording(self.ledger if most else None):
                staged = jax.make_jaxpr(fn)(*types)
            return self._rewritten(staged, most)

        graph = Graph(mesh, self.options, apply_rule, stage)
        given: dict[Value, Any] = {}
        shapes = [x.shape for x in (*jaxpr.in_avals, *self.closed_over)]
        values = [self._input(graph, given, *x) for x in zip(inputs, labels, shapes, strict=True)]
        for value in values:
            graph.lengths.declare_input(value)
        count, avals = len(jaxpr.in_avals), jaxpr.out_avals
        graph.closed_over = dict(zip(map(id, self.closed_over), values[count:]))
        results = graph.describe(jaxpr, values[:count], self.site)
        layouts = outputs.kinds(graph, values, list(zip(results, avals)))
        for i, stated in self.out_layouts.items():
            layouts[i] = stated and computed.inside(stated, avals[i].shape)
        ends = [
            outputs.leave(graph, y, layout, not (i in self.out_layouts or any(aval.sharding.spec)))
            for i, (y, layout, aval) in enumerate(zip(results, layouts, avals))
        ]
        nodes = choose(graph, ends)
        stored.account(nodes)
        finals = [end.results[0] for end in ends]
        needs = [Need(y, y.layout, 0 if y.layout.axes else None) for y in finals]
        schedule = Schedule(needs, self.site, self.options, effects=graph.effects)
        whole.account(graph, nodes)
        loose = {v for v, a in given.items() if v.ndim and not v.layout.axes and _has_no_mesh(a)}
        # A program with a callback may have only one concrete mesh, so this one is a last resort.
        on = all_auto(mesh.abstract_mesh if any(isinstance(x, Packed) for x in inputs) else mesh)

        def evaluate(arrays: list[Any], sizes: Mapping[str, jax.Array]) -> list[jax.Array]:
            with program_scope(sizes, graph.spare_axes()):
                held = (_replicated(a) if v in loose else a for v, a in zip(given, arrays))
                padded = schedule.run(dict(zip(map(key_of, given), held)))
            return [_placed(x, aval, y.layout, on) for x, aval, y in zip(padded, avals, finals)]

        specs = [
            y.layout.stored_spec if y.layout.axes else aval.sharding.spec
            for y, aval in zip(finals, avals)
        ]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            arrays = _with_auto_axes(evaluate, mesh, specs)(list(given.values()), dict(sizes))
        routes = {value: x.route for value, x in zip(values, inputs) if isinstance(x, Packed)}
        return [
            Packed(x, interned(y.layout), routes.get(value)) if y.layout.axes else x
            for x, y, value in zip(arrays, finals, results)
        ]

    def _rewritten(self, jaxpr: core.ClosedJaxpr, most: Mapping[str, int]) -> core.ClosedJaxpr:
        jaxpr = rewrite.without_refs(jaxpr)
        return rewrite.with_exact_lengths(jaxpr, most, self.ledger) if most else jaxpr

    def _input(
        self, graph: Graph, given: dict[Value, Any], x: Any, label: str, shape: Sequence[Any]
    ) -> Value:
        """The value of an input, which the jaxpr has seen with that shape."""
        if not isinstance(x, Packed):
            aval = jax.typeof(x)
            value = Value(aval, graph.whole(aval.ndim), self.site, label=label)
            if isinstance(aval, jax.core.ShapedArray):
                value.typed_layout = outputs.even_layout(graph, aval)
            given[value] = x
            return value
        padded = jax.typeof(x.padded)
        layout = computed.inside(Layout(graph.mesh, x.layout.partitions, x.layout.partial), shape)
        aval = jax.core.ShapedArray(shape, padded.dtype, padded.weak_type)
        value = Value(aval, layout, self.site, label=label)
        on_host = padded.memory_space == jax.memory.Space.Host
        given[value] = jax.device_put(x.padded, jax.memory.Space.Device) if on_host else x.padded
        if x.route:
            enter = lambda p: self._input(graph, given, p, f"the route of {label}", p.shape)
            value.route = jax.tree.map(enter, x.route, is_leaf=lambda p: isinstance(p, Packed))
            graph.note_route(layout, x.route.plan.into)
        return value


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


def _has_no_mesh(x: Any) -> bool:
    return jax.typeof(x).sharding.mesh.empty


def _replicated(x: jax.Array) -> jax.Array:
    """Left to choose, XLA may split an argument that has no sharding yet, and then gather it."""
    return lax.with_sharding_constraint(x, PartitionSpec())


def _with_auto_axes(fn: Any, mesh: Mesh | AbstractMesh, specs: Sequence[PartitionSpec]) -> Any:
    """``fn`` with all mesh axes left to XLA. Its results are typed by ``specs``."""
    explicit = mesh.explicit_axes
    if not explicit:
        return fn

    def typed(entry: Any) -> Any:
        return tuple(a for a in entry_axes(entry) if a in explicit) or None

    shardings = [NamedSharding(mesh, PartitionSpec(*map(typed, spec))) for spec in specs]
    return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=shardings)
