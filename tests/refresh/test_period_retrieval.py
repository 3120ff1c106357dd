"""The monitor's retrieval metric, and its warnings."""

import numpy as np
import pyarrow as pa
import pytest
from conftest import build_payment_table, write_test_snapshot

from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.refresh.period_retrieval import check_period_retrieval, compute_period_retrieval


def build_arc_embeddings(ids):
    """Return embeddings whose distance from the first one grows in the order of `ids`."""
    angles = np.linspace(0, 3, len(ids))
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    return Embeddings(pa.table({"id": ids, "type": [node_id[0] for node_id in ids]}), vectors)


def build_metrics(recall, pair_count=1000, chance=0.001):
    return {"recall_at_100": recall, "recall_chance": chance, "recall_pairs": pair_count, "candidates": 100_000}


def test_previous_embeddings_are_scored_only_on_new_pairs_of_nodes_that_they_have(tmp_path):
    merchants = [f"m{index}" for index in range(200)]
    history = [("a2", merchant, 1, 0) for merchant in [*merchants, "m-unembedded"]] + [("a1", "m0", 1, 0)]
    new_targets = ["m99", "m100", "m101", "m150", "m0", "m-unembedded", "m-new"]
    rows = build_payment_table(*history, *[("a1", target, 1, 5) for target in new_targets])
    previous = build_arc_embeddings(["a1", "m-retired", "a2", *merchants])

    metrics = compute_period_retrieval(write_test_snapshot(tmp_path, rows), previous, 5 * DAY_MILLISECONDS)

    assert metrics == {"recall_at_100": 0.25, "recall_chance": 0.5, "recall_pairs": 4, "candidates": 200}


@pytest.mark.parametrize("previous_end_day", [1, 3, 9], ids=["no earlier node", "no new pair", "no later payment"])
def test_period_without_new_pairs_has_no_recall_and_no_warning(tmp_path, previous_end_day):
    snapshot = write_test_snapshot(tmp_path, build_payment_table(("a1", "m1", 1, 2), ("a1", "m1", 1, 5)))
    previous = build_arc_embeddings(["a1", "m1"])
    metrics = compute_period_retrieval(snapshot, previous, previous_end_day * DAY_MILLISECONDS)
    assert (metrics["recall_at_100"], metrics["recall_pairs"]) == (None, 0)
    assert check_period_retrieval(metrics, [build_metrics(0.5)]) == []


def test_collapsed_recall_is_reported_with_its_candidates():
    [warning] = check_period_retrieval(build_metrics(0.1), [build_metrics(0.5), {}, build_metrics(0.6)])
    assert "recall_at_100 is 0.1 on 1,000 new pairs among 100,000 candidates" in warning
    assert warning.endswith("usually 0.55")


def test_recall_at_chance_is_reported_without_a_baseline():
    [warning] = check_period_retrieval(build_metrics(0.001), [])
    assert warning.endswith("no better than chance")


@pytest.mark.parametrize(
    ("metrics", "earlier_metrics"),
    [
        (build_metrics(0.3), build_metrics(0.5)),
        (build_metrics(0, pair_count=50), build_metrics(0.5)),
        (build_metrics(0.1), build_metrics(0.5, pair_count=50)),
        (build_metrics(0.004), build_metrics(0.01)),
    ],
    ids=["moderate decline", "few pairs", "few earlier pairs", "few retrieved pairs"],
)
def test_noise_causes_no_warning(metrics, earlier_metrics):
    assert check_period_retrieval(metrics, [earlier_metrics]) == []
