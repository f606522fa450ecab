"""The graph of a program: values, the nodes between them, and the ways in which a node can run.

``y = tanh(x)`` is two `Value`s and one `Node`. Offered a layout for ``x``, the node answers with a
`Placement`: the layout in which it needs ``x``, the one in which it gives ``y``, and the `Step`
that computes it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from jshard.layout import Layout, Partition
from jshard.layout.symbols import is_symbolic
from jshard.source import Site

if TYPE_CHECKING:
    from jshard.plan.describe import Op

# A logical shape. A length is symbolic where the sizes are run-time data.
Shape = Sequence[Any]
# A partition for some dims of one value.
Preferences = Mapping[int, Partition]

# A value of fewer elements is not worth a collective to split it.
LARGE = 4096
NO_OTHER_DIM = "No other dim can take its mesh axes."

_Part = TypeVar("_Part", "Value", "Node")
_serials = itertools.count()


def next_serial() -> int:
    """A number above that of every value and node made so far."""
    return next(_serials)


def elements(shape: Shape, layout: Layout | None = None) -> int:
    """The size of an array, or of its block under ``layout``. A run-time length counts as long."""
    lengths = layout.block_shape(shape) if layout else shape
    return math.prod([n if type(n) is int or not is_symbolic(n) else 2**20 for n in lengths])


class Need(NamedTuple):
    """A value in a layout, with ``fill`` in its padding unless that is ``None``."""

    value: Value
    layout: Layout
    fill: Any = None


class Step(NamedTuple):
    """``fn`` computes a node's padded results, one or a list, from the arrays of ``needs``.

    With ``keeps_zeros``, the result's padding is zero if that of every need is. XLA may fuse a
    ``pointwise`` step into each of its users. A step that ``may_gather`` is one that the user asked
    for, such as `unshard`. One that ``gathers``, for the reason given, makes a whole array that its
    layouts do not show. ``share(step, other)`` gives one step with the needs and the results of
    both, if that is less work than the two. `jshard.explain` prints a ``note`` beside what the step
    moves. Steps with equal ``signature``s compute the same function, which is traced and lowered
    once for all the layers that have it.
    """

    needs: Sequence[Need]
    fn: Callable[..., Any]
    keeps_zeros: bool = False
    may_gather: bool = False
    gathers: str | None = None
    share: Callable[[Step, Step], Step | None] | None = None
    note: str | None = None
    signature: Hashable = None
    pointwise: bool = False


class Placement(NamedTuple):
    """How a node runs.

    Attributes:
      operands: the layouts in which it needs its operands. Any further ones only lend a layout.
      results: the layouts in which it gives its results.
      step: makes the `Step` from the operands. A node that only ties values together, as at the
        edge of a loop, has none.
      restored: where the results belong, if the node had to move a mesh axis away to compute them.
      resolvable: whether it passes on a pending reduction that is no dearer to carry out first.
      open: whether it may run otherwise once there is a choice, though its operands stay the same.
      reduced: the mesh axes over which it reduces its results.
    """

    operands: Sequence[Layout]
    results: Sequence[Layout]
    step: Callable[[Sequence[Value]], Step] | None = None
    restored: Sequence[Layout] | None = None
    resolvable: bool = False
    open: bool = False
    reduced: tuple[str, ...] = ()


def computing(
    operands: Sequence[Layout], results: Sequence[Layout], fn: Callable[..., Any], **traits: Any
) -> Placement:
    """The placement whose `Step`, with these ``traits``, is ``fn`` of the padded operands."""
    return Placement(operands, results, lambda xs: Step([*map(Need, xs, operands)], fn, **traits))


def converting(layout: Layout, **traits: Any) -> Placement:
    """The placement of a node that only takes its first operand to ``layout``."""
    return computing([layout], [layout], lambda padded: padded, keeps_zeros=True, **traits)


class Offer(NamedTuple):
    """What a node is placed from.

    Attributes:
      layouts: those of its operands.
      preferences: for each result, the partitions in which its users would like it.
      last: the node's placement so far.
      forward: its placement from the arguments' layouts alone; ``None`` while that is being found.
      banned: mesh axes that it must not bring in on its own.
      resolve: whether it is to carry out its operands' pending reductions first.
      boundaries: for a node that ``moves_rows``, the partitions that its result is to have.
      as_held: whether it is to take rows from interleaved layouts, if it can, in place of having
        them put in order first.
    """

    layouts: Sequence[Layout]
    preferences: Sequence[Preferences]
    last: Placement | None = None
    forward: Placement | None = None
    banned: frozenset[str] = frozenset()
    resolve: bool = False
    boundaries: Preferences | None = None
    as_held: bool = False


class Equation(NamedTuple):
    """The operation that made a value, and which of its results that is."""

    op: Op
    operands: Sequence[Value]
    place: int


class Constant(NamedTuple):
    """An array that the traced function closed over, or that a rule has computed."""

    array: Any


class Value:
    """An array of the program, at its logical shape.

    Attributes:
      forward: the layout that follows from the arguments' alone. Misalignments, gathers and the
        kinds of outputs are judged by it.
      node: the node that places it; ``None`` for an argument or a constant.
      maker: the node that computes it, which for the result of a loop or branch is another one.
      created_dims: the dims whose length came from a shape argument, and not from an input.
      known: whether it depends on constants alone.
      from_plain: whether it depends on no sharded array.
      typed_layout: for a plain argument that XLA may have split, the split that its type states.
      origin: the value that it is a clone of, or itself.
    """

    def __init__(
        self,
        aval: Any,
        layout: Layout,
        site: Site,
        *,
        label: str | None = None,
        created_dims: frozenset[int] = frozenset(),
        constant: Constant | None = None,
    ) -> None:
        self.aval, self.site, self.label, self.created_dims = aval, site, label, created_dims
        self.shape: tuple[Any, ...] = getattr(aval, "shape", ())
        self.ndim = len(self.shape)
        self.forward = layout
        self.node: Node | None = None
        self.maker: Node | None = None
        self.users: list[Node] = []
        self.constant, self.known, self.from_plain = constant, False, not layout.axes
        self.typed_layout: Layout | None = None
        self.origin = self
        self.equation: Equation | None = None
        self.serial = next_serial()

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @functools.cached_property
    def size(self) -> int:
        return elements(self.shape)


@dataclasses.dataclass(eq=False)
class Node:
    """An operation of the program.

    Attributes:
      place: the operation's rule, applied to one `Offer`.
      params: those of its primitive.
      cheap: whether each use gets a clone, since making it twice costs less than moving it.
      costly: whether it is a long run of arithmetic, which XLA would copy into each user.
      moves_rows: whether it exchanges rows, and so can give its result any boundaries.
      terms: how many products it sums for each element of a result.
      rigid: whether it takes its operands' mesh axes only on the dims where they belong.
      suggest: gives partitions for values that nothing else has split, as (value, dim, partition).
      advice: what to tell a user for whom it gathers.
      keeps: for a loop or a branch, the nodes at its edges and those of its effects.
      is_carry: whether it ties a loop's first and next state to the state inside and after it.
      turns: how often the loops around it run it.
      resolve: as in `Offer`.
      forward: its placement from the arguments' layouts alone.
    """

    site: Site
    operands: list[Value]
    results: list[Value]
    place: Callable[[Offer], Placement]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cheap: bool = False
    costly: bool = False
    moves_rows: bool = False
    terms: int = 1
    rigid: bool = False
    suggest: Callable[[Node, Placement], Iterable[tuple[Value, int, Partition]]] | None = None
    advice: str = NO_OTHER_DIM
    keeps: Sequence[Node] = ()
    is_carry: bool = False
    turns: int = 1
    resolve: bool = False
    serial: int = dataclasses.field(default_factory=next_serial)
    forward: Placement = dataclasses.field(init=False)

    @property
    def inputs(self) -> list[tuple[Value, Layout]]:
        """Each operand that it reads, with the layout in which its forward placement needs it."""
        return list(zip(self.operands, self.forward.operands))


def reachable(roots: Iterable[_Part], step: Callable[[_Part], Iterable[_Part]]) -> list[_Part]:
    """``roots`` and all that ``step`` leads to from them, in the program's order."""
    found = dict.fromkeys(roots)
    stack = list(found)
    while stack:
        new = dict.fromkeys(y for y in step(stack.pop()) if y not in found)
        stack += new
        found |= new
    return sorted(found, key=lambda x: x.serial)


def live_nodes(roots: Iterable[Node]) -> list[Node]:
    """``roots`` and the nodes that they depend on, in the program's order."""

    def before(user: Node) -> Iterable[Node]:
        return filter(None, (*user.keeps, *(n for x, _ in user.inputs for n in (x.node, x.maker))))

    return reachable(roots, before)
