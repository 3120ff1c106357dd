"""Summarize each account's payments for the alert list: counts, amounts, counterparties and times."""

import numpy as np
import pyarrow as pa

from graphsage_dist.fraud.temporal_sampler import NEVER
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.utils.arrays import find_group_starts, pack_pair_keys

AMOUNT_DECIMALS = 8  # removes the floating-point error of a sum, but keeps small amounts of a cryptocurrency
ACTIVITY_COLUMNS = (
    *("sent_count", "sent_amount", "received_count", "received_amount"),
    *("counterparty_count", "first_payment_time", "last_payment_time"),
)


def compute_account_activity(transactions: Transactions, node_count: int) -> pa.Table:
    """Return the ACTIVITY_COLUMNS of each node. Links are ignored, and a time is null without a dated payment."""
    payments = transactions.take(~compute_link_mask(transactions))
    amounts = np.nan_to_num(payments.amount)
    is_dated = payments.time != NO_TIME
    first_times = np.full(node_count, NEVER)
    last_times = np.full(node_count, NO_TIME)
    columns = []
    for endpoints in (payments.source, payments.target):
        columns.append(np.bincount(endpoints, minlength=node_count))
        columns.append(np.bincount(endpoints, amounts, node_count).round(AMOUNT_DECIMALS))
        np.minimum.at(first_times, endpoints[is_dated], payments.time[is_dated])
        np.maximum.at(last_times, endpoints, payments.time)
    columns.append(count_counterparties(payments, node_count))
    for times in (first_times, last_times):
        columns.append(pa.array(times, pa.timestamp("ms", "UTC"), mask=last_times == NO_TIME))
    return pa.table(columns, ACTIVITY_COLUMNS)


def compute_link_mask(transactions: Transactions) -> np.ndarray:
    """Return which `transactions` are links, such as to a device: those that have neither an amount nor a time."""
    return (transactions.time == NO_TIME) & np.isnan(transactions.amount)


def count_counterparties(transactions: Transactions, node_count: int) -> np.ndarray:
    """Return the number of other nodes with which each node has any of `transactions`, in either direction."""
    is_between_two_nodes = transactions.source != transactions.target
    source, target = transactions.source[is_between_two_nodes], transactions.target[is_between_two_nodes]
    pair_keys = np.sort(pack_pair_keys(np.minimum(source, target), np.maximum(source, target)))
    endpoints = np.divmod(pair_keys[find_group_starts(pair_keys)], 1 << 32)
    return np.bincount(np.concatenate(endpoints), minlength=node_count)
