"""An unpartitioned graph in the trainer's own process: memory-mapped on a CPU, or copied to a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphsage_dist.graph.adjacency import Adjacency
from graphsage_dist.sampling.batch import LazyGather
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.requests import InputsRequest, ShardRequest
from graphsage_dist.sampling.rng import compute_sample_index, hash_random
from graphsage_dist.sampling.shard import PairTable, Shard
from graphsage_dist.utils.device import match_numba_thread_count
from graphsage_dist.utils.tensors import to_tensor


class LocalGraph:
    """A `GraphBackend` with one shard, which holds the whole graph on `device`."""

    partition_count = 1

    def __init__(self, files: GraphFiles, device: str | torch.device = "cpu") -> None:
        self.files = files
        self.device = torch.device(device)
        self.shard = Shard(files) if self.device.type == "cpu" else DeviceShard(files, self.device)
        self.input_tables = {key: to_tensor(table).to(self.device) for key, table in self.shard.input_tables.items()}

    def execute_requests(self, requests: Sequence[ShardRequest]) -> list[Any]:
        """Return one response for each request: a `LazyGather` for an `InputsRequest`, and a tensor for any other."""
        if self.device.type == "cpu":
            match_numba_thread_count()
        return [self._handle_request(request) for request in requests]

    def get_resource_usage(self) -> dict[str, Any]:
        """Return no statistics, because nothing is transferred."""
        return {}

    def _handle_request(self, request: ShardRequest) -> Any:
        if isinstance(request, InputsRequest):
            return LazyGather(self.input_tables[request.table_key], request.rows)
        if self.device.type == "cpu":
            return torch.from_numpy(self.shard.handle_request(convert_to_numpy(request)))
        return self.shard.handle_request(request)


def convert_to_numpy(request: ShardRequest) -> ShardRequest:
    """Return `request` with each CPU tensor replaced by a NumPy view of it."""
    fields: list[Any] = [field.numpy() if isinstance(field, Tensor) else field for field in request]
    return type(request)(*fields)


class DeviceShard(Shard):
    """A shard on a GPU. Tensor operations replace the Numba kernels, and give the same results."""

    def __init__(self, files: GraphFiles, device: torch.device) -> None:
        super().__init__(files)
        host_adjacency = [Adjacency(*map(to_tensor, arrays)) for arrays in self.adjacency]
        self.max_degrees = [int(adjacency.degrees.numpy().max(initial=0)) for adjacency in host_adjacency]
        self.adjacency = [adjacency.to(device) for adjacency in host_adjacency]
        self.pair_tables = {
            key: PairTable(0, to_tensor(table.pairs).to(device)) for key, table in self.pair_tables.items()
        }

    def sample_neighbors(self, relation_index: int, nodes: Tensor, random_key: int | Tensor, fanout: int) -> Tensor:
        """Return (nodes, fanout) neighbors, sampled without replacement and padded with -1."""
        _, neighbors = self.adjacency[relation_index]
        starts, degrees = self.get_starts_and_degrees(relation_index, nodes)
        if not len(neighbors):
            return neighbors.new_full((len(nodes), fanout), -1)
        slots = torch.arange(fanout, device=nodes.device)
        degrees = degrees[:, None]
        random_bits = hash_random(random_key, nodes)[:, None]
        indices = starts[:, None] + compute_sample_index(random_bits, slots, degrees.clamp(min=fanout), fanout)
        return neighbors[indices.clamp(max=len(neighbors) - 1)].masked_fill(slots >= degrees, -1)

    def compute_adjacency_mask(self, relation_index: int, nodes: Tensor, candidates: Tensor) -> Tensor:
        """Return a (nodes, candidates) boolean mask of the candidates that are each node's neighbors."""
        adjacency = Adjacency(*self.adjacency[relation_index])
        return adjacency.has_edges(nodes[:, None], candidates, self.max_degrees[relation_index])
