"""Names an operation's dims with factors, and decides which mesh axes split each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jshard.array.alignment import Factor
from jshard.exchange.regroup import subdivided
from jshard.layout import Merged, Partition
from jshard.layout.symbols import is_symbolic
from jshard.rules.op import Op
from jshard.rules.value import Value

Names = Sequence[Factor | None]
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
      movable: whether mesh axes may go to a dim that no operand has split.
    """

    operands: Sequence[Names]
    results: Sequence[Names]
    whole: Collection[Factor] = ()
    ring: Collection[Factor] = ()
    links: Sequence[Link] = ()
    movable: bool = True

    def __post_init__(self) -> None:
        self.kept = {f for names in self.results for f in names if f is not None}
        self.linked = {f: link for link in self.links for f in (*link.sources, link.target)}

    def is_reduced(self, factor: Factor) -> bool:
        """Whether the results combine all the rows of ``factor``."""
        source = factor in self.linked and factor != self.linked[factor].target
        return not (factor in self.kept or source or factor in self.ring)

    def group(self, factor: Factor) -> Any:
        """Factors of one group may use the same mesh axes."""
        if factor in self.linked:
            return self.linked[factor].target
        return ("ring",) if factor in self.ring else factor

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


def place(
    op: Op, operands: Sequence[Value], factors: Factors, lenient: bool = False
) -> tuple[Split, Split]:
    """The partition of each factor while the operation runs, and then in its results.

    They differ where mesh axes have to leave a factor that is needed whole.
    """
    split = op.align(operands, factors.operands, lenient)
    if not split:
        return split, split
    lengths = {f: n for x, names in zip(operands, factors.operands) for f, n in zip(names, x.shape)}
    while contenders := _contenders(split, factors):
        _settle(split, contenders, operands, factors, lengths)
    home = factors.follow_links(split)
    if not any(f in split for f in factors.whole):
        return home, home
    for factor in [f for f in split if f in factors.whole]:
        _hand_over(split, [factor], factors, lengths, least=2)
        split.pop(factor, None)
    return factors.follow_links(split), home


def _contenders(split: Split, factors: Factors) -> list[Factor]:
    """The factors that want one mesh axis, if any are of different groups."""
    for axis in dict.fromkeys(a for p in split.values() for a in p.axes):
        users = [f for f, p in split.items() if axis in p.axes]
        if len({factors.group(f) for f in users}) > 1:
            return users
    return []


def _settle(
    split: Split,
    contenders: Sequence[Factor],
    operands: Sequence[Value],
    factors: Factors,
    lengths: dict[Any, Any],
) -> None:
    """Leaves a contested mesh axis to the factor for which the least is gathered."""

    def gathered(keeper: Factor) -> int:
        total = 0
        for x, names in zip(operands, factors.operands):
            holds = any(names[d] in contenders and x.shape[d] != 1 for d in x.layout.sharded)
            if holds and factors.group(keeper) not in map(factors.group, names):
                total += math.prod(x.layout.padded_shape(x.shape))
        return total

    # Were a reduced factor to win, the results would be whole: a gather in all but name.
    candidates = [f for f in contenders if not factors.is_reduced(f)] or contenders
    keeper = min(candidates, key=lambda f: (gathered(f), _largest_share(split[f])))
    if gathered(keeper) and _hand_over(split, contenders, factors, lengths, split[keeper].shards):
        return
    for factor in contenders:
        if factors.group(factor) != factors.group(keeper):
            del split[factor]


def _largest_share(partition: Partition) -> float:
    if partition.is_dynamic:
        return 1 / partition.shards
    return partition.capacity / max(partition.length, 1)


def _hand_over(
    split: Split, givers: Sequence[Factor], factors: Factors, lengths: dict[Any, Any], least: int
) -> bool:
    """Moves the mesh axes of ``givers`` to a factor with ``least`` rows a shard, if any."""
    holders = [names for names in factors.operands if any(f in names for f in givers)]
    given = split[givers[0]]

    def room(factor: Any) -> int:
        own = split.get(factor)
        shared = all(factor in names for names in [*holders, *factors.results])
        busy = factor is None or factor in givers or factor in factors.whole
        if busy or not shared or isinstance(own, Merged) or is_symbolic(lengths[factor]):
            return 0
        return lengths[factor] if own is None else max(own.sizes)

    taker = max(lengths, key=room)
    alike = all(split[f].axes == given.axes for f in givers)
    if not factors.movable or not alike or room(taker) < least:
        return False
    own = split.get(taker)
    fine = subdivided(own, lengths[taker], given.axes, given.shards)
    for factor in givers:
        del split[factor]
    split[taker] = fine.descending_from(given)
    return True
