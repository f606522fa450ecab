"""Operations on each element alone.

Each dim of the result is a factor, so the operands of ``a + b`` must be split alike. The padding is
computed along with the true rows, and no mask is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jshard.exchange.local import constrain_rest
from jshard.plan import pending
from jshard.plan.apply import Blocks, apply
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Value
from jshard.rules.lax.constraints import constrained, with_sharding
from jshard.rules.lax.rolls import pads_as_join
from jshard.rules.table import RULES, rule, tile_like

_UNCHANGING = "copy name stop_gradient random_clone"
_INCREASING = "asinh atan cbrt ceil erf exp exp2 exp2m1 expm1 floor logistic round sinh tanh"
_COMPLEX_PARTS = "conj imag real"
_OTHERS = (
    "abs acos acosh acospi add add_any and asin asinpi atan2 atan2pi atanh atanpi bessel_i0e "
    "bessel_i1e clamp clz complex convert_element_type cos cosh cospi digamma div eq eq_to erf_inv "
    "erfc fma fmuladd ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log "
    "log1p log2 log2p1 lt lt_to max min mul ne neg nextafter not one_minus_square or "
    "polygamma polynomial population_count pow random_seed reduce_precision "
    "regularized_incomplete_beta rem rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinpi sqrt square sub tan tanpi threefry2x32 xor zeta"
)
_ZERO_AT_ZERO = (
    f"{_UNCHANGING} {_COMPLEX_PARTS} abs add add_any complex convert_element_type erf expm1 log1p "
    "max min mul neg sin sqrt square sub tanh"
).split()


def broadcast_factors(op: Op, operands: Sequence[Value]) -> Factors:
    """Each result dim is a factor. Scalars and dims of length 1 broadcast."""
    names = [[d if n == op.shape[d] else None for d, n in enumerate(x.shape)] for x in operands]
    return Factors(names, [range(len(op.shape))] * len(op.avals))


@rule(f"{_UNCHANGING} {_INCREASING} {_COMPLEX_PARTS} {_OTHERS}", tile_like(broadcast_factors))
def _pointwise(op: Op, *operands: Value) -> list[Value]:
    if op.name == "add_any" and (joined := pads_as_join(op, *operands)):
        return joined
    has_zero = all(x.dtype != jnp.float8_e8m0fnu for x in (*operands, *op.avals))
    keeps_zeros = op.name in _ZERO_AT_ZERO and all(x.shape == op.shape for x in operands)
    return apply(
        op,
        operands,
        broadcast_factors(op, operands),
        passing=_passing(op.name, operands[0].dtype, op.avals[0].dtype, len(operands)),
        keeps_zeros=keeps_zeros and has_zero,
        pointwise=True,
        # Only differentiation emits it, to add the cotangents of uses that never met.
        lenient=op.name == "add_any",
    )


def is_pointwise(name: str) -> bool:
    """Whether a primitive has the rule above."""
    return name in RULES and RULES[name].describe is _pointwise


@functools.cache
def _passing(name: str, old: np.dtype, new: np.dtype, count: int) -> list[pending.Commutes]:
    """How pending reductions go through, from operands of dtype ``old`` to a result of ``new``."""
    floats = all(jnp.issubdtype(t, np.floating) for t in (old, new))
    if name in _UNCHANGING.split():
        return pending.jointly()
    if name == "select_n":
        return pending.jointly(among=range(1, count))
    if name in ("max", "min") or (name in ("and", "or") and old == np.bool_):
        kind = {"and": "min", "or": "max"}.get(name, name)
        return pending.jointly([kind]) + pending.singly(pending.ORDERED)
    if name in ("not", "erfc"):
        return pending.negated(pending.jointly(pending.ORDERED))
    if name in (*_INCREASING.split(), "atanpi", "reduce_precision", "sign"):
        return pending.jointly(pending.ORDERED) if floats else []
    if name == "neg":
        return pending.negated(pending.jointly(pending.ANY if floats else pending.LINEAR))
    if name in ("add", "add_any", "sub", "complex", *_COMPLEX_PARTS.split()):
        linear = pending.jointly(pending.LINEAR)
        # Integers wrap round, which breaks their order.
        if not floats:
            return linear
        second = pending.singly(pending.ORDERED, among=[1] if count > 1 else [])
        first = pending.singly(pending.ORDERED, among=[0])
        return linear + first + (pending.negated(second) if name == "sub" else second)
    if name == "mul":
        return pending.singly(pending.LINEAR) if old == new else []
    if name == "div" and jnp.issubdtype(old, np.inexact):
        return pending.singly(pending.LINEAR, among=[0])
    if name == "convert_element_type" and (floats or old == new):
        exact = old == new or new.itemsize > old.itemsize
        return pending.jointly(pending.ANY if exact else pending.ORDERED)
    return []


def _reinterpreted(op: Op, operands: Sequence[Value]) -> Factors:
    """An element becomes several along a new last dim, or the other way round."""
    ranks = operands[0].ndim, len(op.shape)
    old, new = ([d if d < min(ranks) else None for d in range(n)] for n in ranks)
    return Factors([old], [new])


@rule("bitcast_convert_type random_wrap random_unwrap", tile_like(_reinterpreted))
def _reinterpret(op: Op, x: Value) -> list[Value]:
    return apply(op, [x], _reinterpreted(op, [x]))


@rule("sharding_constraint reshard")
def _constraint(op: Op, x: Value) -> list[Value]:
    """The user's word to XLA, which holds for the dims and mesh axes that no partition has."""
    spec = getattr(op.params.get("sharding") or op.params["dst_sharding"], "spec", None)
    x = constrained(op, x, spec) if op.name == "sharding_constraint" else x

    def compute(at: Blocks, padded: jax.Array) -> jax.Array:
        return padded if spec is None else constrain_rest(padded, at.results[0], spec)

    return apply(op, [x], broadcast_factors(op, [x]), compute, passing=pending.jointly())


@rule("device_put")
def _device_put(op: Op, *operands: Value) -> list[Value]:
    return [with_sharding(op, x, target) for x, target in zip(operands, op.params["devices"])]
