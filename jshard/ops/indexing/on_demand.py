"""Gathers and scatters by asking for remote rows at run time. This runs inside `on_shards`.

A gather reads its own rows first. It then fetches the others, at most a block of them in each pass,
and fills in the values that they serve. `jshard.exchange.demand` sends the messages.

What travels is a *cell*: one place along some indexed dims, and all of the others. For ``x[i]``
that is a row. For a few points ``x[i, j]`` it is one element.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.demand import NO_ROW, Demand, Requests, holders
from jshard.exchange.reduce import from_owner
from jshard.exchange.scope import remember
from jshard.layout.layout import shard_count
from jshard.ops.indexing.combiner import Combiner, Stamped, unwritten
from jshard.ops.indexing.points import Coordinates, Points
from jshard.ops.indexing.ring import Strategy


def exchange_of(points: Points) -> tuple[list[int], Demand] | None:
    """The dims along which a cell is one place, and the exchange of such cells.

    There is none if the ring splits only a part of a dim.
    """
    mesh, block = points.operand.mesh, points.operand.block_shape(points.access.shape)
    dims = [d for d, p in points.split.items() if set(p.axes) & set(points.ring)]
    axes = tuple(a for d in dims for a in points.split[d].axes)
    if any(mesh.shape[a] > 1 and a not in points.ring for a in axes):
        return None
    finer, count = [*dims, *(d for d in points.collapsed if d not in points.split)], math.prod
    # Each chunk might ask for the same long rows again.
    least = count(points.shape) * (1 if points.chunk else 4)
    if least < count(block[d] for d in finer) < NO_ROW // (mesh.size + 1):
        dims = finer
    return dims, Demand(
        axes, shard_count(mesh, axes), count(block[d] for d in dims), count(points.shape)
    )


@dataclasses.dataclass(frozen=True)
class OnDemand(Strategy):
    """Asks for the cells that the points name.

    ``made`` is the exchange of a route that the program made. Such a route knows the rows of the
    whole block, and so does not serve a chunk.
    """

    made: Demand | None = None

    def gather(self, points: Points, block: jax.Array) -> jax.Array:
        dims, demand, slots, table = self._survey(points)
        local, held = points.in_box(points.box(), points.coordinates)
        cells = _as_cells(dims, block, min(dims))

        def visit(first: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
            ghosts = _as_block(dims, demand.fetch(cells, min(dims), table, first))
            found = points.read(ghosts, _among_ghosts(dims, local, places))
            return points.select(places >= 0, found, values)

        values = demand.in_passes(table, slots, visit, points.read(block, local))
        if points.apart:
            ours = points.all(mask for d, mask in held.items() if d not in dims)
            values = points.select(ours, values, jnp.zeros_like(values))
            return from_owner(values, True, points.apart)
        return values.astype(block.dtype)

    def scatter(
        self, points: Points, combiner: Combiner, target: Stamped, updates: Stamped
    ) -> Stamped:
        """Combines the updates of each remote cell here, so that the cell travels once."""
        dims, demand, slots, table = self._survey(points)
        local, _ = points.in_box(points.box(), points.coordinates)
        block = target.values
        width = demand.width(block.nbytes // math.prod(block.shape[d] for d in dims))

        def write(target: Stamped, at: Coordinates) -> Stamped:
            written = combiner.write(points, target, points.written(at), updates)
            return jax.tree.map(functools.partial(_as_cells, dims), written)

        def receive(cells: Stamped, rows: jax.Array, theirs: Stamped) -> Stamped:
            return combiner.merge(cells, 0, rows, theirs)

        def visit(first: jax.Array, places: jax.Array, cells: Stamped) -> Stamped:
            shape = (demand.room + width, *cells.values.shape[1:])
            empty = _as_block(dims, lax.full(shape, combiner.identity(block.dtype), block.dtype))
            ghosts = write(unwritten(points, empty), _among_ghosts(dims, local, places))
            return demand.send(ghosts, table, first, width, receive, cells)

        # Remote rows fall in this block's padding, or outside it.
        cells = demand.in_passes(table, slots, visit, write(target, local))
        return jax.tree.map(lambda x: _as_block(dims, x, [block.shape[d] for d in dims]), cells)

    def _survey(self, points: Points) -> tuple[list[int], Demand, jax.Array, Requests]:
        """The dims of a cell, the exchange, each point's slot in it, and its table."""
        if self.made and not points.chunk:
            ((slots, joined),), (dim,) = self.routes, points.split
            steps = self.made.shards - 1
            *parts, zero = jnp.split(joined, [steps, 2 * steps + 1, len(joined) - 1])
            return [dim], self.made, points.slots(dim, slots, zero[0]), Requests(*parts)
        exchange = exchange_of(points)
        assert exchange
        (dims, demand), at = exchange, points.coordinates

        def name_cells() -> jax.Array:
            owners = cells = jnp.zeros_like(at[dims[0]])
            for dim in dims:
                rows, count = at[dim], points.access.shape[dim]
                if partition := points.split.get(dim):
                    (shards, rows), count = holders(partition, rows), partition.capacity
                    owners = owners * partition.shards + shards
                cells = cells * count + rows
            return owners * demand.rows + cells

        _, held = points.in_box(points.box(), at)
        # Along its other dims a cell must be this block's. An empty dim has the coordinate -1.
        named = points.all(at[d] >= 0 if d in dims else mask for d, mask in held.items())
        remote = points.true & named & ~points.all(held.values())
        remote = remote if points.access.promised else remote & points.inside
        sharded = (*points.operand.sharded.values(), *points.values.sharded.values())
        axes = list(dict.fromkeys(a for p in sharded for a in p.axes))
        survey = functools.partial(demand.survey, remote, name_cells, axes)
        chunk = points.chunk
        slots, table = remember((chunk.request, chunk.dim), survey) if chunk else survey()
        return dims, demand, slots, table


def _among_ghosts(dims: list[int], local: Coordinates, places: jax.Array) -> Coordinates:
    return local | dict.fromkeys(dims, jnp.zeros_like(places)) | {dims[0]: places}


def _as_cells(dims: list[int], block: jax.Array, at: int = 0) -> jax.Array:
    """The block with ``dims`` merged into its dim ``at``."""
    end = at + len(dims)
    return lax.collapse(jnp.moveaxis(block, dims, range(at, end)), at, end)


def _as_block(dims: list[int], cells: jax.Array, lengths: list[int] | None = None) -> jax.Array:
    """The inverse of `_as_cells`. Ghosts lie along the first of the dims."""
    lengths = lengths or [len(cells)] + [1] * (len(dims) - 1)
    return jnp.moveaxis(cells.reshape(*lengths, *cells.shape[1:]), range(len(dims)), dims)
