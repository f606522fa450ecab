"""A value in a program that is being planned: its layout, and how to compute it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jshard.layout import Layout, Partition
from jshard.source import Site

_serials = itertools.count()


def next_serial() -> int:
    """A number above that of every value made so far."""
    return next(_serials)


class Need(NamedTuple):
    """A value in a layout, with ``fill`` in its padding unless that is ``None``."""

    value: Value
    layout: Layout
    fill: Any = None


class Step(NamedTuple):
    """``fn`` computes a padded array from those of ``needs``.

    With ``keeps_zeros``, the result's padding is zero if that of every need is. A step that
    ``may_gather`` is one that the user asked for, such as `unshard`. One that ``gathers``, for the
    reason given, makes a whole array that its layouts do not show.
    """

    needs: Sequence[Need]
    fn: Callable[..., Any]
    keeps_zeros: bool = False
    may_gather: bool = False
    gathers: str | None = None


def _never(dim: int, partition: Partition) -> bool:
    return False


class Value:
    """Nothing is computed until an output needs it, and then in the layout in which it is needed.

    Attributes:
      aval: the logical type.
      layout: the layout that follows from the operands.
      step: gives the `Step` that computes the value in ``layout``, or in one that it adopts.
      adopts: whether the value can be computed already split on a dim that ``layout`` leaves whole.
        This is how values born inside a program are born sharded, once for each use.
      born: the dims whose length came from a shape argument, and not from an input.
      known: whether it depends on constants alone.
      resolved: for a pending value, the same value computed from resolved operands, if cheaper.
      owner: for a value made of rows that one shard holds, a partition of length 1 with its row on
        that shard, and the value as a pending sum to which only that shard contributes.
      route: for an index array, its route, with a ``Value`` in place of each array.
      pieces: the values that were joined along the last dim to make it, as columns of indices are.
    """

    def __init__(
        self,
        aval: Any,
        layout: Layout,
        step: Callable[[Layout], Step],
        site: Site,
        *,
        adopts: Callable[[int, Partition], bool] = _never,
        born: frozenset[int] = frozenset(),
        known: bool = False,
        label: str | None = None,
    ) -> None:
        self.aval, self.layout, self.step, self.site = aval, layout, step, site
        self.adopts, self.born, self.known, self.label = adopts, born, known, label
        self.resolved: Value | None = None
        self.owner: tuple[Partition, Value] | None = None
        self.route: Any = None
        self.pieces: Sequence[Value] = ()
        self.serial = next_serial()

    @property
    def shape(self) -> tuple[Any, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    def nearest(self, wanted: Layout) -> Layout:
        """The layout closest to ``wanted`` in which the value can be computed directly."""
        own = self.layout.declared()
        adopted = {
            dim: p
            for dim, p in wanted.sharded.items()
            if not own.partitions[dim] and set(p.axes).isdisjoint(own.axes) and self.adopts(dim, p)
        }
        return own.with_partitions(adopted) if adopted else own

    def moved(
        self,
        layout: Layout,
        site: Site | None = None,
        may_gather: bool = False,
        final: bool = False,
    ) -> Value:
        """The same value in another layout.

        A gather obeys ``on_gather``, unless it ``may_gather``. A ``final`` layout is the user's
        word: no dim that it leaves whole is split later because of its length.
        """
        if layout == self.layout and not (final and self.born):
            return self

        def step(wanted: Layout) -> Step:
            return Step([Need(self, wanted)], lambda x: x, True, may_gather)

        return Value(
            self.aval,
            layout,
            step,
            site or self.site,
            adopts=lambda dim, p: not self.layout.partitions[dim],
            born=frozenset() if final else self.born,
            label=self.label,
        )


def unbundle(
    bundle: Value, avals: Sequence[Any], layouts: Sequence[Layout], known: bool = False
) -> list[Value]:
    """The results of a step that computes a list of arrays."""

    def result(i: int) -> Value:
        step = Step([Need(bundle, bundle.layout)], lambda results: results[i])
        return Value(avals[i], layouts[i], lambda _: step, bundle.site, known=known)

    return [result(i) for i in range(len(avals))]
