"""Overlay requests' transactions and new nodes on a fraud study's event graph, without copying or changing it.

An event is a transaction or a fraud report, and events are indexed in time order. New nodes, transactions and events
get the indices after the stored ones. Aggregates are updated for the roots (the nodes to score), not their neighbors.

Each subject sees only its own new transactions. The sampler passes a seed's `decision_event` with every node that it
looks up, so the overlay replaces it by a bound that identifies the subject: the stored event count + 1 + its index.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa
import torch

from graphsage_dist.errors import InputError
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.event_graph import scale_amounts
from graphsage_dist.fraud.feature_store import FeatureStore, IndexedTransaction
from graphsage_dist.fraud.temporal_sampler import EVENT_TABLE, NEVER, NODE_TABLE, TemporalSeeds
from graphsage_dist.graph.relations import SOURCE_SIDE, TARGET_SIDE, get_relation_index
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.sampling.batch import LazyGather
from graphsage_dist.sampling.requests import InputsRequest, RecentEventsRequest, ShardRequest
from graphsage_dist.serving.new_transactions import NewTransactions
from graphsage_dist.serving.overlay_aggregates import OverlayAggregates
from graphsage_dist.serving.request_subgraph import RequestSubgraph, check_edge_types
from graphsage_dist.serving.value_parsing import NUMBER_KINDS, format_cell
from graphsage_dist.utils.arrays import pack_pair_keys

EVENT_BOUND_BITS = 32  # a row of a `RecentEventsRequest` is node index << this | event index bound


def build_overlay(base: FeatureStore, seeds: TemporalSeeds, new: NewTransactions) -> tuple[FeatureStore, TemporalSeeds]:
    """Return `base` with `new` added, and the subjects' `seeds` with the event bounds that identify them."""
    graph = OverlayGraph(base, new, seeds.decision_event)
    seeds = seeds._replace(decision_event=graph.first_subject_bound + np.arange(seeds.example_count))
    aggregates = base.aggregates
    if len(new.subject_indices):
        transactions = new.subgraph.transaction_arrays
        aggregates = OverlayAggregates(aggregates, seeds, transactions, new.subject_indices, new.transaction_indices)
    return OverlayFeatureStore(base, new.subgraph, graph=graph, aggregates=aggregates), seeds


class OverlayFeatureStore(FeatureStore):
    """The feature store `base` with the nodes and transactions of `subgraph`. `replacements` are new field values."""

    def __init__(self, base: FeatureStore, subgraph: RequestSubgraph, **replacements: Any) -> None:
        vars(self).update(vars(base), **replacements)
        self._subgraph = subgraph

    def get_node(self, node_index: int) -> dict[str, Any]:
        new_index = node_index - self.event_graph.node_count
        if new_index < 0:
            return super().get_node(node_index)
        node_type, node_id = self._subgraph.new_node_keys[new_index]
        return {"id": node_id, "type": node_type}

    def get_transaction(self, transaction_index: int) -> IndexedTransaction:
        new_index = transaction_index - self.event_graph.transaction_count
        if new_index < 0:
            return super().get_transaction(transaction_index)
        source, target, amount, time = (column[new_index].item() for column in self._subgraph.transaction_arrays)
        relationship = self._subgraph.transactions[new_index].relationship
        return IndexedTransaction(source, target, amount, time, relationship, NEVER)


class OverlayGraph:
    """Answers the temporal sampler's requests from the stored graph and from `new`.

    `decision_events` has the number of stored events before each subject's decision time. A `RecentEventsRequest` with
    a subject's bound sees those, and then the subject's new transactions. Any other bound sees stored events only.
    """

    partition_count = 1
    device = torch.device("cpu")

    def __init__(self, base: FeatureStore, new: NewTransactions, decision_events: np.ndarray) -> None:
        self.files = base.graph.files
        self.first_subject_bound = len(base.event_graph.event_times) + 1
        self._base = base
        self._decision_events = decision_events
        subgraph = new.subgraph
        list_indices = _find_event_lists(base, new)
        # By relation: the sorted keys that pack an endpoint and a subject's bound, and each one's event index.
        self._new_events: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for list_index in set(list_indices.tolist()):
            is_in_list = list_indices == list_index
            indices = new.transaction_indices[is_in_list]
            bounds = self.first_subject_bound + new.subject_indices[is_in_list]
            for side in (SOURCE_SIDE, TARGET_SIDE):
                keys = pack_pair_keys(subgraph.get_endpoints(side)[indices], bounds)
                order = keys.argsort(kind="stable")  # keeps the time order
                events = len(base.event_graph.event_times) + indices[order]
                self._new_events[get_relation_index(list_index, side)] = keys[order], events
        source, target, _, time = subgraph.transaction_arrays
        transaction_indices = base.event_graph.transaction_count + np.arange(len(time))
        self._new_rows = {  # by table key. `EventColumn` names the columns of "facts", and "inputs" are model features
            ("facts", EVENT_TABLE): np.c_[source, target, time, np.full_like(time, NEVER), transaction_indices],
            ("inputs", EVENT_TABLE): build_event_inputs(base, subgraph.transactions),
            ("inputs", NODE_TABLE): _build_new_node_inputs(base, subgraph),
        }

    def get_resource_usage(self) -> dict[str, Any]:
        return {}

    def execute_requests(self, requests: Sequence[ShardRequest]) -> list[Any]:
        """Return one response for each request."""
        return [self._handle_request(request) for request in requests]

    def _handle_request(self, request: ShardRequest) -> LazyGather | torch.Tensor:
        if isinstance(request, RecentEventsRequest):
            return self._read_recent_events(request)
        if isinstance(request, InputsRequest):
            return self._read_inputs(request)
        raise TypeError(f"The overlay graph does not support {type(request).__name__}.")

    def _read_inputs(self, request: InputsRequest) -> LazyGather:
        _, table_index = request.table_key
        stored_count = self.files.node_counts[table_index]
        rows = request.rows.numpy()
        new_positions = np.flatnonzero(rows >= stored_count)
        stored_rows = torch.from_numpy(np.minimum(rows, stored_count - 1))
        [response] = self._base.graph.execute_requests([request._replace(rows=stored_rows)])
        if not len(new_positions):
            return response
        values = response.gather()
        values.numpy()[new_positions] = self._new_rows[request.table_key][rows[new_positions] - stored_count]
        return LazyGather.from_table(values)

    def _read_recent_events(self, request: RecentEventsRequest) -> torch.Tensor:
        """Return (nodes, 1 + fanout): each node's event count, then its latest event indices, new before stored."""
        keys = request.rows.numpy()
        nodes, bounds = keys >> EVENT_BOUND_BITS, keys & ((1 << EVENT_BOUND_BITS) - 1)
        subject_indices = bounds - self.first_subject_bound
        bounds = np.where(subject_indices < 0, bounds, self._decision_events.take(subject_indices, mode="clip"))
        stored_rows = pack_pair_keys(nodes, bounds)
        stored_rows[nodes >= self._base.event_graph.node_count] = 0  # a bound of 0 selects no events
        [response] = self._base.graph.execute_requests([request._replace(rows=torch.from_numpy(stored_rows))])
        if request.relation_index in self._new_events:
            _prepend_events(response.numpy(), keys, *self._new_events[request.relation_index])
        return response


@numba.njit(cache=True, nogil=True)
def _prepend_events(response: np.ndarray, keys: np.ndarray, event_keys: np.ndarray, events: np.ndarray) -> None:
    """Add to each row of the `response` to a `RecentEventsRequest` the `events` that have its entry of `keys`."""
    for row in range(len(keys)):
        start = np.searchsorted(event_keys, keys[row])
        if start == len(event_keys) or event_keys[start] != keys[row]:
            continue
        stop = np.searchsorted(event_keys, keys[row], "right")
        new_count = stop - start
        response[row, 0] += new_count
        for column in range(response.shape[1] - 1, 0, -1):
            response[row, column] = events[stop - column] if column <= new_count else response[row, column - new_count]


def build_event_inputs(feature_store: FeatureStore, transactions: Sequence[Transaction]) -> np.ndarray:
    """Return the rows that `transactions` would have in the event table: the scaled amount and columns."""
    amounts = np.array([transaction.amount for transaction in transactions], float)
    records = [
        transaction.columns | {"amount": transaction.amount, "timestamp": transaction.time}
        for transaction in transactions
    ]
    return np.c_[scale_amounts(amounts), _scale_records(feature_store.scalers[EVENT_TABLE], records)]


def _find_event_lists(feature_store: FeatureStore, new: NewTransactions) -> np.ndarray:
    """Return the event list of each of `new.transaction_indices`: an edge type has one of payments and one of links."""
    subgraph = new.subgraph
    is_link = subgraph.transaction_arrays.time == NO_TIME
    list_indices = feature_store.event_graph.find_event_lists(subgraph.edge_type_indices, is_link)
    list_indices = np.where(subgraph.edge_type_indices < 0, -1, list_indices)[new.transaction_indices]
    unsupported_indices = new.transaction_indices[list_indices < 0]
    if len(unsupported_indices):
        transaction = subgraph.transactions[unsupported_indices[0]]
        check_edge_types(feature_store.event_graph.snapshot.schema, [transaction])
        requirement = "with a timestamp" if transaction.time is None else "without a timestamp"
        raise InputError(f"The model knows the relationship {transaction.relationship!r} only {requirement}.")
    return list_indices


def _build_new_node_inputs(feature_store: FeatureStore, subgraph: RequestSubgraph) -> np.ndarray:
    """Return the rows of the new nodes in the node table: the one-hot type, and every attribute as missing."""
    node_types = feature_store.event_graph.snapshot.schema.node_types
    new_types = np.array([node_type for node_type, _ in subgraph.new_node_keys], str)
    one_hot_types = (new_types[:, None] == np.array(node_types)).astype(np.float32)
    return np.c_[one_hot_types, _scale_records(feature_store.scalers[NODE_TABLE], [{}] * len(new_types))]


def _scale_records(scaler: FeatureScaler, records: Sequence[dict[str, Any]]) -> np.ndarray:
    """Return the (records, scaler width) encoding of dicts from column name to value. An absent column is missing."""
    if not records:
        return np.zeros((0, scaler.width), np.float32)
    columns = {
        encoder.name: _build_column(encoder, [record.get(encoder.name) for record in records])
        for encoder in scaler.attributes
    }
    return scaler.transform_nodes(0, np.zeros((len(records), 0), np.float32), pa.table(columns))


def _build_column(encoder: ColumnEncoder, values: list[Any]) -> pa.Array:
    """Return `values` with the type that `encoder` expects. An inferred type would depend on the other requests."""
    if encoder.kind == "moment":
        return pa.array(values, pa.timestamp("ms", "UTC"))
    if encoder.kind not in NUMBER_KINDS:
        return pa.array(list(map(format_cell, values)), pa.string())
    for value in values:
        if isinstance(value, str):
            raise InputError(
                f"The study was trained on numbers in the column {encoder.name!r}, but a payment has {value[:60]!r}. "
                "Correct that payment."
            )
    return pa.array(np.array(values, float))
