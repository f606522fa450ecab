"""Has the Pallas TPU kernels for one block of queries against one block of keys.

`run` stands in for `blockwise.forward` and `blockwise.backward`. Queries run along the lanes, so a
row's peak and total are dense vectors. Offsets and true sizes are prefetched scalars, and a tile
that they rule out is neither copied nor computed. Other platforms interpret the kernels, slowly.

A tile has a multiple of 128 rows, and at most 512. So a block of 700 rows is two tiles of 384.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jshard.ops.attention import blockwise, dropout, operands, pallas
from jshard.ops.attention.operands import AttentionOptions, Dim, Place, letters_of, live_rows
from jshard.ops.derivatives import Arrays

_LANES = 128
_TILE = 512

# The dims of the kernels' own arrays. The last two make a tile; "1" is a dim of length 1.
_DIMS = {
    "query": "kgdt",
    "key": "ksd",
    "key_transposed": "kds",
    "value": "kse",
    "value_transposed": "kes",
    "bias": "kgst",
    "query_segments": "1t",
    "key_segments": "s1",
    "out": "kget",
    "peak": "kg1t",
    "total": "kg1t",
    "share": "kg1t",
    "mean": "kg1t",
    "d_query": "kgdt",
    "d_key": "ksd",
    "d_value": "kse",
    "d_out": "kget",
}
# The columns of the table of scalars, which has a row for each head of each batch entry.
_SCALARS = ("query_offset", "key_offset", "query_length", "key_length", "query_limit", "key_limit")
_DROPOUT_SCALARS = ("stream", "seed0", "seed1")

Refs = dict[str, Any]


def _tile(capacity: int) -> int:
    count = pl.cdiv(capacity, _TILE)
    return pl.cdiv(capacity, count * _LANES) * _LANES


@dataclasses.dataclass(frozen=True)
class _Grid:
    """The tiles of a block. `order` is the order of the loops inside a key head."""

    extent: dict[Dim, int]
    order: str
    options: AttentionOptions

    @property
    def heads(self) -> dict[Dim, int]:
        return {dim: n for dim, n in self.extent.items() if dim not in ("t", "s")}

    @property
    def tile(self) -> dict[Dim, int]:
        return {dim: _tile(self.extent[dim]) for dim in "ts"}

    @property
    def counts(self) -> dict[Dim, int]:
        loops = (*list(self.heads)[:-1], *self.order)
        return {dim: pl.cdiv(self.extent[dim], self.tile.get(dim, 1)) for dim in loops}

    def scalars(self, at: dict[Dim, Any], table: Any) -> dict[str, Any]:
        names = _SCALARS + (_DROPOUT_SCALARS if self.options.dropout_rate else ())
        row = 0
        for dim, count in self.heads.items():
            row = row * count + at[dim]
        return {name: table[row * len(names) + i] for i, name in enumerate(names)}

    def live_tiles(self, at: dict[Dim, Any], scalars: dict[str, Any]) -> tuple[Any, Any]:
        """The range of the innermost loop outside which no pair attends."""
        inner, outer = self.order[-1], "t" if self.order[-1] == "s" else "s"
        limit = {"t": scalars["query_limit"], "s": scalars["key_limit"]}
        shift = scalars["query_offset"] - scalars["key_offset"]
        before, after = self.options.before, self.options.after
        if inner == "t":
            shift, before, after = -shift, after, before
        first = at[outer] * self.tile[outer]
        start, stop = jnp.int32(0), jnp.where(first < limit[outer], limit[inner], 0)
        if before is not None:
            start = jnp.maximum(0, first + shift - before)
        if after is not None:
            stop = jnp.clip(first + self.tile[outer] + shift + after, 0, stop)
        size = jnp.int32(self.tile[inner])
        return lax.div(start, size), lax.div(stop + size - 1, size)

    def spec(self, name: str, shape: tuple[int, ...]) -> pl.BlockSpec:
        dims = (*range(len(self.heads) - 2), *_DIMS[name])
        lengths = dict(zip(dims, shape, strict=True))

        def index(*args: Any) -> tuple[Any, ...]:
            at = dict(zip(self.counts, args[:-1], strict=True))
            # A dead step asks for its nearest live tile, which Pallas then does not copy again.
            start, stop = self.live_tiles(at, self.scalars(at, args[-1]))
            inner = self.order[-1]
            at[inner] = jnp.maximum(0, jnp.minimum(jnp.maximum(at[inner], start), stop - 1))
            return tuple(at[d] if d in at and lengths[d] > 1 else jnp.int32(0) for d in dims)

        block = [
            None if d in self.heads else min(n, self.tile.get(d, n)) for d, n in lengths.items()
        ]
        return pl.BlockSpec(block, index)


def _to_kernel(x: jax.Array, dims: str, name: str, grid: _Grid) -> jax.Array:
    """Reorders `x` from `dims` to those of the kernel's array `name`, in whole tiles."""
    wanted = _DIMS[name]
    x = jnp.einsum(f"...{dims}->...{wanted.replace('1', '')}", x)
    if "1" in wanted:
        x = jnp.expand_dims(x, wanted.index("1") - len(wanted))
    widths = [(0, 0)] * x.ndim
    for axis in (-2, -1):
        if wanted[axis] in grid.tile and (name != "bias" or x.shape[axis] > 1):
            widths[axis] = (0, -x.shape[axis] % grid.tile[wanted[axis]])
    return jnp.pad(x, widths)


def _from_kernel(x: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
    if "1" in _DIMS[name]:
        x = x.squeeze(-2)
    x = jnp.einsum(f"...{_DIMS[name].replace('1', '')}->...{letters_of(name)}", x)
    return lax.slice(x, (0,) * x.ndim, shape)


def _inputs(x: Arrays, names: tuple[str, ...], grid: _Grid) -> Arrays:
    """The kernel's arrays, with zeros in dead rows: a weight of 0 would not cancel a NaN."""
    live = dict(zip("ts", live_rows(x)))
    inputs = {}
    for name in names:
        source = name.removesuffix("_transposed")
        dims = letters_of("total" if name == "share" else source)
        alive = live[dims[0]][..., None] if dims[-1] in "de" else live[dims[0]]
        inputs[name] = _to_kernel(jnp.where(alive, x[source], 0), dims, name, grid)
    if "bias" in x or "mask" in x:
        bias = x["bias"].astype(jnp.float32) if "bias" in x else jnp.float32(0)
        bias = jnp.where(x.get("mask", True), bias, -jnp.inf)
        inputs["bias"] = _to_kernel(bias, letters_of("bias"), "bias", grid)
    for name in ("query_segments", "key_segments"):
        if name in x:
            inputs[name] = _to_kernel(x[name].astype(jnp.int32), letters_of(name), name, grid)
    return inputs


def _table(x: Arrays, place: Place, grid: _Grid) -> jax.Array:
    columns = [*place[:4], x["query_limit"], x["key_limit"][..., None]]
    if grid.options.dropout_rate:
        columns += [x["stream"], x["seed"][..., 0, None, None], x["seed"][..., 1, None, None]]
    shape = tuple(grid.heads.values())
    return jnp.stack([jnp.broadcast_to(jnp.int32(c), shape) for c in columns], -1).ravel()


class _Step:
    """One tile inside a kernel. Scores are `[keys, queries]`."""

    def __init__(self, grid: _Grid, at: dict[Dim, Any], scalars: dict[str, Any], refs: Refs):
        self.options, self.scalars, self.refs = grid.options, scalars, refs
        shape = (grid.tile["s"], grid.tile["t"])
        keys = at["s"] * shape[0] + lax.broadcasted_iota(jnp.int32, shape, 0)
        queries = at["t"] * shape[1] + lax.broadcasted_iota(jnp.int32, shape, 1)
        allowed = (keys < scalars["key_limit"]) & (queries < scalars["query_limit"])
        self.keys, self.queries = keys + scalars["key_offset"], queries + scalars["query_offset"]
        allowed &= self.options.in_window(self.keys - self.queries)
        if "key_segments" in refs:
            allowed &= refs["key_segments"][...] == refs["query_segments"][...]
        if "bias" in refs:
            allowed &= jnp.broadcast_to(refs["bias"][...], shape) != -jnp.inf
        self.allowed = allowed

    def dot(self, a: jax.Array, b: jax.Array, b_axis: int = 0) -> jax.Array:
        dtype = self.refs["query"].dtype
        return pallas.dot(a.astype(dtype), b.astype(dtype), (1, b_axis), self.options.precision)

    def scores(self) -> jax.Array:
        scores = self.dot(self.refs["key"][...], self.refs["query"][...]) * self.options.scale
        if "bias" in self.refs:
            scores += self.refs["bias"][...]
        return jnp.where(self.allowed, scores, -jnp.inf)

    @functools.cached_property
    def _keeps(self) -> jax.Array:
        def word(x: Any) -> jax.Array:
            return lax.bitcast_convert_type(jnp.broadcast_to(x, self.keys.shape), jnp.uint32)

        scalars = self.scalars
        row = scalars["stream"] * scalars["query_length"] + self.queries
        seed = word(scalars["seed0"]), word(scalars["seed1"])
        rate = self.options.dropout_rate
        return dropout.keeps(seed, word(row), word(self.keys), word(scalars["key_length"]), rate)

    def drop(self, weights: jax.Array) -> jax.Array:
        rate = self.options.dropout_rate
        return jnp.where(self._keeps, weights * (1 / (1 - rate)), 0) if rate else weights

    def weights_and_d_scores(self) -> tuple[jax.Array, jax.Array]:
        refs = self.refs
        weights = jnp.exp(self.scores() - refs["peak"][...]) * refs["share"][...]
        d_weights = self.drop(self.dot(refs["value"][...], refs["d_out"][...]))
        return weights, weights * (d_weights - refs["mean"][...])


def _forward_step(step: _Step, sums: Refs) -> None:
    scores, old_peak = step.scores(), sums["peak"][...]
    peak = jnp.maximum(old_peak, scores.max(0, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
    part = step.dot(step.refs["value_transposed"][...], step.drop(weights))
    sums["out"][...] = sums["out"][...] * decay + part
    sums["total"][...] = sums["total"][...] * decay + weights.sum(0, keepdims=True)
    sums["peak"][...] = peak


def _query_step(step: _Step, sums: Refs) -> None:
    _, d_scores = step.weights_and_d_scores()
    part = step.dot(step.refs["key_transposed"][...], d_scores)
    sums["d_query"][...] += part * step.options.scale


def _key_step(step: _Step, sums: Refs) -> None:
    weights, d_scores = step.weights_and_d_scores()
    if "d_key" in sums:
        sums["d_key"][...] += step.dot(d_scores, step.refs["query"][...], 1) * step.options.scale
    if "d_value" in sums:
        sums["d_value"][...] += step.dot(step.drop(weights), step.refs["d_out"][...], 1)


def _call(
    visit: Callable[[_Step, Refs], None], inputs: Arrays, sums: Arrays, table: Any, grid: _Grid
) -> Arrays:
    """Runs `visit` on each live tile. A tile of `sums` stays in VMEM over the loops it lacks."""
    summed = "s" if grid.order[-1] == "s" else "gt"

    def kernel(table: Any, refs: Refs, before: Refs, after: Refs) -> None:
        at = {dim: pl.program_id(i) for i, dim in enumerate(grid.counts)}
        scalars = grid.scalars(at, table)
        start, stop = grid.live_tiles(at, scalars)

        @pl.when(sum(at[dim] for dim in summed) == 0)
        def _() -> None:
            for name in after:
                after[name][...] = before[name][...]

        @pl.when((start <= at[summed[-1]]) & (at[summed[-1]] < stop))
        def _() -> None:
            step = _Step(grid, at, scalars, refs)
            may_be_dead = "bias" in refs or "key_segments" in refs
            pl.when(jnp.any(step.allowed) if may_be_dead else True)(lambda: visit(step, after))

    def specs(arrays: Arrays) -> dict[str, pl.BlockSpec]:
        return {name: grid.spec(name, x.shape) for name, x in arrays.items()}

    before = {name: _to_kernel(x, letters_of(name), name, grid) for name, x in sums.items()}
    semantics: Any = ["arbitrary" if dim in tuple(summed) else "parallel" for dim in grid.counts]
    (after,) = pallas.call(
        kernel,
        table,
        inputs,
        before,
        out_shape=[{name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in before.items()}],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=tuple(grid.counts.values()),
            in_specs=[specs(inputs), specs(before)],
            out_specs=[specs(before)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        name=f"jshard_attention{visit.__name__}",
    )
    return {name: _from_kernel(x, name, sums[name].shape) for name, x in after.items()}


def run(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    """The forward or the backward pass. `blockwise` still serves when the bias needs a gradient."""
    by_query, by_key = (_Grid(operands.extent_of(x), order, options) for order in ("gts", "sgt"))
    table = _table(x, place, by_query)
    if "out" in sums:
        inputs = _inputs(x, ("query", "key", "value_transposed"), by_query)
        return _call(_forward_step, inputs, sums, table, by_query)
    if "d_bias" in sums:
        return blockwise.backward(x, sums, place, options)
    x = x | {"share": blockwise.reciprocal(x["total"])}
    inputs = _inputs(x, ("query", "key", "value", "peak", "share", "mean", "d_out"), by_query)
    new: Arrays = {}
    if of_keys := {name: a for name, a in sums.items() if name != "d_query"}:
        new |= _call(_key_step, inputs, of_keys, table, by_key)
    if "d_query" in sums:
        inputs |= _inputs(x, ("key_transposed",), by_query)
        new |= _call(_query_step, inputs, {"d_query": sums["d_query"]}, table, by_query)
    return new
