"""Splits a graph into parts with few edges between them. It runs on the host, with NumPy."""

from jshard.graph.partitioning import GraphPartition, partition

__all__ = ["GraphPartition", "partition"]
