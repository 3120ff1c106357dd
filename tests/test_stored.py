"""Workspaces and graphs of every earlier format remain usable, and those of a newer format are rejected."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graphsage_dist.loaders.table import Table
from stored_workspaces import STORED_DIRECTORY, restore_workspace

from graphsage_dist import pipeline
from graphsage_dist.config import Config, ModelConfig, RefreshConfig
from graphsage_dist.database.metadata import GRAPH_FORMAT_VERSION
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.serving.fraud_scoring import FraudScoringService
from graphsage_dist.utils.versioned_json import FORMAT_VERSION
from graphsage_dist.workspace.layout import Workspace


def count_payments(database):
    return database.query("MATCH ()-[r]->() RETURN count(r)")[0][0]


def test_stored_overlapping_loads_are_recognised_resumed_and_unloaded(config, database):
    directory = restore_workspace(config, database, "2-loads") / "input"
    tables = {path.stem: Table(str(path)) for path in directory.iterdir()}
    assert pipeline.snapshot(config)["transactions"] == 35 + 30 + 5 + 3
    loads = pipeline.loads(config).rows
    expected_loads = [(3, "committed"), (4, "writing"), (5, "committed"), (8, "removing")]
    expected_loads += [(20, "committed")] * 3 + [(22, "committed")]
    assert sorted((row[1], row[-1]) for row in loads) == expected_loads
    for name in ("ids-1", "ids-2", "plain-1", "plain-2", "float-ids"):
        assert pipeline.ingest(config, tables[name])["added"] == 0
    pipeline.ingest(config, tables["half-written"])
    assert pipeline.unload(config, tables["half-removed"])["removed"] == 8
    assert count_payments(database) == 73 + 12
    for name, removed_count, shared_count in (("ids-1", 15, 5), ("plain-2", 10, 12)):
        result = pipeline.unload(config, tables[name])
        assert (result["removed"], result["kept_for_other_loads"]) == (removed_count, shared_count)
    assert pipeline.snapshot(config)["transactions"] == count_payments(database) == 60

    relabeled_path = directory / "relabelled.csv"
    relabeled_path.write_text(Path(tables["ids-2"].path).read_text().replace(",0\n", ",1\n"))
    assert pipeline.ingest(config, Table(str(relabeled_path)))["updated"] == 20
    assert pipeline.unload(config, tables["ids-2"])["removed"] == 0


def test_stored_load_takes_new_labels_from_a_file_with_its_payments(config, database):
    path = restore_workspace(config, database, "2-loads") / "input/ids-1.csv"
    relabeled_path = path.with_name("relabelled.csv")
    relabeled_path.write_text(path.read_text().replace(",0\n", ",1\n"))
    assert pipeline.ingest(config, Table(str(relabeled_path)))["updated"] == 20
    assert pipeline.unload(config, Table(str(path)))["removed"] == 0
    assert database.query("MATCH ()-[r]->() RETURN sum(r.is_fraud)")[0][0] == 20


def test_stored_load_gets_a_column_that_it_lacks_only_on_request(config, database):
    path = restore_workspace(config, database, "2-loads") / "input/plain-1.csv"
    header, *lines = path.read_text().splitlines()
    path.write_text("\n".join([f"{header},card", *(f"{line},4111" for line in lines)]))
    with pytest.raises(InputError, match=r"without the column 'card'.*data\.drop"):
        pipeline.ingest(config, Table(str(path)))
    assert pipeline.ingest(config, Table(str(path), drop=("card",)))["updated"] == 0
    assert pipeline.ingest(config, Table(str(path), keep=("card",)))["updated"] == 20


def test_stored_series_of_refreshes_continues(config, database):
    root = restore_workspace(config, database, "2-versions")
    live_run = (root / "live").resolve().name
    assert len(pipeline.drift(config)["periods"]) == 2
    config = replace(config, refresh=RefreshConfig(steps=5))
    version = pipeline.refresh(config, Table(str(root / "input/week-7.csv"), target_type="merchant"))
    assert (version["previous"], version["problems"]) == (live_run, [])
    assert count_payments(database) == 8 * 80
    assert len(pipeline.drift(config)["periods"]) == 3


def test_stored_deeptrax_model_embeds_and_refreshes(config, database):
    root = restore_workspace(config, database, "2-deeptrax")
    path = root / "runs/latest/embeddings.parquet"
    expected = Embeddings.read(path)
    path.unlink()
    actual = Embeddings.read(Path(pipeline.embed(config)["embeddings"]))
    np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-5)
    version = pipeline.refresh(config, Table(str(root / "input/week-4.csv"), target_type="merchant"))
    assert version["model"] == "warm" and version["median_cosine"] > 0.9


def test_stored_fraud_study_serves_its_own_scores(config, database):
    study_directory = (restore_workspace(config, database, "2-fraud") / "fraud/latest").resolve()
    scores = FraudScoringService(study_directory, Workspace.from_config(config), config.graph)
    for alert in pq.read_table(study_directory / "alerts.parquet")[:5].to_pylist():
        source, target = ((alert[f"{endpoint}_type"], alert[endpoint]) for endpoint in ("source", "target"))
        payment = Transaction(source, "PAID", target, alert["amount"], int(alert["time"].timestamp() * 1000), {})
        assert scores.score_subject(payment, [], None, False)["score"] == pytest.approx(alert["score"], abs=1e-3)
    for storage in (None, f"{config.workspace}-storage"):
        assert "The graph" in Path(pipeline.report(replace(config, storage=storage))["report"]).read_text()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_workspace_supports_search_embed_ingest_and_refresh(config, database, version):
    root = restore_workspace(config, database, str(version))
    assert len(pipeline.similar(config, "a1")) == 10 and Path(pipeline.report(config)["report"]).exists()

    path = root / "runs/latest/embeddings.parquet"
    expected = Embeddings.read(path)
    path.unlink()
    actual = Embeddings.read(Path(pipeline.embed(config)["embeddings"]))
    assert actual.nodes == expected.nodes
    assert np.einsum("ij,ij->i", actual.vectors, expected.vectors).min() > 0.999  # the sketch is in bfloat16

    assert pipeline.ingest(config, Table(str(STORED_DIRECTORY / "payments.csv")))["added"] == 0
    assert pipeline.open_snapshot(config).fingerprint == pipeline.snapshot(config)["snapshot"]
    assert pipeline.refresh(replace(config, refresh=RefreshConfig(steps=5)))["median_cosine"] > 0.98


def test_graph_of_newer_format_is_rejected(config, database, valid_csv_path, monkeypatch):
    pipeline.ingest(config, Table(str(valid_csv_path)))
    monkeypatch.setattr("graphsage_dist.database.metadata.GRAPH_FORMAT_VERSION", GRAPH_FORMAT_VERSION - 1)
    with pytest.raises(InputError, match=f"The graph in Neo4j has format {GRAPH_FORMAT_VERSION}"):
        pipeline.ingest(config, Table(str(valid_csv_path)))


@pytest.fixture
def stored_run(tmp_path):
    """The settings for a copy of the latest format's workspace, and the directory of its run."""
    root = shutil.copytree(STORED_DIRECTORY / str(FORMAT_VERSION), tmp_path / "workspace", symlinks=True)
    return Config(str(root)), root / "runs/latest"


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("file", ["snapshots/latest/manifest.json", "runs/latest/model.json"])
def test_snapshot_or_model_of_newer_format_is_rejected(stored_run, file):
    config, run_directory = stored_run
    (run_directory / "embeddings.parquet").unlink()
    edit_json(Path(config.workspace, file), lambda content: content.update(format_version=FORMAT_VERSION + 1))
    with pytest.raises(InputError, match=f"{Path(file).name} has format {FORMAT_VERSION + 1}.*Upgrade"):
        pipeline.embed(config)


def test_embeddings_of_newer_format_are_rejected(stored_run):
    config, run_directory = stored_run
    path = run_directory / "embeddings.parquet"
    table = pq.read_table(path)
    pq.write_table(table.replace_schema_metadata({"format_version": str(FORMAT_VERSION + 1)}), path)
    with pytest.raises(InputError, match=r"embeddings\.parquet has format"):
        pipeline.similar(config, "a1")


def test_untrusted_model_files_execute_no_code(stored_run, tmp_path, monkeypatch):
    config, run_directory = stored_run
    marker_path = tmp_path / "ran"

    class CodeExecutingPickle:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    (run_directory / "embeddings.parquet").unlink()
    torch.save(CodeExecutingPickle(), run_directory / "weights.pt")
    with pytest.raises(InputError, match=r"weights\.pt holds more than tensors"):
        pipeline.embed(config)

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    conv = {"_target_": "planted.Conv"}
    edit_json(run_directory / "model.json", lambda content: content["config"].update(conv=conv))
    edit_json(run_directory / "config.json", lambda content: content["model"].update(conv=conv))
    for command in (pipeline.embed, pipeline.repeat, pipeline.refresh):
        with pytest.raises(InputError, match="would run its code"):
            command(config)
    assert not marker_path.exists()
    with pytest.raises(InputError, match=r"cannot use planted\.Conv"):
        pipeline.embed(replace(config, model=ModelConfig(conv=conv)))
    assert marker_path.exists()
