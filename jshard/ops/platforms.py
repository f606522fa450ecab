"""Shapes a kernel's code for the platform that it is compiled for.

A CPU wants tiles that stay in its cache. A GPU wants large ones, in loops of known length: it waits
for the host at each turn of any other. ``lax.platform_dependent`` would trace every platform's
version. `for_platform` traces only one, when the program is lowered::

    def total(platform, x):
        return x.reshape(-1, 64 if platform == "cpu" else 4096).sum(1).sum()

    for_platform(total, jax.ShapeDtypeStruct((), x.dtype), x)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh

from jshard.ops.primitive import BatchDims, Kernel, Lowering, Platform, default_promotion

_Shapes = tuple[tuple[tuple[int, ...], np.dtype], ...]


def for_platform(fn: Callable[..., Any], like: Any, *args: Any) -> Any:
    """``fn(platform, *args)``, whose result has the tree, shapes and dtypes of ``like``.

    The leaves of ``args`` that are not arrays stay static, and must be hashable. ``fn`` may use no
    collective, and has no derivative: it serves inside a kernel.
    """
    leaves, tree = jax.tree.flatten(args)
    traced = [isinstance(x, jax.Array | np.ndarray) for x in leaves]
    call = _Call(fn, tree, tuple(None if t else x for x, t in zip(leaves, traced)))
    shapes = tuple((x.shape, np.dtype(x.dtype)) for x in jax.tree.leaves(like))
    out = _KERNEL(*(x for x, t in zip(leaves, traced) if t), call=call, shapes=shapes)
    return jax.tree.unflatten(jax.tree.structure(like), out)


def mesh_platform(mesh: Mesh | AbstractMesh) -> Platform:
    """That of a mesh's devices, for code with collectives, which cannot wait for `for_platform`."""
    device = mesh.abstract_mesh.abstract_device
    name = device.platform if device else jax.default_backend()
    return "cpu" if name == "cpu" else "tpu" if name == "tpu" else "gpu"


def kept_in_memory(x: jax.Array) -> jax.Array:
    """The same array, behind something across which XLA does not fuse."""

    def through_a_loop(x: jax.Array) -> jax.Array:
        # The CPU compiler drops barriers before it fuses, but cannot drop a loop of unknown length.
        turns = lax.optimization_barrier(np.int32(0))
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] * c[1]), (turns, x))[1]

    if not jnp.issubdtype(x.dtype, np.number) and x.dtype != bool:
        return x
    return lax.platform_dependent(x, cpu=through_a_loop, default=lax.optimization_barrier)


def apart_from_its_target(update: jax.Array) -> jax.Array:
    """An update that is ready before it is written into the array which it may be computed from.

    XLA's CPU compiler writes a slice in place even while a fused update still reads other rows of
    the same buffer. See https://github.com/openxla/xla/issues/49176.
    """
    return lax.platform_dependent(update, cpu=kept_in_memory, default=lambda x: x)


class _Call(NamedTuple):
    """A function of flat arrays. Equal calls, as of a model's layers, are lowered once."""

    fn: Callable[..., Any]
    tree: jax.tree_util.PyTreeDef
    static: tuple[Hashable, ...]

    def __call__(self, platform: Platform, *arrays: jax.Array) -> list[jax.Array]:
        remaining = iter(arrays)
        leaves = [next(remaining) if x is None else x for x in self.static]
        with default_promotion():
            return jax.tree.leaves(self.fn(platform, *jax.tree.unflatten(self.tree, leaves)))


def _types(first: ShapedArray, *_: ShapedArray, call: object, shapes: _Shapes) -> list[ShapedArray]:
    def typed(shape: tuple[int, ...], dtype: np.dtype) -> ShapedArray:
        whole = first.sharding.update(spec=jax.P(*[None] * len(shape)))
        return first.update(shape=shape, dtype=dtype, sharding=whole, weak_type=False)

    return [typed(*pair) for pair in shapes]


def _run(
    lowering: Lowering, *arrays: jax.Array, call: Callable[..., Any], shapes: _Shapes
) -> list[jax.Array]:
    out = call(lowering.platform, *arrays)
    return [jnp.asarray(x, dtype) for x, (_, dtype) in zip(out, shapes, strict=True)]


def _batch(
    args: Sequence[jax.Array], dims: BatchDims, *, call: Callable[..., Any], shapes: _Shapes
) -> tuple[list[jax.Array], list[int]]:
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)

    def mapped(platform: Platform, *arrays: jax.Array) -> list[jax.Array]:
        return jax.vmap(functools.partial(call, platform), tuple(dims))(*arrays)

    shapes = tuple(((size, *shape), dtype) for shape, dtype in shapes)
    return _KERNEL(*args, call=mapped, shapes=shapes), [0] * len(shapes)


_KERNEL = Kernel("for_platform", results=_types, run=_run, batch=_batch, multiple_results=True)
