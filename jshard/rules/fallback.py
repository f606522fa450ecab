"""The road for a primitive that has no rule: gather its operands, under ``on_gather``."""

from __future__ import annotations

import contextlib
from typing import Any

import jax

from jshard.rules.op import Op
from jshard.rules.value import Need, Step, Value, unbundle


def gather_and_bind(op: Op, *operands: Value) -> list[Value]:
    """The results of the primitive on whole operands."""
    whole = op.planner.whole

    def bind(*arrays: Any) -> list[Any]:
        # The equation's context has the user's mesh, and a constant is computed with none.
        with (
            contextlib.nullcontext()
            if jax.sharding.get_abstract_mesh().empty
            else op.eqn.ctx.manager
        ):
            out = op.primitive.bind(*arrays, **op.primitive.get_bind_params(op.params))
        return list(out) if op.primitive.multiple_results else [out]

    def compute(*arrays: Any) -> list[Any]:
        # The params may hold jaxprs and shardings that are typed for the user's Explicit axes.
        explicit = whole(0).mesh.explicit_axes
        types = [v.aval for v in op.eqn.invars]
        plain = all(isinstance(t, jax.core.ShapedArray) for t in (*types, *op.avals))
        if not explicit or not plain or jax.sharding.get_abstract_mesh().empty:
            return bind(*arrays)
        specs = tuple(t.sharding.spec for t in types)
        return jax.sharding.explicit_axes(bind, axes=explicit, in_sharding=specs)(*arrays)

    bundle = op.bundle(Step([Need(x, whole(x.ndim)) for x in operands], compute))
    if op.eqn.effects:
        op.planner.keep(bundle)
    layouts = [whole(len(getattr(aval, "shape", ()))) for aval in op.avals]
    known = not op.eqn.effects and all(x.known for x in operands)
    return [_split_again(y, operands) for y in unbundle(bundle, op.avals, layouts, known)]


def _split_again(result: Value, operands: tuple[Value, ...]) -> Value:
    """Splits a result like an operand with the same leading lengths, so the gather ends here."""
    for x in operands:
        layout = x.layout.contiguous()
        alike = {
            dim: p.descending_from(p)
            for dim, p in layout.sharded.items()
            if x.shape[: dim + 1] == result.shape[: dim + 1]
        }
        if alike:
            return result.moved(result.layout.adding(alike))
    return result
