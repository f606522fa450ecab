"""Says which queries and which keys a device holds at each step.

The mesh axes that split the keys are of two kinds. Those that split the queries too form a ring,
round which the key blocks travel. Over the others the keys stay put and the results are merged.

With the queries split over "x" and the keys over ("x", "y"), the ring is "x", and an all-reduce
over "y" merges the results.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import all_offsets, all_sizes, shard_index
from jshard.exchange.ring import trade_tails
from jshard.layout import Partition
from jshard.ops.attention.operands import Dim, Index, dims_of
from jshard.ops.derivatives import Arrays


class Division(NamedTuple):
    """How the work is split.

    Attributes:
      partitions: the partition of each sharded dim.
      sharded: each array's sharded dims.
      halo: if given, shard `i` holds the keys `halo[i]`, as `[lo, hi)`, and needs no others.
      folded: whether each shard trades the second half of its rows with the shard at the other
        end of the ring. Under a causal mask all devices then have as much to do at every step.
    """

    partitions: Mapping[Dim, Partition]
    sharded: Mapping[str, frozenset[Dim]]
    halo: tuple[tuple[int, int], ...] | None
    folded: bool

    def axes(self, *dims: Dim) -> tuple[str, ...]:
        return tuple(a for dim in dims if dim in self.partitions for a in self.partitions[dim].axes)

    @property
    def ring(self) -> tuple[str, ...]:
        return () if self.halo else tuple(a for a in self.axes("s") if a in self.axes("t"))

    def axes_to_sum(self, name: str) -> tuple[str, ...]:
        """The mesh axes over which the devices hold different terms of the result `name`."""
        own = self.axes(*self.sharded[name])
        return tuple(a for a in dict.fromkeys(self.axes(*self.partitions)) if a not in own)

    def length(self, dim: Dim, capacity: int) -> Index:
        """The logical length of a sequence."""
        partition = self.partitions.get(dim)
        return all_sizes(partition).sum(dtype=np.int32) if partition else capacity

    def rows(self, dim: Dim, capacity: int, step: Index, half: Index) -> tuple[Index, Index]:
        """The offset and the size of the block, or `half`, that is here after `step` rotations."""
        partition = self.partitions.get(dim)
        if partition is None:
            return 0, capacity
        offsets: jax.Array | np.ndarray
        sizes: jax.Array | np.ndarray
        if self.halo and dim == "s":
            offsets, ends = np.asarray(self.halo, np.int32).T
            sizes = ends - offsets
        else:
            offsets, sizes = all_offsets(partition), all_sizes(partition)
        at = {axis: shard_index([axis]) for axis in partition.axes}
        if self.ring:
            count = lax.axis_size(self.ring)
            owner = (shard_index(self.ring) - step) % count
            if self.folded:
                owner = jnp.where(half == 0, owner, count - 1 - owner)
            at |= zip(self.ring, jnp.unravel_index(owner, [lax.axis_size(a) for a in self.ring]))
        shape = [lax.axis_size(axis) for axis in partition.axes]
        offset, size = (jnp.asarray(x).reshape(shape)[*at.values()] for x in (offsets, sizes))
        if self.folded:
            return offset + half * capacity, jnp.clip(size - half * capacity, 0, capacity)
        return offset, size

    def trade_halves(self, arrays: Arrays) -> Arrays:
        """Folds the blocks, or unfolds them again."""
        if not self.folded:
            return arrays

        def trade(name: str, x: jax.Array) -> jax.Array:
            for dim in self.sharded[name] & {"t", "s"}:
                axis = dims_of(name, x.ndim).index(dim)
                x = trade_tails(x, axis, x.shape[axis] // 2, self.ring)
            return x

        return {name: trade(name, x) for name, x in arrays.items()}
