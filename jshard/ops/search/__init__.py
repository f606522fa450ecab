"""Nearest-neighbour search between point clouds."""

from jshard.ops.search.functions import knn, radius_search

__all__ = ["knn", "radius_search"]
