"""``jshard.nn.jit``."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jshard import transform


def _is_object(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


class StatefulJitted:
    """A function under `jit`. ``pure`` takes and returns its nnx objects as pytrees."""

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())

        @functools.wraps(fn, updated=())
        def pure(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = nnx.from_tree((args, kwargs), ctxtag=self, is_inner=True)
            out = fn(*args, **kwargs)
            objects = list(filter(_is_object, jax.tree.leaves((args, kwargs), _is_object)))
            return nnx.to_tree((objects, out), ctxtag=self)

        out_shardings = (None, options.get("out_shardings"))
        self.pure = transform.jit(pure, **{**options, "out_shardings": out_shardings})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(self):
            args, kwargs = nnx.to_tree((args, kwargs), ctxtag=self)
            return nnx.from_tree(self.pure(*args, **kwargs), ctxtag=self, is_inner=False)[1]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The lowered ``pure`` function, for its text, cost and memory."""
        return self.trace(*args, **kwargs).lower()

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The traced ``pure`` function."""
        with nnx.update_context(self):
            args, kwargs = nnx.to_tree((args, kwargs), ctxtag=self)
            return self.pure.trace(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The abstract results. The arguments are left as they are."""
        with nnx.update_context(self):
            args, kwargs = nnx.to_tree(nnx.clone((args, kwargs)), ctxtag=self)
            out = self.pure.eval_shape(*args, **kwargs)
            return nnx.from_tree(out, ctxtag=self, is_inner=False)[1]

    def clear_cache(self) -> None:
        """Forgets this function's traces and compiled programs."""
        self.pure.clear_cache()


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`jshard.jit`, with the same options, for a function that updates nnx objects in place.

    >>> from flax import nnx
    >>> norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
    >>> x = jshard.shard(np.ones((17, 3), np.float32), rows)
    >>> y = jshard.nn.jit(lambda norm, x: norm(x))(norm, x)
    >>> norm.mean[...].tolist()
    [0.5, 0.5, 0.5]
    """
    if fn is None:
        return functools.partial(jit, **options)
    if not callable(fn):
        raise TypeError(f"jshard.nn.jit needs a function, got {fn!r}.")
    return StatefulJitted(fn, options)
