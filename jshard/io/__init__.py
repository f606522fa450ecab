"""Reads arrays from files onto a mesh and writes them back, each process its own rows."""

from jshard.io.reading import from_shards, shard
from jshard.io.writing import write

__all__ = ["from_shards", "shard", "write"]
