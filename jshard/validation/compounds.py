"""Hands a rule its operands in compound layouts, which no argument of a program can have.

The padded array goes in as an argument all of whose rows count, with poison between the true ones.
Inside the program, `as_compound` then gives the same blocks their real layout.
"""

from __future__ import annotations

from typing import Any

from jax.extend import core

from jshard.layout import Layout, Partition
from jshard.plan.describe import Op
from jshard.plan.graph import Need, Placement, Step, Value
from jshard.rules.table import rule

as_compound_p = core.Primitive("jshard_as_compound")


def as_argument(layout: Layout) -> Layout:
    """The layout in which the padded array of ``layout`` enters a program."""
    dims = layout.compounds.items()
    return layout.with_partitions({d: Partition(p.axes, [p.capacity] * p.shards) for d, p in dims})


def as_compound(x: Any, layout: Layout) -> Any:
    """Inside a program: the array of ``layout``, from an argument laid out `as_argument`."""
    return as_compound_p.bind(x, layout=layout) if layout.compounds else x


@as_compound_p.def_abstract_eval
def _logical(x: Any, layout: Layout) -> Any:
    return x.update(shape=tuple(p.length if p else n for n, p in zip(x.shape, layout.partitions)))


@rule(as_compound_p.name)
def _as_compound(op: Op, x: Value) -> list[Value]:
    need, layout = x.forward, x.forward.with_partitions(op.params["layout"].compounds)
    at = Placement([need], [layout], lambda given: Step([Need(given[0], need)], lambda x: x))
    return op.node([x], lambda _: at).results
