"""Assign examples to folds: for cross-validation, for model selection, and for cross-fitting the GNNs."""

from dataclasses import replace

import numpy as np

from graphsage_dist.config import FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.rings import find_rings
from graphsage_dist.utils.logging import log

FOLD_COUNT = 5
HALF_COUNT = 2
NOT_VALIDATED = -1  # the validation fold of an example that is only trained on
IN_GAP = -2  # that of an example whose label was not yet known when the validation period began
VALIDATION_FRAUD_FRACTION = 0.3
MIN_VALIDATION_EXAMPLES_PER_CLASS = 10


def resolve_fold_setting(event_graph: EventGraph, is_fraud: np.ndarray, config: FraudConfig) -> FraudConfig:
    """Return `config`, with fraud.folds=random if one ring has over half of the frauds, and so cannot be held out."""
    ring_sizes = np.bincount(find_fold_groups(event_graph, is_fraud, config)[is_fraud], minlength=1)
    if config.folds == "random" or 2 * ring_sizes.max() <= ring_sizes.sum():
        return config
    log.warning(
        "%s of the %s frauds are connected to each other, so the folds are random, and the results are optimistic.",
        f"{ring_sizes.max():,}",
        f"{ring_sizes.sum():,}",
    )
    return replace(config, folds="random")


def find_fold_groups(event_graph: EventGraph, is_fraud: np.ndarray, config: FraudConfig) -> np.ndarray:
    """Return a group index for each node. With fraud.folds=rings, connected frauds share one."""
    node_indices = np.arange(event_graph.node_count)
    if config.folds == "random":
        return node_indices
    return np.where(is_fraud, len(node_indices) + find_rings(event_graph.transactions, is_fraud), node_indices)


def assign_folds(groups: np.ndarray, is_fraud: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each example's fold. Examples with equal `groups` share a fold, and the folds get similar fraud counts."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    fraud_counts = np.bincount(group_indices, is_fraud)
    order = np.lexsort((rng.random(len(unique_groups)), -fraud_counts))
    group_folds = order.argsort() % fold_count
    fold_fraud_counts = np.zeros(fold_count)
    for group_index in order[: np.count_nonzero(fraud_counts)]:  # the largest first, each to the smallest fold
        group_folds[group_index] = fold_fraud_counts.argmin()
        fold_fraud_counts[group_folds[group_index]] += fraud_counts[group_index]
    return group_folds[group_indices]


def assign_halves(groups: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `assign_folds` with two folds. Raise InputError unless each has frauds and other examples."""
    halves = assign_folds(groups, labels, HALF_COUNT, rng)
    if not all(_count_rarer_class(labels[halves == half]) for half in range(HALF_COUNT)):
        raise InputError(
            "The frauds to train on, or the other examples, belong to too few accounts or rings to split in half. "
            "Extend the period with fraud.train_from or fraud.test_from, or without dates, set fraud.folds=random."
        )
    return halves


def assign_validation_folds(
    decision_times: np.ndarray, labels: np.ndarray, halves: np.ndarray, label_delay: int
) -> np.ndarray:
    """Return 0 for the latest training examples, which have about VALIDATION_FRAUD_FRACTION of the frauds.

    The examples up to `label_delay` milliseconds before those are IN_GAP, as before the test period, unless they hold
    over half of the earlier frauds. The others are NOT_VALIDATED. Return `halves` if a part has too few examples.
    """
    start_time = np.quantile(decision_times[labels], 1 - VALIDATION_FRAUD_FRACTION, method="higher")
    is_validation = decision_times >= start_time
    is_before_gap = decision_times < start_time - label_delay
    allows_gap = 2 * labels[is_before_gap].sum() >= labels[~is_validation].sum()
    is_trained_on = is_before_gap if allows_gap else ~is_validation
    class_counts = [_count_rarer_class(labels[mask]) for mask in (is_validation, is_trained_on)]
    half_counts = [_count_rarer_class(labels[is_trained_on & (halves == half)]) for half in range(HALF_COUNT)]
    if min(class_counts) < MIN_VALIDATION_EXAMPLES_PER_CLASS or not all(half_counts):
        return halves
    return np.select([is_validation, is_trained_on], [0, NOT_VALIDATED], IN_GAP)


def _count_rarer_class(labels: np.ndarray) -> int:
    return int(min(labels.sum(), (~labels).sum()))
