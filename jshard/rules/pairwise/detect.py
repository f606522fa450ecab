"""Finds pairwise values from their operands' layouts, and adds the loops that consume them.

In ``jnp.exp(x @ y.T).sum(1)``, the product and the exponential only get a `Pairing`. The sum gets a
node, whose operands are ``x`` and ``y.T`` and whose step is a `TileLoop`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jshard.array.alignment import Factor
from jshard.layout import Compound, Layout, Partition
from jshard.layout.derived import is_crowded, spread
from jshard.layout.symbols import is_symbolic, name_of
from jshard.plan.describe import Graph, Op
from jshard.plan.factors import Factors, Split
from jshard.plan.graph import (
    Equation,
    Need,
    Node,
    Offer,
    Placement,
    Step,
    Value,
    converting,
    next_serial,
)
from jshard.rules.lax.constraints import obeying
from jshard.rules.pairwise import (
    escaped,
    extremes,
    flattened,
    online_softmax,
    remat,
    row_gather,
    split_features,
    ties,
)
from jshard.rules.pairwise.accumulators import Accumulator, Exit, Search, Stored, TopK
from jshard.rules.pairwise.clamp import Record, Wanted
from jshard.rules.pairwise.extremes import Extremes
from jshard.rules.pairwise.loop import TileLoop
from jshard.rules.pairwise.region import (
    Pairing,
    Pairings,
    Recipe,
    Side,
    Term,
    behind,
    is_float,
    paired_dims,
    pairing_of,
    recipe,
    term_of,
    wanted,
)
from jshard.rules.table import RULES, TileForm, tile_form

_FROM_A_SHAPE = ("broadcast_in_dim", "iota", "random_bits")
_REDUCTIONS = ("dot_general", "reduce_sum", "reduce_max", "reduce_min")


def intercept(op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The results of an operation that makes or reduces a pairwise value, and else ``None``."""
    op.graph.analysis(Extremes).now = next_serial()
    results = flattened.intercept(op, operands) or _intercept(op, operands)
    if results and any(map(pairing_of, operands)):
        remat.note_reduction(op, operands, results)
    return results


def _intercept(op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
    paired, known = any(pairing_of(x) for x in operands), op.graph.analysis(Extremes)
    if op.name == "div" and known.in_scope and not paired:
        both = ties.mean_over_ties(operands[0], operands[1], functools.partial(_reduce, op))
        if both:
            return RULES[op.name](op, *both)
    if paired and op.name in ("sharding_constraint", "reshard"):
        return _constrained(op, *operands) if op.name == "sharding_constraint" else operands
    several = sum(bool(x.forward.sharded) for x in operands) > 1
    if not (paired or several or op.name in (*_FROM_A_SHAPE, *_REDUCTIONS)):
        return None
    if not (form := tile_form(op, operands)) or any(0 in x.shape for x in (*operands, *op.avals)):
        return None
    if paired:
        operands = extremes.agreeing(op, escaped.meeting(op, operands))
    if (split := _split(op, form, operands)) is None:
        indexing = op.name.startswith(("gather", "scatter"))
        return row_gather.as_mask(op, operands) if indexing and pairing_of(operands[0]) else None
    if moved := split_features.onto_sides(op, form, operands, split):
        _aligned(op, form, operands)
        return op.expand(op.bind, *moved)
    if not (sides := _sides(op, form, operands, split)):
        if op.name == "dot_general" and split:
            op.graph.analysis(Pairings).of_shape[op.shape] = None
        return None
    _aligned(op, form, operands)
    # Pairs of rows that a slice has left on a few devices would all be computed there.
    split |= {f: spread(split[f]) for f in sides if is_crowded(split[f])}
    labels = {f: p.declared() for f, p in split.items()} | dict(zip(sides, Side))
    made = recipe(op, form, operands, labels)
    if all(f in form.result for f in sides):
        inside = not made.reduced or form.fold in ("sum", "max", "min")
        return _postpone(op, form, operands, split, sides) if inside else None
    if form.fold is None or (op.name == "top_k" and is_symbolic(op.params["k"])):
        return None
    extreme = form.fold in ("max", "min") and is_float(operands[0])
    if extreme and len(axes := op.params["axes"]) > 1:
        # The extremes of the rows are exact, so what agrees with them agrees with their own.
        dim = next(f for f in reversed(sides) if f in axes)
        rest = tuple(d - (d > dim) for d in axes if d != dim)
        return op.expand(lambda x: op.bind(op.bind(x, axes=(dim,)), axes=rest), *operands)
    if form.fold == "scatter":
        (zeros,) = op.expand(lambda: jnp.zeros(op.shape, op.avals[0].dtype))
        made = recipe(op, form, [zeros, *operands[1:]], labels)
    # An array that meets the columns only later may well be split otherwise.
    rows, columns = (split[f] for f in sides)
    partitions = rows, columns.descending_from(columns)
    if extreme or op.name in ("argmax", "argmin", "top_k"):
        return _search(op, made, partitions)
    summed = [f for f in sides if f not in form.result]
    if form.fold == "sum" and len(summed) == 1 and op.graph.analysis(Extremes).in_scope:
        with jax.numpy_dtype_promotion("standard"):
            sums = online_softmax.as_online_sum(made, summed[0], functools.partial(_fold, op))
        if sums:
            return sums
    results = _fold(op, Accumulator(made), partitions)
    return op.expand(lax.add, operands[0], *results) if form.fold == "scatter" else results


def _constrained(op: Op, x: Value) -> list[Value]:
    """A copy that is stored as a sharding constraint asks, if at all. Its tiles stay the same."""
    layout = obeying(op, getattr(op.params["sharding"], "spec", None), x.forward, paired_dims(x))
    op.graph.lengths.constrained.update((x.shape, dim) for dim in layout.sharded)
    (y,) = [x] if layout == x.forward else op.expand(lax.copy_p.bind, x)
    if y is not x and (pairing := pairing_of(y)):
        y.forward, op.graph.analysis(Pairings).of_value[y] = layout, pairing._replace(stated=True)
    return [y]


def _fold(op: Op, fold: Accumulator, sides: tuple[Partition, ...]) -> list[Value]:
    return _reduce(op, _loop(op.graph, sides, fold))


def _reduce(op: Op, loop: TileLoop) -> list[Value]:
    results = [Value(y, op.graph.whole(0), op.site) for exit in loop.exits for y in exit.avals]
    _add(op, loop, results)
    return results


def _search(op: Op, made: Recipe, sides: tuple[Partition, ...]) -> list[Value]:
    """The results of an extreme, of its index or of ``top_k``, which are parts of a `Record`."""
    graph, x, top = op.graph, made.operands[0].value, op.name == "top_k"
    fold = (TopK if top else Search)(made, Wanted(not op.name.endswith("min"), top))
    dim, count = fold.dim, fold.lengths[0]
    if twin := extremes.replacing_twin(graph, x, dim, fold.wanted.largest, count):
        found = dataclasses.replace(twin, searched=x)
    else:
        record = Record(*_fold(op, fold, sides))
        found = extremes.Extreme(
            x, dim, record, fold.wanted, graph.analysis(Extremes).in_scope, x, sides
        )
    record, wanted = found.record, found.wanted
    if is_float(x) and extremes.is_rounded(x):
        graph.analysis(Extremes).in_scope[found] = {}
    if top:
        wanted.places = count
        cut = lambda *both: [lax.slice_in_dim(y, 0, count - 1, axis=dim) for y in both]
        return op.expand(cut, record.values, record.places)
    if op.name.startswith("arg"):
        wanted.places = max(wanted.places, 1)
    first = lambda y: lax.index_in_dim(y, 0, dim, keepdims=False).astype(op.avals[0].dtype)
    return op.expand(first, record.places if op.name.startswith("arg") else record.values)


def _split(op: Op, form: TileForm, operands: Sequence[Value]) -> Split | None:
    """The partition that each factor wants; ``None`` if a dim that wants one cannot be cut."""
    split: Split = {}
    disputed = False
    for x, names in sorted(zip(operands, form.operands), key=lambda item: not pairing_of(item[0])):
        for dim, p in wanted(x).items():
            if (factor := names[dim]) is None:
                return None
            disputed |= split.get(factor, p).axes != p.axes
            if factor not in split or (split[factor].derived and not p.derived):
                split[factor] = p
    if disputed and not any(map(pairing_of, operands)):
        split |= {f: p for f, p in _aligned(op, form, operands).items() if f in split}
    if op.name in _FROM_A_SHAPE:
        # Nothing ties the zeros that a cotangent starts from to a partition. Its shape tells.
        like = op.name == "broadcast_in_dim" and op.graph.analysis(Pairings).of_shape.get(op.shape)
        for dim, n in enumerate(op.shape):
            named = is_symbolic(n) and name_of(n) and op.graph.lengths.partition_of(n)
            if known := named or (like and like.get(dim)):
                split.setdefault(dim, known.descending_from(known))
    return split


def _sides(op: Op, form: TileForm, operands: Sequence[Value], split: Split) -> list[Factor]:
    """The factors of the rows and the columns, if just two want one mesh axis."""
    pairs = itertools.combinations(split, 2)
    rivals = [(a, b) for a, b in pairs if not set(split[a].axes).isdisjoint(split[b].axes)]
    if len(rivals) != 1:
        return []
    pair, given = set(rivals[0]), list(zip(operands, form.operands))
    if paired := [(p, names) for x, names in given if (p := pairing_of(x))]:
        # All that comes from one value has the same rows, so that it can share loops.
        pairing, names = min(paired, key=lambda item: item[0].serial)
        sides = [names[d] for d in pairing.partitions]
        alike = all({own[d] for d in other.partitions} == pair for other, own in paired)
        return sides if alike else []
    holders = [names for names in (form.result, *form.operands) if pair <= set(names)]
    if not holders:
        return []
    sides = [f for f in holders[0] if f in pair]
    # Where every operand has both dims, an all-to-all does it, unless they are only repeated there.
    thin = any(not pair <= set(k) and pair & {k[d] for d in wanted(x)} for x, k in given)
    if thin or op.name in _FROM_A_SHAPE:
        return sides
    terms = recipe(op, form, operands, dict(zip(sides, Side))).operands
    return sides if all(x.is_thin for x in behind(terms, [split[f] for f in sides])[1]) else []


def _aligned(op: Op, form: TileForm, operands: Sequence[Value]) -> Split:
    """Raises if stored operands are misaligned. A pairwise one can be made on any boundaries."""
    layouts = [op.graph.whole(x.ndim) if pairing_of(x) else x.forward for x in operands]
    described = Factors(form.operands, [form.result]).describe(operands, layouts)
    return op.align(described, Offer(layouts, []), lenient=op.name == "add_any")


def _postpone(
    op: Op, form: TileForm, operands: Sequence[Value], split: Split, sides: Sequence[Factor]
) -> list[Value]:
    """Pairwise results. They have no node until an operation needs them stored."""
    partitions = {form.result.index(f): split[f] for f in sides}
    serial = min((p.serial for p in map(pairing_of, operands) if p), default=next_serial())
    kept = min(partitions, key=lambda d: (not partitions[d].is_dynamic, _piles(d, partitions), d))
    others = {d: split[f] for d, f in enumerate(form.result) if f in split and f not in sides}
    layout = op.graph.whole(len(op.shape)).adding({kept: partitions[kept], **others})
    pairing = Pairing(partitions, {d: p for d, p in layout.sharded.items() if d != kept}, serial)
    for stated in _stated_layouts(op, form, operands, sides):
        if set(layout.axes) <= set(stated.axes):
            layout, pairing = stated, pairing._replace(stated=True)
    op.graph.analysis(Pairings).of_shape.setdefault(op.shape, partitions)
    results = [Value(aval, layout, op.site) for aval in op.avals]
    for place, y in enumerate(results):
        y.equation = Equation(op, operands, place)
        op.graph.analysis(Pairings).of_value[y] = pairing
        op.graph.deferred[y] = functools.partial(_store, op, y)
    return results


def _piles(dim: int, partitions: Mapping[int, Partition]) -> bool:
    """Whether a device would have far more of ``dim`` than of the other, as of ``x[:4]``."""
    if any(p.is_dynamic for p in partitions.values()):
        return False
    shares = {d: p.capacity / p.length for d, p in partitions.items()}
    return shares[dim] > 2 * min(shares.values())


def _stated_layouts(
    op: Op, form: TileForm, operands: Sequence[Value], sides: Sequence[Factor]
) -> Iterator[Layout]:
    """The layout that the result takes from each operand that a sharding constraint has reached,
    or that is stored with both sides split."""
    for x, names in zip(operands, form.operands):
        own = {names[d]: p for d, p in x.forward.sharded.items() if names[d] is not None}
        if found.stated if (found := pairing_of(x)) else own.keys() >= set(sides):
            yield op.graph.whole(len(op.shape)).adding(dict(enumerate(map(own.get, form.result))))


def _store(op: Op, y: Value) -> None:
    """Has a loop fill in ``y``, which is split along one side and whole along the other."""
    term, sides = term_of(y), tuple(paired_dims(y).values())
    kept = [y.forward.partitions[d] == p for d, p in paired_dims(y).items()]
    anchor = max(Side, key=lambda side: (kept[side], sides[side].is_dynamic))
    loop, layout = _loop(op.graph, sides, Stored(term), anchor), y.forward
    if loop.results[0].declared() == layout.declared():
        _add(op, loop, [y])
    else:
        op.graph.add(Node(op.site, _reduce(op, loop), [y], lambda _: converting(layout)))
        y.from_plain = False


def _loop(
    graph: Graph, sides: tuple[Partition, ...], exit: Exit, anchor: Side | None = None
) -> TileLoop:
    recipes, leaves = behind(exit.roots, sides)
    counts, steps = ties.counts_behind(recipes, leaves)
    if counts:
        masks = [x for count in counts.values() for x in count.roots]
        recipes, leaves = behind([*exit.roots, *masks], sides, steps)
        counts = {x: count for x, count in counts.items() if x in leaves}
    stored = [x for x in leaves if not x.is_thin]
    made = [*recipes.values(), *([] if isinstance(exit, Stored) else [exit.recipe])]
    for term in [*stored, *(exit.roots if isinstance(exit, Stored) else [])]:
        if apart := _without_ring(term, sides, made, leaves):
            return TileLoop(graph, apart, None, recipes, leaves, [exit], counts)
    if anchor is None and stored:
        held = {x.labels[d] for x in stored for d in x.value.forward.sharded}
        anchor = min(Side, key=lambda side: (not sides[side].is_dynamic, side not in held))
    if anchor is not None and isinstance(other := sides[1 - anchor], Compound):
        # A tile of a stored term is a stretch of its whole dim.
        sides = tuple(sides[side] if side == anchor else other.balanced() for side in Side)
    return TileLoop(graph, sides, anchor, recipes, leaves, [exit], counts)


def _without_ring(
    stored: Term, sides: tuple[Partition, ...], recipes: Sequence[Recipe], leaves: Sequence[Term]
) -> tuple[Partition, ...] | None:
    """The sides as a ``stored`` term has them, if no mesh axis then splits two dims of a tile.

    No thin array may need larger blocks for that than the stored one would have round a ring.
    """
    held = stored.value.forward.partitions
    own = tuple(held[stored.labels.index(side)] or sides[side] for side in Side)
    labels = {k for made in recipes for k in made.labels.values() if not isinstance(k, Side)}
    axes = [*own[0].axes, *own[1].axes, *{axis for p in labels for axis in p.axes}]

    def share(x: Term, among: Sequence[Partition]) -> float:
        return x.value.size / math.prod(among[k].shards for k in x.labels if isinstance(k, Side))

    most = stored.value.size / max(p.shards for p in sides)
    fits = all(share(x, own) <= max(most, share(x, sides)) for x in leaves if x.is_thin)
    return own if fits and len(set(axes)) == len(axes) else None


def _add(op: Op, loop: TileLoop, results: list[Value]) -> None:
    layouts = [loop.layout(x.labels) for x in loop.leaves]

    def step(operands: Sequence[Value]) -> Step:
        extremes.note_clamps(loop.recipes)
        return loop.step(list(map(Need, operands, layouts)))

    at = Placement(layouts, loop.results, step)
    given = [ties.first_guess(op, x.value) if x in loop.counts else x.value for x in loop.leaves]
    op.graph.add(Node(op.site, given, results, lambda _: at, {"loop": loop}))
    for y in results:
        y.from_plain = False
