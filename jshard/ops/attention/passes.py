"""One device's share of the forward, tangent or backward pass. With no partitions, all of it.

The mesh axes that split the keys are of two kinds. Those that split the queries too form a ring,
round which the key blocks travel. Over the others the keys stay put and the results are merged.
"""

import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.exchange.local import all_offsets, all_sizes, local_mask, local_offset, local_size
from jshard.exchange.reduce import all_reduce
from jshard.exchange.ring import rotate
from jshard.layout import Partition
from jshard.ops.attention.blockwise import reciprocal
from jshard.ops.attention.operands import (
    DIMS,
    Arrays,
    Dim,
    Options,
    Place,
    accumulator_dtype,
    dims_of,
    empty_softmax,
)
from jshard.ops.attention.tiles import Extent, Tile, repeat

# The module with the block kernels of each implementation. Pallas is slow to import.
BLOCK_KERNELS = {"xla": "blockwise", "pallas": "tpu", "cudnn": "cudnn"}


@dataclasses.dataclass(frozen=True)
class Split:
    """How the work is split: the partition of each sharded dim, and each array's sharded dims.

    With `halo`, shard `i` holds the keys `halo[i]`, as `[lo, hi)`, and needs no others.
    """

    partitions: Mapping[Dim, Partition]
    sharded: Mapping[str, frozenset[Dim]]
    halo: tuple[tuple[int, int], ...] | None

    def axes(self, *dims: Dim) -> tuple[str, ...]:
        return tuple(a for dim in dims if dim in self.partitions for a in self.partitions[dim].axes)

    @property
    def ring(self) -> tuple[str, ...]:
        return () if self.halo else tuple(a for a in self.axes("s") if a in self.axes("t"))

    def axes_to_sum(self, name: str) -> tuple[str, ...]:
        """The mesh axes over which the devices hold different terms of the result `name`."""
        own = self.axes(*self.sharded.get(name, ()))
        return tuple(a for a in dict.fromkeys(self.axes(*self.partitions)) if a not in own)

    def key_rows(self, step: Any) -> tuple[Any, Any]:
        """The offset and the size of the key block that is here after `step` rotations."""
        keys = self.partitions["s"]
        if self.halo:
            offsets, ends = np.asarray(self.halo, np.int32).T
            sizes = ends - offsets
        else:
            offsets, sizes = all_offsets(keys), all_sizes(keys)
        at = {axis: lax.axis_index(axis) for axis in keys.axes}
        if self.ring:
            owner = (lax.axis_index(self.ring) - step) % lax.axis_size(self.ring)
            at |= zip(self.ring, jnp.unravel_index(owner, [lax.axis_size(a) for a in self.ring]))
        shape = [lax.axis_size(axis) for axis in keys.axes]
        return tuple(jnp.asarray(table).reshape(shape)[*at.values()] for table in (offsets, sizes))


def _limit(x: Arrays, side: str, offset: Any, size: Any, split: Split) -> Any:
    """The "query_limit" or "key_limit" of a block. It stays a NumPy array if it is static."""
    dims = dims_of(f"{side}_limit", x["query"].ndim - 4 + len(DIMS[f"{side}_limit"]))
    limit = np.ones([1] * len(dims), np.int32) * size
    if (lengths := x.get(f"{side}_lengths")) is not None:
        lengths = jnp.expand_dims(lengths, range(lengths.ndim, len(dims)))
        limit = jnp.clip(lengths - offset, 0, limit)
    for axis, dim in enumerate(dims):
        if dim in split.partitions and split.partitions[dim].has_padding:
            others = [i for i in range(len(dims)) if i != axis]
            limit = jnp.where(jnp.expand_dims(local_mask(split.partitions[dim]), others), limit, 0)
    return limit


def _pad_whole_dims(name: str, x: jax.Array, split: Split, capacities: Extent) -> jax.Array:
    """Where `x` holds a whole sharded sequence, lets a block be cut from it at any offset."""
    sharded = split.sharded.get(name, ())
    widths = [
        (0, capacities[dim])
        if dim in ("t", "s") and dim in split.partitions and dim not in sharded and length != 1
        else (0, 0)
        for dim, length in zip(dims_of(name, x.ndim), x.shape, strict=True)
    ]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


Visit = Callable[[Any, Arrays, Arrays], Arrays]


def _visitor(kind: str, x: Arrays, split: Split, capacities: Extent, options: Options) -> Visit:
    """The function that adds to the sums the key block that is here after `step` rotations."""
    module = importlib.import_module(f"{__package__}.{BLOCK_KERNELS[options.implementation]}")
    queries, keys = split.partitions.get("t"), split.partitions.get("s")
    query_offset = local_offset(queries) if queries else 0
    query_size = local_size(queries) if queries else capacities["t"]
    query_limit = _limit(x, "query", query_offset, query_size, split)
    lengths = [
        all_sizes(p).sum(dtype=np.int32) if p else capacity
        for p, capacity in zip((queries, keys), capacities.values(), strict=True)
    ]

    def visit(step: Any, visiting: Arrays, sums: Arrays) -> Arrays:
        key_offset, key_size = split.key_rows(step) if keys else (0, capacities["s"])
        block = Tile({"t": jnp.int32(query_offset), "s": jnp.int32(key_offset)}, capacities)
        arrays = {name: block.cut(name, a) for name, a in (x | visiting).items()}
        arrays["query_limit"] = query_limit
        arrays["key_limit"] = _limit(x, "key", key_offset, key_size, split)
        ours = {name: block.cut(name, a) for name, a in sums.items()}
        place = Place(*(_int32(n) for n in (query_offset, key_offset, *lengths)))
        ours = getattr(module, kind)(arrays, ours, place, options)
        return {name: block.paste(name, a, ours[name]) for name, a in sums.items()}

    return visit


def _int32(n: Any) -> Any:
    return n if isinstance(n, jax.Array) else np.int32(n)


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

    def add(step: Any, keys: Arrays, sums: Arrays, arriving: Arrays) -> tuple[Arrays, Arrays]:
        new = visit(step, keys, sums | zeros)
        return {name: new[name] for name in sums}, {n: new[n] + arriving[n] for n in zeros}

    def hop(step: jax.Array, carry: tuple[Arrays, Arrays, Arrays]) -> tuple[Arrays, ...]:
        keys, sums, leaving = carry
        arriving = rotate(leaving, ring) if hops > 1 else zeros
        return rotate(keys, ring), *add(step + 1, keys, sums, arriving)

    _, sums, leaving = repeat(hops, hop, (rotate(keys, ring), sums, zeros))
    sums, of_keys = add(0, keys, sums, rotate(leaving, ring))
    return sums | of_keys


def _sum_blocks(kind: str, x: Arrays, sums: Arrays, split: Split, options: Options) -> Arrays:
    shapes = {name: a.shape for name, a in sums.items()}
    capacities: Extent = {"t": x["query"].shape[-4], "s": x["key"].shape[-3]}
    x, sums = (
        {name: _pad_whole_dims(name, a, split, capacities) for name, a in group.items()}
        for group in (x, sums)
    )
    visit = _visitor(kind, x, split, capacities, options)
    if not split.ring or lax.axis_size(split.ring) == 1:
        sums = visit(0, {}, sums)
    else:
        keys = {name: a for name, a in x.items() if "s" in split.sharded[name]}
        zeros = {name: sums.pop(name) for name in shapes if "s" in split.sharded[name]}
        if zeros:
            sums = _circulate_with_sums(visit, keys, sums, zeros, split.ring)
        else:
            sums = _circulate(visit, keys, sums, split.ring)
    return {name: lax.slice(sums[name], [0] * len(shape), shape) for name, shape in shapes.items()}


def _forward(x: Arrays, split: Split, options: Options) -> Arrays:
    sums = _sum_blocks("forward", x, empty_softmax(x), split, options)
    out, peak, total = sums["out"], sums["peak"], sums["total"]
    if axes := split.axes_to_sum("out"):
        ours, peak = peak, lax.pmax(peak, axes)
        decay = jnp.exp(ours - peak)
        out, total = all_reduce(out * decay[..., None], axes), all_reduce(total * decay, axes)
    return {"out": out * reciprocal(total)[..., None], "peak": peak, "total": total}


def run(x: Arrays, outputs: Sequence[str], split: Split, options: Options) -> Arrays:
    """This device's blocks of `outputs`, in float32 or wider, by the pass that gives them."""
    if "out" in outputs:
        return _forward(x, split, options)
    dtype = accumulator_dtype(x["query"].dtype)
    zeros = {name: jnp.zeros(x[name.removeprefix("d_")].shape, dtype) for name in outputs}
    sums = _sum_blocks("tangent" if "d_out" in outputs else "backward", x, zeros, split, options)
    return {name: all_reduce(a, split.axes_to_sum(name)) for name, a in sums.items()}
