"""The former home of `jshard.layout.compound`, until its last users have moved."""

from typing import Any

from jshard.layout import compound
from jshard.layout.compound import Compound as Merged
from jshard.layout.compound import merge

Joined: Any = compound.Joined

__all__ = ["Joined", "Merged", "merge"]
