"""Compares a tile of nearby queries only with the leaves of a k-d tree that are in its reach.

Each shard first searches its own points. It then tells each other shard in turn where its queries
lie and how far they still reach, and gets back the leaves that can matter there. Those come in
packets of a fixed size, as many as it takes, so no input is too much.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import rotate_by
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform
from jshard.ops.search import candidates, tree
from jshard.ops.search.candidates import NO_INDEX, Neighbors, in_groups
from jshard.ops.search.tree import Boxes, Leaves

_QUERIES_A_TILE = 64
_POINTS_A_LEAF = 16
_LEAVES_A_STEP = 64
# The children of an inner node, and how many such nodes a step opens.
_FAN = 32
# How many boxes describe a shard's queries to the others.
_MOST_BOXES = 256
_PACKETS_A_BLOCK = 8


class _Reach(NamedTuple):
    """Boxes of queries, with the distance and the index that a point must beat to matter there."""

    boxes: Boxes
    distance: jax.Array
    position: jax.Array

    @classmethod
    def of(cls, boxes: Boxes, best: Neighbors) -> _Reach:
        return cls(boxes, *(x[..., -1].max(-1) for x in best))

    def joined(self, count: int) -> _Reach:
        worst = (in_groups(x, count, -1).max(1) for x in self[1:])
        return _Reach(self.boxes.joined(count), *worst)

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
) -> Neighbors:
    """For ``[batch, n, dims]`` points and ``[batch, m, dims]`` queries."""
    leaves = jax.vmap(lambda x: tree.build(x, _POINTS_A_LEAF))(points)
    indices = jnp.where(leaves.indices == NO_INDEX, NO_INDEX, leaves.indices + offset)
    leaves = leaves._replace(indices=indices)
    tiles = jax.vmap(lambda x: tree.build(x, _QUERIES_A_TILE))(queries)
    best = candidates.none_within(jax.vmap(tree.take, (0, 0, None))(radius, tiles.indices, -1), k)

    def absorb(best: Neighbors, leaves: Leaves) -> Neighbors:
        return for_platform(_absorb, best, best, tiles, leaves, box)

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
    return jax.vmap(_in_given_order)(best, tiles.indices, radius)


def _summary(boxes: Boxes, best: Neighbors) -> _Reach:
    return _Reach.of(boxes, best).joined(1 << ((len(boxes.low) - 1) // _MOST_BOXES).bit_length())


def _packets(asked: _Reach, held: Boxes, box: jax.Array | None, size: int) -> jax.Array:
    """``[packets, size]`` numbers of the leaves in reach, and then numbers past the end."""
    asked, count = jax.tree.map(lambda x: x[:, None], asked), len(held.low)
    wanted = asked.wants(tree.lower_bounds(asked.boxes, held, box), held.least).any(0)
    return in_groups(jnp.nonzero(wanted, size=count, fill_value=count)[0], size, count)


def _in_given_order(best: Neighbors, rows: jax.Array, radius: jax.Array) -> Neighbors:
    places = jnp.arange(rows.size, dtype=np.int32).reshape(rows.shape)
    places = jnp.full(len(radius), NO_INDEX, np.int32).at[rows].set(places, mode="drop")
    distances, indices = (lax.collapse(x, 0, 2) for x in best)
    return Neighbors(tree.take(distances, places, np.inf), tree.take(indices, places, NO_INDEX))


def _absorb(
    platform: Platform, best: Neighbors, tiles: Leaves, leaves: Leaves, box: jax.Array | None
) -> Neighbors:
    """``best``, ``[batch, tiles, queries, k]``, merged with the nearest points of ``leaves``."""
    batch, count, height, k = best.indices.shape
    width = min(max(_LEAVES_A_STEP, -(-4 * k // _POINTS_A_LEAF)), leaves.indices.shape[1])
    # Tiles that are searched together all take as many steps as the slowest.
    pairs = 0 if platform == "cpu" else candidates.PAIRS_A_TILE[platform]
    together = candidates.even_tile(count, pairs // (batch * height * width * _POINTS_A_LEAF))

    def one_cloud(
        best: Neighbors, tiles: Leaves, leaves: Leaves, box: jax.Array | None
    ) -> Neighbors:
        levels = [leaves.boxes()]
        while len(levels[-1].low) > _FAN * _FAN:
            levels.append(levels[-1].joined(_FAN))
        roots = jnp.arange(len(levels[-1].low), dtype=np.int32)

        def one_tile(best: Neighbors, tile: Leaves) -> Neighbors:
            return _descend(best, tile, roots, levels, leaves, box, width)

        def one_chunk(number: jax.Array, best: Neighbors) -> Neighbors:
            # The last chunk is moved back, and keeps what it finds only for its own tiles.
            start = jnp.minimum(number * together, count - together)
            cut = functools.partial(
                lax.dynamic_slice_in_dim, start_index=start, slice_size=together
            )
            old, chunk = jax.tree.map(cut, (best, tiles))
            repeated = start + jnp.arange(together) < number * together
            chunk = chunk._replace(points=jnp.where(repeated[:, None, None], np.nan, chunk.points))
            paste = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(paste, best, jax.vmap(one_tile)(old, chunk))

        return lax.fori_loop(0, -(-count // together), one_chunk, best)

    return jax.vmap(one_cloud)(best, tiles, leaves, box)


def _descend(
    best: Neighbors,
    tile: Leaves,
    nodes: jax.Array,
    levels: Sequence[Boxes],
    leaves: Leaves,
    box: jax.Array | None,
    width: int,
) -> Neighbors:
    """Opens ``nodes`` of the last of ``levels``, the nearest first, until none is in reach."""
    *below, level = levels
    ours, theirs = tile.boxes(), level.take(nodes)

    def in_reach(best: Neighbors, bounds: jax.Array) -> tuple[Neighbors, jax.Array]:
        return best, jnp.where(_Reach.of(ours, best).wants(bounds, theirs.least), bounds, np.inf)

    def step(carry: tuple[Neighbors, jax.Array]) -> tuple[Neighbors, jax.Array]:
        best, bounds = carry
        negated, at = lax.top_k(-bounds, min(_FAN if below else width, len(nodes)))
        chosen = jnp.where(negated > -np.inf, nodes[at], len(level.low))
        if below:
            children = chosen[:, None] * _FAN + jnp.arange(_FAN, dtype=np.int32)
            best = _descend(best, tile, children.ravel(), below, leaves, box, width)
        else:
            best = _compare(best, tile.points, leaves.take(chosen), box)
        return in_reach(best, bounds.at[at].set(np.inf))

    start = in_reach(best, tree.lower_bounds(ours, theirs, box))
    return lax.while_loop(lambda carry: carry[1].min() < np.inf, step, start)[0]


def _compare(
    best: Neighbors, queries: jax.Array, leaves: Leaves, box: jax.Array | None
) -> Neighbors:
    points, indices = (lax.collapse(x, 0, 2) for x in leaves)
    # Among equal distances the first column wins, which must be the lowest index.
    indices, order = lax.sort((indices, lax.iota(np.int32, len(indices))), is_stable=False)
    distances = candidates.distances(queries.T, points[order].T, box)
    k = min(best.indices.shape[-1], len(indices))
    group = min(candidates.group_size(len(indices), k), _POINTS_A_LEAF)
    found = candidates.nearest(distances, k, group)
    return candidates.merge(best, found._replace(indices=indices[found.indices]))
