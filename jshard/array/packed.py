"""The form in which a ``ShardArray`` enters and leaves a compiled program.

A ``ShardArray`` is a pytree leaf, so that no user's code can reach its padding. XLA needs the
padded array itself, so `jshard.jit` hands ``jax.jit`` a `Packed`, which is a pytree around it.

>>> from jshard.array.packed import Packed
>>> x = jshard.shard(np.ones(17), rows)
>>> packed = Packed(x.padded, x.layout)
>>> packed.shape, [leaf.shape for leaf in jax.tree.leaves(packed)]
((17,), [(20,)])
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import Mesh

from jshard.layout import Layout, Partition
from jshard.layout.symbols import Length, symbol


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A padded array, its layout, and the `jshard.exchange.route.Route` of an index array."""

    padded: Any
    layout: Layout = dataclasses.field(metadata={"static": True})
    route: Any = None

    @property
    def shape(self) -> tuple[Length, ...]:
        """The shape that a traced function sees: symbolic where the sizes are run-time data."""
        dims = zip(self.padded.shape, self.layout.partitions)
        return tuple(n if p is None else symbol(p.name) if p.name else p.length for n, p in dims)

    @property
    def named(self) -> dict[str, Partition]:
        """The partitions with run-time sizes that the array or its route has, by name."""
        partitions = [
            *self.layout.sharded.values(),
            *([self.route.plan.into] if self.route else ()),
        ]
        return {p.name: p for p in partitions if p.name}


def on_mesh(tree: Any, mesh: Mesh) -> Any:
    """``tree`` with another mesh in its layouts. Its arrays stay as they are."""

    def moved(x: Any) -> Any:
        if not isinstance(x, Packed):
            return x
        layout = Layout(mesh, x.layout.partitions, x.layout.partial)
        return Packed(x.padded, layout, on_mesh(x.route, mesh))

    return jax.tree.map(moved, tree, is_leaf=lambda x: isinstance(x, Packed))


@functools.lru_cache(maxsize=4096)
def interned(layout: Layout) -> Layout:
    """One object for all equal layouts, which each call of ``jax.jit`` compares by identity."""
    return layout
