"""Neighborhood attention's three primitives, and what they do outside the transform."""

import functools
from collections.abc import Sequence

import jax

from jshard.layout import Layout
from jshard.ops.neighborhood import passes, sharded
from jshard.ops.neighborhood.local import Spec
from jshard.ops.primitive import Arrays, Kernel


def _results(types: Arrays, *, spec: Spec) -> Arrays:
    query = types["query"]
    shape = (*query.shape[:-1], types["value"].shape[-1])
    return {"out": query.update(shape=shape, weak_type=False)}


def _on_plain_arrays(
    step: sharded.Pass, outputs: list[str], arrays: Arrays, *, spec: Spec, wrt: Sequence[str] = ()
) -> Arrays:
    types = jax.tree.map(jax.typeof, arrays)
    types |= _results(types, spec=spec)
    wanted = {n: types[n.removeprefix("d_")] for n in outputs or [f"d_{name}" for name in wrt]}
    operands = {name: x for name, x in arrays.items() if name != "out"}
    mesh = max((t.sharding.mesh for t in types.values()), key=lambda m: len(m.explicit_axes))
    whole = {name: Layout(mesh, [None] * x.ndim) for name, x in (operands | wanted).items()}
    run = functools.partial(sharded.run, step, layouts=whole, types=types, spec=spec)
    if not mesh.explicit_axes:
        return run(operands)
    with jax.sharding.use_abstract_mesh(mesh):
        stated = {name: t.sharding.spec for name, t in wanted.items()}
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=stated)(operands)


KERNEL = Kernel(
    "neighborhood",
    results=_results,
    forward=functools.partial(_on_plain_arrays, passes.forward, ["out"]),
    tangent=functools.partial(_on_plain_arrays, passes.tangent, ["d_out"]),
    backward=functools.partial(_on_plain_arrays, passes.backward, []),
    any_batch_rank=True,
)
