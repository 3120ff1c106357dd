"""The features of a payment or account at a decision time, from prior events (transactions and fraud reports)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from graphsage_dist.config import FraudConfig
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.aggregates import TemporalAggregates
from graphsage_dist.fraud.column_descriptions import describe_baseline, describe_node_types, describe_scaled_columns
from graphsage_dist.fraud.event_graph import EventGraph, open_event_files
from graphsage_dist.fraud.features import FeatureBlock, build_history_features, build_neighbor_features, get_root_names
from graphsage_dist.fraud.history_descriptions import SCALED_PAYMENT_AMOUNT
from graphsage_dist.fraud.temporal_sampler import (
    EVENT_TABLE,
    NODE_TABLE,
    KnownBadAccounts,
    SampledLevel,
    TemporalSampler,
    TemporalSeeds,
)
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.sampling.requests import InputsRequest
from graphsage_dist.sampling.sampler import GraphBackend, run_coroutines
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import build_directory_once
from graphsage_dist.utils.versioned_json import FORMAT_VERSION


class IndexedTransaction(NamedTuple):
    """One transaction, with global node indices as endpoints. Times are milliseconds since 1970."""

    source: int
    target: int
    amount: float  # NaN if it has none
    time: int  # NO_TIME if it has none
    relationship: str
    known_time: int  # when it became known as a fraud, or NEVER


class PaymentInputs(NamedTuple):
    amounts: np.ndarray
    event_inputs: np.ndarray  # as in the event table: the scaled amount, and then the scaled transaction columns


@dataclass
class FeatureStore:
    """Samples neighborhoods and computes tabular features as of each example's decision time."""

    config: FraudConfig
    event_graph: EventGraph
    # At index NODE_TABLE for the node attributes, and at index EVENT_TABLE for the transaction columns.
    scalers: tuple[FeatureScaler, FeatureScaler]
    node_ids: pa.Table  # the id and the type of each node
    graph: GraphBackend  # executes the sampler's requests
    aggregates: TemporalAggregates
    latest_time: int  # of the stored payments, ignoring outlier timestamps

    def get_node(self, node_index: int) -> dict[str, Any]:
        """Return the node's "id" and "type"."""
        return self.node_ids.slice(node_index, 1).to_pylist()[0]

    def get_transaction(self, transaction_index: int) -> IndexedTransaction:
        event_graph = self.event_graph
        edge_type = event_graph.snapshot.schema.edge_types[event_graph.edge_type_indices[transaction_index]]
        source, target, amount, time = (column[transaction_index].item() for column in event_graph.transactions)
        known_time = int(event_graph.known_times[transaction_index])
        return IndexedTransaction(source, target, amount, time, edge_type.relationship, known_time)

    def read_inputs(self, table_index: int, rows: np.ndarray) -> np.ndarray:
        """Return `rows` of the scaled input features of the nodes (NODE_TABLE) or of the events (EVENT_TABLE)."""
        [response] = self.graph.execute_requests([InputsRequest(("inputs", table_index), torch.from_numpy(rows))])
        return response.gather().numpy()

    def sample_levels(
        self, seeds: TemporalSeeds, known_bad: KnownBadAccounts, includes_gnn_inputs: bool = True
    ) -> list[SampledLevel]:
        """Return the sampled neighborhoods of `seeds`: the level of the roots, and then one for each hop."""
        relation_groups = self.event_graph.relation_groups
        sampler = TemporalSampler(
            self.graph, self.config, relation_groups, known_bad, self.latest_time + 1, includes_gnn_inputs
        )
        [levels] = run_coroutines([sampler.sample_levels(seeds)], self.graph)
        return levels

    def build_neighbor_features(self, seeds: TemporalSeeds, known_bad: KnownBadAccounts) -> FeatureBlock:
        """Return the trees' statistics of the sampled neighborhoods, without reading what only a GNN needs."""
        levels = self.sample_levels(seeds, known_bad, includes_gnn_inputs=False)
        return build_neighbor_features(seeds, levels, self.aggregates)

    def build_tabular_features(
        self, seeds: TemporalSeeds, payments: PaymentInputs | None, baseline_scores: np.ndarray | None
    ) -> FeatureBlock:
        """Return the features that need no neighbors. `payments` is None if the examples are accounts.

        `baseline_scores` has the user's existing fraud score of each example, if `fraud.baseline` is set.
        """
        blocks = [build_history_features(seeds, self.aggregates, payments.amounts if payments else None)]
        node_types = tuple(self.event_graph.snapshot.schema.node_types)
        for root_name, nodes in zip(get_root_names(seeds), seeds.roots.T, strict=True):
            descriptions = describe_node_types(node_types, root_name)
            descriptions += describe_scaled_columns(self.scalers[NODE_TABLE], root_name)
            blocks.append(FeatureBlock(descriptions, self.read_inputs(NODE_TABLE, nodes)))
        if payments:
            descriptions = (SCALED_PAYMENT_AMOUNT, *describe_scaled_columns(self.scalers[EVENT_TABLE], None))
            blocks.append(FeatureBlock(descriptions, payments.event_inputs))
        if baseline_scores is not None:
            blocks.append(FeatureBlock(describe_baseline(str(self.config.baseline)), baseline_scores[:, None]))
        return FeatureBlock.concatenate(blocks)


def open_feature_store(
    event_graph: EventGraph, config: FraudConfig, label_name: str, scalers: tuple[FeatureScaler, FeatureScaler]
) -> FeatureStore:
    """Return the feature store of `event_graph`, whose files are cached in the snapshot's directory."""
    snapshot = event_graph.snapshot
    cache_key = compute_cache_key(
        FORMAT_VERSION,
        snapshot.erased_node_count,
        scalers,
        event_graph.event_lists,
        label_name,
        config.known,
        config.delay_days,
    )
    directory = build_directory_once(
        snapshot.directory / "views" / f"events-{cache_key}", lambda path: event_graph.write(path, scalers)
    )
    return FeatureStore(
        config=config,
        event_graph=event_graph,
        scalers=scalers,
        node_ids=event_graph.read_nodes(["id", "type"]).combine_chunks(),
        graph=LocalGraph(open_event_files(directory)),
        aggregates=TemporalAggregates(event_graph, config.window_days),
        latest_time=event_graph.latest_time,
    )
