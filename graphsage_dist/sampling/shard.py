"""A shard: one partition of a training graph, which handles the requests for the rows that it owns.

It owns a contiguous range of each node type and of each set of (source, target) pairs. A relation is an edge type in
one direction. This module does not import torch, which would add 250 MB and some seconds to each actor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, assert_never

import numba
import numpy as np

from graphsage_dist.sampling.files import GraphFiles, read_rows
from graphsage_dist.sampling.kernels import find_recent_events, match_candidates, sample_adjacency_lists
from graphsage_dist.sampling.requests import (
    AdjacencyMaskRequest,
    Array,
    DegreesRequest,
    InputsRequest,
    NeighborsRequest,
    PairsRequest,
    RecentEventsRequest,
    ShardRequest,
    TableKey,
)
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.system import get_private_memory_bytes


def get_owned_rows(row_count: int, partition: int, partition_count: int) -> slice:
    """Return the rows that `partition` owns. Row i belongs to partition i · partition_count // row_count."""
    start = (row_count * partition + partition_count - 1) // partition_count
    stop = (row_count * (partition + 1) + partition_count - 1) // partition_count
    return slice(start, stop)


class PairTable(NamedTuple):
    """A shard's rows of one relation's pair set, which is a named array of node pairs such as the validation pairs."""

    first_row: int
    pairs: Array  # (rows, 2) source and target node indices


class Shard:
    """Memory-maps the graph's files if `partition_count` is 1, and otherwise reads its own rows into memory."""

    def __init__(self, files: GraphFiles, partition: int = 0, partition_count: int = 1) -> None:
        self.relations = files.relations
        self.fetched_bytes = 0

        def fetch_rows(directory: StorageDirectory, name: str, index: int, rows: slice) -> np.ndarray:
            array = read_rows(directory, name, index, rows if partition_count > 1 else None)
            self.fetched_bytes += array.nbytes
            return array

        self.node_ranges = [get_owned_rows(count, partition, partition_count) for count in files.node_counts]
        self.input_tables: dict[TableKey, Array] = {
            (name, node_type_index): fetch_rows(
                files.inputs_directory, name, node_type_index, self.node_ranges[node_type_index]
            )
            for name, node_type_index in files.table_keys
        }

        self.adjacency: list[tuple[Array, Array]] = []  # (offsets, neighbors) by relation index
        for relation_index, relation in enumerate(files.relations):
            nodes = self.node_ranges[relation.center_type]
            offsets = fetch_rows(
                files.topology_directory, "offsets", relation_index, slice(nodes.start, nodes.stop + 1)
            )
            neighbors = fetch_rows(
                files.topology_directory, "neighbours", relation_index, slice(int(offsets[0]), int(offsets[-1]))
            )
            if offsets[0]:  # subtracting 0 would copy a memory-mapped array
                offsets = offsets - offsets[0]
            self.adjacency.append((offsets, neighbors))

        self.pair_tables: dict[tuple[str, int], PairTable] = {}
        for pair_set, pair_counts in files.pair_counts.items():
            for relation_index, pair_count in pair_counts.items():
                owned_rows = get_owned_rows(pair_count, partition, partition_count)
                pairs = fetch_rows(files.topology_directory, pair_set, relation_index, owned_rows)
                self.pair_tables[pair_set, relation_index] = PairTable(owned_rows.start, pairs)

    def handle_request(self, request: ShardRequest) -> Array:
        """Return the response that the request's class documents. This shard must own all of `request.rows`."""
        match request:
            case NeighborsRequest():
                return self.sample_neighbors(request.relation_index, request.rows, request.random_key, request.fanout)
            case RecentEventsRequest():
                return self.read_recent_events(request.relation_index, request.rows, request.fanout)
            case AdjacencyMaskRequest():
                return self.compute_adjacency_mask(request.relation_index, request.rows, request.candidates)
            case DegreesRequest():
                _, degrees = self.get_starts_and_degrees(request.relation_index, request.rows)
                return degrees
            case PairsRequest():
                first_row, pairs = self.pair_tables[request.pair_set, request.relation_index]
                return pairs[request.rows - first_row]
            case InputsRequest():
                _, node_type_index = request.table_key
                local_rows = request.rows - self.node_ranges[node_type_index].start
                return self.input_tables[request.table_key].take(local_rows, axis=0)
            case _:
                assert_never(request)

    def sample_neighbors(self, relation_index: int, nodes: Array, random_key: Any, fanout: int) -> Array:
        """Return (nodes, fanout) neighbors, sampled without replacement and padded with -1."""
        _, neighbors = self.adjacency[relation_index]
        starts, degrees = self.get_starts_and_degrees(relation_index, nodes)
        return sample_adjacency_lists(nodes, starts, degrees, neighbors, int(random_key), fanout)

    def read_recent_events(self, relation_index: int, packed_rows: Array, fanout: int) -> Array:
        """Return the count and the `fanout` latest of the events below `bound`, for each row `node << 32 | bound`."""
        _, events = self.adjacency[relation_index]
        nodes, bounds = packed_rows >> 32, packed_rows & 0xFFFFFFFF
        starts, degrees = self.get_starts_and_degrees(relation_index, nodes)
        return find_recent_events(starts, degrees, events, bounds, fanout)

    def compute_adjacency_mask(self, relation_index: int, nodes: Array, candidates: Array) -> Array:
        """Return a (nodes, candidates) boolean mask of the candidates that are each node's neighbors."""
        _, neighbors = self.adjacency[relation_index]
        starts, degrees = self.get_starts_and_degrees(relation_index, nodes)
        return match_candidates(starts, degrees, neighbors, candidates)

    def get_starts_and_degrees(self, relation_index: int, nodes: Array) -> tuple[Array, Array]:
        """Return the offset and the length of each node's adjacency list in this shard's array of neighbors."""
        offsets, _ = self.adjacency[relation_index]
        local_nodes = nodes - self.node_ranges[self.relations[relation_index].center_type].start
        starts = offsets[local_nodes]
        return starts, offsets[1:][local_nodes] - starts


class ShardActor:
    """The Ray actor that hosts one shard, on one thread."""

    def __init__(self, files: GraphFiles, partition: int, partition_count: int) -> None:
        numba.set_num_threads(1)
        self.idle_bytes = get_private_memory_bytes()
        self.shard = Shard(files, partition, partition_count)

    def execute_requests(self, requests: Sequence[ShardRequest]) -> list[np.ndarray]:
        """Return one response for each request."""
        return [self.shard.handle_request(request) for request in requests]

    def get_resource_usage(self) -> dict[str, Any]:
        """Return the actor's address, the bytes that it read, and its private memory before the read and now."""
        from ray.util import get_node_ip_address

        memory = {"idle_bytes": self.idle_bytes, "held_bytes": get_private_memory_bytes()}
        return {"host": get_node_ip_address(), "fetched_bytes": self.shard.fetched_bytes, **memory}
