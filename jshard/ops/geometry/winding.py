"""Decides whether points are inside a surface, which then winds round them by over half a turn.

A leaf of triangles that is far from a tile of points counts as one dipole, with a bound on the
error of that. The leaves with the largest bounds are summed exactly, until the rest cannot change
the answer. So the result is that of the exact sum, at a cost of about the root of its terms.

A sum of 0.9 turns with an error of at most 0.3 is inside. One of 0.6 takes another pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import circulate
from jshard.ops.geometry import triangles
from jshard.ops.platforms import for_platform
from jshard.ops.primitive import Platform
from jshard.ops.search import pruned, tree
from jshard.ops.search.tree import Leaves

# The error that each pass allows a shard. Only points that are still in doubt take the next.
_TOLERANCES = (0.3, 0.03, 0.0)
_LEAVES_A_STEP = 16
_LEAST_LEAF = 16

# Each point's winding number, the bound on its error, and the error that a shard may add.
_Sums = tuple[jax.Array, jax.Array, jax.Array]
# The passes done, which points are inside, which are in doubt, and whether any is, anywhere.
_Pass = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def is_inside(
    corners: jax.Array, points: jax.Array, ring: Sequence[str], merged: Sequence[str]
) -> jax.Array:
    """For ``[batch, n, 3, 3]`` triangles and ``[batch, m, 3]`` points, split as for a search."""
    size = max(_LEAST_LEAF, 1 << math.isqrt(corners.shape[1] // 128).bit_length())
    leaves = jax.vmap(lambda x: tree.build(x, size))(corners)
    tiles = jax.vmap(lambda x: tree.build(x, pruned.QUERIES_A_TILE))(points)
    zeros = jnp.zeros_like(tiles.points[..., 0])

    def add(sums: _Sums, leaves: Leaves) -> _Sums:
        return for_platform(_add, sums, sums, tiles, leaves)

    def refine(carry: _Pass) -> _Pass:
        done, inside, in_doubt, _ = carry
        allowed = jnp.where(in_doubt, jnp.asarray(_TOLERANCES, zeros.dtype)[done], np.inf)
        sums = circulate(add, (zeros, zeros, allowed), leaves, ring)
        turns, error = all_reduce(jnp.stack(sums[:2]), merged)
        inside = jnp.where(in_doubt, abs(turns) > 0.5, inside)
        in_doubt &= abs(abs(turns) - 0.5) < error
        # Every device takes part in a transfer, even those of another ring.
        everyone = jax.sharding.get_abstract_mesh().manual_axes if ring or merged else ()
        return done + 1, inside, in_doubt, all_reduce(in_doubt.any(), everyone, "max")

    given = ~jnp.isnan(tiles.points[..., 0])
    start = jnp.int32(0), jnp.zeros_like(given), given, jnp.array(True)
    passes = len(_TOLERANCES)
    _, inside, *_ = lax.while_loop(lambda carry: carry[3] & (carry[0] < passes), refine, start)
    restore = jax.vmap(tree.in_given_order, (0, 0, None, None))
    return restore(inside, tiles, points.shape[1], False)


def _dipoles(corners: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each leaf's centre and strength, ``[3, leaves]``, and its error at a distance of 1.

    The gradient of a dipole's field is at most twice its strength over the distance cubed.
    """
    corners = corners.transpose(2, 3, 0, 1)
    doubled = triangles.area_vector([list(corner) for corner in corners])
    areas = jnp.nan_to_num(jnp.stack(doubled)) / (8 * np.pi)
    centers = jnp.nan_to_num(jnp.nanmean(corners, (0, 3)))
    spread = jnp.linalg.norm(corners - centers[..., None], axis=1).mean(0)
    # The square of a small area would underflow.
    sizes = jnp.hypot(jnp.hypot(areas[0], areas[1]), areas[2])
    return centers, areas.sum(-1), 2 * jnp.nansum(sizes * spread, -1)


def _add(platform: Platform, sums: _Sums, tiles: Leaves, leaves: Leaves) -> _Sums:
    """``sums``, each ``[batch, tiles, points]``, with the share of ``leaves``."""
    batch, count, size = leaves.indices.shape
    width = min(_LEAVES_A_STEP, count)

    def one_surface(sums: _Sums, tiles: Leaves, leaves: Leaves) -> _Sums:
        (centers, strengths, moments), boxes = _dipoles(leaves.points), leaves.boxes()

        def one_tile(sums: _Sums, tile: Leaves) -> _Sums:
            def open_leaves(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                turns, errors = carry
                largest, at = lax.top_k(errors, width)
                chosen = leaves.take(jnp.where(largest > 0, at, count)).points
                turns += triangles.turns(tile.points.T, lax.collapse(chosen, 0, 2).T).sum(1)
                return turns, errors.at[at].set(0)

            turns, error, allowed = sums
            gaps = tree.lower_bounds(tile.boxes(), boxes, None)
            errors = jnp.where(gaps > 0, moments / gaps / gaps / gaps, np.inf)
            turns, errors = lax.while_loop(
                lambda carry: carry[1].sum() > allowed.min(), open_leaves, (turns, errors)
            )
            rays = triangles.minus(list(centers[:, None]), list(tile.points.T[..., None]))
            far = triangles.dot(rays, list(strengths)) * lax.rsqrt(triangles.dot(rays, rays)) ** 3
            return turns + jnp.where(errors > 0, far, 0).sum(1), error + errors.sum(), allowed

        pairs = batch * pruned.QUERIES_A_TILE * max(count, width * size)
        return pruned.map_tiles(one_tile, sums, tiles, platform, pairs)

    return jax.vmap(one_surface)(sums, tiles, leaves)
