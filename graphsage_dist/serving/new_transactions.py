"""Select the transactions of some scoring requests that a study's snapshot does not have yet.

The subject is what a request scores: a payment, or an account's (type, id). A link is a transaction without a time. An
outlier is a stored payment with an outlying date, after `FeatureStore.latest_time`. Times are milliseconds since 1970.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from graphsage_dist.fraud.feature_store import FeatureStore, IndexedTransaction
from graphsage_dist.fraud.temporal_sampler import NEVER
from graphsage_dist.graph.schema import NodeKey, Transaction
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.serving.request_subgraph import NodeLookup, RequestSubgraph, get_root_keys, get_stored_time
from graphsage_dist.utils.arrays import pack_pair_keys


class NewTransactions(NamedTuple):
    """What each subject sees besides the snapshot: subject `subject_indices[i]` has `transaction_indices[i]`."""

    subgraph: RequestSubgraph  # the roots and transactions of all subjects
    decision_times: np.ndarray  # (subjects,)
    subject_indices: np.ndarray  # ascending
    transaction_indices: np.ndarray  # into `subgraph.transactions`; those of one subject are in time order

    @property
    def roots(self) -> np.ndarray:
        """The node indices: (subjects, 1) accounts, or (subjects, 2) senders and receivers."""
        return self.subgraph.roots.reshape(len(self.decision_times), -1)


class NewTransactionSelector:
    """Tells new transactions from those that `feature_store` has. `node_lookup` is for its nodes."""

    def __init__(self, feature_store: FeatureStore, node_lookup: NodeLookup) -> None:
        self._node_lookup = node_lookup
        self._schema = feature_store.event_graph.snapshot.schema
        self._latest_time = feature_store.latest_time
        self._window_length = (feature_store.config.window_days or np.inf) * DAY_MILLISECONDS

        transactions = feature_store.event_graph.transactions
        get_key = itemgetter("type", "id")
        self._outlier_counts = Counter[Hashable]()
        for transaction_index in np.flatnonzero(transactions.time > self._latest_time).tolist():
            outlier = feature_store.get_transaction(transaction_index)
            source, target = (get_key(feature_store.get_node(node)) for node in (outlier.source, outlier.target))
            self._outlier_counts[_get_transaction_key(source, target, outlier)] += 1
        link_indices = np.flatnonzero(transactions.time == NO_TIME)
        pair_keys = pack_pair_keys(transactions.source[link_indices], transactions.target[link_indices])
        link_edge_types = feature_store.event_graph.edge_type_indices[link_indices]
        # The sentinel NEVER exceeds every pair key, so a binary search always returns a valid index.
        self._link_keys_by_edge_type = [
            np.append(np.sort(pair_keys[link_edge_types == index]), NEVER)
            for index in range(len(self._schema.edge_types))
        ]

    def select_transactions(
        self, subjects: Sequence[NodeKey | Transaction], transaction_lists: Sequence[Sequence[Transaction]]
    ) -> NewTransactions:
        """Return those of each subject's transactions that are in its decision's window and not in the snapshot.

        A payment is decided at its own time, and an account just after the latest payment that is known for it.
        """
        if self._outlier_counts:
            transaction_lists = list(map(self._drop_stored_outliers, transaction_lists))
        all_transactions = list(chain.from_iterable(transaction_lists))
        # Subjects with a common root share the objects that were read from Neo4j, so each is converted only once.
        object_ids = list(map(id, all_transactions))
        distinct = sorted(dict(zip(object_ids, all_transactions, strict=True)).values(), key=get_stored_time)
        index_by_object_id = {id(transaction): index for index, transaction in enumerate(distinct)}
        transaction_indices = np.fromiter(map(index_by_object_id.__getitem__, object_ids), np.int64)
        subject_indices = np.repeat(np.arange(len(subjects)), list(map(len, transaction_lists)))
        root_keys = list(chain.from_iterable(map(get_root_keys, subjects)))
        subgraph = RequestSubgraph(self._node_lookup, self._schema, root_keys, distinct)

        times = subgraph.transaction_arrays.time[transaction_indices]
        payment_times = [subject.time or 0 for subject in subjects if isinstance(subject, Transaction)]
        if payment_times:
            decision_times = np.array(payment_times)
        else:
            decision_times = np.full(len(subjects), max(self._latest_time, 0) + 1)
            np.maximum.at(decision_times, subject_indices, times + 1)
        ages = decision_times[subject_indices] - times
        is_in_window = (times == NO_TIME) | ((ages > 0) & (ages <= self._window_length))
        rows = np.flatnonzero(is_in_window & ~self._compute_stored_mask(subgraph)[transaction_indices])
        rows = rows[np.lexsort((times[rows], subject_indices[rows]))]
        return NewTransactions(subgraph, decision_times, subject_indices[rows], transaction_indices[rows])

    def _drop_stored_outliers(self, transactions: Sequence[Transaction]) -> list[Transaction]:
        """Return `transactions` without the snapshot's outliers, which their dates alone would make new payments."""
        match_counts: dict[Hashable, int] = {}
        remaining_transactions = []
        for transaction in transactions:
            key = _get_transaction_key(transaction.source, transaction.target, transaction)
            if match_counts.get(key, 0) < self._outlier_counts.get(key, 0):
                match_counts[key] = match_counts.get(key, 0) + 1
            else:
                remaining_transactions.append(transaction)
        return remaining_transactions

    def _compute_stored_mask(self, subgraph: RequestSubgraph) -> np.ndarray:
        """Return whether the snapshot has each transaction of `subgraph`.

        A payment between two stored nodes is assumed to be stored unless it is later than `latest_time`.
        """
        source, target, _, time = subgraph.transaction_arrays
        is_link = time == NO_TIME
        is_stored = ~is_link & (time <= self._latest_time) & (np.maximum(source, target) < self._node_lookup.node_count)
        for edge_type_index in set(subgraph.edge_type_indices[is_link].tolist()) - {-1}:
            rows = np.flatnonzero(is_link & (subgraph.edge_type_indices == edge_type_index))
            pair_keys = pack_pair_keys(source[rows], target[rows])
            link_keys = self._link_keys_by_edge_type[edge_type_index]
            is_stored[rows] = link_keys[link_keys.searchsorted(pair_keys)] == pair_keys
        return is_stored


def _get_transaction_key(source: NodeKey, target: NodeKey, transaction: Transaction | IndexedTransaction) -> Hashable:
    """Return the values that identify a transaction. A missing amount is None in a request, and NaN in a snapshot."""
    amount = None if transaction.amount is None or math.isnan(transaction.amount) else transaction.amount
    return source, transaction.relationship, target, transaction.time, amount
