"""The rules of the kernels in `jshard.ops`."""
