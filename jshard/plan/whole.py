"""Finds the values that every device holds whole, and why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax

from jshard.errors import GatherError
from jshard.plan.describe import Graph
from jshard.plan.graph import LARGE, Value
from jshard.plan.plan import Plan
from jshard.plan.policies import explaining
from jshard.source import Site

_LISTED = 64


class Held(NamedTuple):
    """A whole value, made so at ``site``. ``reason`` has ``{}`` where ``cause`` is named."""

    value: Value
    site: Site
    reason: str
    cause: Site | None = None

    @property
    def nbytes(self) -> int:
        return self.value.size * self.value.dtype.itemsize

    @property
    def why(self) -> str:
        return self.reason.format(self.cause)


def account(graph: Graph) -> Iterator[tuple[object, ...]]:
    """Enforces ``max_whole_bytes``, or under `jshard.explain` gives a note on each large one."""
    limit = graph.policies.max_whole_bytes
    if graph.mesh.size == 1 or (limit is None and not explaining.value):
        return
    held = [
        h
        for h in _held(graph.plan, graph.tables.whole)
        if h.value.ndim and isinstance(h.value.aval, jax.core.ShapedArray)
    ]
    # An array whose type is split over Explicit axes is not whole, though it is plain.
    held = sorted((h for h in held if not any(h.value.aval.sharding.spec)), key=lambda h: -h.nbytes)
    own = [
        h
        for h in held
        if not graph.lengths.is_like_argument(h.value.shape) or h.value.forward.sharded
    ]
    if explaining.value:
        for h in dict.fromkeys([*own[:_LISTED], *held[:_LISTED]]):
            note = str(h.site), str(h.value.dtype), h.value.shape, h.nbytes, h.why
            yield "jshard.whole", *note
    elif own and limit is not None and own[0].nbytes > limit:
        h = own[0]
        raise GatherError(
            f"{h.site} has every device hold a whole {h.value.dtype}{list(h.value.shape)} of "
            f"{h.nbytes} bytes, and max_whole_bytes={limit}: {h.why}. State a layout for it with "
            "jshard.shard or jshard.align, or raise the limit. jshard.explain lists them all."
        )


def _held(plan: Plan, constants: Mapping[Value, Site]) -> Iterator[Held]:
    for x, user in constants.items():
        if x.size >= LARGE:
            yield Held(
                x, user, "it is a constant that is too small to split, or that {} reads whole", user
            )
    # The operation that keeps each value from being split, found from the users' side.
    blockers: dict[Value, Site] = {}
    for node in reversed(plan.nodes):
        cause = next(
            (
                c
                for y in node.results
                for c in (*plan.needed_whole[y].values(), blockers.get(y))
                if c
            ),
            None,
        )
        if any(
            plan.preferences[y] and not made.sharded and not plan.needed_whole[y]
            for y, made in zip(node.results, plan.placement(node).results)
        ):
            cause = node.site
            blockers |= dict.fromkeys(node.results, cause)
        for x, need in plan.inputs(node):
            if cause and not need.sharded:
                blockers.setdefault(x, cause)
    inherited: dict[Value, Held] = {}
    for node in plan.nodes:
        gathered = [
            x for x, need in plan.inputs(node) if plan.layout(x).sharded and not need.sharded
        ]
        yield from (Held(x, node.site, "{} needs it whole", node.site) for x in gathered)
        make = plan.placement(node).step
        step = make(node.operands) if make and node.site.op == "random_bits" else None
        for y, made in zip(node.results, plan.placement(node).results):
            if step and step.gathers:
                yield Held(y, node.site, "only Threefry bits are drawn shard by shard")
            if made.sharded or not (y.maker and y.maker.forward.step) or y.origin.node is None:
                continue
            sources = [
                inherited[x] for x, _ in plan.inputs(node) if x in inherited and x.size >= y.size
            ]
            cause = next(iter(plan.needed_whole[y].values()), blockers.get(y))
            if gathered or cause:
                held = Held(y, node.site, "{} needs it whole", node.site if gathered else cause)
            elif any(need.sharded for _, need in plan.inputs(node)):
                held = Held(y, node.site, "it is a reduction over a sharded dim")
            elif sources:
                held = sources[0]._replace(value=y, site=node.site)
            else:
                held = Held(y, node.site, "no dim of it meets a sharded one")
            inherited[y] = held
            yield held
