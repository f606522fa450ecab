"""Keeps a kernel as one equation through grad, jvp, vmap, remat and scan.

`jshard.jit` can give a kernel its sharded algorithm only if it still sees the kernel after JAX's
transformations, so each kernel is three primitives: forward, tangent and backward.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jshard.layout import Layout

Arrays = dict[str, Any]


def batch_at_front(args: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """For a batching rule: every argument with the batch as its first dim."""
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)
    return [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if d is None else jnp.moveaxis(x, d, 0)
        for x, d in zip(args, dims)
    ]


class Kernel:
    """The primitives ``jshard_<name>``, ``jshard_<name>_tangent`` and ``jshard_<name>_backward``.

    An equation's ``inputs`` and ``outputs`` params name its variables, and ``static`` holds the
    kernel's own params as items. vmap adds a leading batch dim to every variable.

    - The forward pass takes the operands. It gives "out", and residuals with no derivative.
    - The tangent pass takes all those, and "d_<operand>" for some operands. It gives "d_out".
    - The backward pass takes them too, and "d_out". It gives "d_<operand>" for some operands.

    ``results(types, **static)`` gives the abstract values of the forward pass's outputs.
    ``run(arrays, outputs, layouts, types, **static)`` computes ``outputs``. Outside the transform
    its layouts split nothing, all mesh axes are Auto, and only the types tell of Explicit splits.
    """

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Arrays],
        run: Callable[..., Arrays],
    ) -> None:
        self.name, self._results, self._run = name, results, run
        self.forward_p, self.tangent_p, self.backward_p = map(
            self._primitive, ("", "_tangent", "_backward")
        )
        ad.primitive_jvps[self.forward_p] = self._jvp
        for ours, other in itertools.permutations((self.tangent_p, self.backward_p)):
            ad.primitive_jvps[ours] = functools.partial(self._linear_jvp, ours)
            ad.primitive_transposes[ours] = functools.partial(_transpose, other)

    def __call__(self, operands: Mapping[str, Any], **static: Any) -> jax.Array:
        """The "out" of the kernel. Operands that are ``None`` are left out."""
        return self.all_results(operands, **static)["out"]

    def all_results(self, operands: Mapping[str, Any], **static: Any) -> Arrays:
        """The "out" of the kernel and its residuals."""
        given = _varying_alike({name: x for name, x in operands.items() if x is not None})
        outputs = tuple(self._results(jax.tree.map(jax.typeof, given), **static))
        return _bind(self.forward_p, given, outputs, tuple(static.items()))

    def _primitive(self, suffix: str) -> core.Primitive:
        primitive = core.Primitive(f"jshard_{self.name}{suffix}")
        primitive.multiple_results = True

        def batch(args: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
            out = primitive.bind(*batch_at_front(args, dims), **params)
            return out, [0] * len(out)

        names = ("inputs", "outputs", "static")
        primitive.def_impl(jax.jit(self._on_plain_arrays, static_argnames=names))
        primitive.def_abstract_eval(self._abstract)
        mlir.register_lowering(primitive, mlir.lower_fun(self._on_plain_arrays))
        batching.primitive_batchers[primitive] = batch
        return primitive

    def _abstract(self, *avals: Any, inputs: Any, outputs: Any, static: Any) -> list[Any]:
        types = dict(zip(inputs, avals))
        if "out" not in types:
            types = self._results(types, **dict(static))
        return [types[name.removeprefix("d_")].update(weak_type=False) for name in outputs]

    def _on_plain_arrays(self, *args: Any, inputs: Any, outputs: Any, static: Any) -> list[Any]:
        avals = [jax.typeof(x) for x in args]
        results = self._abstract(*avals, inputs=inputs, outputs=outputs, static=static)
        types = dict(zip((*inputs, *outputs), (*avals, *results)))
        meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
        mesh = next(meshes, jax.sharding.get_abstract_mesh())
        layouts = {name: Layout(mesh, [None] * aval.ndim) for name, aval in types.items()}

        def run(*args: Any) -> list[Any]:
            out = self._run(dict(zip(inputs, args)), outputs, layouts, types, **dict(static))
            return [out[name] for name in outputs]

        with jax.sharding.use_abstract_mesh(mesh), _without_interpreter_effects():
            if not mesh.explicit_axes:
                return run(*args)
            specs = [aval.sharding.spec for aval in results]
            return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    def _jvp(self, primals: Any, tangents: Any, *, inputs: Any, outputs: Any, static: Any) -> Any:
        operands = dict(zip(inputs, primals))
        results = _bind(self.forward_p, operands, outputs, static)
        moved = {f"d_{name}": t for name, t in zip(inputs, tangents) if type(t) is not ad.Zero}
        out = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
        if moved:
            arrays = operands | results | moved
            out["out"] = _bind(self.tangent_p, arrays, ("d_out",), static)["d_out"]
        return list(results.values()), list(out.values())

    def _linear_jvp(
        self, primitive: core.Primitive, primals: Any, tangents: Any, **params: Any
    ) -> Any:
        """The derivative of a derivative along its own tangents or cotangents."""
        moved = {n: t for n, t in zip(params["inputs"], tangents) if type(t) is not ad.Zero}
        if _fixed(moved):
            raise NotImplementedError(
                f"jshard.ops.{self.name} has first derivatives only. For higher ones, write that "
                "step with jax.numpy operations."
            )
        arrays = _fixed(dict(zip(params["inputs"], primals))) | moved
        out = _bind(primitive, arrays, params["outputs"], params["static"])
        return primitive.bind(*primals, **params), list(out.values())


def _fixed(arrays: Arrays) -> Arrays:
    """The arrays in which the tangent and backward passes are not linear."""
    return {name: x for name, x in arrays.items() if not name.startswith("d_")}


def _transpose(
    other: core.Primitive, cts: Any, *args: Any, inputs: Any, outputs: Any, static: Any
) -> list[Any]:
    """The tangent and the backward pass are each other's transposes."""
    given = {name: ct for name, ct in zip(outputs, cts) if type(ct) is not ad.Zero}
    wanted = tuple(name for name, x in zip(inputs, args) if ad.is_undefined_primal(x))
    found = _bind(other, _fixed(dict(zip(inputs, args))) | given, wanted, static) if given else {}
    return [found.get(name) for name in inputs]


def _without_interpreter_effects() -> Any:
    """Pallas's TPU interpret mode has effects, which a lowering cannot add. Its other has none."""
    pallas = sys.modules.get("jax.experimental.pallas.tpu")
    return pallas.force_tpu_interpret_mode(None) if pallas else contextlib.nullcontext()


def _varying_alike(arrays: Arrays) -> Arrays:
    """Inside a user's ``shard_map``, a result varies over every mesh axis that any operand does."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    every = frozenset().union(*varying.values())
    return {
        name: lax.pcast(x, tuple(every - varying[name]), to="varying") if every else x
        for name, x in arrays.items()
    }


def _bind(primitive: core.Primitive, arrays: Arrays, outputs: Any, static: Any) -> Arrays:
    out = primitive.bind(*arrays.values(), inputs=tuple(arrays), outputs=outputs, static=static)
    return dict(zip(outputs, out))
