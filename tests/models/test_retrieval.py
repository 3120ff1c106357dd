"""The exact and the estimated retrieval metric, on constructed vectors."""

import numpy as np
import pytest

from graphsage_dist.models import retrieval
from graphsage_dist.models.ranking import compute_auc
from graphsage_dist.models.retrieval import (
    RECALL,
    EmbeddedNodes,
    NewPairs,
    compute_retrieval_metrics,
    estimate_recall,
    is_recall_at_chance,
)

NODE_COUNT, TOWN_SIZE, REGION_SIZE = 40_000, 50, 2000


def build_group_vectors(node_count, group_size, noise=0.05):
    """Return unit vectors that are equal, except for `noise`, within each range of `group_size` nodes."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(node_count // group_size, 32)).repeat(group_size, 0)
    vectors += noise * rng.normal(size=vectors.shape)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def sample_town_pairs(node_count, pair_count):
    rng = np.random.default_rng(1)
    sources = rng.integers(node_count, size=pair_count)
    offsets = (sources + rng.integers(1, TOWN_SIZE, size=pair_count)) % TOWN_SIZE
    return np.stack([sources, sources // TOWN_SIZE * TOWN_SIZE + offsets], axis=1)


def compute_exact_metrics(vectors, pairs):
    return compute_retrieval_metrics({"PAID": NewPairs(pairs, vectors, vectors, True)})[0]


def estimate_from_sample(vectors, pairs, sample):
    sources, targets, uniform = (EmbeddedNodes(0, indices, vectors[indices]) for indices in (*pairs.T, sample))
    return estimate_recall([(sources, targets)], {0: uniform}, [len(vectors)])


@pytest.mark.parametrize(("group_size", "expected_recall"), [(TOWN_SIZE, 1), (REGION_SIZE, 100 / REGION_SIZE)])
def test_recall_separates_town_level_from_region_level_vectors_with_high_auc(group_size, expected_recall):
    vectors = build_group_vectors(NODE_COUNT, group_size)
    pairs = sample_town_pairs(NODE_COUNT, 2000)
    sample = np.random.default_rng(2).integers(NODE_COUNT, size=4096)
    sources, targets = vectors[pairs.T]

    assert compute_auc((sources * targets).sum(1), (sources * vectors[sample[:2000]]).sum(1)) > 0.96
    assert compute_exact_metrics(vectors, pairs)[RECALL] == pytest.approx(expected_recall, abs=0.02)
    assert estimate_from_sample(vectors, pairs, sample) == pytest.approx(expected_recall, abs=0.03)


@pytest.mark.parametrize("has_one_node_type", [True, False])
def test_exact_recall_matches_full_sort(has_one_node_type):
    vectors = build_group_vectors(2500, TOWN_SIZE, noise=2)
    pairs = sample_town_pairs(2500, 700)
    cosines = vectors[pairs[:, 0]] @ vectors.T
    if has_one_node_type:
        cosines[np.arange(len(pairs)), pairs[:, 0]] = -np.inf
    expected_recall = (np.argsort(-cosines)[:, :100] == pairs[:, 1:]).any(1).mean()

    metrics, _ = compute_retrieval_metrics({"PAID": NewPairs(pairs, vectors, vectors, has_one_node_type)})

    assert 0.1 < expected_recall < 0.9
    expected_chance = 100 / (2500 - has_one_node_type)
    assert metrics == pytest.approx(
        {RECALL: expected_recall, "recall_chance": expected_chance, "recall_pairs": 700, "candidates": 2500}
    )


def test_estimate_is_exact_if_sample_has_every_node_repeatedly():
    vectors = build_group_vectors(2500, TOWN_SIZE, noise=2)
    pairs = sample_town_pairs(2500, 700)
    estimate = estimate_from_sample(vectors, pairs, np.tile(np.arange(2500), 2))
    assert estimate == pytest.approx(compute_exact_metrics(vectors, pairs)[RECALL])


def test_source_and_target_do_not_outrank_target():
    angles = np.linspace(0, 3, 150)
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    assert [compute_exact_metrics(vectors, np.array([[0, target]]))[RECALL] for target in (100, 101)] == [1, 0]


def test_collapsed_vectors_score_at_chance():
    vectors = build_group_vectors(5000, 5000, noise=0)
    pairs = sample_town_pairs(5000, 300)
    metrics = compute_exact_metrics(vectors, pairs)
    assert metrics[RECALL] == pytest.approx(metrics["recall_chance"])
    assert is_recall_at_chance(metrics)
    assert estimate_from_sample(vectors, pairs, np.arange(0, 5000, 5)) == pytest.approx(100 / 5000, rel=0.01)


def test_nan_vectors_retrieve_nothing():
    assert compute_exact_metrics(np.full((500, 4), np.nan, np.float32), sample_town_pairs(500, 10))[RECALL] == 0


def test_sample_is_limited_by_comparisons_and_edge_types_are_weighted_by_all_pairs(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_COMPARISONS", 100_000)
    towns, collapsed = build_group_vectors(1000, TOWN_SIZE), build_group_vectors(500, 500, noise=0)
    overall, by_type = compute_retrieval_metrics(
        {
            "frequent": NewPairs(sample_town_pairs(1000, 3000), towns, towns, True),
            "rare": NewPairs(sample_town_pairs(500, 1000), collapsed, collapsed, False),
            "absent": NewPairs(np.empty((0, 2), int), towns, towns, True),
        }
    )
    assert {name: metrics["recall_pairs"] for name, metrics in by_type.items()} == {"frequent": 63, "rare": 75}
    assert overall[RECALL] == pytest.approx(0.75 * 1 + 0.25 * 0.2)
    assert (overall["recall_pairs"], overall["candidates"]) == (138, 875)


@pytest.mark.parametrize(
    ("recall", "chance", "pair_count", "expected"),
    [
        (0.11, 0.1, 1000, True),
        (0.13, 0.1, 1000, False),
        (0, 0.1, 50, False),
        (1, 1, 1000, False),
        (None, None, 0, False),
    ],
)
def test_recall_is_at_chance_only_with_enough_pairs_and_candidates(recall, chance, pair_count, expected):
    assert is_recall_at_chance({RECALL: recall, "recall_chance": chance, "recall_pairs": pair_count}) == expected
