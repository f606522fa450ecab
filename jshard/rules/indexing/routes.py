"""Follows a route from an index array to the gathers and scatters that use it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jshard.array.alignment import describe_split
from jshard.errors import ShardAlignmentError
from jshard.exchange.route import Plan, Route
from jshard.layout import Partition
from jshard.layout.merged import merge
from jshard.layout.symbols import is_symbolic, symbol
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.table import RULES

_UNCHANGING = ("copy", "name", "stop_gradient", "stage", "reshard", "sharding_constraint")
_REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "unstack")


class Trail(NamedTuple):
    """What a value has become of routed indices ``i``, with ``slots`` rearranged like them.

    ``form`` is "index" for ``i``; "negative", "shifted" and "wrapped" for ``i < 0``, ``i + length``
    and the choice between them that JAX makes; or "column" once it is a ``column`` of several.
    The slots are ``void`` if that length was not the route's own.
    """

    plan: Plan
    slots: Value
    table: Value
    form: str = "index"
    column: int = 0
    void: bool = False


class _Length(NamedTuple):
    """Marks a scalar as a run-time length."""

    dim: Any


def _trail(x: Value) -> Trail | None:
    if isinstance(x.route, Route):
        return Trail(x.route.plan, x.route.slots, x.route.table)
    return x.route if isinstance(x.route, Trail) else None


def length_of(partition: Partition) -> Any:
    """The logical length of a partition's dim, as a traced function sees it."""
    return symbol(partition.name) if partition.name else partition.length


def follow(op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Hands a route on to results that still name the same rows from the same devices."""
    if _joins_columns(op) and results[0] not in operands:
        results[0].pieces = operands
    elif pieces := _pieces_taken(op, operands):
        results[0].pieces = pieces
        if len(pieces) == 1 and results[0].route is None and _stays(op, pieces[0], results[0]):
            results[0].route = pieces[0].route
    if op.name == "dim_as_value":
        results[0].route = _Length(op.params["dim"])
    elif any(x.route is not None for x in operands):
        for result, route in zip(results, _routes(op, operands, results)):
            if result.route is None:
                result.route = route


def _routes(op: Op, operands: Sequence[Value], results: Sequence[Value]) -> list[Any]:
    x, trails = operands[0], list(map(_trail, operands))
    if op.name in _UNCHANGING or (op.name == "convert_element_type" and _is_exact(x, results[0])):
        return [x.route]
    if _joins_columns(op):
        for i, (piece, trail) in enumerate(zip(operands, trails)):
            if trail and trail.form in ("index", "wrapped") and piece.shape[-1] == 1:
                column = sum(y.shape[-1] for y in operands[:i])
                return [trail._replace(form="column", column=column)]
    forms = [trail and trail.form for trail in trails]
    trail = trails[0]
    if trail is None:
        return []
    if trail.form in ("index", "wrapped") and (
        op.name in _REARRANGING or _columns_gathered(op, operands)
    ):
        typed = dataclasses.replace(op, avals=[aval.update(dtype=np.int32) for aval in op.avals])
        moved = RULES[op.name](typed, trail.slots, *operands[1:])
        return [trail._replace(slots=y) if _stays(op, trail.slots, y) else None for y in moved]
    # Some versions of JAX saturate unsigned indices before they narrow them.
    if op.name == "min" and forms == ["index", None]:
        return [trail] if _equals(op, operands[1], np.iinfo(np.int32).max) else []
    if op.name == "lt" and forms == ["index", None] and _equals(op, operands[1], 0):
        return [trail._replace(form="negative")]
    if op.name == "add" and forms == ["index", None]:
        wraps = _equals(op, operands[1], length_of(trail.plan.into))
        return [trail._replace(form="shifted", void=not wraps)]
    if op.name == "select_n" and forms == ["negative", "index", "shifted"]:
        same = all(other and other.slots is trail.slots for other in trails)
        return [trails[2]._replace(form="wrapped")] if same and trails[2] else []
    return []


def _joins_columns(op: Op) -> bool:
    return op.name == "concatenate" and op.params["dimension"] == len(op.shape) - 1


def _pieces_taken(op: Op, operands: Sequence[Value]) -> list[Value]:
    """If ``op`` only picks among columns that were joined, some of them routed: those it picks."""
    x = operands[0] if operands else None
    if not (x and any(map(_trail, x.pieces)) and len(x.pieces) == x.shape[-1]):
        return []
    if any(piece.shape[-1] != 1 for piece in x.pieces):
        return []
    if op.name == "slice" and op.shape[:-1] == x.shape[:-1]:
        bounds = (
            op.params[name] or [None] for name in ("start_indices", "limit_indices", "strides")
        )
        return list(x.pieces[slice(*(bound[-1] for bound in bounds))])
    if op.name in _UNCHANGING:
        return list(x.pieces)
    return [x.pieces[column] for column in _columns_gathered(op, operands)]


def _columns_gathered(op: Op, operands: Sequence[Value]) -> list[int]:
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


def _is_exact(x: Value, result: Value) -> bool:
    """Whether a conversion keeps every index. Those of a route all fit int32."""
    wide = np.can_cast(x.dtype, result.dtype) or np.can_cast(np.int32, result.dtype)
    return result.dtype.kind in "iu" and wide


def _equals(op: Op, x: Value, number: Any) -> bool:
    if isinstance(x.route, _Length):
        return x.route.dim == number
    return x.known and not x.ndim and op.graph.contents(x).item() == number


def _stays(op: Op, old: Value, new: Value) -> bool:
    """Whether every element of a rearranged array is on the device that had it."""
    if op.name == "reshape" and op.params["dimensions"] is None:
        before, after = (merge(list(zip(x.shape, x.forward.partitions))) for x in (old, new))
        return bool(before and after and before.same_boundaries(after))
    kept = new.forward.sharded.values()
    return op.name != "reshape" and all(
        any(map(p.same_boundaries, kept)) for p in old.forward.sharded.values()
    )


def trail_of(indices: Value) -> Trail | None:
    """The route of the index operand of a gather or a scatter."""
    trail = _trail(indices)
    single = trail and trail.form in ("index", "wrapped") and indices.shape[-1] == 1
    return trail if single or (trail and trail.form == "column") else None


def _has_spare_rows(own: Partition, into: Partition) -> bool:
    """Whether a derived dim is the route's with rows added, such as a segment for padded edges."""
    if any(p.is_dynamic for p in (own, into)):
        return False
    return own.length > into.length and own.length not in map(length_of, own.origins)


def check_target(op: Op, trail: Trail, x: Value, dim: int, own: Partition) -> None:
    """Raises unless a dim's ``own`` partition is the one that the route serves, or yields to it."""
    into = trail.plan.into
    yields = own.derived and (x.shape[dim] == length_of(into) or _has_spare_rows(own, into))
    if own.same_boundaries(into) or yields or op.graph.policies.on_misaligned == "reshard":
        return
    raise ShardAlignmentError(
        f"{op.site} uses a route on another partition than its own.\n"
        f"  {trail.table.label}: was made for {describe_split(into)}\n"
        f"  {x.label or 'the operand'}, of shape {x.shape}: dim {dim} has {describe_split(own)}\n"
        "Make a route for this array with jshard.route(indices, into=x), or move the array with "
        "jshard.align."
    )
