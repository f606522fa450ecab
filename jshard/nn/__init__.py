"""What flax models need: a `jit` that keeps in-place updates, and attention layers."""

from jshard.nn.neighborhood import NeighborhoodAttention

__all__ = ["NeighborhoodAttention"]
