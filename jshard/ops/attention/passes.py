"""One device's share of the forward, tangent or backward pass. With no partitions, all of it."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import rotate
from jshard.ops.attention.blockwise import reciprocal
from jshard.ops.attention.division import Division
from jshard.ops.attention.operands import (
    DIMS,
    AttentionOptions,
    Dim,
    Index,
    Place,
    accumulator_dtype,
    as_int32,
    dims_of,
    empty_softmax,
)
from jshard.ops.attention.tiles import Lengths, Tile, repeat
from jshard.ops.derivatives import Arrays

# The module with the block kernels of each implementation. Pallas is slow to import.
BLOCK_KERNELS = {"xla": "blockwise", "pallas": "tpu", "cudnn": "cudnn"}


def _limit(x: Arrays, side: str, offset: Index, size: Index, division: Division) -> Any:
    """The "query_limit" or "key_limit" of a block. It stays a NumPy array if it is static."""
    dims = dims_of(f"{side}_limit", x["query"].ndim - 4 + len(DIMS[f"{side}_limit"]))
    limit: np.ndarray | jax.Array = np.ones([1] * len(dims), np.int32) * size
    if (lengths := x.get(f"{side}_lengths")) is not None:
        lengths = jnp.expand_dims(lengths, range(lengths.ndim, len(dims)))
        limit = jnp.clip(lengths - offset, 0, limit)
    for axis, dim in enumerate(dims):
        if dim in division.partitions and division.partitions[dim].has_padding:
            others = [i for i in range(len(dims)) if i != axis]
            limit = jnp.where(
                jnp.expand_dims(local_mask(division.partitions[dim]), others), limit, 0
            )
    return limit


def _pad_for_cuts(name: str, x: jax.Array, division: Division, capacities: Lengths) -> jax.Array:
    """Lets a block be cut at any offset of a whole sequence, and a folded block in equal halves."""

    def missing(dim: Dim, length: int) -> int:
        if dim not in capacities or dim not in division.partitions:
            return 0
        if dim in division.sharded[name]:
            return length % 2 if division.folded else 0
        return 0 if length == 1 else capacities[dim]

    widths = [(0, missing(*pair)) for pair in zip(dims_of(name, x.ndim), x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


Visit = Callable[[Index, Arrays, Arrays], Arrays]


def _visitor(
    kind: str, x: Arrays, division: Division, capacities: Lengths, options: AttentionOptions
) -> Visit:
    """The function that adds to the sums the key block that is here after `step` rotations."""
    module = importlib.import_module(f"{__package__}.{BLOCK_KERNELS[options.implementation]}")
    lengths = [division.length(dim, capacity) for dim, capacity in capacities.items()]

    def meet(halves: dict[Dim, Index], step: Index, arrays: Arrays, sums: Arrays) -> Arrays:
        query_offset, query_size = division.rows("t", capacities["t"], 0, halves["t"])
        key_offset, key_size = division.rows("s", capacities["s"], step, halves["s"])
        # An array that has a sequence whole is cut at the block's place in it.
        offsets = {"t": query_offset, "s": key_offset}
        starts = (
            {dim: halves[dim] * capacities[dim] for dim in halves} if division.folded else offsets
        )
        block = Tile({dim: jnp.int32(start) for dim, start in starts.items()}, capacities)
        arrays = {name: block.cut(name, a) for name, a in arrays.items()}
        arrays["query_limit"] = _limit(x, "query", query_offset, query_size, division)
        arrays["key_limit"] = _limit(x, "key", key_offset, key_size, division)
        ours = {name: block.cut(name, a) for name, a in sums.items()}
        place = Place(*map(as_int32, (query_offset, key_offset, *lengths)))
        ours = getattr(module, kind)(arrays, ours, place, options)
        return {name: block.paste(name, a, ours[name]) for name, a in sums.items()}

    def visit(step: Index, visiting: Arrays, sums: Arrays) -> Arrays:
        def meet_halves(pair: jax.Array, sums: Arrays) -> Arrays:
            return meet({"t": pair >> 1, "s": pair & 1}, step, x | visiting, sums)

        return repeat(4 if division.folded else 1, meet_halves, sums)

    return visit


def _circulate(visit: Visit, keys: Arrays, sums: Arrays, ring: tuple[str, ...]) -> Arrays:
    """Visits every key block. No transfer depends on the visit that it runs beside."""

    def hop(step: jax.Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        keys, sums = carry
        return rotate(keys, ring), visit(step, keys, sums)

    hops = lax.axis_size(ring) - 1
    return visit(hops, *repeat(hops, hop, (keys, sums)))


def _circulate_with_sums(
    visit: Visit, keys: Arrays, sums: Arrays, zeros: Arrays, ring: tuple[str, ...]
) -> Arrays:
    """Like `_circulate`, with sums of the shape of `zeros` that belong to each key block.

    They follow their block one step behind, and the last visit is to this device's own block, so
    that their transfers too have a visit to run beside.
    """
    hops = lax.axis_size(ring) - 1

    def add(step: Index, keys: Arrays, sums: Arrays, arriving: Arrays) -> tuple[Arrays, Arrays]:
        new = visit(step, keys, sums | zeros)
        return {name: new[name] for name in sums}, {n: new[n] + arriving[n] for n in zeros}

    def hop(step: jax.Array, carry: tuple[Arrays, Arrays, Arrays]) -> tuple[Arrays, ...]:
        keys, sums, leaving = carry
        arriving = rotate(leaving, ring) if hops > 1 else zeros
        return rotate(keys, ring), *add(step + 1, keys, sums, arriving)

    _, sums, leaving = repeat(hops, hop, (rotate(keys, ring), sums, zeros))
    sums, of_keys = add(0, keys, sums, rotate(leaving, ring))
    return sums | of_keys


def _sum_blocks(
    kind: str, x: Arrays, sums: Arrays, division: Division, options: AttentionOptions
) -> Arrays:
    shapes = {name: a.shape for name, a in sums.items()}
    capacities: Lengths = {"t": x["query"].shape[-4], "s": x["key"].shape[-3]}
    if division.folded:
        capacities = {dim: -(-capacity // 2) for dim, capacity in capacities.items()}
    x, sums = (
        {name: _pad_for_cuts(name, a, division, capacities) for name, a in group.items()}
        for group in (x, sums)
    )
    x = division.trade_halves(x)
    visit = _visitor(kind, x, division, capacities, options)
    if not division.ring or lax.axis_size(division.ring) == 1:
        sums = visit(0, {}, sums)
    else:
        keys = {name: a for name, a in x.items() if "s" in division.sharded[name]}
        zeros = {name: sums.pop(name) for name in shapes if "s" in division.sharded[name]}
        if zeros:
            sums = _circulate_with_sums(visit, keys, sums, zeros, division.ring)
        else:
            sums = _circulate(visit, keys, sums, division.ring)
    sums = division.trade_halves(sums)
    return {name: lax.slice(sums[name], [0] * len(shape), shape) for name, shape in shapes.items()}


def _forward(x: Arrays, division: Division, options: AttentionOptions) -> Arrays:
    sums = _sum_blocks("forward", x, empty_softmax(x), division, options)
    out, peak, total = sums["out"], sums["peak"], sums["total"]
    if axes := division.axes_to_sum("out"):
        ours, peak = peak, lax.pmax(peak, axes)
        decay = jnp.exp(ours - peak)
        out, total = all_reduce(out * decay[..., None], axes), all_reduce(total * decay, axes)
    return {"out": out * reciprocal(total)[..., None], "peak": peak, "total": total}


def run(x: Arrays, outputs: Sequence[str], division: Division, options: AttentionOptions) -> Arrays:
    """This device's blocks of `outputs`, in float32 or wider, by the pass that gives them."""
    if "out" in outputs:
        return _forward(x, division, options)
    dtype = accumulator_dtype(x["query"].dtype)
    zeros = {name: jnp.zeros_like(x[name.removeprefix("d_")], dtype) for name in outputs}
    if "d_out" in outputs:
        sums = _sum_blocks("tangent", x, zeros, division, options)
    else:
        mean = (x["d_out"].astype(dtype) * x["out"].astype(dtype)).sum(-1)
        x = {name: a for name, a in x.items() if name != "out"} | {"mean": mean}
        division = division._replace(
            sharded={**division.sharded, "mean": division.sharded["total"]}
        )
        sums = _sum_blocks("backward", x, zeros, division, options)
    return {name: all_reduce(a, division.axes_to_sum(name)) for name, a in sums.items()}
