"""Keeps a kernel as one equation through jit, vmap, remat and scan.

`jshard.jit` can give a kernel its sharded algorithm only if it still sees the kernel after JAX's
transformations, so each kernel is a primitive. Outside `jshard.jit` it is ordinary JAX code::

    twice = Kernel("twice", results=lambda x: x, run=lambda call, x: 2 * x)
    ad.deflinear2(twice.primitive, lambda cotangent, x: [twice(cotangent)])
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import batching, mlir, xla
from jax.typing import ArrayLike

from jshard.array.shard_array import ShardArray

AnyArray = ArrayLike | ShardArray
Platform = Literal["cpu", "gpu", "tpu"]
BatchDims = Sequence[int | None]


class Lowering(NamedTuple):
    """What a kernel is being compiled for, and the types of its operands and results.

    The kernel's code runs with all mesh axes Auto, so only these types tell of Explicit splits.
    """

    platform: Platform
    operands: Sequence[ShapedArray]
    results: Sequence[ShapedArray]


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Surrounds a kernel's code. A user's stricter rules of promotion are meant for their own."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def batch_at_front(args: Sequence[jax.Array], dims: BatchDims) -> list[jax.Array]:
    """For a batching rule: every argument with the batch as its first dim."""
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)
    return [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if d is None else jnp.moveaxis(x, d, 0)
        for x, d in zip(args, dims)
    ]


class Kernel:
    """The primitive ``jshard_<name>``, with everything but its derivative. Call it to bind it.

    Args:
        results: ``results(*types, **params)`` gives the abstract values of the results.
        run: ``run(lowering, *arrays, **params)`` computes them on plain arrays.
        batch: the batching rule. By default vmap adds a leading dim to every operand and result.
        multiple_results: whether those functions give lists.
    """

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Any],
        run: Callable[..., Any],
        batch: Callable[..., tuple[Any, Any]] | None = None,
        multiple_results: bool = False,
    ) -> None:
        self._results, self._run = results, run
        self.primitive = primitive = core.Primitive(f"jshard_{name}")
        primitive.multiple_results = multiple_results

        def lowering(platform: Platform) -> Callable[..., Any]:
            run = functools.partial(self._on_plain_arrays, platform)
            return mlir.lower_fun(run, multiple_results=multiple_results)

        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(results)
        mlir.register_lowering(primitive, lowering("cpu"), platform="cpu")
        mlir.register_lowering(primitive, lowering("gpu"), platform="gpu")
        mlir.register_lowering(primitive, lowering("tpu"))
        batching.primitive_batchers[primitive] = batch or self._batch

    def __call__(self, *arrays: ArrayLike, **params: Hashable) -> Any:
        return self.primitive.bind(*_varying_alike(arrays), **params)

    def _batch(self, args: Sequence[jax.Array], dims: BatchDims, **params: Hashable) -> Any:
        out = self(*batch_at_front(args, dims), **params)
        return out, jax.tree.map(lambda _: 0, out)

    def _on_plain_arrays(self, platform: Platform, *arrays: jax.Array, **params: Hashable) -> Any:
        types = [jax.typeof(x) for x in arrays]
        results = self._results(*types, **params)
        lowering = Lowering(platform, types, jax.tree.leaves(results))
        meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
        mesh = next(meshes, jax.sharding.get_abstract_mesh())

        def run(*arrays: jax.Array) -> Any:
            return self._run(lowering, *arrays, **params)

        with jax.sharding.use_abstract_mesh(mesh), _without_interpreter_effects():
            if not mesh.explicit_axes:
                return run(*arrays)
            # Tiles have no sharding that a type could state.
            specs = jax.tree.map(lambda t: t.sharding.spec, results)
            return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(*arrays)


def _without_interpreter_effects() -> contextlib.AbstractContextManager[None]:
    """Pallas's TPU interpret mode has effects, which a lowering cannot add. Its other has none."""
    pallas = sys.modules.get("jax.experimental.pallas.tpu")
    return pallas.force_tpu_interpret_mode(None) if pallas else contextlib.nullcontext()


def _varying_alike(arrays: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    """Inside a user's ``shard_map``, a result varies over every mesh axis that any operand does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(every - own), to="varying") if every - own else x
        for x, own in zip(arrays, varying)
    ]
