"""What ``trace``, ``lower`` and ``compile`` give for a function of ``ShardArray``s.

A `Stage` wraps JAX's stage of the padded program. Its text and its analyses are JAX's own, and its
types and its call have ``ShardArray``s in place of padded arrays:

>>> jshard.jit(jnp.sin).trace(jshard.shard(np.ones(17), rows)).out_info.sizes(0)
(5, 4, 4, 4)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.tree_util import PyTreeDef

from jshard.array.packed import Packed
from jshard.transform import executable, export
from jshard.transform.arguments import Args, Kwargs


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """JAX's traced, lowered or compiled program on padded arrays, with all of its attributes.

    Its ``out_info`` and the call of a compiled one have ``ShardArray``s. Its ``in_tree`` and
    ``out_tree`` are the signature that ``jax.export`` stores.

    Attributes:
      arguments: makes the user's arguments from the program's inputs, or raises if it has others.
      result: makes the user's result from the program's outputs.
      run: calls the compiled program with the user's arguments.
    """

    stage: Any
    jaxpr: core.ClosedJaxpr
    arguments: Callable[[Sequence[Any]], tuple[Args, Kwargs]]
    result: Callable[[Sequence[Any]], Any]
    run: Callable[[Any, Args, Kwargs], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> Stage:
        return dataclasses.replace(self, stage=self.stage.lower(*args, **kwargs))

    def compile(self, *args: Any, **kwargs: Any) -> Stage:
        return dataclasses.replace(self, stage=self.stage.compile(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.stage, args, kwargs)

    @property
    def out_info(self) -> Any:
        """The abstract results, with their layouts."""
        return self.result(executable.unpacked(self.stage.out_info, {})[0])

    @property
    def in_tree(self) -> PyTreeDef:
        (_, *inputs), _ = jax.tree.map(lambda _: 0, self.stage.args_info)
        return export.in_tree(*self.arguments(list(map(export.stored, inputs))))

    @property
    def out_tree(self) -> PyTreeDef:
        outputs: list[Packed | jax.ShapeDtypeStruct] = self.stage.out_info[0]
        return jax.tree.structure(self.result(list(map(export.stored, outputs))))


def refuse_closed_over(inputs: Sequence[Any], count: int) -> None:
    """Raises if a program has inputs beyond its ``count`` arguments."""
    if len(inputs) > count:
        raise ValueError(
            "Cannot export a function that closes over a ShardArray. Pass it as an argument."
        )
