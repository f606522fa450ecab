"""Draws the terrain example's survey and result, with the shard boundaries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import cm, colors, patheffects

from jshard.examples import common

_SEA = ["#0b2c55", "#1c5a96", "#5a9fcf", "#b5dcef"]
_LAND = ["#3d7d4e", "#8fb36a", "#dcd08f", "#b98b5a", "#8a6650", "#fafafa"]
_INK = "#c2185b"


def _palette(heights: np.ndarray) -> cm.ScalarMappable:
    """Blues below 0, if there is both sea and land, and earth colors above."""
    low, high = np.nanmin(heights), np.nanmax(heights)
    sea, land = (colors.LinearSegmentedColormap.from_list("", c) for c in (_SEA, _LAND))
    if not low < 0 < high:
        return cm.ScalarMappable(colors.Normalize(low, high), land)
    steps = np.linspace(0, 1, 128)
    both = colors.ListedColormap(np.concatenate([sea(steps), land(steps)]))
    return cm.ScalarMappable(colors.TwoSlopeNorm(0, low, high), both)


def _draw_boundaries(ax: Any, sizes: Sequence[int], labelled: bool) -> None:
    edges = np.cumsum([0, *sizes]) - 0.5
    outline = [patheffects.withStroke(linewidth=2, foreground="white", alpha=0.55)]
    for edge in edges[1:-1]:
        ax.axhline(edge, color=_INK, linewidth=0.7, path_effects=outline)
    if labelled:
        held = np.flatnonzero(sizes)[:: -(-len(sizes) // 16)]
        labels = [f"device {i}: {sizes[i]} rows" for i in held.tolist()]
        ax.set_yticks((edges[held] + edges[held + 1]) / 2, labels, color=_INK, fontsize=9)
        ax.tick_params(length=0)


def draw(
    heights: np.ndarray, rebuilt: np.ndarray, cells: np.ndarray, sizes: Sequence[int], path: str
) -> None:
    """Saves the surveyed ``cells`` (flat indices), the ``rebuilt`` heights and the true ones."""
    rows, columns = heights.shape
    shape = np.clip(rows / columns, 0.4, 1.6)
    figure = common.new_figure(14, 3.85 * shape + 0.55)
    survey, *maps = axes = figure.subplots(1, 3)
    palette = _palette(heights)
    y, x = np.divmod(cells, columns)
    survey.scatter(x, y, 1.5e5 * shape / heights.size, palette.to_rgba(heights[y, x]), linewidths=0)
    survey.set(facecolor="#f4f1ea", xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))

    sun = colors.LightSource(azdeg=315, altdeg=50)
    exaggeration = 0.6 / np.nanmean(np.hypot(*np.gradient(heights)))
    holes = np.isnan(heights)
    for ax, field in zip(maps, (rebuilt, np.where(holes, rebuilt, heights))):
        lit = sun.shade_rgb(palette.to_rgba(field)[..., :3], field, 0.8, "soft", exaggeration)
        ax.imshow(np.where(holes[..., None], 1, lit), interpolation="bicubic", aspect="auto")
    titles = f"{len(cells):,} survey points", "Rebuilt by the model", "True terrain"
    for ax, title in zip(axes, titles):
        ax.set(title=title, xticks=[], yticks=[], box_aspect=shape)
        ax.spines[:].set_visible(False)
    for ax in axes[:2]:
        _draw_boundaries(ax, sizes, labelled=ax is survey)
    bar = figure.colorbar(palette, cax=axes[2].inset_axes((1.025, 0, 0.035, 1)), label="height")
    bar.ax.spines[:].set_visible(False)
    figure.savefig(path, format="png")
