"""jshard's own kernels. Each takes a `ShardArray`, a tracer in `jshard.jit`, or a plain array.

For points that are split as (5, 0, 9, 3), ``knn(points, points, 4)`` gives each point's four
nearest neighbours, split in the same way.

A kernel checks its arguments at logical shapes and then binds a primitive, which `primitive.py`
makes. The rules in `jshard.rules.kernels` run those primitives on each device's blocks.
"""

from jshard.ops.attention import attention
from jshard.ops.cross import cross
from jshard.ops.curve import reorder, restore_order
from jshard.ops.geometry import farthest_points, signed_distance
from jshard.ops.indexing import scatter_add, scatter_max, scatter_min, scatter_update, take
from jshard.ops.neighborhood import na1d, na2d, na3d
from jshard.ops.resize import resize
from jshard.ops.search import knn, radius_search

__all__ = [
    "attention",
    "cross",
    "farthest_points",
    "knn",
    "na1d",
    "na2d",
    "na3d",
    "radius_search",
    "reorder",
    "resize",
    "restore_order",
    "scatter_add",
    "scatter_max",
    "scatter_min",
    "scatter_update",
    "signed_distance",
    "take",
]
