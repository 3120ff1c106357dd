"""Erasure from a shared storage, and the invalidation of copies in other workspaces."""

import shutil

import pytest
from erasure_helpers import (
    NO_CHANGES,
    copy_stored_workspace,
    exclude_node_vectors,
    find_files_containing,
    read_node_vectors,
    read_run_vectors,
    upload_workspace,
)
from object_store import s3_bucket, storage  # noqa: F401

from graphsage_dist import pipeline
from graphsage_dist.erasure.files import erase_from_files, find_stored_node_types
from graphsage_dist.erasure.journal import JOURNAL_DIRECTORY
from graphsage_dist.errors import Failure
from graphsage_dist.serving.request_subgraph import NotFoundError
from graphsage_dist.serving.service import ModelService
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.layout import Workspace

# ruff: noqa: F811


def test_erasure_from_storage_invalidates_the_copies_in_another_workspace(tmp_path, storage):
    """The erasing workspace has downloaded nothing, while the other workspace has copies of everything."""
    stale_config = copy_stored_workspace(tmp_path, "2-fraud", storage.address)
    stale_workspace = Workspace.from_config(stale_config)
    upload_workspace(stale_config)
    local_only_run = shutil.copytree(stale_workspace.get_run("latest").directory, stale_workspace.runs / "local-only")
    service = ModelService(
        Workspace.from_config(stale_config), stale_config.graph, lambda after_times, _: {key: [] for key in after_times}
    )
    service.refresh_embedding_service()
    run_vectors = read_run_vectors(stale_workspace.root)
    node_vectors = read_node_vectors(stale_workspace.root, "c33")

    empty_workspace = Workspace(str(tmp_path / "empty"), storage.address)
    assert find_stored_node_types(empty_workspace, "c33") == ["card"]
    counts = erase_from_files(empty_workspace, "c33", "card")
    assert counts == NO_CHANGES | {"snapshots": 2, "runs": 1, "fraud_studies": 1}

    with pytest.raises(Failure, match="erased while this command was running"):
        stale_workspace.upload_directory((stale_workspace.fraud / "latest").resolve())
    with pytest.raises(Failure, match="local-only predates an `erase`"):
        Workspace.from_config(stale_config).upload_directory(local_only_run)
    shutil.rmtree(local_only_run)
    service.refresh_embedding_service()
    with pytest.raises(NotFoundError):
        service.get_embedding("c33", "card", None)
    pipeline.report(stale_config)
    storage.copy_to(StorageDirectory.from_address(tmp_path / "download"))
    for root in (tmp_path / "download", stale_workspace.root):
        assert find_files_containing(root, "c33", node_vectors) == set()
        assert read_run_vectors(root) == exclude_node_vectors(run_vectors, "c33")
    assert (storage / JOURNAL_DIRECTORY).list_files() == []


def test_snapshot_erased_only_in_the_workspace_is_not_uploaded(tmp_path):
    config = copy_stored_workspace(tmp_path, "2", tmp_path / "storage")
    upload_workspace(config)
    erase_from_files(Workspace(config.workspace), "a1", "account")
    workspace = Workspace.from_config(config)
    with pytest.raises(Failure, match="erased from only one copy"):
        workspace.upload_directory(workspace.get_snapshot_directory("latest"))
    erase_from_files(workspace, "a1", "account")
    upload_workspace(config)
    assert find_files_containing(config.storage, "a1") == set()
