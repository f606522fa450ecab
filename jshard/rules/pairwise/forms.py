"""The operations that can run on a tile: which dims they leave alone, and how to bind them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jshard.ops.indexing.access import Access
from jshard.plan.describe import Op
from jshard.plan.factors import Names
from jshard.plan.graph import Value
from jshard.rules.lax.pointwise import broadcast_factors, is_pointwise
from jshard.rules.lax.products import product_factors
from jshard.rules.lax.random import is_drawn_by_index
from jshard.rules.pairwise.pins import pin_p

SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-max", "scatter-min")
# Their results hold the elements of their operand and no others.
REARRANGING = ("broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "transpose")
UNCHANGING = ("copy", "name", "stop_gradient")
_REDUCTIONS = [f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or", "xor")]

# In each tile, the maximum of the tile's true elements along `dim`. Only `online` makes use of it.
tile_max_p = core.Primitive("jshard_tile_max")
tile_max_p.def_abstract_eval(lambda x, dim: x)


class Form(NamedTuple):
    """A factor for each dim that may be cut into tiles, and ``None`` for the others.

    ``fold`` is how the tiles of a factor that the results lack are combined.
    """

    operands: Sequence[Names]
    result: Names
    fold: str | None = None


def form_of(op: Op, operands: Sequence[Value]) -> Form | None:
    """The form of an operation, if it has one."""
    name, params = op.name, op.params
    if is_pointwise(name) or name == "random_fold_in":
        factors = broadcast_factors(op, operands)
        return Form(factors.operands, factors.results[0])
    if name == "dot_general":
        factors = product_factors(op, operands)
        return Form(factors.operands, factors.results[0], "sum")
    if name == "iota":
        return Form([], range(len(op.shape)))
    if name == "gather" or name in SCATTERS:
        return _indexing(op, operands)
    if not operands:
        return None
    x, dims = operands[0], range(operands[0].ndim)
    if name in _ALONG:
        touched = _ALONG[name](op, *operands)
        names = [None if d in touched else d for d in dims]
        return Form([names[: y.ndim] for y in operands], names)
    if name in (*_REDUCTIONS, "argmax", "argmin"):
        kept = [d for d in dims if d not in params["axes"]]
        return Form([dims], kept, name.removeprefix("reduce_"))
    if op.primitive is tile_max_p:
        return Form([dims], dims)
    if op.primitive is pin_p:
        return Form([dims, *[[None if d == params["dim"] else d for d in dims]] * 3], dims)
    if name == "top_k":
        return Form([dims], [None if d == params["axis"] % x.ndim else d for d in dims], name)
    if name == "broadcast_in_dim":
        places = zip(params["broadcast_dimensions"], x.shape)
        return Form([[d if n == op.shape[d] else None for d, n in places]], range(len(op.shape)))
    if name == "transpose":
        return Form([dims], params["permutation"])
    if name == "stack":
        stacked = [*dims[: params["axis"]], None, *dims[params["axis"] :]]
        return Form([dims] * len(operands), stacked)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        old, new = _places(x.shape), _places(op.shape)
        return Form(
            [[p if p in new else None for p in old]], [p if p in old else None for p in new]
        )
    if name in ("bitcast_convert_type", "random_wrap", "random_unwrap"):
        shared = range(min(x.ndim, len(op.shape)))
        return Form([[*shared, None][: x.ndim]], [*shared, None][: len(op.shape)])
    if name == "random_bits" and is_drawn_by_index(op, x):
        return Form([dims], range(len(op.shape)))
    return None


def _places(shape: Sequence[Any]) -> list[tuple[Any, Any] | None]:
    """A reshape leaves a dim alone if it keeps its length, and that of all before it."""
    return [None if n == 1 else (math.prod(shape[:d]), n) for d, n in enumerate(shape)]


def _shortened(op: Op, x: Value, *_: Value) -> Collection[int]:
    return [d for d, n in enumerate(x.shape) if n != op.shape[d]]


def _param(name: str) -> Callable[..., Collection[int]]:
    return lambda op, *_: jax.tree.leaves(op.params[name])


# For operations that keep the order of their dims, the dims along which they work.
_ALONG: dict[str, Callable[..., Collection[int]]] = {
    "slice": _shortened,
    "dynamic_slice": _shortened,
    "dynamic_update_slice": lambda op, _, update, *__: _shortened(op, update),
    "pad": lambda op, *_: [d for d, edges in enumerate(op.params["padding_config"]) if any(edges)],
    "rev": _param("dimensions"),
    **dict.fromkeys(["concatenate", "sort"], _param("dimension")),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _param("axis")),
}


def access_of(op: Op, operands: Sequence[Value]) -> Access:
    """What a gather or a scatter reaches."""
    values = op.shape if op.name == "gather" else operands[2].shape
    return Access.of(op.params["dimension_numbers"], op.params["mode"], operands[0].shape, values)


def _indexing(op: Op, operands: Sequence[Value]) -> Form:
    access = access_of(op, operands)
    table = [None if d in access.columns else access.tied.get(d) for d in range(len(access.shape))]
    indices = [*access.index_dims, None]
    values = [v if v in table or v in indices else None for v in range(len(access.values))]
    if op.name == "gather":
        return Form([table, indices], values)
    return Form([table, indices, values], table, "scatter" if op.name == "scatter-add" else None)


def bind(op: Op, tiles: Sequence[jax.Array], shape: Sequence[int], form: Form) -> Any:
    """Applies the operation to ``tiles``, for a result of ``shape``."""

    def resized(param: str) -> dict[str, tuple[int, ...]]:
        """A param with an entry a dim, in which each that spans its dim spans the tile's."""
        entries = zip(op.params[param], tiles[0].shape, form.operands[0])
        return {param: tuple(old if f is None or old == 1 else new for old, new, f in entries)}

    if op.name == "slice":
        return op.bind(*tiles, **resized("limit_indices"))
    if op.name in ("gather", "dynamic_slice"):
        return op.bind(*tiles, **resized("slice_sizes"))
    param = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}.get(op.name)
    return op.bind(*tiles, **({param: tuple(shape)} if param else {}))
