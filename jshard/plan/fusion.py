"""Keeps XLA's CPU compiler from computing a chain of pointwise steps again for each user.

In a net of layers ``h = h + f(h)``, the chain of sums runs through all layers, and so does that of
the gradient. A mask or a halo makes each link look cheap to that compiler, which then copies
the chain up to that link into every user. Time and memory grow with the square of the depth, and
no two layers share a kernel. So the terms of such a sum are masked in place of the sum, which XLA
then stores, and any other chain is stored once it reads many arrays. The GPU compiler weighs the
cost itself, and needs neither.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from jshard.layout import Layout
from jshard.ops.platforms import mesh_platform
from jshard.plan.graph import LARGE, Value

# A padded array: a value in a layout that has no derived marks.
ArrayKey = tuple[Value, Layout]

# No activation or norm reads more arrays of its own size than this, in either pass.
_MOST_READS = 4


class Chains:
    """Follows the pointwise steps of a schedule, in their order.

    ``read`` lists the arrays that all steps read, each as often as it is read.
    """

    def __init__(self, read: Collection[ArrayKey]) -> None:
        self._readers = collections.Counter(read)
        # For each pointwise result, the arrays of its size that it is computed from and that are
        # sure to be in memory: arguments, the results of products, and what ends a chain.
        self._sources: dict[ArrayKey, set[ArrayKey]] = {}

    def is_shared(self, key: ArrayKey) -> bool:
        """Whether an array is large and sharded over CPUs, and several steps read it."""
        value, layout = key
        large = self._readers[key] > 1 and bool(layout.sharded) and value.size >= LARGE
        return large and mesh_platform(layout.mesh) == "cpu"

    def ends_at(self, key: ArrayKey, operands: Sequence[ArrayKey]) -> bool:
        """Takes note of a pointwise result, and says whether it is to be stored."""
        full = (x for x in operands if x[0].size == key[0].size)
        stored = lambda x: {x} if not x[0].node or x[0].node.terms > 1 else set()
        sources = set().union(*(self._sources.get(x, stored(x)) for x in full))
        if len(sources) > _MOST_READS and self.is_shared(key):
            self._sources[key] = {key}
            return True
        self._sources[key] = sources
        return False
