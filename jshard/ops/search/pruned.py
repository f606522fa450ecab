"""Compares a tile of nearby queries only with the leaves of a k-d tree that are in its reach.

If each query of a tile has ``k`` candidates within 0.1, then a leaf whose box is 0.3 from the
tile's cannot matter, and is never opened.

Each shard first searches its own points. It then tells each other shard in turn where its queries
lie and how far they still reach, and gets back the leaves that can matter there. Those come in
packets of a fixed size, as many as it takes, so no input is too much.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import where_rows
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import rotate_by
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform
from jshard.ops.search import candidates, tree
from jshard.ops.search.candidates import NO_INDEX, Measure, Neighbors, in_groups
from jshard.ops.search.tree import Boxes, Leaves

QUERIES_A_TILE = 64
_POINTS_A_LEAF = 16
_LEAVES_A_STEP = 64
# The children of an inner node, and how many such nodes a step opens.
_FAN = 32
# How many boxes describe a shard's queries to the others.
_MOST_BOXES = 256
_PACKETS_A_BLOCK = 8

_T = TypeVar("_T")


class _Vicinity(NamedTuple):
    """Boxes of queries, with the distance and the index that a point must beat to matter there."""

    boxes: Boxes
    distance: jax.Array
    position: jax.Array

    @classmethod
    def of(cls, boxes: Boxes, best: Neighbors) -> _Vicinity:
        return cls(boxes, *(x[..., -1].max(-1) for x in best))

    def joined(self, count: int) -> _Vicinity:
        worst = (in_groups(x, count, -1).max(1) for x in self[1:])
        return _Vicinity(self.boxes.joined(count), *worst)

    def wants(self, bounds: jax.Array, least: jax.Array) -> jax.Array:
        """Without the indices, many copies of one point would all be compared with each other."""
        tied = (bounds == self.distance) & (least < self.position) & (bounds < np.inf)
        return (bounds < self.distance) | tied


def search(
    points: jax.Array,
    queries: jax.Array,
    radius: jax.Array,
    box: jax.Array | None,
    k: int,
    offset: jax.Array,
    ring: Sequence[str],
    measure: Measure = candidates.distances,
) -> Neighbors:
    """For ``[batch, n, dims]`` points, or triangles, and ``[batch, m, dims]`` queries."""
    leaves = jax.vmap(lambda x: tree.build(x, _POINTS_A_LEAF, offset))(points)
    tiles = jax.vmap(lambda x: tree.build(x, QUERIES_A_TILE))(queries)
    best = candidates.none_within(jax.vmap(tree.take, (0, 0, None))(radius, tiles.indices, -1), k)

    def absorb(best: Neighbors, leaves: Leaves) -> Neighbors:
        return for_platform(_absorb, best, best, tiles, leaves, box, measure)

    best = absorb(best, leaves)
    shards = lax.axis_size(tuple(ring)) if ring else 1
    count = leaves.indices.shape[1]
    size = candidates.even_tile(count, max(-(-count // _PACKETS_A_BLOCK), _LEAVES_A_STEP))
    ours, held = tiles.boxes(), leaves.boxes()

    def visit(turn: jax.Array, best: Neighbors) -> Neighbors:
        # The nearest shards come first, since what they give shortens the reach.
        step = jnp.where(turn % 2, (turn + 1) // 2, -(turn // 2))
        asked = rotate_by(jax.vmap(_summary)(ours, best), ring, step)
        wanted = jax.vmap(functools.partial(_packets, size=size))(asked, held, box)

        def receive(number: jax.Array, best: Neighbors) -> Neighbors:
            packet = jax.vmap(Leaves.take)(leaves, wanted[:, number])
            return absorb(best, rotate_by(packet, ring, -step))

        # Every device takes part in a transfer, even those of another ring.
        everyone = jax.sharding.get_abstract_mesh().manual_axes
        filled = (wanted[:, :, 0] < count).any(0).sum(dtype=np.int32)
        return lax.fori_loop(np.int32(0), all_reduce(filled, everyone, "max"), receive, best)

    if shards > 1:
        best = lax.fori_loop(1, shards, visit, best)
    restore = jax.vmap(tree.in_given_order, (0, 0, None, None))
    count = queries.shape[1]
    return Neighbors(*(restore(x, tiles, count, none) for x, none in zip(best, (np.inf, NO_INDEX))))


def _summary(boxes: Boxes, best: Neighbors) -> _Vicinity:
    return _Vicinity.of(boxes, best).joined(1 << ((len(boxes.low) - 1) // _MOST_BOXES).bit_length())


def _packets(asked: _Vicinity, held: Boxes, box: jax.Array | None, size: int) -> jax.Array:
    """``[packets, size]`` numbers of the leaves in reach, and then numbers past the end."""
    asked, count = jax.tree.map(lambda x: x[:, None], asked), len(held.low)
    wanted = asked.wants(tree.lower_bounds(asked.boxes, held, box), held.least).any(0)
    return in_groups(jnp.nonzero(wanted, size=count, fill_value=count)[0], size, count)


def _absorb(
    platform: Platform,
    best: Neighbors,
    tiles: Leaves,
    leaves: Leaves,
    box: jax.Array | None,
    measure: Measure,
) -> Neighbors:
    """``best``, ``[batch, tiles, queries, k]``, merged with the nearest points of ``leaves``."""
    batch, _, height, k = best.indices.shape
    width = min(max(_LEAVES_A_STEP, -(-4 * k // _POINTS_A_LEAF)), leaves.indices.shape[1])
    # A bound for each query costs as much as a distance to a point, so it pays only for others.
    parts = 1 if measure is candidates.distances else height

    def one_cloud(
        best: Neighbors, tiles: Leaves, leaves: Leaves, box: jax.Array | None
    ) -> Neighbors:
        levels = [leaves.boxes()]
        while len(levels[-1].low) > _FAN * _FAN:
            levels.append(levels[-1].joined(_FAN))
        roots = jnp.arange(len(levels[-1].low), dtype=np.int32)

        def one_tile(best: Neighbors, tile: Leaves) -> Neighbors:
            def compare(best: Neighbors, chosen: jax.Array) -> Neighbors:
                return _compare(best, tile.points, leaves.take(chosen), box, measure)

            cut = Leaves(*(x.reshape(parts, 1, -1, *x.shape[1:]) for x in tile))
            return _descend(best, cut, roots, levels, box, compare, width)

        return map_tiles(one_tile, best, tiles, platform, batch * height * width * _POINTS_A_LEAF)

    return jax.vmap(one_cloud)(best, tiles, leaves, box)


def map_tiles(
    update: Callable[[_T, Leaves], _T], state: _T, tiles: Leaves, platform: Platform, pairs: int
) -> _T:
    """Each tile's ``update`` of its row of ``state``, where one step compares so many ``pairs``.

    Tiles that are taken together all take as many steps as the slowest, so a CPU takes them singly.
    """
    count = len(tiles.indices)
    most = 1 if platform == "cpu" else candidates.PAIRS_A_TILE[platform] // pairs
    together = candidates.even_tile(count, most)

    def one_chunk(number: jax.Array, state: _T) -> _T:
        # The last chunk is moved back, and leaves the tiles that it repeats as they are.
        start = jnp.minimum(number * together, count - together)
        own = start + jnp.arange(together) >= number * together

        def paste(whole: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, where_rows(own, 0, new, old), start, 0)

        old = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, together), (state, tiles))
        return jax.tree.map(paste, state, old[0], jax.vmap(update)(*old))

    return lax.fori_loop(0, -(-count // together), one_chunk, state)


def _descend(
    best: Neighbors,
    tile: Leaves,
    nodes: jax.Array,
    levels: Sequence[Boxes],
    box: jax.Array | None,
    compare: Callable[[Neighbors, jax.Array], Neighbors],
    width: int,
) -> Neighbors:
    """Opens ``nodes`` of the last of ``levels``, the nearest first, until none is in reach.

    ``tile`` is ``[parts, 1, queries]``, and each part has a reach of its own. ``compare`` takes
    the numbers of ``width`` leaves.
    """
    *below, level = levels
    ours, theirs = tile.boxes(), level.take(nodes)
    each = tree.lower_bounds(ours, theirs, box)

    def in_reach(best: Neighbors, bounds: jax.Array) -> tuple[Neighbors, jax.Array]:
        parts = Neighbors(*(x.reshape(*tile.indices.shape, -1) for x in best))
        wanted = _Vicinity.of(ours, parts).wants(each, theirs.least).any(0)
        return best, jnp.where(wanted, bounds, np.inf)

    def step(carry: tuple[Neighbors, jax.Array]) -> tuple[Neighbors, jax.Array]:
        best, bounds = carry
        negated, at = lax.top_k(-bounds, min(_FAN if below else width, len(nodes)))
        chosen = jnp.where(negated > -np.inf, nodes[at], len(level.low))
        if below:
            children = chosen[:, None] * _FAN + jnp.arange(_FAN, dtype=np.int32)
            best = _descend(best, tile, children.ravel(), below, box, compare, width)
        else:
            best = compare(best, chosen)
        return in_reach(best, bounds.at[at].set(np.inf))

    start = in_reach(best, each.min(0))
    return lax.while_loop(lambda carry: carry[1].min() < np.inf, step, start)[0]


def _compare(
    best: Neighbors, queries: jax.Array, leaves: Leaves, box: jax.Array | None, measure: Measure
) -> Neighbors:
    points, indices = (lax.collapse(x, 0, 2) for x in leaves)
    # Among equal distances the first column wins, which must be the lowest index.
    indices, order = lax.sort((indices, lax.iota(np.int32, len(indices))), is_stable=False)
    k = min(best.indices.shape[-1], len(indices))
    group = min(candidates.group_size(len(indices), k), _POINTS_A_LEAF)
    found = candidates.nearest(measure(queries.T, points[order].T, box), k, group)
    return candidates.merge(best, found._replace(indices=indices[found.indices]))
