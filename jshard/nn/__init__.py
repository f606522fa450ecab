"""What flax models need: a `jit` that keeps in-place updates, attention layers, and optax."""

from jshard.nn.attention import attention_fn
from jshard.nn.neighborhood import NeighborhoodAttention
from jshard.nn.optimizer import wrap_optimizer
from jshard.nn.stateful import jit

__all__ = ["NeighborhoodAttention", "attention_fn", "jit", "wrap_optimizer"]
