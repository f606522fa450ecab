"""Orders points along a Hilbert curve."""

from __future__ import annotations

import numpy as np

_MOST_BITS = 20
_MOST_DIMS = 16
# The many passes over a chunk of this many points stay in the cache.
_CHUNK = 1 << 15


def curve_order(positions: np.ndarray) -> np.ndarray:
    """The order in which the curve through their bounding cube visits ``[points, dims]``."""
    if not len(positions):
        return np.arange(0)
    columns = np.array(positions.T, np.float64, order="C")
    columns -= columns.min(1, keepdims=True)
    extents = columns.max(1)
    # The curve leaves and re-enters a plane, so flat dims are dropped.
    widest = np.argsort(-extents, kind="stable")[: np.clip(np.sum(extents > 0), 1, _MOST_DIMS)]
    bits = min(64 // len(widest), _MOST_BITS)
    cells = (columns[widest] / (extents.max() or 1) * (2**bits - 1)).astype(np.uint32)
    chunks = np.split(cells, range(_CHUNK, len(positions), _CHUNK), axis=1)
    return np.argsort(np.concatenate([_steps(chunk, bits) for chunk in chunks]), kind="stable")


def _steps(cells: np.ndarray, bits: int) -> np.ndarray:
    """How far along the curve each of the ``[dims, points]`` cells lies, by Skilling's method."""
    cells = cells.copy()
    first = cells[0]
    for level in range(bits - 1, 0, -1):
        below = np.uint32((1 << level) - 1)
        for row in cells:
            reflect = (row >> level & 1) * below
            swap = (first ^ row) & (below ^ reflect)
            first ^= reflect | swap
            row ^= swap
    steps = np.zeros(cells.shape[1], np.uint64)
    for level in reversed(range(bits)):
        for row in cells:
            steps = steps << 1 | row >> level & 1
    for shift in (1, 2, 4, 8, 16, 32):  # From Gray code to binary.
        steps ^= steps >> shift
    return steps
