"""Measures the distances from points to a surface, and takes samples of a cloud.

``signed_distance(points, vertices, faces)`` is negative for the points inside a surface, and
``farthest_points(points, 8)`` gives the indices of 8 points that lie far apart.
"""

from jshard.ops.geometry.sampling import farthest_points
from jshard.ops.geometry.surface import signed_distance

__all__ = ["farthest_points", "signed_distance"]
