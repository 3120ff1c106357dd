"""A snapshot as a time-ordered sequence of events, and the files from which the temporal sampler reads them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphsage_dist.features.aggregates import compute_signed_log
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.temporal_sampler import (
    EVENT_TABLE,
    NEVER,
    NODE_TABLE,
    EventColumn,
    RelationGroup,
    TemporalSeeds,
)
from graphsage_dist.graph.relations import SOURCE_SIDE, TARGET_SIDE, get_relation_index
from graphsage_dist.graph.schema import ALL_PAIRS, Relation
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot, Transactions
from graphsage_dist.graph.time_range import DAY_MILLISECONDS, find_snapshot_range
from graphsage_dist.graph.topology import Topology, write_adjacency, write_pairs, write_topology_index
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.utils.arrays import iter_chunk_slices, write_array

TOPOLOGY_DIRECTORY = "links"
TABLES_DIRECTORY = "rows"
LOG_AMOUNT_SCALE = 3  # brings the logarithm of a typical amount near 1


class EventGraph:
    """The events of a snapshot in time order, held in memory. Times are milliseconds since 1970.

    Each transaction is an event. A fraudulent payment has a second event, its report, at the time it became known.
    Node and transaction indices are global: all types are concatenated in the snapshot's order.

    Events are divided into event lists, which act as the sampler's edge types. With E edge types in the snapshot, list
    e has the payments of edge type e, list E + e has its links (transactions without a time), and list 2E the reports.
    """

    def __init__(
        self, snapshot: Snapshot, known_times: np.ndarray | None, event_lists: list[int] | None = None
    ) -> None:
        """Sort the transactions of `snapshot`, and the fraud reports, by time.

        `known_times` has each transaction's report time or NEVER. It is None if accounts are labelled instead.
        `event_lists` has the ids of the lists that the sampler sees, and defaults to the non-empty ones.
        """
        self.snapshot = snapshot
        # The first global index of each node type, followed by the node count.
        self.node_offsets = np.cumsum([0, *snapshot.manifest["node_counts"]])
        self.node_count = int(self.node_offsets[-1])
        self.transactions, self.edge_type_indices = read_transactions(snapshot)
        self.transaction_count = len(self.edge_type_indices)
        self.regular_range = find_snapshot_range(snapshot)  # the time range without outlying dates
        self.latest_time = self.regular_range.last if self.regular_range else NO_TIME
        self.known_times = np.full(self.transaction_count, NEVER) if known_times is None else known_times

        reported_indices = np.flatnonzero(self.known_times != NEVER)
        unsorted_times = np.r_[self.transactions.time, self.known_times[reported_indices]]
        order = unsorted_times.argsort(kind="stable")
        self.event_times = unsorted_times[order]
        # Each event's transaction index. For a report, that is the reported payment.
        self.event_transactions = np.r_[np.arange(self.transaction_count), reported_indices][order]

        is_link = self.transactions.time[self.event_transactions] == NO_TIME
        self._event_list_ids = self._compute_list_ids(self.edge_type_indices[self.event_transactions], is_link)
        self._event_list_ids[order >= self.transaction_count] = 2 * len(snapshot.schema.edge_types)  # the reports
        self._used_list_ids = np.unique(event_lists or self._event_list_ids)
        self.event_lists: list[int] = self._used_list_ids.tolist()
        # The `RelationGroup` of each of the sampler's relations.
        self.relation_groups = np.array([self._get_relation_groups(list_id) for list_id in self.event_lists]).ravel()

    @property
    def node_type_counts(self) -> np.ndarray:
        return np.diff(self.node_offsets)

    def find_event_lists(self, edge_type_indices: np.ndarray, is_link: np.ndarray) -> np.ndarray:
        """Return the index in `event_lists` of each new transaction's list, or -1 if that list is not in use."""
        list_ids = self._compute_list_ids(edge_type_indices, is_link)
        return np.where(np.isin(list_ids, self._used_list_ids), self._used_list_ids.searchsorted(list_ids), -1)

    def build_seeds(
        self, roots: np.ndarray, decision_times: np.ndarray, amounts: np.ndarray, window_days: float | None
    ) -> TemporalSeeds:
        """Return the sampler's inputs for examples that are scored at `decision_times`, from earlier events only.

        `roots` has node indices: (examples, 1) accounts, or (examples, 2) senders and receivers of payments.
        """
        window_start_times = decision_times - round((window_days or 0) * DAY_MILLISECONDS)
        return TemporalSeeds(
            roots=roots,
            decision_time=decision_times,
            window_start_event=self.event_times.searchsorted(window_start_times),
            decision_event=self.event_times.searchsorted(decision_times),
            scaled_amount=scale_amounts(amounts),
            excluded_transactions=np.zeros((len(decision_times), 0), np.int64),
        )

    def read_nodes(self, column_names: Sequence[str]) -> pa.Table:
        """Return the columns `column_names` of all nodes, in the order of their global indices."""
        node_types = self.snapshot.schema.node_types
        return pa.concat_tables(self.snapshot.read_nodes(node_type, list(column_names)) for node_type in node_types)

    def write(self, directory: Path, scalers: tuple[FeatureScaler, FeatureScaler]) -> None:
        """Write the sampler's files. `scalers` encode the node attributes and the transaction columns."""
        self._write_topology(directory / TOPOLOGY_DIRECTORY)
        tables_directory = directory / TABLES_DIRECTORY
        tables_directory.mkdir()
        self._write_event_tables(tables_directory, scalers[EVENT_TABLE])
        self._write_node_table(tables_directory, scalers[NODE_TABLE])

    def _compute_list_ids(self, edge_type_indices: np.ndarray, is_link: np.ndarray) -> np.ndarray:
        return np.where(is_link, edge_type_indices + len(self.snapshot.schema.edge_types), edge_type_indices)

    def _get_relation_groups(self, list_id: int) -> tuple[RelationGroup, RelationGroup]:
        """Return the groups of the event list's source side and target side."""
        edge_type_count = len(self.snapshot.schema.edge_types)
        if list_id < edge_type_count:
            return RelationGroup.SENT, RelationGroup.RECEIVED
        if list_id < 2 * edge_type_count:
            return RelationGroup.LINKS, RelationGroup.LINKS
        return RelationGroup.REPORTS, RelationGroup.REPORTS

    def _write_topology(self, directory: Path) -> None:
        """Write the adjacency lists from nodes to events, with one relation for each side of each event list."""
        directory.mkdir()
        for list_index, list_id in enumerate(self.event_lists):
            event_indices = np.flatnonzero(self._event_list_ids == list_id)
            for side, all_endpoints in (
                (SOURCE_SIDE, self.transactions.source),
                (TARGET_SIDE, self.transactions.target),
            ):
                endpoints = all_endpoints[self.event_transactions[event_indices]]
                write_pairs(
                    directory, ALL_PAIRS, get_relation_index(list_index, side), [np.c_[endpoints, event_indices]]
                )
        table_lengths = [self.node_count, len(self.event_times)]
        relations = [Relation(NODE_TABLE, EVENT_TABLE, -1)] * len(self.relation_groups)  # none has a reverse
        write_adjacency(directory, table_lengths, relations)
        for path in directory.glob("edges-*"):
            path.unlink()
        write_topology_index(directory, table_lengths, relations)

    def _write_event_tables(self, directory: Path, scaler: FeatureScaler) -> None:
        """Write two tables with a row per event: "facts" (see `EventColumn`), and the model's scaled "inputs"."""
        source, target, amount, time = self.transactions
        index_chunks = [self.event_transactions[rows] for rows in iter_chunk_slices(len(self.event_transactions))]
        fact_chunks = (
            np.c_[source[indices], target[indices], time[indices], self.known_times[indices], indices]
            for indices in index_chunks
        )
        write_array(directory / f"facts-{EVENT_TABLE}.npy", fact_chunks, np.int64, len(EventColumn))
        column_chunks = iter_transaction_columns(self.snapshot, [encoder.name for encoder in scaler.attributes])
        scaled_columns = np.concatenate([scaler.transform_table(chunk) for chunk in column_chunks])
        input_chunks = (np.c_[scale_amounts(amount[indices]), scaled_columns[indices]] for indices in index_chunks)
        write_array(directory / f"inputs-{EVENT_TABLE}.npy", input_chunks, np.float32, 1 + scaled_columns.shape[1])

    def _write_node_table(self, directory: Path, scaler: FeatureScaler) -> None:
        """Write each node's model inputs: its one-hot type and its scaled attributes."""
        nodes = self.read_nodes(["id", *(encoder.name for encoder in scaler.attributes)])
        type_vectors = np.eye(len(self.node_type_counts), dtype=np.float32)
        one_hot_types = np.repeat(type_vectors, self.node_type_counts, axis=0)
        np.save(directory / f"inputs-{NODE_TABLE}.npy", np.c_[one_hot_types, scaler.transform_table(nodes)])


def open_event_files(directory: Path) -> GraphFiles:
    """Return the sampler's files, which `EventGraph.write` wrote to `directory`."""
    return GraphFiles.from_topology(Topology(directory / TOPOLOGY_DIRECTORY), directory / TABLES_DIRECTORY)


def iter_transaction_columns(snapshot: Snapshot, column_names: list[str]) -> Iterator[pa.Table]:
    """Yield the columns `column_names` of all transactions in chunks, in the order of their global indices."""
    for edge_type in snapshot.schema.edge_types:
        for _, chunk in snapshot.iter_transactions_with_columns(edge_type, column_names):
            yield chunk


def scale_amounts(amounts: np.ndarray) -> np.ndarray:
    """Return `amounts` on the logarithmic scale that the GNN sees. A missing amount becomes 0."""
    return np.nan_to_num(compute_signed_log(amounts) / LOG_AMOUNT_SCALE).astype(np.float32)


def read_transactions(snapshot: Snapshot) -> tuple[Transactions, np.ndarray]:
    """Return all transactions with global node indices as endpoints, and the edge type index of each."""
    node_offsets = np.cumsum([0, *snapshot.manifest["node_counts"]])
    chunks = []
    for edge_type, (source_type, target_type) in zip(
        snapshot.schema.edge_types, snapshot.schema.endpoint_types, strict=True
    ):
        source, target, amount, time = snapshot.get_transactions(edge_type)
        chunks.append(
            Transactions(source + node_offsets[source_type], target + node_offsets[target_type], amount, time)
        )
    transactions = Transactions(*map(np.concatenate, zip(*chunks, strict=True)))
    return transactions, np.repeat(np.arange(len(chunks)), [len(chunk.time) for chunk in chunks])
