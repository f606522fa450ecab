"""Decides how the operand and the values of a gather or a scatter are split while it runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jshard.array.alignment import Operand, align_factors
from jshard.exchange.regroup import subdivided
from jshard.layout import Layout, Merged, Partition, balanced_sizes
from jshard.layout.layout import shard_count
from jshard.layout.symbols import is_symbolic, name_of
from jshard.ops.indexing.access import Access
from jshard.rules.op import Op
from jshard.rules.value import Value

# A factor is a dim of the values, or ("row", d) for the indexed dim d of the operand.
Split = dict[Any, Partition]
# Pooling into so few rows gives a summary, which later steps usually want whole.
_FEW_ROWS = 1024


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
    described = [
        Operand(f"the {role}" + (f" ({y.label})" if y.label else ""), y.shape, y.layout, names)
        for role, y, names in zip(("operand", "indices", "updates"), operands, _factors(access))
    ]
    site = op.site.renamed({"scatter": "scatter_update"}.get(op.name, op.name.replace("-", "_")))
    wanted = align_factors(described, site, op.planner.options.on_misaligned == "reshard")
    rows = {("row", d): access.shape[d] for d in access.indexed}
    free = {v: access.values[v] for v in access.free}
    windows = [v for d, v in access.tied.items() if d not in access.batch]
    can_take = any(n != 1 for n in free.values())
    if updates is not None and x.layout.axes and can_take:
        # A scatter keeps its operand's layout, unless only a shape argument made that dim.
        for d, v in access.tied.items():
            if v in windows and d not in x.layout.sharded and d not in x.born:
                wanted.pop(v, None)
    own = [v for i, v in enumerate(access.index_dims) if i in indices.layout.sharded]
    ranked = [*rows, *free, *windows] if can_take else [*windows, *rows, *free]
    ranked = [f for f in dict.fromkeys([*access.batch.values(), *ranked]) if f in wanted]
    split: Split = {}

    def accept(factors: Sequence[Any]) -> None:
        for factor in factors:
            if factor not in split and _fits(access, split, factor, wanted[factor]):
                split[factor] = wanted[factor]

    def rehome(giver: Value, takers: Mapping[Any, Any]) -> None:
        for given in giver.layout.sharded.values():
            _hand_over(split, given, takers, [*takers, *access.tied.values()], x.layout.mesh)

    accept([f for f in ranked if wanted[f].is_dynamic])
    # The indices have no window dim to take their mesh axes, so they are placed before those.
    accept([f for f in ranked if f in (*access.batch.values(), *own)])
    rehome(indices, {v: n for v, n in free.items() if v in access.index_dims})
    accept(ranked)
    rehome(x, rows)
    if updates is not None:
        rehome(updates, free)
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


def remember_rows(op: Op, access: Access, x: Value) -> None:
    """Notes how a gather found its operand, since its gradient scatters into zeros like it."""
    for dim in access.indexed:
        partition = x.layout.partitions[dim]
        if partition or dim not in x.born:
            op.planner.indexed[x.shape, dim] = partition
            op.planner.indexed[x.shape[dim]] = partition or op.planner.indexed.get(x.shape[dim])


def place_born_dims(op: Op, access: Access, split: Split, x: Value) -> Split:
    """Splits, by their lengths, run-time dims and indexed dims that only a shape argument made.

    Otherwise the zeros into which a ``segment_sum`` adds would be whole on every device.
    """
    planner, split = op.planner, dict(split)
    found: dict[Any, Partition | None] = {
        v: planner.partition_of_length(n) for v, n in enumerate(access.values) if name_of(n)
    }
    for dim in access.indexed:
        length = x.shape[dim]
        if name_of(length) or (dim in x.born and axes_of(split, access.free)):
            seen = planner.indexed.get((x.shape, dim), planner.indexed.get(length))
            like = seen and seen.descending_from(seen)
            found["row", dim] = like or planner.partition_of_length(length)
    for factor, partition in found.items():
        if partition and factor not in split and _fits(access, split, factor, partition):
            split[factor] = partition
    return split


def spread_result(access: Access, split: Split, settled: Sequence[str]) -> Split:
    """Splits a gather's result where unsplit indices would make it larger than a block."""
    used = (*settled, *axes_of(split, access.free))
    held = [split[f] for f in access.rows if f in split and set(split[f].axes).isdisjoint(used)]
    whole = {v: access.values[v] for v in access.free if v not in split}
    if not held or not whole or any(map(is_symbolic, whole.values())):
        return split
    block = math.prod(split[f].capacity if f in split else access.shape[f[1]] for f in access.rows)
    points = math.prod(split[v].capacity if v in split else whole[v] for v in access.free)
    dim = max(whole, key=whole.__getitem__)
    if points <= block or whole[dim] == 1:
        return split
    return split | {dim: _spread_over(held, whole[dim])}


def spread_operand(op: Op, access: Access, split: Split, x: Value) -> Split:
    """Splits the zeros that a scatter fills, where no length places them and they are large.

    A length that an input has unsharded is left alone: that is the gradient of a weight.
    """
    held = [split[v] for v in access.free if v in split]
    lengths = {d: x.shape[d] for d in access.indexed}
    if not held or axes_of(split, access.rows) or any(map(is_symbolic, lengths.values())):
        return split
    dim = max(lengths, key=lengths.__getitem__)
    if dim not in x.born or lengths[dim] == 1 or not op.planner.indexed.get(lengths[dim], True):
        return split
    whole = math.prod(access.values[v] for v in access.free if v not in split)
    block = whole * math.prod(p.capacity for p in held)
    total = whole * math.prod(p.padded_length if p.is_dynamic else p.length for p in held)
    if math.prod(lengths.values()) <= max(block, min(total - 1, _FEW_ROWS)):
        return split
    return split | {("row", dim): _spread_over(held, lengths[dim])}


def _spread_over(held: Sequence[Partition], length: int) -> Partition:
    """A derived partition of ``length`` rows over the mesh axes of ``held``."""
    first, *others = held
    if not (others or first.is_dynamic or isinstance(first, Merged)) and first.length == length:
        return first.descending_from(first)
    sizes = balanced_sizes(length, math.prod(p.shards for p in held))
    return Partition([a for p in held for a in p.axes], sizes).descending_from(*held)


def _fits(access: Access, split: Split, factor: Any, partition: Partition) -> bool:
    """Whether no array that has ``factor`` has already used a mesh axis of ``partition``."""
    rivals = [f for names in _factors(access) if factor in names for f in names]
    return set(partition.axes).isdisjoint(axes_of(split, rivals))
