"""The live model's scores in Neo4j, through `score`, `refresh`, `prune`, `erase` and `promote`."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphsage_dist.loaders.table import Table
from stored_workspaces import restore_workspace

from graphsage_dist import pipeline
from graphsage_dist.cli import execute_command_line
from graphsage_dist.commands import live_scores
from graphsage_dist.commands.scoring_snapshot import select_scoring_snapshot
from graphsage_dist.config import FraudConfig, RefreshConfig, SnapshotConfig
from graphsage_dist.database.write import scores as score_writer
from graphsage_dist.fraud.live_model import find_live_model
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.snapshot_selection import write_selection

NODE_TYPES = {"source_type": "card", "target_type": "merchant"}


def write_week(path, first_day):
    """Write 70 payments in a week of March 2024, after those of the stored study, and return the file's source."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["transaction_id", "source", "target", "amount", "timestamp", "is_fraud"])
        for index in range(70):
            time = f"2024-03-{first_day + index // 10} {10 + index % 10}:00:00"
            writer.writerow([first_day * 100 + index, f"c{index % 60}", f"m{index % 15}", 10 + index, time, 0])
    return Table(str(path), **NODE_TYPES)


def read_file_scores(path):
    return {row["transaction_id"]: row["score"] for row in pq.read_table(path).to_pylist()}


def count_scores(database, name):
    """Return the number of nodes and payments that have the score `name`, by version."""
    query = f"""CALL () {{ MATCH (x:Entity) RETURN x UNION ALL MATCH ()-[x]->() RETURN x }}
    WITH x WHERE x.{name} IS NOT NULL OR x.{name}_version IS NOT NULL RETURN x.{name}_version, count(*)"""
    return dict(map(tuple, database.query(query)))


def test_scores_follow_the_data_and_never_outlive_their_model(config, database, tmp_path, monkeypatch):
    root = restore_workspace(config, database, "2-fraud")
    workspace = Workspace.from_config(config)
    study_directory = find_live_model(workspace).study_directory
    [(study_name, alert_count)] = count_scores(database, "fraud_score").items()
    first_week = write_week(tmp_path / "first.csv", 11)
    arguments = [f"data.path={first_week.path}", *(f"data.{key}={value}" for key, value in NODE_TYPES.items())]
    execute_command_line(["score", f"workspace={root}", f"output={tmp_path / 'scores.parquet'}", *arguments])
    expected_scores = read_file_scores(tmp_path / "scores.parquet")

    # The version's snapshot is a short window, but the model gets its full history.
    config = replace(config, refresh=RefreshConfig(model="frozen", window="2w", force=True))
    with monkeypatch.context() as patch:
        patch.setattr(live_scores, "score_snapshot", Mock(side_effect=MemoryError("no memory")))
        summary = pipeline.refresh(config, first_week)
    assert summary["scoring_error"] == "no memory" and workspace.live_link.resolve().name == summary["run"]
    summary = pipeline.refresh(config, write_week(tmp_path / "second.csv", 18))
    assert (summary["study"], summary["scored"]) == (study_name, 140)
    scores = read_file_scores(summary["scores"])
    stored_rows = database.query("MATCH ()-[r]->() WHERE r.transaction_id > 0 RETURN r.transaction_id, r.fraud_score")
    assert dict(map(tuple, stored_rows)) == scores
    assert {name: scores[name] for name in expected_scores} == pytest.approx(expected_scores)
    assert live_scores.update_live_scores(config, workspace) == {"study": study_name, "scored": 0}

    scoring_snapshot = find_live_model(workspace).snapshot
    assert pipeline.prune(config, 1)["kept"][f"snapshots/{scoring_snapshot}"]["reason"].endswith(study_name)
    pipeline.erase(config, "c59", "card")
    assert read_file_scores(summary["scores"]).keys() == scores.keys() - {1159, 1859}

    monkeypatch.setattr(score_writer, "MAX_IDS_PER_SCAN", 50)
    score_writer.write_scores(
        database, pa.table({"id": ["m1"], "type": ["merchant"], "score": [1]}), {"old": "score"}, "x"
    )
    drift_counts = count_scores(database, "drift_score")
    shutil.copytree(study_directory, workspace.fraud / "other", ignore=shutil.ignore_patterns("scores"))
    summary = pipeline.promote(config, "other")
    assert (summary["previous"], summary["scored"]) == (study_name, 138) and 0 < summary["restored"] < alert_count
    assert count_scores(database, "fraud_score") == {"other": summary["restored"] + 138}
    assert count_scores(database, "old") == {}
    pipeline.promote(replace(config, fraud=FraudConfig(property=None)), study_name)
    assert find_live_model(workspace).study_directory == study_directory
    assert (count_scores(database, "fraud_score"), count_scores(database, "drift_score")) == ({}, drift_counts)
    pipeline.prune(config, 1)
    assert len(list(study_directory.glob("scores/*.parquet"))) == 1

    record = json.loads(Path(study_directory, "fraud.json").read_text())
    write_selection(workspace.snapshots / record["snapshot"], SnapshotConfig("2024-03-01", "2024-03-11"))
    assert select_scoring_snapshot(config, workspace, record).manifest["first"] == "2024-03-15T10:00:00Z"


def test_identical_payments_are_matched_by_their_transaction_ids(database):
    database.query(
        """CREATE (s:card {id: 'c'}), (t:merchant {id: 'm'}) WITH s, t UNWIND [1, '2', null] AS name
        CREATE (s)-[:PAID {transaction_id: name, amount: 5.0, timestamp: datetime({epochMillis: 7})}]->(t)"""
    )
    payment = {"source": "c", "target": "m", "relationship": "PAID", "amount": 5.0, "time": 7, "type": "web"}
    rows = [payment | NODE_TYPES | {"transaction_id": name, "score": i} for i, name in enumerate(["1", "2", None])]
    assert score_writer.write_scores(database, pa.Table.from_pylist(rows), {"fraud_score": "score"}, "study") == 3
    stored_rows = database.query("MATCH ()-[r]->() RETURN r.transaction_id, r.fraud_score")
    assert dict(map(tuple, stored_rows)) == {1: 0, "2": 1, None: 2}
