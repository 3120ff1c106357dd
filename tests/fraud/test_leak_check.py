"""A feature column that reveals the label stops the study, and an honest one does not."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from conftest import build_payment_table, write_test_snapshot

from graphsage_dist.config import FeaturesConfig, FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.fraud.leak_check import check_for_leaking_columns, count_revealed_rows

ROW_COUNT = 3000
LEAKING_NAMES = ["category", "free_text", "null_amount", "zero_amount", "report_date", "update_date", "null_for_frauds"]
HONEST_NAMES = ["reference", "number", "strong_score", "strong_category", "city", "date", "constant", "empty"]


def generate_columns(is_fraud):
    """Return the leaking and the honest columns. Those of a chargeback are filled for 60% of the frauds."""
    rng = np.random.default_rng(0)
    count = len(is_fraud)
    is_empty = ~is_fraud | (is_fraud.cumsum() % 5 < 2)
    amounts = rng.lognormal(3, 1, count)
    days = np.datetime64("2024-01-01") + rng.integers(300, size=count)
    columns = {
        "category": pa.array(rng.choice(["stolen", "not received", "duplicate"], count), mask=is_empty),
        "free_text": pa.array([f"customer called, case {index}" for index in range(count)], mask=is_empty),
        "null_amount": pa.array(amounts, mask=is_empty),
        "zero_amount": np.where(is_empty, 0, amounts),
        "report_date": pa.array(days.astype(str), mask=is_empty),
        "update_date": (days + 400 * ~is_empty).astype(str),
        "null_for_frauds": pa.array(np.ones(count, bool), mask=is_fraud),
        "reference": [f"R{index}" for index in range(count)],
        "number": np.arange(count),
        "strong_score": rng.normal(2 * is_fraud),  # its AUC is 0.92
        "strong_category": np.where(rng.random(count) < np.where(is_fraud, 0.9, 0.05), "web", "shop"),
        "city": rng.integers(400, size=count).astype(str),
        "date": days.astype(str),
        "constant": np.ones(count),
        "empty": pa.nulls(count, pa.string()),
    }
    return pa.table(columns)


@pytest.mark.parametrize("fraud_rate", [0.005, 0.03, 0.5, 0.9, 0.97])
def test_only_leaking_columns_reveal_half_of_the_frauds(fraud_rate):
    is_fraud = np.random.default_rng(1).random(ROW_COUNT) < fraud_rate
    table = generate_columns(is_fraud)
    recalls = {
        name: count_revealed_rows(table[name], is_fraud).fraud_count / is_fraud.sum() for name in table.schema.names
    }
    assert [name for name in LEAKING_NAMES + HONEST_NAMES if recalls[name] >= 0.5] == LEAKING_NAMES


def write_labelled_snapshot(directory, is_on_payments):
    """Return a snapshot with 20 frauds, 20 cleared rows and 360 rows without a label. Only frauds have a `memo`."""
    rows = np.arange(400)
    columns = {
        "is_fraud": pa.array(rows < 20, mask=rows >= 40),
        "memo": pa.array(["stolen"] * len(rows), mask=rows >= 20),
        "status": pa.array(["blocked"] * len(rows), mask=(rows >= 20) & (rows < 40)),
    }
    payments = build_payment_table(*[(f"a{row}", f"m{row % 50}", 5, row / 10) for row in rows])
    if not is_on_payments:
        return write_test_snapshot(
            directory, payments, pa.table({"id": payments["source"], "type": ["a"] * 400} | columns)
        )
    payments = pa.table(dict(zip(payments.schema.names, payments.columns, strict=True)) | columns)
    return write_test_snapshot(directory, payments, include_extra_columns=True)


@pytest.mark.parametrize(("key", "row_name"), [("transactions", "payments"), ("attributes", "accounts")])
def test_error_names_column_counts_and_remedies(tmp_path, key, row_name):
    snapshot = write_labelled_snapshot(tmp_path, is_on_payments=key == "transactions")
    config = FraudConfig(delay_days=1) if key == "transactions" else FraudConfig()
    labels = FraudLabels.read(snapshot, config)
    features = FeaturesConfig(**{key: ("memo", "status")})

    expected = (
        rf"'memo' reveals .* 20 of the 20 frauds .* that 0 of the 380 other {row_name} .*features\.{key}.*=\[memo\]"
    )
    with pytest.raises(InputError, match=expected):
        check_for_leaking_columns(snapshot, labels, features, config)
    config = replace(config, trusted=("memo",))
    check_for_leaking_columns(snapshot, labels, features, config)
    with pytest.raises(InputError, match=r"'status' reveals .* 0 of the 20 other .*fraud\.trusted=\[memo,status\]"):
        check_for_leaking_columns(snapshot, labels, features, replace(config, unlabelled="ignored"))
