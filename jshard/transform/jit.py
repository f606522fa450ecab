"""``jshard.jit``."""

from __future__ import annotations

import functools
import numbers
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jshard import compat
from jshard.array import ShardArray, dispatch, seal
from jshard.array.alignment import check_run_time_sizes
from jshard.array.shard_array import reject
from jshard.exchange import route
from jshard.plan.policies import Policies, explaining
from jshard.source import Site
from jshard.transform import eager
from jshard.transform.trace import labelled_leaves, run_traced


class Jitted:
    """A function under `jit`."""

    def __init__(self, fn: Callable[..., Any], options: Policies, jit_options: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn

        def compiled(guarded: bool) -> Any:
            @functools.wraps(fn, updated=())
            def program(*args: Any, **kwargs: Any) -> Any:
                if dispatch.inside_program.value:
                    return _inline(fn, args, kwargs)
                return run_traced(fn, options, guarded, args, kwargs)

            # An unused argument may be the only one that says which devices to run on.
            return jax.jit(program, **{"keep_unused": True, **jit_options})

        self._checked, self._guarded = compiled(False), compiled(True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # The rewritten program has an abstract mesh, and cannot run op by op.
            with jax.disable_jit(False):
                return self(*args, **kwargs)
        if compat.is_tracing():
            # Reading a layout checks it, and only here can it still be seen which dim vmap maps.
            for x in filter(dispatch.is_sharded, _leaves((args, kwargs))):
                _ = x.layout
        if eager.lacks_mesh():
            return eager.call(self._call, args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        if not (seal.any_made() or route.Route.any_made):
            return self._checked(*args, **kwargs)
        leaves, treedef = jax.tree.flatten((args, kwargs), dispatch.is_sharded)
        if routed := [x for x in leaves if route.is_readable(x)]:
            leaves = list(map(route.without_stale_route, leaves))
            args, kwargs = jax.tree.unflatten(treedef, leaves)
        sealed = [x for x in leaves if isinstance(x, ShardArray) and x._seal]
        sealed += [found for x in leaves for _, found in route.owners("", x)]
        if not all(x._seal_is_concrete for x in sealed) or any(map(route.is_traced, routed)):
            return self._guarded(*args, **kwargs)
        if sealed:
            site = Site.here(getattr(self._fn, "__name__", "jshard.jit"))
            check_run_time_sizes(sealed, site, lambda: self._labelled(args, kwargs))
            args, kwargs = jax.tree.unflatten(treedef, _committed(leaves, sealed[0].layout.mesh))
        return self._checked(*args, **kwargs)

    def _labelled(self, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
        labelled = labelled_leaves(self._fn, args, kwargs)
        return labelled + [found for item in labelled for found in route.owners(*item)]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Like ``jax.jit(...).lower``. The arguments may be abstract."""
        return self.trace(*args, **kwargs).lower()

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Like ``jax.jit(...).trace``. Its jaxpr is the program on padded arrays."""
        args, kwargs = jax.tree.map(
            route.without_stale_route, (args, kwargs), is_leaf=dispatch.is_sharded
        )
        leaves = _leaves((args, kwargs))
        sealed = any(getattr(x, "_seal", None) or route.owners("", x) for x in leaves)
        # `explain` describes the program of a call, whose caller has checked the seals.
        return (self._guarded if sealed and not explaining.value else self._checked).trace(
            *args, **kwargs
        )

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The abstract outputs."""
        return self._checked.eval_shape(*args, **kwargs)


def _inline(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Inside another `jit`, whose policies then apply."""
    for x in filter(dispatch.is_sharded, _leaves((args, kwargs))):
        reject(x)
    return fn(*args, **kwargs)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, dispatch.is_sharded)


def _committed(leaves: list[Any], mesh: Any) -> list[Any]:
    """Puts fresh arrays on the mesh, or JAX would compile again when they come back from a step."""

    def is_fresh(x: Any) -> bool:
        return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.committed

    everywhere = NamedSharding(mesh, PartitionSpec())
    return [jax.device_put(x, everywhere) if is_fresh(x) else x for x in leaves]


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    on_misaligned: str = "raise",
    on_gather: str = "warn",
    keep_partial: bool = False,
    max_whole_bytes: int | None = None,
    **jit_options: Any,
) -> Any:
    """Like ``jax.jit``, for a function that is given `ShardArray`s.

    ``fn`` is ordinary JAX and flax code, and sees ordinary arrays of logical shape. An output is a
    ``ShardArray`` if it has a partition or a pending reduction, and otherwise a ``jax.Array``.

    Args:
      on_misaligned: where declared boundaries differ, "raise" `ShardAlignmentError`, or "reshard"
        to those of the first operand.
      on_gather: where a sharded dim must be put whole on every device, "warn" with
        `GatherWarning`, "raise" `GatherError`, or "allow" it.
      keep_partial: leave reductions over sharded dims pending, for as long as that is valid.
      max_whole_bytes: raise `GatherError` if every device would hold a larger value whole, unless
        it is an argument or has the shape of a plain one. By default there is no limit.
      **jit_options: ``jax.jit``'s static and donate arguments, and its compiler options.

    >>> x = jshard.shard(np.arange(17.0), rows, sizes=(5, 0, 9, 3))
    >>> centered, mean = jshard.jit(lambda x: (x - x.mean(), x.mean()))(x)
    >>> centered.sizes(0), float(mean)
    ((5, 0, 9, 3), 8.0)
    """
    for name, value, allowed in (
        ("on_misaligned", on_misaligned, ("raise", "reshard")),
        ("on_gather", on_gather, ("warn", "raise", "allow")),
    ):
        if value not in allowed:
            raise ValueError(f"{name}={value!r} is not a policy. Use one of {allowed}.")
    for name in {"in_shardings", "out_shardings"}.intersection(jit_options):
        raise TypeError(
            f"jshard.jit takes no {name}. Inputs bring their layouts; to state that of an output, "
            "call jshard.reshard or jax.lax.with_sharding_constraint inside the function."
        )
    if max_whole_bytes is not None and not (
        isinstance(max_whole_bytes, numbers.Real) and max_whole_bytes >= 0
    ):
        raise ValueError(
            f"max_whole_bytes={max_whole_bytes!r} is not a size. Give a number of bytes, such as "
            "2**20, or None for no limit."
        )
    options = Policies(on_misaligned, on_gather, keep_partial, max_whole_bytes)
    if fn is None:
        return functools.partial(Jitted, options=options, jit_options=jit_options)
    if not callable(fn):
        raise TypeError(f"jshard.jit needs a function, got {fn!r}.")
    return Jitted(fn, options, jit_options)
