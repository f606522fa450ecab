"""`map_samples`: traces a function of one sample, and maps it over a `Batch`.

The trace has a symbolic length for each ``Dynamic`` name, as under `jshard.jit`. It becomes one
equation (`primitive`), which runs the planned program in each group of devices (`groups`).

So ``map_samples(jnp.mean)(batch)`` divides each sample's sum by that sample's own count.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jshard import compat, transform
from jshard.array import dispatch
from jshard.array.packed import Packed
from jshard.exchange.local import all_sizes
from jshard.exchange.scope import program_scope
from jshard.layout import computed, symbols
from jshard.layout.shape_guards import Ledger
from jshard.transform import arguments
from jshard.transform.arguments import Key, Skeleton, Static
from jshard.transform.samples import empty, nnx_state
from jshard.transform.samples.batch import Batch
from jshard.transform.samples.groups import Groups
from jshard.transform.samples.primitive import SampleMap
from jshard.transform.trace import Function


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
    function = Function(one.fn, args, kwargs, one.out_shardings)
    types = list(map(functools.partial(_of_one_sample, groups), inputs, stacked))
    program, result = function.trace(types, one.options, Ledger())
    for question in empty.refusals(function, types, program, list(claims)):
        program.ledger.answers.setdefault(question, False)
    jaxpr, tracers = compat.hoist_tracers(program.jaxpr)
    labels = ["a closed-over array"] * len(tracers) + function.labels
    program = dataclasses.replace(program, jaxpr=jaxpr, labels=labels)
    inputs, stacked = [*tracers, *inputs], [False] * len(tracers) + stacked
    mapping = SampleMap(groups, program, stacked, [False] * len(jaxpr.out_avals))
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


def _first_batch(arguments: Any) -> Batch:
    batches = list(filter(_is_batch, jax.tree.leaves(arguments)))
    if not batches:
        raise TypeError("jshard.map_samples got no Batch. Make one with jshard.shard_samples.")
    first = batches[0]
    for x in batches:
        if (x._groups, len(x)) != (first._groups, len(first)):
            raise ValueError(f"Got {first} and {x}. Give batches of one length, on one mesh.")
    return first
