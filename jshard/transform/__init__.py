"""Turns a program on logical shapes into one on padded arrays, and runs it.

A function arrives through `jit`, or JAX hands over its jaxpr through `interception`. Either way it
becomes a `program.Program`, which is planned, and then an `executable.Executable`, which is the
padded program under ``jax.jit``. The traced function sees 17 rows where XLA sees 4 blocks of 9:

>>> x = jshard.shard(np.ones(17), rows, sizes=(5, 0, 9, 3))
>>> traced = jshard.jit(lambda x: print(x.shape)).trace(x)
(17,)
>>> traced.jaxpr.in_avals[0].shape
(36,)
"""

from jshard.array import dispatch
from jshard.transform import interception
from jshard.transform.jit import jit

__all__ = ["jit"]

dispatch.install(interception)
