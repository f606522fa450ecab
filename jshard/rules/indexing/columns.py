"""Tells apart the columns of an index array, each of which may have a route of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.indexing.provenance import UNCHANGING, provenance_of


def columns_of(indices: Value) -> list[Value | None]:
    """The value that each column of the indices is, where there is one."""
    pieces = indices.pieces if indices.shape[-1] > 1 and indices.pieces else [indices]
    return [x if x.shape[-1] == 1 else None for x in pieces for _ in range(x.shape[-1])]


def pieces_of(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    """The values that ``op`` joins along the last dim, or its result's routed columns."""
    if op.name == "concatenate":
        return operands if op.params["dimension"] == len(op.shape) - 1 else ()
    x = operands[0] if operands else None
    if not (x and any(map(provenance_of, x.pieces))) or any(y.shape[-1] != 1 for y in x.pieces):
        return ()
    last, params, pieces = x.ndim - 1, op.params, x.pieces
    if op.name == "slice":
        starts, limits = params["start_indices"], params["limit_indices"]
        pieces = pieces[starts[last] : limits[last] : (params["strides"] or [1])[-1]]
        if op.shape[:-1] == x.shape[:-1]:
            return pieces
        changes = {"start_indices": (*starts[:-1], 0), "limit_indices": (*limits[:-1], 1)}
    elif op.name == "broadcast_in_dim":
        if (params["broadcast_dimensions"][-1], len(pieces)) != (len(op.shape) - 1, op.shape[-1]):
            return ()
        changes = {"shape": (*op.shape[:-1], 1)}
    elif op.name in ("squeeze", "transpose"):
        if last in params.get("dimensions", ()) or params.get("permutation", [last])[-1] != last:
            return ()
        changes = {}
    else:
        return pieces if op.name in UNCHANGING else [pieces[c] for c in gathered(op, operands)]
    return [op.expand(functools.partial(op.bind, **changes), piece)[0] for piece in pieces]


def taken_back(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    """The column that was joined to others, if ``op`` slices it out. The join may then be dead."""
    if op.name != "slice" or op.shape != (*operands[0].shape[:-1], 1):
        return ()
    layout = operands[0].forward.declared()
    return [x for x in pieces_of(op, operands) if x.forward.declared() == layout]


def gathered(op: Op, operands: Sequence[Value]) -> list[int]:
    """The constants ``c`` if ``op`` is ``x[..., c]``, as in the transpose of a sparse matrix."""
    if op.name != "gather":
        return []
    (x, indices), numbers = operands, op.params["dimension_numbers"]
    last = x.ndim - 1
    along_last = tuple(numbers[:3]) == (tuple(range(last)), (last,), (last,))
    if not (along_last and indices.known and indices.ndim == 2 and op.shape[:-1] == x.shape[:-1]):
        return []
    if last in x.forward.sharded or is_symbolic(x.shape[last]):
        return []
    columns = op.graph.contents(indices).ravel().tolist()
    return columns if all(0 <= column < x.shape[last] for column in columns) else []
