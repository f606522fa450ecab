"""A dim that a reshape or a join made from several, left where its rows already were."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jshard.layout import symbols
from jshard.layout.partition import Partition

# One of the dims that were merged: its logical length, and its partition if it has one.
Part = tuple[Any, Partition | None]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Merged(Partition):
    """The partition of a dim whose shards hold interleaved rows.

    Each block is the flattened block of ``parts``, so its padding lies between true rows. It
    exists only inside a program: no ``ShardArray`` has one.
    """

    parts: tuple[Part, ...]

    def __init__(self, parts: Sequence[Part]) -> None:
        split = [p for _, p in parts if p]
        whole = math.prod(n for n, p in parts if not p)
        name = next((p.name for p in split if p.is_dynamic), None)
        blocks = () if name else itertools.product(*(p.sizes for p in split))
        vars(self).update(
            parts=tuple(parts),
            axes=tuple(a for p in split for a in p.axes),
            _sizes=None if name else tuple(whole * math.prod(b) for b in blocks),
            capacity=whole * math.prod(p.capacity for p in split),
            shards=math.prod(p.shards for p in split),
            name=name,
            origins=split[0].descending_from(*split).origins,
        )

    @property
    def block(self) -> tuple[int, ...]:
        """The shape that one shard's rows had before the merge."""
        return tuple(p.capacity if p else n for n, p in self.parts)

    def balanced(self, length: int | None = None) -> Partition:
        if length is not None or not self.is_dynamic:
            return super().balanced(length)
        name = symbols.formula(math.prod(n for n, _ in self.parts))
        return Partition.dynamic(self.axes, self.shards, name, self.capacity).descending_from(self)

    def same_boundaries(self, other: Partition) -> bool:
        return isinstance(other, Merged) and self.declared() == other.declared()

    def declared(self) -> Merged:
        parts = tuple((n, p and p.declared()) for n, p in self.parts)
        return self._replace(parts=parts, origins=())


class Joined(Merged):
    """The partition of ``parts`` laid end to end. Each block is their blocks, one after another."""

    def __init__(self, parts: Sequence[Partition]) -> None:
        sizes = map(sum, zip(*(p.sizes for p in parts)))
        alike = Partition(parts[0].axes, sizes, sum(p.capacity for p in parts))
        vars(self).update(
            vars(alike.descending_from(*parts)), parts=tuple((p.length, p) for p in parts)
        )

    def places(self) -> Iterator[tuple[int, int, Partition]]:
        """Each part, after its first row in a block and its first global row."""
        row = first = 0
        for length, part in self.parts:
            assert part
            yield row, first, part
            row, first = row + part.capacity, first + length

    def part(self, first: int, end: int) -> Partition | None:
        """The part that has just these global rows."""
        return next((p for _, at, p in self.places() if (at, at + p.length) == (first, end)), None)


def merge(parts: Sequence[Part]) -> Partition | None:
    """The partition of the dim that flattening each block of ``parts`` gives."""
    flat: list[Part] = []
    for length, partition in parts:
        for n, p in partition.parts if type(partition) is Merged else [(length, partition)]:
            if p is None and flat and flat[-1][1] is None:
                flat[-1] = (flat[-1][0] * n, None)
            elif p is not None or n != 1:
                flat.append((n, p))
    split = [p for _, p in flat if p]
    if not split or len(flat) == 1:
        return split[0] if split else None
    lead = flat[0][1]
    if lead and len(split) == 1 and not (lead.is_dynamic or isinstance(lead, Joined)):
        inner = flat[1][0]
        return lead.derive([s * inner for s in lead.sizes], lead.capacity * inner)
    return Merged(flat)


def runs(partition: Partition) -> list[list[tuple[int, int, int]]]:
    """Each shard's stretches of consecutive rows, as (row in the block, global row, count).

    A merged partition may have one sharded part at most.
    """
    if not isinstance(partition, Merged):
        return [[(0, lo, hi - lo)] for lo, hi in partition.intervals]
    if isinstance(partition, Joined):
        each = [
            [(row, first + lo, hi - lo) for lo, hi in part.intervals]
            for row, first, part in partition.places()
        ]
        return list(map(list, zip(*each)))
    outer, part, inner = around_split(partition)
    return [
        [
            (b * part.capacity * inner, (b * part.length + lo) * inner, (hi - lo) * inner)
            for b in range(outer)
        ]
        for lo, hi in part.intervals
    ]


def around_split(partition: Merged) -> tuple[int, Partition, int]:
    """The first sharded part, between the products of the lengths before and after it."""
    at, part = next((i, p) for i, (_, p) in enumerate(partition.parts) if p)
    lengths = [n for n, _ in partition.parts]
    return math.prod(lengths[:at]), part, math.prod(lengths[at + 1 :])
