"""Saves pytrees at logical shapes, and restores them onto any boundaries, mesh and hosts."""

from jshard.checkpoint.functions import restore, save

__all__ = ["restore", "save"]
