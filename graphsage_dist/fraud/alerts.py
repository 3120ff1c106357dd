"""A study's ranked list of alerts.

A row holds ids and attributes only of its own account, or of its payment's endpoints, so `erase` can delete whole rows.
"""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.config import FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.account_activity import ACTIVITY_COLUMNS, compute_account_activity
from graphsage_dist.fraud.alert_rings import (
    RING_COLUMNS,
    build_ring_columns,
    find_account_components,
    find_payment_components,
)
from graphsage_dist.fraud.alerts_csv import write_alerts_csv
from graphsage_dist.fraud.event_graph import EventGraph, iter_transaction_columns
from graphsage_dist.fraud.explanations import is_known_bad_account
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.fraud.study_files import ALERTS_CSV_FILE, ALERTS_FILE
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot, Transactions
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.versioned_json import FORMAT_VERSION

MIN_GROUPED_ALERTS = 20  # at least this many alerts get a ring, even if fraud.alert_share selects fewer
ENDPOINT_NAMES = ("source", "target")
# `id` and `type` are reserved in a list of payments too, because readers recognize a list of accounts by them.
RESERVED_COLUMNS = ("rank", "id", "type", "label", "score", *RING_COLUMNS, "reason")
PAYMENT_COLUMNS = (*ENDPOINT_NAMES, *EDGE_TYPE_COLUMNS, "amount", "time")


class ScoredSubjects(NamedTuple):
    """Some accounts or payments with their scores. Each array has a row for each."""

    subject_index: np.ndarray  # the global index of the node or of the transaction
    decision_time: np.ndarray  # the same for all accounts
    score: np.ndarray


def check_alert_columns(snapshot: Snapshot, labels: FraudLabels, config: FraudConfig) -> None:
    """Raise InputError if a name in fraud.alert_columns is not in `snapshot`, or would duplicate an alert column."""
    used_names = {*RESERVED_COLUMNS, *(PAYMENT_COLUMNS if labels.is_on_payments else ACTIVITY_COLUMNS)}
    available_names = snapshot.attributes + (snapshot.columns if labels.is_on_payments else [])
    for name in _list_extra_names(config):
        is_endpoint_attribute = labels.is_on_payments and name in snapshot.attributes
        column_names = [f"{endpoint}_{name}" for endpoint in ENDPOINT_NAMES if is_endpoint_attribute]
        if name in snapshot.columns or not is_endpoint_attribute:
            column_names.append(name)
        if clashing_names := used_names.intersection(column_names):
            raise InputError(
                f"fraud.alert_columns names {name!r}, but the alerts already use the column name "
                f"{min(clashing_names)!r}. Remove it, or load the column under another name."
            )
        used_names.update(column_names)
        if name in available_names:
            continue
        if name in snapshot.columns:
            raise InputError(
                f"fraud.alert_columns names the transaction column {name!r}, but the label {labels.name!r} is on "
                "accounts, so each alert is an account. Name only node attributes."
            )
        raise InputError(
            f"fraud.alert_columns names {name!r}, which is not among the snapshot's columns for these alerts: "
            f"{', '.join(available_names) or 'none'}. If the graph has it, give the same setting to `snapshot`."
        )


def write_alerts(
    directory: Path,
    feature_store: FeatureStore,
    labels: FraudLabels,
    subjects: ScoredSubjects,
    explain_row: Callable[[int], dict[str, Any]],
) -> list[dict[str, Any]]:
    """Write the alert files to `directory`, and return the explanations of the top alerts for fraud.json.

    `explain_row` returns the explanation of one row of `subjects`.
    """
    config, event_graph = feature_store.config, feature_store.event_graph
    order = np.argsort(-subjects.score, kind="stable")
    if not config.alert_known:
        order = order[~is_known_bad_account(labels, subjects.subject_index[order], subjects.decision_time[order])]
    ranked = ScoredSubjects(*(column[order] for column in subjects))
    explanations = [explain_row(int(row)) for row in order[: config.explained]]
    reasons = [explanation["reasons"][0]["text"] if explanation["reasons"] else None for explanation in explanations]

    columns = build_ring_columns(_find_top_components(event_graph, labels, config, ranked), len(order))
    columns["reason"] = pa.concat_arrays(
        [pa.array(reasons, pa.string()), pa.nulls(len(order) - len(reasons), pa.string())]
    )
    alerts = build_alert_table(event_graph, labels, config, ranked, columns)
    with atomic_write(directory / ALERTS_FILE) as temporary_path:
        pq.write_table(alerts.replace_schema_metadata({"format_version": str(FORMAT_VERSION)}), temporary_path)
    with atomic_write(directory / ALERTS_CSV_FILE) as temporary_path:
        write_alerts_csv(alerts, temporary_path)
    return attach_alerts(alerts, explanations)


def attach_alerts(alerts: pa.Table, explanations: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each of `explanations` with its row of `alerts` as "alert", in which a time is text and NaN is None."""
    json_text = json.dumps(alerts[: len(explanations)].to_pylist(), default=str)
    records = json.loads(json_text, parse_constant=lambda _: None)
    return [{"alert": record} | explanation for record, explanation in zip(records, explanations, strict=True)]


def build_alert_table(
    event_graph: EventGraph,
    labels: FraudLabels,
    config: FraudConfig,
    subjects: ScoredSubjects,
    ranking_columns: dict[str, pa.Array],
) -> pa.Table:
    """Return the rows of alerts.parquet for `subjects`, with `ranking_columns` after the score."""
    indices = subjects.subject_index
    extra_names = _list_extra_names(config)
    attribute_names = [name for name in extra_names if name in event_graph.snapshot.attributes]
    attributes = event_graph.read_nodes(["id", *attribute_names])
    columns = (
        _to_columns(build_subject_table(event_graph, labels, indices)) | {"score": subjects.score} | ranking_columns
    )
    if labels.is_on_payments:
        column_names = [name for name in extra_names if name in event_graph.snapshot.columns]
        columns |= _read_transaction_columns(event_graph.snapshot, column_names, indices)
        for endpoint, nodes in zip(ENDPOINT_NAMES, event_graph.transactions[:2], strict=True):
            columns |= {f"{endpoint}_{name}": attributes[name].take(nodes[indices]) for name in attribute_names}
    else:
        transactions = _select_prior_transactions(event_graph, subjects)
        is_incident = np.isin(transactions.source, indices) | np.isin(transactions.target, indices)
        activity = compute_account_activity(transactions.take(is_incident), event_graph.node_count)
        columns |= _to_columns(activity.take(indices))
        columns |= {name: attributes[name].take(indices) for name in attribute_names}
    return pa.table(columns)


def build_subject_table(event_graph: EventGraph, labels: FraudLabels, subject_indices: np.ndarray) -> pa.Table:
    """Return the columns that identify some accounts or payments, and their labels."""
    if labels.is_on_payments:
        table = _build_transaction_table(event_graph, subject_indices)
    else:
        table = event_graph.read_nodes(["id", "type"]).take(subject_indices)
    label_column = pa.array(labels.is_fraud[subject_indices], mask=~labels.has_label[subject_indices])
    return table.append_column("label", label_column)


def _list_extra_names(config: FraudConfig) -> list[str]:
    """Return fraud.alert_columns without duplicates, and without the transaction id, which needs no setting."""
    return [name for name in dict.fromkeys(config.alert_columns) if name != TRANSACTION_ID_COLUMN]


def _find_top_components(
    event_graph: EventGraph, labels: FraudLabels, config: FraudConfig, ranked: ScoredSubjects
) -> np.ndarray:
    """Return a component index for each of the alerts in the top fraud.alert_share of `ranked`."""
    indices = ranked.subject_index
    top_count = max(math.ceil(config.alert_share * len(indices)), MIN_GROUPED_ALERTS, config.explained)
    if labels.is_on_payments:
        return find_payment_components(event_graph.transactions, indices, top_count, event_graph.node_count)
    decision_time = ranked.decision_time.max(initial=NO_TIME)
    is_known_bad = is_known_bad_account(labels, np.arange(event_graph.node_count), decision_time)
    return find_account_components(_select_prior_transactions(event_graph, ranked), indices[:top_count], is_known_bad)


def _select_prior_transactions(event_graph: EventGraph, accounts: ScoredSubjects) -> Transactions:
    return event_graph.transactions.take(event_graph.transactions.time < accounts.decision_time.max(initial=NO_TIME))


def _build_transaction_table(event_graph: EventGraph, transaction_indices: np.ndarray) -> pa.Table:
    snapshot = event_graph.snapshot
    node_ids = event_graph.read_nodes(["id", "type"])
    transactions = event_graph.transactions.take(transaction_indices)
    sources = node_ids.take(transactions.source)
    targets = node_ids.take(transactions.target)
    relationships = pa.array([edge_type.relationship for edge_type in snapshot.schema.edge_types])
    columns = {
        "source": sources["id"],
        "source_type": sources["type"],
        "target": targets["id"],
        "target_type": targets["type"],
        "relationship": relationships.take(event_graph.edge_type_indices[transaction_indices]),
        "amount": pa.array(transactions.amount, from_pandas=True),
        "time": pa.array(transactions.time, pa.timestamp("ms", "UTC")),
    }
    if TRANSACTION_ID_COLUMN in snapshot.columns:
        columns |= _read_transaction_columns(snapshot, [TRANSACTION_ID_COLUMN], transaction_indices)
    return pa.table(columns)


def _read_transaction_columns(
    snapshot: Snapshot, names: list[str], transaction_indices: np.ndarray
) -> dict[str, pa.ChunkedArray]:
    """Return some rows of the user's transaction columns `names`. Only one whole column is in memory at a time."""
    return {
        name: pa.concat_tables(iter_transaction_columns(snapshot, [name]))[name].take(transaction_indices)
        for name in names
    }


def _to_columns(table: pa.Table) -> dict[str, Any]:
    return dict(zip(table.schema.names, table.columns, strict=True))
