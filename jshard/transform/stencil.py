"""`map_shards`: the user's own function on each shard, with ghost cells."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.array import ShardArray, dispatch, seal
from jshard.array.alignment import (
    Operand,
    align_factors,
    logical_shape,
    with_broadcasting,
)
from jshard.array.relayout import reshard
from jshard.array.validate import check_run_time_sizes
from jshard.exchange import local
from jshard.exchange.scope import program_scope
from jshard.exchange.slide import rows_at
from jshard.exchange.window import Window, assemble
from jshard.layout import Layout, Partition
from jshard.plan.errors import run_time_errors
from jshard.source import Site
from jshard.transform import guard
from jshard.transform.program import with_auto_axes

_PAD_MODES = {"zeros": "constant", "edge": "edge", "periodic": "wrap"}
Halo = tuple[tuple[int, int, int], ...]


class Shard(NamedTuple):
    """The shard that a function under `map_shards` is given.

    Attributes:
      mask: which rows of a block without its halo are true rows. It has the first array's rank,
        with length 1 along unsharded dims.
      offsets: for each dim of the first array, the global index of this shard's first row.
      sizes: for each dim, this shard's count of true rows.
    """

    mask: jax.Array
    offsets: tuple[Any, ...]
    sizes: tuple[Any, ...]


def map_shards(
    fn: Callable[..., Any],
    *arrays: Any,
    halo: Mapping[int, int | Sequence[int]] | None = None,
    boundary: str = "zeros",
) -> Any:
    """Calls ``fn(shard, *blocks)`` on each shard, and joins the blocks that it returns.

    Args:
      fn: gets a `Shard` and a block of each array: ghost cells, true rows, ghost cells, then
        zeros. It returns blocks without the halo, sharded along the same dims as the first array.
      *arrays: each a `ShardArray`, aligned. A plain array is split too if it broadcasts against the
        first of those and is as long along a sharded dim; otherwise every shard gets it whole.
      halo: ``{dim: width}`` or ``{dim: (before, after)}``, for any dims of the first array.
      boundary: what lies beyond the ends: "zeros", "edge" or "periodic".

    >>> x = jshard.shard(np.arange(5.0), rows, sizes=(3, 0, 2, 0))
    >>> jshard.map_shards(lambda shard, u: u[2:] - u[:-2], x, halo={0: 1}, boundary="edge").tolist()
    [1.0, 2.0, 2.0, 2.0, 1.0]
    """
    first = next((x for x in arrays if isinstance(x, ShardArray)), None)
    if first is None or dispatch.inside_program.value:
        raise TypeError(
            "map_shards needs a ShardArray, so it cannot run inside jshard.jit, where arrays look "
            "whole. Call it outside, under jax.jit if you like, or write the stencil with jnp.pad "
            "and slices, which jshard.jit turns into the same halo exchange."
        )
    if boundary not in _PAD_MODES:
        raise ValueError(f"Unknown boundary {boundary!r}. Use one of {tuple(_PAD_MODES)}.")
    widths, site = _checked_halo(halo or {}, first.ndim), Site.here("map_shards")
    lead, arrays = _aligned(arrays, first, site)
    sealed = [x for x in arrays if isinstance(x, ShardArray) and x._seal]
    known = [x for x in sealed if x._seal_is_concrete]
    check_run_time_sizes(known, site, lambda: [(f"array {i}", x) for i, x in enumerate(arrays)])
    with run_time_errors(site):
        return _mapped(fn, lead, widths, boundary, len(known) < len(sealed), arrays)


def _checked_halo(halo: Any, ndim: int) -> Halo:
    if not isinstance(halo, Mapping):
        raise TypeError(f"halo must be {{dim: width}} or {{dim: (before, after)}}, got {halo!r}.")
    widths = {}
    for dim, width in halo.items():
        if not isinstance(dim, int | np.integer) or not -ndim <= dim < ndim:
            raise ValueError(f"halo names dim {dim!r}, but the array has {ndim} dims.")
        pair = (width, width) if np.ndim(width) == 0 else tuple(width)
        if len(pair) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in pair):
            raise ValueError(
                f"The halo of dim {dim} is {width!r}. Give a non-negative integer, or a pair."
            )
        widths[int(dim) % ndim] = pair
    return tuple((d, int(a), int(b)) for d, (a, b) in sorted(widths.items()))


def _shift(layout: Layout, lead: Layout) -> int:
    """How much further right an array has the dims of the first, judged by their mesh axes."""
    shared = (
        d - e
        for d, p in layout.sharded.items()
        for e, q in lead.sharded.items()
        if p.axes == q.axes
    )
    return next(shared, len(layout.partitions) - len(lead.partitions))


def _aligned(arrays: Sequence[Any], first: ShardArray, site: Site) -> tuple[int, tuple[Any, ...]]:
    """Where the first ``ShardArray`` is, and the arrays, each split like the others or whole."""
    operands, shape = {}, logical_shape(first)
    for i, x in enumerate(arrays):
        if isinstance(x, ShardArray):
            shift = 0 if x.ndim == first.ndim else _shift(x.layout, first.layout)
            names = [d - shift for d in range(x.ndim)]
            operands[i] = Operand(f"array {i}", logical_shape(x), x.layout, names)
        elif getattr(x, "ndim", 0) and x.ndim <= first.ndim:
            names = list(range(first.ndim - x.ndim, first.ndim))
            lengths = dict(zip(names, x.shape))
            if all(lengths.get(d, 1) in (1, shape[d]) for d in first.layout.sharded):
                operands[i] = Operand(f"array {i}", x.shape, None, names)
    described = dict(zip(operands, with_broadcasting(list(operands.values()), site)))
    split, placed = align_factors(list(described.values()), site), list(arrays)
    for i, operand in described.items():
        layout = Layout(first.layout.mesh, [split.get(f) for f in operand.factors])
        if layout != operand.layout and (layout.sharded or operand.layout):
            placed[i] = reshard(arrays[i], layout)
    return next(i for i, x in enumerate(arrays) if x is first), tuple(placed)


@functools.partial(jax.jit, static_argnums=range(5), keep_unused=True)
def _mapped(
    fn: Callable[..., Any], lead: int, halo: Halo, boundary: str, guarded: bool, arrays: Any
) -> Any:
    arrays = [_keeping_sizes(x) if getattr(x, "_seal", None) else x for x in arrays]
    layout, shape = arrays[lead].layout, arrays[lead].padded.shape
    split = {i: x for i, x in enumerate(arrays) if isinstance(x, ShardArray)}
    # The results' other dims are the function's choice.
    out = Layout(layout.mesh, layout.partitions[: max(layout.sharded, default=-1) + 1])

    def on_blocks(*blocks: Any) -> Any:
        given = list(blocks)
        for i, x in split.items():
            given[i], shift = local.fill_block(blocks[i], x.layout), _shift(x.layout, layout)
            for dim, *widths in halo:
                if 0 <= dim + shift < x.ndim and x.padded.shape[dim + shift] == shape[dim]:
                    partition = x.layout.partitions[dim + shift]
                    given[i] = _with_ghosts(given[i], dim + shift, partition, widths, boundary)
        results = fn(_shard(layout, shape), *given)
        return jax.tree.map(lambda y: _checked_block(jnp.asarray(y), out), results)

    def evaluate(padded: Any, seals: Any) -> Any:
        sealed = [(f"array {i}", split[i].layout, s) for i, s in seals.items() if s]
        sizes, _ = guard.open_seals(sealed, Site("map_shards"), guarded)
        whole = Layout(layout.mesh, ())
        layouts = [split[i].layout if i in split else whole for i in range(len(arrays))]
        with program_scope(sizes):
            return local.on_shards(on_blocks, layouts, out)(*padded), seal.make_seal(out, sizes)

    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        padded = [x.padded if i in split else x for i, x in enumerate(arrays)]
        seals = {i: x._seal for i, x in split.items()}
        results, leaves = with_auto_axes(evaluate, layout.mesh, out.spec)(padded, seals)

    def joined(y: jax.Array) -> ShardArray:
        rest = (None,) * (y.ndim - len(out.partitions))
        return ShardArray(y, Layout(out.mesh, out.partitions + rest), leaves)

    return jax.tree.map(joined, results)


@jax.custom_vjp
def _keeping_sizes(x: ShardArray) -> ShardArray:
    """The identity, whose gradient has the same run-time sizes."""
    return x


_keeping_sizes.defvjp(
    lambda x: (x, x._seal),
    lambda leaves, g: (ShardArray(g.padded, g.layout, seal.gradient_seal(leaves), g._route),),
)


def _shard(layout: Layout, shape: Sequence[int]) -> Shard:
    block = [p.capacity if p else 1 for p in layout.partitions]
    return Shard(
        local.fill_block(jnp.ones(block, bool), layout, False),
        tuple(jnp.int32(local.local_offset(p)) if p else 0 for p in layout.partitions),
        tuple(jnp.int32(local.local_size(p)) if p else n for p, n in zip(layout.partitions, shape)),
    )


def _with_ghosts(
    block: jax.Array, dim: int, held: Partition | None, widths: Sequence[int], boundary: str
) -> jax.Array:
    before, after = widths
    if not before and not after:
        return block
    if held is None:
        edges = [(before, after) if d == dim else (0, 0) for d in range(block.ndim)]
        return jnp.pad(block, edges, _PAD_MODES[boundary])
    reach = tuple((lo - before, hi + after) if hi > lo else (lo, lo) for lo, hi in held.intervals)
    window = Window(reach, before + held.capacity + after, boundary == "periodic")
    block = assemble([(block, held, window.wanted(held.length))], dim, window.partition(held.axes))
    if boundary != "edge":
        return block
    first, row = local.local_offset(held) - before, lax.iota(np.int32, window.width)
    for end, beyond in ((0, first + row < 0), (held.length - 1, first + row >= held.length)):
        edge = jnp.broadcast_to(rows_at(block, dim, end - first, 1), block.shape)
        ghost = beyond & (row < local.pick([hi - lo for lo, hi in reach], held.axes))
        block = local.where_rows(ghost, dim, edge, block)
    return block


def _checked_block(block: jax.Array, layout: Layout) -> jax.Array:
    for dim, partition in layout.sharded.items():
        if block.shape[dim : dim + 1] != (partition.capacity,):
            raise ValueError(
                f"The function given to map_shards returned a block of shape {block.shape}, but "
                f"dim {dim} must have {partition.capacity} rows, the capacity. Return blocks "
                "without the halo, and reduce over sharded dims after map_shards."
            )
    return local.fill_block(block, layout)
