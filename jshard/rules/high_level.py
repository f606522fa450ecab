"""Functions such as ``searchsorted`` and ``nonzero``, which newer JAX keeps as one equation."""

from __future__ import annotations

import functools

import jax

from jshard.rules.fallback import gather_and_bind
from jshard.rules.op import Op, rule
from jshard.rules.value import Value


@rule("call_hi_primitive", any_order=True)
def _high_level(op: Op, *operands: Value) -> list[Value]:
    """Derivatives and batching are settled, so the function is just its ordinary primitives."""
    types = [*(x.aval for x in operands), *op.avals]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in types):
        return gather_and_bind(op, *operands)
    return op.expand(functools.partial(op.primitive.to_lojax, **op.params), *operands)
