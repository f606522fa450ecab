"""Lays out a relative position bias so that each tile reads its share as one box.

Along a dim, key `j` of a tile lies `j - i - lag` positions past its query `i`, where `lag` is how
far the box of keys starts before the box of queries. So the table is written out once for the
queries of one tile, against every key position that some lag can give. With 2 queries, 3 keys and
a table `[a, b, c]`, where a dot is an entry that is always masked:

    query 0:  . a b c .      A tile with a lag of 1 reads the columns 1 to 3,
    query 1:  . . a b c      and one with a lag of 0 the columns 2 to 4.

That is at most twice a tile's scores along each dim, whatever the size of the grid or the batch.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ops.neighborhood.tiling import Chunk, Tiling, add_boxes, read_boxes


def spread(table: jax.Array, tiling: Tiling) -> jax.Array:
    """`[*mapped, kv_heads, group, *offsets]` as `[*mapped, kv_heads, *keys, group * queries]`.

    `mapped` are the batch dims that vmap added. The last batch dim shares one table.
    """
    rank = len(tiling.cuts)
    first = table.ndim - rank
    for dim in reversed(range(rank)):
        cut, kernel = tiling.cuts[dim], tiling.extents[dim].window.kernel
        ahead = np.arange(1 - cut.keys, cut.keys)[:, None] - np.arange(cut.queries)
        table = jnp.take(table, np.int32(ahead + kernel - 1), first + dim, mode="clip")
    keys, queries = range(first, table.ndim, 2), range(first + 1, table.ndim, 2)
    table = table.transpose(*range(first - 1), *keys, first - 1, *queries)
    return jax.lax.collapse(table, -rank - 1)


def _boxes(block: jax.Array, tiling: Tiling, chunk: Chunk) -> tuple[jax.Array, tuple[int, ...]]:
    mapped, most = chunk.batch_starts[:, :-1], np.array(tiling.key_box, np.int32) - 1
    # A live tile's keys start at or before its first query, and include it.
    starts = [mapped, jnp.zeros_like(chunk.lags[:, :1]), jnp.clip(most - chunk.lags, 0, most)]
    rank = mapped.shape[1]
    return jnp.concatenate(starts, 1), (*[1] * rank, block.shape[rank], *tiling.key_box)


def read(block: jax.Array, tiling: Tiling, chunk: Chunk, extra_keys: int) -> jax.Array:
    """`[tiles, kv_heads, keys, group * queries]` from a spread table, with 0 for extra keys."""
    tiles = read_boxes(block, *_boxes(block, tiling, chunk))
    tiles = tiles.reshape(tiles.shape[0], -1, math.prod(tiling.key_box), tiles.shape[2])
    return jnp.pad(tiles, [(0, 0), (0, 0), (0, extra_keys), (0, 0)]) if extra_keys else tiles


def add(block: jax.Array, tiling: Tiling, chunk: Chunk, tiles: jax.Array) -> jax.Array:
    """The transpose of `read`, added to `block`."""
    # A tile that nothing sees may have read additional keys from the batch's padding.
    live = chunk.live_queries.any(1)[:, None, None, None]
    own = jnp.where(live, tiles[:, :, : math.prod(tiling.key_box)], 0)
    return add_boxes(block, *_boxes(block, tiling, chunk), own)
