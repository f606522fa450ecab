"""A kernel whose derivatives are kernels too, so that each keeps its sharded algorithm."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jshard.layout import Layout
from jshard.ops.primitive import Kernel, Lowering

Arrays = dict[str, jax.Array]
Types = Mapping[str, ShapedArray]
Names = tuple[str, ...]
Static = tuple[tuple[str, Hashable], ...]


class Passes:
    """The kernels ``jshard_<name>``, ``jshard_<name>_tangent`` and ``jshard_<name>_backward``.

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
        self, name: str, *, results: Callable[..., Types], run: Callable[..., Arrays]
    ) -> None:
        self.name, self._results, self._run = name, results, run
        self._forward, self._tangent, self._backward = (
            Kernel(name + suffix, results=self._types, run=self._unsplit, multiple_results=True)
            for suffix in ("", "_tangent", "_backward")
        )
        ad.primitive_jvps[self._forward.primitive] = self._jvp
        for ours, other in itertools.permutations((self._tangent, self._backward)):
            ad.primitive_jvps[ours.primitive] = functools.partial(self._linear_jvp, ours)
            ad.primitive_transposes[ours.primitive] = functools.partial(_transpose, other)

    def __call__(self, operands: Mapping[str, jax.Array | None], **static: Hashable) -> Arrays:
        """The "out" of the kernel and its residuals. Operands that are ``None`` are left out."""
        given = {name: x for name, x in operands.items() if x is not None}
        outputs = tuple(self._results(jax.tree.map(jax.typeof, given), **static))
        return _bind(self._forward, given, outputs, tuple(static.items()))

    def _types(
        self, *avals: ShapedArray, inputs: Names, outputs: Names, static: Static
    ) -> list[ShapedArray]:
        types: Types = dict(zip(inputs, avals))
        if "out" not in types:
            types = self._results(types, **dict(static))
        return [types[name.removeprefix("d_")].update(weak_type=False) for name in outputs]

    def _unsplit(
        self, lowering: Lowering, *args: jax.Array, inputs: Names, outputs: Names, static: Static
    ) -> list[jax.Array]:
        types = dict(zip((*inputs, *outputs), (*lowering.operands, *lowering.results)))
        mesh = jax.sharding.get_abstract_mesh()
        layouts = {name: Layout(mesh, [None] * t.ndim) for name, t in types.items()}
        out = self._run(dict(zip(inputs, args)), outputs, layouts, types, **dict(static))
        return [out[name] for name in outputs]

    def _jvp(
        self, primals: Any, tangents: Any, *, inputs: Names, outputs: Names, static: Static
    ) -> Any:
        operands = dict(zip(inputs, primals))
        results = _bind(self._forward, operands, outputs, static)
        moved = {f"d_{name}": t for name, t in zip(inputs, tangents) if type(t) is not ad.Zero}
        out: dict[str, Any] = {
            name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()
        }
        if moved:
            out["out"] = _bind(self._tangent, operands | results | moved, ("d_out",), static)[
                "d_out"
            ]
        return list(results.values()), list(out.values())

    def _linear_jvp(self, kernel: Kernel, primals: Any, tangents: Any, **params: Any) -> Any:
        """The derivative of a derivative along its own tangents or cotangents."""
        moved = {n: t for n, t in zip(params["inputs"], tangents) if type(t) is not ad.Zero}
        if _fixed(moved):
            raise NotImplementedError(
                f"jshard.ops.{self.name} has first derivatives only. For higher ones, write that "
                "step with jax.numpy operations."
            )
        arrays = _fixed(dict(zip(params["inputs"], primals))) | moved
        out = _bind(kernel, arrays, params["outputs"], params["static"])
        return kernel(*primals, **params), list(out.values())


def _fixed(arrays: Arrays) -> Arrays:
    """The arrays in which the tangent and backward passes are not linear."""
    return {name: x for name, x in arrays.items() if not name.startswith("d_")}


def _transpose(
    other: Kernel, cts: Sequence[Any], *args: Any, inputs: Names, outputs: Names, static: Static
) -> list[jax.Array | None]:
    """The tangent and the backward pass are each other's transposes."""
    given = {name: ct for name, ct in zip(outputs, cts) if type(ct) is not ad.Zero}
    wanted = tuple(name for name, x in zip(inputs, args) if ad.is_undefined_primal(x))
    found = _bind(other, _fixed(dict(zip(inputs, args))) | given, wanted, static) if given else {}
    return [found.get(name) for name in inputs]


def _bind(kernel: Kernel, arrays: Arrays, outputs: Names, static: Static) -> Arrays:
    out = kernel(*arrays.values(), inputs=tuple(arrays), outputs=outputs, static=static)
    return dict(zip(outputs, out))
