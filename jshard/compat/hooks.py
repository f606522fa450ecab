"""The hooks by which JAX hands programs to jshard. Importing jshard installs none of them.

JAX ends each eager operation and each jitted call by executing a jaxpr on concrete arguments, and
offers no public way to take that over. So when the first ``ShardArray`` is made, `install` wraps
the few functions that are named in `_HOOKS`. Each wrapper hands a call that involves a
``ShardArray`` to the `Handlers`, and any other call to JAX's own code.

`jshard.jit` needs none of them. If a later JAX has moved one, none is installed, and `problem`
says why a ``ShardArray`` then works under `jshard.jit` alone.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend import core, source_info_util

# JAX names the innermost frame outside itself as the source of an operation.
source_info_util.register_exclusion(__file__)


class JitCall(NamedTuple):
    """What ``jax.jit`` is about to compile. A sharding is ``None`` where none was given."""

    jaxpr: core.ClosedJaxpr
    name: str
    donated: tuple[bool, ...]
    in_shardings: tuple[jax.sharding.Sharding | None, ...]
    out_shardings: tuple[jax.sharding.Sharding | None, ...]
    compiler_options: tuple[tuple[str, Any], ...]


class Handlers(Protocol):
    """What takes over from JAX. `jshard.transform.interception` is the one implementation."""

    def is_sharded(self, x: object, /) -> bool: ...
    def is_uneven(self, sharding: object) -> bool: ...
    def needs_planning(self, jaxpr: core.ClosedJaxpr) -> bool: ...
    def is_repeatable(self, params: Mapping[str, Any]) -> bool: ...
    def run_jit(self, call: JitCall, args: Sequence[Any]) -> list[Any]: ...
    def run_primitive(self, primitive: core.Primitive, args: Any, params: Any) -> Any: ...
    def differentiate(self, primitive: core.Primitive, args: Any, params: Any) -> Any: ...
    def trace_jit(self, call: JitCall, args: Any, in_tree: Any, out_tree: Any) -> Any: ...
    def full_like(self, x: Any, fill_value: Any, dtype: Any) -> jax.Array: ...
    def device_put(self, x: Any, device: Any) -> jax.Array: ...
    def call_exported(self, exported: Any, run: Any, args: Any, kwargs: Any, /) -> Any: ...
    def unshard(self, x: Any, /) -> jax.Array: ...


def beneath(x: Any) -> Any:
    """The array that a tracer of ``grad``, ``jvp`` or ``vmap`` stands for, or else ``x``."""
    while isinstance(x, jax.core.Tracer) and (field := _HELD.get(type(x).__name__)):
        x = getattr(x, field)
    return x


_HELD = {"JVPTracer": "primal", "LinearizeTracer": "primal", "BatchTracer": "val"}


def _jit(ours: Handlers, theirs: Callable[..., Any], *args: Any, **params: Any) -> Any:
    if not (any(map(ours.is_sharded, args)) or ours.needs_planning(params["jaxpr"])):
        return theirs(*args, **params)
    # With no executable, JAX keeps no fast path that would bypass this hook.
    return ours.run_jit(_jit_call(params), args), None, None, []


def _jit_call(params: Mapping[str, Any]) -> JitCall:
    ins, outs = (
        tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in params[side])
        for side in ("in_shardings", "out_shardings")
    )
    donated, options = tuple(params["donated_invars"]), params["compiler_options_kvs"]
    return JitCall(params["jaxpr"], params["name"], donated, ins, outs, options)


def _primitive(
    ours: Handlers, theirs: Callable[..., Any], trace: Any, primitive: Any, args: Any, params: Any
) -> Any:
    if primitive is core.primitives.jit_p or not any(map(ours.is_sharded, args)):
        return theirs(trace, primitive, args, params)
    with core.set_current_trace(trace):
        return ours.run_primitive(primitive, args, params)


def _linearize(
    ours: Handlers, theirs: Callable[..., Any], trace: Any, primitive: Any, args: Any, params: Any
) -> Any:
    root, is_jit = trace, primitive is core.primitives.jit_p
    while type(root).__name__ in ("JVPTrace", "LinearizeTrace", "BatchTrace"):
        root = root.parent_trace
    if not (
        trace.is_vjp
        and type(root).__name__ == "EvalTrace"
        and (
            any(ours.is_sharded(beneath(x)) for x in args)
            or (is_jit and ours.needs_planning(params["jaxpr"]))
        )
        and all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in args)
        and ours.is_repeatable(params)
        # It has no backward pass, and its result is to stay concrete.
        and primitive.name != "stop_gradient"
    ):
        return theirs(trace, primitive, args, params)
    if is_jit:
        # The backward pass needs the arguments, and makes this an inner call.
        params = {**params, "donated_invars": (False,) * len(args), "compiler_options_kvs": ()}
    with core.set_current_trace(trace):
        out = ours.differentiate(primitive, args, params)

    def result(y: Any) -> Any:
        # Integers and masks have no tangent, and stay concrete, as under JAX's own rules.
        is_inexact = jax.dtypes.issubdtype(y.dtype, jax.numpy.inexact)
        return y if is_inexact else trace.to_primal_tangent_pair(y)[0]

    return jax.tree.map(result, out)


def _trace(
    ours: Handlers, theirs: Callable[..., Any], fn: Any, /, *args: Any, **kwargs: Any
) -> Any:
    traced = theirs(fn, *args, **kwargs)
    leaves = jax.tree.leaves((args, kwargs))
    if not (any(map(ours.is_sharded, leaves)) or ours.needs_planning(traced.jaxpr)):
        return traced
    call, flat = _found("jax._src.pjit", "_infer_params")(fn._fun, fn._jit_info, args, kwargs)

    def lower(_: Any, **options: Any) -> Any:
        planned = ours.trace_jit(_jit_call(call.params), flat, call.in_tree, call.out_tree)
        return planned.lower(**options)

    # Its jaxpr stays the logical one, for `jax.make_jaxpr` and `jax.eval_shape`.
    traced.__class__ = type("Traced", (type(traced),), {"__slots__": (), "lower": lower})
    return traced


def _full_like(
    ours: Handlers,
    theirs: Callable[..., Any],
    x: Any,
    fill_value: Any,
    dtype: Any = None,
    shape: Any = None,
    sharding: Any = None,
) -> Any:
    if ours.is_sharded(beneath(x)) and sharding is None:
        if shape is None or tuple(jax.tree.leaves(shape)) == x.shape:
            return ours.full_like(x, fill_value, dtype)
        x = jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
    return theirs(x, fill_value, dtype, shape, sharding)


def _empty_like(ours: Handlers, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_ours = args and ours.is_sharded(beneath(args[0]))
    return (jax.numpy.zeros_like if is_ours else theirs)(*args, **kwargs)


def _device_put(
    ours: Handlers, theirs: Callable[..., Any], x: Any, device: Any = None, **options: Any
) -> Any:
    is_ours = lambda x: ours.is_sharded(beneath(x)) or ours.is_uneven(x)
    if not any(map(is_ours, jax.tree.leaves((x, device)))):
        return theirs(x, device, **options)

    def put(target: Any, leaf: Any) -> Any:
        if not (is_ours(leaf) or is_ours(target)):
            return theirs(leaf, target, may_alias=False if copies else None)
        return ours.device_put(
            jax.numpy.copy(leaf) if copies and isinstance(leaf, jax.Array) else leaf, target
        )

    copies = False in jax.tree.leaves(options.get("may_alias"))
    put_all = lambda target, part: jax.tree.map(functools.partial(put, target), part)
    return jax.tree.map(put_all, device, x, is_leaf=lambda target: target is None)


def _device_get(ours: Handlers, theirs: Callable[..., Any], x: Any) -> Any:
    def readable(leaf: Any) -> Any:
        is_keys = ours.is_sharded(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        return ours.unshard(leaf) if is_keys else leaf

    return theirs(jax.tree.map(readable, x))


def _call_exported(
    ours: Handlers, theirs: Callable[..., Any], exported: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return ours.call_exported(exported, functools.partial(theirs, exported), args, kwargs)


# Each function's module and name, the parameters that its wrapper relies on, and that wrapper.
_HOOKS: Sequence[tuple[str, str, str, Callable[..., Any]]] = (
    (
        "jax._src.pjit",
        "_pjit_call_impl_python",
        "args jaxpr name donated_invars in_shardings out_shardings compiler_options_kvs",
        _jit,
    ),
    ("jax._src.core", "EvalTrace.process_primitive", "primitive args params", _primitive),
    (
        "jax._src.interpreters.ad",
        "LinearizeTrace.process_primitive",
        "primitive tracers params",
        _linearize,
    ),
    ("jax._src.pjit", "jit_trace", "jit_func args kwargs", _trace),
    ("jax.lax", "full_like", "x fill_value dtype shape sharding", _full_like),
    ("jax.numpy", "empty_like", "prototype", _empty_like),
    ("jax", "device_put", "x device may_alias", _device_put),
    ("jax", "device_get", "x", _device_get),
    ("jax.export", "Exported.call", "args kwargs", _call_exported),
)

_problems: list[str] = []


def problem() -> str | None:
    """Why the hooks could not be installed, if they could not."""
    return _problems[0] if _problems else None


@functools.cache
def install(handlers: Handlers) -> None:
    """Installs all the hooks, or none."""
    try:
        _found("jax._src.pjit", "_infer_params", "fun ji args kwargs")
        found = [(_found(*hook[:3]), hook[3]) for hook in _HOOKS]
    except LookupError as error:
        _problems.append(str(error))
        return
    for function, wrapper in found:
        wrap(function, functools.partial(wrapper, handlers))


def _found(module: str, name: str, parameters: str = "") -> Any:
    """The function ``name`` of a module, beneath its decorators, if it has those parameters."""
    try:
        found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        raise LookupError(f"jax {jax.__version__} has no {module}.{name}") from None
    if not parameters:
        return found
    found = inspect.unwrap(found)
    plain = isinstance(found, types.FunctionType) and not found.__closure__
    if not plain or not inspect.signature(found).parameters.keys() >= set(parameters.split()):
        raise LookupError(f"jax {jax.__version__} has changed {module}.{name}")
    return found


def wrap(function: Any, wrapper: Callable[..., Any]) -> None:
    """Makes ``function(...)`` call ``wrapper(its old self, ...)``.

    The function itself is changed, and not the module's name for it, so that the change also
    reaches code which has already said ``from jax import device_put``.
    """

    def call(*args: Any, _jshard_hook: Callable[..., Any], **kwargs: Any) -> Any:
        return _jshard_hook(*args, **kwargs)

    old = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    old.__kwdefaults__, function.__signature__ = (
        function.__kwdefaults__,
        inspect.signature(function),
    )
    function.__kwdefaults__ = {"_jshard_hook": functools.partial(wrapper, old)}
    function.__code__ = call.__code__


def register_for_transformations(
    kind: type, flatten: Callable[[Any], tuple[Any, Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Makes ``kind`` a pytree node to ``jax.jit`` and its like, and leaves it a leaf to users."""
    try:
        names = ("tracing_registry", "dispatch_registry")
        registries = [_found("jax._src.tree_util", name) for name in names]
    except LookupError as error:
        raise NotImplementedError(f"{error}, which {kind.__name__} needs. {REMEDY}") from None
    for registry in registries:
        registry.register_node(kind, flatten, unflatten, None)


REMEDY = "Upgrade jshard, or install an older jax."
