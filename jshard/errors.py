"""The errors and warnings that jshard raises."""


class ShardAlignmentError(ValueError):
    """Operands that must be split at the same boundaries are not."""


class AlignmentAssertionError(ShardAlignmentError, AssertionError):
    """What `jshard.testing.assert_aligned` raises, so that a test fails and does not err."""


class GatherWarning(UserWarning):
    """A program puts a sharded dim whole on every device, under ``on_gather="warn"``."""


class GatherError(RuntimeError):
    """A program would put a sharded dim whole on every device, under ``on_gather="raise"``."""


class WrongRuleError(ValueError):
    """A primitive does not behave as the factors given to `jshard.register_rule` say."""


class RunTimeSizeError(ValueError, TypeError):
    """Something needs, while tracing, a length that is known only at run time."""
