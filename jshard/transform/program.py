"""Runs a jaxpr of logical shapes on ``ShardArray``s and plain arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard.array import ShardArray, dispatch, seal
from jshard.array.alignment import logical_shape
from jshard.exchange import route
from jshard.exchange.convert import convert
from jshard.exchange.scope import program_scope
from jshard.layout import Layout
from jshard.layout.layout import all_auto, entry_axes
from jshard.layout.request import request
from jshard.plan.policies import Policies
from jshard.rules.value import Need, Step, Value
from jshard.source import Site
from jshard.transform import control, guard  # noqa: F401  (`control` registers its rules.)
from jshard.transform.evaluate import Schedule, key_of, placeholder, run_time_errors
from jshard.transform.plan import Planner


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
    """

    jaxpr: Any
    mesh: Mesh | AbstractMesh
    options: Policies
    site: Site
    labels: Sequence[str]
    out_layouts: Sequence[Layout | None] | None = None
    guarded: bool = False

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs: a ``ShardArray`` for each that is sharded or pending."""
        planner = Planner(self.mesh, self.options)
        given: list[tuple[Value, Any]] = []
        values = [self._input(planner, given, *item) for item in zip(inputs, self.labels)]
        for value in values:
            planner.declare_input(value)
        results = planner.plan(self.jaxpr, values, self.site)
        if self.out_layouts is None:
            weights = list(filter(_is_new_weight, results))
            for value in weights:
                planner.declare_input(value)
            typed = zip(results, self.jaxpr.out_avals)
            layouts = [_output_layout(planner, *x, values + weights) for x in typed]
        else:
            layouts = list(self.out_layouts)
            results = [
                x.moved(layout or planner.whole(x.ndim), may_gather=True)
                for x, layout in zip(results, layouts)
            ]
        needs = [Need(x, x.layout) for x in planner.kept]
        needs += [Need(x, lay, 0) if lay else Need(x, x.layout) for x, lay in zip(results, layouts)]
        schedule = Schedule(needs, self.site, self.options.on_gather)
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
            with program_scope(sizes, planner.spare_axes()):
                keys = [key_of(value) for value, _ in given]
                arrays = [
                    guard.after(passed, a) if k[1].partial or k[0] in gated else a
                    for k, a in zip(keys, arrays)
                ]
                arrays = [_replicated(a) if k[0] in loose else a for k, a in zip(keys, arrays)]
                outputs = schedule.run(dict(zip(keys, arrays)))[len(planner.kept) :]
            outputs = list(map(_typed_like, outputs, self.jaxpr.out_avals))
            placed = [self._place(x, layout, inputs) for x, layout in zip(outputs, layouts)]
            return placed, [layout and seal.make_seal(layout, sizes) for layout in layouts]

        specs = [
            layout.stored_spec if layout else aval.sharding.spec
            for layout, aval in zip(layouts, self.jaxpr.out_avals)
        ]
        arguments = [array for _, array in given], [x._seal for _, x in sealed]
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            outputs, seals = with_auto_axes(evaluate, self.mesh, specs)(*arguments)
        routes = {value: getattr(x, "_route", None) for value, x in zip(values, inputs)}
        return [
            ShardArray(x, layout, leaves, routes.get(value)) if layout else x
            for x, layout, leaves, value in zip(outputs, layouts, seals, results)
        ]

    def _input(self, planner: Planner, given: list[Any], x: Any, label: str) -> Value:
        sharded = isinstance(x, ShardArray)
        aval = (
            jax.typeof(x)
            if not sharded
            else jax.core.ShapedArray(logical_shape(x), x.dtype, jax.typeof(x.padded).weak_type)
        )
        layout = planner.whole(aval.ndim)
        if sharded:
            layout = Layout(self.mesh, x.layout.partitions, x.layout.partial)
        value = placeholder(aval, layout, self.site, label=label)
        given.append((value, x.padded if sharded else x))
        if route.is_readable(x):
            enter = functools.partial(self._input, planner, given, label=f"the route of {label}")
            value.route = jax.tree.map(enter, x._route, is_leaf=dispatch.is_sharded)
        return value if sharded or not any(aval.sharding.spec) else _evenly_split(value)

    def _place(self, x: Any, layout: Layout | None, inputs: Sequence[Any]) -> Any:
        """Pins the sharding of an output, and the devices too if no input names them."""
        if layout is None:
            return x
        # A program with a callback may have only one concrete mesh, so this one is a last resort.
        named = any(map(dispatch.is_sharded, inputs))
        mesh = all_auto(self.mesh.abstract_mesh if named else self.mesh)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, layout.stored_sharding.spec))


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


def _even_layout(mesh: Mesh | AbstractMesh, aval: Any) -> Layout:
    return request(aval.shape, NamedSharding(mesh, aval.sharding.spec)).layout


def _evenly_split(x: Value) -> Value:
    """A plain input whose type is sharded. It adapts by an exchange, not by way of a gather."""
    even = _even_layout(x.layout.mesh, x.aval)

    def step(final: Layout) -> Step:
        old = x.layout.with_partitions({d: even.partitions[d] for d in final.sharded})
        return Step([Need(x, x.layout)], lambda padded: convert(padded, old, final))

    def adopts(dim: int, partition: Any) -> bool:
        return dim in even.sharded and even.sharded[dim].axes == partition.axes

    return Value(x.aval, x.layout, step, x.site, adopts=adopts, label=x.label)


def _is_new_weight(x: Value) -> bool:
    """Whether an initializer made ``x``, so that it is as long as a sharded dim only by chance."""
    return bool(x.born) and any(f.file_name.endswith("initializers.py") for f in x.site.frames)


def _output_layout(planner: Planner, x: Value, aval: Any, inputs: Sequence[Value]) -> Layout | None:
    layout = x.layout
    if x.born and not any(aval.sharding.spec):
        # As in `zeros_like(x)`, the whole shape may tell what one length does not.
        alike = {v.layout.with_partial(None) for v in inputs if v.shape == x.shape}
        if len(alike) == 1:
            like = alike.pop().sharded
            layout = layout.adding(
                {d: p.descending_from(p) for d, p in like.items() if d in x.born}
            )
        layout = planner.with_born_dims(layout, x.shape, x.born)
    if not layout.axes:
        return None
    with run_time_errors(x.site):
        layout = planner.at_home(layout)
    if any(aval.sharding.spec) and not seal.dynamic_partitions(layout):
        layout = layout.adding(_even_layout(layout.mesh, aval).sharded)
    return layout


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
