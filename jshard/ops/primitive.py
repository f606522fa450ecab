"""Keeps a kernel as one equation through grad, jvp, vmap, remat and scan.

`jshard.jit` can give a kernel its sharded algorithm only if it still sees the kernel after JAX's
transformations, so each kernel is three primitives: forward, tangent and backward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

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

    Each of the three one-device functions takes a dict of named arrays, then the static params,
    and returns a dict:

    - ``forward(operands)`` gives "out" and any residuals, which are not differentiated;
    - ``tangent`` gets those too, with "d_<operand>" for each perturbed operand, and gives "d_out";
    - ``backward`` gets those too, with "d_out", and gives "d_<operand>" for at least each name
      in its ``wrt`` argument.

    ``results(avals, **params)`` gives the abstract values of what ``forward`` returns. An
    equation's ``inputs`` and ``outputs`` params name its variables, ``mapped`` counts the leading
    dims that vmap added to all of them, and ``static`` holds the kernel's own params as items.
    With ``any_batch_rank`` the three functions get those dims as they are, and are not vmapped.
    """

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Arrays],
        forward: Callable[..., Arrays],
        tangent: Callable[..., Arrays],
        backward: Callable[..., Arrays],
        any_batch_rank: bool = False,
    ) -> None:
        self.name, self._results, self._any_batch_rank = name, results, any_batch_rank
        self.forward_p = self._primitive("", forward)
        self.tangent_p = self._primitive("_tangent", tangent)
        self.backward_p = self._primitive("_backward", backward)
        ad.primitive_jvps[self.forward_p] = self._jvp
        ad.primitive_transposes[self.tangent_p] = self._transpose

    def __call__(self, operands: Mapping[str, Any], **static: Any) -> jax.Array:
        """The "out" of the kernel. Operands that are ``None`` are left out."""
        return self.all_results(operands, **static)["out"]

    def all_results(self, operands: Mapping[str, Any], **static: Any) -> Arrays:
        """The "out" of the kernel and its residuals."""
        given = _varying_alike({name: x for name, x in operands.items() if x is not None})
        outputs = tuple(self._results(jax.tree.map(jax.typeof, given), **static))
        params = {"mapped": 0, "static": tuple(static.items())}
        return _bind(self.forward_p, given, outputs, params)

    def _primitive(self, suffix: str, fn: Callable[..., Arrays]) -> core.Primitive:
        primitive = core.Primitive(f"jshard_{self.name}{suffix}")
        primitive.multiple_results = True

        def local(*args: Any, inputs: Any, outputs: Any, mapped: int, static: Any) -> list[Any]:
            wrt = {"wrt": tuple(n[2:] for n in outputs)} if suffix == "_backward" else {}
            call = functools.partial(fn, **dict(static), **wrt)
            for _ in range(0 if self._any_batch_rank else mapped):
                call = jax.vmap(call)
            out = call(dict(zip(inputs, args)))
            return [out[name] for name in outputs]

        def batch(args: Any, dims: Any, *, mapped: int, **params: Any) -> tuple[Any, Any]:
            out = primitive.bind(*batch_at_front(args, dims), mapped=mapped + 1, **params)
            return out, [0] * len(out)

        names = ("inputs", "outputs", "mapped", "static")
        primitive.def_impl(jax.jit(local, static_argnames=names))
        primitive.def_abstract_eval(self._abstract)
        mlir.register_lowering(primitive, mlir.lower_fun(local, multiple_results=True))
        batching.primitive_batchers[primitive] = batch
        ad.primitive_jvps[primitive] = self._second_derivative
        return primitive

    def _abstract(self, *avals: Any, inputs: Any, outputs: Any, mapped: int, static: Any) -> Any:
        named = dict(zip(inputs, avals))
        if outputs[0].startswith("d_"):
            return [named[name[2:]].update(weak_type=False) for name in outputs]
        lead = avals[0].shape[:mapped]
        for size in lead:
            named = {name: core.mapped_aval(size, 0, aval) for name, aval in named.items()}
        results = self._results(named, **dict(static))
        for size in reversed(lead):
            results = {name: core.unmapped_aval(size, 0, aval) for name, aval in results.items()}
        return [results[name] for name in outputs]

    def _jvp(self, primals: Any, tangents: Any, *, inputs: Any, outputs: Any, **params: Any) -> Any:
        operands = dict(zip(inputs, primals))
        results = _bind(self.forward_p, operands, outputs, params)
        moved = {f"d_{name}": t for name, t in zip(inputs, tangents) if type(t) is not ad.Zero}
        out = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
        if moved:
            arrays = operands | results | moved
            out["out"] = _bind(self.tangent_p, arrays, ("d_out",), params)["d_out"]
        return list(results.values()), list(out.values())

    def _transpose(self, cts: Any, *args: Any, inputs: Any, outputs: Any, **params: Any) -> Any:
        known = {n: x for n, x in zip(inputs, args) if not n.startswith("d_")}
        wanted = tuple(n for n, x in zip(inputs, args) if ad.is_undefined_primal(x))
        if type(cts[0]) is ad.Zero:
            return [None] * len(args)
        grads = _bind(self.backward_p, known | {"d_out": cts[0]}, wanted, params)
        return [grads.get(name) for name in inputs]

    def _second_derivative(self, *args: Any, **params: Any) -> Any:
        raise NotImplementedError(
            f"jshard.ops.{self.name} has first derivatives only. For higher ones, write that "
            "step with jax.numpy operations."
        )


def _varying_alike(arrays: Arrays) -> Arrays:
    """Inside a user's ``shard_map``, a result varies over every mesh axis that any operand does."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    every = frozenset().union(*varying.values())
    return {
        name: lax.pcast(x, tuple(every - varying[name]), to="varying") if every else x
        for name, x in arrays.items()
    }


def _bind(primitive: core.Primitive, arrays: Arrays, outputs: Any, params: Any) -> Arrays:
    out = primitive.bind(*arrays.values(), inputs=tuple(arrays), outputs=outputs, **params)
    return dict(zip(outputs, out))
