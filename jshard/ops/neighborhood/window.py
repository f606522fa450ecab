"""Says which keys a query sees along one dim, in global rows.

On a grid, a query sees a key if it does along every dim. With a window of 3 in 8 rows, the queries
from 5 to 7 see the keys from 4 to 7:

>>> from jshard.ops.neighborhood.window import Neighborhood
>>> Neighborhood(length=8, kernel=3).reach(5, 8)
(4, 8)
"""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

PerDim = int | Sequence[int]
PerDimFlag = bool | Sequence[bool]


@dataclasses.dataclass(frozen=True)
class Neighborhood:
    """NATTEN's window along one dim of global length `length`.

    Row `i` belongs to group `i % dilation` and sees only that group. Rows that share a stride
    block share a window. At the ends the window shifts inward, or wraps if `periodic`.
    """

    length: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    causal: bool = False
    periodic: bool = False

    @property
    def offsets(self) -> int:
        """How many places a key can have relative to its query, which is always in the window."""
        return 2 * self.kernel - 1

    def bounds(self, rows: Any) -> tuple[Any, Any]:
        """The first and last key row of each query row, for a NumPy or a JAX array.

        Periodic windows come unwrapped: row -1 stands for row `length - 1`.
        """
        xp = np if isinstance(rows, np.ndarray) else jnp
        kernel, stride, dilation = self.kernel, self.stride, self.dilation
        group, position = (rows % dilation, rows // dilation) if dilation > 1 else (0, rows)
        count = (self.length - group + dilation - 1) // dilation

        leader = position
        if stride > 1:
            lead = stride - 1 if self.causal else stride // 2
            leader = xp.minimum(position // stride * stride + lead, count - 1)
        first = leader - (kernel - 1 if self.causal else kernel // 2)
        if not self.periodic:
            first = xp.maximum(first if self.causal else xp.minimum(first, count - kernel), 0)
        last = position if self.causal else first + kernel - 1
        return group + first * dilation, group + last * dilation

    def reach(self, start: int, stop: int) -> tuple[int, int]:
        """The smallest interval that holds every key of the query rows `[start, stop)`."""
        if start == stop:
            return start, stop
        # Within a group the bounds never fall, so each group's first and last row decide.
        first, _ = self.bounds(np.arange(start, min(start + self.dilation, stop)))
        _, last = self.bounds(np.arange(max(stop - self.dilation, start), stop))
        return int(first.min()), int(last.max()) + 1

    def span(self, queries: int, *, on_stride: bool) -> int:
        """The most keys that a run of `queries` rows of one group can see between them.

        `on_stride` promises that the run starts where a stride block starts.
        """
        steps = (queries - 1) // self.stride if on_stride else -(-(queries - 1) // self.stride)
        return steps * self.stride + self.kernel

    def too_long(self, length: str) -> str:
        """What to say if the window does not fit in the dim."""
        return (
            f"kernel_size {self.kernel} times dilation {self.dilation} exceeds the global length, "
            f"{length}. Use a smaller kernel_size or dilation."
        )


def make_windows(
    op: str,
    lengths: Sequence[int] | Sequence[None],
    kernel_size: PerDim,
    stride: PerDim,
    dilation: PerDim,
    is_causal: PerDimFlag,
    periodic: PerDimFlag,
) -> tuple[Neighborhood, ...]:
    """One `Neighborhood` a dim, from window arguments checked against the global lengths."""
    rank = len(lengths)
    columns = (
        _per_dim(op, "kernel_size", kernel_size, rank, int),
        _per_dim(op, "stride", stride, rank, int),
        _per_dim(op, "dilation", dilation, rank, int),
        _per_dim(op, "is_causal", is_causal, rank, bool),
        _per_dim(op, "periodic", periodic, rank, bool),
    )
    windows = tuple(Neighborhood(*row) for row in zip(lengths, *columns, strict=True))
    for dim, window in enumerate(windows):
        _check(f"{op}: along spatial dim {dim},", window)
    return windows


def _per_dim(op: str, name: str, value: Any, rank: int, kind: type) -> tuple[Any, ...]:
    is_sequence = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)
    values = tuple(value) if is_sequence else (value,) * rank
    if len(values) != rank:
        raise ValueError(
            f"{op}: {name}={value!r} has {len(values)} entries for {rank} spatial dims. "
            "Give one value, or one for each dim."
        )
    for entry in values:
        is_flag = isinstance(entry, bool | np.bool_)
        if not (is_flag if kind is bool else isinstance(entry, numbers.Integral) and not is_flag):
            raise TypeError(
                f"{op}: {name} must be a Python {kind.__name__}, or one for each spatial dim, "
                f"but is {value!r}. Under jit, make it a static argument."
            )
    return tuple(kind(entry) for entry in values)


def _check(where: str, window: Neighborhood) -> None:
    kernel, stride, dilation = window.kernel, window.stride, window.dilation
    if kernel < 2:
        raise ValueError(f"{where} kernel_size is {kernel}. It must be at least 2.")
    if not 1 <= stride <= kernel:
        raise ValueError(
            f"{where} stride is {stride}. It must be between 1 and kernel_size, {kernel}."
        )
    if dilation < 1:
        raise ValueError(f"{where} dilation is {dilation}. It must be at least 1.")
    if isinstance(window.length, int) and kernel * dilation > window.length:
        raise ValueError(f"{where} {window.too_long(str(window.length))}")
