"""The alignment checker, and the validator that sweeps the rules."""

from jshard.validation.alignment import validate_aligned_sharding

__all__ = ["validate_aligned_sharding"]
