"""The alignment checker, and the validator that sweeps the rules."""

import importlib
from typing import Any

from jshard.array.validate import validate_aligned_sharding

__all__ = ["sweep", "sweep_programs", "validate_aligned_sharding"]


def __getattr__(name: str) -> Any:
    # The sweeps load chex and hundreds of samples, which a user of the checker does not need.
    if name == "sweep":
        return importlib.import_module("jshard.validation.sweeping").sweep
    if name == "sweep_programs":
        return importlib.import_module("jshard.validation.programs.running").sweep_programs
    raise AttributeError(f"module 'jshard.validation' has no attribute {name!r}")
