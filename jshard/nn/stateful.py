"""``jshard.nn.jit``."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from jshard import transform


def _is_object(x: object) -> bool:
    return isinstance(x, nnx.Variable) or nnx.graph.is_graph_node(x)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class _FlatObject:
    """An nnx object as a flat pytree of its values. A nested ``State`` costs a call far more."""

    graph: nnx.GraphDef
    paths: tuple[tuple[Hashable, ...], ...]
    values: list[Any]

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        return self.values, (self.graph, self.paths)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        keys = (jax.tree_util.GetAttrKey(".".join(map(str, p)) or "value") for p in self.paths)
        return list(zip(keys, self.values)), (self.graph, self.paths)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[Any]) -> _FlatObject:
        return cls(static[0], static[1], list(values))


def _flattened(tree: Any, tag: Hashable) -> Any:
    def flat(x: Any) -> Any:
        if not _is_object(x):
            return x
        graph, state = context.flatten(x)
        values = [
            v.get_raw_value() if issubclass(type(v), nnx.Variable) else v for v in state.leaves
        ]
        return _FlatObject(graph, tuple(state.paths), values)

    with nnx.split_context(tag) as context:
        return jax.tree.map(flat, tree, is_leaf=_is_object)


def _rebuilt(tree: Any, tag: Hashable, inside: bool) -> Any:
    def is_flat(x: object) -> bool:
        return isinstance(x, _FlatObject)

    def whole(x: Any) -> Any:
        return context.unflatten(x.graph, x.values) if is_flat(x) else x

    with nnx.merge_context(tag, inside) as context:
        return jax.tree.map(whole, tree, is_leaf=is_flat)


class StatefulJitted:
    """A function under `jit`. ``pure`` takes and returns its nnx objects as pytrees."""

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())

        @functools.wraps(fn, updated=())
        def pure(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _rebuilt((args, kwargs), self, inside=True)
            out = fn(*args, **kwargs)
            objects = list(filter(_is_object, jax.tree.leaves((args, kwargs), _is_object)))
            return _flattened((objects, out), self)

        out_shardings = (None, options.get("out_shardings"))
        self.pure = transform.jit(pure, **{**options, "out_shardings": out_shardings})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(self):
            args, kwargs = _flattened((args, kwargs), self)
            return _rebuilt(self.pure(*args, **kwargs), self, inside=False)[1]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The lowered ``pure`` function, for its text, cost and memory."""
        return self.trace(*args, **kwargs).lower()

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The traced ``pure`` function."""
        with nnx.update_context(self):
            args, kwargs = _flattened((args, kwargs), self)
            return self.pure.trace(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The abstract results. The arguments are left as they are."""
        with nnx.update_context(self):
            args, kwargs = _flattened(nnx.clone((args, kwargs)), self)
            out = self.pure.eval_shape(*args, **kwargs)
            return _rebuilt(out, self, inside=False)[1]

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
