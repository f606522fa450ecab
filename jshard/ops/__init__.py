"""jshard's own kernels. Each takes a `ShardArray`, a tracer in `jshard.jit`, or a plain array."""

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
