"""jshard's own kernels. Each takes ``ShardArray``s, tracers in `jshard.jit`, or plain arrays."""

from jshard.ops.cross import cross
from jshard.ops.neighborhood import na1d, na2d, na3d

__all__ = ["cross", "na1d", "na2d", "na3d"]
