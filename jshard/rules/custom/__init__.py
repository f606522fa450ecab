"""Rules that users state for their own primitives."""

from jshard.rules.custom.register import CLAIMS, register_rule

__all__ = ["CLAIMS", "register_rule"]
