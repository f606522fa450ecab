"""The one alignment checker: operands that share a factor must share its boundaries.

A factor is a name for dims that go together, like a letter of an einsum. Here both operands of a
product have the factor "n":

>>> from jshard.array.alignment import Operand, Site, align_factors
>>> x, y = (jshard.shard(np.ones(8), rows, sizes) for sizes in [(2, 2, 2, 2), (5, 0, 0, 3)])
>>> align_factors([Operand(k, (8,), v.layout, "n") for k, v in zip("xy", (x, y))], Site("mul"))
Traceback (most recent call last):
jshard.errors.ShardAlignmentError: `mul` ... needs its operands split at the same boundaries...
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jshard.errors import AlignmentAssertionError, ShardAlignmentError
from jshard.layout import Layout, Partition
from jshard.layout.layout import same_mesh, shard_count
from jshard.layout.symbols import is_symbolic
from jshard.source import Site

Factor = Hashable


class Operand(NamedTuple):
    """What the checker reads of an operand. A dim whose factor is ``None`` is not checked.

    ``serial`` is lower for a value that the program makes earlier.
    """

    label: str
    shape: tuple[Any, ...]
    layout: Layout | None
    factors: Sequence[Factor | None]
    serial: int = 0

    def __str__(self) -> str:
        return f"{self.label}, of shape {self.shape}"


# An operand, one of its dims, and the partition of that dim.
_Use = tuple[Operand, int, Partition]


def with_broadcasting(operands: Sequence[Operand], site: Site) -> list[Operand]:
    """Drops the factors of dims that broadcast. Other unequal lengths of a sharded factor raise."""
    longest: dict[Factor, tuple[Operand, Any]] = {}
    sharded = {o.factors[d] for o in operands if o.layout for d in o.layout.sharded}
    for operand in operands:
        for length, factor in zip(operand.shape, operand.factors):
            if factor is None or length == 1:
                continue
            other, known = longest.setdefault(factor, (operand, length))
            # Two run-time lengths are told apart by their names, which gives the better message.
            both_symbolic = is_symbolic(known) and is_symbolic(length)
            if factor in sharded and known != length and not both_symbolic:
                raise ValueError(
                    f"{site} got incompatible shapes: {other}, and {operand}, have lengths "
                    f"{known} and {length} on one dim."
                )
    return [
        o._replace(
            factors=[None if n == 1 and f in longest else f for n, f in zip(o.shape, o.factors)]
        )
        for o in operands
    ]


def check_meshes(layouts: Sequence[tuple[str, Layout]], site: Site) -> None:
    """Raises unless all the labelled layouts are on one mesh."""
    for label, layout in layouts[1:]:
        first, ours = layouts[0]
        if layout.mesh is not ours.mesh and not same_mesh(layout.mesh, ours.mesh):
            raise error_type(site)(
                f"{site} got arrays on different meshes.\n  {first}: {_mesh(ours.mesh)}\n"
                f"  {label}: {_mesh(layout.mesh)}\n"
                "Move one with jshard.align(x, like=other), or jshard.reshard(x, sharding)."
            )


def error_type(site: Site | str) -> type[ShardAlignmentError]:
    asserting = isinstance(site, Site) and site.op == "assert_aligned"
    return AlignmentAssertionError if asserting else ShardAlignmentError


def _mesh(mesh: Any) -> str:
    is_concrete = isinstance(mesh, jax.sharding.Mesh)
    return f"{mesh} of devices {mesh.device_ids.tolist()}" if is_concrete else str(mesh)


def align_factors(
    operands: Sequence[Operand], site: Site, lenient: bool = False
) -> dict[Factor, Partition]:
    """The partition that the operands agree on for each sharded factor.

    Derived boundaries yield to declared ones. Declared ones that differ raise, unless ``lenient``
    lets the first of them win. Between different mesh axes, those win that keep the blocks small.
    """
    check_meshes([(o.label, o.layout) for o in operands if o.layout], site)
    uses: dict[Factor, list[_Use]] = {}
    for operand in operands:
        for dim, partition in operand.layout.sharded.items() if operand.layout else ():
            if operand.factors[dim] is not None:
                uses.setdefault(operand.factors[dim], []).append((operand, dim, partition))
    agreed = {}
    for factor, found in uses.items():
        declared = [use for use in found if not use[2].derived]
        for use in declared[1:]:
            movable = lenient and not use[2].is_dynamic and not declared[0][2].is_dynamic
            if not movable and not use[2].same_boundaries(declared[0][2]):
                raise _misaligned(site, declared[0], use)
        found = _least_growth(found, uses)
        declared = [use for use in found if not use[2].derived]
        agreed[factor] = declared[0][2] if declared else _least_exchange(found)
    return agreed


def _least_growth(uses: list[_Use], by_factor: Mapping[Any, Sequence[_Use]]) -> list[_Use]:
    """The uses whose mesh axes make the operands' blocks grow least, if all take them."""
    if len({p.axes for *_, p in uses}) == 1 or any(p.is_dynamic for *_, p in uses):
        return uses

    def growth(x: Operand, dim: int, axes: Sequence[str]) -> float:
        assert x.layout
        size = math.prod(n for n in x.shape if not is_symbolic(n))
        rest = (use for d, f in enumerate(x.factors) if d != dim for use in by_factor.get(f, ()))
        others = {axis for *_, p in rest for axis in p.axes}
        others.update(x.layout.with_partitions({dim: None}).axes)
        before, after = (shard_count(x.layout.mesh, a) for a in (x.layout.axes, {*others, *axes}))
        return max(size / after - size / before, 0)

    costs = [sum(growth(x, dim, p.axes) for x, dim, _ in uses) for *_, p in uses]
    return [use for use, cost in zip(uses, costs) if cost == min(costs)]


def _least_exchange(uses: Sequence[_Use]) -> Partition:
    """The one of several derived layouts to which the others have the fewest rows to move.

    Among compounds the oldest wins. A cotangent then moves once, to the layout of the forward pass,
    and not each residual to the layout of the cotangent.
    """
    derived = [p for *_, p in uses]
    if all(p == derived[0] for p in derived):
        return derived[0]

    def cost(p: Partition) -> tuple[int, bool, int]:
        peers = [q for q in plain if q.axes == p.axes]
        pairs = (pair for q in peers for pair in zip(p.intervals, q.intervals))
        staying = sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a, b in pairs)
        return -staying, not any(map(p.same_boundaries, p.origins)), p.capacity

    # To give up a mesh axis would be to gather.
    widest = [use for use in uses if not any(set(use[2].axes) < set(q.axes) for q in derived)]
    plain = [p for *_, p in widest if isinstance(p, Partition) and not p.is_dynamic]
    best = min(plain, key=cost) if plain else min(widest, key=lambda use: use[0].serial)[2]
    return best.descending_from(*derived)


def describe_split(p: Partition) -> str:
    """A partition, as alignment errors name it."""
    sizes = f"the run-time sizes {p.name!r}" if p.name else f"sizes {p.sizes}"
    return f"{sizes} over mesh axes {p.axes}"


def _misaligned(site: Site, *uses: _Use) -> ShardAlignmentError:
    lines = "".join(f"  {operand}: dim {dim} has {describe_split(p)}\n" for operand, dim, p in uses)
    remedy = (
        "Give dims that go together the same jshard.Dynamic name and mesh axes."
        if any(p.name for *_, p in uses)
        else "Move one with jshard.align(x, like=other) or jshard.reshard, or let jshard.jit do "
        'it with on_misaligned="reshard".'
    )
    return error_type(site)(
        f"{site} needs its operands split at the same boundaries.\n{lines}{remedy}"
    )
