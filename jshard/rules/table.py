"""The table of rules. A rule takes an `Op` and its operands, and adds nodes for its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jshard.plan.graph import Value

Rule = Callable[..., Sequence[Value]]

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the primitives with these space-separated names."""

    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), fn))
        return fn

    return register
