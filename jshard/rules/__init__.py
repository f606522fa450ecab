"""A rule for each family of primitives: the layout of its results, and how to compute them."""

import importlib
import pkgutil

from jshard.rules.op import RULES

__all__ = ["RULES"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
