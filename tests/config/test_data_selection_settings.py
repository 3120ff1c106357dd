"""Commands that read a snapshot apply `data.*` and `snapshot.*`, and warn about a stale snapshot."""

import json
import logging
import re
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from config_helpers import TUNING_OVERRIDES, write_preset
from graphsage_dist.loaders.table import Table

from graphsage_dist import cli as cli_module
from graphsage_dist import pipeline
from graphsage_dist.commands import snapshot as snapshot_command
from graphsage_dist.config import (
    Config,
    SnapshotConfig,
    TrainConfig,
)
from graphsage_dist.errors import InputError
from graphsage_dist.workspace.graph_changes import read_graph_changes, record_graph_change
from graphsage_dist.workspace.layout import Workspace

PAYMENTS_PER_DAY = 10


def write_payments(path, first_day, day_count, account_count=40):
    """Write PAYMENTS_PER_DAY payments for each day from `first_day`, where day 0 is 2023-01-01."""
    generator = np.random.default_rng(first_day)
    lines = ["source,target,amount,timestamp,channel,is_fraud"]
    for index in range(first_day * PAYMENTS_PER_DAY, (first_day + day_count) * PAYMENTS_PER_DAY):
        day = date(2023, 1, 1) + timedelta(days=index // PAYMENTS_PER_DAY)
        source, target = index % account_count, generator.integers(account_count)
        channel = "web" if index % 3 else "card"
        is_fraud = int(index % 7 == 0)
        lines.append(f"a{source},a{target},{index + 1},{day},{channel},{is_fraud}")
    path.write_text("\n".join(lines))
    return path


def read_run_manifest(config, run):
    """Return the manifest of the snapshot that the run named `run` was trained on."""
    snapshot = json.loads(Path(config.workspace, "runs", run, "config.json").read_text())["snapshot"]
    return pipeline.open_snapshot(config, snapshot).manifest


@pytest.fixture
def history_path(tmp_path):
    """1,200 payments among 40 accounts, from January to April 2023."""
    return write_payments(tmp_path / "history.csv", 0, 120)


@pytest.fixture
def week_path(tmp_path):
    """70 later payments among 50 accounts."""
    return write_payments(tmp_path / "week.csv", 120, 7, account_count=50)


@pytest.fixture
def run_command(config, database, capsys, caplog):
    """Return a function that runs a command line in this process and parses its output. `caplog` has its warnings."""
    caplog.set_level(logging.WARNING, "graphsage_dist")
    environment = [f"workspace={config.workspace}", f"neo4j.uri={config.neo4j.uri}", "format=json"]
    environment.append(f"neo4j.password_file={config.neo4j.password_file}")

    def run(*arguments):
        caplog.clear()
        capsys.readouterr()
        cli_module.execute_command_line([*arguments, *environment, *TUNING_OVERRIDES])
        return json.loads(capsys.readouterr().out)

    return run


def test_train_with_snapshot_end_excludes_later_payments(config, run_command, history_path, caplog, monkeypatch):
    assert run_command("snapshot", f"data.path={history_path}")["transactions"] == 1200
    manifest = read_run_manifest(config, run_command("train", "snapshot.end=2023-04-01")["run"])
    assert (manifest["last"], manifest["transaction_counts"]) == ("2023-03-31T00:00:00Z", [900])
    assert "is a window" not in caplog.text

    with monkeypatch.context() as patch:
        patch.setattr(
            snapshot_command, "take_snapshot", Mock(side_effect=AssertionError("the snapshot must be reused"))
        )
        run_command("embed", "snapshot.end=2023-04-01T00:00Z")
        assert "is a window" not in caplog.text
        run_command("embed")
        assert "is a window: it has only the transactions before 2023-04-01" in caplog.text

    trials = run_command("train", "-m", "seed=1,2", "snapshot.end=2023-03-01")
    assert [read_run_manifest(config, trial["run"])["transaction_counts"] for trial in trials] == [[590], [590]]
    run_command("snapshot")
    assert read_run_manifest(config, run_command("train")["run"])["transaction_counts"] == [1200]
    assert "is a window" not in caplog.text


def test_train_and_embed_ingest_data_path_first(config, run_command, history_path, week_path):
    train_summary = run_command("train", f"data.path={history_path}", "features.transactions=[channel]")
    assert train_summary["added"] == 1200
    assert run_command("embed")["nodes"] == 40
    embed_summary = run_command("embed", f"data.path={week_path}")
    assert (embed_summary["added"], embed_summary["nodes"]) == (70, 50)
    assert "a49" in pq.read_table(embed_summary["embeddings"])["id"].to_pylist()

    run_command("publish")
    assert len(run_command("similar", "id=a1", "top=100", "features.transactions=[channel]")) == 49
    assert len(run_command("similar", "id=a1", "top=100", f"run={train_summary['run']}")) == 39
    with pytest.raises(InputError, match=r"`embed` cannot change model\.dimensions: run"):
        run_command("embed", "model.dimensions=64")
    with pytest.raises(InputError, match=r"`similar` cannot change features\.transactions: run"):
        run_command("similar", "features.transactions=[]", "id=a1")


def test_fraud_and_export_use_data_path_and_window(config, run_command, history_path, week_path, tmp_path):
    pipeline.snapshot(config, Table(str(history_path)))
    window = "snapshot.start=2023-01-11"
    fraud_summary = run_command("fraud", f"data.path={week_path}", window, "fraud.delay_days=1", "fraud.property=null")
    manifest = pipeline.open_snapshot(config, fraud_summary["snapshot"]).manifest
    assert (fraud_summary["added"], manifest["transaction_counts"]) == (70, [1170])

    run_command("export", f"export.to={tmp_path / 'february'}", "snapshot.start=2023-02-01", "snapshot.end=2023-03-01")
    edge_paths = list(tmp_path.glob("february/**/edges/account_PAID_account.csv"))
    assert sum(len(path.read_text().splitlines()) - 1 for path in edge_paths) == 280
    for override in ("snapshot.end=2023-03-01", f"data.path={week_path}"):
        with pytest.raises(InputError, match=override.partition("=")[0]):
            run_command(
                "export", f"export.to={tmp_path / 'other'}", f"export.snapshot={fraud_summary['snapshot']}", override
            )


def test_python_functions_use_source_and_window(config, database, history_path, week_path):
    config = replace(config, train=TrainConfig(max_steps=3, batch_size=32))
    train_summary = pipeline.train(replace(config, snapshot=SnapshotConfig(end="2023-04-01")), Table(str(history_path)))
    assert read_run_manifest(config, train_summary["run"])["transaction_counts"] == [900]
    assert pipeline.embed(config, source=Table(str(week_path)))["nodes"] == 50


def test_train_warns_about_preset_data_and_keeps_snapshot_window(config, run_command, history_path, tmp_path, caplog):
    preset = ["--config-dir", write_preset(tmp_path, f"data: {{path: {history_path}}}"), "experiment=mine"]
    assert run_command("snapshot", "snapshot.end=2023-04-01", *preset)["added"] == 1200
    assert read_run_manifest(config, run_command("train", *preset)["run"])["transaction_counts"] == [900]
    assert "is a window" in caplog.text and "not the preset's data" in caplog.text


def test_stale_snapshot_logs_warning_without_neo4j(config, run_command, history_path, week_path, tmp_path, caplog):
    fingerprint = run_command("snapshot", f"data.path={history_path}")["snapshot"]
    run_command("train")
    assert "stale" not in caplog.text
    run_command("ingest", f"data.path={week_path}")
    expected_warning = f"Snapshot {fingerprint} is stale: .*week.csv"
    for arguments in (["train"], ["export", f"export.to={tmp_path / 'export'}"]):
        run_command(*arguments)
        assert re.search(expected_warning, caplog.text)
    caplog.clear()
    assert pipeline.embed(Config(config.workspace))["nodes"] == 40  # this Config has no server
    assert re.search(expected_warning, caplog.text)

    run_command("snapshot")
    assert run_command("embed")["nodes"] == 50
    assert "stale" not in caplog.text


def test_snapshot_clears_only_changes_that_it_contains(config, database, history_path, tmp_path, monkeypatch):
    config = replace(config, storage=str(tmp_path / "shared"))
    other_workspace = Workspace(str(tmp_path / "other"), config.storage)
    pipeline.ingest(config, Table(str(history_path)))
    record_graph_change(other_workspace, "first change")
    monkeypatch.setattr(snapshot_command, "release_memory", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        pipeline.snapshot(config)
    assert "first change" in [change.description for change in read_graph_changes(Workspace.from_config(config))]

    monkeypatch.setattr(
        snapshot_command, "release_memory", lambda: record_graph_change(other_workspace, "concurrent change")
    )
    pipeline.snapshot(config)
    assert [change.description for change in read_graph_changes(Workspace.from_config(config))] == ["concurrent change"]
