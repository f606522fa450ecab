"""Distances from points to a surface, and samples of a cloud."""

from jshard.ops.geometry.sampling import farthest_points
from jshard.ops.geometry.surface import signed_distance

__all__ = ["farthest_points", "signed_distance"]
