"""Saves pytrees at logical shapes, and restores them onto any boundaries, mesh and hosts."""

from jshard.checkpoint.functions import restore, save
from jshard.checkpoint.handler import Handler, Restore, Save

__all__ = ["Handler", "Restore", "Save", "restore", "save"]
