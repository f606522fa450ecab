"""Tells apart the columns of an index array, each of which may have a route of its own."""

from __future__ import annotations

from collections.abc import Sequence

from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.indexing.trails import UNCHANGING, trail_of


def columns_of(indices: Value) -> list[Value | None]:
    """The value that each column of the indices is, where there is one."""
    pieces = indices.pieces if indices.shape[-1] > 1 and indices.pieces else [indices]
    return [x if x.shape[-1] == 1 else None for x in pieces for _ in range(x.shape[-1])]


def pieces_of(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    """The values that ``op`` joins along the last dim, or the routed columns that it picks."""
    if op.name == "concatenate":
        return operands if op.params["dimension"] == len(op.shape) - 1 else ()
    x = operands[0] if operands else None
    if not (x and any(map(trail_of, x.pieces))) or any(y.shape[-1] != 1 for y in x.pieces):
        return ()
    if op.name == "slice" and op.shape[:-1] == x.shape[:-1]:
        names = ("start_indices", "limit_indices", "strides")
        return x.pieces[slice(*((op.params[name] or [None])[-1] for name in names))]
    return x.pieces if op.name in UNCHANGING else [x.pieces[c] for c in gathered(op, operands)]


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
