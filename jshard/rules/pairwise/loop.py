"""The loop over tiles. One side stays, and the other goes round the ring with its sums.

For ``jnp.exp(x @ y.T).sum(1)``, a device keeps its rows of ``x`` and of the result. As each block
of ``y`` arrives, it cuts both into tiles of a few hundred rows, and adds up each tile's sums.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask, local_rows, on_shards, rows_from, where_rows
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import Index, circulate_with_sums, repeat, trade_tails
from jshard.exchange.scope import remember
from jshard.layout import Layout, Partition
from jshard.layout.derived import ceil_div
from jshard.ops.platforms import mesh_platform
from jshard.ops.primitive import default_promotion
from jshard.plan.describe import Graph
from jshard.plan.graph import Need, Step, elements
from jshard.plan.signatures import signature
from jshard.rules.pairwise import tile as tiles
from jshard.rules.pairwise.accumulators import Accumulator, Exit, Search, State, Stored
from jshard.rules.pairwise.clamp import clamp_p
from jshard.rules.pairwise.region import Label, Recipe, Side, Term
from jshard.rules.pairwise.tile import Tile, Tiles, tile_max_p

# The elements of a tile's largest term. A CPU wants them in its cache, and a chip wants few turns.
_ELEMENTS = {"cpu": 2**20, "other": 2**24}
_LEAST_AREA, _MOST_AREA_ON_CPU = 64 * 64, 512 * 512
# With fewer rows in a block, evening out the work of a causal mask costs more than it gains.
_LEAST_ROWS_TO_BALANCE = 512
# Sparing the ring's last transfer takes a second copy of the tile's code, which is worth compiling
# if so many elements travel.
_LEAST_LOAD_TO_UNROLL = 2**16
# The second attempt finds the counts of the first, unless the compiler has made copies of the loop.
_MOST_ATTEMPTS = 8
# The attempts that are left, the counts of ties, and the results.
_Attempt = tuple[jax.Array, list[jax.Array], list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """A loop that gives the results of its ``exits``: reductions, or terms that must be stored.

    Attributes:
      sides: the partitions of the rows and the columns. If they share no mesh axis, nothing
        travels, and stored terms have both split.
      anchor: the side that is split in stored terms, which have the other whole. It stays.
      leaves: the term of each array that the loop is called with.
      counts: the leaves that are counts of ties, each with the sum that checks it; see `ties`.
    """

    graph: Graph
    sides: tuple[Partition, ...]
    anchor: Side | None
    recipes: Mapping[Term, Recipe]
    leaves: Sequence[Term]
    exits: Sequence[Exit]
    counts: Mapping[Term, Accumulator]

    @property
    def ring(self) -> list[str]:
        return [axis for axis in self.sides[0].axes if axis in self.sides[1].axes]

    def has_whole_side(self, labels: Sequence[Label]) -> bool:
        return bool(self.ring) and all(side in labels for side in Side)

    def layout(self, labels: Sequence[Label]) -> Layout:
        """That of a leaf or a result."""
        stored = self.has_whole_side(labels)
        partitions = [
            (None if stored and k != self.anchor else self.sides[k]) if isinstance(k, Side) else k
            for k in labels
        ]
        return Layout(self.graph.mesh, partitions)

    @property
    def results(self) -> list[Layout]:
        return [self.layout(e.labels) for e in self.exits for _ in e.avals]

    def joined(self, other: TileLoop) -> TileLoop | None:
        """One loop in place of two, if their tiles have work in common."""
        if (
            [p.declared() for p in self.sides] != [p.declared() for p in other.sides]
            or len({self.anchor, other.anchor} - {None}) > 1
            or self.recipes.keys().isdisjoint(other.recipes)
        ):
            return None
        recipes = sorted({**self.recipes, **other.recipes}.items(), key=lambda r: r[0].value.serial)
        return dataclasses.replace(
            self,
            anchor=other.anchor if self.anchor is None else self.anchor,
            recipes=dict(recipes),
            leaves=[*self.leaves, *other.leaves],
            exits=[*self.exits, *other.exits],
            counts={**self.counts, **other.counts},
        )

    def sharing(self, ours: Step, theirs: Step) -> Step | None:
        both = self.joined(theirs.fn) if isinstance(theirs.fn, TileLoop) else None
        return both.step([*ours.needs, *theirs.needs]) if both else None

    def step(self, needs: Sequence[Need]) -> Step:
        # With no ring, the thin arrays take the mesh axes of a stored one, which the user chose.
        return Step(needs, self, share=self.sharing, may_gather=not self.ring)

    def __call__(self, *padded: jax.Array) -> list[jax.Array]:
        # The layers of a net share one trace.
        return remember(signature(self), lambda: jax.jit(lambda *xs: self._run(xs)))(*padded)

    def _run(self, padded: Sequence[jax.Array]) -> list[jax.Array]:
        arrays = dict(zip(self.leaves, padded))
        layouts = [self.layout(term.labels).declared() for term in arrays]
        results = [layout.declared() for layout in self.results]
        # Where a side is made from indices alone, no array brings its mesh axes.
        rows = [Layout(self.graph.mesh, [p.declared()]) for p in self.sides]
        numbers = [
            on_shards(functools.partial(_numbers, p), [], on)() for p, on in zip(self.sides, rows)
        ]

        def local(numbers: list[jax.Array], *blocks: jax.Array) -> list[jax.Array]:
            with default_promotion():
                return self._with_own_counts(dict(zip(arrays, blocks)), numbers)

        return on_shards(local, [rows, *layouts], results)(numbers, *arrays.values())

    def _with_own_counts(self, blocks: Tiles, numbers: list[jax.Array]) -> list[jax.Array]:
        """Runs the loop until the counts of ties that it reads are those that it finds."""
        if not self.counts:
            return _DeviceLoop(self, blocks).run(numbers)
        loop = dataclasses.replace(self, exits=[*self.counts.values(), *self.exits])
        axes = jax.sharding.get_abstract_mesh().manual_axes

        def attempt(state: _Attempt) -> _Attempt:
            left, counts, _ = state
            out = _DeviceLoop(loop, {**blocks, **dict(zip(self.counts, counts))}).run(numbers)
            differ = jnp.stack([(old != new).any() for old, new in zip(counts, out)]).any()
            left = jnp.where(all_reduce(differ, axes, "max"), left - 1, 0)
            return left, out[: len(counts)], out[len(counts) :]

        avals = [y for exit in self.exits for y in exit.avals]
        blank = [jnp.zeros(on.block_shape(y.shape), y.dtype) for on, y in zip(self.results, avals)]
        first = jnp.int32(_MOST_ATTEMPTS), [blocks[x] for x in self.counts], blank
        if mesh_platform(self.graph.mesh) == "cpu":
            return lax.while_loop(lambda state: state[0] > 0, attempt, first)[2]
        # A GPU would wait for the host to decide. Each turn settles one more count at least.
        return lax.fori_loop(0, len(self.counts) + 1, lambda _, state: attempt(state), first)[2]


def _numbers(partition: Partition) -> jax.Array:
    """The global index of each row of the block, and -1 in the padding."""
    return jnp.where(local_mask(partition), local_rows(partition), -1)


def _reads_apart(made: Recipe) -> bool:
    """Whether an operation reads its tile several times, or must find the ties of a search."""
    if made.op.primitive is clamp_p:
        return made.op.params["wanted"].places > 1
    return made.op.primitive is tile_max_p


class _DeviceLoop:
    """A `TileLoop` on one device's ``blocks``."""

    def __init__(self, loop: TileLoop, blocks: Tiles) -> None:
        self.loop, self.blocks, self.exits = loop, blocks, loop.exits
        self.roots = [term for exit in self.exits for term in exit.roots]
        self.moving = min((s for s in reversed(Side) if s != loop.anchor), key=self._load)
        self.on_cpu = mesh_platform(loop.graph.mesh) == "cpu"
        self.apart = {e.searched for e in self.exits if isinstance(e, Search) and e.wanted.places}
        self.apart |= {r.operands[0] for r in loop.recipes.values() if _reads_apart(r)}
        capacities = [p.capacity for p in loop.sides]
        worth_it = math.prod(capacities) >= _LEAST_AREA
        self.assumed = tiles.best_mask(loop.recipes, self.roots) if worth_it else None
        self.balanced = bool(
            self.assumed
            and loop.anchor is None
            and min(capacities) >= _LEAST_ROWS_TO_BALANCE
            and lax.axis_size(tuple(loop.ring)) > 1
            and tiles.is_triangular(loop.recipes, self.assumed[0])
        )
        self.lengths = self._tile_lengths()
        self.counts = [ceil_div(n, length) for n, length in zip(capacities, self.lengths)]

    def _travels(self, labels: Sequence[Label], side: Side | None = None) -> bool:
        side = self.moving if side is None else side
        return side in labels and Side(1 - side) not in labels

    def _load(self, side: Side) -> int:
        """The elements that would go round the ring with ``side``."""
        arrays = [(x.value.shape, x.labels) for x in self.blocks]
        arrays += [(y.shape, e.labels) for e in self.exits for y in e.avals]
        return sum(elements(s, self.loop.layout(k)) for s, k in arrays if self._travels(k, side))

    def _tile_lengths(self) -> list[int]:
        loop, on_cpu = self.loop, self.on_cpu
        area = _ELEMENTS["cpu" if on_cpu else "other"]
        area //= tiles.width([*loop.recipes, *loop.leaves]) + len(loop.counts)
        area = max(min(area, _MOST_AREA_ON_CPU) if on_cpu else area, _LEAST_AREA)
        capacities = [p.capacity for p in loop.sides]
        shorter = min(*capacities, math.isqrt(area))
        most = [area // shorter if n == max(capacities) else shorter for n in capacities]
        if loop.anchor is not None:
            # A tile of a stored term must fit its whole dim.
            most[self.moving] = min(most[self.moving], loop.sides[self.moving].length)
        step = 2 if self.balanced else 1
        even = [ceil_div(n, step * ceil_div(n, step * m)) for n, m in zip(capacities, most)]
        # Whole vectors, where that costs no more turns.
        return [min(ceil_div(n, 16) * 16, m, c) for n, m, c in zip(even, most, capacities)]

    def run(self, numbers: list[jax.Array]) -> list[jax.Array]:
        own = {term: self._traded(x, term.labels) for term, x in self.blocks.items()}
        numbers = [self._traded(numbers[side], [side]) for side in Side]
        travelling = [term for term in own if self._travels(term.labels)]

        @jax.jit
        def visit(states: list[State], arrived: tuple[list[jax.Array], jax.Array]) -> list[State]:
            blocks = own | dict(zip(travelling, arrived[0]))
            rows = [arrived[1] if side == self.moving else numbers[side] for side in Side]

            def along_a_row(i: Index, states: list[State]) -> list[State]:
                turn = lambda j, states: self._turn(blocks, rows, (i, j), states)
                return repeat(self.counts[1], turn, states)

            return repeat(self.counts[0], along_a_row, states)

        states = circulate_with_sums(
            visit,
            list(map(self._start, self.exits)),
            [self._travels(exit.labels) for exit in self.exits],
            ([own[term] for term in travelling], numbers[self.moving]),
            self.loop.ring,
            unroll_last=self._load(self.moving) >= _LEAST_LOAD_TO_UNROLL,
            overlap=not self.on_cpu,
        )
        finished = zip(self.exits, map(self._finish, self.exits, states))
        return [self._traded(y, exit.labels) for exit, results in finished for y in results]

    def _traded(self, x: jax.Array, labels: Sequence[Label]) -> jax.Array:
        """A block that has swapped its later tiles with the other end of the ring, or back."""
        for side in (side for side in Side if self.balanced and side in labels):
            first = self.counts[side] // 2 * self.lengths[side]
            x = trade_tails(x, labels.index(side), first, self.loop.ring)
        return x

    def _start(self, exit: Exit) -> State:
        return exit.start(self.loop.layout(exit.labels).block_shape(exit.avals[0].shape))

    def _finish(self, exit: Exit, state: State) -> list[jax.Array]:
        """Combines the states of the devices that saw other rows of a reduced dim."""
        sides, kept = self.loop.sides, self.loop.layout(exit.labels).axes
        over = [self.moving] if isinstance(exit, Stored) else exit.recipe.reduced
        split = (sides[k] if isinstance(k, Side) else k for k in over)
        axes = dict.fromkeys(a for p in split for a in p.axes if a not in kept)
        return exit.finish(state, list(axes))

    def _turn(
        self,
        blocks: Tiles,
        numbers: Sequence[jax.Array],
        places: tuple[Any, Any],
        states: list[State],
    ) -> list[State]:
        """Adds one tile to the states. The last along a side overlaps the one before it."""
        starts, rows, true = [], [], []
        for side, place in zip(Side, places):
            length, p = self.lengths[side], self.loop.sides[side]
            first = place * length if self.counts[side] > 1 else 0
            overlaps = p.capacity % length != 0
            starts.append(jnp.minimum(first, p.capacity - length) if overlaps else first)
            rows.append(rows_from(numbers[side], 0, starts[side], length))
            fresh = lax.iota(np.int32, length) >= first - starts[side] if overlaps else True
            true.append((rows[side] >= 0) & fresh if overlaps or p.has_padding else None)
        tile = Tile(rows, true)
        given = {x: self._read(b, x.labels, starts, tile) for x, b in blocks.items()}
        apart = self.on_cpu and math.prod(self.counts) > 1
        parts = (self._isolated_parts if apart else self._parts)(given, tile)
        return [
            tuple(self._updated(exit, state, part, starts, tile))
            for exit, state, part in zip(self.exits, states, parts)
        ]

    def _isolated_parts(self, given: Tiles, tile: Tile) -> list[State]:
        """A CPU would otherwise slice the thin arrays anew for each element, and use no vectors."""
        shapes: list[State] = []

        def flat(given: Tiles, tile: Tile) -> list[State]:
            # Flat results have no layout for XLA to pass on to the arrays that they are added to.
            shapes[:] = parts = self._parts(given, tile)
            return jax.tree.map(jnp.ravel, parts)

        parts = tiles.isolated(flat, given, tile)
        return jax.tree.map(lambda y, like: y.reshape(like.shape), parts, shapes)

    def _parts(self, given: Tiles, tile: Tile) -> list[State]:
        recipes = self.loop.recipes

        def part(exit: Exit, operands: list[jax.Array]) -> State:
            return tuple(tile.full(x, exit.labels) for x in exit.part(operands, tile))

        def parts(assumed: tiles.Assumption | None) -> list[State]:
            ways = tiles.pruned(recipes, self.roots, assumed)
            made = tiles.evaluate(ways, given, tile, self.apart)
            return [part(exit, [made[x] for x in exit.roots]) for exit in self.exits]

        if not self.assumed:
            return parts(None)
        mask, value = self.assumed
        found = tiles.evaluate(tiles.pruned(recipes, [mask], None), given, tile)[mask]
        uniform = (tile.filled(found, mask.labels, Side, value) == value).all()
        return lax.cond(uniform, lambda: parts(self.assumed), lambda: parts(None))

    def _window(
        self, x: jax.Array, labels: Sequence[Label], starts: Sequence[Any], tile: Tile
    ) -> tuple[list[Any], Any]:
        """Where a tile lies in a block, and for a stored term how far into that it begins."""
        corner: list[Any] = [starts[k] if isinstance(k, Side) else 0 for k in labels]
        if not self.loop.has_whole_side(labels):
            return corner, None
        dim, first = labels.index(self.moving), tile.rows[self.moving][0]
        corner[dim] = jnp.clip(first, 0, x.shape[dim] - self.lengths[self.moving])
        return corner, first - corner[dim]

    def _read(
        self, x: jax.Array, labels: Sequence[Label], starts: Sequence[Any], tile: Tile
    ) -> jax.Array:
        corner, late = self._window(x, labels, starts, tile)
        x = _cut(x, corner, tile.shape(x.shape, labels))
        return x if late is None else jnp.roll(x, -late, labels.index(self.moving))

    def _updated(
        self, exit: Exit, state: State, part: State, starts: Sequence[Any], tile: Tile
    ) -> list[jax.Array]:
        labels = exit.labels
        corner, late = self._window(state[0], labels, starts, tile)
        old = tuple(_cut(x, corner, tile.shape(x.shape, labels)) for x in state)
        new, true = exit.combine(old, part), list(tile.true)
        if late is not None:
            new = (jnp.roll(new[0], late, labels.index(self.moving)),)
            mask = true[self.moving]
            true[self.moving] = None if mask is None else jnp.roll(mask, late)
        for side, mask in zip(Side, true):
            if side in labels and mask is not None:
                new = tuple(where_rows(mask, labels.index(side), y, x) for x, y in zip(old, new))
        return [_pasted(x, y, corner) for x, y in zip(state, new)]


def _cut(x: jax.Array, corner: Sequence[Any], shape: tuple[int, ...]) -> jax.Array:
    if x.shape == shape:
        return x
    return lax.dynamic_slice(x, list(map(jnp.int32, corner)), shape, allow_negative_indices=False)


def _pasted(x: jax.Array, y: jax.Array, corner: Sequence[Any]) -> jax.Array:
    if x.shape == y.shape:
        return y
    return lax.dynamic_update_slice(
        x, y, list(map(jnp.int32, corner)), allow_negative_indices=False
    )
