"""Every difference between the JAX versions that jshard supports."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import core


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any], Sequence[Any]]:
    """Returns a jaxpr with its constant variables and their values.

    JAX 0.10 wraps constants in a ``ClosedJaxpr``; later versions keep them on the ``Jaxpr``.
    """
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, inner.constvars, getattr(jaxpr, "consts", ())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants and how many are carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def hoist_tracers(closed: Any) -> tuple[Any, list[Any]]:
    """Returns a closed jaxpr that takes its traced constants as leading arguments, and those."""
    jaxpr, constvars, consts = open_jaxpr(closed)
    traced = {v: c for v, c in zip(constvars, consts) if isinstance(c, jax.core.Tracer)}
    if not traced:
        return closed, []
    fixed = {v: c for v, c in zip(constvars, consts) if v not in traced}
    info = jaxpr.debug_info.with_unknown_names()
    arguments = [*traced, *jaxpr.invars]
    opened = core.Jaxpr(list(fixed), arguments, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)
    return core.ClosedJaxpr(opened, list(fixed.values())), list(traced.values())


def is_tracing() -> bool:
    """Whether the caller runs under any of JAX's transformations."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def under_jit() -> bool:
    """Whether the caller is being staged into a jaxpr."""
    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()


# Options under which XLA's CPU compiler gives up the speed of its code for its own.
QUICK_COMPILE: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    **({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}),
}


# Primitives that JAX stages as others, so that no traced program has them.
NEVER_STAGED = ("eval_jaxpr",) if jax.__version_info__ < (0, 11) else ()


def bind_call(primitive: core.Primitive, closed: Any, *args: Any) -> Any:
    """Binds one of JAX's inner call primitives, whose params have changed, to a closed jaxpr."""
    if jax.__version_info__ >= (0, 11):
        return primitive.bind(*args, call_jaxpr=closed)
    jaxpr = closed.jaxpr if primitive.name == "call" else closed
    return primitive.bind(*args, **primitive.get_bind_params({"call_jaxpr": jaxpr}))


# The name in `jax.experimental.hijax` of the base class of high-level primitives.
HIGH_LEVEL_BASE = "VJPHiPrimitive" if jax.__version_info__ < (0, 11) else "HiPrim"
