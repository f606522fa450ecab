"""The ways into other people's fused kernels: Pallas on TPUs, and cuDNN and tokamax on GPUs.

Pallas and tokamax are slow to import, so their modules load only when they are asked for.
"""

from jshard.ops.fused.entry import Implementation, check_dtype, check_implementation, enter

__all__ = ["Implementation", "check_dtype", "check_implementation", "enter"]
