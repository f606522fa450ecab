"""Makes a kernel's derivatives kernels too, so that each keeps its sharded algorithm.

The gradient of ``attention(q, k, v)`` is one equation, ``jshard_attention_backward``, which goes
round the ring as the forward pass does.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jshard.layout import Layout
from jshard.ops.primitive import Kernel, Lowering

Arrays = dict[str, jax.Array]
Types = Mapping[str, ShapedArray]
Names = tuple[str, ...]

_DERIVATIVE = re.compile(r"^d\d*_")


def primal_of(name: str) -> str:
    """The operand's name: "query" for "query", "d_query", "d2_query" and so on."""
    return _DERIVATIVE.sub("", name)


def directions_of(names: Iterable[str]) -> list[dict[str, str]]:
    """For each direction that a pass is given: the name of each operand's part of it."""
    found: dict[str, dict[str, str]] = {}
    for name in sorted(names):
        if (primal := primal_of(name)) not in (name, "out"):
            found.setdefault(name.removesuffix(primal), {})[primal] = name
    return list(found.values())


class Passes:
    """The kernels ``jshard_<name>``, ``jshard_<name>_tangent`` and ``jshard_<name>_backward``.

    An equation's ``inputs`` and ``outputs`` params name its variables, and ``options`` holds the
    kernel's static arguments. vmap adds a leading batch dim to every variable.

    - The forward pass takes the operands. It gives "out", and residuals with no derivative.
    - The tangent pass takes all those, and "d_<operand>" for some operands. It gives "d_out".
    - The backward pass takes them too, and "d_out". It gives "d_<operand>" for some operands.

    For a higher derivative, both also take further directions: "d2_<operand>", "d3_<operand>" and
    so on. The tangent pass differentiates along each in turn, and the backward pass is still its
    transpose in the first. The order of the directions does not matter, so the derivative or the
    transpose of either pass is again one of the two.

    ``results(types)`` gives the abstract values of the forward pass's outputs.
    ``run(arrays, outputs, layouts, types, options)`` computes ``outputs``. Outside the transform
    its layouts split nothing, all mesh axes are Auto, and only the types tell of Explicit splits.
    """

    def __init__(
        self, name: str, *, results: Callable[[Types], Types], run: Callable[..., Arrays]
    ) -> None:
        self._results, self._run = results, run
        self._forward, self._tangent, self._backward = (
            Kernel(name + suffix, results=self._types, run=self._unsplit, multiple_results=True)
            for suffix in ("", "_tangent", "_backward")
        )
        for kernel in (self._forward, self._tangent, self._backward):
            ad.primitive_jvps[kernel.primitive] = functools.partial(self._jvp, kernel)
        for kernel in (self._tangent, self._backward):
            ad.primitive_transposes[kernel.primitive] = self._transpose

    def __call__(self, operands: Mapping[str, jax.Array | None], options: Hashable) -> Arrays:
        """The "out" of the kernel and its residuals. Operands that are ``None`` are left out."""
        given = {name: x for name, x in operands.items() if x is not None}
        outputs = tuple(self._results(jax.tree.map(jax.typeof, given)))
        return _bind(self._forward, given, outputs, options)

    def _types(self, *avals: ShapedArray, inputs: Names, outputs: Names, options: Hashable) -> list:
        types: Types = dict(zip(inputs, avals))
        if "out" not in types:
            types = self._results(types)
        return [types[primal_of(name)].update(weak_type=False) for name in outputs]

    def _unsplit(
        self, lowering: Lowering, *args: jax.Array, inputs: Names, outputs: Names, options: Hashable
    ) -> list[jax.Array]:
        types = dict(zip((*inputs, *outputs), (*lowering.operands, *lowering.results)))
        mesh = jax.sharding.get_abstract_mesh()
        layouts = {name: Layout(mesh, [None] * t.ndim) for name, t in types.items()}
        out = self._run(dict(zip(inputs, args)), outputs, layouts, types, options)
        return [out[name] for name in outputs]

    def _derivative(
        self, fixed: Arrays, linear: Sequence[Arrays], wanted: Names, options: Hashable
    ) -> Arrays:
        """The tangent of "out", or the cotangents of some operands, under their own names.

        A derivative is linear in each of ``linear``: directions, and perhaps a cotangent of "out".
        """
        tangent = wanted == ("out",)
        numbers = itertools.count(1 if tangent else 2)
        arrays = dict(fixed)
        for part in linear:
            number = 1 if "out" in part else next(numbers)
            arrays |= {f"d{number if number > 1 else ''}_{name}": x for name, x in part.items()}
        outputs = tuple(f"d_{name}" for name in wanted)
        found = _bind(self._tangent if tangent else self._backward, arrays, outputs, options)
        return dict(zip(wanted, found.values()))

    def _jvp(self, kernel: Kernel, primals: Any, tangents: Any, **params: Any) -> Any:
        """The product rule: a term for each linear part that moves, and one for the operands."""
        results = dict(zip(map(primal_of, params["outputs"]), kernel(*primals, **params)))
        fixed, linear = _by_role(dict(zip(params["inputs"], primals)))
        wanted = tuple(results)
        if kernel is self._forward:
            fixed, wanted = fixed | results, ("out",)
        moved, moved_linear = _by_role(_nonzero(params["inputs"], tangents))
        terms = [[*(linear | {prefix: part}).values()] for prefix, part in moved_linear.items()]
        # The residuals follow from the operands, so one more direction covers them too.
        residuals = self._results(jax.tree.map(jax.typeof, fixed))
        if direction := {name: t for name, t in moved.items() if name not in residuals}:
            terms.append([*linear.values(), direction])
        sums = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
        for term in terms:
            for name, t in self._derivative(fixed, term, wanted, params["options"]).items():
                sums[name] = ad.add_tangents(sums[name], t)
        return list(results.values()), list(sums.values())

    def _transpose(
        self, cts: Sequence[Any], *args: Any, inputs: Names, outputs: Names, options: Hashable
    ) -> list[jax.Array | None]:
        """The results' cotangents take the place of the part that is sought."""
        sought = [name for name, x in zip(inputs, args) if ad.is_undefined_primal(x)]
        fixed, linear = _by_role(dict(zip(inputs, args)))
        del linear[sought[0].removesuffix(primal_of(sought[0]))]
        if not (given := _nonzero(map(primal_of, outputs), cts)):
            return [None] * len(inputs)
        wanted = tuple(map(primal_of, sought))
        found = self._derivative(fixed, [given, *linear.values()], wanted, options)
        return [found[primal_of(name)] if name in sought else None for name in inputs]


def _by_role(arrays: Arrays) -> tuple[Arrays, dict[str, Arrays]]:
    """The operands and residuals, and the parts in which a pass is linear, by their prefixes."""
    parts: dict[str, Arrays] = {}
    for name, x in arrays.items():
        parts.setdefault(name.removesuffix(primal_of(name)), {})[primal_of(name)] = x
    return parts.pop("", {}), parts


def _nonzero(names: Iterable[str], tangents: Sequence[Any]) -> Arrays:
    return {name: t for name, t in zip(names, tangents) if type(t) is not ad.Zero}


def _bind(kernel: Kernel, arrays: Arrays, outputs: Names, options: Hashable) -> Arrays:
    out = kernel(*arrays.values(), inputs=tuple(arrays), outputs=outputs, options=options)
    return dict(zip(outputs, out))
