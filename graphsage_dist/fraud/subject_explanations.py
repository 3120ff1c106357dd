"""Explain any account or payment of a stored study's snapshot, given its id."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import GraphConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.alerts import ScoredSubjects, attach_alerts, build_alert_table
from graphsage_dist.fraud.event_graph import iter_transaction_columns
from graphsage_dist.fraud.explanations import explain_example
from graphsage_dist.fraud.feature_store import FeatureStore, PaymentInputs
from graphsage_dist.fraud.scorer import ExampleInputs
from graphsage_dist.fraud.stored_study import StoredStudy
from graphsage_dist.fraud.temporal_sampler import EVENT_TABLE
from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import NO_TIME

RECENT_PAYMENT_COUNT = 100  # of an account, of which a model of payments explains the highest-scoring one


class Subject(NamedTuple):
    """An account or a payment in a snapshot."""

    is_payment: bool
    global_index: int  # of the transaction or of the node
    type_name: str  # the node type, or the payment's relationship


def find_subject(feature_store: FeatureStore, subject_id: str, type_name: str | None) -> Subject:
    """Return the only node or payment with `subject_id`, and with `type_name` if given, or raise InputError."""
    snapshot = feature_store.event_graph.snapshot
    matches = [
        Subject(False, index, feature_store.get_node(index)["type"])
        for index in _find_rows(feature_store.node_ids["id"], subject_id)
    ]
    if TRANSACTION_ID_COLUMN in snapshot.columns:
        [transaction_ids] = pa.concat_tables(iter_transaction_columns(snapshot, [TRANSACTION_ID_COLUMN])).columns
        for index in _find_rows(transaction_ids, subject_id):
            matches.append(Subject(True, index, feature_store.get_transaction(index).relationship))
    if not matches:
        advice = "Check the id. If it is newer than that snapshot, run `snapshot` and then `score`."
        if TRANSACTION_ID_COLUMN not in snapshot.columns:
            advice += (
                " The snapshot has no transaction ids. To include them, give "
                f"fraud.alert_columns=[{TRANSACTION_ID_COLUMN}] to `snapshot`."
            )
        raise InputError(f"The live fraud model's snapshot has no node or payment with the id {subject_id!r}. {advice}")

    selected = [match for match in matches if type_name in (None, match.type_name)]
    if len(selected) == 1:
        return selected[0]
    if len({match.type_name for match in selected}) == 1:
        raise InputError(
            f"{len(selected)} transactions of type {selected[0].type_name!r} have the id {subject_id!r}. "
            "Give the id of the sender or of the receiver instead."
        )
    descriptions = [f"a {'payment' if match.is_payment else 'node'} of type {match.type_name!r}" for match in matches]
    raise InputError(f"The id {subject_id!r} belongs to {' and '.join(descriptions)}. Choose with type=NAME.")


def explain_subject(
    study: StoredStudy, subject: Subject, graph_config: GraphConfig
) -> tuple[list[dict[str, Any]], str | None]:
    """Return explanations as in fraud.json, the highest score first, and a note if they are not of `subject` itself.

    A model of payments explains an account by one of its payments, and a model of accounts a payment by its endpoints.
    """
    feature_store, labels = study.feature_store, study.labels
    indices = _select_payments(study, subject) if labels.is_on_payments else _select_accounts(study, subject)
    inputs = _build_inputs(study, indices)
    scores = study.predict_probabilities(feature_store, inputs)
    rows = np.argsort(-scores, kind="stable")[: 1 if labels.is_on_payments else None]
    explanations = []
    for row in rows:
        scorer = study.get_scorer(inputs.seeds.roots[row, 0])
        explanations.append(explain_example(scorer, feature_store, inputs.take(row[None]), graph_config, labels))
    subjects = ScoredSubjects(indices[rows], inputs.seeds.decision_time[rows], scores[rows])
    alerts = build_alert_table(feature_store.event_graph, labels, study.config, subjects, {})

    note = None
    if labels.is_on_payments and not subject.is_payment:
        note = f"The model scores payments. Of this account's latest {len(indices)}, this one has the highest score."
    elif subject.is_payment and not labels.is_on_payments:
        note = "The model scores accounts. These are the payment's endpoints that it scores, as of the end of the data."
    return attach_alerts(alerts, explanations), note


def _find_rows(ids: pa.ChunkedArray, subject_id: str) -> list[int]:
    return pc.indices_nonzero(pc.equal(ids.cast(pa.large_string()), subject_id)).to_pylist()


def _select_payments(study: StoredStudy, subject: Subject) -> np.ndarray:
    """Return the transaction index of a payment, or those of an account's latest payments, the latest first."""
    event_graph = study.feature_store.event_graph
    source, target, _, time = event_graph.transactions
    index = subject.global_index
    indices = np.array([index]) if subject.is_payment else np.flatnonzero((source == index) | (target == index))
    has_labeled_type = np.bincount(event_graph.edge_type_indices, study.labels.has_label) > 0
    indices = indices[has_labeled_type[event_graph.edge_type_indices[indices]] & (time[indices] != NO_TIME)]
    if not len(indices):
        raise InputError(
            f"The model scores only payments that have a time, and an edge type with the label {study.labels.name!r}. "
            f"This {subject.type_name} {'is not one' if subject.is_payment else 'has none'}. Give another id."
        )
    return indices[np.argsort(-time[indices], kind="stable")[:RECENT_PAYMENT_COUNT]]


def _select_accounts(study: StoredStudy, subject: Subject) -> np.ndarray:
    """Return the node index of an account, or those of a payment's endpoints, if the model scores their types."""
    feature_store = study.feature_store
    indices = [subject.global_index]
    if subject.is_payment:
        transaction = feature_store.get_transaction(subject.global_index)
        indices = [transaction.source, transaction.target]
    types_by_index = {index: feature_store.get_node(index)["type"] for index in indices}
    indices = [index for index, node_type in types_by_index.items() if node_type in study.labeled_node_types]
    if not indices:
        raise InputError(
            f"The model has labels only for {' and '.join(study.labeled_node_types)}, so it cannot score "
            f"{' or '.join(dict.fromkeys(types_by_index.values()))}. Give the id of a node of a labelled type."
        )
    return np.array(indices)


def _build_inputs(study: StoredStudy, indices: np.ndarray) -> ExampleInputs:
    """Return the inputs of stored payments as of their own times, or of accounts as of the end of the snapshot."""
    feature_store, labels = study.feature_store, study.labels
    event_graph = feature_store.event_graph
    if labels.is_on_payments:
        source, target, amounts, times = event_graph.transactions.take(indices)
        roots = np.c_[source, target]
        # Select each transaction's first event. A fraud has a second event, at the time that it became known.
        event_indices = np.flatnonzero(np.isin(event_graph.event_transactions, indices))
        first_rows = (event_graph.event_transactions[event_indices] == indices[:, None]).argmax(axis=1)
        payments = PaymentInputs(amounts, feature_store.read_inputs(EVENT_TABLE, event_indices[first_rows]))
    else:
        roots, amounts, payments = indices[:, None], np.zeros(len(indices)), None
        times = np.full(len(indices), max(feature_store.latest_time, 0) + 1)
    seeds = event_graph.build_seeds(roots, times, amounts, study.config.window_days)
    baseline_scores = None if labels.baseline_scores is None else labels.baseline_scores[indices]
    return study.build_inputs(feature_store, seeds, payments, baseline_scores)
