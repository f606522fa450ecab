"""Makes a node from an operation's factors and a function of padded arrays.

The whole rule of a transpose is ``apply(op, [x], Factors([range(x.ndim)], [permutation]))``.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jshard.array.alignment import Factor, Operand
from jshard.exchange.local import constrain, on_shards
from jshard.exchange.reduce import all_reduce, identity
from jshard.layout import Layout, Partition
from jshard.layout.symbols import is_symbolic, name_of
from jshard.plan import pending
from jshard.plan.describe import Op
from jshard.plan.factors import Factors, Names, Split, divide
from jshard.plan.graph import LARGE, Need, Offer, Placement, Step, Value, elements


@dataclasses.dataclass
class Blocks:
    """The layouts in which a rule's function gets its operands and must give its results.

    ``reduced`` are the mesh axes over which the results are still to be reduced.
    """

    op: Op
    factors: Factors
    operands: list[Layout]
    results: list[Layout]
    reduced: tuple[str, ...] = ()
    reduction: str | None = None

    @property
    def pending(self) -> bool:
        """Whether the padded arrays hold contributions, so that only `local` can work on them."""
        return any(layout.partial for layout in self.results)

    @property
    def split(self) -> dict[Any, Partition]:
        """The partition of each factor that the operands have split."""
        pairs = zip(self.factors.operands, self.operands)
        return {names[d]: p for names, layout in pairs for d, p in layout.sharded.items()}

    def local(
        self, fn: Callable[..., Any], *padded: jax.Array, layouts: Sequence[Layout] | None = None
    ) -> Any:
        """Runs ``fn`` on each device's blocks, and reduces its results across devices."""

        def on_blocks(*blocks: jax.Array) -> Any:
            out = fn(*blocks)
            if self.reduction:
                reduce = functools.partial(all_reduce, axes=self.reduced, kind=self.reduction)
                out = jax.tree.map(reduce, out)
            return list(out) if isinstance(out, tuple) else out

        results = self.results if self.op.primitive.multiple_results else self.results[0]
        return on_shards(on_blocks, layouts or self.operands, results)(*padded)

    def spmd(self, fn: Callable[..., Any], *padded: jax.Array) -> Any:
        """Runs ``fn`` on whole padded arrays where it can, and leaves the partitioning to XLA."""
        if self.pending:
            return self.local(fn, *padded)
        out = fn(*padded)
        # XLA follows operands that are all split alike, and a small plain one has no say. Otherwise
        # it might choose to gather.
        large = (on for on, x in zip(self.operands, padded) if on.axes or np.size(x) >= LARGE)
        if {on.axes for on in large} == {self.results[0].axes} or not self.results[0].axes:
            return out
        pinned = list(map(constrain, jax.tree.leaves(out), self.results))
        return pinned if self.op.primitive.multiple_results else pinned[0]

    def shape(self, i: int = 0) -> tuple[int, ...]:
        """The shape that result ``i`` has inside `spmd`."""
        layout, shape = self.results[i], self.op.avals[i].shape
        return layout.block_shape(shape) if self.pending else layout.padded_shape(shape)


def bind(at: Blocks, *padded: jax.Array) -> Any:
    """Applies the primitive to the padded arrays."""
    return at.spmd(at.op.bind, *padded)


# Changes a split where there is a choice. It returns the operands' and the results'.
Refine = Callable[[Offer, Sequence[Operand], Factors, Split], tuple[Split, Split]]


@dataclasses.dataclass
class Description:
    """An operation as data, from which `place` answers any `Offer`.

    Attributes:
      factors: a function, where they depend on how the operands are split.
      compute: returns a padded array, or a list for a primitive with several results. It must not
        depend on what the padding holds, and may leave anything there.
      reduction: how reduced factors combine: "sum", "prod", "max" or "min". The padding of the
        operands that have one then holds that reduction's identity.
      passing: how pending reductions go through; by default they are resolved first.
      keeps_zeros: whether zero padding in every operand gives zero padding in the result.
      pointwise: whether each element of the result needs just that element of the operands.
      lenient: whether misaligned operands are moved, whatever ``on_misaligned`` says.
      refine: chooses another split once the whole program is known.
      returns: whether mesh axes that leave a factor which is needed whole belong back on it.
      by_params: whether ``compute`` follows from the primitive, its params and the blocks alone, so
        that equal layers can share its trace.
      takes_compounds: whether ``compute`` also takes the sources of links with interleaved rows.
    """

    op: Op
    operands: Sequence[Value]
    factors: Factors | Callable[[Offer], Factors]
    compute: Callable[..., Any] = bind
    reduction: str | None = None
    passing: Sequence[pending.Commutes] = ()
    keeps_zeros: bool = False
    pointwise: bool = False
    lenient: bool = False
    refine: Refine | None = None
    returns: bool = True
    by_params: bool = False
    takes_compounds: bool = False

    def factors_for(self, offer: Offer) -> Factors:
        return self.factors(offer) if callable(self.factors) else self.factors

    @functools.cached_property
    def _first_factors(self) -> Factors:
        return self.factors_for(Offer([x.forward for x in self.operands], []))

    @functools.cached_property
    def created_factors(self) -> set[Factor | None]:
        """The factors that no operand has from an input."""
        factors, given = self._first_factors, set[Factor | None]()
        for x, names in zip(self.operands, factors.operands):
            given.update(f for d, f in enumerate(names) if d not in x.created_dims)
        given |= {link.target for link in factors.links if given.intersection(link.sources)}
        return factors.kept.union(*factors.operands) - given - {None}

    def created_dims(self) -> list[frozenset[int]]:
        """For each result, the dims that have those factors."""
        created, results = self.created_factors, self._first_factors.results
        return [frozenset(d for d, f in enumerate(names) if f in created) for names in results]

    def terms(self) -> int:
        """The product of the lengths that it sums or searches along, if it has several operands."""
        if len(self.operands) < 2:
            return 1
        factors = self._first_factors
        others = {None, *factors.kept, *factors.linked}
        pairs = (zip(names, x.shape) for x, names in zip(self.operands, factors.operands))
        return elements(list({f: n for own in pairs for f, n in own if f not in others}.values()))

    def place(self, offer: Offer) -> Placement:
        """Aligns the operands, and gives each factor a partition.

        ``split`` has those under which the operation runs. ``restored`` has those that it would
        have if no factor were needed whole, to which its results may return.
        """
        op, factors = self.op, self.factors_for(offer)
        described = factors.describe(self.operands, offer.layouts)
        agreed = op.align(described, offer, self.lenient)
        split, restored = divide(agreed, described, factors) if agreed else ({}, {})
        matched = self._match_lengths(factors, split) if self.created_factors else {}
        split, restored = split | matched, restored | matched
        passing, partial = self._pending(offer, factors, split, split != restored and self.returns)
        if any(offer.preferences):
            adopted = self._adopt(offer, described, factors, split, partial)
            split, restored = split | adopted, restored | adopted
        result_split = split
        if self.refine and offer.forward and not partial:
            split, result_split = self.refine(offer, described, factors, split)
        asked = ((factors.results[0][d], p) for d, p in (offer.boundaries or {}).items())
        result_split = result_split | {f: p for f, p in asked if f in factors.linked}
        pendings = passing.operands if passing else [None] * len(self.operands)
        ins = [self._layout(names, split, p) for names, p in zip(factors.operands, pendings)]
        if offer.as_held and self.takes_compounds:
            ins = [_as_held(factors, *own) for own in zip(factors.operands, ins, offer.layouts)]
        outs = [self._layout(names, result_split, partial) for names in factors.results]
        reduced = tuple(a for a in _reduced(factors, split) if a not in partial)
        at = Blocks(op, factors, ins, outs, reduced, self.reduction)
        home = None
        if self.returns and any(f in restored for f in factors.whole):
            home = [self._layout(names, restored, partial) for names in factors.results]
        resolvable = bool(passing) and self._resolves_cheaper(offer, outs[0])
        step, is_open = functools.partial(self._step, at), bool(self.refine and split)
        return Placement(ins, outs, step, home, resolvable, is_open, reduced)

    def _pending(
        self, offer: Offer, factors: Factors, split: Split, displaced: bool
    ) -> tuple[pending.Passing | None, dict[str, str]]:
        """How the operands' pending reductions go through, and all those that the results have."""
        passing = (
            None if offer.resolve or displaced else pending.passing(self.passing, offer.layouts)
        )
        if passing and any(a in passing.result for p in split.values() for a in p.axes):
            passing = None
        partial = dict(passing.result) if passing else {}
        if self.reduction in ("sum", "max", "min") and self.op.graph.policies.keep_partial:
            # A partition that the planner chose must not change the kind of a result.
            usual = offer.forward and offer.forward.results[0].partial
            axes = [a for a in _reduced(factors, split) if usual is None or a in usual]
            partial |= dict.fromkeys(axes, self.reduction)
        return passing, partial

    def _layout(self, names: Names, split: Split, partial: Mapping[str, str] | None) -> Layout:
        if not partial and not any(f in split for f in names):
            return self.op.graph.whole(len(names))
        return Layout(self.op.graph.mesh, [split.get(f) for f in names], partial)

    def _step(self, at: Blocks, operands: Sequence[Value]) -> Step:
        needs = []
        for x, names, layout in zip(operands, at.factors.operands, at.operands):
            masked = at.reduction and any(at.factors.is_reduced(names[d]) for d in layout.sharded)
            needs.append(Need(x, layout, identity(str(at.reduction), x.dtype) if masked else None))
        ins, outs = ([layout.declared() for layout in side] for side in (at.operands, at.results))
        at = dataclasses.replace(at, operands=ins, results=outs)
        step = Step(
            needs, functools.partial(self.compute, at), self.keeps_zeros, pointwise=self.pointwise
        )
        split = (at.factors.results[0][d] for d in outs[0].sharded) if self.by_params else ()
        if at.factors.linked.keys().isdisjoint(split):
            return step
        params, shapes = tuple(self.op.params.items()), tuple(x.shape for x in operands)
        return step._replace(signature=(self.op.primitive, params, shapes, *ins, *outs))

    def _adopt(
        self,
        offer: Offer,
        described: Sequence[Operand],
        factors: Factors,
        split: Split,
        partial: Collection[str],
    ) -> Split:
        """The further partitions that come from granting the results' preferences."""
        found = dict(split)
        for factor, preference in factors.preferred(offer.preferences).items():
            link = factors.linked.get(factor)
            sources = link.sources if link else [factor]
            if link and factor in found and not any(x.forward.axes for x in self.operands):
                # Sources that were split for the sake of this preference give it exactly.
                pairs = (
                    (found.get(f), link.backward(i, preference)) for i, f in enumerate(sources)
                )
                if all(p and q and p.same_boundaries(q) for p, q in pairs):
                    found[factor] = preference
            busy = {a for p in found.values() for a in p.axes} | set(partial)
            if factor in found or busy.intersection(preference.axes):
                continue
            if not any(f in factors.whole for f in sources):
                found = factors.follow_links(found | {factor: preference})
            elif self.operands and self.operands[0].size >= LARGE and not preference.is_dynamic:
                # The mesh axes go to another dim, and the user's all-to-all brings them over.
                others = [link for link in factors.links if link.target != factor]
                unlinked = dataclasses.replace(factors, links=others)
                found = divide(found | {sources[0]: preference}, described, unlinked)[0]
                found = factors.follow_links(found)
        return {f: p for f, p in found.items() if p is not split.get(f)}

    def _match_lengths(self, factors: Factors, split: Split) -> Split:
        """Partitions for created factors that cannot wait for a preference: those of run-time
        length, and under ``keep_partial`` reduced ones, which make the result pending."""
        matched: Split = {}
        graph = self.op.graph
        keeps = self.reduction and graph.policies.keep_partial
        shapes = [x.shape for x in self.operands] + [aval.shape for aval in self.op.avals]
        for shape, names in zip(shapes, [*factors.operands, *factors.results]):
            for dim, (length, factor) in enumerate(zip(shape, names)):
                if factor not in self.created_factors or factor in split or factor in factors.whole:
                    continue
                is_named = is_symbolic(length) and name_of(length)
                if is_named or (keeps and factors.is_reduced(factor)):
                    partition = graph.lengths.partition_of_dim(shape, dim)
                    partition = partition or graph.lengths.partition_of(length)
                    used = {a for p in (split | matched).values() for a in p.axes}
                    if partition and used.isdisjoint(partition.axes):
                        matched[factor] = partition
        return matched

    def _resolves_cheaper(self, offer: Offer, result: Layout) -> bool:
        """Whether resolving the one pending operand moves no more than resolving the result."""
        sizes = [elements(x.shape, on) for x, on in zip(self.operands, offer.layouts) if on.partial]
        return len(sizes) == 1 and sizes[0] <= elements(self.op.shape, result)


def _as_held(factors: Factors, names: Names, need: Layout, given: Layout) -> Layout:
    """``need``, with the interleaved layouts that are ``given`` for the sources of links."""
    held = given.compounds.items()
    return need.with_partitions({d: p for d, p in held if names[d] in factors.linked})


def _reduced(factors: Factors, split: Split) -> list[str]:
    return [a for f, p in split.items() if factors.is_reduced(f) for a in p.axes]


def apply(
    op: Op,
    operands: Sequence[Value],
    factors: Factors | Callable[[Offer], Factors],
    compute: Callable[..., Any] = bind,
    **options: Any,
) -> list[Value]:
    """The results of ``compute(blocks, *padded operands)``, laid out as ``factors`` say.

    ``options`` are further attributes of the `Description`, or else arguments of `Op.node`.
    """
    own = {name: options.pop(name) for name in options.keys() & Description.__annotations__}
    rule = Description(op, operands, factors, compute, **own)
    return op.node(operands, rule.place, rule.created_dims(), terms=rule.terms(), **options).results
