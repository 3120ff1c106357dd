"""The aggregates of each subject's roots with that subject's new payments, which no other subject sees."""

import numpy as np

from graphsage_dist.fraud.aggregates import (
    AGGREGATE_COUNT,
    COUNTERPARTIES_COLUMN,
    DEVIATION_COLUMN,
    FIRST_AGE_COLUMN,
    LAST_AGE_COLUMN,
    MAX_COLUMN,
    MIN_COLUMN,
    TOTAL_COLUMN,
    PaymentHistory,
    TemporalAggregates,
    compute_aggregates,
    compute_running_statistics,
)
from graphsage_dist.fraud.temporal_sampler import TemporalSeeds
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.utils.arrays import pack_pair_keys

COUNT_COLUMNS = slice(0, TOTAL_COLUMN, 2)  # of each window
MEAN_COLUMNS = slice(1, TOTAL_COLUMN, 2)


class OverlayAggregates(TemporalAggregates):
    """The aggregates `base`, in which the roots of seed `subject_indices[i]` also have `transaction_indices[i]`.

    Each of `seeds` has a distinct `decision_event`. A subject's indices into `transactions` are in time order.
    """

    def __init__(
        self,
        base: TemporalAggregates,
        seeds: TemporalSeeds,
        transactions: Transactions,
        subject_indices: np.ndarray,
        transaction_indices: np.ndarray,
    ) -> None:
        self.window_lengths = base.window_lengths
        self.histories = base.histories
        self._event_bounds = seeds.decision_event
        self._root_keys = np.unique(pack_pair_keys(seeds.roots, seeds.decision_event[:, None]))
        payments = transactions.take(transaction_indices)
        # The stored first payment of a pair is after the decision time only if its date is an outlier.
        first_times = base.find_first_payment_times(transactions.source, transactions.target)[transaction_indices]
        is_new_pair = first_times >= seeds.decision_time[subject_indices]

        self._new_histories = []  # by side, with a node for each of `_root_keys`
        for nodes, counterparties in ((payments.source, payments.target), (payments.target, payments.source)):
            root_indices = self._find_root_indices(nodes, seeds.decision_event[subject_indices])
            rows = np.flatnonzero((root_indices >= 0) & (payments.time != NO_TIME))
            rows = rows[root_indices[rows].argsort(kind="stable")]
            _, first_rows = np.unique(pack_pair_keys(root_indices[rows], counterparties[rows]), return_index=True)
            is_first_of_pair = np.zeros(len(rows), bool)
            is_first_of_pair[first_rows] = is_new_pair[rows[first_rows]]
            offsets = root_indices[rows].searchsorted(np.arange(len(self._root_keys) + 1))
            running = compute_running_statistics(offsets, payments.amount[rows], is_first_of_pair)
            self._new_histories.append(PaymentHistory(offsets, payments.time[rows], counterparties[rows], running))

    def compute_features(
        self, nodes: np.ndarray, times: np.ndarray, event_bounds: np.ndarray | None = None
    ) -> np.ndarray:
        if event_bounds is None:
            if len(self._event_bounds) > 1:
                raise TypeError("An overlay for several subjects needs the argument event_bounds.")
            event_bounds = self._event_bounds
        output = super().compute_features(nodes, times)
        root_indices = self._find_root_indices(nodes, event_bounds)
        rows = np.flatnonzero(root_indices >= 0)
        new = compute_aggregates(self._new_histories, root_indices[rows], times[rows], self.window_lengths, np.float64)
        has_new_payments = new[:, :, COUNT_COLUMNS].any(axis=(1, 2))
        rows = rows[has_new_payments]
        stored = compute_aggregates(self.histories, nodes[rows], times[rows], self.window_lengths, np.float64)
        output[rows] = _merge_aggregates(np.stack([stored, new[has_new_payments]])).reshape(-1, AGGREGATE_COUNT)
        return output

    def _find_root_indices(self, nodes: np.ndarray, event_bounds: np.ndarray) -> np.ndarray:
        """Return each node's index in `_root_keys`, or -1 if it is not a root of the subject with that event bound."""
        keys = pack_pair_keys(nodes, event_bounds)
        indices = np.minimum(self._root_keys.searchsorted(keys), len(self._root_keys) - 1)
        return np.where(self._root_keys[indices] == keys, indices, -1)


def _merge_aggregates(parts: np.ndarray) -> np.ndarray:
    """Return the aggregates of the union of two sets of payments, from their (2, nodes, sides, aggregates) `parts`."""
    merged = np.empty(parts.shape[1:])
    zero_filled = np.where(np.isnan(parts), 0, parts)
    part_counts, part_means = zero_filled[..., COUNT_COLUMNS], zero_filled[..., MEAN_COLUMNS]
    merged[..., COUNT_COLUMNS] = counts = part_counts.sum(axis=0)
    counts = np.where(counts > 0, counts, np.nan)
    merged[..., MEAN_COLUMNS] = means = (part_counts * part_means).sum(axis=0) / counts
    part_variances = zero_filled[..., DEVIATION_COLUMN] ** 2 + (part_means[..., -1] - means[..., -1]) ** 2
    merged[..., DEVIATION_COLUMN] = np.sqrt((part_counts[..., -1] * part_variances).sum(axis=0) / counts[..., -1])
    for column in (TOTAL_COLUMN, COUNTERPARTIES_COLUMN):
        is_missing = np.isnan(parts[..., column]).all(axis=0)
        merged[..., column] = np.where(is_missing, np.nan, zero_filled[..., column].sum(axis=0))
    for column in (MAX_COLUMN, FIRST_AGE_COLUMN):
        merged[..., column] = np.fmax(*parts[..., column])
    for column in (MIN_COLUMN, LAST_AGE_COLUMN):
        merged[..., column] = np.fmin(*parts[..., column])
    return merged
