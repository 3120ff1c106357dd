"""Drift of synthetic versions, whose true movements are known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from browser import MARKUP, count_plots, list_plot_labels, render_in_browser
from conftest import run_cli
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import Config, DriftConfig
from graphsage_dist.embeddings.table import Embeddings, normalize_vectors
from graphsage_dist.errors import InputError
from graphsage_dist.refresh.version import Version
from graphsage_dist.reporting.page import render_drift_page
from graphsage_dist.utils.files import update_symlink
from graphsage_dist.workspace.layout import Workspace

NODE_COUNT = 900
MOVED_NODE_COUNT = 10
VERSION_COUNT = 8
BAD_CLUSTER = 2
# Version indices. The period that ends with version k has the index k - 1.
CATEGORY_SHIFT_VERSION = 3
CLUSTER_CHANGE_VERSION = 5
LOW_VOLUME_VERSION = 6
IDS = np.array([f"{index}{MARKUP}" for index in range(NODE_COUNT)])


def write_version(workspace, version_index, nodes, vectors, window_counts, new_counts):
    """Write a run with one row for each of `nodes`, and make it the last version."""
    run_directory = workspace.runs / f"run{version_index}"
    embeddings = Embeddings(nodes.select(["id", "type"]), normalize_vectors(vectors).astype(np.float32))
    embeddings.write(run_directory / "embeddings.parquet")
    pq.write_table(nodes, run_directory / "attributes.parquet")
    pq.write_table(pa.table({"transactions": window_counts, "new": new_counts}), run_directory / "activity.parquet")
    since = f"2024-0{version_index + 1}-01T00:00:00Z"
    end = f"2024-0{version_index + 2}-01T00:00:00Z"
    previous_run_name = f"run{version_index - 1}" if version_index else None
    metrics = {"transactions": int(new_counts.sum())}
    fields = since, since, end, 1, NODE_COUNT, 0, 0, None, None, metrics, [], ["mule", "mule_known"]
    Version(run_directory.name, previous_run_name, "frozen", *fields).write(run_directory)
    update_symlink(workspace.version_link, run_directory)


@pytest.fixture(scope="module")
def drift_config(tmp_path_factory):
    """A workspace with versions of three clusters, in which nodes with fewer transactions have more noise.

    The first nodes join the bad cluster, the category `a` shifts permanently, and one version has a quarter of the
    transactions. The last node exists only in the last version.
    """
    workspace = Workspace(str(tmp_path_factory.mktemp("drift")))
    rng = np.random.default_rng(0)
    centers = np.eye(16)[:4]
    stable_node_count = NODE_COUNT - MOVED_NODE_COUNT
    clusters = np.r_[[0] * MOVED_NODE_COUNT, np.arange(stable_node_count) % 3]
    usual_counts = np.r_[[256] * MOVED_NODE_COUNT, 4 ** rng.integers(1, 5, stable_node_count)]
    node_offsets = rng.normal(0, 0.05, (NODE_COUNT, 16))
    categories = np.where(np.arange(NODE_COUNT) % 2, "a", MARKUP)
    nodes = pa.table(
        {"id": IDS, "type": ["account"] * NODE_COUNT, "category": categories, "mule": clusters == BAD_CLUSTER}
    )
    for version_index in range(VERSION_COUNT):
        counts = usual_counts // 4 if version_index == LOW_VOLUME_VERSION else usual_counts
        current_clusters = clusters.copy()
        if version_index >= CLUSTER_CHANGE_VERSION:
            current_clusters[:MOVED_NODE_COUNT] = BAD_CLUSTER
        vectors = centers[current_clusters] + node_offsets
        vectors += rng.normal(0, 0.3, vectors.shape) / counts[:, None] ** 0.5
        if version_index >= CATEGORY_SHIFT_VERSION:
            vectors[categories == "a"] += centers[3] / 2
        is_last_version = version_index == VERSION_COUNT - 1
        order = rng.permutation(NODE_COUNT if is_last_version else NODE_COUNT - 1)
        write_version(workspace, version_index, nodes.take(order), vectors[order], counts[order], counts[order])
    return Config(str(workspace.root), drift=DriftConfig(property=None))


@pytest.fixture(scope="module")
def drift_result(drift_config):
    return pipeline.drift(drift_config)


def write_sparse_series(directory, positive=True, negative=False):
    """Write four versions with cumulative windows, in which most nodes have one transaction, and return the config.

    In the third version, `active` moves partly and `sparse` moves entirely to the position of `bad`. `sparse` has only
    its second transaction then. The label `mule` has the value `positive` for `bad`, and `negative` for `sparse`.
    """
    workspace = Workspace(str(directory))
    ids = ["active", "sparse", "bad", *(f"stable{index}" for index in range(300))]
    empty_cells = [None] * 300
    labels = {"mule": [None, negative, positive, *empty_cells], "mule_known": [None, None, "2024-01-05", *empty_cells]}
    nodes = pa.table({"id": ids, "type": ["account"] * len(ids), **labels})
    is_active = np.isin(ids, ["active", *ids[-20:]])
    new_counts = np.tile(30 * is_active, (4, 1))
    new_counts[0, ~is_active] = 1
    new_counts[2, 1] = 1
    rng = np.random.default_rng(0)
    for version_index, window_counts in enumerate(new_counts.cumsum(0)):
        vectors = rng.normal([1, 0, 0], 0.02, (len(ids), 3))
        vectors[2] = [0, 1, 0]
        if version_index >= 2:
            vectors[:2] = [[1, 0.4, 0], [0, 1, 0]]
        write_version(workspace, version_index, nodes, vectors, window_counts, new_counts[version_index])
    return Config(str(directory), drift=DriftConfig(property=None))


def read_study_table(result, name):
    return pd.read_parquet(f"{result['folder']}/{name}.parquet")


def read_node_vector(config, version_index, node_id):
    embeddings = Embeddings.read(Path(config.workspace, f"runs/run{version_index}/embeddings.parquet"))
    return embeddings.vectors[embeddings.find_row(node_id, None)]


def test_category_shift_exceeds_expected_shift_but_low_volume_does_not(drift_result):
    periods = read_study_table(drift_result, "periods")
    excess_shifts = periods["shift"] - periods["expected"]
    assert excess_shifts.idxmax() == CATEGORY_SHIFT_VERSION - 1
    assert periods["shift"].idxmax() >= LOW_VOLUME_VERSION - 1
    assert abs(excess_shifts[LOW_VOLUME_VERSION - 1]) < excess_shifts.max() / 3
    assert periods.largest_shifts.sum() == NODE_COUNT - 1
    categories = read_study_table(drift_result, "categories")
    in_shift_period = categories.end == periods.end[CATEGORY_SHIFT_VERSION - 1]
    shift_by_category = categories[in_shift_period].set_index("category")["shift"]
    assert shift_by_category["a"] > shift_by_category[MARKUP] + 0.05


def test_nodes_that_join_bad_cluster_rank_first_with_correct_change_point(drift_result):
    nodes = read_study_table(drift_result, "nodes")
    periods = read_study_table(drift_result, "periods")
    moved_ids = set(IDS[:MOVED_NODE_COUNT])
    assert set(nodes.id[:MOVED_NODE_COUNT]) == moved_ids
    assert set(nodes.nlargest(MOVED_NODE_COUNT, "toward_bad").id) == moved_ids
    assert (nodes.moved_at[:MOVED_NODE_COUNT] == periods.end[CLUSTER_CHANGE_VERSION - 1]).all()
    assert nodes.iloc[-1][["id", "versions"]].tolist() == [IDS[-1], 1]
    assert np.isnan(nodes.score.iloc[-1])


def test_move_with_two_transactions_ranks_below_smaller_move_with_many(tmp_path):
    config = write_sparse_series(tmp_path)
    result = pipeline.drift(config)
    nodes = read_study_table(result, "nodes").set_index("id")
    assert nodes.moved["sparse"] > 10 * nodes.moved["active"]
    assert nodes.index[0] == "active"
    assert nodes.loc["active", ["transactions_before", "transactions_after"]].tolist() == [60, 60]
    assert nodes.loc["sparse", ["transactions_before", "transactions_after"]].tolist() == [1, 1]
    assert nodes.reliability[["active", "sparse"]].tolist() == pytest.approx([60 / 70, 1 / 11])
    assert nodes.score["stable0"] == 0  # it has no transaction after its first version
    top_mover = result["movers"]["1"]
    assert (top_mover["id"], top_mover["transactions_before"], top_mover["transactions_after"]) == ("active", 60, 60)
    summary = json.loads(Path(result["folder"], "drift.json").read_text())
    assert [node["id"] for node in summary["toward_bad"][:2]] == ["active", "sparse"]
    assert pipeline.node_drift(config, "sparse")["transactions"] == [1, 2]


@pytest.mark.parametrize("values", [(True, False), (1, 0), (1.0, 0.0), ("Yes", "No"), ("y", "n")], ids=str)
@pytest.mark.parametrize("bad_attribute", [None, "mule"])
def test_bad_nodes_are_found_for_each_label_type(tmp_path, values, bad_attribute):
    config = replace(write_sparse_series(tmp_path, *values), drift=DriftConfig(bad=bad_attribute, property=None))
    nodes = read_study_table(pipeline.drift(config), "nodes").set_index("id")
    assert set(nodes.nearest_bad.dropna()) == {"bad"}
    assert nodes.toward_bad["sparse"] == pytest.approx(1, abs=0.05)


def test_shift_departure_and_trajectory_match_their_definitions(drift_config, drift_result):
    node_id = IDS[50]
    first_vector, second_vector, third_vector = (read_node_vector(drift_config, index, node_id) for index in range(3))
    shifts = read_study_table(drift_result, "shifts").query("id == @node_id")
    trajectory = read_study_table(drift_result, "trajectories").query("id == @node_id").embedding
    assert shifts["shift"].iloc[0] == pytest.approx(1 - first_vector @ second_vector, abs=1e-6)
    assert shifts.departure.iloc[1] == pytest.approx(1 - trajectory.iloc[1] @ third_vector, abs=1e-6)
    np.testing.assert_allclose(trajectory.iloc[1], normalize_vectors(first_vector + second_vector), atol=1e-6)


def test_drift_page_renders_plots_with_markup_as_text(drift_result, tmp_path):
    elements = render_in_browser(Path(drift_result["folder"], "report.html"), tmp_path)
    assert count_plots(elements) == 3
    assert MARKUP in list_plot_labels(elements)
    assert elements.count("<td>1,280</td><td>576</td>") == 2 * MOVED_NODE_COUNT


def test_stored_summary_without_transaction_counts_renders(drift_result, tmp_path):
    summary = json.loads(Path(drift_result["folder"], "drift.json").read_text())
    for node in summary["movers"] + summary["toward_bad"]:
        del node["transactions_before"], node["transactions_after"], node["reliability"]
    (tmp_path / "report.html").write_text(render_drift_page(summary), "utf-8")
    elements = render_in_browser(tmp_path / "report.html", tmp_path)
    assert elements.count("<td>–</td><td>–</td>") == 2 * MOVED_NODE_COUNT


def test_node_drift_compares_neighbors_at_two_dates(drift_config, tmp_path):
    full_range = json.loads(run_cli("drift", f"id={IDS[0]}", f"workspace={drift_config.workspace}").stdout)
    assert full_range["overlap"] < 0.6
    assert len(full_range["after"]) == 10
    elements = render_in_browser(Path(full_range["page"]), tmp_path)
    assert count_plots(elements) == 4
    assert "Transactions since 2024-08-01: 256" in elements
    assert {IDS[0], IDS[0][:20]} <= set(list_plot_labels(elements))
    early_config = replace(drift_config, drift=DriftConfig(between=("2024-04-15", "2024-03-01")))
    early_range = pipeline.node_drift(early_config, IDS[0])
    assert early_range["overlap"] > full_range["overlap"]
    assert early_range["between"] == ["2024-03-01T00:00:00Z", "2024-04-01T00:00:00Z"]
    with pytest.raises(InputError, match="is in 1 of the 8"):
        pipeline.node_drift(drift_config, IDS[-1])


def test_scores_are_written_to_neo4j_but_excluded_from_snapshots(drift_config, config, database, tmp_path):
    rows = {"source": IDS[:20], "target": IDS[1:21], "amount": [1.0] * 20, "timestamp": ["2024-01-01"] * 20}
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")
    config = replace(config, workspace=drift_config.workspace)
    pipeline.ingest(config, Table(str(tmp_path / "rows.parquet")))
    result = pipeline.drift(config)
    assert result["scored"] == 21
    query = "MATCH (n:account) RETURN n.id, n.drift_score, n.drift_shift ORDER BY n.drift_score DESC LIMIT 1"
    expected_row = read_study_table(result, "nodes").loc[0, ["id", "score", "shift"]].tolist()
    assert pipeline.cypher(config, query).rows == [expected_row]
    pipeline.snapshot(config)
    assert pipeline.open_snapshot(config).attributes == []
