"""Cuts one device's block into tiles, each a box of queries and the box of keys that they see.

Under a window of 7 by 7, a box of 4 by 4 queries sees a box of 10 by 10 keys. Larger boxes copy
each key less often but compute more masked scores, so the size is chosen by a cost.

A dilated dim is viewed as `[position, group]`, so a tile is a plain box there too. Boxes are read
and accumulated whole, one index a tile, which suits every platform's gather and scatter.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.ring import Index
from jshard.ops.lengths import is_exported, stand_in
from jshard.ops.neighborhood.window import Neighborhood


class BlockRange(NamedTuple):
    """Where a device's blocks lie along one spatial dim. Each field may be traced."""

    window: Neighborhood
    query_offset: Index
    query_size: Index
    key_offset: Index


class Tuning(NamedTuple):
    """What a platform likes. All of it affects speed and temp memory only."""

    lanes: int  # A tile's queries cost as if rounded up to a multiple of this.
    key_cost: int  # Copying a key in and out costs as much as this many scores.
    chunk_elements: int  # Scores and copied rows held at once.
    counted: bool = False  # Whether the loop visits padding too, so that its length is static.
    together: int = 1  # Chunks in one turn of the loop, which a CPU gives to different cores.


class Cut(NamedTuple):
    """The static tiling of one spatial dim, counted in rows of one group."""

    queries: int
    keys: int
    query_capacity: int
    key_capacity: int
    groups: int
    least: int = 0  # Blocks of a symbolic length are padded to this many rows, to hold a box.

    @property
    def tiles(self) -> int:
        return -(-self.query_capacity // self.queries) * self.groups


_MOST_QUERIES = 256
# Symbolic lengths get the tiles that would suit these numbers.
_TYPICAL_ROWS, _TYPICAL_EXTRA_KEYS, _TYPICAL_TILES = 256, 16, 256


def _positions(rows: int, dilation: int, least: int) -> int:
    """The rows of one group in a grouped block."""
    return jax.core.max_dim((rows + dilation - 1) // dilation, least)


def _cuts(window: Neighborhood, query_rows: int, key_rows: int, at_origin: bool) -> list[Cut]:
    """The tilings of one dim that are worth comparing."""
    stride, dilation = window.stride, window.dilation
    if is_exported(query_rows):
        rows = _TYPICAL_ROWS * dilation
        return _cuts(window, rows, rows + 2 * window.kernel * dilation, at_origin=False)
    queries, keys = -(-query_rows // dilation), -(-key_rows // dilation)
    widths = {min(unit << power, queries) for unit in (1, stride) for power in range(9)}
    cuts = []
    for width in sorted(widths):
        # The last tile is pulled back to end with the block, which may take it off the stride.
        on_stride = at_origin and width % stride == 0 and queries % stride == 0
        span = min(window.span(width, on_stride=on_stride), keys)
        cuts.append(Cut(width, span, queries, keys, min(dilation, query_rows)))
    return cuts


def _fitted(cut: Cut, dilation: int, query_rows: int, key_rows: int) -> Cut:
    """A cut that was chosen for a stand-in, with the capacities of the true blocks."""
    if not is_exported(query_rows):
        return cut
    queries, keys = (_positions(rows, dilation, cut.keys) for rows in (query_rows, key_rows))
    return cut._replace(query_capacity=queries, key_capacity=keys, least=cut.keys)


@functools.lru_cache(maxsize=256)
def _cheapest(
    dims: tuple[tuple[Neighborhood, int, int, bool], ...],
    group: int,
    extra_keys: int,
    tuning: Tuning,
) -> tuple[Cut, ...]:
    def cost(cuts: Sequence[Cut]) -> tuple[bool, int, int]:
        queries = math.prod(cut.queries for cut in cuts)
        keys = math.prod(cut.keys for cut in cuts) + extra_keys
        rounded = -(-queries * group // tuning.lanes) * tuning.lanes
        work = math.prod(cut.tiles for cut in cuts) * keys * (rounded + tuning.key_cost)
        return queries > _MOST_QUERIES, work, -cuts[-1].queries

    return min(itertools.product(*(_cuts(*dim) for dim in dims)), key=cost)


class Chunk(NamedTuple):
    """A batch of tiles. Starts are `[tiles, dims]` indices into grouped blocks."""

    batch_starts: jax.Array
    query_starts: jax.Array
    key_starts: jax.Array
    live_queries: jax.Array  # [tiles, queries]: true rows that no other tile computes.
    live_keys: jax.Array  # [tiles, keys]: seen by a live query, and so true rows.
    mask: jax.Array  # [tiles, keys, queries]
    lags: jax.Array  # [tiles, spatial dims]: the first query's position less the first key's.


class Tiling:
    """The tiles of a query block `[*batch, *spatial, heads, dim]` and its key block with halo."""

    def __init__(
        self,
        extents: Sequence[BlockRange],
        batch_sizes: Sequence[Index],
        query_shape: Sequence[int],
        key_shape: Sequence[int],
        extra_keys: int,
        tuning: Tuning,
    ) -> None:
        self.extents, self.batch_sizes = extents, batch_sizes
        rank = len(batch_sizes)
        heads, kv_heads = query_shape[-2], key_shape[-2]
        dims = tuple(
            (e.window, queries, keys, isinstance(e.query_offset, int) and e.query_offset == 0)
            for e, queries, keys in zip(
                extents, query_shape[rank:-2], key_shape[rank:-2], strict=True
            )
        )
        extra_keys = stand_in(extra_keys, _TYPICAL_EXTRA_KEYS)
        cuts = _cheapest(dims, heads // kv_heads, extra_keys, tuning)
        self.cuts = [_fitted(cut, w.dilation, q, k) for cut, (w, q, k, _) in zip(cuts, dims)]
        self.query_box = tuple(cut.queries for cut in self.cuts)
        self.key_box = tuple(cut.keys for cut in self.cuts)

        keys = math.prod(self.key_box) + extra_keys
        elements = keys * (heads * math.prod(self.query_box) + kv_heads * key_shape[-1])
        most_tiles = math.prod(query_shape[:rank]) * math.prod(cut.tiles for cut in self.cuts)
        typical = stand_in(most_tiles, _TYPICAL_TILES)
        chunks = -(-typical // max(tuning.chunk_elements // elements, 1))
        self.chunks_a_turn = min(tuning.together, chunks)
        self.chunk_size = -(-typical // (chunks + -chunks % self.chunks_a_turn))

        # Tiles are counted from true sizes, so those that hold only padding come last.
        self.counts = [
            -(-extent.query_size // (cut.queries * extent.window.dilation)) * cut.groups
            for extent, cut in zip(extents, self.cuts, strict=True)
        ]
        self.num_tiles = math.prod([*batch_sizes, *self.counts])
        self.num_chunks = -(-(most_tiles if tuning.counted else self.num_tiles) // self.chunk_size)

    def chunk(self, index: jax.Array) -> Chunk:
        """The tiles of chunk `index`. The last chunk is filled with tiles that nothing sees."""
        tiles = jnp.int32(index) * self.chunk_size + jnp.arange(self.chunk_size, dtype=jnp.int32)
        is_tile = tiles < self.num_tiles
        digits = []
        for radix in reversed([*self.batch_sizes, *self.counts]):
            # A shard with no rows has no tiles, but its boxes must still lie inside its block.
            base = jnp.maximum(jnp.int32(radix), 1)
            digits.append(lax.rem(tiles, base))
            tiles = lax.div(tiles, base)
        digits.reverse()
        rank = len(self.batch_sizes)

        query_starts, key_starts = digits[:rank], digits[:rank]
        live_queries = live_keys = is_tile[:, None]
        mask, lags = is_tile[:, None, None], []
        for extent, cut, digit in zip(self.extents, self.cuts, digits[rank:], strict=True):
            query_start, key_start, live, sees, lag = _place(extent, cut, digit)
            lags.append(lag)
            query_starts, key_starts = query_starts + query_start, key_starts + key_start
            live_queries = _outer(live_queries, live)
            live_keys = _outer(live_keys, sees.any(axis=2))
            mask = mask[:, :, None, :, None] & sees[:, None, :, None, :]
            mask = mask.reshape(self.chunk_size, live_keys.shape[1], live_queries.shape[1])
        batch, queries, keys = (jnp.stack(s, 1) for s in (digits[:rank], query_starts, key_starts))
        return Chunk(batch, queries, keys, live_queries, live_keys, mask, jnp.stack(lags, 1))

    def group(self, block: jax.Array) -> jax.Array:
        """View each dilated dim of `[*batch, *spatial, heads, dim]` as `[position, group]`.

        Heads and dim are merged. Otherwise XLA's TPU gather copies whole blocks into a layout that
        pads the head dim to 128.
        """
        rank = len(self.batch_sizes)
        shape, widths = list(block.shape[:rank]), [(0, 0, 0)] * block.ndim
        for dim, (extent, cut) in enumerate(zip(self.extents, self.cuts), rank):
            dilation = extent.window.dilation
            positions = _positions(block.shape[dim], dilation, cut.least)
            widths[dim] = 0, positions * dilation - block.shape[dim], 0
            shape += [positions, dilation] if dilation > 1 else [positions]
        block = lax.pad(block, jnp.zeros((), block.dtype), widths)
        return block.reshape(*shape, math.prod(block.shape[-2:]))

    def grouped_box(self, box: Sequence[int]) -> tuple[int, ...]:
        """A tile's shape within a grouped block, without its last dim."""
        shape = [1] * len(self.batch_sizes)
        for extent, rows in zip(self.extents, box, strict=True):
            shape += [rows, 1] if extent.window.dilation > 1 else [rows]
        return tuple(shape)


def _outer(left: jax.Array, right: jax.Array) -> jax.Array:
    return (left[:, :, None] & right[:, None, :]).reshape(left.shape[0], -1)


def _place(
    extent: BlockRange, cut: Cut, tile: jax.Array
) -> tuple[list[jax.Array], list[jax.Array], jax.Array, jax.Array, jax.Array]:
    """Along one dim: each tile's starts, live queries, `[keys, queries]` mask and lag."""
    dilation = extent.window.dilation
    query_offset, key_offset = jnp.int32(extent.query_offset), jnp.int32(extent.key_offset)
    group = lax.rem(tile, jnp.int32(cut.groups))
    first_owned = lax.div(tile, jnp.int32(cut.groups)) * cut.queries
    query_start = jnp.minimum(first_owned, cut.query_capacity - cut.queries)
    positions = query_start[:, None] + jnp.arange(cut.queries, dtype=jnp.int32)
    rows = group[:, None] + positions * dilation
    live = (positions >= first_owned[:, None]) & (rows < extent.query_size)

    first, last = (row - key_offset for row in extent.window.bounds(query_offset + rows))
    key_group = (query_offset + group - key_offset) % dilation if dilation > 1 else 0 * group
    key_start = jnp.clip(lax.div(first[:, 0], jnp.int32(dilation)), 0, cut.key_capacity - cut.keys)
    key_positions = key_start[:, None] + jnp.arange(cut.keys, dtype=jnp.int32)
    keys = (key_group[:, None] + key_positions * dilation)[:, :, None]
    sees = live[:, None] & (keys >= first[:, None]) & (keys <= last[:, None])
    lag = lax.div(query_offset + rows[:, 0] - key_offset - keys[:, 0, 0], jnp.int32(dilation))
    if dilation == 1:
        return [query_start], [key_start], live, sees, lag
    return [query_start, group], [key_start, key_group], live, sees, lag


def read_boxes(block: jax.Array, starts: jax.Array, box: Sequence[int]) -> jax.Array:
    """The boxes of shape `box` at `starts`, as `[tiles, rows, features]`."""
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(1, block.ndim + 1)),
        collapsed_slice_dims=(),
        start_index_map=tuple(range(starts.shape[1])),
    )
    boxes = lax.gather(block, starts, numbers, (*box, block.shape[-1]), mode="promise_in_bounds")
    return boxes.reshape(starts.shape[0], math.prod(box), block.shape[-1])


def add_boxes(
    block: jax.Array, starts: jax.Array, box: Sequence[int], tiles: jax.Array
) -> jax.Array:
    """The transpose of `read_boxes`, added to `block`."""
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, block.ndim + 1)),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=tuple(range(starts.shape[1])),
    )
    boxes = tiles.reshape(starts.shape[0], *box, block.shape[-1]).astype(block.dtype)
    return lax.scatter_add(block, starts, boxes, numbers, mode="promise_in_bounds")
