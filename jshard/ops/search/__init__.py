"""Searches for the nearest neighbours between point clouds.

A call such as ``knn(points, queries, 4)`` goes through these modules in turn:

- `functions` checks it, and `primitive` binds one equation and gives it a derivative.
- `blocks` chooses how each device searches.
- `exhaustive` compares all pairs, or `pruned` compares only those that a `tree` leaves in reach.
"""

from jshard.ops.search.functions import knn, radius_search

__all__ = ["knn", "radius_search"]
