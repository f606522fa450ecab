"""The window exchange: each shard names the global rows that it needs, and gets them.

The request becomes a static schedule of ``ppermute``s. For rows split as (5, 3), this gives each
shard a halo of one row::

    windows, layout = fetch(padded, layout, 0, Window(((-1, 6), (4, 9)), width=7))
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.exchange.bits import through_key_data
from jshard.exchange.delivery import Delivery
from jshard.exchange.local import on_shards
from jshard.exchange.reorder import reorder
from jshard.exchange.scope import remember, spare_axes
from jshard.layout import DimLayout, Layout, Partition, schedule
from jshard.layout.partition import Run

# A static schedule has a round for each run of a block, and its code grows with them.
MOST_RUNS = 16

RunsByShard = Sequence[Sequence[Run]]


class Window(NamedTuple):
    """Shard ``i`` needs the global rows ``intervals[i]``, as ``[lo, hi)``, in ``width`` rows.

    Row 0 of its block stands for global row ``starts[i]``, which is ``lo`` by default. An interval
    may reach past either end of the dim, where a ``periodic`` window wraps.
    """

    intervals: tuple[tuple[int, int], ...]
    width: int
    periodic: bool = False
    starts: tuple[int, ...] | None = None

    def wanted(self, length: int) -> list[list[Run]]:
        """Each shard's runs of rows, for a dim of ``length`` rows."""
        starts = self.starts or [lo for lo, _ in self.intervals]
        each = [(lo - start, lo, hi - lo) for start, (lo, hi) in zip(starts, self.intervals)]
        return [schedule.wrapped(run, length) if self.periodic else [run] for run in each]

    def partition(self, axes: Sequence[str]) -> Partition:
        """Describes the fetched blocks, all of whose rows count as true rows."""
        return Partition(axes, (self.width,) * len(self.intervals))


def fetch(
    padded: jax.Array, layout: Layout, dim: int, window: Window, fill: Any = 0
) -> tuple[jax.Array, Layout]:
    """Gives each shard its window of ``dim``, with ``fill`` wherever there is no true row.

    Returns the padded array of the windows, and its layout. Fetch one dim after another to get
    corners. The padding of other dims is passed along as it is. Fetching the same window of the
    same array again, as a backward pass does, costs nothing.
    """
    held = layout.sharded[dim]
    out = layout.with_partitions({dim: window.partition(held.axes)})
    key = (layout.declared(), dim, window, fill)
    fetched = lambda: _fetched(padded, *key, spare_axes())
    return remember((id(padded), key), fetched, padded), out


@functools.partial(jax.jit, static_argnums=range(1, 6))
def _fetched(
    padded: jax.Array, layout: Layout, dim: int, window: Window, fill: Any, _: frozenset[str]
) -> jax.Array:
    """A function of its own, so that the layers of a net share one trace and one lowering."""
    held = layout.sharded[dim]
    out = layout.with_partitions({dim: window.partition(held.axes)})
    return _exchange(padded, layout, dim, window.wanted(held.length), out, fill)


def fold(
    windows: jax.Array, layout: Layout, dim: int, window: Window, owners: Partition
) -> tuple[jax.Array, Layout]:
    """The transpose of `fetch`: adds each row of the windows to the row of ``owners`` it is."""
    plan = [c.reversed() for c in schedule.copies(owners, window.wanted(owners.length))]
    out = layout.with_partitions({dim: owners})

    def local(block: jax.Array) -> jax.Array:
        return Delivery(dim, owners.capacity, owners.axes, add=True).run(block, plan)

    return on_shards(local, [layout], out)(windows), out


def repartition(padded: jax.Array, layout: Layout, dim: int, new: DimLayout) -> jax.Array:
    """Moves the rows of ``dim`` that change owner under ``new``, which may use other mesh axes."""
    return _exchange(padded, layout, dim, new.runs(), layout.with_partitions({dim: new}), 0)


def _exchange(
    padded: jax.Array, layout: Layout, dim: int, wanted: RunsByShard, out: Layout, fill: Any
) -> jax.Array:
    def local(block: jax.Array) -> jax.Array:
        return assemble([(block, layout.sharded[dim], wanted)], dim, out.sharded[dim], fill)

    return on_shards(local, [layout], out)(padded)


@through_key_data
def assemble(
    sources: Sequence[tuple[jax.Array, DimLayout, RunsByShard]],
    dim: int,
    new: Partition,
    fill: Any = 0,
) -> jax.Array:
    """Inside `on_shards`: a block of ``new`` from rows of several arrays, and ``fill`` elsewhere.

    A source is a block, its partition, and the runs of its rows that each shard of ``new`` wants.
    """
    result: Any = None
    # The first source is written in one pass and the others in place, so the largest leads.
    for block, held, wanted in sorted(sources, key=lambda source: -source[0].shape[dim]):
        copies = schedule.copies(held, wanted)
        mesh = jax.sharding.get_abstract_mesh()
        axes, plan = schedule.across_axes(copies, held.axes, new.axes, mesh.shape)
        result = Delivery(dim, new.capacity, axes, fill, into=result).run(block, plan)
    return result


@through_key_data
def pieced(
    sources: Sequence[tuple[jax.Array, DimLayout, Sequence[Run]]],
    dim: int,
    new: Partition,
    fill: Any = 0,
) -> jax.Array:
    """Like `assemble`, for sources in any static layout. Each has its pieces of the whole result,
    as (the first row in ``new``, the first row in the source, the length)."""
    few = [(x, held, _placed(new, own)) for x, held, own in sources if held.most_runs <= MOST_RUNS]
    first = sources[0][0]
    shape = [new.capacity if d == dim else n for d, n in enumerate(first.shape)]
    result = assemble(few, dim, new, fill) if few else jnp.full(shape, fill, first.dtype)
    for block, held, pieces in sources:
        for piece in pieces if held.most_runs > MOST_RUNS else ():
            # NumPy's integers, which `jnp.pad` gives, would make the rows' numbers 64 bits wide.
            start, low, count = map(int, piece)
            result = reorder(block, dim, held, new, low - start, result, within=(low, low + count))
    return result


def moved(
    block: jax.Array, dim: int, old: DimLayout, new: Partition, shift: int = 0, fill: Any = 0
) -> jax.Array:
    """Inside `on_shards`: the block of ``new``, whose row ``r`` is row ``r + shift`` of ``old``."""
    return pieced([(block, old, [(-shift, 0, old.length)])], dim, new, fill)


def _placed(new: Partition, pieces: Sequence[Run]) -> RunsByShard:
    def within(lo: int, hi: int, start: int, first: int, count: int) -> Run:
        skipped = max(lo - start, 0)
        return start + skipped - lo, first + skipped, max(min(hi - start, count) - skipped, 0)

    return [[within(lo, hi, *piece) for piece in pieces] for lo, hi in new.intervals]
