"""Finds where an array goes in its target, which may be larger or have its dims in another order.

>>> from jshard.io.regions import Region
>>> region = Region((4, 10), ("time", "lat"), (10,), ("lat",), at={"time": 2})
>>> region.box((slice(3, 5),))
(slice(2, 3, None), slice(3, 5, None))
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from types import EllipsisType

import numpy as np

from jshard.io.chunks import Box
from jshard.io.formats import DimNames

Index = int | slice | EllipsisType
At = Index | tuple[Index, ...] | Mapping[Hashable, int | slice]


class Region:
    """The part that ``at`` chooses of a target with ``names``, for an array with ``dims``."""

    def __init__(
        self,
        target: tuple[int, ...],
        names: DimNames,
        shape: tuple[int, ...],
        dims: DimNames | None,
        at: At,
    ) -> None:
        self._rows = _chosen_rows(target, names, at)
        kept = [dim for dim, rows in enumerate(self._rows) if isinstance(rows, range)]
        # The dim of the target that each dim of the array goes to.
        self._places = kept
        if dims is not None and any(names) and dims != tuple(names[dim] for dim in kept):
            if collections.Counter(dims) != collections.Counter(names[dim] for dim in kept):
                raise ValueError(
                    f"Got dims={dims}, but the part to write has the dims "
                    f"{tuple(names[dim] for dim in kept)}. Use those names, or choose the part "
                    "with `at`."
                )
            self._places = [next(dim for dim in kept if names[dim] == name) for name in dims]
        part = [rows for dim in self._places if isinstance(rows := self._rows[dim], range)]
        if tuple(map(len, part)) != shape or any(rows.step != 1 for rows in part):
            raise ValueError(
                f"Cannot write shape {shape} into a part of shape {tuple(map(len, part))} of a "
                f"target of shape {target}. Choose one of equal shape with `at`, without steps."
            )

    def __str__(self) -> str:
        return f"{self._rows} as dims {self._places}"

    def box(self, rows: Box) -> Box:
        """Where ``rows`` of the array go."""
        firsts = [r if isinstance(r, int) else r.start for r in self._rows]
        box = [slice(first, first + 1) for first in firsts]
        for dim, part in zip(self._places, rows):
            box[dim] = slice(firsts[dim] + part.start, firsts[dim] + part.stop)
        return tuple(box)

    def arranged(self, piece: np.ndarray) -> np.ndarray:
        """A view of a piece of the array that has the target's dims."""
        chosen = tuple(dim for dim in range(len(self._rows)) if dim not in self._places)
        return np.expand_dims(piece.transpose(np.argsort(self._places).tolist()), chosen)


def _chosen_rows(shape: tuple[int, ...], names: DimNames, at: At) -> list[int | range]:
    """The row or rows that ``at`` chooses along each dim."""
    index: tuple[Index, ...]
    if isinstance(at, Mapping):
        index = tuple(at.get(name, slice(None)) for name in names)
    else:
        index = at if isinstance(at, tuple) else (at,)
    if sum(i is ... for i in index) == 1:
        before = next(place for place, i in enumerate(index) if i is ...)
        rest = (slice(None),) * (len(shape) - len(index) + 1)
        index = (*index[:before], *rest, *index[before + 1 :])
    try:
        index += (slice(None),) * (len(shape) - len(index))
        return [range(n)[i] for n, i in zip(shape, index, strict=True)]  # type: ignore[index]
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"at={at!r} is no part of a target of shape {shape}. Give an integer in range or a "
            "slice for each of its first dims. To add rows at the end, use `append_dim`."
        ) from error
