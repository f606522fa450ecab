"""The samples of every rule and kernel, a module for each family."""

from jshard.validation.sample import Sample
from jshard.validation.samples import (
    control,
    custom,
    indexing,
    kernels,
    pointwise,
    reductions,
    shapes,
    whole,
    windows,
)

# The slowest come first, so that no core idles at the end of a sweep.
FAMILIES = {
    "Kernels": kernels.SAMPLES,
    "Indexing by arrays": indexing.SAMPLES,
    "Windows": windows.SAMPLES,
    "Sorts, FFTs and linear algebra": whole.SAMPLES,
    "Reductions, products and scans": reductions.SAMPLES,
    "Shapes, slices and joins": shapes.SAMPLES,
    "Calls, loops and layouts": control.SAMPLES,
    "Pointwise": pointwise.SAMPLES,
}


def all_samples() -> list[Sample]:
    """Those of jshard's own rules, then those given to `jshard.register_rule`."""
    return [sample for family in FAMILIES.values() for sample in family] + custom.samples()
