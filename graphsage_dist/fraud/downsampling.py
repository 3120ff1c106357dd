"""Downsample the training examples without fraud, which far outnumber the frauds."""

import numpy as np
from scipy.stats import rankdata

from graphsage_dist.fraud.event_graph import EventGraph

# An account's weight is BASE_WEIGHT + 1 / (RANK_OFFSET + the fraction of accounts with a higher turnover).
BASE_WEIGHT = 1.2
RANK_OFFSET = 0.02


def compute_sampling_rates(labels: np.ndarray, negative_count: int, turnovers: np.ndarray | None = None) -> np.ndarray:
    """Return the probability of keeping each example if it has no fraud, so that about `negative_count` are kept.

    With `turnovers`, the busiest accounts are up to 23 times as likely to be kept as the least busy. They are the
    false alerts at the top of a ranking, and a uniform sample has too few of them to learn from.
    """
    if (~labels).sum() <= negative_count:
        return np.ones(len(labels))
    weights = np.ones(len(labels))
    if turnovers is not None:
        weights = BASE_WEIGHT + 1 / (RANK_OFFSET + 1 - rankdata(turnovers) / len(turnovers))
    return (weights * negative_count / weights[~labels].sum()).clip(max=1)


def compute_turnovers(event_graph: EventGraph, cutoff: int) -> np.ndarray:
    """Return the total amount that each node sent and received before `cutoff`. A missing amount counts as 1."""
    source, target, amount, time = event_graph.transactions
    amounts = np.where(time < cutoff, np.nan_to_num(abs(amount), nan=1), 0)
    return np.bincount(source, amounts, event_graph.node_count) + np.bincount(target, amounts, event_graph.node_count)
