"""Orders points along a Hilbert curve."""

from __future__ import annotations

import numpy as np

from jshard.ops.curve import from_gray_code, turn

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
    """How far along the curve each of the ``[dims, points]`` cells lies."""
    columns, code = list(cells), np.zeros(cells.shape[1], np.uint64)
    for level in reversed(range(bits)):
        columns, code = turn(columns, code, np.uint32(level))
    return from_gray_code(code)
