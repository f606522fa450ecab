"""Decides how the operand and the values of a gather or a scatter are split while it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jshard.exchange.regroup import subdivided
from jshard.layout import Layout, Merged, Partition
from jshard.layout.layout import shard_count
from jshard.layout.symbols import is_symbolic
from jshard.ops.indexing.access import Access
from jshard.rules.op import Op
from jshard.rules.value import Value

# A factor is a dim of the values, or ("row", d) for the indexed dim d of the operand.
Split = dict[Any, Partition]


def operand_factors(access: Access) -> list[Any]:
    """The factor of each dim of the operand."""
    return [access.tied.get(d, ("row", d)) for d in range(len(access.shape))]


def layouts(
    op: Op, access: Access, split: Split, partial: Mapping[str, str] | None = None
) -> tuple[Layout, Layout, Layout]:
    """The layouts of the operand, the indices and the values.

    The values lack any pending reduction over a mesh axis that splits them.
    """
    mesh = op.planner.whole(0).mesh
    operand, indices, values = (
        Layout(mesh, [split.get(f) for f in names]) for names in _factors(access)
    )
    shared = {a: kind for a, kind in (partial or {}).items() if a not in values.axes}
    return operand.with_partial(partial), indices, values.with_partial(shared)


def _factors(access: Access) -> list[Sequence[Any]]:
    return [operand_factors(access), [*access.index_dims, None], range(len(access.values))]


def axes_of(split: Split, factors: Sequence[Any]) -> list[str]:
    """The mesh axes that split any of ``factors``."""
    return [a for f in factors if f in split for a in split[f].axes]


def place(op: Op, access: Access, x: Value, indices: Value, updates: Value | None = None) -> Split:
    """The partition of each factor.

    The indexed dims and the free ones may share mesh axes, since the kernel moves rows between
    them. A tied dim that wants those axes too gives them up, by all-to-all, so nothing is gathered.
    """
    operands = [x, indices] if updates is None else [x, indices, updates]
    wanted = op.align(operands, _factors(access)[: len(operands)])
    rows = {("row", d): access.shape[d] for d in access.indexed}
    free = {v: access.values[v] for v in access.free}
    windows = [v for d, v in access.tied.items() if d not in access.batch]
    can_take = any(n != 1 for n in free.values())
    if updates is not None and x.layout.axes and can_take:
        # A scatter keeps its operand's layout, unless only a shape argument made that dim.
        for d, v in access.tied.items():
            if v in windows and d not in x.layout.sharded and d not in x.born:
                wanted.pop(v, None)
    ranked = [*rows, *free, *windows] if can_take else [*windows, *rows, *free]
    ranked = [f for f in (*access.batch.values(), *ranked) if f in wanted]
    split: Split = {}
    for factor in sorted(ranked, key=lambda f: not wanted[f].is_dynamic):
        apart = free if factor in rows else rows if factor in free else ()
        if set(wanted[factor].axes).isdisjoint(
            axes_of(split, [f for f in split if f not in apart])
        ):
            split[factor] = wanted[factor]
    for takers, givers in ((rows, operands[:1]), (free, operands[1:])):
        for giver in givers:
            for given in giver.layout.sharded.values():
                _hand_over(split, given, takers, [*takers, *access.tied.values()], x.layout.mesh)
    return split


def _hand_over(
    split: Split, given: Partition, takers: Mapping[Any, Any], factors: Sequence[Any], mesh: Any
) -> None:
    """Gives the longest of ``takers`` the mesh axes of ``given`` that none of ``factors`` has."""
    lost = [a for a in given.axes if a not in axes_of(split, factors)]
    able = [
        f for f, n in takers.items() if not (is_symbolic(n) or isinstance(split.get(f), Merged))
    ]
    if lost and able:
        taker = max(able, key=takers.__getitem__)
        fine = subdivided(split.get(taker), takers[taker], lost, shard_count(mesh, lost))
        split[taker] = fine.descending_from(given)
