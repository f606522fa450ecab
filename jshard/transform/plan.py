"""Walks a jaxpr through the rules. It finds layouts and misalignments, and computes nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jshard import compat
from jshard.layout import Layout, Partition
from jshard.layout.symbols import name_of
from jshard.plan.policies import Policies
from jshard.rules import RULES, routes
from jshard.rules.fallback import gather_and_bind
from jshard.rules.op import Op
from jshard.rules.value import Need, Step, Value
from jshard.source import Site
from jshard.transform.evaluate import Schedule, run_time_errors


class Planner:
    """The state of planning one program. `jshard.rules.op.Planner` describes its methods."""

    def __init__(self, mesh: Mesh | AbstractMesh, options: Policies) -> None:
        self.options = options
        self.whole = functools.cache(lambda ndim: Layout(mesh, [None] * ndim))
        self.constant = functools.cache(self._constant)
        self.kept: list[Value] = []
        # In order of declaration, so the first argument's come first.
        self.declared: dict[Partition, Any] = {}
        self.indexed: dict[Any, Partition | None] = {}
        self._unsharded_lengths: set[Any] = set()
        # The partitions that declared arrays have on their dims of one length, by (length, count).
        self._squares: dict[tuple[Any, int], set[tuple[Partition | None, ...]]] = {}
        self._typed_specs: set[PartitionSpec] = set()

    def plan(
        self, jaxpr: Any, operands: Sequence[Value], site: Site, own_lines: bool = True
    ) -> list[Value]:
        jaxpr, constvars, consts = compat.open_jaxpr(jaxpr)
        env = dict(zip(jaxpr.invars, operands, strict=True))
        env |= {v: self._literal(c, v.aval, site) for v, c in zip(constvars, consts)}

        def read(atom: Any) -> Value:
            literal = isinstance(atom, core.Literal)
            return self._literal(atom.val, atom.aval, site) if literal else env[atom]

        for eqn in jaxpr.eqns:
            info = eqn.source_info
            names = site.name_stack + info.name_stack if site.name_stack else info.name_stack
            traceback = info.traceback if own_lines else site.traceback
            here = Site(eqn.primitive.name, traceback, site.calls, names, site.traceback)
            op = Op(self, eqn.primitive, eqn.params, [v.aval for v in eqn.outvars], here, eqn)
            env.update(zip(eqn.outvars, self._apply(op, [read(a) for a in eqn.invars])))
        shardings = (getattr(v.aval, "sharding", None) for v in env)
        self._typed_specs.update(sharding.spec for sharding in shardings if sharding)
        return [read(atom) for atom in jaxpr.outvars]

    def spare_axes(self) -> set[str]:
        """The Explicit mesh axes that no type in the program names."""
        named = jax.tree.leaves([tuple(spec) for spec in self._typed_specs])
        return set(self.whole(0).mesh.explicit_axes) - set(named)

    def _apply(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        fn, any_order = RULES.get(op.name, (gather_and_bind, True))
        with run_time_errors(op.site):
            results = fn(op, *(operands if any_order else map(op.contiguous, operands)))
        routes.follow(op, operands, results)
        return results

    def _literal(self, constant: Any, aval: Any, site: Site) -> Value:
        def read() -> Any:
            if not isinstance(constant, jax.Array) or jax.typeof(constant).sharding.mesh.empty:
                return constant
            if jax.sharding.get_abstract_mesh().empty:
                return np.asarray(constant)
            # Its type still has the user's Explicit axes, which are Auto during evaluation.
            return jax.sharding.reshard(constant, PartitionSpec())

        step = Step([], read)
        known = not isinstance(constant, jax.Ref)
        return Value(aval, self.whole(aval.ndim), lambda _: step, site, known=known)

    def _constant(self, value: Value) -> np.ndarray:
        schedule = Schedule([Need(value, value.layout)], value.site, "allow")
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            if value.ndim > 1:
                # Op by op, indices that come from floats would round otherwise than in a program.
                return np.asarray(jax.jit(lambda: schedule.run({})[0]).lower().compile()())
            with jax.ensure_compile_time_eval():
                return np.asarray(schedule.run({})[0])

    def keep(self, value: Value) -> None:
        self.kept.append(value)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[list[Value]]:
        """Collects the effects of a loop's body or of a branch apart from those around it."""
        around, self.kept = self.kept, []
        try:
            yield self.kept
        finally:
            self.kept = around

    def declare(self, layout: Layout, shape: Sequence[Any]) -> None:
        for dim, partition in layout.sharded.items():
            self.declared.setdefault(partition.declared(), shape[dim])
        for length in {n for n in shape if n != 1 and shape.count(n) > 1}:
            sides = tuple(p for n, p in zip(shape, layout.declared().partitions) if n == length)
            self._squares.setdefault((length, len(sides)), set()).add(sides)

    def declare_input(self, value: Value) -> None:
        """Notes the lengths of an input, sharded or not."""
        self.declare(value.layout, value.shape)
        unsharded = (n for n, p in zip(value.shape, value.layout.partitions) if not p)
        self._unsharded_lengths.update(unsharded)
        self.indexed = dict.fromkeys(self._unsharded_lengths)

    def partition_of_length(self, length: Any) -> Partition | None:
        found = [p for p, n in self.declared.items() if n == length]
        if not found or length == 1 or length in self._unsharded_lengths:
            return None
        unique = name_of(length) or all(map(found[0].same_boundaries, found))
        return found[0].descending_from(found[0]) if unique else None

    def partition_of_dim(self, shape: Sequence[Any], dim: int) -> Partition | None:
        length = shape[dim]
        if shape.count(length) == 1:
            return self.partition_of_length(length)
        sides, *others = self._squares.get((length, shape.count(length)), [None])
        found = sides and not others and sides[shape[:dim].count(length)]
        return found.descending_from(found) if found else None

    def with_born_dims(self, layout: Layout, shape: Sequence[Any], born: Any) -> Layout:
        return layout.adding({d: self.partition_of_dim(shape, d) for d in sorted(born)})

    def at_home(self, layout: Layout) -> Layout:
        """``layout`` with each derived dim in the declared partition of its length that it
        descends from, so that feeding a result back in gives the same program."""
        layout, order = layout.contiguous(), list(self.declared)
        for dim, p in layout.sharded.items():
            if p.is_dynamic:
                layout = layout.with_partitions({dim: p.declared()})
                continue
            taken = set(layout.axes) - set(p.axes)
            homes = [
                o
                for o in p.origins
                if not o.is_dynamic and o.length == p.length
                if taken.isdisjoint(o.axes) and set(p.axes) <= set(o.axes)
            ]
            if homes:
                first = min(homes, key=lambda o: order.index(o) if o in order else len(order))
                layout = layout.with_partitions({dim: first})
        return layout
