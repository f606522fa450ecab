"""The operations that can run on a tile: which dims they leave alone, and how to bind them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.pairwise.pins import pin_p
from jshard.rules.table import TileForm, tile_form

SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-max", "scatter-min")
# Their results hold the elements of their operand and no others.
REARRANGING = ("broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "transpose")
UNCHANGING = ("copy", "name", "stop_gradient")

# In each tile, the maximum of the tile's true elements along `dim`. Only `online` makes use of it.
tile_max_p = core.Primitive("jshard_tile_max")
tile_max_p.def_abstract_eval(lambda x, dim: x)


def _pin_tile(op: Op, x: Value, *_: Value) -> TileForm:
    dims = range(x.ndim)
    return TileForm([dims, *[[None if d == op.params["dim"] else d for d in dims]] * 3], dims)


def form_of(op: Op, operands: Sequence[Value]) -> TileForm | None:
    """The tile form in the table of rules, or that of a primitive which only tiles have."""
    if op.primitive is tile_max_p:
        return TileForm([range(operands[0].ndim)], range(operands[0].ndim))
    return _pin_tile(op, *operands) if op.primitive is pin_p else tile_form(op, operands)


def bind(op: Op, tiles: Sequence[jax.Array], shape: Sequence[int], form: TileForm) -> Any:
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
