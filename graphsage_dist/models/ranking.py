"""Ranking metrics: the ROC AUC of link prediction, and the precision and recall of fraud scores."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.models.losses import LinkEmbeddings
from graphsage_dist.utils.arrays import find_group_starts

PRECISION_CUTOFFS = (20, 50, 100)
MIN_DENOMINATOR = 1e-9


def count_outranked_negatives(embeddings: LinkEmbeddings) -> Tensor:
    """Return a (2, 2) tensor to sum over batches: [AUC · n, n] for the in-batch and then for the uniform negatives.

    n counts the (source, negative) pairs, without false negatives. The AUC ranks the positive pairs against them by
    cosine similarity.
    """
    sources = F.normalize(embeddings.sources)
    targets = F.normalize(embeddings.targets)
    uniform = F.normalize(embeddings.uniform)
    positive_scores = (sources * targets).sum(1)
    labels = embeddings.labels
    counts = []
    for candidates, false_mask in ((targets, labels.false_in_batch_mask), (uniform, labels.false_uniform_mask)):
        negative_scores = (sources @ candidates.T).numpy(force=True)[~false_mask.numpy(force=True)]
        outranked_fraction = compute_auc(positive_scores.numpy(force=True), negative_scores) or 0
        counts.append([outranked_fraction * len(negative_scores), len(negative_scores)])
    return torch.tensor(counts, dtype=torch.float32, device=positive_scores.device)


def compute_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float | None:
    """Return the probability that a positive outscores a negative, with a tie as half, or None if either is empty."""
    if not len(positive_scores) or not len(negative_scores):
        return None
    sorted_negatives = np.sort(negative_scores)
    below_counts = sorted_negatives.searchsorted(positive_scores)
    below_or_equal_counts = sorted_negatives.searchsorted(positive_scores, "right")
    return float((below_counts + below_or_equal_counts).mean() / (2 * len(sorted_negatives)))


def compute_validation_score(auc: float, auc_uniform: float, recall: float) -> float:
    """Return the `score` that early stopping and sweeps maximize, from 0 to 2: the mean of the AUCs plus the recall."""
    return (auc + auc_uniform) / 2 + recall


class Ranking:
    """Examples with boolean labels, sorted by descending score. Those with equal scores count as randomly ordered."""

    def __init__(self, scores: np.ndarray, labels: np.ndarray) -> None:
        self.order = np.argsort(-scores, kind="stable")
        self.labels = labels[self.order]
        self.last_tie_indices = np.r_[find_group_starts(scores[self.order])[1:], len(scores)] - 1  # per distinct score

    def compute_metrics(self, weights: np.ndarray, alert_fraction: float) -> dict[str, float]:
        """Return the PR AUC, the precision at each cutoff, and the recall in the top `alert_fraction` of the examples.

        `weights` says how many times each example counts, in the order of the constructor's `scores`.
        """
        weights = weights[self.order]
        alert_counts = np.r_[0, weights.cumsum()[self.last_tie_indices]]  # at each threshold, from the highest
        hit_counts = np.r_[0, (weights * self.labels).cumsum()[self.last_tie_indices]]
        example_count = alert_counts[-1]
        positive_count = max(hit_counts[-1], MIN_DENOMINATOR)
        weighted_precisions = np.diff(hit_counts) * hit_counts[1:] / np.maximum(alert_counts[1:], MIN_DENOMINATOR)
        metrics = {"pr_auc": weighted_precisions.sum() / positive_count}
        for cutoff in PRECISION_CUTOFFS:
            hit_count = np.interp(cutoff, alert_counts, hit_counts)
            metrics[f"precision_at_{cutoff}"] = hit_count / max(min(cutoff, example_count), 1)
        metrics["recall_at_budget"] = (
            np.interp(alert_fraction * example_count, alert_counts, hit_counts) / positive_count
        )
        return {name: float(value) for name, value in metrics.items()}
