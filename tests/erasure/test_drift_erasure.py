"""Erasure from versions, drift studies and their pages."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from browser import render_in_browser
from erasure_helpers import (
    NO_CHANGES,
    copy_stored_workspace,
    delete_from_graph,
    erase_and_verify,
    find_files_containing,
    remove_node_from_csv,
)
from stored_workspaces import restore_workspace

from graphsage_dist import pipeline
from graphsage_dist.config import DriftConfig, RefreshConfig
from graphsage_dist.drift.study import write_drift_study
from graphsage_dist.drift.version_series import VersionSeries, select_versions
from graphsage_dist.erasure.files import erase_from_files
from graphsage_dist.workspace.layout import Workspace


def read_activity(root):
    """Return (id, transaction count, new transaction count) for each row of each version."""
    rows = []
    for run_directory in sorted(root.glob("runs/2*")):
        node_ids = pq.read_table(run_directory / "embeddings.parquet")["id"].to_pylist()
        assert pq.read_table(run_directory / "attributes.parquet")["id"].to_pylist() == node_ids
        count_columns = pq.read_table(run_directory / "activity.parquet").to_pydict().values()
        rows += zip(node_ids, *count_columns, strict=True)
    return rows


def test_refresh_drift_and_publish_succeed_after_erasure_from_versions(config, database):
    root = restore_workspace(config, database, "2-versions")
    oldest_run = min(path.name for path in root.glob("runs/2*"))
    pipeline.drift(config)
    pipeline.report(config)
    pipeline.node_drift(config, "a24")
    merchant_page = Path(pipeline.node_drift(config, "m1")["page"])
    node_scores = pq.read_table(root / "drift/latest/nodes.parquet")
    activity_rows = read_activity(root)

    delete_from_graph(database, "a24")
    # The drift artifacts are the stored study, the new study and the directory of node pages.
    assert erase_and_verify(config, "a24", "account") == NO_CHANGES | {"snapshots": 3, "runs": 3, "drift_studies": 3}

    assert list(root.glob("drift/nodes/*.html")) == [merchant_page]
    assert pq.read_table(root / "drift/latest/nodes.parquet") == node_scores.filter(pc.field("id") != "a24")
    assert read_activity(root) == [row for row in activity_rows if "a24" not in row]
    assert len(pipeline.drift(config)["periods"]) == 2
    config = replace(config, refresh=RefreshConfig(steps=5))
    version = pipeline.refresh(config, remove_node_from_csv(root / "input/week-7.csv", "a24"))
    assert version["model"] == "warm"
    assert version["median_cosine"] > 0.9
    assert len(pipeline.drift(config)["periods"]) == 3
    assert pipeline.publish(replace(config, run=oldest_run))["run"] == oldest_run
    assert find_files_containing(root, "a24") == set()


def test_nearest_bad_becomes_null_where_it_was_the_erased_node(tmp_path):
    config = copy_stored_workspace(tmp_path, "2-versions")
    workspace = Workspace.from_config(config)
    for path in workspace.runs.glob("2*/attributes.parquet"):
        nodes = pq.read_table(path)
        is_bad = pc.is_in(nodes["id"], pa.array(["a24", "a16"]))
        pq.write_table(nodes.append_column("is_bad", is_bad), path)
    study_directory = workspace.drift / "bad"
    study_directory.mkdir()
    version_series = VersionSeries(workspace, select_versions(workspace, "latest", config.drift.versions))
    write_drift_study(version_series, DriftConfig(category="id", bad="is_bad"), study_directory)
    other_node_scores = pq.read_table(study_directory / "nodes.parquet").filter(pc.field("id") != "a24")
    nearest_bad_ids = other_node_scores["nearest_bad"].to_pylist()
    assert {"a24", "a16"} <= set(nearest_bad_ids)

    erase_and_verify(config, "a24", "account")

    expected_ids = [None if node_id == "a24" else node_id for node_id in nearest_bad_ids]
    assert pq.read_table(study_directory / "nodes.parquet")["nearest_bad"].to_pylist() == expected_ids


@pytest.mark.slow
def test_edited_report_renders_in_a_browser_without_the_erased_node(tmp_path):
    config = copy_stored_workspace(tmp_path, "2-versions")
    report_path = Path(pipeline.report(config)["report"])
    summary = json.loads(Path(config.workspace, "drift/latest/drift.json").read_text())
    erased_node, other_node = summary["movers"][:2]
    erase_from_files(Workspace.from_config(config), erased_node["id"], erased_node["type"])
    rendered_html = render_in_browser(report_path, tmp_path)
    assert f"<td>{other_node['id']}</td>" in rendered_html
    assert f"<td>{erased_node['id']}</td>" not in rendered_html
