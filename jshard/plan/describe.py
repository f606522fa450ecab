"""The first pass: hands each equation of a jaxpr to its rule, which adds nodes to the graph.

Each node is placed at once from its operands' layouts, so every misalignment is found here. For
``a + b``, `Graph.describe` calls the rule of ``add`` with an `Op` and two values, and the rule's
``op.node(...)`` raises if they are split at different boundaries.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh

from jshard import compat
from jshard.array.alignment import Factor, Operand, align_factors
from jshard.layout import Layout, Partition
from jshard.layout.derived import largest_shift
from jshard.plan import constants, propagate
from jshard.plan.emit import Schedule
from jshard.plan.errors import blaming
from jshard.plan.graph import (
    LARGE,
    Constant,
    Need,
    Node,
    Offer,
    Placement,
    Value,
    elements,
    next_serial,
)
from jshard.plan.lengths import Lengths
from jshard.plan.lineage import is_backward
from jshard.plan.plan import Plan
from jshard.plan.policies import Policies
from jshard.source import Site

# Called as ``stage(fn, *types)``.
MakeJaxpr = Callable[..., core.ClosedJaxpr]
# By so many rows at most does a boundary move for the sake of being round, or like another.
MOST_DRIFT = 2


_T = TypeVar("_T")
_Analysis = TypeVar("_Analysis", bound="Analysis")


class ValueTable(dict[Value, _T]):
    """Something for each of some values. A clone has the entry of the value that it copies."""

    def of(self, x: Value) -> _T | None:
        return self.get(x) or self.get(x.origin)


class Analysis:
    """What one family of rules knows about a graph. ``graph.analysis(cls)`` gives the only one."""

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        """Surrounds the body of a loop or a branch, for what is true only inside it."""
        yield


class Graph:
    """The nodes of one program, as they are being described.

    ``rules(op, *operands)`` gives the results of one equation. ``stage`` traces a library's code
    as the program itself was traced.
    """

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        policies: Policies,
        rules: Callable[..., Sequence[Value]],
        stage: MakeJaxpr | None = None,
    ) -> None:
        self.mesh, self.policies, self._rules = mesh, policies, rules
        self.stage = stage or (lambda fn, *types: jax.make_jaxpr(fn)(*types))
        self.lengths = Lengths()
        self.whole = functools.cache(lambda ndim: Layout(mesh, [None] * ndim))
        self.contents = constants.Contents()
        # It stays empty until the graph is complete.
        self.plan, self.tables = Plan(), constants.Tables()
        # The nodes that run for their effects, though nothing uses them.
        self.effects: list[Node] = []
        # The values of the ShardArrays among the constants, by id.
        self.closed_over: Mapping[int, Value] = {}
        # For each value that has no node until something reads it, what adds that node.
        self.deferred: dict[Value, Callable[[], None]] = {}
        # Each type so far that names a mesh axis, with the layout of a value that has it.
        self.types: set[tuple[jax.core.ShapedArray, Layout]] = set()
        self._analyses: dict[type, Any] = {cls: cls() for cls in Analysis.__subclasses__()}
        self._turns = 1
        self._cotangents: set[int] = set()
        self._first_seen: dict[Partition, int] = {}
        self._constants: dict[Hashable, Value] = {}

    def describe(
        self, jaxpr: Any, operands: Sequence[Value], site: Site, own_lines: bool = True
    ) -> list[Value]:
        """The results of a jaxpr. Without ``own_lines``, errors point at ``site``."""
        jaxpr, constvars, consts = compat.open_jaxpr(jaxpr)
        env = dict(zip(jaxpr.invars, operands, strict=True))
        env |= {v: self.constant(c, site, v.aval) for v, c in zip(constvars, consts)}

        def read(atom: Any) -> Value:
            literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, site, atom.aval) if literal else env[atom]

        def note_types(variables: Iterable[core.Var]) -> None:
            for v in variables:
                if isinstance(v.aval, jax.core.ShapedArray) and any(v.aval.sharding.spec):
                    self.types.add((v.aval, env[v].forward))

        note_types(env)
        for eqn in jaxpr.eqns:
            info = eqn.source_info
            names = site.name_stack + info.name_stack if site.name_stack else info.name_stack
            traceback = info.traceback if own_lines else site.traceback
            here = Site(eqn.primitive.name, traceback, site.calls, names, site.traceback)
            op = Op(self, eqn.primitive, eqn.params, [v.aval for v in eqn.outvars], here, eqn)
            with blaming(here):
                env.update(zip(eqn.outvars, self._rules(op, *map(read, eqn.invars))))
            note_types(eqn.outvars)
        return [read(atom) for atom in jaxpr.outvars]

    def analysis(self, cls: type[_Analysis]) -> _Analysis:
        """This graph's instance of ``cls``."""
        return self._analyses[cls]

    def schedule(
        self,
        needs: Sequence[Need],
        site: Site,
        given: Sequence[Value],
        effects: Sequence[Node],
        floor: int = -1,
    ) -> Schedule:
        """The steps of the finished plan. `Schedule` describes the arguments."""
        return Schedule(
            needs, site, self.policies, given, self.plan, effects, floor, self.tables.takes
        )

    def spare_axes(self) -> set[str]:
        """The Explicit mesh axes that no type in the program names."""
        named = jax.tree.leaves([tuple(aval.sharding.spec) for aval, _ in self.types])
        return set(self.mesh.explicit_axes) - set(named)

    def constant(self, array: Any, site: Site, aval: Any = None) -> Value:
        """A value that every device has whole from the start."""
        if id(array) in self.closed_over:
            return self.closed_over[id(array)]
        array = np.bool_(array) if isinstance(array, bool) else array

        aval = jax.typeof(array) if aval is None else aval
        key = None
        if elements(aval.shape) >= LARGE:
            # JAX copies a NumPy array for each use, and a device would hold and cut every copy.
            on_host = not isinstance(array, jax.Array | jax.Ref)
            data = hashlib.sha256(np.asarray(array).tobytes()).digest() if on_host else id(array)
            if (key := (aval, data)) in self._constants:
                return self._constants[key]
        value = Value(aval, self.whole(aval.ndim), site, constant=Constant(array))
        self._constants[key] = value
        value.known = not isinstance(array, jax.Ref)
        if value.ndim:
            self.lengths.note_plain(value.shape)
        return value

    def fold(self, x: Value) -> None:
        """Makes a ``known`` value a constant."""
        x.constant, x.node, x.maker = Constant(self.contents(x)), None, None
        self.plan.layouts.pop(x, None)

    def add(self, node: Node) -> Node:
        """Joins a node to its operands and results, and places it."""
        node.operands = [self._own(x) for x in node.operands]
        node.serial, node.turns = next_serial(), self._turns
        for x in node.operands:
            x.users.append(node)
        for y in node.results:
            y.node = y.maker = node
        for y in propagate.place_forward(node, first=True):
            if y.forward.sharded and is_backward(node.site):
                self._cotangents.add(y.serial)
            for p in y.forward.sharded.values():
                self._first_seen.setdefault(p.declared(), node.serial)
        return node

    def precedence(self, rivals: Sequence[Partition], x: Operand) -> tuple[bool, int, float]:
        """Orders operands whose derived layouts are equally good. Residuals come before cotangents.
        Among residuals, round boundaries come first, which windows and strides need. Last, the
        oldest wins, to which the backward pass is on its way."""
        held = x.layout.sharded.values() if x.layout else ()
        seen = (self._first_seen.get(p.declared(), math.inf) for p in held)
        is_cotangent = x.serial in self._cotangents
        roundness = 1 if is_cotangent else math.prod(_roundness(p, rivals) for p in held)
        return is_cotangent, -roundness, max(seen, default=0)

    def _own(self, x: Value) -> Value:
        """``x``, or a clone of it if it is cheap and has a user already."""
        if x in self.deferred:
            self.deferred.pop(x)()
        if not (x.users and x.ndim and x.node and x.node.cheap):
            return x
        clone = copy.copy(x)
        clone.users = []
        self.add(dataclasses.replace(x.node, results=[clone]))
        return clone

    @contextlib.contextmanager
    def repeating(self, turns: int) -> Iterator[None]:
        """Surrounds the description of a loop of about so many turns."""
        around, self._turns = self._turns, self._turns * max(turns, 1)
        try:
            yield
        finally:
            self._turns = around

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[list[Node]]:
        """Collects the effects of a loop's body or of a branch apart from those around it."""
        around, self.effects = self.effects, []
        with contextlib.ExitStack() as body:
            body.callback(setattr, self, "effects", around)
            for analysis in self._analyses.values():
                body.enter_context(analysis.enclosing())
            yield self.effects


def _roundness(p: Partition, rivals: Sequence[Partition]) -> int:
    """The number that divides all boundaries, if they lie close to those of the ``rivals``.

    Each upsampling multiplies the distance, and a skip connection has to move rows all of it.
    """
    alike = [q for q in rivals if q.axes == p.axes]
    if not all(type(q) is Partition and not q.is_dynamic for q in alike):
        return 1
    shifts = (largest_shift(p, q) for q in alike)
    return (max(shifts) <= MOST_DRIFT and math.gcd(*p.offsets)) or 1


@dataclasses.dataclass
class Op:
    """One equation as a rule sees it: a primitive, its params, and its results' logical types."""

    graph: Graph
    primitive: core.Primitive
    params: Mapping[str, Any]
    avals: Sequence[Any]
    site: Site = dataclasses.field(compare=False)
    eqn: core.JaxprEqn

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """The logical shape of the first result."""
        return self.avals[0].shape

    def giving(self, *avals: Any) -> Op:
        """The same operation with other results, for a rule that adds several nodes."""
        return dataclasses.replace(self, avals=avals)

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Applies the primitive. Sharding params describe logical shapes, so they are cleared."""
        cleared = {name: None for name in ("sharding", "out_sharding") if name in self.params}
        return self.primitive.bind(*arrays, **{**self.params, **cleared, **changes})

    def expand(self, fn: Callable[..., Any], *operands: Value) -> list[Value]:
        """The results of ``fn``: ordinary JAX code at logical shapes, run through the rules."""
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.aval.weak_type) for x in operands
        ]
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            jaxpr = jax.make_jaxpr(fn)(*types)
        return self.graph.describe(jaxpr, operands, self.site, own_lines=False)

    def node(
        self,
        operands: Sequence[Value],
        place: Callable[[Offer], Placement],
        created_dims: Sequence[frozenset[int]] | None = None,
        known: bool = True,
        effectful: bool = False,
        **traits: Any,
    ) -> Node:
        """Adds a node with this operation's results, whose ``created_dims`` are as given.

        Without ``known``, they are never computed while planning, even from constants alone.
        An ``effectful`` node has the equation's effects, and runs for those though nothing uses it.
        """
        results = [Value(aval, self.graph.whole(0), self.site) for aval in self.avals]
        node = Node(self.site, list(operands), results, place, self.params, **traits)
        self.graph.add(node)
        if effectful and self.eqn.effects:
            self.graph.effects.append(node)
        plain = not any(layout.axes for layout in (*node.forward.operands, *node.forward.results))
        for i, y in enumerate(results):
            y.created_dims = created_dims[i] if created_dims else y.created_dims
            y.known = known and plain and not self.eqn.effects and all(x.known for x in operands)
            y.from_plain = all(x.from_plain for x in operands) and not y.forward.axes
        return node

    def align(
        self, operands: Sequence[Operand], offer: Offer, lenient: bool = False
    ) -> dict[Factor, Partition]:
        """Runs the alignment checker, and returns the partition of each sharded factor."""
        if not any(x.layout and x.layout.sharded for x in operands):
            return {}
        lenient |= offer.forward is not None or self.graph.policies.on_misaligned == "reshard"
        held = [p for x in operands if x.layout for p in x.layout.sharded.values()]
        if all(p.derived for p in held) and any(p != held[0] for p in held):
            # With one order for the whole program, equal layers get equal layouts.
            operands = sorted(operands, key=functools.partial(self.graph.precedence, held))
        return align_factors(operands, self.site, lenient)
