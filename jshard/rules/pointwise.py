"""Operations on each element alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jshard.layout.layout import entry_axes
from jshard.rules import pending
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.value import Need, Step, Value

_UNCHANGING = "copy name stop_gradient random_clone"
_INCREASING = "asinh atan cbrt ceil erf exp exp2 exp2m1 expm1 floor logistic round sinh tanh"
_COMPLEX_PARTS = "conj imag real"
_OTHERS = (
    "abs acos acosh acospi add add_any and asin asinpi atan2 atan2pi atanh atanpi bessel_i0e "
    "bessel_i1e clamp clz complex convert_element_type cos cosh cospi digamma div eq eq_to erf_inv "
    "erfc fma fmuladd ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log "
    "log1p log2 log2p1 lt lt_to max min mul ne neg nextafter not one_minus_square or "
    "polygamma polynomial population_count pow random_fold_in random_seed reduce_precision "
    "regularized_incomplete_beta rem rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinpi sqrt square sub tan tanpi threefry2x32 xor zeta"
)
_ZERO_AT_ZERO = f"{_UNCHANGING} {_COMPLEX_PARTS} abs add add_any mul neg square sub".split()


def broadcast_factors(op: Op, operands: Sequence[Value]) -> Factors:
    """Each result dim is a factor. Scalars and dims of length 1 broadcast."""
    names = [[d if n == op.shape[d] else None for d, n in enumerate(x.shape)] for x in operands]
    return Factors(names, [range(len(op.shape))] * len(op.avals))


@rule(f"{_UNCHANGING} {_INCREASING} {_COMPLEX_PARTS} {_OTHERS}", any_order=True)
def _pointwise(op: Op, *operands: Value) -> list[Value]:
    return apply(
        op,
        operands,
        broadcast_factors(op, operands),
        passing=_passing(op, operands) if any(x.layout.partial for x in operands) else None,
        any_order=True,
        keeps_zeros=op.name in _ZERO_AT_ZERO and all(x.shape == op.shape for x in operands),
        # Only differentiation emits it, to add the cotangents of uses that never met.
        lenient=op.name == "add_any",
    )


def _passing(op: Op, operands: Sequence[Value]) -> pending.Passing | None:
    """How pending reductions go through, if the operation may act on each contribution."""
    name, old, new = op.name, operands[0].dtype, op.avals[0].dtype
    floats = all(jnp.issubdtype(t, np.floating) for t in (old, new))
    if name in _UNCHANGING.split():
        return pending.jointly(operands)
    if name == "select_n":
        return pending.jointly(operands, among=range(1, len(operands)))
    if name in ("max", "min") or (name in ("and", "or") and old == np.bool_):
        kind = {"and": "min", "or": "max"}.get(name, name)
        return pending.jointly(operands, [kind]) or pending.singly(operands, pending.ORDERED)
    if name in ("not", "erfc"):
        return pending.negated(pending.jointly(operands, pending.ORDERED))
    if name in (*_INCREASING.split(), "atanpi", "reduce_precision", "sign"):
        return pending.jointly(operands, pending.ORDERED) if floats else None
    if name == "neg":
        return pending.negated(pending.jointly(operands, pending.ANY if floats else pending.LINEAR))
    if name in ("add", "add_any", "sub", "complex", *_COMPLEX_PARTS.split()):
        linear = pending.jointly(operands, pending.LINEAR)
        # Integers wrap round, which breaks their order.
        if linear or not floats:
            return linear
        shifted = pending.singly(operands, pending.ORDERED)
        return (
            pending.negated(shifted)
            if name == "sub" and shifted and shifted.operands[1]
            else shifted
        )
    if name == "mul":
        return pending.singly(operands, pending.LINEAR) if old == new else None
    if name == "div" and jnp.issubdtype(old, np.inexact):
        return pending.singly(operands, pending.LINEAR, among=[0])
    if name == "convert_element_type" and (floats or old == new):
        exact = old == new or new.itemsize > old.itemsize
        return pending.jointly(operands, pending.ANY if exact else pending.ORDERED)
    return None


@rule("bitcast_convert_type random_wrap random_unwrap", any_order=True)
def _reinterpret(op: Op, x: Value) -> list[Value]:
    """An element becomes several along a new last dim, or the other way round."""
    shared = min(x.ndim, len(op.shape))
    names = [[d if d < shared else None for d in range(n)] for n in (x.ndim, len(op.shape))]
    return apply(op, [x], Factors(names[:1], names[1:]), any_order=True)


@rule("sharding_constraint reshard", any_order=True)
def _constraint(op: Op, x: Value) -> list[Value]:
    """The user's word to XLA, which holds for the dims and mesh axes that no partition has."""
    sharding = op.params.get("sharding") or op.params["dst_sharding"]
    return _identity(op, x, getattr(sharding, "spec", None))


@rule("device_put", any_order=True)
def _device_put(op: Op, *operands: Value) -> list[Value]:
    def put(x: Value, target: Any, aval: Any) -> Value:
        single = Op(op.planner, lax.copy_p, {}, [aval], op.site, op.eqn)
        return _identity(single, x, getattr(target, "spec", None))[0]

    return list(map(put, operands, op.params["devices"], op.avals))


def _identity(op: Op, x: Value, spec: PartitionSpec | None) -> list[Value]:
    def compute(at: Placement, padded: jax.Array) -> jax.Array:
        layout = at.results[0]
        if spec is None or layout.partial or jax.sharding.get_abstract_mesh().empty:
            return padded
        entries = [*spec, *[None] * (x.ndim - len(spec))]
        for dim, entry in enumerate(entries):
            if layout.partitions[dim] or set(entry_axes(entry)) & set(layout.axes):
                entries[dim] = layout.spec[dim]
        return lax.with_sharding_constraint(padded, PartitionSpec(*entries))

    factors = broadcast_factors(op, [x])
    return apply(op, [x], factors, compute, passing=pending.jointly([x]), any_order=True)


@rule("optimization_barrier", any_order=True)
def _barrier(op: Op, *operands: Value) -> list[Value]:
    layouts = [op.planner.with_born_dims(x.layout, x.shape, x.born) for x in operands]
    return op.emit(Step(list(map(Need, operands, layouts)), op.bind), layouts)
