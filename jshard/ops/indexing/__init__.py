"""Indexes by arrays, for `take`, the scatters, and JAX's own gather and scatter.

For ``x[i]``, `access` describes which dims are indexed, and `points` turns a device's block of
``i`` into coordinates. One of `ring`, `routed` and `on_demand` then reaches the rows of other
devices. `jshard.rules.indexing` chooses among those three.
"""

from jshard.ops.indexing.api import scatter_add, scatter_max, scatter_min, scatter_update, take

__all__ = ["scatter_add", "scatter_max", "scatter_min", "scatter_update", "take"]
