"""Calls tokamax's flash attention on one block of queries and one block of keys.

`run` stands in for `blockwise.forward` and `blockwise.backward`. Offsets, lengths, windows and
segments become a range of keys for each query, so no mask of queries by keys is made. With a window
of 2 keys to each side, query 9 gets the range `[2, 7)` of a block that starts at key 5.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import backend

# The public module, `tokamax.ops.gpu`, also imports Triton, and has no mask of ranges.
from tokamax._src.ops.attention import base, pallas_mosaic_gpu

from jshard.ops.attention import blockwise, fused
from jshard.ops.attention.gpu import GpuBlock
from jshard.ops.attention.operands import AttentionOptions, Place, is_always
from jshard.ops.attention.sweep import if_in_reach
from jshard.ops.derivatives import Arrays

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


def _mask(block: GpuBlock, place: Place, options: AttentionOptions) -> base.Mask:
    x, aligned = block.x, is_always(place.query_offset - place.key_offset, 0)
    dense = block.of_pairs(x["mask"]) if "mask" in x else None
    # Without a range of keys, tokamax gives NaN for a row whose bias is all -inf.
    whole = block.is_whole and not {"bias", "key_segments"} & x.keys()
    if whole and not options.windowed:
        return base.Mask(dense)
    if whole and aligned and (options.before, options.after) == (None, 0):
        # Only in this form does the backward pass skip what the mask rules out.
        return base.Mask(dense, is_causal=True)

    def per_query(a: jax.Array) -> jax.Array:
        return lax.collapse(jnp.broadcast_to(a, x["query"].shape[:-3]), 0, -1)[:, None]

    start, stop = jax.tree.map(per_query, _key_range(x, place, options))
    return base.Mask(dense, k_start=start, k_end=stop)


def _attend(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    op, device = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(), backend.get_default_device()
    if not op.supported_on(device):
        raise ValueError(
            "implementation='tokamax' needs an NVIDIA GPU, an A100 or later, as JAX's default "
            f"device, which is {device.device_kind}. Use implementation='xla'."
        )
    block = GpuBlock(x)
    inputs, mask = block.inputs(), _mask(block, place, options)
    # Products of 16-bit floats are exact in float32, whatever precision the user has asked for.
    arguments = {"logits_scale": options.scale, "precision": lax.Precision.DEFAULT, "mask": mask}
    if "out" in sums:
        bias = block.of_pairs(x["bias"]) if "bias" in x else None
        out, softmax = op(*inputs, bias=bias, return_residuals=True, **arguments)
        return block.merged(sums, out, *softmax)
    softmax = block.of_rows(x["peak"]), block.of_rows(x["total"])
    out, d_out = block.of_queries("out"), block.of_queries("d_out")
    found = op.vjp(softmax, out, d_out, *inputs, **op.bind(*inputs, **arguments).kwargs)
    return block.added(sums, [found[name] for name in "qkv"])


def run(x: Arrays, sums: Arrays, place: Place, options: AttentionOptions) -> Arrays:
    """The forward or the backward pass, by tokamax where it can serve, and else by `blockwise`."""

    def in_tiles(sums: Arrays, *_: Arrays) -> Arrays:
        plain = blockwise.forward if "out" in sums else blockwise.backward
        return plain(x, sums, place, options)

    def call(sums: Arrays, runs: Arrays) -> Arrays:
        return fused.enter(_attend, x | runs, sums, place, options)

    def visit(sums: Arrays) -> Arrays:
        if "key_segments" not in x:
            return call(sums, {})
        runs, unbroken = _segment_runs(x)
        return lax.cond(unbroken, call, in_tiles, sums, runs)

    # tokamax would store all of the gradient of a bias.
    if "bias" in x and "out" not in sums:
        return in_tiles(sums)
    return if_in_reach(visit, x, sums, place, options)
