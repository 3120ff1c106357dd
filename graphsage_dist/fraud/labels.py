"""A snapshot's fraud labels, and the time at which each fraud became known."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.features.column_encoder import is_numeric
from graphsage_dist.fraud.event_graph import iter_transaction_columns
from graphsage_dist.fraud.temporal_sampler import NEVER, KnownBadAccounts
from graphsage_dist.graph.columns import is_label, parse_label_column
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot
from graphsage_dist.graph.time_range import DAY_MILLISECONDS

NANOSECONDS_PER_MILLISECOND = 1_000_000


@dataclass(frozen=True)
class FraudLabels:
    """The label column. The arrays have a row for each transaction or for each node, in the snapshot's order."""

    name: str
    is_on_payments: bool  # otherwise the labels are on accounts
    has_label: np.ndarray  # False where the cell is empty
    is_fraud: np.ndarray
    is_usable: np.ndarray  # the rows to train and test on: all, unless fraud.unlabelled=ignored
    # When each fraud became known, in milliseconds since 1970; NEVER for a non-fraud. None if the labels have no dates.
    known_times: np.ndarray | None
    baseline_scores: np.ndarray | None  # the user's existing score, from the column fraud.baseline

    @classmethod
    def read(cls, snapshot: Snapshot, config: FraudConfig) -> Self:
        """Return the labels that `config` selects. Raise InputError if their columns are missing or invalid."""
        name = _resolve_label_name(snapshot, config)
        is_on_payments = name in snapshot.columns
        table = _read_label_columns(snapshot, name, is_on_payments, config)
        label_values = parse_label_column(table[name], name).fill_null(0).to_numpy()
        is_fraud = label_values == 1
        invalid_values = label_values[~is_fraud & (label_values != 0)]
        if len(invalid_values):
            raise InputError(
                f"The label {name!r} has the value {invalid_values[0]}. Write 1 or 0, or nothing if it is unknown."
            )
        baseline_scores = _read_baseline_scores(table, config.baseline) if config.baseline else None
        known_times = _compute_known_times(table, is_fraud, is_on_payments, config)
        has_label = table[name].is_valid().to_numpy()
        is_usable = has_label | (config.unlabelled == "negative")
        return cls(name, is_on_payments, has_label, is_fraud, is_usable, known_times, baseline_scores)

    @property
    def payment_known_times(self) -> np.ndarray | None:
        """When each transaction became known as a fraud, or None if the labels are on accounts."""
        return self.known_times if self.is_on_payments else None


def build_known_bad(labels: FraudLabels, config: FraudConfig, folds: np.ndarray, split_index: int) -> KnownBadAccounts:
    """Return the accounts whose labels the models of one split may use as features. `folds` has each node's fold.

    With fraud.folds=rings there are none: a held-out fraud never has a neighbor that is a visible fraud, so such a
    feature would mean one thing in training and the opposite in the test.
    """
    if labels.is_on_payments or (labels.known_times is None and config.folds == "rings"):
        return KnownBadAccounts(np.zeros(0, np.int64), np.zeros(0, np.int64))
    if labels.known_times is not None:
        return KnownBadAccounts(np.flatnonzero(labels.is_fraud), labels.known_times[labels.is_fraud])
    nodes = np.flatnonzero(labels.is_fraud & (folds != split_index))
    return KnownBadAccounts(nodes, np.full(len(nodes), NO_TIME))


def _resolve_label_name(snapshot: Snapshot, config: FraudConfig) -> str:
    """Return fraud.label if it is set, else the label `is_fraud` in any spelling, else the snapshot's only label."""
    if config.label and config.label in snapshot.columns + snapshot.attributes:
        return config.label
    label_listing = f"The snapshot's labels are: {', '.join(snapshot.labels) or 'none'}."
    if config.label:
        raise InputError(f"{label_listing} It has no column {config.label!r}. Give fraud.label to `snapshot` too.")
    candidates = [name for name in snapshot.labels if name != config.known]
    candidates = [name for name in candidates if is_label(name, ())] or candidates
    if len(candidates) != 1:
        raise InputError(
            f"Name the label with fraud.label=NAME. {label_listing} "
            "A column is a label if data.labels listed it for `ingest`."
        )
    return candidates[0]


def _read_label_columns(snapshot: Snapshot, label_name: str, is_on_payments: bool, config: FraudConfig) -> pa.Table:
    """Return the label, fraud.known and fraud.baseline columns, and for payments also the timestamp."""
    available_names = snapshot.columns if is_on_payments else snapshot.attributes
    for key, name in (("fraud.known", config.known), ("fraud.baseline", config.baseline)):
        if name and name not in available_names:
            owner = "transactions" if is_on_payments else "nodes"
            raise InputError(
                f"{key} names {name!r}, but the snapshot's {owner}, which have the label {label_name!r}, "
                f"have no such column. Give {key} to `snapshot` too."
            )
    names = [name for name in dict.fromkeys((label_name, config.known, config.baseline)) if name]
    if is_on_payments:
        return pa.concat_tables(iter_transaction_columns(snapshot, [*names, "timestamp"]))
    return pa.concat_tables(snapshot.read_nodes(node_type, names) for node_type in snapshot.schema.node_types)


def _read_baseline_scores(table: pa.Table, column_name: str) -> np.ndarray:
    column = table[column_name]
    if not is_numeric(column):
        raise InputError(f"fraud.baseline={column_name} must hold numbers, but it has the type {column.type}.")
    return column.cast(pa.float64(), safe=False).to_numpy()


def _compute_known_times(
    table: pa.Table, is_fraud: np.ndarray, is_on_payments: bool, config: FraudConfig
) -> np.ndarray | None:
    """Return when each fraud became known, never before its payment, or None for accounts without fraud.known."""
    if not is_on_payments and not config.known:
        return None
    fraud_times = NO_TIME
    if is_on_payments:
        fraud_times = table["timestamp"].cast(pa.int64()).fill_null(NO_TIME).to_numpy()[is_fraud]
        if np.any(fraud_times == NO_TIME):
            raise InputError(
                "Some fraudulent transactions have no timestamp, so they cannot be split by time. "
                "Put the labels on accounts instead."
            )
    known_times = np.full(len(is_fraud), NEVER)
    if config.known:
        report_times = _parse_report_times(table[config.known].filter(is_fraud), config.known)
        known_times[is_fraud] = np.maximum(report_times, fraud_times)
    elif config.delay_days is not None:
        known_times[is_fraud] = fraud_times + round(config.delay_days * DAY_MILLISECONDS)
    else:
        raise InputError(
            "The labels are on payments, but nothing says when each became known. "
            "Set fraud.known=COLUMN, or fraud.delay_days=DAYS after the payment."
        )
    return known_times


def _parse_report_times(column: pa.ChunkedArray, column_name: str) -> np.ndarray:
    """Parse ISO text as milliseconds since 1970. A date means the end of that day. The default time zone is UTC."""
    text = column.cast(pa.string())
    if text.null_count:
        raise InputError(f"{text.null_count:,} frauds have no value in fraud.known={column_name}. Give each a date.")
    text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d-\d\d)$", r"\1T23:59:59.999")
    # Neo4j appends a zone name to the offset, as in +01:00[Europe/Paris], which Arrow does not parse.
    text = pc.replace_substring_regex(text, r"([T ][\d:.]+)$|(Z|[+-][\d:]+)\[.*\]$", r"\1\2")
    text = pc.replace_substring_regex(text, r"([T ][\d:.]+)$", r"\1Z")
    try:
        return text.cast(pa.timestamp("ns", "UTC")).cast(pa.int64()).to_numpy() // NANOSECONDS_PER_MILLISECOND
    except pa.ArrowInvalid as error:
        raise InputError(f"fraud.known={column_name} must hold dates or times: {error}") from None
