"""Detect feature columns that reveal the label, such as a chargeback reason, before a model is trained on them.

A column leaks if at least half of the frauds have values that nearly always mean fraud.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import FeaturesConfig, FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.features.column_encoder import is_numeric, parse_days
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.graph.columns import BUILTIN_COLUMNS
from graphsage_dist.graph.snapshot import Snapshot

MIN_PRECISION = 0.95  # of a value that means fraud
# Where frauds are common, honest features reach that precision. The value must also be this many times as frequent
# among the frauds as among the other rows.
MIN_LIKELIHOOD_RATIO = 100
MIN_RECALL = 0.5  # of all such values together
MAX_CHANCE = 1e-4  # the probability that all rows with a value are frauds by chance
MIN_FRAUD_COUNT = 5  # of a value that means fraud
MIN_VALUE_COUNT = 20  # rarer values are pooled, or binned if they are numbers or times
MAX_BIN_COUNT = 10


class RevealedCounts(NamedTuple):
    """The numbers of rows whose value means fraud."""

    fraud_count: int
    other_count: int


def check_for_leaking_columns(
    snapshot: Snapshot, labels: FraudLabels, features: FeaturesConfig, config: FraudConfig
) -> None:
    """Raise InputError if a column of `features`, whose patterns are already expanded, reveals the label."""
    if labels.is_on_payments:
        key, names, row_name = "features.transactions", features.transactions, "payments"
        type_counts = snapshot.manifest["transaction_counts"]
    else:
        key, names, row_name = "features.attributes", features.attributes, "accounts"
        type_counts = snapshot.manifest["node_counts"]
    # The models use the amount and the time regardless of `features`.
    checked_names = [name for name in names if name not in (*config.trusted, *BUILTIN_COLUMNS)]
    if not checked_names:
        return
    is_checked = labels.has_label
    if config.unlabelled != "ignored":  # all rows of the node types or edge types that have a label
        has_label_by_type = np.split(labels.has_label, np.cumsum(type_counts)[:-1])
        is_checked = np.repeat([has_label.any() for has_label in has_label_by_type], type_counts)
    is_fraud = labels.is_fraud[is_checked]
    fraud_count = int(is_fraud.sum())
    if fraud_count in (0, len(is_fraud)):
        return

    findings = {}
    for name in checked_names:
        chunks = [table[name] for table in snapshot.iter_tables([name], of_transactions=labels.is_on_payments)]
        column = pa.chunked_array([array for chunk in chunks for array in chunk.chunks], chunks[0].type)
        revealed = count_revealed_rows(column.filter(is_checked), is_fraud)
        if revealed.fraud_count >= MIN_RECALL * fraud_count:
            findings[name] = (
                f"The column {name!r} reveals the label {labels.name!r}: {revealed.fraud_count:,} of the "
                f"{fraud_count:,} frauds have values that {revealed.other_count:,} of the "
                f"{len(is_fraud) - fraud_count:,} other {row_name} have."
            )
    if findings:
        name_list = ",".join(findings)
        raise InputError(
            f"{' '.join(findings.values())} If a column is filled in after a fraud is found, list the other columns "
            f"in {key}, or declare it with data.labels for `ingest`. If its values are known before the decision, "
            f"add 'fraud.trusted=[{','.join([*config.trusted, name_list])}]'."
        )


def count_revealed_rows(column: pa.ChunkedArray, is_fraud: np.ndarray) -> RevealedCounts:
    """Return how many frauds and other rows have a value that means fraud. `is_fraud` must have both classes."""
    fraud_rate = is_fraud.mean()
    min_fraud_count = max(MIN_FRAUD_COUNT, math.ceil(math.log(MAX_CHANCE, fraud_rate)))
    groups = _group_values(column, is_fraud, min_fraud_count)
    row_counts = np.bincount(groups)
    fraud_counts = np.bincount(groups[is_fraud], minlength=len(row_counts))
    other_counts = row_counts - fraud_counts
    means_fraud = (
        (fraud_counts >= min_fraud_count)
        & (fraud_counts >= MIN_PRECISION * row_counts)
        & (fraud_counts / fraud_rate >= MIN_LIKELIHOOD_RATIO * other_counts / (1 - fraud_rate))
    )
    return RevealedCounts(int(fraud_counts[means_fraud].sum()), int(other_counts[means_fraud].sum()))


def _group_values(column: pa.ChunkedArray, is_fraud: np.ndarray, min_fraud_count: int) -> np.ndarray:
    """Return each row's group index. Null and each frequent value are groups, and rare values share groups."""
    if not is_numeric(column):
        column = column.cast(pa.string())
    values, counts = pc.value_counts(column.drop_null()).flatten()
    frequent_values = values.filter(counts.to_numpy() >= max(MIN_VALUE_COUNT, min_fraud_count))
    groups = pc.index_in(column, frequent_values).fill_null(-1).to_numpy() + 1  # 0 for null and for rare values
    is_rare = (groups == 0) & column.is_valid().to_numpy()
    bins = _bin_rare_values(column.filter(is_rare), is_fraud[is_rare], min_fraud_count)
    groups[is_rare] = len(frequent_values) + 1 + bins
    return groups


def _bin_rare_values(column: pa.ChunkedArray, is_fraud: np.ndarray, min_fraud_count: int) -> np.ndarray | int:
    """Return each number's or time's bin between the frauds' quantiles. All other text is in bin 0."""
    numbers = column.cast(pa.float64(), safe=False).to_numpy() if is_numeric(column) else parse_days(column)
    if numbers is None or not is_fraud.any():
        return 0
    bin_count = int(np.clip(is_fraud.sum() // (min_fraud_count + 1), 1, MAX_BIN_COUNT))
    edges = np.quantile(numbers[is_fraud], np.linspace(0, 1, bin_count + 1), method="nearest")
    edges[-1] = np.nextafter(edges[-1], np.inf)  # so that the last bin includes the largest fraud
    return edges.searchsorted(numbers, "right")
