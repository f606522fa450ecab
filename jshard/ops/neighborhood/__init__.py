"""Neighborhood attention, in which each query sees a window of keys and only a halo moves.

A call such as ``na2d(q, k, v, kernel_size=7)`` goes through these modules in turn:

- `functions` checks it, with the windows of `window`, and binds one primitive.
- `sharded` fetches the halo, and enters each device's blocks.
- `local` loops over the tiles that `tiling` cuts, and `tile` does their arithmetic.
"""

from jshard.ops.neighborhood.functions import na1d, na2d, na3d

__all__ = ["na1d", "na2d", "na3d"]
