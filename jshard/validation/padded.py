"""Runs several programs under one ``jax.jit``, since a compilation costs more than a small case.

`jshard.jit` does these three steps for one program::

    entered = enter(args)
    results = leave(jax.jit(lambda entered: run(fn, policies, entered))(entered), entered)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jshard.array import ShardArray
from jshard.array.packed import Packed
from jshard.array.validate import common_sizes
from jshard.layout.shape_guards import Ledger
from jshard.plan.policies import Policies
from jshard.source import Site
from jshard.transform import executable
from jshard.transform.trace import Function


class Entered(NamedTuple):
    """A program's arguments, each `Packed` or plain, and the sizes of each ``Dynamic`` name."""

    arrays: list[Any]
    sizes: dict[str, Any]


def enter(args: Sequence[Any]) -> Entered:
    """Arrays as ``jax.jit`` is to get them."""
    sizes = common_sizes({f"argument {i}": x for i, x in enumerate(args)}, Site("the program"))
    arrays = [x._packed if isinstance(x, ShardArray) else x for x in args]
    return Entered(arrays, {name: np.array(counts, np.int32) for name, counts in sizes.items()})


def run(fn: Callable[..., Any], policies: Policies, entered: Entered) -> Any:
    """Under ``jax.jit``: the result of ``fn``, with a `Packed` for each sharded array."""
    function = Function(fn, tuple(range(len(entered.arrays))), {})
    program, result = function.trace(entered.arrays, policies, Ledger())
    return result.filled(program.run(entered.arrays, entered.sizes))


def leave(results: Any, entered: Entered) -> Any:
    """What `run` gave, with a ``ShardArray`` for each `Packed`."""
    sizes = {name: tuple(counts.tolist()) for name, counts in entered.sizes.items()}
    wrap = lambda x: executable.unpack(x, sizes) if isinstance(x, Packed) else x
    return jax.tree.map(wrap, results, is_leaf=lambda x: isinstance(x, Packed))
