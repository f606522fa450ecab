"""Recognises the parts of a program that repeat, so that each is worked out once.

Every layer of a net has its own values and equations. A signature numbers the values in the order
in which it meets them, so ``tanh(a) * a`` in one layer and ``tanh(b) * b`` in the next have the
same one, and ``tanh(a) * b`` has another.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jax.extend import core

from jshard.plan.graph import Value


def signature(part: Any) -> Hashable:
    """A key that is equal for parts which are the same, but for which values they are about.

    It looks into mappings, tuples, lists and the compared fields of jshard's own dataclasses. Of a
    value it holds the type and its place among the results, and of an equation its context.
    """
    numbers: dict[Value, int] = {}

    def of(x: Any) -> Any:
        if isinstance(x, Value):
            return numbers.setdefault(x, len(numbers)), x.aval, x.equation and x.equation.place
        if isinstance(x, core.JaxprEqn):
            return x.ctx
        if dataclasses.is_dataclass(x) and type(x).__module__.startswith("jshard."):
            return type(x), *(of(getattr(x, f.name)) for f in dataclasses.fields(x) if f.compare)
        if isinstance(x, Mapping | tuple | list):
            return type(x), *map(of, x.items() if isinstance(x, Mapping) else x)
        if isinstance(x, float | complex | np.generic | np.ndarray):
            # By ==, -0.0 is 0.0.
            return type(x), np.shape(x), np.asarray(x).dtype, np.asarray(x).tobytes()
        return type(x), x

    return of(part)
