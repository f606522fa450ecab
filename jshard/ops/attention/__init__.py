"""Global attention, in which blocks of keys go round a ring and meet the queries tile by tile.

A call such as ``attention(q, k, v, is_causal=True)`` goes through these modules in turn:

- `api` and `arguments` check it, and bind one primitive.
- `sharded` chooses between a halo and the ring, and enters each device's blocks.
- `passes` runs the forward or a derivative's pass over the blocks that `ring` brings.
- `blockwise` does one block's arithmetic, in the loops of `sweep`. The fused kernels of `tpu`,
  `cudnn` and `tokamax` can take its place.
"""

from jshard.ops.attention.api import attention

__all__ = ["attention"]
