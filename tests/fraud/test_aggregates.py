"""Point-in-time aggregates, stored and overlaid, against their definition."""

from types import SimpleNamespace

import numpy as np
import pytest

from graphsage_dist.fraud.aggregates import TemporalAggregates
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.serving.overlay_aggregates import OverlayAggregates

NODE_COUNT = 12


def generate_transactions(count, node_count, seed):
    """Return transactions in time order, with equal times, self-loops, links and missing amounts."""
    rng = np.random.default_rng(seed)
    source, target = (node_count * rng.random((2, count)) ** 3).astype(np.int64)
    amounts = np.where(rng.random(count) < 0.1, np.nan, rng.normal(20, 30, count))
    times = np.where(rng.random(count) < 0.1, NO_TIME, rng.integers(60, size=count) * DAY_MILLISECONDS)
    return Transactions(source, target, amounts, np.sort(times))


def build_aggregates(transactions, window_days):
    """Return the aggregates of an event graph in which every fifth transaction is reported at its own time."""
    indices = np.r_[: len(transactions.time), : len(transactions.time) : 5]
    indices = indices[transactions.time[indices].argsort(kind="stable")]
    events = {"event_transactions": indices, "event_times": transactions.time[indices]}
    return TemporalAggregates(SimpleNamespace(transactions=transactions, node_count=NODE_COUNT, **events), window_days)


def compute_expected_features(transactions, node, time, window_days):
    ages = (time - transactions.time) / DAY_MILLISECONDS
    features = []
    for nodes, counterparties in (transactions[:2], transactions[1::-1]):
        for days in (1, 7, 30, 1000):
            mask = (nodes == node) & (ages > 0) & (ages <= min(days, window_days or days))
            amounts = np.nan_to_num(transactions.amount[mask])
            features += [len(amounts), amounts.mean() if mask.any() else np.nan]
        if not mask.any():
            features += [np.nan] * 7
            continue
        unlimited = [np.nan] * 3 if window_days else [len(set(counterparties[mask])), amounts.max(), amounts.min()]
        features += [amounts.sum(), amounts.std(), *unlimited, ages[mask].max(), ages[mask].min()]
    return features


@pytest.mark.parametrize("window_days", [None, 10])
def test_stored_aggregates_equal_their_definition(window_days):
    transactions = generate_transactions(300, NODE_COUNT, seed=0).take(np.random.default_rng(0).permutation(300))
    nodes, times = np.mgrid[: NODE_COUNT + 2, : 100 * DAY_MILLISECONDS : 7 * DAY_MILLISECONDS].reshape(2, -1)
    expected = [
        compute_expected_features(transactions, *query, window_days) for query in zip(nodes, times, strict=True)
    ]
    actual = build_aggregates(transactions, window_days).compute_features(nodes, times)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("window_days", [None, 10])
def test_each_subjects_roots_see_only_its_own_new_payments(window_days):
    stored = generate_transactions(100, NODE_COUNT, seed=0)
    new = generate_transactions(90, NODE_COUNT + 3, seed=1)
    roots = np.array([[0, 1], [0, 0], [NODE_COUNT + 1, 1]])
    time = 60 * DAY_MILLISECONDS
    seeds = SimpleNamespace(roots=roots, decision_event=1000 + np.arange(3), decision_time=np.full(3, time))
    transaction_indices = np.arange(90).reshape(-1, 3).T
    base = build_aggregates(stored, window_days)
    overlay = OverlayAggregates(base, seeds, new, np.repeat(np.arange(3), 30), transaction_indices.ravel())

    nodes = np.arange(NODE_COUNT + 3)
    for subject_roots, bound, indices in zip(roots, seeds.decision_event, transaction_indices, strict=True):
        extended = Transactions(*map(np.concatenate, zip(stored, new.take(indices), strict=True)))
        expected = [
            compute_expected_features(extended if node in subject_roots else stored, node, time, window_days)
            for node in nodes
        ]
        actual = overlay.compute_features(nodes, np.full_like(nodes, time), np.full_like(nodes, bound))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
