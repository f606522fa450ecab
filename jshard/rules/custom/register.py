"""`jshard.register_rule`: a rule for a user's primitive, from its factors.

The text ``"n c -> c"`` becomes ``Factors([["n", "c"]], [["c"]])``, which `apply` plans as it does
those of a built-in rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jshard.errors import WrongRuleError
from jshard.exchange.local import all_sizes, local_size, rows_from
from jshard.exchange.reduce import all_reduce, identity
from jshard.layout import Partition
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Value
from jshard.rules.custom import notation
from jshard.rules.custom.claim import COMBINE, Claim, read_sample
from jshard.rules.inlining import inline_or_gather
from jshard.rules.table import RULES, Rule, TileForm

CLAIMS: dict[core.Primitive, Claim] = {}


def register_rule(
    primitive: core.Primitive,
    factors: str | Callable[..., str],
    *,
    samples: Iterable[Any],
    whole: str | Iterable[str] = (),
    reduction: str = "sum",
) -> None:
    """Teaches `jshard.jit` to run a primitive shard by shard, with no gather.

    Operands that share a factor must be aligned on it. A factor that a result lacks is reduced in
    that result, over true rows only. The first use checks the factors on the samples, and
    `jshard.validation.sweep` checks them over every layout.

    Args:
      primitive: a ``jax.extend.core.Primitive``.
      factors: einsum-like text such as ``"... i j, j -> ... i"``, or a function
        ``(*shapes, **params)`` that returns it.
      samples: small calls of the primitive. Each is a tuple of arrays or shapes, then a dict of
        params if it has any.
      whole: the factors whose rows the primitive mixes, so that each device needs them all.
      reduction: how reduced factors combine: "sum", "mean", "max" or "min".

    >>> from jax.extend.core import Primitive
    >>> from jax.interpreters import mlir
    >>> energy_p = Primitive("energy")
    >>> _ = energy_p.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape[1:], x.dtype))
    >>> mlir.register_lowering(energy_p, mlir.lower_fun(lambda x: jnp.cos(x).sum(0), False))
    >>> jshard.register_rule(energy_p, "n c -> c", samples=[((8, 3),)])
    >>> jshard.jit(energy_p.bind)(jshard.shard(np.zeros((17, 2)), rows))
    Array([17., 17.], dtype=float32)
    """
    if not isinstance(primitive, core.Primitive):
        raise TypeError(
            f"register_rule needs a jax.extend.core.Primitive, got {primitive!r}. A function of "
            "jax.numpy operations needs no rule."
        )
    if reduction not in COMBINE:
        raise ValueError(f"Unknown reduction {reduction!r}. Use one of {tuple(COMBINE)}.")
    if not isinstance(samples, Iterable) or isinstance(samples, str | dict):
        raise TypeError(f"samples must be a list such as [((8, 3), (3,))], got {samples!r}.")
    needed = frozenset(whole.replace(",", " ").split() if isinstance(whole, str) else whole)
    if not callable(factors):
        words = {word for term in notation.parse(factors)[0] for word in term}
        if unknown := needed - words - set("".join(words)):
            raise ValueError(f"whole names {sorted(unknown)}, which no operand of {factors!r} has.")
    claim = Claim(primitive, factors, [*map(read_sample, samples)], needed, reduction)
    for args, params in claim.samples:
        claim.names([x.shape for x in args], None, params)
    namesake = RULES.get(primitive.name, Rule(inline_or_gather))

    def fn(op: Op, *operands: Value) -> Sequence[Value]:
        # The table goes by name, and the user's primitive may share its name with one of JAX's.
        if op.primitive is primitive:
            return _plan(claim, op, operands)
        return namesake(op, *operands)

    def tile(op: Op, *operands: Value) -> TileForm | None:
        theirs = op.primitive is not primitive and namesake.tile
        return theirs(op, *operands) if theirs else None

    RULES[primitive.name], CLAIMS[primitive] = Rule(fn, tile), claim
    # Programs that are already traced have planned the primitive without this rule.
    jax.clear_caches()


def _plan(claim: Claim, op: Op, operands: Sequence[Value]) -> list[Value]:
    shapes = [x.shape for x in operands], [aval.shape for aval in op.avals]
    ins, outs = claim.names(*shapes, op.params)
    held = {f for term in ins for f in term}
    long = {f for term, s in zip(ins, shapes[0]) for f, n in zip(term, s) if n != 1}
    repeated = {f for term in ins + outs for f in term if term.count(f) > 1}

    def splittable(term: Sequence[str], shape: Sequence[Any]) -> list[str | None]:
        broadcasts = (n == 1 and f in long for f, n in zip(term, shape))
        return [None if b or f not in held - repeated else f for f, b in zip(term, broadcasts)]

    factors = Factors(
        [*map(splittable, ins, shapes[0])],
        [*map(splittable, outs, shapes[1])],
        whole={f for f in held if claim.needs_whole(f, ins + outs)},
    )
    reduced = {f for f in held if f not in factors.whole and any(f not in t for t in outs)}
    kind = "sum" if claim.reduction == "mean" else claim.reduction
    factors.ordered = held if reduced else ()
    compute = functools.partial(_compute, claim)
    return apply(
        op, operands, factors, compute, reduction=kind if reduced else None, effectful=True
    )


def _compute(claim: Claim, at: Blocks, *padded: Any) -> Any:
    op, factors, split = at.op, at.factors, at.split
    for factor in sorted(split.keys() & claim.refuted) if split else ():
        raise WrongRuleError(
            f"{op.site} is split along its factor {factor!r}, but on the rule's own samples that "
            f"changes the result. If the primitive mixes those rows, register it with "
            f"whole={'...' if '.' in factor else factor!r}; if it reduces them in another way "
            f"than {claim.reduction!r}, pass `reduction`."
        )
    reduced = [item for item in split.items() if any(item[0] not in t for t in factors.results)]

    def run(todo: Sequence[tuple[Any, Partition]], rows: dict[Any, int], *blocks: Any) -> list[Any]:
        """The results for blocks in which the factors of ``rows`` are cut to so many true rows."""
        shapes = [
            tuple(rows.get(f, n) for f, n in zip(names, layout.block_shape(aval.shape)))
            for names, layout, aval in zip(factors.results, at.results, op.avals)
        ]
        if not todo:
            return _checked(op, jax.tree.leaves(op.bind(*blocks)), shapes)
        factor, partition = todo[0]

        def add(start: Any, count: int, totals: list[Any]) -> list[Any]:
            cut = [
                rows_from(block, names.index(factor), start, count) if factor in names else block
                for block, names in zip(blocks, factors.operands)
            ]
            found = run(todo[1:], rows | {factor: count}, *cut)
            for i, (total, names) in enumerate(zip(totals, factors.results)):
                if factor in names:
                    dim = names.index(factor)
                    found[i] = lax.dynamic_update_slice_in_dim(total, found[i], start, dim)
                    continue
                if claim.reduction == "mean":
                    share = count / jnp.maximum(all_sizes(partition).sum(), 1)
                    found[i] *= share.astype(total.dtype)
                found[i] = COMBINE[claim.reduction](total, found[i])
            return found

        kind = str(at.reduction)
        totals = [jnp.full(s, identity(kind, a.dtype), a.dtype) for s, a in zip(shapes, op.avals)]
        for taken, start, count in _runs(partition):
            totals = lax.cond(taken, functools.partial(add, start, count), lambda t: t, totals)
        return totals

    def local(*blocks: Any) -> Any:
        results = run(reduced, {}, *blocks)
        # The placement reduces only the factors that every result lacks.
        for i, names in enumerate(factors.results):
            axes = [a for f, p in reduced if f in factors.kept and f not in names for a in p.axes]
            results[i] = all_reduce(results[i], axes, str(at.reduction))
        return results if op.primitive.multiple_results else results[0]

    return at.local(local, *padded)


def _runs(partition: Partition) -> list[tuple[Any, Any, int]]:
    """Runs of rows, as (whether this shard takes it, start, count), that tile its true rows.

    No fill is neutral for every primitive: zeros would each add 1 to a sum of cosines. So padding
    is cut off, by a branch for each static size, or for each bit of a run-time size.
    """
    size = local_size(partition)
    if not partition.is_dynamic:
        return [(size == n, 0, n) for n in sorted(set(partition.sizes) - {0})]
    bits = 2 ** np.arange(partition.capacity.bit_length())
    return [(size & n > 0, size & (n - 1), n) for n in bits.tolist()]


def _checked(op: Op, results: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
    if [x.shape for x in results] != shapes:
        raise WrongRuleError(
            f"{op.site} gave shapes {[x.shape for x in results]} on one shard, where its factors "
            f"promise {shapes}. If a param fixes the length of a factor, name that in `whole`."
        )
    return results
