"""Ranking metrics of fraud scores with bootstrap confidence intervals, and the calibration of the scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from graphsage_dist.models.ranking import Ranking

BOOTSTRAP_SAMPLE_COUNT = 200
INTERVAL_PERCENTILES = (2.5, 97.5)
BOOTSTRAP_TOP_COUNT = 5000  # of each model's ranking; the bootstrap uses all of these, and a sample of the rest
BOOTSTRAP_REST_COUNT = 20_000
CALIBRATION_BIN_EDGES = (0, 0.001, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
FALLBACK_SLOPE = 1e-3  # nearly flat, but it preserves the order of the scores


class Calibration(NamedTuple):
    """Platt scaling: probability = sigmoid(slope × logit + intercept). scorer.json stores the fields by position."""

    slope: float
    intercept: float

    def to_probability(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.slope * logits + self.intercept)


def compare_models(
    scores_by_model: Mapping[str, np.ndarray],
    labels: np.ndarray,
    accounts: np.ndarray,
    alert_fraction: float,
    seed: int,
    weights: np.ndarray | None = None,
) -> dict[str, dict[str, Any]]:
    """Return each model's metrics, and under "gains" the 95% intervals of its gain over each model before it.

    Each array has a row for each example. The bootstrap resamples `accounts`, since one account's examples are
    correlated. Recall is measured among the top `alert_fraction` of the examples. `weights` undo a downsampling.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    rankings = {name: Ranking(scores, labels) for name, scores in scores_by_model.items()}
    rng = np.random.default_rng(seed)
    sampling_rates = np.where(labels, 1, min(1, BOOTSTRAP_REST_COUNT / len(labels)))
    for ranking in rankings.values():
        sampling_rates[ranking.order[:BOOTSTRAP_TOP_COUNT]] = 1
    rows = np.flatnonzero(rng.random(len(labels)) < sampling_rates)
    row_weights = weights[rows] / sampling_rates[rows]
    sampled_rankings = {name: Ranking(scores[rows], labels[rows]) for name, scores in scores_by_model.items()}
    unique_accounts, account_indices = np.unique(accounts[rows], return_inverse=True)
    bootstrap_metrics: dict[str, list[list[float]]] = {name: [] for name in rankings}  # (samples, metrics) each
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        sample_weights = rng.poisson(1, len(unique_accounts))[account_indices] * row_weights
        for name, ranking in sampled_rankings.items():
            bootstrap_metrics[name].append(list(ranking.compute_metrics(sample_weights, alert_fraction).values()))

    results: dict[str, dict[str, Any]] = {}
    for name, ranking in rankings.items():
        metrics = ranking.compute_metrics(weights, alert_fraction)
        gains = {}
        for earlier_name in results:
            differences = np.subtract(bootstrap_metrics[name], bootstrap_metrics[earlier_name])
            intervals = np.percentile(differences, INTERVAL_PERCENTILES, axis=0).T
            gains[earlier_name] = dict(zip(metrics, intervals.tolist(), strict=True))
        results[name] = {**metrics, "gains": gains}
    return results


def summarize_calibration(scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Return how the probabilities `scores` compare with the fraud rate, overall and in each non-empty score range."""

    def compare_means(mask: np.ndarray | slice) -> dict[str, float]:
        return {"mean_score": float(scores[mask].mean()), "fraud_rate": float(labels[mask].mean())}

    bin_indices = np.digitize(scores, CALIBRATION_BIN_EDGES[1:-1])
    bins = [
        {"from": CALIBRATION_BIN_EDGES[index], "to": CALIBRATION_BIN_EDGES[index + 1], "cases": int(count)}
        | compare_means(bin_indices == index)
        for index, count in zip(*np.unique(bin_indices, return_counts=True), strict=True)
    ]
    return compare_means(slice(None)) | {"brier": float(np.mean((scores - labels) ** 2)), "bins": bins}


def fit_calibration(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Calibration:
    """Fit Platt scaling. Its smoothed targets keep the parameters finite, and the slope is always positive.

    `weights` says how many examples of the population each row stands for.
    """
    positive_count = weights[labels].sum()
    negative_count = weights[~labels].sum()
    targets = np.where(labels, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    design_matrix = np.stack([logits, np.ones(len(logits))], axis=1)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        calibrated_logits = design_matrix @ parameters
        loss = weights @ (np.logaddexp(0, calibrated_logits) - targets * calibrated_logits)
        return loss, design_matrix.T @ (weights * (expit(calibrated_logits) - targets))

    fallback = Calibration(FALLBACK_SLOPE, float(logit(np.average(targets, weights=weights))))
    fitted = Calibration(*minimize(compute_loss_and_gradient, np.array(fallback), jac=True).x.tolist())
    return fitted if fitted.slope > 0 else fallback
