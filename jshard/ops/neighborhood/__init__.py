"""Neighborhood attention: NATTEN's windows, tiled, with only the halo exchanged."""

from jshard.ops.neighborhood.functions import na1d, na2d, na3d

__all__ = ["na1d", "na2d", "na3d"]
