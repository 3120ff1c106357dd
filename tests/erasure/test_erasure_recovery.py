"""Erasure that is killed, that follows killed commands, or that runs concurrently with other commands."""

import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from erasure_helpers import copy_stored_workspace, erase_and_verify, read_data_files, upload_workspace

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.erasure.files import erase_from_files, find_stored_node_types
from graphsage_dist.errors import Failure
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.layout import Workspace


class SimulatedKill(BaseException):
    """Interrupts an erasure like a signal: no `except Exception` handles it."""


def erase_until_killed(config, max_write_count, monkeypatch):
    """Erase c33, and raise instead of every write after the first `max_write_count`. Return whether it was killed."""
    write_indices = count()

    def wrap_method(method):
        def write_or_raise(*arguments):
            if next(write_indices) >= max_write_count:
                raise SimulatedKill
            return method(*arguments)

        return write_or_raise

    with monkeypatch.context() as patch, suppress(SimulatedKill):
        for method_name in ("upload_file", "remove_file", "remove"):
            patch.setattr(StorageDirectory, method_name, wrap_method(getattr(StorageDirectory, method_name)))
        erase_from_files(Workspace.from_config(config), "c33", "card")
        return False
    return True


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_rerun_after_a_kill_gives_the_same_files_as_an_uninterrupted_erasure(tmp_path, monkeypatch, stride):
    def copy_template(name):
        shutil.copytree(tmp_path / "template", tmp_path / name, symlinks=True)
        return Config(str(tmp_path / name / "workspace"), storage=str(tmp_path / name / "storage"))

    upload_workspace(copy_stored_workspace(tmp_path / "template", "2-fraud", tmp_path / "template/storage"))
    reference_config = copy_template("reference")
    erase_from_files(Workspace.from_config(reference_config), "c33", "card")
    expected_files = read_data_files(reference_config.storage)
    for max_write_count in count(2, stride):
        config = copy_template(str(max_write_count))
        if not erase_until_killed(config, max_write_count, monkeypatch):
            break
        with pytest.raises(Failure, match="in progress or was interrupted"):
            pipeline.similar(config, "c1")
        is_new_workspace = max_write_count % 2 == 1  # as when the rerun is in a new container
        if is_new_workspace:
            config = replace(config, workspace=str(tmp_path / f"new-{max_write_count}"))
        workspace = Workspace.from_config(config)
        for node_type in find_stored_node_types(workspace, "c33"):
            erase_from_files(workspace, "c33", node_type)
        assert read_data_files(config.storage) == expected_files
        if not is_new_workspace:
            assert read_data_files(config.workspace).items() <= expected_files.items()
        assert len(pipeline.similar(config, "c1")) == 10
    assert max_write_count > 50


def test_erasure_deletes_the_orphaned_files_of_killed_commands(tmp_path):
    config = copy_stored_workspace(tmp_path, "2")
    root = Path(config.workspace)
    shutil.copytree(root / "snapshots/latest", root / "snapshots/.draft.partial")
    shutil.copytree(root / "runs/latest", root / "runs/.next.partial/next")
    shutil.copytree(root / "runs/latest", root / "runs/.old.0123abcd.removed")
    (root / "runs/latest/.embeddings.parquet.partial").mkdir()
    shutil.copy(root / "runs/latest/embeddings.parquet", root / "runs/latest/.embeddings.parquet.partial")
    shutil.copytree(root / "snapshots/latest", root / "snapshots/x", ignore=shutil.ignore_patterns("manifest.json"))
    erase_and_verify(config, "a1", "account")
    assert not list(root.rglob("*.partial"))


def test_erasure_fails_while_a_run_is_training(tmp_path):
    config = copy_stored_workspace(tmp_path, "2")
    with (
        hold_file_lock(Path(config.workspace, "runs/latest/.lock")),
        pytest.raises(Failure, match="Another command is work"),
    ):
        erase_from_files(Workspace.from_config(config), "a1", "account")
    assert len(pipeline.similar(config, "a1")) == 10


def test_command_fails_if_an_erasure_ran_after_it_started(tmp_path):
    config = copy_stored_workspace(tmp_path, "2")
    command_workspace = Workspace.from_config(config)
    run = command_workspace.get_run("latest")
    erase_from_files(Workspace.from_config(config), "a1", "account")
    with pytest.raises(Failure, match="erased while this command was running"):
        command_workspace.upload_directory(run.directory)
