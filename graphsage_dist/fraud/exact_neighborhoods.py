"""Features of an account from all of its counterparties and theirs, whereas the sampler reads only the latest edges.

A counterparty is a node with a payment or a link to or from the account before a cutoff. Each counts once.
"""

from functools import lru_cache
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array

from graphsage_dist.fraud.descriptions import FeatureDescription, Unit, escape_braces
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.features import FeatureBlock
from graphsage_dist.fraud.temporal_sampler import NODE_TABLE, KnownBadAccounts, TemporalSeeds
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS

FRAUD_GROUP = "known frauds near the account"
NEIGHBOR_GROUP = "neighbours of the account"
ROUNDING_DECIMALS = 9  # removes the rounding error that subtracting an account's own label would leave


def _describe_fraud_feature(name: str, phrase: str | None, unit: Unit, topic: str) -> FeatureDescription:
    return FeatureDescription(FRAUD_GROUP, name, phrase, unit, topic)


LABEL_DESCRIPTIONS = (
    _describe_fraud_feature("known-bad receivers", "the account paid {value} known-bad account{s}", Unit.COUNT, "bad"),
    _describe_fraud_feature("known-bad senders", "{value} known-bad account{s} paid the account", Unit.COUNT, "bad"),
    _describe_fraud_feature(
        "known-bad counterparties", "the account has {value} known-bad counterpart{ies}", Unit.COUNT, "bad"
    ),
    _describe_fraud_feature(
        "known-bad fraction", "{value} of the account's counterparties are known frauds", Unit.FRACTION, "bad"
    ),
    _describe_fraud_feature("known-bad counterparties, weighted by exclusivity", None, Unit.NUMBER, "bad"),
    _describe_fraud_feature(
        "known-bad fraction at two hops",
        "on average, {value} of the counterparties' own counterparties are known frauds",
        Unit.FRACTION,
        "bad at two hops",
    ),
)


class CounterpartyGraph:
    """The counterparties before `cutoff`, and the means of the nodes' inputs and log degrees over one and two hops."""

    def __init__(self, feature_store: FeatureStore, cutoff: int) -> None:
        self.cutoff = cutoff
        source, target, _, time = feature_store.event_graph.transactions
        node_count = feature_store.event_graph.node_count
        window_start = cutoff - (feature_store.config.window_days or np.inf) * DAY_MILLISECONDS
        is_selected = (source != target) & (time < cutoff) & ((time >= window_start) | (time == NO_TIME))
        endpoints = source[is_selected].astype(np.int32), target[is_selected].astype(np.int32)
        self._paid = csr_array((np.ones(is_selected.sum(), bool), endpoints), shape=(node_count, node_count))
        self._adjacency = self._paid + self._paid.T
        self._degrees = np.diff(self._adjacency.indptr)
        self._inverse_degrees = 1 / self._degrees.clip(min=1)

        node_inputs = feature_store.read_inputs(NODE_TABLE, np.arange(node_count))
        inputs = np.c_[node_inputs, np.log1p(self._degrees, dtype=np.float32)]
        weights = self._inverse_degrees.astype(np.float32)[:, None]
        first_hop_means = weights * (self._adjacency @ inputs)
        second_hop_means = weights * (self._adjacency @ first_hop_means)
        self.label_free_values = np.hstack(
            [self._degrees[:, None], first_hop_means, second_hop_means], dtype=np.float32
        )
        self._label_values: dict[int, tuple[KnownBadAccounts, np.ndarray]] = {}  # by the id of the first item

    def get_label_values(self, known_bad: KnownBadAccounts) -> np.ndarray:
        """Return the (nodes, LABEL_DESCRIPTIONS) values, cached. No node's values depend on its own label."""
        if id(known_bad) not in self._label_values:
            self._label_values[id(known_bad)] = known_bad, self._compute_label_values(known_bad)
        return self._label_values[id(known_bad)][1]

    def _compute_label_values(self, known_bad: KnownBadAccounts) -> np.ndarray:
        is_bad = np.zeros(len(self._degrees))
        is_bad[known_bad.nodes[known_bad.known_time < self.cutoff]] = 1
        adjacency, weights = self._adjacency, self._inverse_degrees
        bad_counts = adjacency @ is_bad
        bad_fractions = bad_counts * weights
        second_hop_sums = adjacency @ bad_fractions - (adjacency @ weights) * is_bad
        columns = (
            self._paid @ is_bad,
            self._paid.T @ is_bad,
            bad_counts,
            bad_fractions,
            adjacency @ (is_bad * weights),
            second_hop_sums.round(ROUNDING_DECIMALS) * weights,
        )
        return np.stack(columns, axis=1, dtype=np.float32)


# The last graph that was used for each event graph. A server asks for one cutoff only, and all splits share it.
_graph_cache: WeakKeyDictionary[EventGraph, CounterpartyGraph] = WeakKeyDictionary()
_graph_cache_lock = Lock()


def build_exact_neighborhood_features(
    feature_store: FeatureStore, seeds: TemporalSeeds, known_bad: KnownBadAccounts
) -> FeatureBlock:
    """Return the features of accounts at their decision times, or at the end of the snapshot if that is earlier.

    An account that the snapshot lacks has NaN.
    """
    event_graph = feature_store.event_graph
    node_types = event_graph.snapshot.schema.node_types
    column_names = [
        encoder.name for encoder in feature_store.scalers[NODE_TABLE].attributes for _ in encoder.output_names
    ]
    descriptions = LABEL_DESCRIPTIONS + _describe_means((*["type"] * len(node_types), *column_names, "degree"))
    values = np.full((seeds.example_count, len(descriptions)), np.nan, np.float32)
    cutoffs = seeds.decision_time.clip(max=max(event_graph.latest_time, 0) + 1)
    accounts = seeds.roots[:, 0]
    for cutoff in np.unique(cutoffs).tolist():
        with _graph_cache_lock:
            graph = _graph_cache.get(event_graph)
            if graph is None or graph.cutoff != cutoff:
                graph = _graph_cache[event_graph] = CounterpartyGraph(feature_store, cutoff)
            label_values = graph.get_label_values(known_bad)
        rows = np.flatnonzero((cutoffs == cutoff) & (accounts < event_graph.node_count))
        values[rows] = np.c_[label_values[accounts[rows]], graph.label_free_values[accounts[rows]]]
    return FeatureBlock(descriptions, values)


@lru_cache(8)
def _describe_means(column_names: tuple[str, ...]) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of `label_free_values`. The means are of scaled inputs, so they are not shown."""
    phrase = "the account has {value} counterpart{ies}"
    descriptions = [FeatureDescription(NEIGHBOR_GROUP, "counterparty count", phrase, Unit.COUNT, "counterparty count")]
    for subject in ("counterparties", "counterparties' counterparties"):
        by_name = {
            name: FeatureDescription(
                NEIGHBOR_GROUP,
                f"{name} of the {subject}",
                f"the {escape_braces(name)} of the account's {subject} resembles that around frauds",
                Unit.OPAQUE,
                f"{name} of the counterparties",
            )
            for name in column_names
        }
        descriptions += [by_name[name] for name in column_names]
    return tuple(descriptions)
