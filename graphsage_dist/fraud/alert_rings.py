"""Group the highest-scoring alerts into rings, so that an investigator handles connected alerts as one case.

A hub, such as a large merchant or an exchange, connects no alerts, since it would merge unrelated cases into one ring.
"""

import numpy as np
import pyarrow as pa

from graphsage_dist.fraud.account_activity import compute_link_mask, count_counterparties
from graphsage_dist.fraud.rings import find_rings
from graphsage_dist.graph.snapshot import Transactions
from graphsage_dist.utils.arrays import pack_pair_keys

RING_COLUMNS = ("ring_id", "ring_size")
# A hub has more than this many counterparties, and suspicious transactions with less than this fraction of them.
HUB_COUNTERPARTY_COUNT = 100
HUB_SUSPICIOUS_FRACTION = 0.2
MIN_TURNOVER_FRACTION = 0.05  # smaller payments between two accounts are incidental, and would merge separate rings


def find_account_components(transactions: Transactions, accounts: np.ndarray, is_known_bad: np.ndarray) -> np.ndarray:
    """Return a component index for each of the alerted `accounts`. `is_known_bad` has an entry for each node.

    Accounts are connected directly, through known-bad accounts, or by links to the same node. The payments from one
    account to another must add up to MIN_TURNOVER_FRACTION of the smaller of their turnovers.
    """
    is_member = is_known_bad.copy()
    is_member[accounts] = True
    is_suspicious = is_member[transactions.source] & is_member[transactions.target]
    is_member &= ~_compute_hub_mask(transactions, is_suspicious, is_member)

    source, target, amount, _ = transactions
    amounts = np.nan_to_num(abs(amount))
    turnovers = np.bincount(source, amounts, len(is_member)) + np.bincount(target, amounts, len(is_member))
    rows = np.flatnonzero(is_suspicious & ~np.isnan(amount))
    _, pair_indices = np.unique(pack_pair_keys(source[rows], target[rows]), return_inverse=True)
    pair_amounts = np.bincount(pair_indices, amounts[rows])[pair_indices]
    is_connecting = np.ones(len(source), bool)
    is_connecting[rows] = pair_amounts >= MIN_TURNOVER_FRACTION * turnovers[np.c_[source[rows], target[rows]]].min(
        axis=1
    )
    return find_rings(transactions.take(is_connecting), is_member)[accounts]


def find_payment_components(
    transactions: Transactions, ranked_indices: np.ndarray, top_count: int, node_count: int
) -> np.ndarray:
    """Return a component index for each of the first `top_count` of the scored transactions `ranked_indices`.

    Payments are connected by a shared endpoint, or by their endpoints' links to the same node.
    """
    top_indices = ranked_indices[:top_count]
    source, target, _, _ = transactions.take(top_indices)
    is_member = np.zeros(node_count, bool)
    is_member[np.r_[source, target]] = True
    is_suspicious = np.arange(len(ranked_indices)) < top_count
    is_member &= ~_compute_hub_mask(transactions.take(ranked_indices), is_suspicious, is_member)
    link_indices = np.flatnonzero(compute_link_mask(transactions))
    node_components = find_rings(transactions.take(np.r_[top_indices, link_indices]), is_member)
    own_components = node_count + np.arange(len(top_indices))  # for a payment between two hubs
    return np.select(
        [is_member[source], is_member[target]], [node_components[source], node_components[target]], own_components
    )


def build_ring_columns(components: np.ndarray, alert_count: int) -> dict[str, pa.Array]:
    """Return the RING_COLUMNS of `alert_count` ranked alerts. They are null after the alerts that have `components`.

    Rings are numbered from 1, in the order of their highest-ranked alerts.
    """
    _, first_rows, ring_indices, sizes = np.unique(
        components, return_index=True, return_inverse=True, return_counts=True
    )
    ring_ids = first_rows.argsort().argsort() + 1
    nulls = pa.nulls(alert_count - len(components), pa.int64())
    return {
        name: pa.concat_arrays([pa.array(values[ring_indices], pa.int64()), nulls])
        for name, values in zip(RING_COLUMNS, (ring_ids, sizes), strict=True)
    }


def _compute_hub_mask(transactions: Transactions, is_suspicious: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return which nodes are hubs. Only the members' entries are exact. `is_suspicious` is for each transaction."""
    is_incident = is_member[transactions.source] | is_member[transactions.target]
    counts = count_counterparties(transactions.take(is_incident), len(is_member))
    suspicious_counts = count_counterparties(transactions.take(is_suspicious), len(is_member))
    return (counts > HUB_COUNTERPARTY_COUNT) & (suspicious_counts < HUB_SUSPICIOUS_FRACTION * counts)
