"""A graph that is partitioned over Ray actors. Each holds one shard: a contiguous range of every array's rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from graphsage_dist.graph.schema import list_relation_indices
from graphsage_dist.sampling.batch import LazyGather
from graphsage_dist.sampling.files import GraphFiles, read_rows
from graphsage_dist.sampling.local import convert_to_numpy
from graphsage_dist.sampling.requests import InputsRequest, PairsRequest, RecentEventsRequest, ShardRequest, TableKey
from graphsage_dist.sampling.shard import ShardActor, get_owned_rows
from graphsage_dist.utils.device import CPU
from graphsage_dist.utils.tensors import to_tensor

MAX_HUB_FRACTION = 0.02  # of all nodes
MAX_HUB_COUNT = 50_000


class HubInputs(NamedTuple):
    """The hubs' rows of one input table. Hubs are the nodes of highest degree, whose inputs every trainer caches."""

    nodes: np.ndarray  # (hubs,) ascending node indices
    inputs: np.ndarray  # (hubs, table width)


def read_hub_inputs(files: GraphFiles) -> dict[TableKey, HubInputs]:
    """Select the hubs, and return their rows of each input table. `files` must be on a local disk."""
    degrees_by_type = []
    for node_type_index, node_count in enumerate(files.node_counts):
        degrees = np.zeros(node_count)
        for relation_index in list_relation_indices(files.relations, node_type_index):
            degrees += np.diff(read_rows(files.topology_directory, "offsets", relation_index))
        degrees_by_type.append(degrees)
    hub_fraction = min(MAX_HUB_FRACTION, MAX_HUB_COUNT / sum(files.node_counts))
    degree_threshold = np.quantile(np.concatenate(degrees_by_type), 1 - hub_fraction)
    hubs_by_type = [np.flatnonzero(degrees > degree_threshold) for degrees in degrees_by_type]
    hub_cache = {}
    for table_name, node_type_index in files.table_keys:
        hubs = hubs_by_type[node_type_index]
        table = read_rows(files.inputs_directory, table_name, node_type_index)
        hub_cache[table_name, node_type_index] = HubInputs(hubs, table[hubs])
    return hub_cache


class PartitionedGraph:
    """A `GraphBackend` that deduplicates the requested rows, and fetches them with one remote call for each shard.

    The constructor starts the actors. Each trainer then holds a copy, whose `traffic` counts that trainer's bytes.
    """

    device = CPU

    def __init__(
        self,
        files: GraphFiles,
        partition_count: int,
        hub_cache: dict[TableKey, HubInputs],
        placement_group: PlacementGroup | None = None,
    ) -> None:
        self.files = files
        self.partition_count = partition_count
        self.hub_cache = hub_cache
        self.actors: list[Any] = []
        for partition in range(partition_count):
            strategy = PlacementGroupSchedulingStrategy(placement_group, partition) if placement_group else None
            actor_class = ray.remote(ShardActor).options(num_cpus=1, scheduling_strategy=strategy)
            self.actors.append(actor_class.remote(files, partition, partition_count))
        self.traffic: Counter[str] = Counter()

    def execute_requests(self, requests: Sequence[ShardRequest]) -> list[Any]:
        """Return one response for each request: a `LazyGather` for an `InputsRequest`, and a tensor for any other."""
        # Requests for the same input table are merged, so that a row is transferred only once.
        index_groups: dict[TableKey | int, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            group_key = request.table_key if isinstance(request, InputsRequest) else index
            index_groups[group_key].append(index)
        groups = [_RequestGroup(self, [requests[index] for index in indices]) for indices in index_groups.values()]

        calls = [
            actor.execute_requests.remote([group.shard_requests[partition] for group in groups])
            for partition, actor in enumerate(self.actors)
        ]
        responses_by_group = zip(*ray.get(calls), strict=True)

        responses: dict[int, Any] = {}
        for indices, group, shard_responses in zip(index_groups.values(), groups, responses_by_group, strict=True):
            self.traffic["moved_bytes"] += sum(request.rows.nbytes for request in group.shard_requests)
            self.traffic["moved_bytes"] += sum(response.nbytes for response in shard_responses)
            self.traffic["cached_bytes"] += sum(inputs.nbytes for inputs in group.cached_inputs)
            responses.update(zip(indices, group.merge_responses(shard_responses), strict=True))
        return [responses[index] for index in range(len(requests))]

    def get_resource_usage(self) -> dict[str, Any]:
        """Return the bytes that were transferred and that were read from the cache, and each shard's memory use."""
        return {**self.traffic, "shards": ray.get([actor.get_resource_usage.remote() for actor in self.actors])}

    def close(self) -> None:
        """Stop the actors."""
        for actor in self.actors:
            ray.kill(actor)

    def get_partition_boundaries(self, request: ShardRequest) -> list[int]:
        """Return, for each partition except partition 0, the smallest value of `request.rows` that it owns."""
        if isinstance(request, PairsRequest):
            row_count = self.files.pair_counts[request.pair_set][request.relation_index]
        elif isinstance(request, InputsRequest):
            _, node_type_index = request.table_key
            row_count = self.files.node_counts[node_type_index]
        else:
            row_count = self.files.node_counts[self.files.relations[request.relation_index].center_type]
        boundaries = [
            get_owned_rows(row_count, partition, self.partition_count).start
            for partition in range(1, self.partition_count)
        ]
        if isinstance(request, RecentEventsRequest):  # each of its `rows` has the node index in the upper 32 bits
            return [boundary << 32 for boundary in boundaries]
        return boundaries


class _RequestGroup:
    """Requests that differ only in `rows`, deduplicated and split into one request for each shard."""

    def __init__(self, graph: PartitionedGraph, requests: list[ShardRequest]) -> None:
        self.requests = requests
        self.cached_inputs: list[np.ndarray] = []
        template = requests[0]
        all_rows = np.concatenate([request.rows.numpy() for request in requests])
        # `response_indices` maps each requested row to its row in the merged response.
        rows, self.response_indices = np.unique(all_rows, return_inverse=True)
        if isinstance(template, InputsRequest):
            rows = self._read_cached_inputs(rows, *graph.hub_cache[template.table_key])
        rows_by_shard = np.split(rows, rows.searchsorted(graph.get_partition_boundaries(template)))
        template = convert_to_numpy(template)  # Ray transfers NumPy arrays without pickling them
        self.shard_requests = [template._replace(rows=shard_rows) for shard_rows in rows_by_shard]

    def merge_responses(self, shard_responses: Sequence[np.ndarray]) -> list[Any]:
        """Return one response for each of `requests`, given one response from each shard."""
        merged = to_tensor(np.concatenate([*shard_responses, *self.cached_inputs]))
        indices = torch.from_numpy(self.response_indices)
        if not isinstance(self.requests[0], InputsRequest):
            return [merged.index_select(0, indices)]
        row_counts = [len(request.rows) for request in self.requests]
        return [LazyGather(merged, request_indices) for request_indices in indices.split(row_counts)]

    def _read_cached_inputs(self, nodes: np.ndarray, hub_nodes: np.ndarray, hub_table: np.ndarray) -> np.ndarray:
        """Read the hubs among the sorted `nodes` from the cache, and return the other nodes.

        The cached rows follow the shards' rows in the merged response, so `response_indices` is remapped.
        """
        hub_indices = nodes.searchsorted(hub_nodes)
        cache_hits = np.flatnonzero(np.append(nodes, -1)[hub_indices] == hub_nodes)
        uncached_indices = np.delete(np.arange(len(nodes)), hub_indices[cache_hits])
        merged_indices = np.empty(len(nodes), np.int64)
        merged_indices[np.r_[uncached_indices, hub_indices[cache_hits]]] = np.arange(len(nodes))
        self.response_indices = merged_indices[self.response_indices]
        self.cached_inputs = [hub_table.take(cache_hits, axis=0)]
        return nodes[uncached_indices]
