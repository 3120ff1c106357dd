"""Adjacency lists in compressed sparse row (CSR) form, with edge lookup and aggregation over neighbors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOR_CHUNK_SIZE = {"cpu": 1 << 15, "cuda": 1 << 10}  # neighbors of one node that are summed at a time


class Adjacency(NamedTuple):
    """The neighbors of each node under one relation. Those of node `i` are `neighbors[offsets[i] : offsets[i + 1]]`."""

    offsets: Tensor  # (nodes + 1,) int64, starting at 0
    neighbors: Tensor  # (edges,) int32 node indices, ascending within each node's list

    @property
    def degrees(self) -> Tensor:
        """The number of neighbors of each node."""
        return self.offsets.diff()

    def slice_nodes(self, rows: slice) -> "Adjacency":
        """Return the lists of the contiguous range of nodes `rows`. The neighbors keep their indices."""
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Adjacency(offsets - offsets[0], self.neighbors[int(offsets[0]) : int(offsets[-1])])

    def to(self, device: torch.device) -> "Adjacency":
        """Return the same lists on `device`."""
        return Adjacency(self.offsets.to(device), self.neighbors.to(device))

    def has_edges(self, nodes: Tensor, candidates: Tensor, max_degree: int | None = None) -> Tensor:
        """Return a boolean mask of the `candidates` that are neighbors of their `nodes`. The two tensors broadcast.

        All binary searches advance together. If `max_degree` bounds the degrees, the number of iterations does not
        depend on the data, so no value has to be read back from a GPU.
        """
        low = self.offsets[nodes]
        high = self.offsets[nodes + 1]
        if max_degree is None:
            max_degree = int((high - low).max()) if len(nodes) else 0
        shape = torch.broadcast_shapes(nodes.shape, candidates.shape)
        is_neighbor = torch.zeros(shape, dtype=torch.bool, device=low.device)
        for _ in range(max_degree.bit_length()):
            middle = (low + high) >> 1
            middle_neighbors = self.neighbors[middle.clamp(max=len(self.neighbors) - 1)]
            is_neighbor |= (middle_neighbors == candidates) & (low < high)
            is_below = middle_neighbors < candidates
            low = torch.where(is_below, middle + 1, low)
            high = torch.where(is_below, high, middle)
        return is_neighbor

    def sum_neighbors(self, table: Tensor) -> Tensor:
        """Return (nodes, width): for each node, the sum of its neighbors' rows in `table`.

        A high-degree node is summed in chunks, and then over its chunks. That keeps the rounding error small and a
        GPU's threads evenly loaded. Unlike a scatter-add, it is also deterministic.
        """
        chunk_size = NEIGHBOR_CHUNK_SIZE[table.device.type]
        if len(self.neighbors) <= chunk_size or self.degrees.max() <= chunk_size:
            return F.embedding_bag(self.neighbors, table, self.offsets[:-1].int(), mode="sum")
        chunk_counts = (self.degrees + chunk_size - 1) // chunk_size
        first_chunks = chunk_counts.cumsum(0) - chunk_counts
        chunk_nodes = torch.repeat_interleave(chunk_counts)
        chunk_indices = torch.arange(len(chunk_nodes), device=table.device)
        chunk_starts = self.offsets[chunk_nodes] + (chunk_indices - first_chunks[chunk_nodes]) * chunk_size
        chunk_sums = F.embedding_bag(self.neighbors, table, chunk_starts.int(), mode="sum")
        return F.embedding_bag(chunk_indices, chunk_sums, first_chunks, mode="sum")

    def average_neighbors(self, table: Tensor) -> Tensor:
        """Return (nodes, width): for each node, the mean of its neighbors' rows in `table`, or zeros if it has none."""
        return self.sum_neighbors(table).div_(self.degrees.clamp(min=1)[:, None].to(table.dtype))
