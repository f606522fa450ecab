"""Branches and loops.

A loop's state has one layout before, inside and after the loop. In ``fori_loop(0, 9, lambda i, h:
h + x, zeros)``, the body splits the next state like ``x``, and the node that ties the states hands
that partition on to the zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jshard import compat
from jshard.array.alignment import Operand
from jshard.exchange.convert import gathered_dims
from jshard.exchange.local import constrain
from jshard.layout import Layout, Partition
from jshard.layout.derived import is_crowded
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Node, Offer, Placement, Preferences, Value, live_nodes, next_serial
from jshard.plan.lineage import is_differentiated
from jshard.plan.propagate import flow_forward
from jshard.rules.control import interleaving, sharded_scan
from jshard.rules.control.bodies import Body, enclose, need_of, relay
from jshard.rules.indexing.device_routes import RoutedCarries, out_of_branches
from jshard.rules.lax import run_time
from jshard.rules.pairwise import remat
from jshard.rules.pairwise.region import pairing_of
from jshard.rules.table import rule

# What the planner assumes of a loop whose length is known only at run time.
_USUAL_TURNS = 16


def _meet(op: Op, values: Sequence[Value], layouts: Sequence[Layout], offer: Offer) -> Layout:
    """The partitions for a value that is now one of ``values`` and now another."""
    described = [
        Operand(x.label or f"operand {i}", x.shape, layout, range(x.ndim))
        for i, (x, layout) in enumerate(zip(values, layouts))
    ]
    agreed = op.align(described, offer)
    in_order = {d: agreed[d] for layout in layouts for d in layout.sharded}
    return op.graph.whole(values[0].ndim).adding(in_order)


def _join(
    op: Op, operands: Sequence[Value], results: Sequence[Value], forward: Callable[[Offer], Layout]
) -> Node:
    """Ties values that must have one layout. It only gains partitions, so a loop comes to rest."""

    def place(offer: Offer) -> Placement:
        if not (offer.forward and offer.last):
            layout = forward(offer)
        else:
            layout = _moved(offer.forward.results[0], offer.preferences[0])
            held = [x.sharded for x in (offer.last.results[0], *offer.layouts)]
            for more in (*held, *offer.preferences):
                usable = {d: p for d, p in more.items() if offer.banned.isdisjoint(p.axes)}
                layout = layout.adding(usable)
        return Placement([layout] * len(operands), [layout] * len(results))

    tie = Node(op.site, list(operands), list(results), place, is_carry=len(results) > 1)
    node = op.graph.add(tie)
    results[-1].created_dims = frozenset.intersection(*(x.created_dims for x in operands))
    results[-1].from_plain = all(x.from_plain for x in operands)
    return node


def _moved(layout: Layout, preferences: Preferences) -> Layout:
    """``layout``, with its mesh axes on other dims if that is where they are preferred."""
    asked = {d: p for d, p in preferences.items() if set(p.axes) <= set(layout.axes)}
    axes = {axis for p in asked.values() for axis in p.axes}
    freed = {d: None for d, p in layout.sharded.items() if axes.intersection(p.axes)}
    return layout.with_partitions(freed).adding(asked) if asked else layout


def _whole_operand(op: Op, x: Value) -> Value:
    """A tie by which ``x`` is needed whole and resolved."""
    whole = [op.graph.whole(x.ndim)]
    return op.giving(x.aval).node([x], lambda _: Placement(whole, whole)).results[0]


@rule("cond")
def _cond(op: Op, index: Value, *operands: Value) -> list[Value]:
    def join(aval: Any, choices: Sequence[Value]) -> Value:
        def forward(offer: Offer) -> Layout:
            partial, *others = {layout.partial for layout in offer.layouts}
            met = _meet(op, choices, offer.layouts, offer)
            return met.with_partial(None if others else partial)

        result = Value(aval, op.graph.whole(aval.ndim), op.site)
        _join(op, choices, [result], forward)
        for i, body in enumerate(bodies):
            body.leave(result, i)
        return result

    def pinned(run: Callable[[], Any]) -> list[jax.Array]:
        return _constrained(op, run(), results + further)

    def switch(runs: Sequence[Callable[[], Any]], index: jax.Array) -> Any:
        # XLA refuses branches whose last operations state their shardings differently.
        runs = [functools.partial(pinned, run) for run in runs]
        if not platforms:
            return lax.switch(index, runs)
        chosen = {p: run for names, run in zip(platforms, runs) for p in names or ["default"]}
        return lax.platform_dependent(**chosen)

    describe, branches = op.graph.describe, op.params["branches"]
    # Mosaic compiles Pallas kernels, and never a whole program.
    platforms: Sequence[Any] = op.params.get("branches_platforms") or []
    if len(platforms) == 2 and platforms[0] == ("mosaic",):
        return describe(branches[1], operands, op.site, own_lines=False)
    bodies = [Body(op, functools.partial(describe, jaxpr, operands, op.site)) for jaxpr in branches]
    choices = list(zip(*(body.results for body in bodies)))
    results = list(map(join, op.avals, choices))
    further = [x for pair in zip(results, choices) for x in out_of_branches(op, *pair, join)]
    enclose(op, bodies, [(_whole_operand(op, index), 0)], results + further, switch)
    return results


def _carry(op: Op, first: Value, in_order: bool) -> Value:
    """A carry as the loop's body gets it. `_close` ties it."""
    layout = first.forward.contiguous() if in_order else first.forward
    # No user has declared how a flattened state is to be split.
    layout = layout.with_partitions({d: p.descending_from(p) for d, p in layout.compounds.items()})
    carry = Value(first.aval, layout, op.site, created_dims=first.created_dims)
    carry.from_plain = first.from_plain
    return carry


class _Turn(NamedTuple):
    """A loop's body, the values that it gets, and the last value of each carry, by its place."""

    body: Body
    carries: list[Value]
    rows: list[Value]
    lasts: dict[int, Value]

    def nodes(self) -> list[Node]:
        ends = (y.node for y in (*self.lasts.values(), *self.body.results) if y.node)
        return [n for n in live_nodes([*ends, *self.body.effects]) if n.serial > self.body.floor]


def _looped(
    op: Op,
    inits: Sequence[Value],
    turn: Callable[[list[Value]], list[Value]],
    is_apart: Callable[[int, Value, Value], bool] = lambda *_: False,
    rows_of: Callable[[bool], list[Value]] = lambda _: [],
) -> _Turn:
    """The body that ``turn`` describes from the carries and then a scan's ``rows_of(in_order)``.

    A carry that ``is_apart(place, carry, next value)`` is left to the caller. The arrays of the
    carries' routes are further parameters of the body, and have last values too.
    """
    count, routes = len(inits), RoutedCarries(op, inits)
    firsts = routes.packed(inits)
    avals = [*op.avals[:count], *(x.aval for x in firsts[count:])]

    def attempt(like: Sequence[Value], in_order: bool = True) -> _Turn:
        carries, nexts = [_carry(op, x, in_order) for x in (*like, *firsts[count:])], []
        rows = rows_of(in_order)

        def describe() -> list[Value]:
            results = turn([*routes.unpacked(dict(enumerate(carries))), *rows])
            nexts.extend(routes.packed(results[:count]))
            return results

        body = Body(op, describe)
        kept = [i for i, x in enumerate(carries) if i >= count or not is_apart(i, x, nexts[i])]
        body.parameters = [carries[i] for i in kept]
        ends = [(firsts[i], nexts[i], avals[i]) for i in kept]
        lasts = dict(zip(kept, _close(op, body, ends, in_order)))
        routes.unpacked(lasts)
        return _Turn(body, carries[:count], rows, lasts)

    found = attempt(inits, in_order=len(firsts) > count)
    # What a derivative stacks goes to the loop of its backward pass as it is.
    stacked = [] if is_differentiated(op.site) else found.body.results[count:]
    if interleaving.is_better_in_order(found.nodes, [*found.carries, *found.rows], stacked):
        found = attempt(inits)
    # A carry that is split only from the second turn on may make values pairwise.
    if any(set(x.forward.axes) - set(y.forward.axes) for x, y in zip(found.carries, inits)):
        inputs = (pair for node in found.nodes() for pair in node.inputs)
        if any(gathered_dims(x.forward, need) for x, need in inputs):
            return attempt(found.carries)
    return found


def _close(
    op: Op, body: Body, ends: Sequence[tuple[Value, Value, Any]], in_order: bool
) -> list[Value]:
    """Ties each carry to its first and next values, and returns its last, of the type given."""

    def close(carry: Value, init: Value, following: Value, aval: Any) -> Value:
        resolved = False

        def forward(offer: Offer) -> Layout:
            nonlocal resolved
            old, partial = carry.forward, offer.layouts[1].partial
            first = offer.layouts[0].contiguous() if in_order else offer.layouts[0]
            met = _meet(op, [carry, following, init], [old, offer.layouts[1], first], offer)
            met = op.graph.lengths.as_declared(met).with_partitions(
                {} if in_order else met.compounds
            )
            layout = _next_carry(old, met, first)
            changes = bool(old.partial) and old.partial != partial
            resolved |= changes or not set(partial).isdisjoint(layout.axes)
            return layout if resolved else layout.with_partial(partial)

        last = Value(aval, carry.forward, op.site)
        _join(op, [init, following], [carry, last], forward)
        return body.leave(last, 1)

    before = [x.forward for x in body.parameters]
    lasts = [close(x, *own) for x, own in zip(body.parameters, ends)]
    changed = (x for x, layout in zip(body.parameters, before) if x.forward != layout)
    flow_forward(user for x in changed for user in x.users)
    return lasts


def _next_carry(old: Layout, met: Layout, first: Layout) -> Layout:
    """A carry only gains partitions, or trades derived ones for better ones, so planning ends."""
    kept = {}
    for dim, p in old.sharded.items():
        new, given = met.partitions[dim], first.partitions[dim]
        if p.derived and new and not new.derived and new.axes == p.axes:
            kept[dim] = new
        elif is_crowded(p) and given and given.axes == p.axes and given.capacity < p.capacity:
            kept[dim] = given
    return old.with_partial(None).with_partitions(kept).adding(met.sharded)


def _constrained(op: Op, arrays: Sequence[jax.Array], carries: Sequence[Value]) -> list[jax.Array]:
    return [constrain(array, op.graph.plan.layout(x)) for array, x in zip(arrays, carries)]


@rule("scan while")
def _loop(op: Op, *operands: Value) -> list[Value]:
    length = op.params.get("length")
    with op.graph.repeating(length if isinstance(length, int) else _USUAL_TURNS):
        return (_scan if op.name == "scan" else _while)(op, *operands)


def _stacked(op: Op, y: Value, steps: Partition | None) -> Value:
    """The results ``y`` of all turns of a scan, split along the turns if ``steps`` is given."""
    dims = range(y.ndim)
    if not steps:
        return relay(op, y, op.avals[0], Factors([dims], [[None, *dims]]))

    def place(offer: Offer) -> Placement:
        given = offer.layouts[0].contiguous()
        out = Layout(given.mesh, [None, *given.partitions]).adding(
            {0: steps.descending_from(steps)}
        )
        out = out.adding({d: p for d, p in offer.preferences[0].items() if d})
        return Placement([Layout(given.mesh, out.partitions[1:])], [out])

    return op.node([y], place, known=False).results[0]


def _scan(op: Op, *operands: Value) -> list[Value]:
    jaxpr, (first, count) = op.params["jaxpr"], compat.scan_counts(op.params)
    consts, inits, xs = operands[:first], operands[first : first + count], operands[first + count :]

    xs = tuple(run_time.split(op, x, 0) for x in xs)
    if results := sharded_scan.on_own_rows(op, consts, inits, xs):
        return results
    sent = [x for x in xs if sharded_scan.is_sent_by_row(x)]
    # The partition of the steps, if the stacked results are to be split along them.
    steps = sent[0].forward.contiguous().sharded[0] if sent else None
    if is_symbolic(op.params["length"]) and not steps:
        steps = op.graph.lengths.partition_of(op.params["length"])

    def row(in_order: bool, x: Value, var: Any) -> Value:
        dims = range(x.ndim)
        whole, ordered = [] if x in sent else [0], dims if in_order or x in sent else [0]
        return relay(op, x, var.aval, Factors([dims], [dims[1:]], whole=whole, ordered=ordered))

    def is_pairwise_sum(i: int, carry: Value, following: Value) -> bool:
        added = pairing_of(following) and not steps and remat.is_only_added_to(jaxpr, first + i, i)
        return bool(added) and remat.is_less_to_stack(op, carry, following, changing)

    def every_turn(y: Value) -> Value | None:
        aval = jax.core.ShapedArray((op.params["length"], *y.shape), y.dtype, y.aval.weak_type)
        if not changing(y):
            return None
        stacks.append(stack(y, aval))
        return stacks[-1]

    def changing(y: Value) -> bool:
        return y.serial > outer and not y.known

    outer = next_serial()
    variables = compat.open_jaxpr(jaxpr)[0].invars[first + count :]
    rows_of = lambda in_order: [row(in_order, *pair) for pair in zip(xs, variables)]
    describe = lambda values: op.graph.describe(jaxpr, [*consts, *values], op.site)
    body, given, rows, kept = _looped(op, inits, describe, is_pairwise_sum, rows_of)
    stack = lambda y, aval: body.leave(_stacked(op.giving(aval), y, steps))
    outputs = list(map(stack, body.results[count:], op.avals[count:]))
    stacks, carries, lasts, count = list(outputs), body.parameters, list(kept.values()), len(kept)
    sums = {
        i: remat.summed(op, inits[i], x, body.results[i], every_turn)
        for i, x in enumerate(given)
        if i not in kept
    }

    def scan(runs: Sequence[Callable[..., Any]], *arrays: jax.Array) -> list[jax.Array]:
        def turn(carry: Sequence[jax.Array], rows: Sequence[jax.Array]) -> list[jax.Array]:
            out = runs[0](*carry, *rows)
            return [*_constrained(op, out[:count], carries), *out[count:]]

        carry = _constrained(op, arrays[:count], carries)
        if not steps:
            return sharded_scan.whole_scan(op, turn, carry, arrays[count:])
        ins = [need_of(op, (row, 0)).layout for row in body.rows]
        outs = list(map(op.graph.plan.layout, stacks))
        return sharded_scan.in_step(op, turn, carry, arrays[count:], ins, outs)

    enclose(op, [body], [(x, 0) for x in lasts], lasts + stacks, scan, rows=rows)
    return [*(kept[i] if i in kept else sums[i]() for i in range(len(given))), *outputs]


def _where_running(running: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)


def _while(op: Op, *operands: Value) -> list[Value]:
    first, last = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    inits, describe = operands[last:], op.graph.describe

    def running(carries: list[Value]) -> Value:
        return describe(op.params["cond_jaxpr"], [*operands[:first], *carries], op.site)[0]

    def turn(carries: list[Value]) -> list[Value]:
        results = describe(op.params["body_jaxpr"], [*operands[first:last], *carries], op.site)
        if not op.params["cond_jaxpr"].out_avals[0].shape:
            return results
        # Under vmap each element has its own condition, and stops changing once that fails.
        mask = running(carries)
        return [op.expand(_where_running, mask, *x)[0] for x in zip(results, carries)]

    body, given, _, kept = _looped(op, inits, turn)
    carries, lasts = body.parameters, list(kept.values())
    condition = Body(op, lambda: op.expand(jnp.any, running(given)), carries)
    condition.leave(_whole_operand(op, condition.results[0]))

    def loop(runs: Sequence[Callable[..., Any]], *arrays: jax.Array) -> Any:
        return lax.while_loop(
            lambda carry: runs[0](*carry)[0],
            lambda carry: _constrained(op, runs[1](*carry), carries),
            _constrained(op, arrays, carries),
        )

    return enclose(op, [condition, body], [(x, 0) for x in lasts], lasts, loop)[: len(inits)]
