"""Lets each device hold only its own rows of a large constant.

XLA puts a constant whole on every device, however it is used. So one that is needed split becomes a
`Table`: a further argument of the compiled program, sharded like any other. In
``scores + jnp.stack(masks)`` no single mask can be split along the new dim, so the stack is first
folded into one constant.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jshard.exchange.convert import convert
from jshard.layout import Layout
from jshard.plan.emit import Schedule
from jshard.plan.graph import LARGE, Need, Node, Value, elements, reachable
from jshard.plan.plan import Plan
from jshard.plan.policies import Policies
from jshard.plan.signatures import signature
from jshard.source import Site

# A smaller constant is not worth an argument.
_TABLE_BYTES = 2**16


class Contents:
    """Gives the array of a ``known`` value. Layers that compute the same indices share one."""

    def __init__(self) -> None:
        # The first value that was made in each way, and that one for each value.
        self._by_recipe: dict[Hashable, Value] = {}
        self._first: dict[Value, Value] = {}
        self._arrays: dict[Value, np.ndarray] = {}

    def __call__(self, x: Value) -> np.ndarray:
        for y in reachable([x], lambda y: () if y in self._first else _operands(y)):
            if y not in self._first:
                self._first[y] = self._by_recipe.setdefault(self._recipe(y), y)
        if self._first[x] not in self._arrays:
            self._arrays[self._first[x]] = _evaluate(x)
        return self._arrays[self._first[x]]

    def _recipe(self, y: Value) -> Hashable:
        if y.constant:
            # Large constants that are equal are one value already.
            small = y.size < LARGE and not isinstance(y.constant.array, jax.Array | jax.Ref)
            return (y.aval, np.asarray(y.constant.array, y.dtype).tobytes()) if small else y
        if not (y.known and y.equation):
            return y
        operands = tuple(self._first.get(z, z) for z in y.equation.operands)
        return signature(y.equation.op), y.equation.place, operands


def _operands(y: Value) -> Sequence[Value]:
    return y.equation.operands if y.known and y.equation and not y.constant else ()


# JAX's transfer guard does not count the constants of a program either.
@jax.transfer_guard("allow")
def _evaluate(x: Value) -> np.ndarray:
    """The array of a ``known`` value. It is a copy, since the user may change theirs later."""
    if x.constant:
        return np.array(x.constant.array, x.dtype)
    schedule = Schedule([Need(x, x.forward)], x.site, Policies(on_gather="allow"))
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        if x.ndim > 1:
            # Op by op, indices that come from floats would round otherwise than in a program.
            return np.asarray(jax.jit(lambda: schedule.run()[0]).lower().compile()())
        with jax.ensure_compile_time_eval():
            return np.asarray(schedule.run()[0])


class Table(NamedTuple):
    """A constant at its logical shape, and the layout in which a program takes it."""

    array: np.ndarray
    layout: Layout

    def abstract(self, mesh: Mesh | AbstractMesh) -> jax.ShapeDtypeStruct:
        """The type of the padded array."""
        sharding = NamedSharding(mesh, self.layout.stored_sharding.spec)
        shape = self.layout.padded_shape(self.array.shape)
        return jax.ShapeDtypeStruct(shape, self.array.dtype, sharding=sharding)

    def embedded(self) -> jax.Array:
        """Inside a program: the padded array, cut from a constant that every device holds whole."""
        whole = self.layout.with_partitions(dict.fromkeys(self.layout.sharded))
        return convert(jnp.asarray(self.array), whole, self.layout)

    def on(self, mesh: Mesh) -> jax.Array:
        """The padded array, of which each device gets its block alone."""
        rows = {d: p.rows().ravel() for d, p in self.layout.sharded.items()}

        def block(index: tuple[slice, ...] | None) -> np.ndarray:
            array = self.array
            for dim, padded in rows.items():
                array = array.take(padded[index[dim] if index else slice(None)], dim, mode="clip")
            return array

        padded = self.abstract(mesh)
        with jax.transfer_guard("allow"):
            return jax.make_array_from_callback(padded.shape, padded.sharding, block)


class Tables:
    """Decides which constants of one program are tables. ``whole`` has the rest, with a user."""

    def __init__(self) -> None:
        self.whole: dict[Value, Site] = {}
        self._layouts: dict[Value, set[Layout]] = collections.defaultdict(set)

    def takes(self, x: Value, layout: Layout, user: Site) -> bool:
        """Whether the constant ``x`` is to be given in ``layout``."""
        if _can_be_table(x, layout) and x not in self.whole:
            layouts = self._layouts[x] | {layout}
            if sum(elements(x.shape, on) for on in layouts) < x.size:
                self._layouts[x] = layouts
                return True
        self.whole.setdefault(x, user)
        return False


def _can_be_table(x: Value, layout: Layout) -> bool:
    if not (x.known and layout.sharded) or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return False
    array = x.constant and x.constant.array
    if isinstance(array, jax.Array) and (
        isinstance(array, jax.core.Tracer)
        or not (array.is_fully_addressable or array.is_fully_replicated)
    ):
        return False
    static = not layout.partial and not any(p.is_dynamic for p in layout.sharded.values())
    return static and x.size * x.dtype.itemsize >= _TABLE_BYTES


def worth_folding(plan: Plan) -> list[Value]:
    """The computed values whose constants would take far more of a device than they themselves."""
    # For each known value: what a device holds of each constant behind it, and the largest step.
    held: dict[Value, dict[Value, int]] = {}
    largest: dict[Value, int] = {}
    found: list[Value] = []

    def behind(x: Value, need: Layout) -> dict[Value, int]:
        own, block = held.get(x, {}), elements(x.shape, need)
        if own and _can_be_table(x, need) and x not in found:
            total, taken = sum(c.size for c in own), sum(own.values())
            if taken > 1.5 * max(block, total * block / x.size) and largest[x] <= 4 * total:
                found.append(x)
        return {x: block} if (x.constant and x.ndim) or x in found else own

    for node in plan.nodes:
        inputs: Sequence[tuple[Value, Layout]] = [i for i in plan.inputs(node) if i[0].known]
        sources = {c: n for x, need in inputs for c, n in behind(x, need).items()}
        if sources and _is_one_known_value(node):
            (y,) = node.results
            held[y], largest[y] = sources, max(y.size, *(largest.get(x, 0) for x, _ in inputs))
    return found


def _is_one_known_value(node: Node) -> bool:
    return len(node.results) == 1 and node.results[0].known
