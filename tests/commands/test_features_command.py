"""The `features` command: its values, names, validation and documentation."""

import json
import re
import stat
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import REPOSITORY_ROOT, build_payment_table, write_test_snapshot

from graphsage_dist import pipeline
from graphsage_dist.cli import execute_command_line
from graphsage_dist.config import Config, FeaturesConfig
from graphsage_dist.errors import InputError
from graphsage_dist.exchange import parquet_features
from graphsage_dist.exchange.feature_descriptions import AGGREGATE_DESCRIPTIONS
from graphsage_dist.features.flows.table import FLOW_FEATURE_DESCRIPTIONS
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT
from graphsage_dist.graph.topology import NODE_CHUNK_SIZE
from graphsage_dist.workspace.layout import Workspace

PAYMENTS = [("a1", "a2", 100, 0), ("a2", "a3", 90, 1), ("a3", "a1", 80, 2), ("a2", "m1", 10, 4)]


def create_workspace(directory, **features):
    """Return the config of a workspace whose latest snapshot has PAYMENTS, with two further columns and a label."""
    columns = {"Fee (GBP)": [1.0, 2.0, None, 1000.0], "channel": ["web", "Web", "web", "web"], "is_fraud": [0, 1, 0, 0]}
    table = build_payment_table(*PAYMENTS)
    for name, values in columns.items():
        table = table.append_column(name, [values])
    config = Config(str(directory / "workspace"), features=FeaturesConfig(**features))
    workspace = Workspace.from_config(config)
    snapshot = write_test_snapshot(workspace.snapshots, table, include_extra_columns=True)
    workspace.update_link(workspace.snapshots / "latest", snapshot.directory)
    return config


def read_rows_by_id(path):
    return {row["id"]: row for row in pq.read_table(path).to_pylist()}


def test_columns_have_the_values_that_their_names_state(tmp_path, monkeypatch):
    monkeypatch.setitem(NODE_CHUNK_SIZE, "cpu", 2)
    path = tmp_path / "new/features.parquet"
    summary = pipeline.features(create_workspace(tmp_path, transactions=("*",)), path)

    rows = read_rows_by_id(path)
    assert {node_id: row["type"] for node_id, row in rows.items()} == {"a1": "a", "a2": "a", "a3": "a", "m1": "m"}
    expected = {
        "sent_log_count": np.log1p(2),
        "sent_log_total_amount": np.log1p(100),
        "sent_min_log_amount": np.log1p(10),
        "sent_max_relative_age": 0.75,
        "received_log_counterparty_count": np.log1p(1),
        "pass_through_amount": 100,
        "three_cycle_count": 1,
        "senders_mean_log_pass_through_amount": np.log1p(80),
        "receivers_mean_sent_max_log_amount": 0.9 * np.log1p(80),
        "sent_mean_fee_gbp": 501,
        "received_mean_channel_is_web": 0,  # "Web"
        "received_mean_channel_is_web_2": 1,
    }
    assert {name: rows["a2"][name] for name in expected} == pytest.approx(expected)
    assert (rows["a3"]["sent_mean_fee_gbp"], rows["a3"]["sent_mean_fee_gbp_missing"]) == (None, 1)
    assert (rows["m1"]["inflow"], rows["m1"]["sent_is_active"]) == (10, 0)

    schema = pq.read_schema(path)
    assert (summary["nodes"], summary["features"], summary["output"]) == (4, len(schema) - 2, str(path))
    assert all(re.fullmatch("[a-z0-9_]+", field.name) and field.metadata[b"description"] for field in schema)
    assert not any("fraud" in name for name in schema.names)
    for name in schema.names:
        if match := re.fullmatch("(?:senders|receivers)_mean_(?:log_)?(.*)", name):
            assert match[1] in schema.names
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_table_without_flows_has_only_the_aggregates(tmp_path):
    summary = pipeline.features(create_workspace(tmp_path, flows=False), tmp_path / "features.parquet")
    assert summary["features"] == AGGREGATE_FEATURE_COUNT == len(pq.read_schema(summary["output"])) - 2


def test_failed_write_keeps_the_existing_file(tmp_path, monkeypatch):
    config, path = create_workspace(tmp_path, flows=False), tmp_path / "features.parquet"
    path.write_text("existing")
    monkeypatch.setattr(parquet_features, "build_aggregates", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        pipeline.features(config, path)
    assert path.read_text() == "existing"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs output=FILE.parquet"),
        (["output=."], "is a directory"),
        (["output=features.csv"], "does not end in .parquet"),
        (["output=s3://bucket/features.parquet"], "not a URL"),
        (["output=rows.parquet", "data.path=./rows.parquet"], "would overwrite the input file data.path"),
        (["output=features.parquet"], "has no snapshot"),
    ],
)
def test_invalid_command_line_is_rejected_and_creates_no_file(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        execute_command_line(["features", *arguments])
    assert list(tmp_path.iterdir()) == []


def test_command_ingests_and_applies_the_window_without_computing_the_sketch(config, database, tmp_path, capsys):
    pq.write_table(build_payment_table(*PAYMENTS), tmp_path / "rows.parquet")
    path = tmp_path / "features.parquet"
    command = ["features", f"output={path}", f"workspace={config.workspace}", f"neo4j.uri={config.neo4j.uri}"]
    command += [f"neo4j.password_file={config.neo4j.password_file}", "format=json"]

    execute_command_line([*command, f"data.path={tmp_path / 'rows.parquet'}"])
    assert json.loads(capsys.readouterr().out)["added"] == len(PAYMENTS)
    assert read_rows_by_id(path)["a1"]["three_cycle_count"] == 1
    execute_command_line([*command, "snapshot.end=1970-01-03"])
    row = read_rows_by_id(path)["a1"]
    assert (row["three_cycle_count"], row["inflow"], row["outflow"]) == (0, 0, 100)
    cache_names = {cache.name.split("-")[0] for cache in tmp_path.glob("workspace/snapshots/*/views/*/*")}
    assert "flows" in cache_names and "sketch" not in cache_names


def test_features_page_lists_the_descriptions_of_the_code():
    page = (REPOSITORY_ROOT / "docs/features.md").read_text()
    expected = [(f"SIDE_{name}", text) for name, text in AGGREGATE_DESCRIPTIONS.values()]
    expected += FLOW_FEATURE_DESCRIPTIONS.items()
    assert re.findall(r"^\| `(\w+)` \| (.*) \|$", page, re.MULTILINE) == expected
