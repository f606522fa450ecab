"""A rule for each family of primitives: how its dims relate, and how to compute it on blocks.

`apply_rule` is how the planner reaches them. For ``x.sum(0)`` it looks up "reduce_sum" in `table`,
and that rule adds a node to the graph. A primitive with no rule goes to `inlining`.
"""

import importlib
import pkgutil
from collections.abc import Sequence

from jshard.plan.describe import Op
from jshard.plan.graph import Equation, Value, next_serial
from jshard.rules.indexing import edge_concatenation, provenance_rules
from jshard.rules.inlining import inline_or_gather
from jshard.rules.lax.constraints import as_typed
from jshard.rules.pairwise.detect import intercept
from jshard.rules.table import RULES

__all__ = ["RULES", "apply_rule"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def apply_rule(op: Op, *operands: Value) -> Sequence[Value]:
    """The results of one equation, by its rule."""
    first = next_serial()
    results = intercept(op, operands) or edge_concatenation.in_place(op, operands)
    results = results or RULES.get(op.name, inline_or_gather)(op, *operands)
    for place, y in enumerate(results):
        if y.serial > first and not y.equation:
            y.equation = Equation(op, operands, place)
    provenance_rules.follow(op, operands, results)
    return [as_typed(op, y) for y in results] if op.graph.mesh.explicit_axes else results
