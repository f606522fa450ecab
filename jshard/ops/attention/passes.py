"""Runs one device's share of the forward, tangent or backward pass over all its blocks of keys.

The names of the arrays say which pass is meant. With no partitions, the share is all of it::

    run(x, ["out", "peak", "total"], division, options)  # The forward pass.
    run(x | results | {"d_out": cotangent}, ["d_key"], division, options)  # The keys' gradient.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import local_mask
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import repeat
from jshard.exchange.scope import spanning
from jshard.ops.attention import blockwise, higher_order, operands
from jshard.ops.attention.blockwise import BlockKernel, reciprocal
from jshard.ops.attention.operands import AttentionOptions, Dim, Index, Place, as_int32, dims_of
from jshard.ops.attention.ring import Visit, circulate
from jshard.ops.attention.tiles import ScoreTile, TileLengths
from jshard.ops.attention.work_split import Division
from jshard.ops.derivatives import Arrays, directions_of, primal_of


def _kernel(plain: BlockKernel, options: AttentionOptions) -> BlockKernel:
    """`plain`, or the fused kernel in its place. Pallas and tokamax are slow to import."""
    if options.implementation == "xla":
        return plain
    module = "tpu" if options.implementation == "pallas" else options.implementation
    return importlib.import_module(f"{__package__}.{module}").run


def _limit(x: Arrays, side: str, offset: Index, size: Index, division: Division) -> Any:
    """The "query_limit" or "key_limit" of a block. It stays a NumPy array if it is static."""
    dims = dims_of(f"{side}_limit", x["query"].ndim - 4 + len(operands.DIMS[f"{side}_limit"]))
    limit: np.ndarray | jax.Array = np.ones([1] * len(dims), np.int32) * as_int32(size)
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


def _pad_for_cuts(
    name: str, x: jax.Array, division: Division, capacities: TileLengths
) -> jax.Array:
    """Lets a block be cut at any offset of a whole sequence, and a folded block in equal halves."""

    def missing(dim: Dim, length: int) -> int:
        if dim not in capacities or dim not in division.partitions:
            return 0
        if dim in division.sharded[name]:
            return length % 2 if division.folded else 0
        return 0 if length == 1 else capacities[dim]

    widths = [(0, missing(*pair)) for pair in zip(dims_of(name, x.ndim), x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


def _visitor(
    kernel: BlockKernel,
    x: Arrays,
    division: Division,
    capacities: TileLengths,
    options: AttentionOptions,
) -> Visit:
    """The function that adds to the sums the key block that is here after `step` rotations."""
    lengths = [division.length(dim, capacity) for dim, capacity in capacities.items()]

    def meet(halves: dict[Dim, Index], step: Index, arrays: Arrays, sums: Arrays) -> Arrays:
        query_offset, query_size = division.rows("t", capacities["t"], 0, halves["t"])
        key_offset, key_size = division.rows("s", capacities["s"], step, halves["s"])
        # An array that has a sequence whole is cut at the block's place in it.
        offsets = {"t": query_offset, "s": key_offset}
        starts = (
            {dim: halves[dim] * capacities[dim] for dim in halves} if division.folded else offsets
        )
        block = ScoreTile({dim: jnp.int32(start) for dim, start in starts.items()}, capacities)
        arrays = {name: block.cut(name, a) for name, a in arrays.items()}
        arrays["query_limit"] = _limit(x, "query", query_offset, query_size, division)
        arrays["key_limit"] = _limit(x, "key", key_offset, key_size, division)
        ours = {name: block.cut(name, a) for name, a in sums.items()}
        offsets_and_lengths = map(as_int32, (query_offset, key_offset, *lengths))
        place = Place._make([*offsets_and_lengths, bool(division.ring)])
        ours = kernel(arrays, ours, place, options)
        return {name: block.paste(name, a, ours[name]) for name, a in sums.items()}

    def visit(step: Index, visiting: Arrays, sums: Arrays) -> Arrays:
        def meet_halves(pair: Index, sums: Arrays) -> Arrays:
            return meet({"t": pair >> 1, "s": pair & 1}, step, x | visiting, sums)

        return repeat(4 if division.folded else 1, meet_halves, sums)

    return visit


def _sum_blocks(
    kernel: BlockKernel, x: Arrays, sums: Arrays, division: Division, options: AttentionOptions
) -> Arrays:
    shapes = {name: a.shape for name, a in sums.items()}
    capacities: TileLengths = {"t": x["query"].shape[-4], "s": x["key"].shape[-3]}
    if division.folded:
        capacities = {dim: -(-capacity // 2) for dim, capacity in capacities.items()}
    x, sums = (
        {name: _pad_for_cuts(name, a, division, capacities) for name, a in group.items()}
        for group in (x, sums)
    )
    x = division.trade_halves(x)
    visit = _visitor(kernel, x, division, capacities, options)
    if not division.ring or lax.axis_size(division.ring) == 1:
        sums = visit(0, {}, sums)
    else:
        keys = {name: a for name, a in x.items() if "s" in division.sharded[name]}
        zeros = {name: sums.pop(name) for name in shapes if "s" in division.sharded[name]}
        sums = circulate(visit, keys, sums, zeros, division.ring)
    sums = division.trade_halves(sums)
    return {name: lax.slice(sums[name], [0] * len(shape), shape) for name, shape in shapes.items()}


def _forward(x: Arrays, division: Division, options: AttentionOptions) -> Arrays:
    sums = _sum_blocks(
        _kernel(blockwise.forward, options), x, operands.empty_softmax(x), division, options
    )
    out, peak, total = sums["out"], sums["peak"], sums["total"]
    if axes := division.axes_to_sum("out"):
        ours, peak = peak, lax.pmax(peak, spanning(axes))
        decay = jnp.exp(ours - peak)
        out, total = all_reduce(out * decay[..., None], axes), all_reduce(total * decay, axes)
    return {"out": out * reciprocal(total)[..., None], "peak": peak, "total": total}


def _backward(x: Arrays, zeros: Arrays, division: Division, options: AttentionOptions) -> Arrays:
    dtype = x["total"].dtype
    x = x | {"mean": (x["d_out"].astype(dtype) * x["out"].astype(dtype)).sum(-1)}
    if options.implementation in ("xla", "pallas"):
        del x["out"]
    kernel = _kernel(blockwise.backward, options)
    return _sum_blocks(kernel, x, zeros, division, options)


def _higher(x: Arrays, zeros: Arrays, division: Division, options: AttentionOptions) -> Arrays:
    """A derivative of the second order or above, which no fused kernel has."""
    d_out, x = x.get("d_out"), {name: a for name, a in x.items() if primal_of(name) != "out"}
    empty = jnp.zeros_like(x["total"], shape=(*x["total"].shape, higher_order.width(x)))
    moments = _sum_blocks(higher_order.moments, x, {"moments": empty}, division, options)["moments"]
    moments = all_reduce(moments, division.axes_to_sum("moments"))
    output = functools.partial(higher_order.output, order=len(directions_of(x)))
    if d_out is None:
        return {"d_out": output(moments)}
    (x["moments_cotangent"],) = jax.vjp(output, moments)[1](d_out.astype(moments.dtype))
    return _summed(_sum_blocks(higher_order.backward, x, zeros, division, options), division)


def _summed(sums: Arrays, division: Division) -> Arrays:
    return {name: all_reduce(a, division.axes_to_sum(name)) for name, a in sums.items()}


def run(x: Arrays, outputs: Sequence[str], division: Division, options: AttentionOptions) -> Arrays:
    """This device's blocks of `outputs`, in float32 or wider, by the pass that gives them."""
    if "out" in outputs:
        return _forward(x, division, options)
    dtype = operands.accumulator_dtype(x["query"].dtype)
    zeros = {name: jnp.zeros_like(x[primal_of(name)], dtype) for name in outputs}
    if len(directions_of(x)) + ("d_out" in x) > 1:
        return _higher(x, zeros, division, options)
    if "d_out" in x:
        return _summed(_backward(x, zeros, division, options), division)
    return _summed(_sum_blocks(blockwise.tangent, x, zeros, division, options), division)
