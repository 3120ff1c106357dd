"""Select the transactions of an account that an investigator should see, whether or not the score depends on them."""

from itertools import zip_longest

import numpy as np

from graphsage_dist.graph.snapshot import NO_TIME, Transactions


def select_relevant_payments(
    transactions: Transactions, is_known_bad: np.ndarray, roots: np.ndarray, count: int
) -> dict[int, str]:
    """Return up to `count` rows of `transactions`, each with its criterion: "known_bad", "largest" or "latest".

    Each root and criterion contributes its next row in turn. `is_known_bad` marks the transactions that are known
    frauds, or that have a known-bad counterparty. Ties, such as between links, are resolved by row index.
    """
    sizes = np.nan_to_num(abs(transactions.amount), nan=-1)
    criteria = {
        "known_bad": (is_known_bad, sizes),
        "largest": (sizes >= 0, sizes),
        "latest": (transactions.time != NO_TIME, transactions.time),
    }
    rankings = []
    for criterion, (is_eligible, sort_keys) in criteria.items():
        for root in roots:
            rows = np.flatnonzero(is_eligible & ((transactions.source == root) | (transactions.target == root)))
            top_rows = rows[np.argsort(-sort_keys[rows], kind="stable")[:count]]
            rankings.append([(row, criterion) for row in top_rows.tolist()])
    selected: dict[int, str] = {}
    for entries in zip_longest(*rankings):
        for row, criterion in filter(None, entries):
            selected.setdefault(row, criterion)
    return dict(list(selected.items())[:count])
