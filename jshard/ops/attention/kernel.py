"""Attention's three primitives, and what they do outside the transform."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jshard.layout import Layout
from jshard.ops.attention import sharded
from jshard.ops.attention.operands import Arrays, Options, result_types
from jshard.ops.primitive import Kernel


def _on_plain_arrays(
    outputs: Sequence[str], arrays: Arrays, *, options: Options, wrt: Sequence[str] = ()
) -> Arrays:
    """Arrays that are split over Explicit mesh axes are met where they lie, as even shards."""
    types = {name: jax.typeof(x) for name, x in arrays.items()}
    results = result_types(types, [*outputs, *(f"d_{name}" for name in wrt)])
    mesh = next(
        (t.sharding.mesh for t in types.values() if not t.sharding.mesh.empty),
        jax.sharding.get_abstract_mesh(),
    )
    layouts = {name: Layout(mesh, [None] * t.ndim) for name, t in (types | results).items()}

    def run(arrays: Arrays) -> Arrays:
        return sharded.run(arrays, tuple(results), layouts, types | results, options)

    if not mesh.explicit_axes:
        return run(arrays)
    specs = {name: PartitionSpec(*t.sharding.spec) for name, t in results.items()}
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(arrays)


_FORWARD = ("out", "peak", "total")


def _results(types: dict[str, Any], *, options: Options) -> dict[str, Any]:
    return result_types(types, _FORWARD)


KERNEL = Kernel(
    "attention",
    results=_results,
    forward=functools.partial(_on_plain_arrays, _FORWARD),
    tangent=functools.partial(_on_plain_arrays, ("d_out",)),
    backward=functools.partial(_on_plain_arrays, ()),
    any_batch_rank=True,
)
