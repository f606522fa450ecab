"""One equation as a rule sees it, and the table of rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.extend import core

from jshard.array.alignment import Factor, Operand, align_factors
from jshard.layout import Layout, Partition
from jshard.plan.policies import Policies
from jshard.rules.value import Step, Value, unbundle
from jshard.source import Site


class Planner(Protocol):
    """What a rule may ask of the transform."""

    options: Policies
    # The partitions of the dims that gathers have indexed, by (shape, dim) and by length.
    # It starts with ``None`` for each length that an input has unsharded.
    indexed: dict[Any, Partition | None]

    def whole(self, ndim: int) -> Layout:
        """The layout that splits nothing."""

    def plan(
        self, jaxpr: Any, operands: Sequence[Value], site: Site, own_lines: bool = True
    ) -> list[Value]:
        """The results of a jaxpr. Without ``own_lines``, errors point at ``site``."""

    def constant(self, value: Value) -> np.ndarray:
        """The contents of a ``known`` value."""

    def keep(self, value: Value) -> None:
        """Has a value computed for its effect, though nothing uses it."""

    def declare(self, layout: Layout, shape: Sequence[Any]) -> None:
        """Notes a layout that the user stated."""

    def partition_of_length(self, length: Any) -> Partition | None:
        """The one declared partition of this length, if no other dim of an input has it."""

    def partition_of_dim(self, shape: Sequence[Any], dim: int) -> Partition | None:
        """The same for a dim of ``shape``. The sides of a square are told apart by their order."""

    def with_born_dims(self, layout: Layout, shape: Sequence[Any], born: Any) -> Layout:
        """``layout`` with each born dim that no use has placed matched by its length."""


@dataclasses.dataclass
class Op:
    """A primitive with its params, the logical types of its results, and where it came from."""

    planner: Planner
    primitive: core.Primitive
    params: Mapping[str, Any]
    avals: Sequence[Any]
    site: Site
    eqn: Any

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """The logical shape of the first result."""
        return self.avals[0].shape

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Applies the primitive. Sharding params describe logical shapes, so they are cleared."""
        cleared = {name: None for name in ("sharding", "out_sharding") if name in self.params}
        return self.primitive.bind(*arrays, **{**self.params, **cleared, **changes})

    def expand(self, fn: Callable[..., Any], *operands: Value) -> list[Value]:
        """The results of ``fn``: ordinary JAX code at logical shapes, run through the rules."""
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.aval.weak_type) for x in operands
        ]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jaxpr = jax.make_jaxpr(fn)(*types)
        return self.planner.plan(jaxpr, operands, self.site, own_lines=False)

    def align(
        self,
        operands: Sequence[Value],
        factors: Sequence[Sequence[Factor | None]],
        lenient: bool = False,
    ) -> dict[Factor, Partition]:
        """Runs the alignment checker, and returns the partition of each sharded factor."""
        if not any(x.layout.sharded for x in operands):
            return {}
        described = [
            Operand(x.label or f"operand {i}", x.shape, x.layout, f)
            for i, (x, f) in enumerate(zip(operands, factors))
        ]
        lenient = lenient or self.planner.options.on_misaligned == "reshard"
        return align_factors(described, self.site, lenient)

    def emit(self, step: Step, layouts: Sequence[Layout]) -> list[Value]:
        """The results of a step that returns a list of padded arrays, in fixed ``layouts``."""
        bundle = self.bundle(step)
        return unbundle(bundle, self.avals, layouts)

    def bundle(self, step: Step) -> Value:
        """The value that stands for all that ``step`` returns."""
        return Value(None, self.planner.whole(0), lambda _: step, self.site)

    def contiguous(self, x: Value) -> Value:
        """``x`` with consecutive rows on each shard, which an order-sensitive rule needs."""
        return x.moved(x.layout.contiguous(), self.site)


RuleFn = Callable[..., Sequence[Value]]


class Rule(NamedTuple):
    """``fn(op, *operands)`` gives the results. With ``any_order`` it takes merged dims."""

    fn: RuleFn
    any_order: bool


RULES: dict[str, Rule] = {}


def rule(names: str, any_order: bool = False) -> Callable[[RuleFn], RuleFn]:
    """Registers a rule for the primitives with these space-separated names."""

    def register(fn: RuleFn) -> RuleFn:
        RULES.update(dict.fromkeys(names.split(), Rule(fn, any_order)))
        return fn

    return register
