"""The alignment checker, and the validator that sweeps the rules."""

import importlib
from typing import Any

from jshard.array.validate import validate_aligned_sharding

__all__ = ["sweep", "sweep_programs", "validate_aligned_sharding"]


def __getattr__(name: str) -> Any:
    # The rules import the checker, and the sweep imports the rules.
    if name == "sweep":
        return importlib.import_module("jshard.validation.sweeping").sweep
    if name == "sweep_programs":
        return importlib.import_module("jshard.validation.programs.running").sweep_programs
    raise AttributeError(f"module 'jshard.validation' has no attribute {name!r}")
