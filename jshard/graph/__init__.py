"""Splits a graph or a sparse matrix over devices. It runs on the host, with NumPy."""

from jshard.graph.partitioning import GraphPartition, partition
from jshard.graph.sparse import shard_matrix

__all__ = ["GraphPartition", "partition", "shard_matrix"]
