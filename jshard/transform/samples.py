"""`map_samples`: a function of one sample, mapped over a `Batch`.

The mapped function is one equation, whose operands are the batch's padded arrays and the logical
arrays that all samples share. Where one of those is a ``ShardArray``, the program around the
equation is planned, and its rule plans the sample's program again for that array's layout.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jshard import compat, transform
from jshard.array import dispatch, markers
from jshard.array.packed import Packed
from jshard.exchange.local import all_sizes
from jshard.exchange.scope import program_scope
from jshard.layout import Layout, computed, symbols
from jshard.layout.questions import Ledger
from jshard.plan.describe import Op
from jshard.plan.graph import Need, Offer, Placement, Step, Value
from jshard.rules.control.blockwise import one_by_one
from jshard.rules.fallback import bind_as_typed
from jshard.rules.table import rule
from jshard.transform import arguments, derivative, guard, nnx_state
from jshard.transform.arguments import Key, Skeleton, Static
from jshard.transform.batch import Batch
from jshard.transform.groups import Groups, in_groups
from jshard.transform.program import Program
from jshard.transform.trace import Function

samples_p = core.Primitive("jshard_map_samples")
samples_p.multiple_results = True


def map_samples(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Maps a function of one sample over a `Batch`, with one compilation for all sizes.

    ``fn`` runs under `jshard.jit` with ``options``, and gets one sample in place of each ``Batch``
    among its arguments. Other arguments are the same for all samples. A plain result comes back
    stacked along a new first dim, and a sharded one as a ``Batch``. Use it alone, or under
    ``jax.jit``, ``nnx.jit`` and ``jax.grad``. `shard_samples` has an example.

    In an nnx model among the arguments, each sample draws from random streams of its own, and the
    new batch statistics are the mean of the samples'.
    """
    plain, with_objects = (_over_batches(f, options) for f in (fn, nnx_state.pure(fn)))

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if dispatch.inside_program.value:
            raise TypeError(
                "jshard.map_samples applies jshard.jit to each sample, so it cannot run inside it. "
                "Compile the code around it with jax.jit or nnx.jit."
            )
        first = _first_batch((args, kwargs))
        for x in filter(_is_batch, jax.tree.leaves((args, kwargs))) if compat.under_jit() else ():
            if not isinstance(jax.tree.leaves(x._arrays)[0], jax.core.Tracer):
                raise TypeError(
                    f"A jitted function closes over {x} or takes it as static, so every device "
                    "would hold all its samples. Pass it as an argument of jax.jit or nnx.jit."
                )
        if not nnx_state.objects_in(args, kwargs):
            return plain(*args, **kwargs)
        numbers = [np.arange(len(first), dtype=np.int32)]
        batch = Batch(numbers, {}, jax.tree.structure(0), first._groups)
        return nnx_state.call(with_objects, batch, args, kwargs)

    return mapped


def _over_batches(fn: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    one = transform.jit(fn, **options)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def compiled(tree: Any, static: Key, leaves: list[Any]) -> tuple[list[Any], Skeleton]:
        hidden, rest = dict(static.values), iter(leaves)
        given = tree.unflatten(hidden.get(i) or next(rest) for i in range(tree.num_leaves))
        return _mapped(one, *given)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        given = arguments.made_static(one.static, args, kwargs)
        leaves, tree = jax.tree.flatten(given)
        places = (i for i in arguments.static_places(leaves, tree) if not _is_batch(leaves[i]))
        static = {i: Static.of(leaves[i]) for i in places}
        arrays = Skeleton(tree, static).arrays_of(leaves)
        outputs, result = compiled(tree, Key(tuple(static.items())), arrays)
        return result.filled(outputs)

    return mapped


def _is_batch(x: Any) -> bool:
    return isinstance(x, Batch)


def _mapped(one: Any, args: Any, kwargs: Any) -> tuple[list[Any], Skeleton]:
    """The results, each an array or a `Batch`, for arguments that are being traced."""
    groups = _first_batch((args, kwargs))._groups
    claims: dict[str, dict[str, jax.Array]] = {}
    for label, x in arguments.labelled_leaves(one.fn, args, kwargs):
        for name, sizes in x._sizes.items() if _is_batch(x) else ():
            if not any(sizes is other for other in claims.setdefault(name, {}).values()):
                claims[name][label] = sizes
    # Each array of a sample stands in the arguments as its number.
    inputs: list[Any] = []
    stacked: list[bool] = []

    def numbered(x: Any) -> Any:
        if isinstance(x, Static):
            return x
        own = x._arrays if _is_batch(x) else [x]
        inputs.extend(own)
        stacked.extend([_is_batch(x)] * len(own))
        numbers = [np.int32(i) for i in range(len(inputs) - len(own), len(inputs))]
        return x._tree.unflatten(numbers) if _is_batch(x) else numbers[0]

    args, kwargs = jax.tree.map(numbered, (args, kwargs))
    skeleton = Skeleton.of((args, kwargs))[1]
    labels = skeleton.arrays_of(
        label for label, _ in arguments.labelled_leaves(one.fn, args, kwargs)
    )
    function = Function(one.fn, skeleton, labels, one.out_shardings)
    types = list(map(functools.partial(_of_one_sample, groups), inputs, stacked))
    program, result = function.trace(types, one.options, Ledger())
    jaxpr, tracers = compat.hoist_tracers(program.jaxpr)
    labels = ["a closed-over array"] * len(tracers) + labels
    program = dataclasses.replace(program, jaxpr=jaxpr, labels=labels)
    inputs, stacked = [*tracers, *inputs], [False] * len(tracers) + stacked
    mapping = _Mapping(groups, program, stacked, [False] * len(jaxpr.out_avals))
    sizes = {name: next(iter(found.values())) for name, found in claims.items()}

    def batch(y: Packed) -> Batch:
        with jax.sharding.use_abstract_mesh(groups.mesh.abstract_mesh):
            own = {symbols.in_words(n): _sizes_of(p, sizes) for n, p in y.named.items()}
        layout = computed.outside(y.layout)
        return Batch([Packed(y.padded, layout, y.route)], own, jax.tree.structure(0), groups)

    outputs = mapping.differentiable(inputs, claims)
    return [batch(y) if isinstance(y, Packed) else y for y in outputs], result


def _of_one_sample(groups: Groups, x: Any, stacked: bool) -> Any:
    return jax.tree.map(lambda leaf: groups.sample_type(leaf, stacked), x)


def _sizes_of(partition: Any, sizes: Mapping[str, jax.Array]) -> jax.Array:
    def of_one_sample(sizes: Mapping[str, jax.Array]) -> Any:
        with program_scope(sizes):
            return all_sizes(partition)

    return sizes[partition.name] if partition.name in sizes else jax.vmap(of_one_sample)(sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class _Mapping:
    """A sample's program, with which inputs are ``stacked``, and which outputs ``summed``."""

    groups: Groups
    program: Program
    stacked: Sequence[bool]
    summed: Sequence[bool]

    def differentiable(self, inputs: Sequence[Any], claims: guard.Claims) -> list[Any]:
        """The outputs for all samples. Their derivative is taken at logical shapes too."""
        outputs: list[Any] = []

        @jax.custom_vjp
        def run(data: list[jax.Array], routes: Any, claims: guard.Claims) -> Any:
            outputs[:] = self._bind(list(map(_with_data, inputs, data, routes)), claims)
            return list(map(_data, outputs)), [getattr(y, "route", None) for y in outputs]

        def forward(*primals: Any) -> tuple[Any, Any]:
            is_primal = lambda x: isinstance(x, CustomVJPPrimal)
            values = jax.tree.map(lambda p: p.value, primals, is_leaf=is_primal)
            return run(*values), (values, derivative.perturbed(primals[0]))

        def backward(residuals: Any, cotangents: Any) -> tuple[Any, None, None]:
            (data, routes, claims), varied = residuals
            live = derivative.live(cotangents[0])
            given = list(map(_with_data, inputs, data, routes))
            extra = [_with_data(outputs[i], ct, None) for i, ct in live.items()]
            mapping = self._transposed(given, list(varied), list(live))
            found = dict(zip(varied, mapping.differentiable(given + extra, claims)))
            return [_data(found.get(i)) for i in range(len(data))], None, None

        run.defvjp(forward, backward, symbolic_zeros=True)
        data, routes = run(
            list(map(_data, inputs)), [getattr(x, "route", None) for x in inputs], claims
        )
        return list(map(_with_data, outputs, data, routes))

    def _transposed(self, inputs: Sequence[Any], varied: list[int], live: list[int]) -> _Mapping:
        jaxpr, count = self.program.jaxpr, len(inputs)

        def pullback(*args: jax.Array) -> list[jax.Array]:
            cotangents = dict(zip(live, args[count:]))
            found = derivative.pull_back(core.jaxpr_as_fun(jaxpr), args[:count], varied, cotangents)
            return [markers.gradient_of(g, args[i]) for i, g in found.items()]

        derived = self.program.retraced(pullback, *(jaxpr.out_avals[i] for i in live))
        own = [i for i in varied if self.stacked[i]]
        program = dataclasses.replace(
            self.program,
            jaxpr=derived,
            labels=[*self.program.labels, *["a cotangent"] * len(live)],
            options=dataclasses.replace(
                self.program.options, on_misaligned="reshard", keep_partial=False
            ),
            out_layouts={varied.index(i): getattr(inputs[i], "layout", None) for i in own},
        )
        stacked = [*self.stacked, *(not self.summed[i] for i in live)]
        return _Mapping(self.groups, program, stacked, [not self.stacked[i] for i in varied])

    def _bind(self, inputs: Sequence[Any], claims: guard.Claims) -> list[Any]:
        closed_over = self.program.closed_over
        stacked = [*self.stacked, *[False] * len(closed_over)]
        leaves, tree = jax.tree.flatten(([*inputs, *closed_over], claims))
        apart = [s for x, s in zip(inputs, stacked) for _ in jax.tree.leaves(x)]
        apart += [False] * len(closed_over) + [True] * len(jax.tree.leaves(claims))
        call = _Call(self, tree, apart, list(map(jax.typeof, leaves)))
        jaxpr, outputs = call.traced([None] * len(leaves))
        results = samples_p.bind(*leaves, call=call, padded=Static.of(jaxpr))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _data(x: Any) -> Any:
    return x.padded if isinstance(x, Packed) else x


def _with_data(x: Any, data: jax.Array, route: Any) -> Any:
    return Packed(data, x.layout, route) if isinstance(x, Packed) else data


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A mapping of arguments whose leaves have ``avals``, of which some are ``apart`` by sample."""

    mapping: _Mapping
    tree: jax.tree_util.PyTreeDef
    apart: Sequence[bool]
    avals: Sequence[Any]

    def traced(self, layouts: Sequence[Layout | None]) -> tuple[core.ClosedJaxpr, list[Any]]:
        """The program on padded leaves with these layouts, and the abstract outputs of a sample.

        A leaf with no layout is plain. It is as if all were, unless the planner asks.
        """
        groups, program = self.mapping.groups, self.mapping.program
        if any(layouts):
            usual = self.traced([None] * len(layouts))[1]
            fixed = {i: y.layout for i, y in enumerate(usual) if isinstance(y, Packed)}
            program = dataclasses.replace(program, out_layouts=fixed | dict(program.out_layouts))

        def of_one_sample(*leaves: jax.Array) -> list[Any]:
            packed = (Packed(x, layout) if layout else x for x, layout in zip(leaves, layouts))
            inputs, claims = self.tree.unflatten(packed)
            sizes = {name: next(iter(found.values())) for name, found in claims.items()}
            outputs = program.run(inputs, sizes)
            named = (item for x in inputs if isinstance(x, Packed) for item in x.named.items())
            most = {name: p.padded_length for name, p in named}
            guard.check_in_program(program.ledger.answers, claims, most, program.site)
            return outputs

        def padded(aval: Any, layout: Layout | None) -> Any:
            if not layout:
                return aval
            spec = [
                e if e in groups.mesh.explicit_axes or isinstance(e, tuple) else None
                for e in layout.spec
            ]
            sharding = NamedSharding(groups.mesh.abstract_mesh, PartitionSpec(*spec))
            return aval.update(shape=layout.padded_shape(aval.shape), sharding=sharding)

        types = list(map(padded, self.avals, layouts))
        with jax.sharding.use_abstract_mesh(groups.mesh.abstract_mesh):
            each = map(groups.sample_type, types, self.apart)
            jaxpr, outputs = jax.make_jaxpr(of_one_sample, return_shape=True)(*each)
            summed = [s for y, s in zip(outputs, self.mapping.summed) for _ in jax.tree.leaves(y)]
            mapped = lambda *leaves: in_groups(groups, jaxpr, leaves, self.apart, summed)
            return jax.make_jaxpr(mapped)(*types), outputs


@rule("jshard_map_samples")
def _rule(op: Op, *operands: Value) -> list[Value]:
    call: _Call = op.params["call"]
    axes = call.mapping.groups.axes

    @functools.cache
    def planned(ins: tuple[Layout, ...]) -> tuple[core.ClosedJaxpr, list[Layout]]:
        for x, layout, apart in zip(operands, ins, call.apart):
            if layout.axes and (apart or set(axes) & set(layout.axes)):
                raise ValueError(_OVER_THE_BATCH_AXIS.format(x.label or f"an array of {x.shape}"))
        jaxpr, outputs = call.traced([layout if layout.axes else None for layout in ins])
        outs = [op.graph.whole(aval.ndim) for aval in op.avals]
        place = 0
        for y, usual in zip(outputs, call.traced([None] * len(ins))[1]):
            if isinstance(y, Packed) and not isinstance(usual, Packed):
                lead = [None] * (op.avals[place].ndim - len(y.layout.partitions))
                outs[place] = Layout(op.graph.mesh, [*lead, *y.layout.partitions], y.layout.partial)
            place += len(jax.tree.leaves(usual))
        return jaxpr, outs

    def place(_: Offer) -> Placement:
        ins = tuple(x.forward.contiguous().with_partial(None).declared() for x in operands)
        jaxpr, outs = planned(ins)
        again = dataclasses.replace(op, params={"call": call, "padded": Static.of(jaxpr)})
        compute = functools.partial(bind_as_typed, again, ins)
        return Placement(ins, outs, lambda given: Step(list(map(Need, given, ins)), compute))

    node = op.node(operands, place)
    if op.eqn.effects:
        op.graph.effects.append(node)
    return node.results


def _evaluate(*args: jax.Array, call: _Call, padded: Static) -> list[jax.Array]:
    with jax.sharding.use_abstract_mesh(call.mapping.groups.mesh.abstract_mesh):
        return core.jaxpr_as_fun(padded.value)(*args)


samples_p.def_impl(lambda *args, **params: jax.jit(lambda *xs: _evaluate(*xs, **params))(*args))
samples_p.def_effectful_abstract_eval(
    lambda *args, call, padded: (padded.value.out_avals, padded.value.effects)
)
mlir.register_lowering(samples_p, mlir.lower_fun(_evaluate, multiple_results=True))
batching.primitive_batchers[samples_p] = one_by_one(samples_p)

_OVER_THE_BATCH_AXIS = (
    "All samples share {}, but it is split over the batch axis. Split it over the other axes only, "
    "or make it a part of each sample."
)


def _first_batch(arguments: Any) -> Batch:
    batches = list(filter(_is_batch, jax.tree.leaves(arguments)))
    if not batches:
        raise TypeError("jshard.map_samples got no Batch. Make one with jshard.shard_samples.")
    first = batches[0]
    for x in batches:
        if (x._groups, len(x)) != (first._groups, len(first)):
            raise ValueError(f"Got {first} and {x}. Give batches of one length, on one mesh.")
    return first
