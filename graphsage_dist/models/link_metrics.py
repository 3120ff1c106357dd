"""Metrics of how well the final embeddings separate connected pairs of nodes from unconnected pairs."""

from typing import Any, NamedTuple

import numpy as np
import torch

from graphsage_dist.graph.relations import SOURCE_SIDE, TARGET_SIDE, get_forward_relation_index
from graphsage_dist.graph.schema import ALL_PAIRS, VALIDATION_PAIRS
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.models.ranking import compute_auc, compute_validation_score
from graphsage_dist.models.retrieval import RECALL, NewPairs, compute_retrieval_metrics, get_empty_retrieval_metrics
from graphsage_dist.utils.arrays import pack_pair_keys

MAX_SAMPLED_PAIRS = 50_000  # from each pair set of each edge type
NEGATIVES_PER_PAIR = 5  # for each validation pair
HISTOGRAM_BIN_COUNT = 40  # for cosines from -1 to 1
PAIR_CLASSES = ("connected", "unconnected")
AUC_METRICS = ("auc", "auc_uniform")


class PairCosines(NamedTuple):
    """The cosine similarities of sampled pairs of nodes."""

    connected: np.ndarray
    unconnected: np.ndarray


def compute_link_metrics(view: SnapshotView, vectors: np.ndarray) -> dict[str, Any]:
    """Return the mean cosines of connected and unconnected pairs, and the AUCs and recall of predicting new pairs.

    `vectors` has a unit vector for each node of `view`, ordered by node type. A new pair first transacts after
    `view.cutoff`. The negatives of `auc` shuffle the new pairs' targets, so that popularity alone scores 0.5. Those of
    `auc_uniform` have uniformly sampled targets. The overall AUCs weight each edge type by its number of new pairs.
    """
    rng = np.random.default_rng(0)
    pair_counts = view.topology.pair_counts
    cosines_by_type = {}
    aucs_by_type: dict[str, Any] = {}
    new_pairs_by_type = {}
    for edge_type_index, edge_type in enumerate(map(str, view.schema.edge_types)):
        relation_index = get_forward_relation_index(edge_type_index)
        if relation_index not in pair_counts[ALL_PAIRS]:
            continue
        scorer = _PairScorer(view, edge_type_index, vectors, rng)
        edges = scorer.sample_pairs(scorer.edges)
        new_pairs = scorer.sample_pairs(scorer.new_pairs)

        random_sources = scorer.sample_nodes(SOURCE_SIDE, len(edges))
        random_targets = scorer.sample_nodes(TARGET_SIDE, len(edges))
        unconnected_cosines = scorer.compute_unconnected_cosines(random_sources, random_targets)
        cosines_by_type[edge_type] = PairCosines(scorer.compute_cosines(*edges.T), unconnected_cosines)

        new_sources, new_targets = new_pairs.T
        positive_cosines = scorer.compute_cosines(new_sources, new_targets)
        sources = np.repeat(new_sources, NEGATIVES_PER_PAIR)
        shuffled_targets = rng.permutation(np.repeat(new_targets, NEGATIVES_PER_PAIR))
        uniform_targets = scorer.sample_nodes(TARGET_SIDE, len(sources))
        aucs_by_type[edge_type] = {
            "new_pairs": pair_counts[VALIDATION_PAIRS].get(relation_index, 0),
            "auc": compute_auc(positive_cosines, scorer.compute_unconnected_cosines(sources, shuffled_targets)),
            "auc_uniform": compute_auc(positive_cosines, scorer.compute_unconnected_cosines(sources, uniform_targets)),
        }
        source_vectors, target_vectors = scorer.vectors_by_side[SOURCE_SIDE], scorer.vectors_by_side[TARGET_SIDE]
        new_pairs_by_type[edge_type] = NewPairs(
            scorer.new_pairs, source_vectors, target_vectors, scorer.has_one_node_type
        )
    return summarize_link_metrics(cosines_by_type, aucs_by_type, new_pairs_by_type)


def summarize_link_metrics(
    cosines_by_type: dict[str, PairCosines], aucs_by_type: dict[str, Any], new_pairs_by_type: dict[str, NewPairs]
) -> dict[str, Any]:
    """Return the link metrics of metrics.json. The AUCs and the recall of an edge type without new pairs are None."""
    aucs = {name: _average_auc(aucs_by_type, name) for name in AUC_METRICS}
    retrieval, retrieval_by_type = compute_retrieval_metrics(new_pairs_by_type)
    score = None
    if retrieval[RECALL] is not None:  # an AUC is None if no unconnected pair was sampled
        auc, auc_uniform = (0.5 if value is None else value for value in aucs.values())
        score = compute_validation_score(auc, auc_uniform, retrieval[RECALL])
    summary = _summarize_cosines(cosines_by_type)
    for edge_type, metrics in summary["edge_types"].items():
        metrics |= aucs_by_type.get(edge_type, {"new_pairs": 0, **dict.fromkeys(AUC_METRICS)})
        metrics |= retrieval_by_type.get(edge_type, get_empty_retrieval_metrics())
    return aucs | retrieval | {"score": score} | summary


def _summarize_cosines(cosines_by_type: dict[str, PairCosines]) -> dict[str, Any]:
    """Return each edge type's mean cosines and their gap, and histograms of the cosines of all types."""
    metrics_by_type = {}
    histograms = np.zeros((len(PAIR_CLASSES), HISTOGRAM_BIN_COUNT), int)
    for edge_type, cosines in cosines_by_type.items():
        for histogram, values in zip(histograms, cosines, strict=True):
            counts, _ = np.histogram(values.clip(-1, 1), HISTOGRAM_BIN_COUNT, (-1, 1))
            histogram += counts
        connected_mean = float(cosines.connected.mean())
        unconnected_mean = float(cosines.unconnected.mean()) if len(cosines.unconnected) else None
        metrics_by_type[edge_type] = {
            "connected": connected_mean,
            "unconnected": unconnected_mean,
            "gap": None if unconnected_mean is None else connected_mean - unconnected_mean,
        }
    histograms_by_class = dict(zip(PAIR_CLASSES, histograms.tolist(), strict=True))
    return {"edge_types": metrics_by_type, "cosine_histograms": histograms_by_class}


def compute_cosine_gap(metrics: dict[str, Any]) -> float | None:
    """Return the mean cosine of connected pairs minus that of unconnected pairs, or None if a histogram is empty."""
    histograms = [metrics["cosine_histograms"][pair_class] for pair_class in PAIR_CLASSES]
    if not all(map(sum, histograms)):
        return None
    bin_centers = (2 * np.arange(HISTOGRAM_BIN_COUNT) + 1) / HISTOGRAM_BIN_COUNT - 1
    connected_mean, unconnected_mean = (np.average(bin_centers, weights=counts) for counts in histograms)
    return round(float(connected_mean - unconnected_mean), 4)


def _average_auc(aucs_by_type: dict[str, Any], name: str) -> float | None:
    """Return the mean of the metric `name` over the edge types that have it, weighted by their new pairs."""
    scored_types = [metrics for metrics in aucs_by_type.values() if metrics[name] is not None]
    if not scored_types:
        return None
    weights = [metrics["new_pairs"] for metrics in scored_types]
    return float(np.average([metrics[name] for metrics in scored_types], weights=weights))


class _PairScorer:
    """Samples (source, target) pairs of one edge type, and computes their cosines."""

    def __init__(self, view: SnapshotView, edge_type_index: int, vectors: np.ndarray, rng: np.random.Generator) -> None:
        self.rng = rng
        source_type, target_type = view.schema.endpoint_types[edge_type_index]
        self.has_one_node_type = source_type == target_type
        vectors_by_type = np.split(vectors, np.cumsum(view.topology.node_counts))
        self.vectors_by_side = {SOURCE_SIDE: vectors_by_type[source_type], TARGET_SIDE: vectors_by_type[target_type]}
        relation_index = get_forward_relation_index(edge_type_index)
        self.edges = view.topology.get_pairs(ALL_PAIRS, relation_index)
        self.new_pairs = view.topology.get_pairs(VALIDATION_PAIRS, relation_index)
        self.adjacency = view.topology.get_adjacency(relation_index)
        self.new_pair_keys = pack_pair_keys(*self.new_pairs.T)  # ascending

    def sample_pairs(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[self.rng.choice(len(pairs), min(len(pairs), MAX_SAMPLED_PAIRS), replace=False)]

    def sample_nodes(self, side: int, count: int) -> np.ndarray:
        return self.rng.integers(len(self.vectors_by_side[side]), size=count)

    def compute_cosines(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        source_vectors = self.vectors_by_side[SOURCE_SIDE].take(sources, axis=0)
        target_vectors = self.vectors_by_side[TARGET_SIDE].take(targets, axis=0)
        return np.einsum("ij,ij->i", source_vectors, target_vectors)

    def compute_unconnected_cosines(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the cosines of the pairs that are not an edge, a new pair or a self-loop."""
        keys = pack_pair_keys(sources, targets)
        is_unconnected = self.new_pair_keys.searchsorted(keys) == self.new_pair_keys.searchsorted(keys, "right")
        is_unconnected &= ~self.adjacency.has_edges(torch.tensor(sources), torch.tensor(targets)).numpy()
        if self.has_one_node_type:
            is_unconnected &= sources != targets
        return self.compute_cosines(sources[is_unconnected], targets[is_unconnected])
