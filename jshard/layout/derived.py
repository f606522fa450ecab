"""The boundaries of a dim whose rows an operation changes. They leave rows where they are.

For ``x[1:]``, each boundary lies one row earlier:

>>> from jshard.layout.derived import mapped
>>> mapped(jshard.Partition("x", (5, 0, 9, 3)), 16, lambda row: row - 1).sizes
(4, 0, 9, 3)
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from jshard.layout.partition import DimLayout, Partition, balanced_sizes

# `spread` gives a shard's rows to this many devices at most, since each takes a round of messages.
_MOST_RECEIVERS = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def mapped(old: Partition, length: int, place: Callable[[int], int]) -> Partition:
    """A partition of ``length`` rows in which the boundary before old row ``r`` is ``place(r)``.

    Rows that are new at either end join the first or the last shard that has any.
    """
    inner = [
        0 if b == 0 else length if b == old.length else min(max(place(b), 0), length)
        for b in old.bounds[1:-1]
    ]
    return old.derive([hi - lo for lo, hi in itertools.pairwise([0, *inner, length])])


def largest_shift(p: Partition, q: Partition) -> int:
    """The most rows by which a boundary of ``p`` lies from that of ``q``."""
    return max(abs(a - b) for a, b in zip(p.offsets, q.offsets))


def cut_capacity(origin: Partition, shards: int) -> float:
    """The capacity that ``origin`` would have, if further mesh axes cut it into so many shards."""
    return origin.capacity * min(origin.shards / shards, 1)


def is_crowded(p: DimLayout, slack: int = 8) -> bool:
    """Whether an operation has left rows on few of the shards, as a slice does. A block may
    have ``slack`` rows too many."""
    if not isinstance(p, Partition) or p.is_dynamic or any(o.is_dynamic for o in p.origins):
        return False
    return p.derived and p.capacity > 1.5 * fair_capacity(p) + slack


def fair_capacity(p: DimLayout) -> float:
    """The capacity that a static layout would have, were it as lopsided as its origins."""
    fullest = (cut_capacity(o, p.shards) / max(o.length, 1) for o in p.origins if not o.is_dynamic)
    return p.length * max([1 / p.shards, *fullest])


def spread(p: Partition) -> Partition:
    """A crowded partition, balanced over the shards that have its rows and those near them."""
    used = min(ceil_div(p.length, ceil_div(p.capacity, _MOST_RECEIVERS)), p.shards)
    first = min(next(i for i, size in enumerate(p.sizes) if size), p.shards - used)
    after = p.shards - used - first
    return p.derive([*[0] * first, *balanced_sizes(p.length, used), *[0] * after])


def on_fullest_shard(old: Partition, length: int) -> Partition:
    """A partition of ``length`` rows that all lie on the shard with most of the old ones."""
    owner = old.sizes.index(max(old.sizes))
    return old.derive([length * (shard == owner) for shard in range(old.shards)])


def settled(
    length: int, parents: Sequence[Partition], *choices: Partition, growth: int = 1
) -> Partition:
    """The partition for ``length`` rows that came from ``parents``, on the first one's mesh axes.

    A declared ancestor of that length wins, since the rows are then most likely on their way back
    to it, as in the gradient of a slice. Next is the first choice that does not pile rows on one
    device, given that each becomes ``growth`` rows, and last a balanced one.
    """
    first = parents[0]
    origins = first.descending_from(*parents).origins
    declared = [
        o for o in origins if not o.is_dynamic and (o.axes, o.length) == (first.axes, length)
    ]
    fair = max(ceil_div(length, first.shards), *(p.capacity * growth for p in parents))
    if first.derived and not first.is_dynamic and first.length in first.sizes:
        # A slice within one shard stays there for as long as it is no larger than that shard.
        fair = max(fair, min(o.capacity for o in origins))
    # A few more rows, as of a halo, are no pile unless they are several times a fair share.
    with_halo = 8 + max(p.capacity * growth for p in parents)
    most = max(1.4 * fair, min(with_halo, 2 * fair + 1))
    even = [p for p in choices if p.capacity <= most]
    return [*declared, *even, first.balanced(length)][0].descending_from(*parents)


def end_to_end(lengths: Sequence[int], parts: Sequence[Partition | None]) -> Partition:
    """The partition of pieces laid end to end, of which those with ``None`` are not split."""
    total, starts = sum(lengths), list(itertools.accumulate(lengths, initial=0))
    split = [(p, start) for p, start in zip(parts, starts) if p]
    largest, start = max(split, key=lambda piece: piece[0].length)
    choices = [mapped(largest, total, lambda row: row + start)]
    if all(p.axes == largest.axes for p, _ in split):
        held = [(i, s + p.bounds[i + 1]) for p, s in split for i, n in enumerate(p.sizes) if n]
        if held and held == sorted(held):
            ends = dict(held) | {held[-1][0]: total}
            bounds = itertools.accumulate((ends.get(i, 0) for i in range(largest.shards)), max)
            choices.insert(0, largest.derive([b - a for a, b in itertools.pairwise([0, *bounds])]))
    return settled(total, [largest, *(p for p, _ in split)], *choices)
