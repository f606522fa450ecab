"""Lists the ways in which the sweep lays out a sample's operands."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from jshard.layout import Compound, DimLayout, Layout, Partition
from jshard.layout.compound import Joined, Merged
from jshard.layout.layout import REDUCTIONS, shard_count
from jshard.testing.cases import make_mesh, size_patterns
from jshard.validation.sample import COVER, PRODUCT, VARIANT, Sample

# What one mesh axis does to each operand: splits a dim, holds a pending reduction, or nothing.
Move = tuple[int | str | None, ...]
# All that two matrices have. Cases with more operands cost more, and get fewer.
_COMBINATIONS, _FEWER_COMBINATIONS = 36, 16


@dataclasses.dataclass(frozen=True)
class Case:
    """A sample with a layout for each operand."""

    sample: Sample
    layouts: tuple[Layout, ...]
    keep_partial: bool = False

    @property
    def mesh(self) -> Mesh:
        return self.layouts[0].mesh  # type: ignore[return-value]

    @property
    def partitions(self) -> list[tuple[str, Partition]]:
        """Each sharded dim of each operand, by its factor."""
        pairs = zip(self.sample.terms, self.layouts)
        return [(term[d], p) for term, layout in pairs for d, p in layout.sharded.items()]

    @property
    def dynamic(self) -> list[str]:
        """The factors that have run-time sizes."""
        return list(dict.fromkeys(f for f, p in self.partitions if p.is_dynamic))

    @property
    def pending(self) -> bool:
        return any(layout.partial for layout in self.layouts)

    @property
    def compound(self) -> bool:
        """Whether some dim's shards do not hold consecutive rows."""
        return any(isinstance(p, Compound) for _, p in self.partitions)

    @property
    def must_be_refused(self) -> bool:
        """Whether two operands are declared to be split differently along one factor."""
        declared = [(f, p) for f, p in self.partitions if not p.derived]
        misaligned = any(not p.same_boundaries(dict(declared)[f]) for f, p in declared)
        return misaligned and not self.sample.lenient

    def __str__(self) -> str:
        shape = "x".join(map(str, self.mesh.axis_sizes))
        kind = "Explicit" if self.mesh.explicit_axes else "Auto"
        placed = "; ".join(map(describe, self.layouts))
        return f"{placed} on the {kind} mesh {shape}{', keep_partial' * self.keep_partial}"


def describe(layout: Layout) -> str:
    """A layout in a few words."""
    parts = [f"dim {d} {_sizes(p)} over {','.join(p.axes)}" for d, p in layout.sharded.items()]
    parts += [f"pending {kind} over {axis}" for axis, kind in layout.partial.items()]
    return " and ".join(parts) or "replicated"


def _sizes(p: DimLayout) -> str:
    if isinstance(p, Merged):
        return " x ".join(_sizes(part) if part else str(n) for n, part in p.parts)
    if isinstance(p, Joined):
        return " + ".join(map(_sizes, p.parts))
    assert isinstance(p, Partition)
    return "run-time" if p.is_dynamic else str(p.sizes)


def cases(sample: Sample, shape: Sequence[int], seed: int) -> list[Case]:
    """The cases of a sample on a mesh of this shape. The seed picks among too many."""
    rng = np.random.default_rng([seed, zlib.crc32(sample.name.encode()), *shape])
    auto = rng.random() < 0.5 if sample.auto is None else sample.auto
    mesh = make_mesh(shape, (AxisType.Auto if auto else AxisType.Explicit,) * len(shape))
    lister = _Lister(sample, mesh, rng)
    found = list(dict.fromkeys(lister.one_axis() if len(shape) == 1 else lister.several_axes()))
    found += lister.compounds() if len(shape) == 2 else []
    return [Case(sample, layouts, keep_partial=i % 2 == 1) for i, layouts in enumerate(found)]


def table_cases(sample: Sample) -> list[Case]:
    """One case for each thing that the table of operations says of a sample."""
    mesh = make_mesh([2], (AxisType.Explicit if sample.auto is False else AxisType.Auto,))
    lister, found = _Lister(sample, mesh, np.random.default_rng(0)), []
    for factor in [f for f in sample.factors if "@" not in f]:
        move, balanced = lister.together(factor), lister.patterns(factor, ["x"])[0]
        found += [lister.lay(move, fixed={factor: sizes}) for sizes in (balanced, factor)]
    for i, kind in enumerate(REDUCTIONS):
        found.append(lister.lay(lister.all_pending(i)))
        found += [lister.lay(lister.alone(0, kind))] if kind in lister.kinds[0] else []
    return [Case(sample, layouts) for layouts in dict.fromkeys(found)]


class _Lister:
    def __init__(self, sample: Sample, mesh: Mesh, rng: np.random.Generator) -> None:
        self.sample, self.mesh, self.rng = sample, mesh, rng
        self.turns = itertools.count(int(rng.integers(60)))
        self.kinds = [_kinds(arg.dtype) for arg in sample.operands]
        self.nothing: Move = (None,) * len(sample.terms)

    def together(self, *factors: str) -> Move:
        """Splits every operand along the first of these factors that it has."""
        return tuple(next((t.index(f) for f in factors if f in t), None) for t in self.sample.terms)

    def alone(self, i: int, placement: int | str) -> Move:
        return (*self.nothing[:i], placement, *self.nothing[i + 1 :])

    def all_pending(self, number: int) -> Move:
        kind = REDUCTIONS[number % 4]
        return tuple(kind if kind in allowed else None for allowed in self.kinds)

    def patterns(self, factor: str, axes: Sequence[str]) -> list[tuple[int, ...]]:
        length = self.sample.lengths[factor]
        return list(size_patterns(length, shard_count(self.mesh, axes)).values())

    def lay(self, *moves: Move, fixed: Mapping[str, Any] = {}, flip: bool = False) -> Any:
        """The layouts of a move for each mesh axis. Sizes that are not ``fixed`` take turns.

        A name in place of sizes makes them run-time data. ``flip`` makes the last axis major.
        """
        turn, layouts = next(self.turns), []
        for term, placements in zip(self.sample.terms, zip(*moves)):
            placed = list(zip(self.mesh.axis_names, placements))[:: -1 if flip else 1]
            partitions: list[Partition | None] = [None] * len(term)
            for dim, factor in enumerate(term):
                if axes := tuple(axis for axis, placement in placed if placement == dim):
                    options = self.patterns(factor, axes)
                    # Even sizes have no padding, and so find the least.
                    options = [s for s in options if len(set(s)) > 1] or options
                    sizes = fixed.get(factor, options[turn % len(options)])
                    partitions[dim] = self.partition(factor, axes, sizes)
            kinds = {axis: kind for axis, kind in placed if isinstance(kind, str)}
            layouts.append(Layout(self.mesh, partitions, kinds))
        return tuple(layouts)

    def partition(self, factor: str, axes: Sequence[str], sizes: Any) -> Partition:
        if not isinstance(sizes, str):
            return Partition(axes, sizes)
        shards = shard_count(self.mesh, axes)
        return Partition.dynamic(axes, shards, sizes, self.sample.lengths[factor])

    def holders(self, factor: str) -> list[int]:
        return [i for i, term in enumerate(self.sample.terms) if factor in term]

    def splits(self, factor: str) -> list[Any]:
        sample, move = self.sample, self.together(factor)
        run_time = self.lay(move, fixed={factor: factor})
        if factor not in sample.focused:
            return [self.lay(move), *[run_time] * (not sample.is_static(factor))]
        if sample.effort == VARIANT:
            return [*(self.lay(move) for _ in range(3 // len(sample.focused))), run_time]
        options = self.patterns(factor, self.mesh.axis_names)
        return [*(self.lay(move, fixed={factor: sizes}) for sizes in options), run_time]

    def misaligned(self, factor: str) -> Iterator[Any]:
        """Each operand in turn at other boundaries than the rest, or under another name."""
        move, options = self.together(factor), self.patterns(factor, self.mesh.axis_names)
        pairs: list[tuple[Any, Any]] = [(options[0], options[-1])]
        if factor in self.sample.focused and not self.sample.lenient:
            pairs.append((factor, "other"))
        for odd, pair in itertools.product(self.holders(factor)[1:], pairs):
            usual, other = (self.lay(move, fixed={factor: sizes}) for sizes in pair)
            yield (*usual[:odd], other[odd], *usual[odd + 1 :])

    def one_axis(self) -> Iterator[Any]:
        sample = self.sample
        for factor in sample.focused if sample.effort == VARIANT else sample.factors:
            yield from self.splits(factor)
            yield from self.misaligned(factor)
        joint = self.together(*sample.focused)
        if joint not in map(self.together, sample.focused) and sample.focused:
            yield from (self.lay(joint) for _ in range(2))
            apart = all(len(set(term) & set(sample.focused)) < 2 for term in sample.terms)
            if apart and not any(map(sample.is_static, sample.focused)):
                yield self.lay(joint, fixed={f: f for f in sample.focused})
        if sample.effort == VARIANT:
            return
        yield self.lay(self.nothing)
        for number in range(4):
            yield self.lay(self.all_pending(number))
        if sample.effort == COVER:
            for factor in sample.focused:
                for i in self.holders(factor) if len(self.holders(factor)) > 1 else ():
                    yield self.lay(self.alone(i, sample.terms[i].index(factor)))
            for i, kinds in enumerate(self.kinds if len(self.kinds) > 1 else ()):
                yield self.lay(self.alone(i, kinds[next(self.turns) % len(kinds)]))
        else:
            yield from map(self.lay, self.combinations())

    def combinations(self) -> list[Move]:
        """Each placement of each operand alone, then all combinations or as many as are allowed."""
        options = [[*range(len(t)), *kinds] for t, kinds in zip(self.sample.terms, self.kinds)]
        moves = [self.alone(i, placement) for i, own in enumerate(options) for placement in own]
        every = itertools.product(*([None, *own] for own in options))
        joint = [move for move in every if sum(p is not None for p in move) > 1]
        most = _COMBINATIONS if len(options) <= 2 else _FEWER_COMBINATIONS
        return moves + [joint[i] for i in self.rng.permutation(len(joint))[:most]]

    def compound(self, factor: str, axes: Sequence[str], merged: bool) -> Compound:
        """The factor as the merge of two dims, if its length allows, or else as a join of two."""

        def part(axes: Sequence[str], length: int) -> Partition:
            options = list(size_patterns(length, shard_count(self.mesh, axes)).values())
            sizes = options[next(self.turns) % len(options)]
            return Partition(axes, sizes, max(sizes) + 1)

        length = self.sample.lengths[factor]
        outer = next((n for n in range(length // 2, 1, -1) if length % n == 0), None)
        if not (merged and outer):
            return Joined([part(axes, length // 2), part(axes, length - length // 2)])
        first = part(axes[:-1], outer) if axes[:-1] else None
        return Merged([(outer, first), (length // outer, part(axes[-1:], length // outer))])

    def compounds(self) -> list[Any]:
        """A factor in focus merged over both mesh axes. Then it and another factor over one each,
        where only the first operand that has a factor has it as a compound."""
        sample, turn, (major, minor) = self.sample, next(self.turns), self.mesh.axis_names
        factors = [f for f in sample.focused + sample.factors if sample.lengths[f] > 1]
        if not factors or sample.prepare:
            return []
        main = factors[turn % min(len(sample.focused), len(factors))]
        rest = [f for f in dict.fromkeys(factors) if f != main]
        both = {main: self.compound(main, (major, minor), merged=True)}
        each = {main: self.compound(main, [major], merged=turn % 4 < 2)}
        if rest:
            other = rest[turn % len(rest)]
            each[other] = self.compound(other, [minor], merged=True)
        found = [self.lay_compounds(both, everywhere=True), self.lay_compounds(each, False)]
        return found if rest and sample.effort != VARIANT else found[turn % 2 :][:1]

    def lay_compounds(self, chosen: Mapping[str, Compound], everywhere: bool) -> Any:
        layouts = []
        for i, term in enumerate(self.sample.terms):
            own: dict[int, Any] = {}
            for f in chosen.keys() & term:
                as_compound = everywhere or self.holders(f)[0] == i
                own[term.index(f)] = chosen[f] if as_compound else chosen[f].balanced().declared()
            layouts.append(Layout(self.mesh, [None] * len(term)).with_partitions(own))
        return tuple(layouts)

    def several_axes(self) -> Iterator[Any]:
        sample, count, turn = self.sample, len(self.mesh.axis_names), next(self.turns)
        pending = [self.all_pending(turn + i * (1 + turn // 4 % 3)) for i in range(count)]
        if not sample.factors:
            yield from [self.lay(*pending), self.lay(*[pending[0]] * count)][: sample.effort + 1]
            return
        factor = sample.focused[turn % len(sample.focused)]
        rest = [f for f in dict.fromkeys(sample.focused + sample.factors) if f != factor]
        if len(sample.focused) == 1:
            rest = rest[turn % max(len(rest), 1) :] + rest
        main = self.together(factor)
        other = self.together(rest[0]) if rest else pending[1]
        run_time = {} if sample.is_static(factor) else {factor: factor}
        if count == 3:
            yield self.lay(main, other, main, flip=turn % 2 == 0)
            if sample.effort == PRODUCT:
                yield self.lay(other, pending[0], main)
            return
        if sample.effort == VARIANT:
            yield self.lay(main, other)
            return
        yield self.lay(main, main, fixed=run_time, flip=turn % 2 == 0)
        yield self.lay(main, pending[0])
        if sample.effort == PRODUCT:
            yield self.lay(other, main)
            yield self.lay(*pending)
        holders = self.holders(factor)
        if len(holders) > 1 and self.mesh.size > 1:
            yield self.lay(*(self.alone(i, sample.terms[i].index(factor)) for i in holders[:2]))


def _kinds(dtype: Any) -> Sequence[str]:
    """The pending reductions that make sense for a dtype."""
    if dtype == np.bool_:
        return ("max", "min")
    if jnp.issubdtype(dtype, np.complexfloating):
        return ("sum", "mean")
    return REDUCTIONS if jnp.issubdtype(dtype, np.floating) else ("sum", "max", "min")
