"""Reads arrays from files onto a mesh and writes them back, each process its own rows."""

from jshard.array.construct import from_shards, shard
from jshard.array.writing import write

__all__ = ["from_shards", "shard", "write"]
