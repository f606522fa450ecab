"""Names an operation's dims with factors, and decides which mesh axes split each.

A matrix product is ``Factors([["i", "k"], ["k", "j"]], [["i", "j"]])``. If one operand has ``i``
split over the axis "x" and the other has ``j`` split over it too, `divide` leaves it to one.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jshard.array.alignment import Factor, Operand
from jshard.exchange.regroup import subdivided
from jshard.layout import Compound, Layout, Partition
from jshard.layout.layout import shard_count
from jshard.layout.symbols import is_symbolic
from jshard.plan.graph import Preferences, Value

Names = Sequence[Factor | None]
# The partition of each factor that has one.
Split = dict[Factor, Partition]


class Link(NamedTuple):
    """A factor that has other rows than the operand factors it comes from.

    ``forward(*partitions)`` derives its partition from theirs, of which some may be ``None``.
    ``backward(i, partition)`` gives the partition in which an unsplit source ``i`` serves it best,
    or ``None`` to leave it whole.
    """

    sources: Sequence[Factor]
    target: Factor
    forward: Callable[..., Partition]
    backward: Callable[[int, Partition], Partition | None]


@dataclasses.dataclass
class Factors:
    """A factor for each dim of each operand and result; ``None`` for a dim that stays unsplit.

    A factor that no result has is reduced.

    Attributes:
      whole: factors that each device needs whole. Their mesh axes move to another dim, by
        all-to-all, or else they are gathered.
      ring: factors that may share mesh axes, because the kernel moves them itself.
      links: factors whose rows change.
      ordered: factors that need consecutive rows on each shard, as those of links do.
      movable: whether mesh axes may go to a dim that no operand has split.
    """

    operands: Sequence[Names]
    results: Sequence[Names]
    whole: Collection[Factor] = ()
    ring: Collection[Factor] = ()
    links: Sequence[Link] = ()
    ordered: Collection[Factor] = ()
    movable: bool = True

    def __post_init__(self) -> None:
        self.kept = {f for names in self.results for f in names if f is not None}
        self.linked = {f: link for link in self.links for f in (*link.sources, link.target)}

    def is_reduced(self, factor: Factor) -> bool:
        """Whether the results combine all the rows of ``factor``."""
        is_source = factor in self.linked and factor != self.linked[factor].target
        return not (factor in self.kept or is_source or factor in self.ring)

    def are_rivals(self, a: Factor, b: Factor) -> bool:
        """Whether two factors cannot use the same mesh axis."""
        if a in self.ring and b in self.ring:
            return a != b and any(a in n and b in n for n in (*self.operands, *self.results))
        return a != b and (a not in self.linked or self.linked[a] is not self.linked.get(b))

    def fits(self, split: Split, factor: Factor, axes: Collection[str]) -> bool:
        """Whether no rival of ``factor`` has any of the mesh ``axes``."""
        taken = (p.axes for f, p in split.items() if self.are_rivals(f, factor))
        return all(map(set(axes).isdisjoint, taken))

    def in_order(self, factor: Factor | None, partition: Partition) -> Partition:
        """``partition``, made of consecutive rows if ``factor`` needs that."""
        needed = factor in self.ordered or factor in self.linked
        return partition.balanced() if needed and isinstance(partition, Compound) else partition

    def describe(self, values: Sequence[Value], layouts: Sequence[Layout]) -> list[Operand]:
        """The operands in these layouts, as the alignment checker and `divide` read them."""
        described = []
        for i, (x, layout, names) in enumerate(zip(values, layouts, self.operands)):
            if merged := layout.compounds:
                ordered = {d: self.in_order(names[d], p) for d, p in merged.items()}
                layout = layout.with_partitions(ordered)
            described.append(Operand(x.label or f"operand {i}", x.shape, layout, names, x.serial))
        return described

    def preferred(self, preferences: Sequence[Preferences]) -> Split:
        """The partitions that the results' users would like, by factor."""
        found: Split = {}
        for names, own in zip(self.results, preferences):
            for dim, p in own.items():
                usable = not (
                    isinstance(p, Compound) and p.is_dynamic and names[dim] in self.ordered
                )
                if names[dim] is not None and usable:
                    found.setdefault(names[dim], self.in_order(names[dim], p))
        return found

    def follow_links(self, split: Split) -> Split:
        """``split`` with a partition for every end of each link that has one at any end."""
        split = dict(split)
        for link in self.links:
            sources = [split.get(f) for f in link.sources]
            if link.target not in split and any(sources):
                split[link.target] = link.forward(*sources)
            for i, factor in enumerate(link.sources):
                unplaced = link.target in split and factor not in split
                if unplaced and (partition := link.backward(i, split[link.target])):
                    split[factor] = partition
        return split


def divide(split: Split, operands: Sequence[Operand], factors: Factors) -> tuple[Split, Split]:
    """The partition of each factor while the operation runs, and then where its results belong.

    ``split`` is what the operands agree on. The two answers differ where mesh axes have to leave
    a factor that is needed whole.
    """
    split = dict(split)
    lengths = {f: n for x in operands for f, n in zip(x.factors, x.shape)}
    while contenders := _contenders(split, factors):
        _decide(split, contenders, operands, factors, lengths)
    for x in operands if factors.ring else ():
        _onto_ring(split, x, factors)
    restored = factors.follow_links(split)
    if not any(f in split for f in factors.whole):
        return restored, restored
    for factor in [f for f in split if f in factors.whole]:
        _hand_over(split, [factor], factors, lengths, least=2)
        split.pop(factor, None)
    return factors.follow_links(split), restored


def _contenders(split: Split, factors: Factors) -> list[Factor]:
    """The factors that want one mesh axis, if any two are rivals."""
    for axis in dict.fromkeys(a for p in split.values() for a in p.axes):
        users = [f for f, p in split.items() if axis in p.axes]
        if any(itertools.starmap(factors.are_rivals, itertools.combinations(users, 2))):
            return users
    return []


def _decide(
    split: Split,
    contenders: Sequence[Factor],
    operands: Sequence[Operand],
    factors: Factors,
    lengths: Mapping[Any, Any],
) -> None:
    """Leaves a contested mesh axis to the factor for which the least is gathered."""

    def displaced(keeper: Factor, gathered: bool = True) -> int:
        """The size of the operands that lose the axis; if ``gathered``, with no dim to take it."""
        total = 0
        for x in operands:
            assert x.layout
            held = [x.factors[d] for d in x.layout.sharded if x.shape[d] != 1]
            takers = [
                f
                for f, n in zip(x.factors, x.shape)
                if f is not None and not factors.are_rivals(f, keeper)
                if n != 1 or f not in factors.ring
            ]
            loses = any(f in contenders and factors.are_rivals(f, keeper) for f in held)
            if loses and not (gathered and takers):
                total += math.prod(x.layout.padded_shape(x.shape))
        return total

    def cost(f: Factor) -> tuple[Any, ...]:
        moved = displaced(f, gathered=False) if factors.ring else 0
        p = split[f]
        largest_share = 1 / p.shards if p.is_dynamic else p.capacity / max(p.length, 1)
        return not p.is_dynamic, displaced(f), moved, largest_share

    # A ring factor may share the axis with all the others, and to choose it would settle nothing.
    rivals = [f for f in contenders if any(factors.are_rivals(f, g) for g in contenders)]
    # Were a reduced factor to win, the results would be whole: a gather in all but name.
    keeper = min([f for f in rivals if not factors.is_reduced(f)] or rivals, key=cost)
    if displaced(keeper) and _hand_over(split, contenders, factors, lengths, split[keeper].shards):
        return
    for factor in contenders:
        if factors.are_rivals(factor, keeper):
            lost = split.pop(factor)
            rest = [a for a in lost.axes if a not in split[keeper].axes]
            if rest and factor in factors.ring and not is_symbolic(lengths[factor]):
                count = shard_count(operands[0].layout.mesh, rest)  # type: ignore[union-attr]
                split[factor] = subdivided(None, lengths[factor], rest, count).descending_from(lost)


def _can_take(split: Split, factor: Factor, length: Any) -> bool:
    return not (is_symbolic(length) or isinstance(split.get(factor), Compound))


def _hand_over(
    split: Split, givers: Sequence[Factor], factors: Factors, lengths: Mapping[Any, Any], least: int
) -> bool:
    """Moves the mesh axes of ``givers`` to a factor with ``least`` rows a shard, if any."""
    holders = [names for names in factors.operands if any(f in names for f in givers)]
    given = split[givers[0]]

    def room(factor: Any) -> int:
        shared = all(factor in names for names in [*holders, *factors.results])
        busy = factor is None or factor in givers or factor in factors.whole
        if busy or not shared or not _can_take(split, factor, lengths[factor]):
            return 0
        return max(split[factor].sizes) if factor in split else lengths[factor]

    taker = max(lengths, key=room)
    alike = all(split[f].axes == given.axes for f in givers)
    if not factors.movable or not alike or room(taker) < least:
        return False
    fine = subdivided(split.get(taker), lengths[taker], given.axes, given.shards)
    for factor in givers:
        del split[factor]
    # What is cut from this dim is judged by its own shards, and not by those of the giver.
    split[taker] = fine.descending_from(given, fine)
    return True


def _onto_ring(split: Split, x: Operand, factors: Factors) -> None:
    """Gives the mesh axes that an operand has lost to the longest of its ring factors."""
    assert x.layout
    for given in x.layout.sharded.values():
        kept = {a for f in x.factors if f in split for a in split[f].axes}
        lost = [a for a in given.axes if a not in kept]
        able = {
            f: n
            for f, n in zip(x.factors, x.shape)
            if f in factors.ring and _can_take(split, f, n) and factors.fits(split, f, lost)
            if f not in split or set(lost).isdisjoint(split[f].axes)
        }
        if lost and able:
            taker = max(able, key=able.__getitem__)
            fine = subdivided(split.get(taker), able[taker], lost, shard_count(x.layout.mesh, lost))
            split[taker] = fine.descending_from(given, fine)
