"""Draws shards in plain ASCII: ``#`` for true rows, ``.`` for padding, ``?`` for either."""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence

from jshard.drawing.shards import Comparison, Drawing, comparisons, filled, owner, size_label

_BAR, _GRID_WIDTH, _GRID_HEIGHT, _RULER = 32, 64, 12, 64
_MOST_BARS, _MOST_CELLS = 16, 4


def draw(splits: Sequence[Drawing]) -> str:
    """Each array's shards, then where their boundaries differ."""
    parts = [*map(_array, splits), *map(_comparison, comparisons(splits))]
    return "\n\n".join("\n".join(line.rstrip() for line in part) for part in parts)


def _array(split: Drawing) -> Iterator[str]:
    yield split.title
    views = split.views(_MOST_CELLS)
    for dims in views:
        if len(views) > 1:
            yield f"  dim {dims[0]}"
        yield from (f"  {line}" for line in (_bars if len(dims) == 1 else _grid)(split, dims))
    if views:
        yield f"  {split.padding}"


def _cells(capacity: int, room: int) -> int:
    """A whole number of cells a row where there is room, so that small arrays are drawn exactly."""
    return capacity * (room // capacity) or room


def _bars(split: Drawing, dims: Sequence[int]) -> Iterator[str]:
    (dim,) = dims
    p = split.layout.sharded[dim]
    hidden = range(_MOST_BARS - 4, p.shards - 3) if p.shards > _MOST_BARS else range(0)
    names = {i: split.devices({dim: i}) for i in range(p.shards) if i not in hidden}
    cells, width = _cells(p.capacity, _BAR), max(map(len, names.values()))
    for i, name in names.items():
        if hidden and i == hidden.stop:
            yield f"... {len(hidden)} more shards"
        bar = ("#?"[p.is_dynamic] * filled(p, i, cells)).ljust(cells, ".")
        size = size_label([p], [i]).rjust(len(str(p.capacity)))
        rows = "" if p.is_dynamic else "[{}:{}]".format(*p.intervals[i])
        yield f"{name:<{width}}  {bar}  {size}  {rows}"


def _grid(split: Drawing, dims: Sequence[int]) -> Iterator[str]:
    down, across = partitions = [split.layout.sharded[d] for d in dims]
    height = min(down.capacity + 1, max(_GRID_HEIGHT // down.shards, 3))
    height = _cells(down.capacity, height)
    width = _cells(across.capacity, min(_GRID_WIDTH // across.shards, _BAR * 3 // 4))
    mark = "#?"[down.is_dynamic or across.is_dynamic]
    rows = []
    for i in range(down.shards):
        places = [(i, j) for j in range(across.shards)]
        rows.append(
            [f"{split.devices(dict(zip(dims, at)))}  {size_label(partitions, at)}" for at in places]
        )
        for line in range(height):
            true = line < filled(down, i, height)
            rows.append(
                [(mark * filled(across, j, width) * true).ljust(width, ".") for _, j in places]
            )
    column = max(len(cell) for row in rows for cell in row)
    return ("  ".join(cell.ljust(column) for cell in row) for row in rows)


def _comparison(comparison: Comparison) -> Iterator[str]:
    labels, partitions, differing, verdict = comparison
    if not comparison.drawable:
        yield f"{' and '.join(labels)}: {verdict}"
        return
    length, margin = max(p.length for p in partitions), max(map(len, labels))
    cells, digits = _cells(length, _RULER), string.digits + string.ascii_lowercase
    rows = [cell * length // cells for cell in range(cells)]
    for label, p in zip(labels, partitions):
        owners = (digits[owner(p, row) % len(digits)] for row in rows if row < p.length)
        yield f"{label:<{margin}}  {''.join(owners)}"
    if differing:
        spans = [(row, max(row + 1, end)) for row, end in zip(rows, [*rows[1:], length])]
        marks = (" ^"[any(lo < b and a < hi for lo, hi in differing)] for a, b in spans)
        yield f"{'':<{margin}}  {''.join(marks)}"
    yield verdict
