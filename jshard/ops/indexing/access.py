"""Says which elements of an operand a gather or a scatter reaches, in one form for both.

In ``x[i]``, for ``x`` of shape (17, 3) and ``i`` of shape (11,), the values have the shape (11, 3).
Dim 0 of ``x`` is *indexed*, its dim 1 is *tied* to dim 1 of the values, and their dim 0 is *free*.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax


@dataclasses.dataclass(frozen=True)
class Access:
    """Relates an operand to its indices and its values: a gather's result, or a scatter's updates.

    An operand dim is *tied* if a dim of the values runs along all of it, as a batch dim or a full
    window does, and *indexed* otherwise. The dims of the values that are not tied are *free*.

    Attributes:
      shape: the operand's logical shape.
      values: the logical shape of the values.
      index_dims: the dim of the values for each dim of the indices but the last.
      columns: for each operand dim that has a start index, its place in the indices' last dim.
      batch: the dim of the values for each batch dim of the operand.
      windows: the dim of the values for each operand dim whose window is not collapsed.
      drops: whether a window out of range is left out, and not clamped.
      promised: whether the program has promised that none is, as a gather's gradient does.
    """

    shape: tuple[Any, ...]
    values: tuple[Any, ...]
    index_dims: tuple[int, ...]
    columns: Mapping[int, int]
    batch: Mapping[int, int]
    windows: Mapping[int, int]
    drops: bool
    promised: bool

    @staticmethod
    def of(numbers: Any, mode: Any, shape: Sequence[Any], values: Sequence[Any]) -> Access:
        """From the dimension numbers of either primitive, whose fields correspond."""
        window_dims, collapsed, started, batched, index_batched = (
            tuple(map(int, dims)) for dims in numbers
        )
        index_dims = tuple(v for v in range(len(values)) if v not in window_dims)
        kept = [d for d in range(len(shape)) if d not in (*collapsed, *batched)]
        # Where bounds are promised, XLA clamps what it reads and drops what it writes.
        promised = mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS
        reads = isinstance(numbers, lax.GatherDimensionNumbers)
        return Access(
            tuple(shape),
            tuple(values),
            index_dims,
            {d: column for column, d in enumerate(started)},
            {d: index_dims[i] for d, i in zip(batched, index_batched)},
            dict(zip(kept, window_dims)),
            mode != lax.GatherScatterMode.CLIP and not (promised and reads),
            promised,
        )

    def width(self, dim: int) -> Any:
        """The length of the window along an operand dim."""
        return self.values[self.windows[dim]] if dim in self.windows else 1

    @functools.cached_property
    def indexed(self) -> tuple[int, ...]:
        """The indexed dims. Where every window is full, all count, so that there is one."""
        dims = [d for d in range(len(self.shape)) if d not in self.batch]
        partial = [d for d in dims if d not in self.windows or self.width(d) != self.shape[d]]
        return tuple(partial or [d for d in dims if d in self.columns] or dims[:1])

    @property
    def rows(self) -> list[tuple[str, int]]:
        """A factor for each indexed dim. Every other factor is a dim of the values."""
        return [("row", d) for d in self.indexed]

    @functools.cached_property
    def tied(self) -> dict[int, int]:
        """The dim of the values for each tied dim of the operand."""
        return {d: v for d, v in {**self.batch, **self.windows}.items() if d not in self.indexed}

    @functools.cached_property
    def free(self) -> tuple[int, ...]:
        """The free dims: those of the indices, then those of partial windows."""
        dims = (*self.index_dims, *self.windows.values())
        return tuple(v for v in dims if v not in self.tied.values())
