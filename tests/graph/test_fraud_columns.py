"""Snapshots have the columns that alerts need, and patterns skip those and the times at which labels became known."""

import logging
from dataclasses import replace

import pyarrow as pa
import pytest
from conftest import build_payment_table, write_test_snapshot
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.commands.snapshot import select_snapshot
from graphsage_dist.config import Config, FeaturesConfig, FraudConfig, ModelConfig, SnapshotConfig
from graphsage_dist.workspace.layout import Workspace

ALL_COLUMNS = FeaturesConfig(attributes=("*",), transactions=("*",))
DATE = "2024-01-02"
COLUMNS = {
    "is_fraud": [1, 0, None],
    "reported": [DATE, None, None],
    "closed": [DATE, DATE, None],
    "reason": ["stolen", None, None],
}


def write_labelled_snapshot(directory):
    """Return a snapshot whose transactions and whose accounts both have the COLUMNS."""
    payments = build_payment_table(("a0", "m0", 1, 1), ("a1", "m0", 1, 2), ("a2", "m0", 1, 3))
    attributes = pa.table({"id": payments["source"], "type": payments["source_type"]} | COLUMNS)
    return write_test_snapshot(
        directory,
        pa.table(payments.to_pydict() | COLUMNS).cast(pa.schema([*payments.schema, *pa.table(COLUMNS).schema])),
        attributes,
        include_extra_columns=True,
    )


def test_pattern_skips_date_that_only_frauds_have(tmp_path, caplog):
    caplog.set_level(logging.INFO, "graphsage_dist")
    snapshot = write_labelled_snapshot(tmp_path)
    for _ in range(2):
        assert snapshot.select_feature_columns(ALL_COLUMNS) == (["closed", "reason"], ["closed", "reason"])
    assert caplog.text.count("features.transactions skips 'reported', which has a date only where a label is 1") == 1
    assert snapshot.select_feature_columns(FeaturesConfig(attributes=("reported",))) == (["reported"], [])


def test_pattern_skips_report_date_of_simulated_bank_even_if_it_is_not_declared(bank, bank_snapshot):
    assert "mule_known" in bank.reading().labels
    bank_snapshot = type(bank_snapshot)(bank_snapshot.directory)
    bank_snapshot.labels = ["mule"]
    selected_names = bank_snapshot.select_feature_columns(ALL_COLUMNS).attribute_names
    assert set(bank_snapshot.attributes) - set(selected_names) == {"mule", "mule_known"}


@pytest.mark.parametrize("has_storage", [False, True])
def test_column_that_was_given_as_fraud_known_is_skipped_in_later_commands(tmp_path, has_storage):
    config = Config(str(tmp_path / "first"), storage=str(tmp_path / "storage") if has_storage else None)
    workspace = Workspace.from_config(config)
    workspace.create()
    stored = write_labelled_snapshot(workspace.snapshots)
    workspace.update_link(workspace.snapshots / "latest", stored.directory)
    select_snapshot(replace(config, fraud=FraudConfig(known="closed")), workspace)

    config = replace(config, workspace=str(tmp_path / "second")) if has_storage else config
    snapshot = select_snapshot(config, Workspace.from_config(config)).snapshot
    assert snapshot.fingerprint == stored.fingerprint
    assert snapshot.select_feature_columns(ALL_COLUMNS) == (["reason"], ["reason"])


def test_snapshot_has_alert_columns_and_ids_of_labelled_payments_but_not_as_features(config, database, tmp_path):
    config = replace(config, model=ModelConfig(method="deeptrax"))  # so that no features are computed
    (tmp_path / "accounts.csv").write_text("id,is_fraud\na,1\n")
    (tmp_path / "labels.csv").write_text("transaction_id,is_fraud\nt1,1\n")
    (tmp_path / "payments.csv").write_text(
        f"transaction_id,source,target,amount,timestamp,memo,closed\nt1,a,b,1,{DATE},x,{DATE}\nt2,b,c,1,{DATE},y,{DATE}\n"
    )

    def take_snapshot(source=None, **sections):
        return pipeline.open_snapshot(config, pipeline.snapshot(replace(config, **sections), source)["snapshot"])

    assert take_snapshot(Table(str(tmp_path / "payments.csv"), nodes=str(tmp_path / "accounts.csv"))).columns == []
    fraud = FraudConfig(known="closed", alert_columns=("memo",))
    snapshot = take_snapshot(Table(str(tmp_path / "labels.csv")), fraud=fraud)
    assert snapshot.columns == ["closed", "is_fraud", "memo", "transaction_id"]
    assert snapshot.select_feature_columns(ALL_COLUMNS) == ([], [])

    snapshot = take_snapshot(fraud=fraud, snapshot=SnapshotConfig(columns=("*",)))
    assert snapshot.select_feature_columns(ALL_COLUMNS) == ([], ["memo"])
