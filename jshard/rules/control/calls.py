"""Calls. Derivatives and batching were settled at logical shapes, so a call is just its body.

The equations of an inner ``jax.jit`` or ``jax.custom_vjp`` are planned as if the caller had them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import lax

from jshard import compat
from jshard.errors import RunTimeSizeError
from jshard.layout.symbols import is_symbolic
from jshard.plan.describe import Op
from jshard.plan.graph import Value
from jshard.rules.control.bodies import Body, enclose, relay
from jshard.rules.fallback import gather_and_bind
from jshard.rules.lax.constraints import with_sharding
from jshard.rules.pairwise import remat
from jshard.rules.pairwise.region import pairing_of
from jshard.rules.table import rule
from jshard.source import is_library


@rule("jit closed_call call composite eval_jaxpr xla_metadata_call")
@rule("custom_jvp_call custom_vjp_call custom_vmap_call")
def _call(op: Op, *operands: Value) -> list[Value]:
    jaxpr = next(op.params[n] for n in ("jaxpr", "call_jaxpr", "call") if n in op.params)
    name = op.params.get("name") if op.name == "jit" else None
    site = dataclasses.replace(op.site, calls=(*op.site.calls, name)) if name else op.site
    # JAX caches the trace of a library function, with the traceback of its first caller.
    file_name = compat.open_jaxpr(jaxpr)[0].debug_info.func_filename
    own_lines = bool(file_name and not is_library(file_name))

    def as_stated(values: Sequence[Value], param: str) -> list[Value]:
        stated = op.params.get(param) or [None] * len(values)
        return [with_sharding(op, x, sharding) for x, sharding in zip(values, stated)]

    results = op.graph.describe(jaxpr, as_stated(operands, "in_shardings"), site, own_lines)
    return as_stated(results, "out_shardings")


@rule("call_hi_primitive")
def _high_level(op: Op, *operands: Value) -> list[Value]:
    """A function such as ``searchsorted``, which newer JAX keeps as one equation."""
    types = [*(x.aval for x in operands), *op.avals]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in types):
        return gather_and_bind(op, *operands)
    try:
        return op.expand(functools.partial(op.primitive.to_lojax, **op.params), *operands)
    except TypeError as error:
        if not any(is_symbolic(n) for x in operands for n in x.shape):
            raise
        raise RunTimeSizeError(
            "It needs a length as a number. Shard with static sizes in place of jshard.Dynamic."
        ) from error


@rule("custom_linear_solve")
def _linear_solve(op: Op, *operands: Value) -> list[Value]:
    lengths = op.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    arguments = operands[start : start + lengths.solve] + operands[sum(lengths) :]
    return op.graph.describe(op.params["jaxprs"].solve, arguments, op.site)


@rule("remat2")
def _remat(op: Op, *operands: Value) -> list[Value]:
    def describe() -> list[Value]:
        again = op.params["differentiated"]
        given = remat.with_extremes_recomputed(op, operands) if again else operands
        return op.graph.describe(op.params["jaxpr"], given, op.site)

    if not (op.params["differentiated"] and op.params["prevent_cse"]):
        return describe()
    # The barrier keeps XLA from merging the recomputation with the forward pass.
    body, left = Body(op, describe), dict[Value, Value]()

    def leave(y: Value) -> Value:
        if y not in left and y.serial > body.floor:
            left[y] = body.leave(relay(op, y))
        return left.get(y, y)

    later = [remat.outside(op, y, leave) if pairing_of(y) else leave(y) for y in body.results]
    enclose(op, [body], [], list(left.values()), lambda runs: runs[0](), barrier=True)
    return [y if isinstance(y, Value) else y() for y in later]


@rule("optimization_barrier")
def _barrier(op: Op, *operands: Value) -> list[Value]:
    results = [relay(op, x) for x in operands]

    def barrier(_: object, *arrays: jax.Array) -> Sequence[jax.Array]:
        return lax.optimization_barrier(arrays)

    return enclose(op, [], [(y, 0) for y in results], results, barrier)
