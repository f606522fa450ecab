"""What ``trace``, ``lower`` and ``compile`` give for a function under `jshard.jit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Stage:
    """JAX's traced, lowered or compiled program on padded arrays, with all of its attributes.

    Only ``out_info`` and the call of a compiled program differ: they have ``ShardArray``s.
    """

    def __init__(
        self, stage: Any, out_info: Callable[[Any], Any], call: Callable[..., Any], jaxpr: Any = None
    ) -> None:
        self._stage, self._out_info, self._call = stage, out_info, call
        self.jaxpr = stage.jaxpr if jaxpr is None else jaxpr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> Stage:
        return Stage(self._stage.lower(*args, **kwargs), self._out_info, self._call, self.jaxpr)

    def compile(self, *args: Any, **kwargs: Any) -> Stage:
        return Stage(self._stage.compile(*args, **kwargs), self._out_info, self._call, self.jaxpr)

    @property
    def out_info(self) -> Any:
        """The abstract results, with their layouts."""
        return self._out_info(self._stage.out_info)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._stage, args, kwargs)
