"""Erasure from snapshots, and from the embeddings, models and reports of runs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from erasure_helpers import (
    FAST_TRAINING,
    NO_CHANGES,
    copy_stored_workspace,
    create_workspace,
    delete_from_graph,
    erase_and_verify,
    find_files_containing,
    generate_payments,
    list_data_files,
    read_data_files,
    read_transactions,
    remove_node_from_csv,
)
from stored_workspaces import restore_workspace

from graphsage_dist import pipeline
from graphsage_dist.config import ExportConfig, FeaturesConfig, ModelConfig
from graphsage_dist.erasure.files import erase_from_files, find_stored_node_types
from graphsage_dist.graph.snapshot import Snapshot, Transactions
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.reporting.page import read_script_data
from graphsage_dist.serving.embedding_service import EmbeddingService
from graphsage_dist.serving.service import ModelService
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunFile


def list_similar_ids(config, node_id):
    return [neighbor.id for neighbor in pipeline.similar(config, node_id, top=100)]


def list_nearest_brands(config, brand):
    _, rows = pipeline.brands(config, brand).nearest(brand, 100)
    return rows


@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_run_remains_usable_after_erasure(tmp_path, format_version):
    config = copy_stored_workspace(tmp_path, str(format_version))
    report_path = Path(pipeline.report(config)["report"])
    similar_ids = list_similar_ids(config, "m1")
    brand_rows = list_nearest_brands(config, "m1")
    assert "m6" in report_path.read_text()

    assert erase_and_verify(config, "m6", "merchant") == NO_CHANGES | {"snapshots": 1, "runs": 1}

    assert list_similar_ids(config, "m1") == [node_id for node_id in similar_ids if node_id != "m6"]
    assert list_nearest_brands(config, "m1") == [row for row in brand_rows if "m6" not in row]
    manifest = json.loads(Path(config.workspace, "snapshots/latest/manifest.json").read_text())
    assert manifest["format_version"] == format_version
    files_after_erasure = read_data_files(config.workspace)
    assert erase_from_files(Workspace.from_config(config), "m6", "merchant") == NO_CHANGES
    assert read_data_files(config.workspace) == files_after_erasure
    pipeline.report(config)
    report_path.with_name("embeddings.parquet").unlink()
    assert pipeline.embed(config)["nodes"] == len(similar_ids)
    assert find_files_containing(config.workspace, "m6") == set()


def test_service_unloads_its_embeddings_if_reloading_after_erasure_fails(tmp_path):
    config = copy_stored_workspace(tmp_path, "2")
    service = ModelService(
        Workspace.from_config(config), config.graph, lambda after_times, _: {key: [] for key in after_times}
    )
    service.refresh_embedding_service()
    erase_from_files(Workspace.from_config(config), "a1", "account")
    Path(config.workspace, "runs/latest/model.json").unlink()
    with pytest.raises(FileNotFoundError):
        service.refresh_embedding_service()
    assert service.embedding_service is None


@pytest.mark.parametrize("method", ["sage", "deeptrax"])
def test_commands_succeed_after_erasure_leaves_empty_types_and_isolated_nodes(tmp_path, method):
    """The erased node is the only one of its type, and the only counterparty of a99 and of the node type z."""
    extra_rows = [("a99", "x77", 5, 3), ("a1", "x77", 6, 4), ("x77", "z1", 7, 5), ("x77", "x77", 8, 6)]
    model_config = ModelConfig(method=method, hidden=8)
    config = create_workspace(tmp_path, generate_payments(*extra_rows), model=model_config, train=FAST_TRAINING)
    pipeline.train(config)
    pipeline.report(config)

    erase_and_verify(config, "x77", "x")

    snapshot = pipeline.open_snapshot(config)
    assert snapshot.manifest["node_counts"] == [21, 8, 0, 1]
    assert snapshot.manifest["transaction_counts"] == [300, 0, 0, 0]
    run = Workspace.from_config(config).get_run("latest")
    assert len(EmbeddingService(run.directory, snapshot).embeddings.nodes) == 30
    assert "a99" in Path(pipeline.report(config)["report"]).read_text()
    pipeline.export(replace(config, export=ExportConfig(to=str(tmp_path / "export"))))
    assert pipeline.repeat(config)["steps"] > 0
    run.get_path(RunFile.EMBEDDINGS).unlink()
    assert pipeline.embed(replace(config, run=run.name))["nodes"] == 30


def test_exclusive_values_are_erased_from_models_and_reports(tmp_path):
    """Only the erased node has the town Ely, and only one of its transactions has the channel telex."""
    node_id = 'a<Noël> & "Co"'
    transactions = generate_payments((node_id, "m1", 5, 3), (node_id, "m2", 6, 4))
    transactions = transactions.append_column("channel", [["web", "shop"] * 150 + ["telex", "web"]])
    attributes = pa.table({"id": [node_id, "a1", "a2"], "type": ["a"] * 3, "town": ["Ely", "York", "York"]})
    attributes = attributes.append_column("segment", [["retail", "retail", "business"]])
    features = FeaturesConfig(attributes=("town", "segment"), transactions=("channel",))
    config = create_workspace(
        tmp_path, transactions, attributes, has_extra_columns=True, features=features, train=FAST_TRAINING
    )
    pipeline.train(config)
    pipeline.report(config)
    assert len(find_files_containing(config.workspace, "Ely")) == 3

    erase_and_verify(config, node_id, "a")

    assert find_files_containing(config.workspace, "Ely") == set()
    assert find_files_containing(config.workspace, "telex") == set()
    run = Workspace.from_config(config).get_run("latest")
    scaling = json.loads(run.get_path(RunFile.MODEL).read_text())["scaling"]
    assert [encoder["categories"] for encoder in scaling["attributes"] + scaling["transactions"]] == [
        ["(erased)", "York"],
        ["business", "retail"],
        ["shop", "(erased)", "web"],
    ]
    plot = read_script_data(run.get_path(RunFile.REPORT).read_text(), "report")["map"]
    [town_coloring] = [coloring for coloring in plot["colourings"] if coloring["name"] == "town"]
    assert len(plot["ids"]) == len(plot["points"]) == len(town_coloring["codes"]) == 28
    legend_index = town_coloring["codes"][plot["ids"].index("a1")]
    assert town_coloring["values"][legend_index]["name"] == "York"
    run.get_path(RunFile.EMBEDDINGS).unlink()
    assert pipeline.embed(config)["nodes"] == 28


def test_erasure_keeps_the_same_id_of_another_type_and_a_rewrite_gets_a_new_fingerprint(tmp_path):
    workspace = Workspace(str(tmp_path))
    nodes = pa.table({"id": ["7", "8", "7"], "type": ["card", "card", "merchant"]})
    transactions = Transactions(np.array([0, 1]), np.array([2, 2]), np.array([1.0, 2.0]), np.array([0, 86_400_000]))
    graph_data = GraphData(nodes, lambda: [("PAID", transactions)])
    original_snapshot = write_snapshot(workspace.snapshots, graph_data)
    original_rows = read_transactions(original_snapshot)
    assert find_stored_node_types(workspace, "7") == ["card", "merchant"]

    erase_from_files(workspace, "7", "card")

    assert find_stored_node_types(workspace, "7") == ["merchant"]
    erased_snapshot = Snapshot(original_snapshot.directory)
    assert read_transactions(erased_snapshot) == original_rows[1:]
    assert erased_snapshot.manifest["first"] == "1970-01-02T00:00:00Z"
    new_snapshot = write_snapshot(workspace.snapshots, graph_data)
    assert read_transactions(new_snapshot) == original_rows
    assert new_snapshot.directory.name == new_snapshot.fingerprint != original_snapshot.fingerprint


def test_deeptrax_token_is_erased_and_the_next_refresh_succeeds(config, database):
    root = restore_workspace(config, database, "2-deeptrax")
    weights = pq.read_table(root / "runs/latest/weights.parquet")
    delete_from_graph(database, "a24")
    erase_and_verify(config, "a24", "account")
    assert pq.read_table(root / "runs/latest/weights.parquet") == weights.filter(pc.field("name") != "id a24")
    version = pipeline.refresh(config, remove_node_from_csv(root / "input/week-4.csv", "a24"))
    assert version["model"] == "warm"
    assert version["median_cosine"] > 0.9
    assert find_files_containing(root, "a24") == set()


def test_deeptrax_brand_token_is_erased_only_if_no_other_node_has_the_brand(tmp_path):
    attributes = pa.table({"id": ["m1", "m2", "m3"], "type": ["m"] * 3, "brand": ["Solo", "Chain", "Chain"]})
    model_config = ModelConfig(method="deeptrax", brand="brand")
    config = create_workspace(tmp_path, generate_payments(), attributes, model=model_config)
    workspace = Workspace.from_config(config)
    run = workspace.get_run(pipeline.train(config)["run"])
    for node_id in ("m1", "m2"):
        erase_from_files(workspace, node_id, "m")
    tokens = pq.read_table(run.get_path(RunFile.DEEPTRAX_WEIGHTS))["name"].to_pylist()
    assert [token for token in tokens if token.startswith("brand")] == ["brand Chain"]


def test_artifacts_without_the_node_are_not_rewritten(tmp_path):
    config = copy_stored_workspace(tmp_path, "2-fraud")
    inodes = {path: path.stat().st_ino for path in list_data_files(config.workspace)}
    assert erase_from_files(Workspace.from_config(config), "c33", "merchant") == NO_CHANGES
    assert {path: path.stat().st_ino for path in list_data_files(config.workspace)} == inodes
