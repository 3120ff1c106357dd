"""The retrieval metric: how often a new pair's target is among the 100 nodes of its type nearest to the source.

An AUC against random negatives stays high if the embeddings keep only coarse structure, such as regions. This does not.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsage_dist.utils.arrays import iter_chunk_slices

RECALL = "recall_at_100"
RECALL_CUTOFF = 100
RETRIEVAL_METRICS = (RECALL, "recall_chance", "recall_pairs", "candidates")
MAX_COMPARISONS = 10**10  # sampled pairs times candidates, over all edge types
MAX_RECALL_PAIRS = 20_000  # of each edge type
MIN_RECALL_PAIRS = 200  # with fewer, the recall is too noisy for a warning
TIE_TOLERANCE = 1e-6  # float32 cosines of identical vectors differ by less than this
PAIR_BLOCK_SIZE, CANDIDATE_BLOCK_SIZE = 512, 1024  # the shape of a cosine matrix that fits the CPU's cache


class NewPairs(NamedTuple):
    """One edge type's pairs to retrieve, with the unit vectors of all nodes of its source type and its target type."""

    pairs: np.ndarray  # (pairs, 2) rows of `source_vectors` and of `target_vectors`
    source_vectors: np.ndarray
    target_vectors: np.ndarray  # the candidates
    has_one_node_type: bool


class EmbeddedNodes(NamedTuple):
    """Nodes of one type, possibly repeated, with their unit vectors."""

    node_type_index: int
    indices: np.ndarray  # (n,) among the nodes of that type
    vectors: np.ndarray  # (n, dimensions)


def compute_retrieval_metrics(
    pairs_by_type: Mapping[str, NewPairs],
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the RETRIEVAL_METRICS overall and by edge type. Edge types without pairs are omitted.

    `recall_pairs` pairs are sampled with a fixed seed, and each is ranked against all `candidates` nodes of its
    target's type. `recall_chance` is the expected recall of random vectors. The overall metrics weight each edge type
    by its number of pairs, except for `recall_pairs`, which is a sum.
    """
    pair_counts = {edge_type: len(new.pairs) for edge_type, new in pairs_by_type.items() if len(new.pairs)}
    if not pair_counts:
        return get_empty_retrieval_metrics(), {}
    weights = np.array(list(pair_counts.values())) / sum(pair_counts.values())
    # Half of the comparisons are divided equally, so that a rare edge type also gets a sample.
    comparison_counts = MAX_COMPARISONS * (weights + 1 / len(weights)) / 2
    metrics_by_type = {
        edge_type: _compute_edge_type_metrics(pairs_by_type[edge_type], comparison_count)
        for edge_type, comparison_count in zip(pair_counts, comparison_counts, strict=True)
    }
    values = {name: [metrics[name] for metrics in metrics_by_type.values()] for name in RETRIEVAL_METRICS}
    means = {name: float(np.average(values[name], weights=weights)) for name in RETRIEVAL_METRICS}
    counts = {"recall_pairs": sum(values["recall_pairs"]), "candidates": round(means["candidates"])}
    return means | counts, metrics_by_type


def get_empty_retrieval_metrics() -> dict[str, Any]:
    """Return the RETRIEVAL_METRICS of no pairs."""
    return dict.fromkeys(RETRIEVAL_METRICS) | {"recall_pairs": 0}


def describe_recall(metrics: Mapping[str, Any]) -> str:
    """Return a phrase for a warning, with the RETRIEVAL_METRICS of at least one pair."""
    return (
        f"{RECALL} is {metrics[RECALL]:.3g} on {metrics['recall_pairs']:,} new pairs among "
        f"{metrics['candidates']:,} candidates (random vectors score {metrics['recall_chance']:.3g})"
    )


def is_recall_at_chance(metrics: Mapping[str, Any]) -> bool:
    """Return whether the recall in `metrics` is at most two standard errors above that of random vectors.

    Return False if there are too few pairs to tell, or so few candidates that random vectors retrieve most pairs.
    """
    pair_count = metrics.get("recall_pairs", 0)
    if pair_count < MIN_RECALL_PAIRS or metrics["recall_chance"] > 0.5:
        return False
    chance = metrics["recall_chance"]
    return metrics[RECALL] <= chance + 2 * math.sqrt(chance * (1 - chance) / pair_count)


def estimate_recall(
    pairs: Iterable[tuple[EmbeddedNodes, EmbeddedNodes]],
    uniform_samples: Mapping[int, EmbeddedNodes],
    node_counts: Sequence[int],
) -> float:
    """Estimate the recall of `pairs` (sources, targets) from a uniform sample of each target type, by type index.

    Each of the n distinct sampled nodes of a type represents N / n of its N nodes. If N / n exceeds RECALL_CUTOFF, the
    estimate is closer to the recall at N / n, and so too high.
    """
    probabilities = []
    for sources, targets in pairs:
        sample = uniform_samples[targets.node_type_index]
        candidate_indices, sample_rows = np.unique(sample.indices, return_index=True)
        excluded_indices = np.stack(
            [nodes.indices for nodes in (sources, targets) if nodes.node_type_index == targets.node_type_index], axis=1
        )
        is_sampled = np.isin(excluded_indices, candidate_indices)
        probabilities.append(
            _compute_retrieval_probabilities(
                sources.vectors,
                targets.vectors,
                sample.vectors[sample_rows],
                excluded_rows=np.where(is_sampled, candidate_indices.searchsorted(excluded_indices), -1),
                candidate_weight=node_counts[targets.node_type_index] / len(candidate_indices),
            )
        )
    return float(np.concatenate(probabilities).mean())


def _compute_edge_type_metrics(new: NewPairs, comparison_count: float) -> dict[str, Any]:
    """Return the RETRIEVAL_METRICS of as many sampled pairs as `comparison_count` cosines allow."""
    candidate_count = len(new.target_vectors)
    sample_size = min(len(new.pairs), MAX_RECALL_PAIRS, math.ceil(comparison_count / candidate_count))
    pairs = new.pairs[np.random.default_rng(0).choice(len(new.pairs), sample_size, replace=False)]
    probabilities = _compute_retrieval_probabilities(
        new.source_vectors[pairs[:, 0]],
        new.target_vectors[pairs[:, 1]],
        new.target_vectors,
        excluded_rows=pairs if new.has_one_node_type else pairs[:, 1:],
    )
    return {
        RECALL: float(probabilities.mean()),
        "recall_chance": min(RECALL_CUTOFF / (candidate_count - new.has_one_node_type), 1.0),
        "recall_pairs": sample_size,
        "candidates": candidate_count,
    }


def _compute_retrieval_probabilities(
    sources: np.ndarray,
    targets: np.ndarray,
    candidates: np.ndarray,
    excluded_rows: np.ndarray,
    candidate_weight: float = 1.0,
) -> np.ndarray:
    """Return each pair's probability that fewer than RECALL_CUTOFF candidates outrank its target, with random ties.

    The first three arguments are unit vectors. `excluded_rows` (pairs, 1 or 2) has the rows of `candidates` that are a
    pair's own nodes, or -1. Each candidate counts `candidate_weight` times. Counting needs no nearest-neighbor search,
    and stops for a pair as soon as it reaches the cutoff.
    """
    target_cosines = np.einsum("ij,ij->i", sources, targets)
    higher_counts = np.where(np.isfinite(target_cosines), 0.0, np.inf)
    tie_counts = np.zeros(len(sources))
    for pair_block in iter_chunk_slices(len(sources), PAIR_BLOCK_SIZE):
        pair_rows = np.arange(len(sources))[pair_block]
        for block in iter_chunk_slices(len(candidates), CANDIDATE_BLOCK_SIZE):
            pair_rows = pair_rows[higher_counts[pair_rows] * candidate_weight < RECALL_CUTOFF]
            if not len(pair_rows):
                break
            cosines = sources[pair_rows] @ candidates[block].T
            columns = excluded_rows[pair_rows] - block.start
            is_in_block = (columns >= 0) & (columns < cosines.shape[1])
            cosines[is_in_block.nonzero()[0], columns[is_in_block]] = -np.inf
            # In a large graph, most rows have nothing to count.
            has_match = cosines.max(1) >= target_cosines[pair_rows] - TIE_TOLERANCE
            matched_rows = pair_rows[has_match]
            margins = cosines[has_match] - target_cosines[matched_rows, None]
            higher_count = (margins > TIE_TOLERANCE).sum(1, np.int32)
            higher_counts[matched_rows] += higher_count
            tie_counts[matched_rows] += (margins >= -TIE_TOLERANCE).sum(1, np.int32) - higher_count
    return ((RECALL_CUTOFF - higher_counts * candidate_weight) / (tie_counts * candidate_weight + 1)).clip(0, 1)
