"""Loads the terrain example's heights."""

import numpy as np

_SAMPLES = {
    "topobathy": ("topobathy.npz", "topo"),
    "elevation": ("jacksboro_fault_dem.npz", "elevation"),
}
_SMALLEST_SIDE = 8


def load_heights(source: str) -> np.ndarray:
    """The 2-D heights of one of matplotlib's samples, north up, or of a ``.npy`` file."""
    if source in _SAMPLES:
        from matplotlib import cbook

        file, name = _SAMPLES[source]
        with np.load(cbook.get_sample_data(file, asfileobj=False)) as sample:
            heights = sample[name].astype(np.float64)
        return heights[::-1] if source == "topobathy" else heights
    try:
        with open(source, "rb") as stream:
            heights = np.lib.format.read_array(stream)
    except OSError as error:
        raise ValueError(
            f"Cannot read {source!r}: {error.strerror}. Give {', '.join(map(repr, _SAMPLES))} or "
            "the path of a .npy file."
        ) from error
    except ValueError as error:
        raise ValueError(
            f"{source!r} is not a .npy file of numbers ({error}). Write one with numpy.save."
        ) from error
    return _checked(heights, source)


def _checked(heights: np.ndarray, source: str) -> np.ndarray:
    if heights.dtype.kind not in "iuf":
        raise ValueError(f"{source!r} holds {heights.dtype}. Give integer or float heights.")
    if heights.ndim != 2 or min(heights.shape) < _SMALLEST_SIDE:
        raise ValueError(
            f"{source!r} has shape {heights.shape}. Give a 2-D grid of heights, at least "
            f"{_SMALLEST_SIDE} cells a side."
        )
    if len(holes := np.argwhere(~np.isfinite(heights))):
        raise ValueError(
            f"{source!r} has NaN or infinity in {len(holes)} of its cells, first at "
            f"{tuple(holes[0].tolist())}. Fill or crop them."
        )
    if heights.min() == heights.max():
        raise ValueError(f"{source!r} is {heights.min()} everywhere. Give terrain with relief.")
    return heights.astype(np.float64)
