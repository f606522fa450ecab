"""The step of a gather or a scatter, once its layouts are settled.

An `Indexer` runs on each device in three phases, so that a loop over chunks of the indices can
repeat the middle one alone::

    state = indexer.begin(blocks)  # Fetches the ghost rows of a route.
    state = indexer.apply(state, blocks)  # For a gather, this gives the values.
    block = indexer.finish(state, blocks)  # Returns a scatter's ghost rows to their owners.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.local import counted_once, on_shards
from jshard.exchange.scope import remember, true_length
from jshard.layout import Layout
from jshard.layout.symbols import is_symbolic
from jshard.ops.indexing.combiner import FOLDS, Combiner, Stamped, unwritten
from jshard.ops.indexing.points import Chunk, Points
from jshard.ops.indexing.ring import Strategy
from jshard.plan.describe import Op
from jshard.plan.factors import Names
from jshard.plan.graph import Need, Placement, Step, Value
from jshard.plan.signatures import signature
from jshard.rules.history import is_plus_zero
from jshard.rules.indexing import strategy
from jshard.rules.indexing.provenance import Column
from jshard.rules.indexing.static_indices import StaticIndices
from jshard.rules.table import TileForm


def placement(
    op: Op,
    kind: str,
    points: Points,
    index: Layout,
    column: Column | None,
    static: StaticIndices | None,
) -> Placement:
    """Places a gather, whose ``kind`` is "read", or a scatter, for indices laid out as ``index``.

    The node's operands are the primitive's, and then the slots of the ``column``'s routes.
    """
    given = [points.operand, index, points.values][: 2 if kind == "read" else 3]
    result = points.values if kind == "read" else points.operand

    def step(operands: Sequence[Value]) -> Step:
        needs = list(map(Need, operands, given))
        if not any(layout.axes for layout in (*given, result)):
            return Step(needs, op.bind)
        own = column and column.with_slots(operands[len(given) :])
        find_column = lambda: own or (static.route(points, index) if static else None)
        chosen, routes = strategy.choose(op, points, kind, needs[1], find_column)
        tables = static.tables(index) if static else {}
        needs += [*tables.values(), *routes]
        indexer = Indexer(op, kind, points, chosen, tuple(tables), needs, result)
        return Step(needs, indexer, note=chosen.note)

    slots = len(column.provenance.sources) if column else 0
    return Placement([*given, *[index] * slots], [result], step)


@dataclasses.dataclass
class Indexer:
    """A function of the padded arrays of ``needs``, which gives one in the layout ``result``.

    The needs are the primitive's operands, then a table for each of the indices' ``columns`` that
    was computed while tracing, and last the slots and the table of each of the strategy's routes.
    """

    op: Op
    kind: str
    points: Points
    strategy: Strategy
    columns: tuple[int, ...]
    needs: Sequence[Need]
    result: Layout

    def __post_init__(self) -> None:
        points, self.reads = self.points, self.kind == "read"
        self._count = 2 if self.reads else 3
        signed = self.reads or not is_plus_zero(self.op.graph, self.needs[0].value)
        scatter = functools.partial(self.op.bind, indices_are_sorted=False, unique_indices=False)
        self._combiner = Combiner(self.kind, scatter, signed)
        # Along these axes the devices write their updates over the identity, and then all-reduce.
        meeting = points.copies if self.kind in FOLDS else ()
        self._reduced = [a for a in meeting if points.operand.partial.get(a) != self.kind]
        if type(self.strategy) is Strategy and self.op.params["unique_indices"]:
            self.points = dataclasses.replace(points, single=False)

    def __call__(self, *padded: jax.Array) -> jax.Array:
        def local(*blocks: jax.Array) -> jax.Array:
            return self.finish(self.apply(self.begin(blocks), blocks), blocks)

        # The layers of a net share one trace.
        layouts, access = tuple(need.layout.declared() for need in self.needs), self.points.access
        static = self.points.local_axes, self.strategy, self.columns, self._combiner.signed_zeros
        operation = self.op.name, signature(self.op.params)
        key = operation, access.shape, access.values, layouts, self.result, static
        return remember(key, lambda: jax.jit(on_shards(local, layouts, self.result)))(*padded)

    @property
    def request(self) -> Hashable:
        """What settles the remote rows that it asks for. A gather's gradient asks for the same."""
        points, access = self.points, self.points.access
        access = dataclasses.replace(access, drops=access.drops and not access.promised)
        layouts = points.operand.declared(), points.values.declared()
        return self.needs[1].value.origin, self.columns, repr(access), layouts

    def form(self) -> TileForm:
        """Names each dim of the needs and of the result by the dim of the values that it is."""
        access = self.points.access
        values = range(len(access.values))
        names: list[Names] = [(), access.index_dims, values]
        del names[self._count :]
        for x, _, _ in self.needs[self._count :]:
            # A route's table has one dim, and a column has length 1 where it repeats.
            per_index = x.ndim > 1 or len(names) < self._count + len(self.columns)
            dims = zip(access.index_dims if per_index else (), x.shape)
            names.append([v if n == access.values[v] else None for v, n in dims])
        return TileForm(names, values if self.reads else ())

    def _strategy(self, blocks: Sequence[jax.Array]) -> Strategy:
        arrays = blocks[self._count + len(self.columns) :]
        return dataclasses.replace(self.strategy, routes=list(zip(arrays[::2], arrays[1::2])))

    def begin(self, blocks: Sequence[jax.Array]) -> Stamped:
        """The block that a gather reads, or that a scatter writes into."""
        block, how = blocks[0], self._strategy(blocks)
        if self.reads:
            return Stamped(how.with_ghosts(self.points, block))
        fill = self._combiner.identity(block.dtype)
        block = lax.full_like(block, fill) if self._reduced else block
        return unwritten(self.points, how.with_room(block, fill))

    def apply(
        self, state: Stamped, blocks: Sequence[jax.Array], chunk: Chunk | None = None
    ) -> Stamped:
        """Reads or writes at the indices among ``blocks``, which may be those of one ``chunk``."""
        indices, how = list(jnp.unstack(blocks[1], axis=-1)), self._strategy(blocks)
        for column, table in zip(self.columns, blocks[self._count :]):
            indices[column] = jnp.broadcast_to(table, indices[column].shape)
        points = dataclasses.replace(self.points, chunk=chunk, indices=indices)
        if not self.reads:
            updates = Stamped(blocks[2], points.order() if points.single else None)
            return how.scatter(points, self._combiner, state, updates)
        values = how.gather(points, state.values)
        if points.access.drops:
            fill = lax.full_like(values, self.op.params["fill_value"])
            values = points.select(points.inside, values, counted_once(fill, self.result.partial))
        for length in filter(is_symbolic, (points.access.shape[d] for d in points.access.indexed)):
            # On one device, `take_along_axis` gives zeros for an empty dim, and all else raises.
            values = lax.select(true_length(length) > 0, values, jnp.zeros_like(values))
        return Stamped(values)

    def finish(self, state: Stamped, blocks: Sequence[jax.Array]) -> jax.Array:
        """This device's block of the result, which has the pending reductions of the operand."""
        if self.reads:
            return state.values
        own = self._strategy(blocks).returned(self.points, self._combiner, state)
        if not self._reduced:
            return own
        return FOLDS[self.kind](blocks[0], self._combiner.reduced(own, self._reduced))
