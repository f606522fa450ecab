"""``jshard.jit``: caches, for each kind of call, a function's traces and compiled programs.

``jax.jit`` does most of that. This module adds what it lacks: leaves that are no arrays become
static, and a sample for which a Python branch on a run-time length goes the other way is traced
again. Of these three samples, the first and the last are traced:

>>> is_one = jshard.jit(lambda x: print("traced") or x.shape[0] == 1)
>>> for n in 5, 7, 1:
...     _ = is_one.trace(jshard.shard(np.ones(n), rows, jshard.Dynamic("n", 2)))
traced
traced
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import numbers
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jshard import compat
from jshard.array import dispatch
from jshard.array.markers import check_p
from jshard.array.shard_array import RunTimeSizes
from jshard.errors import RunTimeSizeError
from jshard.layout.request import ShardingLike
from jshard.layout.shape_guards import Ledger, Question
from jshard.plan.policies import Policies
from jshard.transform import arguments, executable, run_time_checks, static_sizes
from jshard.transform.arguments import Args, Key, Kwargs, Skeleton
from jshard.transform.executable import Executable, Inputs
from jshard.transform.program import Program
from jshard.transform.stages import Stage
from jshard.transform.trace import Function, inline

_T = TypeVar("_T")
_Questions = frozenset[Question]

# The run-time sizes of the call that is being traced.
_sizes: contextvars.ContextVar[RunTimeSizes] = contextvars.ContextVar("jshard_sizes")


class _Again(Exception):
    """Ends a trace which has asked a new question, to which this call gives the unusual answer."""


class _Specialized:
    """A function under `jit`, for the calls whose arguments differ only in their arrays.

    There is an `Executable` for each set of questions about run-time lengths that get the unusual
    answer. Under it, ``jax.jit`` tells apart shapes, dtypes and layouts.
    """

    def __init__(self, jitted: Jitted, args: Args, kwargs: Kwargs) -> None:
        self._function = Function(jitted.fn, args, kwargs, jitted.out_shardings)
        self.skeleton = self._function.skeleton
        arrays = self.skeleton.arrays_of(jax.tree.leaves((args, kwargs)))
        self._donated = self.skeleton.arrays_of(arguments.within(jitted.donated, args, kwargs))
        self._jitted, self._kinds = jitted, Inputs.of(arrays)
        self._questions: _Questions = frozenset()
        self._variants: dict[_Questions, Executable] = {}

    @functools.cached_property
    def staged(self) -> Callable[..., tuple[list[Any], Skeleton]]:
        """The function as part of a program that JAX traces, and that is planned as a whole."""
        function, options = self._function, self._jitted.options

        def staged(*arrays: jax.Array) -> tuple[list[Any], Skeleton]:
            # The policies of a `jit` around this one apply.
            if options != Policies() and not dispatch.inside_program.value:
                check_p.bind(labels=(), factors=(), op=function.__name__, policies=options)
            return inline(function, arrays)

        staged.__name__ = staged.__qualname__ = function.__name__
        return jax.jit(staged)

    def call(self, arrays: list[Any]) -> Any:
        outputs, (result, _) = self._prepared(Executable.call, arrays)
        if self._jitted.eager:
            outputs = executable.without_meshes(outputs, range(len(outputs)))
        return result.filled(outputs)

    def trace(self, arrays: list[Any]) -> Stage:
        def call(compiled: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
            given = Skeleton.of((args, kwargs))[0]
            packed, sizes = self._variant(frozenset()).pack(given, Inputs.of(given))
            self._rehearse(given, sizes)
            run_time_checks.refuse_wrong_answers(answers, _lengths(sizes))
            return result.filled(compiled(packed, sizes)[0])

        def exported(inputs: Sequence[Any]) -> tuple[Args, Kwargs]:
            for question in answers:
                raise RunTimeSizeError(
                    f"Cannot export a function that branches on a run-time length, as at "
                    f"{question.site}. Use jnp.where, or shard with static sizes."
                )
            return arguments.without_static(self.skeleton, inputs)

        traced = self._prepared(lambda program, packed, _: program.trace(packed), arrays)
        result, asked = traced.stage.out_info[1].note
        answers = dict(asked)
        return Stage(traced.stage, traced, exported, result.filled, call)

    def _prepared(
        self, action: Callable[[Executable, Sequence[Any], RunTimeSizes], _T], arrays: list[Any]
    ) -> _T:
        """``action(program, packed, sizes)``, started again for as long as its trace learns."""
        packed, sizes = self._variant(frozenset()).pack(arrays, self._kinds)
        self._rehearse(arrays, sizes)
        while True:
            unusual = _unusual(self._questions, sizes) if self._questions else frozenset()
            token = _sizes.set(sizes)
            try:
                return action(self._variant(unusual), packed, sizes)
            except _Again:
                # Once a trace has raised, JAX serves those types by its slow path for good.
                del self._variants[unusual]
            finally:
                _sizes.reset(token)

    def _rehearse(self, arrays: Sequence[Any], sizes: RunTimeSizes) -> None:
        """Raises for an empty sample wherever one device would, as for ``x[0]`` or ``x.max()``.

        A symbolic length counts as positive, so only a trace at the true shapes can tell.
        """
        if not all(map(any, sizes.values())):
            fixed = (static_sizes.fixed(x)._packed if dispatch.is_sharded(x) else x for x in arrays)
            self._function.trace(list(fixed), self._jitted.options, Ledger())

    def _variant(self, unusual: _Questions) -> Executable:
        if variant := self._variants.get(unusual):
            return variant
        ledger, function, jitted = Ledger(unusual), self._function, self._jitted

        def plan(inputs: Sequence[Any]) -> tuple[Program, Any]:
            program, result = function.trace(
                inputs, jitted.options, ledger, _lengths(_sizes.get({}))
            )
            return program, (result, ledger.answers)

        options = self._donated, jitted.eager, jitted.jit_options, self._asking(unusual, ledger)
        self._variants[unusual] = Executable(plan, function.site, function.labels, *options)
        return self._variants[unusual]

    @contextlib.contextmanager
    def _asking(self, unusual: _Questions, ledger: Ledger) -> Iterator[None]:
        """Surrounds a trace, which may ask a new question that this call answers unusually."""
        try:
            yield
        finally:
            # Also after an error, which may lie on a branch that this sample does not take.
            self._questions |= frozenset(ledger.answers)
            if _unusual(frozenset(ledger.answers) - unusual, _sizes.get({})):
                raise _Again


def _lengths(sizes: RunTimeSizes) -> dict[str, int]:
    return {name: sum(counts) for name, counts in sizes.items()}


def _unusual(questions: _Questions, sizes: RunTimeSizes) -> _Questions:
    """The questions to which arrays of these run-time sizes give the other answer."""
    lengths = _lengths(sizes)
    return frozenset(q for q in questions if q.is_unusual(lengths))


class Jitted:
    """A function under `jit`. An ``eager`` one stands for a few of JAX's eager operations."""

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Policies,
        jit_options: Kwargs,
        out_shardings: Any = None,
        eager: bool = False,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.options, self.out_shardings, self.eager = fn, options, out_shardings, eager
        rest = dict(jit_options)
        self.static, self.donated = (
            arguments.positions(fn, rest.pop(f"{k}_argnums", None), rest.pop(f"{k}_argnames", None))
            for k in ("static", "donate")
        )
        self.jit_options = rest
        # JAX checks the options.
        jax.jit(fn, **jit_options)
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets this function's traces and compiled programs."""
        # By the arguments' structure and types: the places of the static floats and of the other
        # static leaves, and by the values of those a list that holds the function.
        self._known: Callable[[Any, Any], list[Any]] = functools.lru_cache(4096)(lambda *_: [])

    def specialized(self, args: Args, kwargs: Kwargs) -> tuple[_Specialized, list[Any]]:
        """The function for arguments like these, and their arrays."""
        if self.static:
            args, kwargs = arguments.made_static(self.static, args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        known = self._known(tree, tuple(map(type, leaves)))
        if not known:
            places = arguments.static_places(leaves, tree)
            floats = {i for i in places if isinstance(leaves[i], arguments.INEXACT)}
            others = [i for i in places if i not in floats]
            known[:] = floats, others, functools.lru_cache(4096)(lambda _: [])
        floats, others, by_values = known
        bits = np.array([leaves[i] for i in floats]).tobytes() if floats else b""
        key = Key(tuple(map(leaves.__getitem__, others)), bits) if floats or others else None
        found = by_values(key)
        if not found:
            found.append(_Specialized(self, args, kwargs))
        return found[0], found[0].skeleton.arrays_of(leaves) if key else leaves

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, arrays = self.specialized(args, kwargs)
        if not compat.is_tracing():
            return function.call(arrays)
        outputs, result = function.staged(*arrays)
        return result.filled(outputs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> Stage:
        """Like ``jax.jit(...).lower``. The arguments may be abstract."""
        return self.trace(*args, **kwargs).lower()

    def trace(self, *args: Any, **kwargs: Any) -> Stage:
        """Like ``jax.jit(...).trace``. Its jaxpr is the program on padded arrays."""
        function, arrays = self.specialized(args, kwargs)
        return function.trace(arrays)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Like ``jax.jit(...).eval_shape``: the abstract results, with their layouts."""
        return self.trace(*args, **kwargs).out_info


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
    """Like ``jax.jit``, with policies for sharded arrays and one compilation for run-time sizes.

    ``jax.jit`` takes a `ShardArray` too, but a call costs more there. ``fn`` is ordinary JAX and
    flax code, and sees ordinary arrays of logical shape. An output is a ``ShardArray`` if it has a
    partition or a pending reduction. Leaves that are neither arrays nor numbers are static, in
    arguments and results, and so are the Python numbers in an equinox module. The compiled function
    has ``lower``, ``trace``, ``eval_shape`` and ``clear_cache``.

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
        on_host = "host" in str(getattr(sharding, "memory_kind", ""))
        if on_host or not isinstance(sharding, ShardingLike):
            raise TypeError(
                f"out_shardings holds {sharding!r}. Give a NamedSharding in device memory, a "
                "PartitionSpec, a Layout or None."
            )
    is_size = isinstance(max_whole_bytes, numbers.Real) and max_whole_bytes >= 0
    if max_whole_bytes is not None and not is_size:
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
