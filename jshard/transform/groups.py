"""Runs the padded program of one sample in each group of devices along some mesh axes.

The program is traced on the whole mesh, as if every group held the same sample. Its equations are
then bound again under a ``shard_map`` that is manual over those axes, where the groups may differ.
Tracing it there directly would fail: JAX lets an inner ``shard_map`` close over no value from an
outer one. ``jax.vmap`` would run both sides of every branch, and leave XLA free to gather samples.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jshard import compat
from jshard.exchange.rebind import ArrayList, Rebinder
from jshard.layout.layout import entry_axes, shard_count
from jshard.transform import derivative


@dataclasses.dataclass(frozen=True)
class Groups:
    """The groups of a mesh: one for each place along ``axes``, with all of its other axes."""

    mesh: Mesh
    axes: tuple[str, ...]

    @property
    def count(self) -> int:
        return shard_count(self.mesh, self.axes)

    def __getitem__(self, group: int) -> Mesh:
        """The mesh of one group."""
        names = self.mesh.axis_names
        rest = [i for i, name in enumerate(names) if name not in self.axes]
        devices = self.mesh.devices.transpose([*map(names.index, self.axes), *rest])
        return Mesh(
            devices.reshape(-1, *devices.shape[len(self.axes) :])[group],
            tuple(names[i] for i in rest),
            tuple(self.mesh.axis_types[i] for i in rest),
        )

    def within(self, spec: PartitionSpec) -> PartitionSpec:
        """``spec`` without the axes that the groups lie along."""
        kept = ([a for a in entry_axes(entry) if a not in self.axes] for entry in spec)
        return PartitionSpec(*(tuple(axes) or None for axes in kept))

    def sample_type(self, x: jax.Array, stacked: bool) -> jax.ShapeDtypeStruct:
        """The type of one sample's part of ``x``, which is all of it unless it is ``stacked``."""
        aval, first = jax.typeof(x), int(stacked)
        spec = self.within(PartitionSpec(*aval.sharding.spec[first:]))
        sharding = NamedSharding(self.mesh.abstract_mesh, spec)
        return jax.ShapeDtypeStruct(
            aval.shape[first:], aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )


def over_samples(
    groups: Groups,
    jaxpr: core.ClosedJaxpr,
    args: Sequence[jax.Array],
    stacked: Sequence[bool],
    summed: Sequence[bool],
) -> ArrayList:
    """The results of ``jaxpr`` for each sample, stacked, or added up where ``summed`` says so.

    A ``stacked`` argument has the samples along its first dim, and the others are the same for all.
    The derivative is that of ``jaxpr`` run in the same way, so it is taken at logical shapes too.
    """
    jaxpr, closed_over = compat.hoist_tracers(jaxpr)
    args, stacked = [*closed_over, *args], [False] * len(closed_over) + list(stacked)

    def shared(x: jax.Array) -> jax.Array:
        if not groups.mesh.explicit_axes:
            return x
        return jax.sharding.reshard(x, groups.sample_type(x, False).sharding)

    @jax.custom_vjp
    def run(*args: jax.Array) -> ArrayList:
        return _in_groups(groups, jaxpr, args, stacked, summed)

    def forward(*primals: CustomVJPPrimal) -> tuple[ArrayList, Any]:
        args = [p.value for p in primals]
        return run(*args), (args, {i: None for i, p in enumerate(primals) if p.perturbed})

    def backward(residuals: Any, cotangents: Any) -> tuple[jax.Array | None, ...]:
        args, varied = residuals
        moved = [i for i in varied if jnp.issubdtype(args[i].dtype, np.inexact)]
        live = [i for i, ct in enumerate(cotangents) if not isinstance(ct, SymbolicZero)]
        live = [i for i in live if jnp.issubdtype(cotangents[i].dtype, np.inexact)]

        def pullback(*values: jax.Array) -> tuple[jax.Array, ...]:
            def fn(*varied: jax.Array) -> ArrayList:
                given = dict(enumerate(values[: len(args)])) | dict(zip(moved, varied))
                results = core.jaxpr_as_fun(jaxpr)(*given.values())
                return [results[i] for i in live]

            return jax.vjp(fn, *(values[i] for i in moved))[1](list(values[len(args) :]))

        inputs = [*args, *(cotangents[i] for i in live)]
        apart = [*stacked, *(not summed[i] for i in live)]
        with jax.sharding.use_abstract_mesh(groups.mesh.abstract_mesh):
            derived = jax.make_jaxpr(pullback)(*map(groups.sample_type, inputs, apart))
            grads = over_samples(groups, derived, inputs, apart, [not stacked[i] for i in moved])
        return tuple(map(dict(zip(moved, grads)).get, range(len(args))))

    run.defvjp(forward, backward, symbolic_zeros=True)
    with jax.sharding.use_abstract_mesh(groups.mesh.abstract_mesh):
        return run(*(x if apart else shared(x) for x, apart in zip(args, stacked)))


def _in_groups(
    groups: Groups,
    jaxpr: core.ClosedJaxpr,
    args: Sequence[jax.Array],
    stacked: Sequence[bool],
    summed: Sequence[bool],
) -> ArrayList:
    rebind = Rebinder(groups.axes, {derivative._linear_p: derivative._evaluate})

    def in_one_group(*args: jax.Array) -> ArrayList:
        # A group takes its samples in turn, so it needs the working memory of one.
        def step(sums: ArrayList, sample: ArrayList) -> tuple[ArrayList, ArrayList]:
            parts = iter(sample)
            out = rebind.run(jaxpr, *(next(parts) if s else x for x, s in zip(args, stacked)))
            terms = [x for x, s in zip(out, summed) if s]
            return list(map(lax.add, sums, terms)), [x for x, s in zip(out, summed) if not s]

        zeros = [rebind.zeros(aval) for aval, s in zip(jaxpr.out_avals, summed) if s]
        sums, each = map(iter, lax.scan(step, zeros, [x for x, s in zip(args, stacked) if s]))
        return [next(sums)[None] if s else next(each) for s in summed]

    explicit = set(groups.mesh.explicit_axes)
    split = PartitionSpec(groups.axes)

    def typed(*args: jax.Array) -> ArrayList:
        if not (axes := tuple(explicit.difference(groups.axes))):
            return in_one_group(*args)
        specs = tuple(
            PartitionSpec(*[None] * s, *aval.sharding.spec)
            for aval, s in zip(jaxpr.in_avals, stacked)
        )
        return jax.sharding.explicit_axes(in_one_group, axes=axes, in_sharding=specs)(*args)

    def mapped(*args: jax.Array) -> ArrayList:
        specs = tuple(split if s else PartitionSpec() for s in stacked)
        out = jax.shard_map(
            typed, in_specs=specs, out_specs=split, axis_names=set(groups.axes), check_vma=False
        )(*args)
        return [x.sum(0, x.dtype) if s else x for x, s in zip(out, summed)]

    with jax.sharding.use_abstract_mesh(groups.mesh.abstract_mesh):
        if not explicit:
            return mapped(*args)
        # Some versions of JAX gather an operand of `shard_map` over the Explicit axes that it does
        # not make manual. So those are Auto at its edge.
        lead = tuple(a for a in groups.axes if a in explicit) or None
        specs = [
            PartitionSpec(*[lead] * (not s), *aval.sharding.spec)
            for aval, s in zip(jaxpr.out_avals, summed)
        ]
        return jax.sharding.auto_axes(mapped, axes=tuple(explicit), out_sharding=specs)(*args)
