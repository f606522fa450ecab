"""Indexing by arrays: the kernels behind `take`, the scatters, and JAX's own gather and scatter."""

from jshard.ops.indexing.api import scatter_add, scatter_max, scatter_min, scatter_update, take

__all__ = ["scatter_add", "scatter_max", "scatter_min", "scatter_update", "take"]
