"""Splits a graph, a mesh or a sparse matrix over devices. It runs on the host, with NumPy."""

from jshard.graph.cells import CellPartition, partition_cells
from jshard.graph.partitioning import BipartitePartition, GraphPartition, partition
from jshard.graph.sparse import shard_matrix

__all__ = [
    "BipartitePartition",
    "CellPartition",
    "GraphPartition",
    "partition",
    "partition_cells",
    "shard_matrix",
]
