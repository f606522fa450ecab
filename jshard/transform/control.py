"""Recursion into calls, rematerialisation, branches and loops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from jshard import compat
from jshard.exchange.local import constrain
from jshard.layout import Layout
from jshard.rules.factors import Factors, place
from jshard.rules.op import Op, rule
from jshard.rules.value import Need, Step, Value, next_serial, unbundle
from jshard.source import is_library
from jshard.transform.evaluate import Key, Schedule, key_of, placeholder
from jshard.transform.plan import Planner


@rule("jit closed_call call composite eval_jaxpr xla_metadata_call", any_order=True)
@rule("custom_jvp_call custom_vjp_call custom_vmap_call", any_order=True)
def _call(op: Op, *operands: Value) -> list[Value]:
    """Derivatives and batching were settled at logical shapes, so a call is just its body."""
    jaxpr = next(op.params[n] for n in ("jaxpr", "call_jaxpr", "call") if n in op.params)
    name = op.params.get("name") if op.name == "jit" else None
    site = dataclasses.replace(op.site, calls=(*op.site.calls, name)) if name else op.site
    # JAX caches the trace of a library function, with the traceback of its first caller.
    file_name = compat.open_jaxpr(jaxpr)[0].debug_info.func_filename
    return op.planner.plan(jaxpr, operands, site, bool(file_name and not is_library(file_name)))


@rule("custom_linear_solve", any_order=True)
def _linear_solve(op: Op, *operands: Value) -> list[Value]:
    lengths = op.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    arguments = operands[start : start + lengths.solve] + operands[sum(lengths) :]
    return op.planner.plan(op.params["jaxprs"].solve, arguments, op.site)


class _Body:
    """Planned code that runs in a trace of its own. Values from around it are computed there."""

    def __init__(self, op: Op, build: Callable[[], tuple[list[Value], list[Value]]]) -> None:
        self._op, self._floor = op, next_serial()
        with cast(Planner, op.planner).keeping() as self.effects:
            self.parameters, self.results = build()

    def schedule(self, layouts: Sequence[Layout]) -> Schedule:
        needs = [Need(x, x.layout) for x in self.effects]
        needs += map(Need, self.results, layouts)
        return Schedule(needs, self._op.site, self._op.planner.options.on_gather, self._floor)

    def run(
        self, schedule: Schedule, outer: dict[Key, Any], rows: Sequence[Key], *arrays: Any
    ) -> list[Any]:
        given = outer | dict(zip([*map(key_of, self.parameters), *rows], arrays))
        return schedule.run(given)[len(self.effects) :]


def _enclose(
    op: Op,
    bodies: Sequence[tuple[_Body, Sequence[Layout]]],
    needs: Sequence[Need],
    layouts: Sequence[Layout],
    fn: Callable[..., Any],
    barrier: bool = False,
    stacks: Mapping[Value, Value] = {},
) -> list[Value]:
    """The results of ``fn(functions, *arrays)``, which gets a function for each of ``bodies``.

    ``stacks`` maps each row of a scan to the array that it is a row of. After those of ``needs``,
    ``fn`` gets that array once for each layout in which the body uses the row.
    """

    def step(_: Layout) -> Step:
        schedules = [body.schedule(wanted) for body, wanted in bodies]
        used = dict.fromkeys(key for s in schedules for key in s.outer)
        rows, keys = [k for k in used if k[0] in stacks], [k for k in used if k[0] not in stacks]
        passed = [*needs, *(Need(stacks[row], _stacked(layout)) for row, layout in rows)]

        def compute(*arrays: Any) -> Any:
            around = arrays[len(passed) :]
            outer = dict(zip(keys, lax.optimization_barrier(around) if barrier else around))
            pairs = zip(bodies, schedules)
            runs = [functools.partial(body.run, s, outer, rows) for (body, _), s in pairs]
            return fn(runs, *arrays[: len(passed)])

        # The schedules have already reported any gather of a value from around them.
        return Step([*passed, *(Need(*key) for key in keys)], compute, may_gather=True)

    bundle = Value(None, op.planner.whole(0), step, op.site)
    if any(body.effects for body, _ in bodies):
        op.planner.keep(bundle)
    return unbundle(bundle, op.avals, layouts)


def _settled(op: Op, x: Value) -> Layout:
    """The layout of a result that leaves a body, after which no use can place its born dims."""
    return op.planner.with_born_dims(x.layout, x.shape, x.born)


@rule("remat2", any_order=True)
def _remat(op: Op, *operands: Value) -> list[Value]:
    def plan() -> list[Value]:
        return op.planner.plan(op.params["jaxpr"], operands, op.site)

    if not (op.params["differentiated"] and op.params["prevent_cse"]):
        return plan()
    # The barrier keeps XLA from merging the recomputation with the forward pass.
    body = _Body(op, lambda: ([], plan()))
    layouts = [_settled(op, x) for x in body.results]
    return _enclose(op, [(body, layouts)], [], layouts, lambda runs: runs[0](), barrier=True)


def _meet(op: Op, first: Value, second: Value) -> Layout:
    """The partitions for a value that is sometimes ``first`` and sometimes ``second``."""
    agreed = op.align([first, second], [range(first.ndim)] * 2)
    in_order = {d: agreed[d] for x in (first, second) for d in x.layout.sharded}
    return op.planner.whole(first.ndim).adding(in_order)


@rule("cond")
def _cond(op: Op, index: Value, *operands: Value) -> list[Value]:
    def branch(jaxpr: Any) -> _Body:
        return _Body(op, lambda: ([], op.planner.plan(jaxpr, operands, op.site)))

    bodies = [branch(jaxpr) for jaxpr in op.params["branches"]]
    layouts = []
    for first, *others in zip(*(body.results for body in bodies)):
        for x in others:
            partial = x.layout.partial if x.layout.partial == first.layout.partial else None
            layout = _meet(op, first, x).with_partial(partial)
            first = placeholder(x.aval, layout, op.site, born=first.born & x.born)
        layouts.append(_settled(op, first))

    def switch(runs: Sequence[Callable[[], Any]], index: jax.Array) -> Any:
        platforms = op.params.get("branches_platforms")
        if platforms is None:
            return lax.switch(index, runs)
        chosen = {p: run for names, run in zip(platforms, runs) for p in names or ["default"]}
        return lax.platform_dependent(**chosen)

    need = Need(index, op.planner.whole(0))
    return _enclose(op, [(body, layouts) for body in bodies], [need], layouts, switch)


def _loop_body(
    op: Op, inits: Sequence[Value], build: Callable[[list[Value]], tuple[list[Value], list[Value]]]
) -> tuple[_Body, list[Layout]]:
    """Plans a loop's body again until its carries leave in the layouts in which they enter."""
    planner = cast(Planner, op.planner)
    layouts = [x.layout for x in inits]
    resolved: set[int] = set()

    def plan() -> tuple[list[Value], list[Value]]:
        carries = zip(inits, layouts)
        return build([placeholder(x.aval, lay, op.site, born=x.born) for x, lay in carries])

    while True:
        body = _Body(op, plan)
        pairs = list(zip(inits, body.parameters, body.results))
        following = []
        for i, (_, old, new) in enumerate(pairs):
            layout = _next_carry(old.layout, planner.at_home(_meet(op, old, new)))
            partial = new.layout.partial
            if (old.layout.partial and old.layout.partial != partial) or set(partial) & set(
                layout.axes
            ):
                resolved.add(i)
            following.append(layout if i in resolved else layout.with_partial(partial))
        if following == layouts:
            following = [
                planner.with_born_dims(layout, x.shape, x.born & new.born)
                for layout, (x, _, new) in zip(layouts, pairs)
            ]
        if following == layouts:
            return body, layouts
        layouts = following


def _next_carry(old: Layout, met: Layout) -> Layout:
    """A carry only gains partitions, or trades derived for declared ones, so planning ends."""
    kept = {
        dim: new
        if p.derived and (new := met.partitions[dim]) and not new.derived and new.axes == p.axes
        else p
        for dim, p in old.sharded.items()
    }
    return old.with_partial(None).with_partitions(kept).adding(met.sharded)


def _constrained(arrays: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
    return list(map(constrain, arrays, layouts))


def _stacked(layout: Layout) -> Layout:
    return Layout(layout.mesh, (None, *layout.partitions), layout.partial)


def _scannable(op: Op, x: Value) -> Value:
    """``x`` with its first dim whole on each device."""
    if not x.layout.partitions[0]:
        return x
    dims = range(x.ndim)
    split, _ = place(op, [x], Factors([dims], [dims], whole=[0]))
    return x.moved(Layout(x.layout.mesh, [split.get(d) for d in dims]), op.site)


def _adopting(row: Value, stack: Value) -> Value:
    """A scan's row inside its body, whose uses decide how the ``stack`` is born sharded."""
    return Value(
        row.aval,
        row.layout,
        lambda wanted: Step([Need(row, wanted)], lambda x: x),
        row.site,
        adopts=lambda dim, p: dim + 1 in stack.born or stack.adopts(dim + 1, p),
        born=frozenset(dim - 1 for dim in stack.born if dim),
    )


@rule("scan")
def _scan(op: Op, *operands: Value) -> list[Value]:
    jaxpr, (first, count) = op.params["jaxpr"], compat.scan_counts(op.params)
    consts, inits = operands[:first], operands[first : first + count]
    xs = [_scannable(op, x) for x in operands[first + count :]]
    row_types = [v.aval for v in compat.open_jaxpr(jaxpr)[0].invars[first + count :]]
    row_layouts = [Layout(x.layout.mesh, x.layout.partitions[1:], x.layout.partial) for x in xs]
    stacks = {placeholder(t, lay, op.site): x for t, lay, x in zip(row_types, row_layouts, xs)}

    def build(carries: list[Value]) -> tuple[list[Value], list[Value]]:
        rows = map(_adopting, stacks, xs)
        return carries, op.planner.plan(jaxpr, [*consts, *carries, *rows], op.site)

    body, carried = _loop_body(op, inits, build)
    collected = [_settled(op, y).contiguous() for y in body.results[count:]]

    def scan(runs: Sequence[Callable[..., Any]], *arrays: Any) -> list[Any]:
        def step(carry: Any, rows: Any) -> tuple[Any, Any]:
            out = runs[0](*carry, *rows)
            return _constrained(out[:count], carried), out[count:]

        settings = {name: op.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(
            step, _constrained(arrays[:count], carried), arrays[count:], **settings
        )
        return [*carry, *ys]

    needs = list(map(Need, inits, carried))
    layouts = [*carried, *map(_stacked, collected)]
    return _enclose(op, [(body, carried + collected)], needs, layouts, scan, stacks=stacks)


def _where_running(running: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)


@rule("while")
def _while(op: Op, *operands: Value) -> list[Value]:
    first, last = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    inits = operands[last:]

    def running(carries: list[Value]) -> Value:
        return op.planner.plan(op.params["cond_jaxpr"], [*operands[:first], *carries], op.site)[0]

    def build(carries: list[Value]) -> tuple[list[Value], list[Value]]:
        results = op.planner.plan(
            op.params["body_jaxpr"], [*operands[first:last], *carries], op.site
        )
        if not op.params["cond_jaxpr"].out_avals[0].shape:
            return carries, results
        # Under vmap each element has its own condition, and stops changing once that fails.
        mask = running(carries)
        return carries, [op.expand(_where_running, mask, *x)[0] for x in zip(results, carries)]

    body, carried = _loop_body(op, inits, build)

    def build_condition() -> tuple[list[Value], list[Value]]:
        carries = [placeholder(x.aval, layout, op.site) for x, layout in zip(inits, carried)]
        return carries, op.expand(jnp.any, running(carries))

    def loop(runs: Sequence[Callable[..., Any]], *arrays: Any) -> Any:
        return lax.while_loop(
            lambda carry: runs[0](*carry)[0],
            lambda carry: _constrained(runs[1](*carry), carried),
            _constrained(arrays, carried),
        )

    bodies = [(_Body(op, build_condition), [op.planner.whole(0)]), (body, carried)]
    return _enclose(op, bodies, list(map(Need, inits, carried)), carried, loop)
