"""A view of a snapshot: its graph before a cutoff time, with one edge for each pair of nodes that have transactions.

All times are in milliseconds since 1970.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from graphsage_dist.graph.relations import get_forward_relation_index
from graphsage_dist.graph.schema import ALL_PAIRS, HIDEABLE_PAIRS, VALIDATION_PAIRS, Schema
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot, Transactions
from graphsage_dist.graph.time_range import find_snapshot_range
from graphsage_dist.graph.topology import Topology, write_adjacency, write_pairs, write_topology_index
from graphsage_dist.utils.arrays import map_array
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.device import fits_on_device
from graphsage_dist.utils.files import build_directory_once
from graphsage_dist.utils.versioned_json import FORMAT_VERSION

MAX_SAMPLED_TIMESTAMPS = 1 << 21  # the size of the sample from which the cutoff is estimated
MIN_TRAINING_PAIRS = 50  # an edge type with fewer HIDEABLE_PAIRS trains on all of its edges


class SnapshotView:
    """The transactions before `cutoff` and their nodes, reindexed, or the whole snapshot if `cutoff` is None.

    `schema` is the snapshot's, or that of a model that was trained on a snapshot with more types. The constructor
    builds the topology (the adjacency lists) and caches it inside the snapshot. It has three sets of node pairs:

    - ALL_PAIRS: every pair of distinct nodes with a transaction before the cutoff.
    - HIDEABLE_PAIRS, for `train.hide_edges`: those whose nodes both have another edge to be embedded from.
    - VALIDATION_PAIRS: the pairs of the view's nodes whose first transaction is at or after the cutoff.
    """

    def __init__(self, snapshot: Snapshot, cutoff: int | None = None, schema: Schema | None = None) -> None:
        self.snapshot = snapshot
        self.cutoff = cutoff
        self.schema = schema or snapshot.schema
        key = compute_cache_key(FORMAT_VERSION, cutoff, self.schema, snapshot.erased_node_count)
        self.directory = build_directory_once(snapshot.directory / "views" / key, self._write_topology)
        self.topology = Topology(self.directory)

    def get_topology_on_device(self, device: torch.device, node_bytes: int) -> Topology:
        """Return the topology on `device` if it fits there with `node_bytes` more per node, and else on the CPU."""
        required_bytes = self.topology.size_bytes + node_bytes * sum(self.topology.node_counts)
        return Topology(self.directory, device) if fits_on_device(required_bytes, device) else self.topology

    def get_node_indices(self, node_type_index: int) -> np.ndarray:
        """Return the snapshot's index of each of the view's nodes of a type, in ascending order."""
        return map_array(self.directory / f"members-{node_type_index}.npy")

    def iter_transaction_chunks(self, edge_type_index: int) -> Iterator[Transactions]:
        """Yield non-empty chunks of an edge type's transactions before the cutoff, with the view's node indices."""
        for snapshot_chunk in self.snapshot.iter_transaction_chunks(self.schema.edge_types[edge_type_index]):
            chunk, _ = self._select_before_cutoff(edge_type_index, snapshot_chunk)
            if len(chunk.time):
                yield chunk

    def iter_transactions_with_columns(
        self, edge_type_index: int, names: Sequence[str]
    ) -> Iterator[tuple[Transactions, pa.Table]]:
        """Yield chunks of an edge type's transactions before the cutoff, each with a table of its columns `names`."""
        edge_type = self.schema.edge_types[edge_type_index]
        for snapshot_chunk, table in self.snapshot.iter_transactions_with_columns(edge_type, names):
            chunk, rows = self._select_before_cutoff(edge_type_index, snapshot_chunk)
            yield chunk, (table if rows is None else table.take(rows))

    def has_activity_after_cutoff(self) -> bool:
        """Return whether any of the view's nodes has a transaction at or after the cutoff, which must be set."""
        for edge_type, node_type_indices in zip(self.schema.edge_types, self.schema.endpoint_types, strict=True):
            for chunk in self.snapshot.iter_transaction_chunks(edge_type):
                is_later = chunk.time >= self.cutoff
                for node_type_index, nodes in zip(node_type_indices, (chunk.source, chunk.target), strict=True):
                    if (self._view_indices[node_type_index][nodes[is_later]] >= 0).any():
                        return True
        return False

    def _select_before_cutoff(
        self, edge_type_index: int, chunk: Transactions
    ) -> tuple[Transactions, np.ndarray | None]:
        """Return the view's part of a snapshot's `chunk`, reindexed, and its rows in `chunk` (None for all rows)."""
        if self.cutoff is None:
            return chunk, None
        source_type, target_type = self.schema.endpoint_types[edge_type_index]
        rows = np.flatnonzero(chunk.time < self.cutoff)
        chunk = chunk.take(rows)
        sources = self._view_indices[source_type][chunk.source]
        targets = self._view_indices[target_type][chunk.target]
        return Transactions(sources, targets, chunk.amount, chunk.time), rows

    @cached_property
    def _view_indices(self) -> list[np.ndarray]:
        """For each node type, the view's index of each of the snapshot's nodes, or -1 if it is not in the view."""
        node_counts = dict(zip(self.snapshot.schema.node_types, self.snapshot.manifest["node_counts"], strict=True))
        masks = [np.full(node_counts.get(name, 0), self.cutoff is None) for name in self.schema.node_types]
        if self.cutoff is not None:
            schema = self.schema
            for edge_type, (source_type, target_type) in zip(schema.edge_types, schema.endpoint_types, strict=True):
                for chunk in self.snapshot.iter_transaction_chunks(edge_type):
                    is_before_cutoff = chunk.time < self.cutoff
                    masks[source_type][chunk.source[is_before_cutoff]] = True
                    masks[target_type][chunk.target[is_before_cutoff]] = True
        return [np.where(mask, mask.cumsum() - 1, -1).astype(np.int32) for mask in masks]

    def _write_topology(self, directory: Path) -> None:
        node_counts = []
        for node_type_index, view_indices in enumerate(self._view_indices):
            snapshot_indices = np.flatnonzero(view_indices >= 0)
            np.save(directory / f"members-{node_type_index}.npy", snapshot_indices)
            node_counts.append(len(snapshot_indices))
        edge_type_indices = range(len(self.schema.edge_types))
        for edge_type_index in edge_type_indices:
            edges = self._iter_pairs(edge_type_index, before_cutoff=True)
            write_pairs(directory, ALL_PAIRS, get_forward_relation_index(edge_type_index), edges)
        relations = self.schema.relations
        write_adjacency(directory, node_counts, relations)

        topology = write_topology_index(directory, node_counts, relations)
        has_several_edges = [topology.compute_degrees(index).numpy() > 1 for index in range(len(node_counts))]
        for edge_type_index in edge_type_indices:
            self._write_validation_pairs(topology, edge_type_index)
            self._write_training_pairs(topology, edge_type_index, has_several_edges)
        write_topology_index(directory, node_counts, relations, ALL_PAIRS, HIDEABLE_PAIRS, VALIDATION_PAIRS)

    def _write_validation_pairs(self, topology: Topology, edge_type_index: int) -> None:
        relation_index = get_forward_relation_index(edge_type_index)
        later_pairs = () if self.cutoff is None else self._iter_pairs(edge_type_index, before_cutoff=False)
        new_pairs = (_filter_new_pairs(topology, relation_index, pairs) for pairs in later_pairs)
        write_pairs(topology.directory, VALIDATION_PAIRS, relation_index, new_pairs)

    def _write_training_pairs(
        self, topology: Topology, edge_type_index: int, has_several_edges: list[np.ndarray]
    ) -> None:
        """Write an edge type's HIDEABLE_PAIRS. `has_several_edges` has a boolean node mask for each node type."""
        relation_index = get_forward_relation_index(edge_type_index)
        source_type, target_type = self.schema.endpoint_types[edge_type_index]
        anchored_pairs = (
            pairs[has_several_edges[source_type][pairs[:, 0]] & has_several_edges[target_type][pairs[:, 1]]]
            for pairs in topology.iter_pair_chunks(ALL_PAIRS, relation_index)
        )
        pair_count = write_pairs(topology.directory, HIDEABLE_PAIRS, relation_index, anchored_pairs)
        if pair_count < MIN_TRAINING_PAIRS:
            all_pairs = topology.iter_pair_chunks(ALL_PAIRS, relation_index)
            write_pairs(topology.directory, HIDEABLE_PAIRS, relation_index, all_pairs)

    def _iter_pairs(self, edge_type_index: int, before_cutoff: bool) -> Iterator[np.ndarray]:
        """Yield (pairs, 2) chunks of view indices, without self-loops.

        A pair's first transaction is before the cutoff if `before_cutoff` is true, and otherwise at or after it.
        """
        source_type, target_type = self.schema.endpoint_types[edge_type_index]
        cutoff = np.inf if self.cutoff is None else self.cutoff
        for chunk in self.snapshot.iter_first_transactions(self.schema.edge_types[edge_type_index]):
            sources = self._view_indices[source_type][chunk.source]
            targets = self._view_indices[target_type][chunk.target]
            is_selected = (chunk.time < cutoff) == before_cutoff
            is_selected &= (sources >= 0) & (targets >= 0)
            if source_type == target_type:
                is_selected &= sources != targets
            yield np.stack([sources[is_selected], targets[is_selected]], axis=1)


def find_holdout_cutoff(snapshot: Snapshot, fraction: float) -> int | None:
    """Return the time at which the latest `fraction` of the transactions starts, ignoring outlier timestamps.

    At least one transaction precedes it. Return None if `fraction` is 0 or if there are no two distinct timestamps.
    """
    if not fraction:
        return None
    regular_range = find_snapshot_range(snapshot)
    if regular_range is None:
        return None
    stride = sum(snapshot.manifest["transaction_counts"]) // MAX_SAMPLED_TIMESTAMPS + 1
    edge_types = snapshot.schema.edge_types
    times = np.concatenate([snapshot.get_transactions(edge_type).time[::stride] for edge_type in edge_types])
    times = times[regular_range.contains(times)]
    times_after_first = times[times > times.min(initial=-NO_TIME)]  # `initial` allows an empty array
    if not len(times_after_first):
        return None
    return int(max(np.quantile(times, 1 - fraction, method="higher"), times_after_first.min()))


def build_training_view(snapshot: Snapshot, validation_share: float, schema: Schema | None = None) -> SnapshotView:
    """Return the view to train on, which holds out the latest `validation_share` of the transactions.

    Return the whole snapshot if the split would leave no training pair or no validation pair. However, a later period
    that shares no node with the earlier one, such as NVIDIA's test split, is held out even without validation pairs.
    """
    cutoff = find_holdout_cutoff(snapshot, validation_share)
    if cutoff is not None:
        view = SnapshotView(snapshot, cutoff, schema)
        pair_counts = view.topology.pair_counts
        if all(pair_counts.values()) or (pair_counts[HIDEABLE_PAIRS] and not view.has_activity_after_cutoff()):
            return view
    return SnapshotView(snapshot, None, schema)


def _filter_new_pairs(topology: Topology, relation_index: int, pairs: np.ndarray) -> np.ndarray:
    """Return the `pairs` that are not already connected in the opposite direction or by another relationship."""
    relation = topology.relations[relation_index]
    for other_index, other_relation in enumerate(topology.relations):
        has_same_types = (
            other_relation.center_type == relation.center_type
            and other_relation.neighbor_type == relation.neighbor_type
        )
        if other_index != relation_index and has_same_types:
            sources, targets = torch.from_numpy(pairs).T
            pairs = pairs[~topology.get_adjacency(other_index).has_edges(sources, targets).numpy()]
    return pairs
