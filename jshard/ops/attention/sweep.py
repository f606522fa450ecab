"""Loops over the tiles of one block of queries and one block of keys.

CPUs and TPUs loop over just the tiles in which some pair may attend. For a causal block of 3 by 3
square tiles, those are the 6 on and below the diagonal.

A GPU would wait for the host at each turn of such a loop, so its tiles are listed beforehand, from
what is static. With symbolic lengths there is no such list, and it has to wait.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.ring import Index, repeat
from jshard.ops.attention.operands import AttentionOptions, Dim, Place, extent_of, letters_of
from jshard.ops.attention.tiles import Columns, Products, Rows, ScoreTile, TileLengths, TileStep
from jshard.ops.derivatives import Arrays, primal_of
from jshard.ops.lengths import is_exported, stand_in
from jshard.ops.primitive import Platform

# (queries a tile, scores a tile). A CPU's tile stays in its L2 cache. An accelerator's is large
# enough to fill the chip, and to hide the cost of launching a loop's step.
_CPU_TILE = (448, 448 * 256)
_ACCELERATOR_TILE = (2048, 2**24)
# A symbolic sequence gets the tiles of one this long.
_TYPICAL_LENGTH = 1 << 14


def _split(length: int, most: int, multiple: int) -> int:
    """The tile of about `most` rows that covers `length` with the fewest repeated rows."""
    if length <= most:
        return length
    fewest = -(-length // most)
    counts = range(fewest, fewest + fewest // 2 + 1)
    sizes = [min(length, -(-length // (count * multiple)) * multiple) for count in counts]
    return min(sizes, key=lambda size: -(-length // size) * (size + multiple // 8))


def choose_tile(whole: TileLengths, options: AttentionOptions, platform: Platform) -> TileLengths:
    """The tile's length along each dim. Short sequences share a tile among heads and batches."""
    extent = {d: stand_in(n, _TYPICAL_LENGTH if d in ("t", "s") else 1) for d, n in whole.items()}
    rows, scores = _CPU_TILE if platform == "cpu" else _ACCELERATOR_TILE
    multiple = 16 if platform == "cpu" else 128
    mesh = jax.sharding.get_abstract_mesh()
    heads = {dim: length for dim, length in extent.items() if dim not in ("t", "s")}
    # XLA may have split the batch or the heads, and would gather them for a loop to slice.
    all_heads = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if all_heads:
        shrink = min(4, math.isqrt(math.prod(heads.values()) // 4 + 1))
        rows, scores = rows // shrink, scores // shrink**2
    elif platform == "gpu":
        # Few heads leave room for longer tiles.
        rows = max(rows, math.isqrt(scores // math.prod(heads.values())))
    columns = scores // min(rows, extent["t"] * extent["g"])
    if options.before is not None and options.after is not None:
        band = options.before + options.after
        rows = min(rows, max(rows // 4, band // 2))
        columns = min(columns, rows + multiple + band)
    elif platform != "cpu":
        columns = min(columns, max(rows, rows * rows // extent["t"]))
    tile: TileLengths = {"t": _split(extent["t"], rows, multiple)}
    tile["s"] = _split(extent["s"], columns, 1 if platform == "cpu" else multiple)
    sequences = {dim: jax.core.min_dim(whole[dim], size) for dim, size in tile.items()}
    if all_heads:
        return sequences | {dim: whole[dim] for dim in heads}
    for dim in reversed(heads):
        room = max(1, min(extent[dim], scores // math.prod(tile.values())))
        tile[dim] = next(size for size in range(room, 0, -1) if extent[dim] % size == 0)
    return tile | sequences


def sweep(
    platform: Platform,
    begin: Callable[[Rows, Products], TileStep],
    x: Arrays,
    sums: Arrays,
    place: Place,
    options: AttentionOptions,
) -> Arrays:
    """Updates `sums` by the step that `begin` gives, on each tile in which some pair may attend."""
    extent = extent_of(x)
    queries, keys = extent["t"], extent["s"]
    if 0 in extent.values():
        return sums
    sizes, limit = choose_tile(extent, options, platform), x["key_limit"]
    counts = {dim: extent[dim] // sizes[dim] for dim in extent if dim not in ("t", "s")}

    start, stop = _query_range(x, place, options)
    of_keys = [name for name in x | sums if primal_of(name) in ("key", "value")]

    def visit_heads(number: Index, sums: Arrays) -> Arrays:
        starts: dict[Dim, Index] = {}
        for dim, count in reversed(counts.items()):
            starts[dim] = lax.rem(number, jnp.int32(count)) * sizes[dim]
            number = lax.div(number, jnp.int32(count))
        heads = ScoreTile(starts, sizes)
        # Every tile of queries goes over these heads' keys, faster if they are contiguous.
        live = (
            jnp.arange(keys, dtype=jnp.int32)[:, None] < heads.cut("key_limit", limit)[..., None, :]
        )
        ours = x | {
            name: jnp.where(live[..., None], heads.cut(name, x[name]), 0)
            for name in of_keys
            if name in x
        }
        cut = {name: heads.cut(name, sums[name]) for name in of_keys if name in sums}

        def visit_rows(first: jax.Array, sums: Arrays, turn: jax.Array | None = None) -> Arrays:
            tile = ScoreTile(starts | {"t": jnp.minimum(first, queries - sizes["t"])}, sizes)
            rows = Rows(ours, tile, first, place, options)
            return _sweep_keys(begin(rows, Products(rows, platform)), rows, sums, turn)

        if platform == "gpu" and not is_exported(queries, keys):
            firsts, turns = jnp.asarray(_listed_tiles(extent, sizes, place, options))
            rest = repeat(len(firsts), lambda i, s: visit_rows(firsts[i], s, turns[i]), sums | cut)
        else:
            tiles = 1 if sizes["t"] == queries else -((start - stop) // sizes["t"])
            rest = repeat(tiles, lambda i, s: visit_rows(start + i * sizes["t"], s), sums | cut)
        return rest | {name: heads.paste(name, sums[name], rest[name]) for name in cut}

    count = math.prod(counts.values())
    if platform == "gpu":
        return if_in_reach(lambda sums: repeat(count, visit_heads, sums), x, sums, place, options)
    return repeat(1 if count == 1 else jnp.where(start < stop, count, 0), visit_heads, sums)


def _listed_tiles(
    extent: TileLengths, sizes: TileLengths, place: Place, options: AttentionOptions
) -> np.ndarray:
    """For each tile: its first query, and how many tiles of keys in their reach come before it."""
    before, after, shift = options.before, options.after, place.query_offset - place.key_offset
    listed = []
    for first in range(0, extent["t"], sizes["t"]):
        start, stop = 0, extent["s"]
        if not isinstance(shift, jax.Array):
            position = min(first, extent["t"] - sizes["t"]) + int(shift)
            start = start if before is None else max(start, position - before)
            stop = stop if after is None else min(stop, position + sizes["t"] + after)
        elif before is not None and after is not None:
            stop = min(stop, before + sizes["t"] + after)
        listed += [(first, turn) for turn, _ in enumerate(range(start, stop, sizes["s"]))]
    return np.asarray(listed, np.int32).T


def if_in_reach(
    visit: Callable[[Arrays], Arrays],
    x: Arrays,
    sums: Arrays,
    place: Place,
    options: AttentionOptions,
) -> Arrays:
    """`visit(sums)`, unless the window rules out the whole block. A GPU waits once to find out."""
    if not (place.on_ring and options.windowed):
        return visit(sums)
    start, stop = _query_range(x, place, options)
    return lax.cond(start < stop, visit, lambda sums: sums, sums)


def _query_range(x: Arrays, place: Place, options: AttentionOptions) -> tuple[jax.Array, jax.Array]:
    """The queries of the block that the window and the lengths leave some key to."""
    shift, keys = place.key_offset - place.query_offset, x["key_limit"].max()
    start, stop = jnp.int32(0), jnp.where(keys > 0, x["query_limit"].max(), 0)
    if options.after is not None:
        start = jnp.maximum(start, shift - options.after)
    if options.before is not None:
        stop = jnp.minimum(stop, shift + keys + options.before)
    return start, stop


def _sweep_keys(step: TileStep, rows: Rows, sums: Arrays, turn: jax.Array | None) -> Arrays:
    """Visits every tile of keys that `rows` may see, or only the one of that `turn`."""
    keys, size = rows.x["key"].shape[-3], rows.tile.sizes["s"]
    start, stop = rows.key_range()
    wanted = rows.wanted_keys()

    def next_wanted(first: jax.Array) -> jax.Array:
        if wanted is None:
            return first
        index = jnp.arange(keys, dtype=jnp.int32)
        return jnp.where(wanted & (index >= first), index, keys).min()

    def visit(carry: tuple[jax.Array, Arrays, Arrays]) -> tuple[jax.Array, Arrays, Arrays]:
        first, running, shared = carry
        columns = Columns(rows, jnp.minimum(first, keys - size), first)
        running, parts = step(columns, running)
        shared = {name: columns.tile.add(name, x, parts[name]) for name, x in shared.items()}
        # XLA takes a loop for empty if a constant step passes a constant end at the first turn.
        return next_wanted(jnp.minimum(first + size, keys)), running, shared

    shared = {name: x for name, x in sums.items() if "s" in letters_of(name)}
    old = {name: rows.tile.read(name, x) for name, x in sums.items() if name not in shared}
    if turn is None:
        carry = next_wanted(start), old, shared
        _, new, shared = lax.while_loop(lambda carry: carry[0] < stop, visit, carry)
    elif "key_segments" in rows.x:
        # Packed segments rule out most tiles, which is worth a wait for the host.
        carry = start + turn * size, old, shared
        is_wanted = next_wanted(carry[0]) < jnp.minimum(carry[0] + size, stop)
        _, new, shared = lax.cond(is_wanted, visit, lambda carry: carry, carry)
    else:
        _, new, shared = visit((start + turn * size, old, shared))
    return shared | {
        name: rows.tile.write(name, sums[name], rows.where_live(x, old[name]))
        for name, x in new.items()
    }
