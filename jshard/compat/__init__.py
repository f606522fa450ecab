"""Every difference between the JAX versions that jshard supports, and all that it assumes of JAX
beyond the public API. ``tests/compat_test.py`` fails when one of those assumptions does.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any], Sequence[Any]]:
    """Returns a jaxpr with its constant variables and their values.

    JAX 0.10 wraps constants in a ``ClosedJaxpr``; later versions keep them on the ``Jaxpr``.
    """
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, inner.constvars, getattr(jaxpr, "consts", ())


def equations(jaxpr: core.ClosedJaxpr | core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of a jaxpr, closed or not, and of all those inside it."""
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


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


def argument_names(jaxpr: core.ClosedJaxpr) -> Sequence[str]:
    """What the function behind a jaxpr calls each argument, or else empty strings."""
    return open_jaxpr(jaxpr)[0].debug_info.safe_arg_names(len(jaxpr.in_avals))


@contextlib.contextmanager
def reviving(tracers: Sequence[Any]) -> Iterator[None]:
    """Lets a function that closes over ``tracers`` be traced again after their traces end."""
    ended = {x._trace for x in tracers if not x._trace.is_valid()}
    try:
        for trace in ended:
            trace._invalidated = False
        yield
    finally:
        for trace in ended:
            trace.invalidate()


def with_equations(jaxpr: Any, eqns: Sequence[core.JaxprEqn]) -> Any:
    """A jaxpr, closed or not, with other equations."""
    inner = open_jaxpr(jaxpr)[0]
    changed = inner.replace(eqns=eqns)
    return changed if inner is jaxpr else core.ClosedJaxpr(changed, jaxpr.consts)


def block_rows(block_dim: object) -> int | None:
    """How many rows one index of a Pallas block's dim stands for, if blocks do not overlap."""
    kind = type(block_dim).__name__
    return 1 if kind == "Squeezed" else vars(block_dim)["block_size"] if kind == "Blocked" else None


def resized_kernel(
    params: Mapping[str, Any], grid: Mapping[int, int], shapes: Sequence[tuple[int, ...]]
) -> dict[str, Any]:
    """A ``pallas_call``'s params, with some axes of its grid changed, for other ``shapes``."""
    old = params["grid_mapping"]
    blocks = tuple(
        dataclasses.replace(block, array_aval=jax.core.ShapedArray(shape, block.array_aval.dtype))
        for block, shape in zip(old.block_mappings, shapes, strict=True)
    )
    lengths = tuple(grid.get(axis, n) for axis, n in enumerate(old.grid))
    results = tuple(block.array_aval for block in blocks[old.num_inputs :])
    new = dataclasses.replace(old, grid=lengths, block_mappings=blocks)
    return {**params, "grid_mapping": new, "out_avals": results}


def is_tracing() -> bool:
    """Whether the caller runs under any of JAX's transformations."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def transforms(name_stack: Any) -> set[str]:
    """Those under which JAX made the equation of this name stack, as "jvp" or "transpose"."""
    # A user's scope of such a name is an entry of another type.
    return {entry.name for entry in name_stack.stack if type(entry).__name__ == "Transform"}


def under_jit() -> bool:
    """Whether the caller is being staged into a jaxpr."""
    return core.unsafe_am_i_under_a_jit_DO_NOT_USE()


@contextlib.contextmanager
def without_constant_folding() -> Iterator[None]:
    """Suspends ``jax.ensure_compile_time_eval``, under which ``lax.axis_index`` fails."""
    with contextlib.ExitStack() as stack:
        if jax.config.values["eager_constant_folding"]:
            stack.enter_context(sys.modules["jax._src.config"].eager_constant_folding(False))
        yield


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


@functools.cache
def primitives() -> dict[str, core.Primitive]:
    """The primitives of this JAX, by name. It has no table of them, and exports only some."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    found = (p for m in modules for p in vars(m).values() if issubclass(type(p), core.Primitive))
    return {p.name: p for p in found if p.name not in NEVER_STAGED}


_LOWER_FUN = mlir.lower_fun(abs).__code__


def lowered_function(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The JAX function that ``mlir.lower_fun`` made into a primitive's lowering, if it has one."""
    rule: Any = getattr(mlir._lowerings.get(primitive), "rule", None)
    made = getattr(rule, "__code__", None) is _LOWER_FUN
    return inspect.getclosurevars(rule).nonlocals["fun"] if made else None


@contextlib.contextmanager
def names_in_cache_key() -> Iterator[None]:
    """Has the disk cache tell apart programs whose operations differ only in their names.

    JAX has only a process-wide option for this. At worst, another thread misses the cache.
    """
    option = "jax_compilation_cache_include_metadata_in_key"
    before = getattr(jax.config, option)
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


def lowers_for_export(options: Mapping[str, Any]) -> bool:
    """Whether ``jax.export`` is what calls ``Traced.lower`` with these options."""
    return "_private_parameters" in options


def exceeds_device_memory(error: jax.errors.JaxRuntimeError) -> bool:
    """Whether the TPU compiler refused a program for its size. Only ``compile_tests`` see that."""
    return bool(re.match(r"RESOURCE_EXHAUSTED.*hbm", str(error), re.IGNORECASE))


def tpu_compiler_is_taken(error: jax.errors.JaxRuntimeError) -> bool:
    """Whether libtpu would not load because another process has it."""
    return "lockfile" in str(error)


def cudnn_forward(attend: Callable[..., jax.Array], inputs: Sequence[jax.Array]) -> tuple[Any, Any]:
    """The output of a call of cuDNN's attention, and its log-sum-exp ``[batch, heads, queries]``.

    JAX's public call rounds that to 16 bits. The one that it keeps for the gradient is float32.
    """
    out, pull_back = jax.vjp(attend, *inputs)
    (log_sum,) = (x for x in jax.tree.leaves(pull_back) if x.dtype == "float32" and x.ndim == 3)
    return out, log_sum


def cudnn_backward(
    attend: Callable[..., jax.Array],
    inputs: Sequence[jax.Array],
    d_out: jax.Array,
    softmax: Sequence[jax.Array],
) -> list[jax.Array]:
    """The cotangents of query, key and value for a call of cuDNN's attention.

    ``softmax`` has the log-sum-exp and the output, which on a ring are over more keys than these.
    JAX has no public way to pass those. JAX 0.10 also asks cuDNN for the gradient of every mask,
    which has an entry for each pair, and XLA cannot drop part of a custom call.
    """
    closed = jax.make_jaxpr(lambda d_out, *_: jax.vjp(attend, *inputs)[1](d_out))(d_out, *softmax)
    jaxpr, _, consts = open_jaxpr(closed)

    def changed(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive.name != "dot_product_attention_bwd_wrapper":
            return eqn
        invars = [*eqn.invars[:10], *jaxpr.invars[1:], *eqn.invars[12:]]
        params = {**eqn.params, "variadic_args": (eqn.params["variadic_args"][0], False)}
        return eqn.replace(invars=invars, outvars=eqn.outvars[:3], params=params)

    eqns = list(map(changed, jaxpr.eqns))
    assert any(a is not b for a, b in zip(eqns, jaxpr.eqns)), "JAX has changed its call of cuDNN."
    return jax.core.eval_jaxpr(jaxpr.replace(eqns=eqns), consts, d_out, *softmax)
