"""Score accounts or payments with a finished fraud study, taking account of transactions since its snapshot.

The subject is what a request scores: a payment, or an account's (type, id). Its roots are the payment's sender and
receiver, or the account. Many subjects are scored in one vectorized pass, in which each sees only its own transactions.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphsage_dist.config import GraphConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.event_graph import iter_transaction_columns
from graphsage_dist.fraud.explanations import explain_example
from graphsage_dist.fraud.feature_store import FeatureStore, PaymentInputs
from graphsage_dist.fraud.scorer import ExampleInputs
from graphsage_dist.fraud.stored_study import StoredStudy
from graphsage_dist.fraud.temporal_sampler import EVENT_TABLE
from graphsage_dist.graph.schema import NodeKey, Transaction
from graphsage_dist.serving.new_transactions import NewTransactions, NewTransactionSelector
from graphsage_dist.serving.overlay import build_event_inputs, build_overlay
from graphsage_dist.serving.request_subgraph import (
    NodeLookup,
    NotFoundError,
    ScoringRequest,
    check_edge_types,
    get_root_keys,
)
from graphsage_dist.serving.value_parsing import ColumnParser
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.workspace.layout import Workspace

MAX_PASS_TRANSACTIONS = 200_000  # bounds the memory of a pass, unless one request alone has more


class FraudScoringService:
    """Serves the study in `study_directory`. `graph_config` is for the Cypher queries of explanations."""

    def __init__(self, study_directory: Path, workspace: Workspace, graph_config: GraphConfig) -> None:
        self.study_name = study_directory.name
        self.study = StoredStudy(study_directory, workspace)
        self._graph_config = graph_config
        feature_store = self.study.feature_store
        snapshot = feature_store.event_graph.snapshot
        self.schema = snapshot.schema
        self.node_lookup = NodeLookup(feature_store.node_ids)
        self.latest_time = feature_store.latest_time  # of the stored payments, ignoring outlier timestamps
        self._selector = NewTransactionSelector(feature_store, self.node_lookup)
        encoders = feature_store.scalers[EVENT_TABLE].attributes
        column_chunks = iter_transaction_columns(snapshot, [encoder.name for encoder in encoders])
        self.column_parser = ColumnParser(encoders, column_chunks)

    def score_subjects(self, requests: Iterable[ScoringRequest], explain: bool = False) -> list[dict[str, Any]]:
        """Return each request's response of /score, or of /explain if `explain` is set.

        A response depends on no other request. Any of a request's transactions that the snapshot has are ignored.
        """
        return [response for batch in _split_into_passes(requests) for response in self._run_pass(batch, explain)]

    def score_subject(
        self,
        subject: NodeKey | Transaction,
        transactions: Sequence[Transaction],
        baseline_score: float | None,
        explain: bool,
    ) -> dict[str, Any]:
        """Return the response of `score_subjects` for one request."""
        [response] = self.score_subjects([ScoringRequest(subject, transactions, baseline_score)], explain)
        return response

    def check_subject_kind(self, is_payment: bool) -> None:
        """Raise InputError unless the study's labels are on payments exactly if `is_payment` is set."""
        if self.study.labels.is_on_payments and not is_payment:
            raise InputError("This study scores payments. Give a `payment` instead of an `id`.")
        if is_payment and not self.study.labels.is_on_payments:
            raise InputError("This study scores accounts. Give an `id` instead of a `payment`.")

    def _run_pass(self, requests: Sequence[ScoringRequest], explain: bool) -> list[dict[str, Any]]:
        subjects = [request.subject for request in requests]
        for subject in subjects:
            self._check_subject(subject)
        payments = [subject for subject in subjects if isinstance(subject, Transaction)]
        check_edge_types(self.schema, payments)
        new = self._selector.select_transactions(subjects, [request.transactions or () for request in requests])
        if not payments:
            self._check_new_accounts(subjects, new)
        feature_store, examples = self._build_examples(requests, payments, new)
        probabilities = self.study.predict_probabilities(feature_store, examples)

        node_count = self.node_lookup.node_count
        unseen_categories = self._collect_unseen_categories(payments, new)
        responses = []
        for index, (subject, roots) in enumerate(zip(subjects, new.roots.tolist(), strict=True)):
            root_keys = get_root_keys(subject)
            response = {
                "score": float(probabilities[index]),
                "time": format_iso_timestamp(new.decision_times[index]),
                "study": self.study_name,
                "known_bad": bool(not payments and roots[0] < node_count and self.study.labels.is_fraud[roots[0]]),
                "new": [node_id for (_, node_id), root in zip(root_keys, roots, strict=True) if root >= node_count],
                "unseen": unseen_categories[index],
            }
            if explain:
                scorer = self.study.get_scorer(roots[0])
                example = examples.take(slice(index, index + 1))
                response |= explain_example(scorer, feature_store, example, self._graph_config, self.study.labels)
            responses.append(response)
        return responses

    def _check_subject(self, subject: NodeKey | Transaction) -> None:
        self.check_subject_kind(isinstance(subject, Transaction))
        if not isinstance(subject, Transaction) and subject[0] not in self.study.labeled_node_types:
            labeled_types = " and ".join(self.study.labeled_node_types)
            raise InputError(f"This study has labels only for {labeled_types}, so it cannot score type {subject[0]!r}.")

    def _check_new_accounts(self, accounts: Sequence[Any], new: NewTransactions) -> None:
        """Raise NotFoundError for an account that is in neither the snapshot nor its own new transactions."""
        roots = new.roots[:, 0]
        is_found = roots < self.node_lookup.node_count
        for endpoints in new.subgraph.transaction_arrays[:2]:
            is_found[new.subject_indices[endpoints[new.transaction_indices] == roots[new.subject_indices]]] = True
        if not is_found.all():
            node_type, node_id = accounts[int(is_found.argmin())]
            raise NotFoundError(f"There is no {node_type} {node_id!r} with any payment.")

    def _build_examples(
        self, requests: Sequence[ScoringRequest], payments: list[Transaction], new: NewTransactions
    ) -> tuple[FeatureStore, ExampleInputs]:
        """Return a feature store that includes `new`, and the subjects' inputs. Accounts have no `payments`."""
        feature_store = self.study.feature_store
        amounts = np.array([payment.amount for payment in payments], float) if payments else np.zeros(len(requests))
        window_days = self.study.config.window_days
        seeds = feature_store.event_graph.build_seeds(new.roots, new.decision_times, amounts, window_days)
        if len(new.subject_indices) or new.roots.max() >= self.node_lookup.node_count:
            feature_store, seeds = build_overlay(feature_store, seeds, new)
        payment_inputs = PaymentInputs(amounts, build_event_inputs(feature_store, payments)) if payments else None
        baseline_scores = self._resolve_baseline_scores(requests, new.roots[:, 0])
        return feature_store, self.study.build_inputs(feature_store, seeds, payment_inputs, baseline_scores)

    def _resolve_baseline_scores(self, requests: Sequence[ScoringRequest], roots: np.ndarray) -> np.ndarray | None:
        """Return each request's baseline score, or else its account's stored one. None if the study uses neither."""
        labels = self.study.labels
        if labels.baseline_scores is None:
            return None
        scores = np.array([request.baseline_score for request in requests], float)
        is_omitted = np.isnan(scores)
        if (is_omitted & (labels.is_on_payments | (roots >= self.node_lookup.node_count))).any():
            raise InputError(
                f"This study uses your score {self.study.config.baseline!r} as a feature. Give it as `baseline`."
            )
        scores[is_omitted] = labels.baseline_scores[roots[is_omitted]]
        return scores

    def _collect_unseen_categories(self, payments: list[Transaction], new: NewTransactions) -> list[dict[str, Any]]:
        """Return each subject's values that did not occur in training, by column, in its payment and transactions."""
        list_unseen = self.column_parser.list_unseen_categories
        pairs_by_subject = [list_unseen(payment.columns) for payment in payments] or [[] for _ in new.decision_times]
        pairs_by_transaction = [list_unseen(transaction.columns) for transaction in new.subgraph.transactions]
        has_unseen = np.array(list(map(bool, pairs_by_transaction)), bool)
        for row in np.flatnonzero(has_unseen[new.transaction_indices]):
            pairs_by_subject[new.subject_indices[row]] += pairs_by_transaction[new.transaction_indices[row]]
        return [
            {name: sorted({value for other_name, value in pairs if other_name == name}) for name in dict(pairs)}
            for pairs in pairs_by_subject
        ]


def _split_into_passes(requests: Iterable[ScoringRequest]) -> Iterator[list[ScoringRequest]]:
    """Yield lists of consecutive `requests` with at most MAX_PASS_TRANSACTIONS transactions, or with one request."""
    batch: list[ScoringRequest] = []
    transaction_count = 0
    for request in requests:
        transaction_count += len(request.transactions or ())
        if batch and transaction_count > MAX_PASS_TRANSACTIONS:
            yield batch
            batch, transaction_count = [], len(request.transactions or ())
        batch.append(request)
    if batch:
        yield batch
