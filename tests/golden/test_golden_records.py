"""The field names of stored records, CSV headers and HTTP bodies."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from golden_inputs import VERSION_RECORD, build_config
from golden_values import assert_matches_expected, list_file_names, list_key_paths, read_json_file
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import DriftConfig, SnapshotConfig
from graphsage_dist.database.ledger import SharedState, write_shared_state
from graphsage_dist.embeddings.table import Embeddings, normalize_vectors
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.ingest.rejects import write_rejects
from graphsage_dist.refresh.version import Version
from graphsage_dist.serving.request_models import PaymentModel, ScoreRequest, SimilarNodesRequest
from graphsage_dist.source import read_source
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.erasure_guard import ErasureState
from graphsage_dist.workspace.graph_changes import read_graph_changes, record_graph_change
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.snapshot_selection import write_selection

NODES = pa.table({"id": [f"a{index}" for index in range(40)], "type": ["account"] * 40})


def build_embeddings(seed):
    return Embeddings(
        NODES, normalize_vectors(np.random.default_rng(seed).normal(size=(len(NODES), 8))).astype(np.float32)
    )


def write_version_record(workspace_directory, record):
    run_directory = workspace_directory / "runs" / record["run"]
    run_directory.mkdir(parents=True)
    (run_directory / "version.json").write_text(json.dumps({"format_version": 2, **record}))
    return run_directory


@pytest.mark.parametrize(
    "defaults", [{}, {"backfilled": False, "feed_gaps": [], "feed_start": None}], ids=["all fields", "older record"]
)
def test_version_record_is_written_as_it_was_read(tmp_path, defaults):
    write_version_record(tmp_path, {key: value for key, value in VERSION_RECORD.items() if key not in defaults})
    Version.read(Workspace(str(tmp_path)), VERSION_RECORD["run"]).write(tmp_path)
    expected = {"format_version": 2, **VERSION_RECORD, **defaults}
    assert list(read_json_file(tmp_path / "version.json").items()) == list(expected.items())


def test_drift_study_has_the_recorded_name_files_and_fields(tmp_path):
    previous_run = None
    for index, end_day in enumerate(["08", "15", "22"]):
        run = f"202401{end_day}-000000-aaaa"
        record = VERSION_RECORD | {"run": run, "previous": previous_run, "end": f"2024-01-{end_day}T00:00:00Z"}
        run_directory = write_version_record(tmp_path, record)
        (run_directory / "config.json").write_text('{"format_version": 2}')
        build_embeddings(index).write(run_directory / "embeddings.parquet")
        pq.write_table(pa.table({"transactions": [9] * 40, "new": [3] * 40}), run_directory / "activity.parquet")
        pq.write_table(NODES.append_column("is_fraud", [np.arange(40) < 4]), run_directory / "attributes.parquet")
        previous_run = run
    summary = pipeline.drift(build_config(tmp_path, run=previous_run, drift=DriftConfig(property=None)))
    directory = Path(summary["folder"])
    columns = {path.name: pq.read_schema(path).names for path in sorted(directory.glob("*.parquet"))}
    assert_matches_expected(
        "drift",
        {
            "directory": directory.name,
            "files": list_file_names(directory),
            "summary": list_key_paths(summary),
            "drift.json": list(read_json_file(directory / "drift.json")),
            **columns,
        },
    )


def test_ledger_nodes_have_the_recorded_properties():
    record = LoadRecord(7, "week.csv", LoadState.PENDING)
    shared_state = {}
    write_shared_state(lambda text, **parameters: shared_state.update(parameters), SharedState(["a"], ["b"]))
    assert LoadRecord.from_properties(record.to_properties()) == record
    assert_matches_expected(
        "ledger", {"load": record.to_properties(), "states": list(LoadState), "shared_state": shared_state}
    )


def test_erasure_selection_and_graph_change_records_have_the_recorded_fields(tmp_path):
    workspace = Workspace(str(tmp_path))
    record_graph_change(workspace, "ingest of week.csv")
    ErasureState(1, "card", {"s3://bucket": 1}, 42).write(StorageDirectory.from_address(tmp_path))
    write_selection(tmp_path, SnapshotConfig(start="2024-01-01", columns=("channel",)))
    records = {name: read_json_file(tmp_path / name) for name in list_file_names(tmp_path, "*.json")}
    [change] = records["graph_changes.json"]["changes"]
    assert read_graph_changes(workspace) == [(change["token"], "ingest of week.csv")]
    change["token"] = "random"
    assert_matches_expected("workspace_records", records)


def test_rejects_file_has_the_recorded_header(tmp_path):
    path = tmp_path / "payments.csv"
    path.write_text("source,target,amount,timestamp\na,b,1.50,2025-03-04\na,,2.50,2025-03-05\n")
    source_data = read_source(Table(str(path), rejects=str(tmp_path / "rejects.csv")))
    assert sum(len(batch) for _, batches in source_data.files for batch, _ in batches) == 1
    write_rejects(source_data)
    assert (tmp_path / "rejects.csv").read_text().splitlines()[0] == "file,row,column,problem,content"


def test_http_bodies_have_the_recorded_fields():
    [neighbor] = build_embeddings(0).find_nearest(0, 1)
    assert_matches_expected(
        "http",
        {
            "similar_response_item": list(neighbor._asdict()),
            "similar_request": list(SimilarNodesRequest.model_fields),
            "score_request": list(ScoreRequest.model_fields),
            "payment": list(PaymentModel.model_fields),
        },
    )
