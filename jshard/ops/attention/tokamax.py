"""tokamax's flash attention for one block of queries against one block of keys.

These stand in for `blockwise.forward` and `blockwise.backward`. Offsets, lengths, windows and
segments become a range of keys for each query, so no mask of queries by keys is made.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jshard.ops import fused
from jshard.ops.attention import blockwise
from jshard.ops.attention.operands import (
    AttentionOptions,
    Place,
    as_4d,
    is_always,
    is_whole,
    live_rows,
)
from jshard.ops.attention.sweep import if_in_reach
from jshard.ops.derivatives import Arrays
from jshard.ops.fused import tokamax

_Range = tuple[jax.Array | None, jax.Array | None]


def _key_range(x: Arrays, place: Place, options: AttentionOptions) -> _Range:
    """The first key that each query sees and the one past its last, `[*batch, t]`."""
    queries, keys = x["query"].shape[-4], x["key"].shape[-3]
    index = jnp.arange(queries, dtype=jnp.int32)
    position = index + (place.query_offset - place.key_offset)
    live = index < x["query_limit"].max((-2, -1))[..., None]
    start, stop = None, jnp.where(live, x["key_limit"].max(-1)[..., None], 0)
    if options.after is not None:
        stop = jnp.clip(position + (options.after + 1), 0, stop)
    if options.before is not None:
        start = jnp.clip(position - options.before, 0, keys)
    if "segment_start" in x:
        start = jnp.maximum(x["segment_start"], 0 if start is None else start)
        stop = jnp.minimum(x["segment_stop"], stop)
    return start, stop


def _segment_runs(x: Arrays) -> tuple[Arrays, jax.Array]:
    """Where each query's segment lies among the keys, and whether no other key lies between."""

    @functools.partial(jnp.vectorize, signature="(t),(s),(),()->(t),(t),()")
    def runs(ours: jax.Array, theirs: jax.Array, queries: jax.Array, keys: jax.Array) -> tuple:
        # Dead keys go last, after the live ones of even the largest id.
        theirs = jnp.where(jnp.arange(len(theirs)) < keys, theirs, jnp.iinfo(theirs.dtype).max)
        ids, order = lax.sort((theirs, lax.iota(jnp.int32, len(theirs))), is_stable=True)
        low, high = (
            jnp.minimum(jnp.searchsorted(ids, ours, side, method="scan_unrolled"), keys)
            for side in ("left", "right")
        )
        found = (low < high) & (jnp.arange(len(ours)) < queries)
        start, stop = jnp.where(found, order[low], 0), jnp.where(found, order[high - 1] + 1, 0)
        return start, stop, (~found | (stop - start == high - low)).all()

    limits = x["query_limit"].max((-2, -1)), x["key_limit"].max(-1)
    start, stop, unbroken = runs(x["query_segments"], x["key_segments"], *limits)
    return {"segment_start": start, "segment_stop": stop}, unbroken.all()


class _Block:
    """The arrays in tokamax's order, with one batch dim, one of heads, and zeros in dead rows."""

    def __init__(self, x: Arrays, place: Place, options: AttentionOptions, whole: bool) -> None:
        self.x, self.rows = x, x["query"].shape[:-1]
        self.live, live_keys = live_rows(x)
        keys = (jnp.where(live_keys[..., None], x[name], 0) for name in ("key", "value"))
        self.inputs = self.of_queries("query"), *(lax.collapse(a, 0, -3) for a in keys)
        dense = self.of_pairs("mask")
        aligned = is_always(place.query_offset - place.key_offset, 0)
        if whole and not options.windowed:
            self.mask = tokamax.Mask(dense)
        elif whole and aligned and (options.before, options.after) == (None, 0):
            # Only in this form does the backward pass skip what the mask rules out.
            self.mask = tokamax.Mask(dense, is_causal=True)
        else:
            start, stop = jax.tree.map(self._per_query, _key_range(x, place, options))
            self.mask = tokamax.Mask(dense, k_start=start, k_end=stop)

    def _per_query(self, a: jax.Array) -> jax.Array:
        return lax.collapse(jnp.broadcast_to(a, self.rows[:-2]), 0, -1)[:, None]

    def of_queries(self, name: str) -> jax.Array:
        a = jnp.where(self.live[..., None], self.x[name], 0)
        return lax.collapse(lax.collapse(a, -3, -1), 0, -3)

    def of_rows(self, name: str) -> jax.Array:
        a = jnp.where(self.live, self.x[name], 0)
        return lax.collapse(lax.collapse(a, -2), 0, -2).mT

    def of_pairs(self, name: str) -> jax.Array | None:
        return as_4d(self.x[name], self.x["query"].shape) if name in self.x else None


def _forward(
    x: Arrays, sums: Arrays, place: Place, options: AttentionOptions, whole: bool
) -> Arrays:
    block = _Block(x, place, options, whole)
    out, softmax = tokamax.forward(
        block.inputs, options.scale, mask=block.mask, bias=block.of_pairs("bias")
    )
    peak, total = (a.mT.reshape(block.rows) for a in softmax)
    attends = block.live & (total != 0)
    return blockwise.merged(sums, out.reshape(sums["out"].shape), peak, total, attends)


def _backward(
    x: Arrays, sums: Arrays, place: Place, options: AttentionOptions, whole: bool
) -> Arrays:
    block = _Block(x, place, options, whole)
    out, d_out = block.of_queries("out"), block.of_queries("d_out")
    softmax = block.of_rows("peak"), block.of_rows("total")
    found = tokamax.backward(block.inputs, out, softmax, d_out, options.scale, block.mask)
    parts = dict(zip(("d_query", "d_key", "d_value"), found))
    return {name: a + parts[name].reshape(a.shape) for name, a in sums.items()}


def _fused(
    kernel: Callable[..., Arrays],
    plain: blockwise.BlockKernel,
    x: Arrays,
    sums: Arrays,
    place: Place,
    options: AttentionOptions,
) -> Arrays:
    """Runs `kernel`, or `plain` if the keys of some segment are not next to each other."""
    # Without a range of keys, tokamax gives NaN for a row whose bias is all -inf.
    whole = is_whole(x) and not {"bias", "key_segments"} & x.keys()

    def run(sums: Arrays, runs: Arrays) -> Arrays:
        return fused.enter(kernel, x | runs, sums, place, options, whole)

    def visit(sums: Arrays) -> Arrays:
        if "key_segments" not in x:
            return run(sums, {})
        runs, unbroken = _segment_runs(x)
        return lax.cond(unbroken, run, lambda sums, _: plain(x, sums, place, options), sums, runs)

    return if_in_reach(visit, x, sums, place, options)


forward = functools.partial(_fused, _forward, blockwise.forward)
tangent = blockwise.tangent


def backward(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    """As `blockwise.backward`, which serves under a bias: tokamax would store all its gradient."""
    if "bias" in x:
        return blockwise.backward(x, sums, place, options)
    return _fused(_backward, blockwise.backward, x, sums, place, options)
