"""Rewrites a program at logical shapes into one on padded arrays: trace, plan, evaluate."""

from jshard.array import dispatch
from jshard.transform import interception
from jshard.transform.jit import jit

__all__ = ["jit"]

dispatch.install(interception)
