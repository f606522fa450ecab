"""Makes the results of an operation from its factors and a function of padded arrays."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jshard.exchange.local import on_shards
from jshard.exchange.reduce import all_reduce, identity
from jshard.layout import Layout, Merged, Partition
from jshard.layout.symbols import name_of
from jshard.rules.factors import Factors, Names, Split, place
from jshard.rules.op import Op
from jshard.rules.pending import Passing
from jshard.rules.value import Need, Step, Value


@dataclasses.dataclass
class Placement:
    """The layouts in which an operation gets its operands and must give its results.

    ``reduced`` are the mesh axes over which the results are still to be reduced.
    """

    op: Op
    operands: list[Layout]
    results: list[Layout]
    reduced: tuple[str, ...] = ()
    reduction: str | None = None

    @property
    def pending(self) -> bool:
        """Whether the padded arrays hold contributions, so that only `local` can work on them."""
        return any(layout.partial for layout in self.results)

    def local(
        self, fn: Callable[..., Any], *padded: Any, layouts: Sequence[Layout] | None = None
    ) -> Any:
        """Runs ``fn`` on each device's blocks, and reduces its results across devices."""

        def on_blocks(*blocks: Any) -> Any:
            out = fn(*blocks)
            if self.reduction:
                reduce = functools.partial(all_reduce, axes=self.reduced, kind=self.reduction)
                out = jax.tree.map(reduce, out)
            return list(out) if isinstance(out, tuple) else out

        results = self.results if self.op.primitive.multiple_results else self.results[0]
        return on_shards(on_blocks, layouts or self.operands, results)(*padded)

    def spmd(self, fn: Callable[..., Any], *padded: Any) -> Any:
        """Runs ``fn`` on whole padded arrays where it can, and leaves the partitioning to XLA."""
        return self.local(fn, *padded) if self.pending else fn(*padded)

    def shape(self, i: int = 0) -> tuple[int, ...]:
        """The shape that result ``i`` has inside `spmd`."""
        layout, shape = self.results[i], self.op.avals[i].shape
        return layout.block_shape(shape) if self.pending else layout.padded_shape(shape)


def _bind(at: Placement, *padded: Any) -> Any:
    return at.spmd(at.op.bind, *padded)


def apply(
    op: Op,
    operands: Sequence[Value],
    factors: Factors,
    compute: Callable[..., Any] = _bind,
    *,
    reduction: str | None = None,
    passing: Passing | None = None,
    any_order: bool = False,
    keeps_zeros: bool = False,
    lenient: bool = False,
    keep_partial: bool = False,
) -> list[Value]:
    """The results of ``compute(placement, *padded operands)``, laid out as ``factors`` say.

    Args:
      compute: returns a padded array, or a list for a primitive with several results. It must not
        depend on what the padding holds, and may leave anything there.
      reduction: how reduced factors combine: "sum", "prod", "max" or "min". The padding of the
        operands that have one then holds that reduction's identity.
      passing: how pending reductions go through; by default they are resolved first.
      any_order: whether ``compute`` can take merged dims.
      keeps_zeros: whether zero padding in every operand gives zero padding in the result.
      lenient: whether misaligned operands are moved, whatever ``on_misaligned`` says.
      keep_partial: whether the reduction is left pending, whatever the program's option says.
    """
    split, home = place(op, operands, factors, lenient)
    born = _born(operands, factors)
    matched = _match_lengths(op, operands, factors, split, born, reduction)
    split, home = split | matched, home | matched
    busy = {a for p in split.values() for a in p.axes}
    if passing and busy & set(passing.result):
        passing = None
    reduced = tuple(a for f, p in split.items() if factors.is_reduced(f) for a in p.axes)
    partial = dict(passing.result) if passing else {}
    keep_partial = keep_partial or op.planner.options.keep_partial
    if reduced and reduction in ("sum", "max", "min") and keep_partial:
        partial, reduced = partial | dict.fromkeys(reduced, reduction), ()
    busy |= set(partial)

    def layout(names: Names, parts: Split, pending: Any) -> Layout:
        whole = op.planner.whole(len(names))
        if not parts and not pending:
            return whole
        return Layout(whole.mesh, [parts.get(f) for f in names], pending)

    def step(adopted: Split) -> Step:
        parts = {f: p.declared() for f, p in factors.follow_links(split | adopted).items()}
        pendings = passing.operands if passing else [None] * len(operands)
        ins = [layout(names, parts, p) for names, p in zip(factors.operands, pendings)]
        outs = [layout(names, parts, partial) for names in factors.results]
        needs = []
        for x, names, wanted in zip(operands, factors.operands, ins):
            masked = reduction and any(factors.is_reduced(names[d]) for d in wanted.sharded)
            needs.append(Need(x, wanted, identity(str(reduction), x.dtype) if masked else None))
        at = Placement(op, ins, outs, reduced, reduction)
        return Step(needs, functools.partial(compute, at), keeps_zeros)

    bundles: dict[Any, Value] = {}

    def result(i: int, names: Names) -> Value:
        def adopts(dim: int, partition: Partition) -> bool:
            factor = names[dim]
            link = factors.linked.get(factor)
            if factor is None or any(
                f in factors.whole for f in (link.sources if link else [factor])
            ):
                return False
            ordered = link or not any_order
            return busy.isdisjoint(partition.axes) and not (
                ordered and isinstance(partition, Merged)
            )

        def own_step(final: Layout) -> Step:
            adopted = {names[d]: p for d, p in final.sharded.items() if names[d] not in split}
            if not op.primitive.multiple_results:
                return step(adopted)
            key = frozenset(adopted.items())
            if key not in bundles:
                bundles[key] = op.bundle(step(adopted))
            return Step([Need(bundles[key], bundles[key].layout)], lambda results: results[i])

        value = Value(
            op.avals[i],
            layout(names, split, partial),
            own_step,
            op.site,
            adopts=adopts,
            born=frozenset(d for d, f in enumerate(names) if f in born),
            known=not split and all(x.known for x in operands),
        )
        return value if home == split else value.moved(layout(names, home, None))

    results = [result(i, names) for i, names in enumerate(factors.results)]
    if passing and _resolves_cheaper(operands, results):
        resolved = apply(
            op,
            operands,
            factors,
            compute,
            reduction=reduction,
            any_order=any_order,
            lenient=lenient,
        )
        for value, other in zip(results, resolved):
            value.resolved = other
    return results


def _born(operands: Sequence[Value], factors: Factors) -> set[Any]:
    """The factors that no operand has from an input."""
    every = {f for names in (*factors.operands, *factors.results) for f in names}
    given = {
        f
        for x, names in zip(operands, factors.operands)
        for d, f in enumerate(names)
        if d not in x.born
    }
    given |= {link.target for link in factors.links if given.intersection(link.sources)}
    return every - given - {None}


def _match_lengths(
    op: Op,
    operands: Sequence[Value],
    factors: Factors,
    split: Split,
    born: set[Any],
    reduction: str | None,
) -> Split:
    """Partitions for born factors that no later use can place: reduced and run-time ones."""
    matched: Split = {}
    shapes = [x.shape for x in operands] + [aval.shape for aval in op.avals]
    for shape, names in zip(shapes, [*factors.operands, *factors.results]):
        for dim, (length, factor) in enumerate(zip(shape, names)):
            if factor not in born or factor in split or factor in factors.whole:
                continue
            if name_of(length) or (reduction and factors.is_reduced(factor)):
                partition = op.planner.partition_of_dim(shape, dim)
                partition = partition or op.planner.partition_of_length(length)
                used = {a for p in (split | matched).values() for a in p.axes}
                if partition and used.isdisjoint(partition.axes):
                    matched[factor] = partition
    return matched


def _resolves_cheaper(operands: Sequence[Value], results: Sequence[Value]) -> bool:
    """Whether resolving the one pending operand moves no more than resolving the result would."""
    pending = [x for x in operands if x.layout.partial]
    sizes = [math.prod(x.layout.block_shape(x.shape)) for x in (*pending, results[0])]
    return len(pending) == 1 and all(isinstance(n, int) for n in sizes) and sizes[0] <= sizes[1]
