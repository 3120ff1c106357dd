"""The artifacts that `prune` keeps and removes."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from graphsage_dist.loaders.table import Table
from object_store import s3_bucket, storage  # noqa: F401
from stored_workspaces import STORED_DIRECTORY, restore_workspace
from workspace_builder import (
    STORED_VERSIONS,
    WorkspaceBuilder,
    copy_stored_workspace,
    format_run_name,
    format_snapshot_name,
    measure_size_bytes,
    read_run_rows,
)

from graphsage_dist import pipeline
from graphsage_dist.config import Config, RefreshConfig
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.refresh.version import read_version_history, read_version_series
from graphsage_dist.retention import policy
from graphsage_dist.retention.pruning import prune_workspace
from graphsage_dist.serving.service import ModelService
from graphsage_dist.utils.files import atomic_write, update_symlink
from graphsage_dist.utils.locks import DirectoryLease, hold_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.erasure_guard import ErasureState
from graphsage_dist.workspace.layout import Workspace

# ruff: noqa: F811


@pytest.fixture
def builder(tmp_path):
    return WorkspaceBuilder(Config(str(tmp_path / "workspace")))


@pytest.fixture
def builder_with_storage(tmp_path, storage):
    return WorkspaceBuilder(Config(str(tmp_path / "workspace"), storage=storage.address))


def test_prune_keeps_newest_and_linked_runs_with_their_snapshots(builder_with_storage):
    builder = builder_with_storage
    workspace = builder.workspace
    runs = {number: builder.add_run(number) for number in range(1, 10)}
    workspace.update_link(workspace.live_link, runs[1])
    update_symlink(workspace.publishing_link, runs[2])
    workspace.update_link(workspace.version_link, runs[3])
    workspace.update_link(workspace.runs / "latest", runs[4])
    workspace.update_link(workspace.snapshots / "latest", builder.add_snapshot(5))
    roots = {"workspace_bytes": StorageDirectory.from_address(workspace.root), "storage_bytes": workspace.storage}
    initial_bytes = {size_key: measure_size_bytes(root) for size_key, root in roots.items()}

    result = pipeline.prune(builder.config, 2)

    assert builder.list_artifact_numbers("runs") == [1, 2, 3, 4, 8, 9]
    assert builder.list_artifact_numbers("snapshots") == [1, 2, 3, 4, 5, 8, 9]
    assert builder.list_artifact_numbers("snapshots", path_substring="views/") == [1, 2, 3, 4, 5]
    reasons = [result["kept"][f"runs/{format_run_name(number)}"]["reason"] for number in (1, 2, 3, 4, 9)]
    assert reasons == ["live", "publishing", "version", "latest", "newest"]
    freed_bytes = {size_key: initial_bytes[size_key] - measure_size_bytes(root) for size_key, root in roots.items()}
    for size_key in roots:
        assert sum(sizes[size_key] for sizes in result["removed"].values()) == freed_bytes[size_key]
    assert result["freed_bytes"] == sum(freed_bytes.values()) > 0
    assert pipeline.prune(builder.config, 2) == {"freed_bytes": 0, "removed": {}, "kept": result["kept"]}


def test_unfinished_runs_and_trials_do_not_count_toward_keep(builder):
    builder.add_run(1, "unfinished")
    builder.add_sweep(2, [0.9])
    for number in (4, 5, 6):
        builder.add_run(number)
    builder.add_sweep(10, [0.7, 0.9, 0.6, 0.8])
    builder.add_sweep(20, [0.5])
    builder.add_sweep(30, [0.1, 0.2, 0.3], is_finished=False)
    builder.add_run(40, "unfinished")
    builder.add_run(41, "trained", part_of="run")
    builder.add_run(42, "unfinished", train={"previous": format_run_name(4)})
    prune_workspace(builder.workspace, 2)
    assert builder.list_artifact_numbers("runs") == [4, 5, 6, 12, 14, 21, 31, 32, 33, 41, 42]
    assert builder.list_artifact_numbers("sweeps") == [10, 20, 30]
    assert builder.list_artifact_numbers("snapshots") == [4, 5, 6, 10, 20, 30, 41, 42]
    assert builder.list_artifact_numbers("snapshots", path_substring="views/") == [30, 41, 42]


def test_prune_keeps_only_the_newest_and_the_linked_studies(builder):
    workspace = builder.workspace
    for kind in ("fraud", "drift"):
        studies = [builder.add_study(kind, number) for number in range(1, 5)]
        update_symlink(workspace.root / kind / "latest", studies[0])
    for number in (1, 2):
        builder.write_files(workspace.drift / "nodes", number, {f"{number}.html": {}})
    prune_workspace(workspace, 1)
    assert StorageDirectory.from_address(workspace.drift / "nodes").list_files() == ["2.html"]
    assert builder.list_artifact_numbers("drift", path_substring="drift.json") == [1, 4]
    assert builder.list_artifact_numbers("fraud") == builder.list_artifact_numbers("snapshots") == [1, 4]


def test_prune_keeps_locked_and_leased_artifacts_until_they_are_released(builder):
    workspace = builder.workspace
    sweep = builder.add_sweep(1, [0.5, 0.6], is_finished=False)
    builder.add_sweep(4, [])
    locked_run = builder.add_run(5, "unfinished")
    leased_run = builder.add_run(6)
    builder.add_run(8)
    with (
        hold_file_lock(workspace.runs / format_run_name(3) / ".lock"),
        hold_file_lock(locked_run / ".lock"),
        DirectoryLease(leased_run),
        DirectoryLease(builder.add_snapshot(7)),
    ):
        prune_workspace(workspace, 0)
        assert builder.list_artifact_numbers("runs") == [2, 3, 5, 6]
        assert builder.list_artifact_numbers("snapshots", path_substring="views/") == [1, 5, 6, 7]
        assert sweep.exists()
        assert (locked_run / ".lock").exists()
    builder.add_sweep(9, [])
    builder.add_run(10)
    prune_workspace(workspace, 0)
    assert StorageDirectory.from_address(workspace.root).list_files() == []


def test_prune_keeps_a_served_study_and_its_snapshot_after_a_newer_study_is_linked(tmp_path):
    config = copy_stored_workspace(tmp_path, "2-fraud")
    builder = WorkspaceBuilder(config)
    workspace = builder.workspace
    service = ModelService(Workspace.from_config(config), config.graph, None)
    service.refresh_scoring_service()
    study_directory = workspace.fraud / service.scoring_service.study_name
    snapshot_directory = workspace.get_snapshot_directory("latest")
    update_symlink(workspace.fraud / "latest", builder.add_study("fraud", 1))
    for link in (workspace.live_link, workspace.runs / "latest", workspace.snapshots / "latest"):
        link.unlink()

    prune_workspace(workspace, 0)
    assert study_directory.exists()
    assert list(snapshot_directory.glob("views/events-*"))

    service.scoring_service = None
    prune_workspace(workspace, 0)
    assert not study_directory.exists()
    assert not snapshot_directory.exists()


def test_prune_removes_orphaned_files_but_not_writes_in_progress(builder):
    root = builder.workspace.root
    run_directory = builder.add_run(1)
    directories = ["snapshots/.draft.partial", "neo4j/.data.partial", "runs/.old.1234.removed", ".live.partial"]
    for directory in directories:
        (root / directory).mkdir(parents=True)
        (root / directory / ".data").write_bytes(b"12345")
    (root / "snapshots/.draft.writing").touch()
    (run_directory / ".config.json.writing").touch()
    (run_directory / ".keeping").touch()
    with atomic_write(run_directory / "report.html") as temporary_path:
        temporary_path.write_text("report")
        removed_bytes = prune_workspace(builder.workspace, 1)["removed"]
    assert [removed_bytes[directory]["workspace_bytes"] for directory in directories] == [5] * 4
    assert list(root.rglob(".*")) == []
    assert (run_directory / "report.html").read_text() == "report"


def test_prune_keeps_user_files_and_runs_that_the_user_renamed_or_linked(builder):
    root = builder.workspace.root
    builder.add_run(1).rename(root / "runs/baseline")
    update_symlink(root / "runs/approved", builder.add_run(2))
    user_files = [root / name for name in ("runs/notes/a.txt", "snapshots/export/a.csv", ".download.partial/a")]
    for path in user_files:
        write_json(path, {})
    prune_workspace(builder.workspace, 0)
    assert all(path.exists() for path in user_files)
    assert all((root / "runs" / name / "embeddings.parquet").exists() for name in ("baseline", "approved"))
    assert all((root / "snapshots" / format_snapshot_name(number)).exists() for number in (1, 2))


def test_prune_keeps_unfinished_uploads_of_another_machine_during_the_grace_period(builder_with_storage, monkeypatch):
    builder = builder_with_storage
    builder.add_run(1, "unfinished")
    builder.add_snapshot(2)
    for number in (3, 4):
        builder.add_run(number)
    shutil.rmtree(builder.workspace.root)
    assert [row["state"] for row in read_run_rows(builder.config)] == ["embedded", "embedded", "unfinished"]

    def prune_and_list_removed_artifacts():
        return [path for path in pipeline.prune(builder.config, 1)["removed"] if "views" not in path]

    assert prune_and_list_removed_artifacts() == [f"runs/{format_run_name(3)}", f"snapshots/{format_snapshot_name(3)}"]
    monkeypatch.setattr(policy, "GRACE_PERIOD_HOURS", 0)
    assert prune_and_list_removed_artifacts() == [
        f"runs/{format_run_name(1)}",
        f"snapshots/{format_snapshot_name(1)}",
        f"snapshots/{format_snapshot_name(2)}",
    ]


@pytest.mark.slow
def test_removal_from_s3_deletes_completion_markers_before_other_files(s3_bucket, monkeypatch):
    directory = StorageDirectory.from_address(s3_bucket) / "run"
    StorageDirectory.from_address(STORED_DIRECTORY / "2-versions/runs" / STORED_VERSIONS[0]).copy_to(directory)
    removed_names = []
    original_remove_file = StorageDirectory.remove_file

    def record_and_remove_file(self, name):
        removed_names.append(name)
        original_remove_file(self, name)

    monkeypatch.setattr(StorageDirectory, "remove_file", record_and_remove_file)
    directory.remove()
    assert removed_names[:4] == ["version.json", "embeddings.parquet", "metrics.json", "training.json"]
    assert directory.list_files() == []


@pytest.mark.parametrize("keep", [0, -1, 1.5, "2", None, True])
def test_prune_rejects_a_keep_that_is_not_a_positive_integer(builder, keep):
    builder.add_run(1)
    with pytest.raises(InputError, match=f"keep={keep!r} must be an integer of at least 1"):
        pipeline.prune(builder.config, keep)
    assert builder.list_artifact_numbers("runs") == [1]


def test_prune_removes_nothing_while_an_erasure_is_incomplete(builder):
    builder.add_run(1)
    ErasureState(pending_node_type="account").write(StorageDirectory.from_address(builder.workspace.root))
    with pytest.raises(Failure, match="run the same `erase` again"):
        prune_workspace(builder.workspace, 0)
    assert builder.list_artifact_numbers("runs") == [1]


def test_prune_keeps_an_old_run_that_is_being_published(config, database, monkeypatch):
    root = restore_workspace(config, database, "2-versions")

    def prune_and_update_symlink(link, target_directory):
        prune_workspace(Workspace.from_config(config), 0)
        update_symlink(link, target_directory)

    monkeypatch.setattr("graphsage_dist.commands.publish.update_symlink", prune_and_update_symlink)
    pipeline.publish(replace(config, run=STORED_VERSIONS[0]))
    assert (root / "live/embeddings.parquet").exists()


@pytest.mark.parametrize("has_storage", [False, True], ids=["workspace", "storage"])
def test_commands_succeed_after_old_versions_are_pruned(config, database, tmp_path, has_storage):
    root = restore_workspace(config, database, "2-versions")
    config = replace(config, refresh=RefreshConfig(steps=5), storage=str(tmp_path / "shared") if has_storage else None)
    workspace = Workspace.from_config(config)
    oldest_run, _, newest_run = STORED_VERSIONS
    for directory in [*root.glob("runs/2*"), *root.glob("snapshots/[0-9a-f]*"), *root.glob("drift/[0-9a-f]*")]:
        workspace.upload_directory(directory)
    prune_workspace(workspace, 1)
    assert [row["state"] for row in read_run_rows(config)] == ["version", "version", "pruned"]
    assert [version.run for version in read_version_series(workspace, newest_run)] == STORED_VERSIONS[1:]
    with pytest.raises(InputError, match="has no run"):
        pipeline.publish(replace(config, run=oldest_run))

    next_week = Table(str(root / "input/week-7.csv"), target_type="merchant")
    warm_summary = pipeline.refresh(config, next_week)
    assert (warm_summary["previous"], warm_summary["problems"]) == (newest_run, [])
    frozen_run = pipeline.refresh(replace(config, refresh=RefreshConfig(model="frozen")))["run"]
    prune_workspace(workspace, 0)
    assert [row["run"] for row in read_run_rows(config) if row["state"] != "pruned"] == [frozen_run, newest_run]
    assert [version.run for version in read_version_history(workspace, frozen_run)] == [*STORED_VERSIONS, frozen_run]
    assert pipeline.drift(config)["run"] == frozen_run
    assert Path(pipeline.report(config)["report"]).exists()
    assert pipeline.repeat(config)["identical"]

    assert pipeline.publish(replace(config, run=newest_run))["published"] == 40
    service = ModelService(Workspace.from_config(config), config.graph, None)
    service.refresh_embedding_service()
    expected_neighbors = [neighbor._asdict() for neighbor in pipeline.similar(config, "a1")]
    assert service.find_similar_nodes("a1", None, None, 10, None)["similar"] == expected_neighbors
    assert pipeline.refresh(config)["previous"] == newest_run
