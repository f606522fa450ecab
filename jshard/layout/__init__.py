"""Where the rows of an array live: metadata and interval arithmetic, with no arrays."""

from jshard.layout.compound import Compound
from jshard.layout.layout import Layout
from jshard.layout.partition import DimLayout, Dynamic, Partition, balanced_sizes

__all__ = ["Compound", "DimLayout", "Dynamic", "Layout", "Partition", "balanced_sizes"]
