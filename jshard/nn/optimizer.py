"""``jshard.nn.wrap_optimizer``."""

from __future__ import annotations

from typing import Any, TypeVar

import jax

from jshard import transform
from jshard.array import markers

_Transformation = TypeVar("_Transformation", bound=Any)


def wrap_optimizer(transformation: _Transformation) -> _Transformation:
    """An optax transformation whose ``init`` and ``update`` each run under `jshard.jit`.

    Any transformation is right without it. With it, updates are split like the parameters, or like
    the gradients if there are none, and are never pending, and all run-time sizes share one
    compilation.

    >>> import optax
    >>> optimizer = jshard.nn.wrap_optimizer(optax.clip_by_block_rms(1.0))
    >>> x = jshard.shard(np.full(5, 2.0), rows)
    >>> optimizer.update(x, optimizer.init(x))[0].tolist()
    [1.0, 1.0, 1.0, 1.0, 1.0]
    """
    if hasattr(transformation, "gradient_transformation"):  # Such as optax.MultiSteps.
        transformation = transformation.gradient_transformation()
    if not all(hasattr(transformation, name) for name in ("init", "update", "_replace")):
        raise TypeError(
            f"wrap_optimizer needs an optax transformation, such as optax.adam(1e-3), got "
            f"{transformation!r}."
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        gradients = _split_like(updates, params)
        updates, state = transformation.update(gradients, state, params, **extra)
        return _split_like(updates, gradients), state

    return transformation._replace(
        init=transform.jit(transformation.init), update=transform.jit(update)
    )


def _split_like(tree: Any, like: Any) -> Any:
    """``tree`` with its reductions resolved, and split as ``like`` is if they match."""

    def split(x: Any, other: Any) -> Any:
        return markers.like(x, other) if isinstance(x, jax.Array) else x

    same = len({jax.tree.structure(tree), jax.tree.structure(like)}) == 1
    return jax.tree.map(split, tree, like if same else tree)
