"""Lets a function under `map_samples` update an nnx model's random streams and batch statistics.

All samples start from the same state, as the replicas of a data-parallel step do. Each draws from
streams of its own, and the new statistics are the mean of the samples'. flax is not imported here:
if the user has not imported it, no argument is an nnx object.

For two samples, an ``nnx.Dropout`` thus draws two masks, and an ``nnx.BatchNorm`` makes one update.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jshard.transform.arguments import Args, Kwargs

# Stands in the arguments for an nnx object.
_PLACE = object()


def objects_in(args: Args, kwargs: Kwargs) -> list[Any]:
    """The nnx modules and variables among some arguments."""
    if "flax.nnx" not in sys.modules:
        return []
    return list(filter(_is_object, jax.tree.leaves((args, kwargs), _is_object)))


def _is_object(x: object) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(x, nnx.Variable) or nnx.graph.is_graph_node(x)


def _variables(objects: Sequence[Any]) -> list[Any]:
    """Each variable once, though several layers may share it."""
    nnx = sys.modules["flax.nnx"]
    found = (x for _, x in nnx.iter_graph(list(objects)) if isinstance(x, nnx.Variable))
    return list({id(x): x for x in found}.values())


def _replaced(
    args: Args, kwargs: Kwargs, is_leaf: Callable[[Any], bool], new: Sequence[Any]
) -> Any:
    rest = iter(new)
    return jax.tree.map(lambda x: next(rest) if is_leaf(x) else x, (args, kwargs), is_leaf=is_leaf)


def pure(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn`` for `call`: it also returns the new value of each variable that it has changed."""

    @functools.wraps(fn, updated=())
    def of_one_sample(*args: Any, nnx_objects: Any, **kwargs: Any) -> Any:
        nnx = sys.modules["flax.nnx"]
        graph, state, number = nnx_objects
        objects = nnx.merge(graph, state, copy=True)
        for key in (x for x in _variables(objects) if isinstance(x, nnx.RngKey)):
            fold = functools.reduce(
                lambda f, _: jax.vmap(f, (0, None)), key.shape, jax.random.fold_in
            )
            key.set_value(fold(key.get_value(), number))
        before = [(x, x.get_raw_value()) for x in _variables(objects)]
        args, kwargs = _replaced(args, kwargs, lambda x: x is _PLACE, objects)
        out = fn(*args, **kwargs)
        changed = {i: x for i, (x, old) in enumerate(before) if x.get_raw_value() is not old}
        returned = set(map(id, _variables(objects_in([out], {}))))
        for x in changed.values():
            if not isinstance(x, nnx.BatchStat | nnx.RngCount) and id(x) not in returned:
                raise ValueError(
                    f"A function under jshard.map_samples updated an nnx.{type(x).__name__}, of "
                    "which each sample would have its own. Only random streams and nnx.BatchStat "
                    "are kept. Return the values, and update the model outside the function."
                )
        kept = {i: x for i, x in changed.items() if isinstance(x, nnx.BatchStat | nnx.RngCount)}
        return out, {i: x.get_raw_value() for i, x in kept.items()}

    return of_one_sample


def call(mapped: Callable[..., Any], numbers: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result of a mapped `pure` function. ``numbers`` is a batch of the samples' numbers."""
    nnx, objects = sys.modules["flax.nnx"], objects_in(args, kwargs)
    args, kwargs = _replaced(args, kwargs, _is_object, [_PLACE] * len(objects))
    out, changed = mapped(*args, nnx_objects=(*nnx.split(objects), numbers), **kwargs)
    variables = _variables(objects)
    for i, each in changed.items():
        merge = jax.numpy.mean if isinstance(variables[i], nnx.BatchStat) else jax.numpy.max
        variables[i].set_raw_value(jax.tree.map(lambda x, f=merge: f(x, 0).astype(x.dtype), each))
    return out
