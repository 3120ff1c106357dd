"""Timing features: how soon a node sends on what it receives, and its bursts of payments.

They ignore refunds and payments without a timestamp. At equal times, money is received before it is sent.
"""

import numpy as np

from graphsage_dist.features.flows.payments import (
    NO_SECONDS,
    RECEIVED,
    SENT,
    PaymentLists,
    compile_kernel,
    compute_fraction,
)
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.threads import map_with_prefetch

DAY_SECONDS = 86_400


def fill_timing(features: np.ndarray, lists: PaymentLists) -> None:
    """Fill the dwell time, forwarded fractions and bursts in `features`."""

    def fill_range(nodes: slice) -> None:
        offsets = lists.offsets[2 * nodes.start : 2 * nodes.stop + 1]
        payments = lists.payments[offsets[0] : offsets[-1]]
        is_used = (payments["amount"] > 0) & (payments["seconds"] != NO_SECONDS)
        list_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        # Sort each list by time. The unused payments go to the end of the range.
        keys = np.where(is_used, (list_indices << 32) + payments["seconds"], np.iinfo(np.int64).max)
        order = keys.argsort()[: np.count_nonzero(is_used)]
        used_offsets = np.r_[0, np.bincount(list_indices[is_used], minlength=len(offsets) - 1).cumsum()]
        _fill_timing(features[nodes], used_offsets, payments.take(order), np.empty((len(order), 2)))

    # Ranges of nodes with about the same number of payments
    node_offsets = lists.offsets[::2]
    chunk_starts = [rows.start for rows in iter_chunk_slices(node_offsets[-1])]
    bounds = np.unique(np.r_[node_offsets.searchsorted(chunk_starts), len(features)])
    list(map_with_prefetch(fill_range, map(slice, bounds[:-1], bounds[1:])))


@compile_kernel
def _fill_timing(features: np.ndarray, offsets: np.ndarray, payments: np.ndarray, stack: np.ndarray) -> None:
    """Fill `features` from lists in time order. `stack` has room for the (seconds, unspent amount) of each payment."""
    for node in range(len(features)):
        row = features[node]
        received_start, received_stop = offsets[2 * node + RECEIVED], offsets[2 * node + RECEIVED + 1]
        sent_start, sent_stop = offsets[2 * node + SENT], offsets[2 * node + SENT + 1]
        received_amount, row["received_burst_count"], row["received_burst_fraction"] = _find_bursts(
            payments, received_start, received_stop
        )
        _, row["sent_burst_count"], row["sent_burst_fraction"] = _find_bursts(payments, sent_start, sent_stop)

        # Each sent payment spends the most recently received money, so an old balance does not hide a quick relay.
        forwarded = forwarded_within_day = amount_seconds = 0.0
        depth = 0
        received_index = received_start
        for sent_index in range(sent_start, sent_stop):
            sent = payments[sent_index]
            while received_index < received_stop and payments[received_index]["seconds"] <= sent["seconds"]:
                stack[depth, 0] = payments[received_index]["seconds"]
                stack[depth, 1] = payments[received_index]["amount"]
                depth += 1
                received_index += 1
            unmatched = np.float64(sent["amount"])
            while depth and unmatched > 0:
                matched = min(unmatched, stack[depth - 1, 1])
                dwell_seconds = sent["seconds"] - stack[depth - 1, 0]
                forwarded += matched
                forwarded_within_day += matched * (dwell_seconds <= DAY_SECONDS)
                amount_seconds += matched * dwell_seconds
                unmatched -= matched
                stack[depth - 1, 1] -= matched
                depth -= stack[depth - 1, 1] == 0
        row["forwarded_fraction"] = compute_fraction(forwarded, received_amount)
        row["forwarded_within_day_fraction"] = compute_fraction(forwarded_within_day, received_amount)
        row["dwell_days"] = amount_seconds / forwarded / DAY_SECONDS if forwarded else 0.0


@compile_kernel
def _find_bursts(payments: np.ndarray, start: int, stop: int) -> tuple[float, int, float]:
    """Return the total amount of a list, and the largest count and fraction of that amount in less than 24 hours."""
    total_amount = expired_amount = max_amount = 0.0
    max_count = 0
    first = start
    for last in range(start, stop):
        total_amount += payments[last]["amount"]
        while np.int64(payments[last]["seconds"]) - payments[first]["seconds"] >= DAY_SECONDS:
            expired_amount += payments[first]["amount"]
            first += 1
        max_count = max(max_count, last - first + 1)
        max_amount = max(max_amount, total_amount - expired_amount)
    return total_amount, max_count, compute_fraction(max_amount, total_amount)
