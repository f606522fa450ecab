"""Saves pytrees at logical shapes, and restores them onto any boundaries, mesh and hosts."""

try:
    from jshard.checkpoint.functions import restore, save
    from jshard.checkpoint.handler import Handler, Restore, Save
except ModuleNotFoundError as error:
    error.add_note("jshard.checkpoint needs Orbax. Install jshard with its `checkpoint` extra.")
    raise

__all__ = ["Handler", "Restore", "Save", "restore", "save"]
