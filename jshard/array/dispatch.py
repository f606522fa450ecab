"""Sends a call that has ``ShardArray`` arguments through ``jshard.jit``.

Arrays and kernels lie below the transform, which therefore installs itself here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import numpy as np

_P = ParamSpec("_P")

# True while `jshard.jit` traces a function. It is part of the key of JAX's tracing caches, since
# `shard` and its family act differently there.
inside_program = jax.make_user_context(False)


class Sharded:
    """The base of ``ShardArray``, by which the layers below its methods know it."""


# Whether its argument is a ``ShardArray``; the ``is_leaf`` that keeps one whole. A call may ask
# this of every leaf, so it is `isinstance` with no Python frame around it.
is_sharded: Callable[[object], bool] = type.__instancecheck__.__get__(Sharded)


def operation(static: Any, *arrays: Any) -> Any:
    fn, treedef, constants = static
    remaining = iter(arrays)
    leaves = [next(remaining) if c is None else c[1] for c in constants]
    args, kwargs = jax.tree.unflatten(treedef, leaves)
    return fn(*args, **kwargs)


_jitted: list[Callable[..., Any]] = []


def install(jit: Callable[..., Callable[..., Any]]) -> None:
    """Receives ``jshard.jit``."""
    _jitted[:] = [jit(operation, static_argnums=0)]


def run(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``jshard.jit(fn)(*args, **kwargs)``, with all but arrays static, and cached."""
    leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=is_sharded)
    traced = [isinstance(x, Sharded | jax.Array | np.ndarray) for x in leaves]
    # The type is in the key because 1, 1.0 and True are equal.
    constants = tuple(None if t else (type(x), x) for x, t in zip(leaves, traced))
    return _jitted[0]((fn, treedef, constants), *(x for x, t in zip(leaves, traced) if t))


def accepts_shard_arrays(fn: Callable[_P, Any]) -> Callable[_P, Any]:
    """Lets a function that is written for arrays of logical shape take ``ShardArray``s."""

    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if any(map(is_sharded, jax.tree.leaves((args, kwargs), is_leaf=is_sharded))):
            return run(fn, *args, **kwargs)
        return fn(*args, **kwargs)

    return wrapper
