"""The temporal sampler's kernels, the trees' neighbor statistics and the GNN's layers, against plain formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from card_data import FAST_FRAUD_CONFIG, generate_card_payments
from conftest import DAY_MILLISECONDS, write_test_snapshot

from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.classifier import GROUP_COUNT, SUM_SCALE, Classifier, ClassifierDimensions
from graphsage_dist.fraud.event_graph import EventGraph, scale_amounts
from graphsage_dist.fraud.feature_store import open_feature_store
from graphsage_dist.fraud.features import build_neighbor_features
from graphsage_dist.fraud.message_sums import _sum_stored_messages
from graphsage_dist.fraud.segment_statistics import compute_segment_means, sum_and_average_columns
from graphsage_dist.fraud.task import ClassificationBatch
from graphsage_dist.fraud.temporal_sampler import NEVER, EdgeFeature, KnownBadAccounts, NodeFeature

LABEL_DELAY = round(FAST_FRAUD_CONFIG.delay_days * DAY_MILLISECONDS)
KNOWN_BAD = KnownBadAccounts(np.arange(0, 360, 3), np.arange(120) * DAY_MILLISECONDS // 2)


@pytest.fixture(scope="module")
def feature_store(tmp_path_factory):
    snapshot = write_test_snapshot(tmp_path_factory.mktemp("snapshots"), generate_card_payments(count=2000))
    times = EventGraph(snapshot, None).transactions.time
    event_graph = EventGraph(snapshot, np.where(np.arange(len(times)) % 5, NEVER, times + LABEL_DELAY))
    scaler = FeatureScaler.fit_table(event_graph.read_nodes(["id"]).drop_columns("id"))
    return open_feature_store(event_graph, FAST_FRAUD_CONFIG, "is_fraud", (scaler, scaler))


def build_seeds(feature_store, rows):
    source, target, amount, time = feature_store.event_graph.transactions.take(np.array(rows))
    return feature_store.event_graph.build_seeds(np.c_[source, target], time, amount, None)


def test_levels_have_the_latest_events_and_their_documented_features(feature_store):
    event_graph = feature_store.event_graph
    seeds = build_seeds(feature_store, range(0, 2000, 50))
    levels = feature_store.sample_levels(seeds, KNOWN_BAD)
    parent_times, parent_amounts = seeds.decision_time.repeat(2), seeds.scaled_amount.repeat(2)
    for level in levels[1:]:
        _, _, amounts, times = event_graph.transactions.take(level.transaction_index)
        amounts, decision_times = scale_amounts(amounts), seeds.decision_time[level.seed_index]
        gaps = times - parent_times[level.parent_index]
        expected_features = {
            EdgeFeature.AGE: np.log1p((decision_times - times) / DAY_MILLISECONDS),
            EdgeFeature.IS_KNOWN_FRAUD: event_graph.known_times[level.transaction_index] < decision_times,
            EdgeFeature.IS_SETTLED: times + LABEL_DELAY < decision_times,
            EdgeFeature.TIME_GAP: np.log1p(abs(gaps) / DAY_MILLISECONDS),
            EdgeFeature.IS_AFTER_PARENT: gaps > 0,
            EdgeFeature.AMOUNT_GAP: np.log1p(30 * abs(amounts - parent_amounts[level.parent_index])),
            EdgeFeature.SCALED_AMOUNT: amounts,
        }
        np.testing.assert_allclose(level.edge_features.T, list(expected_features.values()), rtol=1e-5)
        is_first_root = level.nodes == seeds.roots[level.seed_index, 0]
        is_known_bad = (level.nodes % 3 == 0) & (level.nodes // 3 * DAY_MILLISECONDS // 2 < decision_times)
        np.testing.assert_array_equal(level.node_features[:, NodeFeature.IS_FIRST_ROOT], is_first_root)
        np.testing.assert_array_equal(level.node_features[:, NodeFeature.IS_KNOWN_BAD], is_known_bad & ~is_first_root)
        parent_times, parent_amounts = times, amounts

    _, targets, _, times = event_graph.transactions
    for seed_index, (merchant, time) in enumerate(zip(seeds.roots[:, 1], seeds.decision_time, strict=True)):
        received = np.flatnonzero((targets == merchant) & (times < time))
        expected = received[np.argsort(-times[received])][: FAST_FRAUD_CONFIG.num_neighbors[0]]
        is_received = (levels[1].parent_index == 2 * seed_index + 1) & (levels[1].relation_index == 1)
        np.testing.assert_array_equal(levels[1].transaction_index[is_received], expected)


def test_excluded_transactions_are_not_sampled(feature_store):
    seeds = build_seeds(feature_store, [1500, 1500])
    sampled = np.unique(feature_store.sample_levels(seeds, KNOWN_BAD)[1].transaction_index)
    excluded = np.array([sampled[:3], sampled[3:6]])
    _, first_hop, second_hop = feature_store.sample_levels(seeds._replace(excluded_transactions=excluded), KNOWN_BAD)
    for seed_index, transactions in enumerate(excluded):
        assert set(first_hop.transaction_index[first_hop.seed_index == seed_index]) == {*sampled} - {*transactions}
        assert not np.isin(second_hop.transaction_index[second_hop.seed_index == seed_index], transactions).any()


@pytest.mark.parametrize("overrides", [{}, {"num_neighbors": (5,)}, {"hub_degree": 20}])
def test_neighbor_features_are_the_same_without_the_gnn_inputs(feature_store, overrides):
    feature_store = replace(feature_store, config=replace(FAST_FRAUD_CONFIG, **overrides))
    seeds = build_seeds(feature_store, range(0, 2000, 50))
    expected = build_neighbor_features(seeds, feature_store.sample_levels(seeds, KNOWN_BAD), feature_store.aggregates)
    np.testing.assert_array_equal(feature_store.build_neighbor_features(seeds, KNOWN_BAD).values, expected.values)


def test_segment_statistics_skip_missing_values_and_leave_empty_segments_missing():
    segments = np.array([2, 0, 2])
    values = np.array([[1, np.nan], [5, np.nan], [2, 4]], np.float32)
    np.testing.assert_array_equal(compute_segment_means(segments, values, 3), [[5, np.nan], [np.nan] * 2, [1.5, 4]])
    sums, means = sum_and_average_columns(segments, [values[:, 0]] * 4, 3)
    np.testing.assert_array_equal([sums[:, 3], means[:, 3]], [[5, 0, 3], [5, np.nan, 1.5]])


def run_reference_classifier(classifier, levels):
    """Return the outputs by the formula of `MessagePassingLayer`, with a state and a message for each edge."""
    states = [classifier.node(level.node_features) + classifier.counts(level.log_degrees) for level in levels[:-1]]
    states.append(classifier.node(torch.hstack([levels[-1].node_features, levels[-1].node_inputs.gather()])))
    for layer in classifier.layers:
        for depth, level in enumerate(levels[1 : len(states)]):
            messages = layer.neighbour(states[depth + 1]) + layer.edge(level.edge_features)
            messages = (messages + layer.relation[level.relation_index]).relu()
            segments = level.parent_index * GROUP_COUNT + level.group_index
            is_in_segment = (torch.arange(len(states[depth]) * GROUP_COUNT)[:, None] == segments).float()
            sums = is_in_segment @ messages
            means = sums / is_in_segment.sum(dim=1, keepdim=True).clamp(min=1)
            pooled = [
                values.view(len(states[depth]), sums.shape[1] * GROUP_COUNT) for values in (means, sums * SUM_SCALE)
            ]
            states[depth] = layer.norm(states[depth] + layer.update(torch.hstack([states[depth], *pooled])).relu())
        states.pop()
    embeddings = classifier.head(states[0].view(len(states[0]) // 2, -1))
    return torch.hstack([classifier.score(embeddings), embeddings])


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("rows", "fanouts"),
    [(range(1000, 2000, 50), (10, 2)), ([900], (3,)), ([900], (2, 2, 2)), ([0], (10, 2))],
    ids=["more edges than nodes", "one hop", "three hops", "no edges"],
)
def test_classifier_outputs_and_gradients_match_the_formula(feature_store, monkeypatch, rows, fanouts, is_fused):
    if not is_fused:  # as on a GPU
        monkeypatch.setattr("graphsage_dist.fraud.classifier.sum_messages", _sum_stored_messages)
    feature_store = replace(feature_store, config=replace(FAST_FRAUD_CONFIG, num_neighbors=fanouts))
    levels = feature_store.sample_levels(build_seeds(feature_store, rows), KNOWN_BAD)
    batch = ClassificationBatch.from_arrays(levels, np.zeros((len(rows), 0), np.float32), np.zeros(0))
    batch = batch.to(torch.device("cpu")) if not is_fused else batch
    widths = levels[0].node_features.shape[1], levels[1].edge_features.shape[1], levels[0].log_degrees.shape[1]
    torch.manual_seed(0)
    classifier = Classifier(ClassifierDimensions(*widths, 2, 0, 12, len(fanouts)))
    for layer in classifier.layers:
        torch.nn.init.normal_(layer.relation)

    results = []
    for outputs in (
        classifier(batch.levels, batch.tabular_features),
        run_reference_classifier(classifier, batch.levels),
    ):
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), [*classifier.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
