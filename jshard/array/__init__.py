"""``ShardArray``, and getting data in and out of it."""

from jshard.array.shard_array import ShardArray

__all__ = ["ShardArray"]
