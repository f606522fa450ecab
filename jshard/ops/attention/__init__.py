"""Global attention: a ring of key blocks, each met tile by tile with an online softmax."""

from jshard.ops.attention.api import attention

__all__ = ["attention"]
