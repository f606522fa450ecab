"""Runs a jaxpr of logical shapes on ``ShardArray``s and plain arrays."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard.array import ShardArray, dispatch, seal
from jshard.array.alignment import logical_shape
from jshard.exchange import route
from jshard.exchange.local import all_sizes
from jshard.exchange.scope import program_scope
from jshard.layout import Layout, computed
from jshard.layout.layout import all_auto, entry_axes
from jshard.plan import outputs, stored, whole
from jshard.plan.choose import choose
from jshard.plan.describe import Graph, Stage
from jshard.plan.emit import Schedule, key_of
from jshard.plan.graph import Need, Value
from jshard.plan.lineage import Path
from jshard.plan.policies import Policies
from jshard.rules import apply_rule
from jshard.source import Site
from jshard.transform import guard


def logical_type(x: Any, meshless: bool = False) -> jax.ShapeDtypeStruct:
    """The type under which a traced function sees ``x``: a ``ShardArray`` looks unsharded."""
    unsharded = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    if not isinstance(x, ShardArray):
        aval = jax.typeof(x)
        # A NumPy array has no mesh, and gets the ambient one: some of JAX's rules compare meshes.
        own = unsharded if aval.sharding.mesh.empty or meshless else aval.sharding
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=own, weak_type=aval.weak_type)
    weak = jax.typeof(x.padded).weak_type
    return jax.ShapeDtypeStruct(logical_shape(x), x.dtype, sharding=unsharded, weak_type=weak)


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr whose constants are all concrete, with what is needed to run it.

    Attributes:
      labels: a name for each input, for messages.
      out_layouts: the layout of each output, with ``None`` for a plain array. By default they
        follow from the inputs.
      guarded: whether the program checks its inputs' seals as it runs, since the caller could not.
      paths: where each input and each output lies in its pytree, if that is known.
      stage: as in `Graph`.
    """

    jaxpr: Any
    mesh: Mesh | AbstractMesh
    options: Policies
    site: Site
    labels: Sequence[str]
    out_layouts: Sequence[Layout | None] | None = None
    guarded: bool = False
    paths: tuple[Sequence[Path], Sequence[Path]] = ((), ())
    stage: Stage | None = None

    def trace(self, fn: Callable[..., Any], *types: Any) -> Any:
        """The jaxpr of code that is traced later than the program, such as a custom derivative."""
        return jax.make_jaxpr(fn)(*types)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs: a ``ShardArray`` for each that is sharded or pending."""
        graph = Graph(self.mesh, self.options, apply_rule, self.stage)
        given: list[tuple[Value, Any]] = []
        items = zip(inputs, self.labels, self.jaxpr.in_avals)
        values = [self._input(graph, given, x, label, aval) for x, label, aval in items]
        for value in values:
            graph.lengths.declare_input(value)
        results, avals = graph.describe(self.jaxpr, values, self.site), self.jaxpr.out_avals
        if self.out_layouts is None:
            ins, outs = (paths or itertools.repeat(()) for paths in self.paths)
            layouts = outputs.kinds(graph, list(zip(ins, values)), list(zip(outs, results, avals)))
        else:
            layouts = [x and computed.inside(x, y.shape) for x, y in zip(self.out_layouts, avals)]
        ends = [
            outputs.leave(
                graph, y, layout, self.out_layouts is None and not any(aval.sharding.spec)
            )
            for y, layout, aval in zip(results, layouts, avals)
        ]
        nodes = choose(graph, ends)
        stored.account(nodes)
        finals = [end.results[0] for end in ends]
        needs = [Need(y, y.layout, 0 if layout else None) for y, layout in zip(finals, layouts)]
        schedule = Schedule(needs, self.site, self.options, effects=graph.effects)
        whole.account(graph, nodes)
        sealed = [(label, x) for label, x in zip(self.labels, inputs) if getattr(x, "_seal", None)]
        sealed += [found for item in zip(self.labels, inputs) for found in route.owners(*item)]
        routed = [x for x in values if self.guarded and x.route is not None]
        gated = {x.route.table for x in routed}
        loose = {v for v, a in given if v.ndim and not v.layout.axes and _has_no_mesh(a)}

        def evaluate(arrays: list[Any], seals: list[Any]) -> tuple[list[Any], list[Any]]:
            described = [(label, x.layout, s) for (label, x), s in zip(sealed, seals)]
            held = {value: array for (value, _), array in zip(given, arrays)}
            intact = [(str(x.label), _route_intact(x, held)) for x in routed]
            sizes, passed = guard.open_seals(described, self.site, self.guarded, intact)
            with program_scope(sizes, graph.spare_axes()):
                keys = [key_of(value) for value, _ in given]
                arrays = [
                    guard.after(passed, a) if k[1].partial or k[0] in gated else a
                    for k, a in zip(keys, arrays)
                ]
                arrays = [_replicated(a) if k[0] in loose else a for k, a in zip(keys, arrays)]
                padded = schedule.run(dict(zip(keys, arrays)))
                made = [layout and _seal(layout) for layout in layouts]
            padded = list(map(_typed_like, padded, avals))
            placed = [self._place(x, y.layout, inputs) for x, y in zip(padded, finals)]
            return placed, made

        specs = [
            y.layout.stored_spec if y.layout.axes else aval.sharding.spec
            for y, aval in zip(finals, avals)
        ]
        arguments = [array for _, array in given], [x._seal for _, x in sealed]
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            arrays, seals = with_auto_axes(evaluate, self.mesh, specs)(*arguments)
        routes = {value: getattr(x, "_route", None) for value, x in zip(values, inputs)}
        return [
            ShardArray(x, computed.outside(layout), leaves, routes.get(value)) if layout else x
            for x, layout, leaves, value in zip(arrays, layouts, seals, results)
        ]

    def _input(self, graph: Graph, given: list[Any], x: Any, label: str, seen: Any = None) -> Value:
        """The value of an input, which the jaxpr has ``seen`` with that type."""
        sharded = isinstance(x, ShardArray)
        shape = sharded and (seen.shape if seen else logical_shape(x))
        aval = (
            jax.typeof(x)
            if not sharded
            else jax.core.ShapedArray(shape, x.dtype, jax.typeof(x.padded).weak_type)
        )
        layout = graph.whole(aval.ndim)
        if sharded:
            layout = Layout(self.mesh, x.layout.partitions, x.layout.partial)
            layout = computed.inside(layout, aval.shape)
        value = Value(aval, layout, self.site, label=label)
        given.append((value, x.padded if sharded else x))
        if route.is_readable(x):
            enter = functools.partial(self._input, graph, given, label=f"the route of {label}")
            value.route = jax.tree.map(enter, x._route, is_leaf=dispatch.is_sharded)
            graph.note_route(layout, x._route.plan.into)
        if not sharded and isinstance(aval, jax.core.ShapedArray):
            value.even = outputs.even_layout(graph, aval)
        return value

    def _place(self, x: Any, layout: Layout, inputs: Sequence[Any]) -> Any:
        """Pins the sharding of an output, and the devices too if no input names them."""
        if not layout.axes:
            return x
        # A program with a callback may have only one concrete mesh, so this one is a last resort.
        named = any(map(dispatch.is_sharded, inputs))
        mesh = all_auto(self.mesh.abstract_mesh if named else self.mesh)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, layout.stored_sharding.spec))


def _seal(layout: Layout) -> seal.Seal | None:
    """The seal of an output that has ``layout`` inside the program."""
    named = computed.outside(layout)
    sizes = {p.name: all_sizes(layout.sharded[d]) for d, p in named.sharded.items() if p.name}
    return seal.make_seal(named, sizes)


def _typed_like(x: Any, aval: Any) -> Any:
    """``x`` with the weak type of ``aval``, which masks and exchanges do not keep."""
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    return lax.convert_element_type_p.bind(
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def _route_intact(x: Value, held: dict[Value, Any]) -> jax.Array:
    return (
        route.checksum(held[x], held[x.route.slots], held[x.route.table]) == held[x.route.checksum]
    )


def _has_no_mesh(x: Any) -> bool:
    return jax.typeof(x).sharding.mesh.empty


def _replicated(x: jax.Array) -> jax.Array:
    """Left to choose, XLA may split an argument that has no sharding yet, and then gather it."""
    return lax.with_sharding_constraint(x, PartitionSpec())


def with_auto_axes(fn: Any, mesh: Mesh | AbstractMesh, specs: Any) -> Any:
    """``fn`` with all mesh axes left to XLA. It gives arrays, typed by ``specs``, and seals."""
    explicit = mesh.explicit_axes
    if not explicit:
        return fn

    def typed(entry: Any) -> Any:
        return tuple(a for a in entry_axes(entry) if a in explicit) or None

    arrays = jax.tree.map(lambda spec: NamedSharding(mesh, PartitionSpec(*map(typed, spec))), specs)
    seals = NamedSharding(mesh, PartitionSpec())
    return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=(arrays, seals))
