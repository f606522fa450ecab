"""Dims that a reshape or a join made from several, with every row left on its device.

Flattening a batch of 2 whose 3 rows are split as (2, 1) interleaves the shards' rows. Padding,
shown as -1, then lies between true rows:

>>> from jshard.layout.compound import Merged
>>> Merged([(2, None), (3, jshard.Partition("x", (2, 1)))]).rows().tolist()
[[0, 1, 3, 4], [2, -1, 5, -1]]

Such a layout has no sizes or offsets, so code that is written for consecutive rows cannot take it
by mistake. It exists only inside a program: no ``ShardArray`` has one.
"""

from __future__ import annotations

import abc
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from jshard.errors import RunTimeSizeError
from jshard.layout import symbols
from jshard.layout.partition import DimLayout, Partition, Run
from jshard.layout.symbols import Length

# One of the dims that were merged: its logical length, and its layout if it is sharded.
Part = tuple[Length, DimLayout | None]


class Compound(DimLayout):
    """The layout of a dim whose shards do not hold consecutive rows."""

    @property
    @abc.abstractmethod
    def sharded(self) -> Sequence[DimLayout]:
        """The layouts of the parts that have one."""

    @property
    def is_dynamic(self) -> bool:
        return any(p.is_dynamic for p in self.sharded)

    @property
    def has_padding(self) -> bool:
        return any(p.has_padding for p in self.sharded)

    @property
    def ancestors(self) -> tuple[Partition, ...]:
        return self.origins or tuple(dict.fromkeys(o for p in self.sharded for o in p.ancestors))


@dataclasses.dataclass(frozen=True, init=False)
class Merged(Compound):
    """The layout of ``parts`` flattened into one dim. Each block is their block, flattened."""

    parts: tuple[Part, ...]

    def __init__(self, parts: Sequence[Part]) -> None:
        vars(self).update(parts=tuple(parts), origins=())
        vars(self).update(
            axes=tuple(a for p in self.sharded for a in p.axes),
            capacity=math.prod(p.capacity if p else n for n, p in parts),
            shards=math.prod(p.shards for p in self.sharded),
            origins=self.ancestors,
        )

    @property
    def sharded(self) -> list[DimLayout]:
        return [p for _, p in self.parts if p]

    @property
    def length(self) -> int:
        return math.prod(p.length if p else n for n, p in self.parts)

    def rows(self) -> np.ndarray:
        rows = np.zeros((1, 1), int)
        for length, part in self.parts:
            inner = (part.rows() if part else np.arange(length)[None])[None, :, None, :]
            outer = rows[:, None, :, None]
            both = np.where((outer < 0) | (inner < 0), -1, outer * length + inner)
            rows = both.reshape(both.shape[0] * both.shape[1], -1)
        return rows

    def runs(self) -> list[list[Run]]:
        # From the last part outwards. What follows the last sharded part only lengthens its runs.
        found: list[list[Run]] = [[(0, 0, 1)]]
        capacity, length, whole = 1, 1, True
        for n, part in reversed(self.parts):
            outer = part.runs() if part else [[(0, 0, n)]]
            if whole:
                found = [[(r * length, f * length, c * length) for r, f, c in own] for own in outer]
            else:
                found = [
                    [
                        ((row + i) * capacity + r, (first + i) * length + f, c)
                        for row, first, count in own
                        for i in range(count)
                        for r, f, c in inner
                    ]
                    for own, inner in itertools.product(outer, found)
                ]
            capacity, length = capacity * (part.capacity if part else n), length * n
            whole &= part is None
        return found

    @property
    def most_runs(self) -> int:
        at, last = next((i, p) for i, (_, p) in reversed(list(enumerate(self.parts))) if p)
        return math.prod(p.capacity if p else n for n, p in self.parts[:at]) * last.most_runs

    def balanced(self, length: int | None = None) -> Partition:
        if length is not None or not self.is_dynamic:
            return super().balanced(length)
        if symbols.is_symbolic(self.capacity):
            raise RunTimeSizeError(
                f"It flattens the shape {tuple(n for n, _ in self.parts)}, which pairs all rows "
                "with all rows and cannot be stored with run-time sizes. Reduce it first, or shard "
                "with static sizes in place of jshard.Dynamic."
            )
        name = symbols.formula(math.prod(n for n, _ in self.parts))
        return Partition.dynamic(self.axes, self.shards, name, self.capacity).descending_from(self)

    def same_boundaries(self, other: DimLayout) -> bool:
        return isinstance(other, Merged) and self._fewest_parts() == other._fewest_parts()

    def _fewest_parts(self) -> list[Part]:
        """The parts, each whole one merged into a partition before it: the same map of rows."""
        parts: list[Part] = []
        for n, p in self.declared().parts:
            both = merge([*parts[-1:], (n, p)]) if not p else None
            if isinstance(both, Partition):
                parts[-1] = both.length, both.declared()
            else:
                parts.append((n, p))
        return parts

    def declared(self) -> Self:
        parts = tuple((n, p and p.declared()) for n, p in self.parts)
        return self._replace(parts=parts, origins=())

    def descending_from(self, *parents: DimLayout) -> Self:
        parts = tuple((n, p and p.descending_from(p)) for n, p in self.parts)
        return super().descending_from(*parents)._replace(parts=parts)


@dataclasses.dataclass(frozen=True, init=False)
class Joined(Compound):
    """The layout of ``parts`` laid end to end. Each block is their blocks, one after another.

    The parts have static sizes, over the same mesh axes.
    """

    parts: tuple[DimLayout, ...]

    def __init__(self, parts: Sequence[DimLayout]) -> None:
        assert all(p.axes == parts[0].axes and not p.is_dynamic for p in parts), parts
        vars(self).update(parts=tuple(parts), origins=())
        vars(self).update(
            axes=parts[0].axes,
            capacity=sum(p.capacity for p in parts),
            shards=parts[0].shards,
            origins=self.ancestors,
        )

    @property
    def sharded(self) -> tuple[DimLayout, ...]:
        return self.parts

    @property
    def length(self) -> int:
        return sum(p.length for p in self.parts)

    def rows(self) -> np.ndarray:
        each = [(first, part.rows()) for _, first, part in self.places()]
        return np.hstack([np.where(rows < 0, -1, first + rows) for first, rows in each])

    def runs(self) -> list[list[Run]]:
        each = [
            [[(row + r, first + f, count) for r, f, count in own] for own in part.runs()]
            for row, first, part in self.places()
        ]
        return [list(itertools.chain(*own)) for own in zip(*each)]

    @property
    def most_runs(self) -> int:
        return sum(part.most_runs for part in self.parts)

    def same_boundaries(self, other: DimLayout) -> bool:
        return self.declared() == other.declared()

    def declared(self) -> Self:
        return self._replace(parts=tuple(p.declared() for p in self.parts), origins=())

    def places(self) -> Iterator[tuple[int, int, DimLayout]]:
        """Each part, after its first row in a block and its first global row."""
        row = first = 0
        for part in self.parts:
            yield row, first, part
            row, first = row + part.capacity, first + part.length

    def part(self, first: int, end: int) -> DimLayout | None:
        """The part that has just these global rows."""
        return next((p for _, at, p in self.places() if (at, at + p.length) == (first, end)), None)


def merge(parts: Sequence[Part]) -> DimLayout | None:
    """The layout of the dim that flattening each block of ``parts`` gives."""
    flat: list[Part] = []
    for length, layout in parts:
        for n, p in layout.parts if isinstance(layout, Merged) else [(length, layout)]:
            if p is None and flat and flat[-1][1] is None:
                flat[-1] = (flat[-1][0] * n, None)
            elif p is not None or n != 1:
                flat.append((n, p))
    split = [p for _, p in flat if p]
    if not split or len(flat) == 1:
        return split[0] if split else None
    lead = flat[0][1]
    if isinstance(lead, Partition) and len(split) == 1 and not lead.is_dynamic:
        inner = flat[1][0]
        return lead.derive([s * inner for s in lead.sizes], lead.capacity * inner)
    return Merged(flat)
