"""``jshard.jit``."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import numbers
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard import compat
from jshard.array import ShardArray, dispatch, markers
from jshard.array.shard_array import reject
from jshard.array.validate import check_run_time_sizes
from jshard.exchange import route
from jshard.layout.questions import Ledger, Question
from jshard.layout.request import ShardingLike
from jshard.plan.policies import Policies, explaining
from jshard.source import Site
from jshard.transform import eager, static
from jshard.transform.trace import labelled_leaves, run_traced

_T = TypeVar("_T")
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
# An argument's index, or its keyword.
Position = int | str


# The arrays with seals, and the untraced arguments, of a call that has checked those seals.
_running: contextvars.ContextVar[tuple[Sequence[ShardArray], Args, Kwargs]] = (
    contextvars.ContextVar("jshard_call", default=((), (), {}))
)
_NO_QUESTIONS: frozenset[Question] = frozenset()


class _Again(Exception):
    """Ends a trace which has found that the call needs more preparation than it had."""


class _Uncommitted(_Again):
    """The next try has other types, so the same compiled function can serve it."""


class Jitted:
    """A function under `jit`.

    A call goes straight to ``jax.jit``. Arguments that need more are noticed when they are first
    traced, and only from then on does this function look for their like, in those positions.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Policies,
        jit_options: Kwargs,
        out_shardings: Any = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options, self._out_shardings = fn, options, out_shardings
        self._static = _static_arguments(fn, jit_options)
        self._meets_static_leaves = False
        # The arguments that have ever held a seal or a route, and those that last held an array
        # which was not committed to its devices. A call reads the leaves of no others.
        self._sealed: frozenset[Position] = frozenset()
        self._uncommitted: frozenset[Position] = frozenset()
        self._questions = _NO_QUESTIONS
        self._jit_options = jit_options
        self._checked, self._guarded = self._compiled(False), self._compiled(True)
        # For calls that have checked their seals, by the questions that they answer unusually.
        self._variants: dict[frozenset[Question], Any] = {}

    def _compiled(self, guarded: bool, unusual: frozenset[Question] = _NO_QUESTIONS) -> Any:
        @functools.wraps(self._fn, updated=())
        def program(*args: Any, **kwargs: Any) -> Any:
            return self._program(guarded, unusual, args, kwargs)

        # An unused argument may be the only one that says which devices to run on.
        return jax.jit(program, **{"keep_unused": True, **self._jit_options})

    def _program(
        self, guarded: bool, unusual: frozenset[Question], args: Args, kwargs: Kwargs
    ) -> Any:
        if not self._meets_static_leaves and static.has_traced_numbers((args, kwargs)):
            self._meets_static_leaves = True
            raise _Again
        if dispatch.inside_program.value:
            # The policies of the `jit` around this one apply.
            for x in _sharded(_leaves((args, kwargs))):
                reject(x)
            return static.hidden(self._placed(self._fn(*args, **kwargs)))
        sealed, given, named = _running.get()
        if new := _holding(_is_sealed, _by_position(args, kwargs)) - self._sealed:
            self._sealed |= new
            raise _Again
        if new := _holding(_is_uncommitted, _by_position(given, named)) - self._uncommitted:
            self._uncommitted |= new
            raise _Uncommitted
        ledger = Ledger(unusual)
        try:
            return run_traced(self._fn, self._options, guarded, args, kwargs, ledger, self._placed)
        finally:
            # Also after an error, which may lie on a branch that this sample does not take.
            asked = ledger.hand_over()
            self._questions |= asked
            if _unusual(asked - unusual, sealed):
                raise _Again

    def _placed(self, out: Any) -> Any:
        """The result, split as ``out_shardings`` asks."""

        def place(sharding: ShardingLike | None, part: Any) -> Any:
            def leaf(x: Any) -> Any:
                is_array = hasattr(x, "dtype") or isinstance(x, numbers.Number)
                return markers.state(x, sharding, None) if is_array else x

            return part if sharding is None else jax.tree.map(leaf, part)

        return jax.tree.map(place, self._out_shardings, out, is_leaf=lambda x: x is None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # The rewritten program has an abstract mesh, and cannot run op by op.
            with jax.disable_jit(False):
                return self(*args, **kwargs)
        if compat.is_tracing():
            # Reading a layout checks it, and only here can it still be seen which dim vmap maps.
            for x in _sharded(_leaves((args, kwargs))):
                _ = x.layout
            if eager.lacks_mesh():
                return eager.call(functools.partial(self._prepared, self._call), args, kwargs)
        return self._prepared(self._call, args, kwargs)

    def _prepared(self, action: Callable[[Args, Kwargs], _T], args: Args, kwargs: Kwargs) -> _T:
        """``action(args, kwargs)``, started again for as long as it learns what they need."""
        while True:
            hides = self._meets_static_leaves
            try:
                return action(*self._hidden(args, kwargs)) if hides else action(args, kwargs)
            except _Again:
                pass
            except TypeError:
                new = self._hidden(args, kwargs)
                if hides or all(
                    map(operator.is_, (*args, *kwargs.values()), (*new[0], *new[1].values()))
                ):
                    raise
                self._meets_static_leaves = True

    def _hidden(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        def hide(x: Any, *keys: int | str) -> Any:
            return static.hidden(x) if self._static.isdisjoint(keys) else x

        positional = tuple(hide(x, i, i - len(args)) for i, x in enumerate(args))
        return positional, {name: hide(x, name) for name, x in kwargs.items()}

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        if not self._sealed:
            return self._checked(*args, **kwargs)
        sealed, routed = [], []
        for at in self._sealed:
            given = kwargs.get(at) if isinstance(at, str) else args[at : at + 1]
            for x in filter(dispatch.is_sharded, _leaves(given)):
                if x._seal:
                    sealed.append(x)
                if x._route and route.is_readable(x):
                    routed.append(x)
        for x in routed:
            if route.without_stale_route(x) is not x:
                return self._call(*_each(route.without_stale_route, (args, kwargs)))
            sealed += [found for _, found in route.owners("", x)]
        if not all(map(_has_concrete_seal, sealed)) or any(map(route.is_traced, routed)):
            return self._guarded(*args, **kwargs)
        if not (sealed or routed):
            return self._checked(*args, **kwargs)
        sizes = list(map(_read_sizes, sealed))
        if sizes[1:] != sizes[:-1]:
            site = Site(getattr(self._fn, "__name__", "jshard.jit"))
            check_run_time_sizes(sealed, site, functools.partial(self._labelled, args, kwargs))
        if sealed and self._uncommitted:
            args, kwargs = self._on_mesh(sealed[0].layout.mesh, args, kwargs)
        unusual = self._questions and _unusual(self._questions, sealed)
        if unusual not in self._variants:
            self._variants[unusual] = self._compiled(False, unusual)
        token = _running.set((sealed, args, kwargs) if sealed else ((), (), {}))
        try:
            return self._variants[unusual](*args, **kwargs)
        except _Uncommitted:
            raise
        except _Again:
            # Once a trace has raised, JAX serves those types by its slow path for good.
            self._variants[unusual] = self._compiled(False, unusual)
            raise
        finally:
            _running.reset(token)

    def _on_mesh(
        self, mesh: Mesh | AbstractMesh, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        """Commits fresh arrays, or JAX would compile again when they come back from a step."""

        def commit(x: Any) -> Any:
            fresh = _is_uncommitted(x)
            return jax.device_put(x, NamedSharding(mesh, PartitionSpec())) if fresh else x

        given = _by_position(args, kwargs)
        suspects = {at: x for at, x in given.items() if at in self._uncommitted}
        self._uncommitted = found = _holding(_is_uncommitted, suspects)
        given |= {at: _each(commit, given[at]) for at in found}
        return [given[i] for i in range(len(args))], {name: given[name] for name in kwargs}

    def _labelled(self, args: Args, kwargs: Kwargs) -> list[tuple[str, Any]]:
        labelled = labelled_leaves(self._fn, args, kwargs)
        return labelled + [found for item in labelled for found in route.owners(*item)]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Like ``jax.jit(...).lower``. The arguments may be abstract."""
        return self.trace(*args, **kwargs).lower()

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Like ``jax.jit(...).trace``. Its jaxpr is the program on padded arrays."""
        args, kwargs = _each(route.without_stale_route, (args, kwargs))
        sealed = any(x._seal or route.owners("", x) for x in _sharded(_leaves((args, kwargs))))
        # `explain` describes the program of a call, whose caller has checked the seals.
        jitted = self._guarded if sealed and not explaining.value else self._checked
        return self._prepared(lambda args, kwargs: jitted.trace(*args, **kwargs), args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Like ``jax.jit(...).eval_shape``: the abstract results, with their layouts."""
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Forgets this function's traces and compiled programs."""
        self._checked.clear_cache()
        self._guarded.clear_cache()
        while self._variants:
            self._variants.popitem()[1].clear_cache()


def _static_arguments(fn: Callable[..., Any], jit_options: Kwargs) -> set[int | str]:
    """The positions and names that are static. As in JAX, either option alone implies the other."""
    given = [jit_options.get(option) for option in ("static_argnums", "static_argnames")]
    found = {k for keys in given if keys is not None for k in _as_tuple(keys)}
    if found and None in given:
        with contextlib.suppress(TypeError, ValueError):
            for i, p in enumerate(inspect.signature(fn).parameters.values()):
                if p.kind is p.POSITIONAL_OR_KEYWORD and found & {i, p.name}:
                    found |= {i, p.name}
    return found


def _as_tuple(keys: Any) -> tuple[int | str, ...]:
    return (keys,) if isinstance(keys, str) or hasattr(keys, "__index__") else tuple(keys)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree_util.tree_leaves(tree, dispatch.is_sharded)


def _sharded(leaves: Sequence[Any]) -> list[ShardArray]:
    return list(filter(dispatch.is_sharded, leaves))


def _each(fn: Callable[[Any], Any], tree: _T) -> _T:
    return jax.tree.map(fn, tree, is_leaf=dispatch.is_sharded)


def _by_position(args: Args, kwargs: Kwargs) -> dict[Position, Any]:
    return dict(itertools.chain(enumerate(args), kwargs.items()))


def _holding(test: Callable[[Any], bool], arguments: Mapping[Position, Any]) -> frozenset[Position]:
    """The positions of the arguments that have a leaf which passes ``test``."""
    return frozenset(at for at, x in arguments.items() if any(map(test, _leaves(x))))


def _is_sealed(x: Any) -> bool:
    return isinstance(x, ShardArray) and bool(x._seal or x._route)


def _is_uncommitted(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.committed


_has_concrete_seal = operator.attrgetter("_seal_is_concrete")
_read_sizes = operator.attrgetter("_run_time_sizes")


def _unusual(questions: frozenset[Question], sealed: Sequence[ShardArray]) -> frozenset[Question]:
    """The questions to which the run-time lengths of ``sealed`` give the other answer."""
    lengths = {name: sum(sizes) for x in sealed for name, sizes in x._run_time_sizes.items()}
    return frozenset(q for q in questions if q.is_unusual(lengths))


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    on_misaligned: str = "raise",
    on_gather: str = "warn",
    keep_partial: bool = False,
    max_whole_bytes: int | None = None,
    out_shardings: Any = None,
    **jit_options: Any,
) -> Any:
    """Like ``jax.jit``, for a function whose arguments may be of type `ShardArray`.

    ``fn`` is ordinary JAX and flax code, and sees ordinary arrays of logical shape. An output is a
    ``ShardArray`` if it has a partition or a pending reduction, and otherwise a ``jax.Array``.
    Leaves that are neither arrays nor numbers are static, in arguments and results, and so are the
    Python numbers in an equinox module. The compiled function has ``lower``, ``trace``,
    ``eval_shape`` and ``clear_cache``.

    Args:
      on_misaligned: where declared boundaries differ, "raise" `ShardAlignmentError`, or "reshard"
        to those of the first operand.
      on_gather: where a sharded dim must be put whole on every device, "warn" with
        `GatherWarning`, "raise" `GatherError`, or "allow" it.
      keep_partial: leave reductions over sharded dims pending, for as long as that is valid.
      max_whole_bytes: raise `GatherError` if every device would hold a larger value whole, unless
        it is an argument or has the shape of a plain one. By default there is no limit.
      out_shardings: what `reshard` takes as its ``sharding``, or a pytree of those that is a prefix
        of the result. ``None`` leaves a result as it comes.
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
    if "in_shardings" in jit_options:
        raise TypeError(
            "jshard.jit takes no in_shardings. Inputs bring their layouts; to change one, call "
            "jshard.reshard, before the call or inside the function."
        )
    for sharding in jax.tree.leaves(out_shardings):
        if not isinstance(sharding, ShardingLike) or "host" in str(
            getattr(sharding, "memory_kind", "")
        ):
            raise TypeError(
                f"out_shardings holds {sharding!r}. Give a NamedSharding in device memory, a "
                "PartitionSpec, a Layout or None."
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
        return lambda fn: Jitted(fn, options, jit_options, out_shardings)
    if not callable(fn):
        raise TypeError(f"jshard.jit needs a function, got {fn!r}.")
    return Jitted(fn, options, jit_options, out_shardings)
