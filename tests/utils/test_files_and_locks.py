"""Atomic writes are durable and leave no temporary files, and locks exclude each other."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from graphsage_dist.utils.files import build_directory_once, remove_directory, update_symlink
from graphsage_dist.utils.locks import DirectoryLease, hold_file_lock, try_file_lock
from graphsage_dist.utils.versioned_json import write_json


@pytest.fixture
def synced_paths(tmp_path, monkeypatch):
    """The path of each descriptor that is flushed, relative to `tmp_path`, as it is at the time of the call."""
    paths = []
    original_fsync = os.fsync

    def record_fsync(descriptor):
        paths.append(str(Path(f"/proc/self/fd/{descriptor}").readlink().relative_to(tmp_path)))
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    return paths


def list_tree(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def build_cache(directory):
    (directory / "rows").mkdir()
    (directory / "rows/0.npy").write_bytes(b"rows")


def test_atomic_write_flushes_the_file_before_the_rename_and_each_new_directory(tmp_path, synced_paths):
    write_json(tmp_path / "runs/a/config.json", {})
    assert synced_paths == [".", "runs", "runs/a/.config.json.partial/config.json", "runs/a"]
    assert list_tree(tmp_path) == ["runs", "runs/a", "runs/a/config.json"]


def test_cache_tree_is_flushed_once_and_leaves_no_lock_file(tmp_path, synced_paths):
    for _ in range(2):
        build_directory_once(tmp_path / "view", build_cache)
    assert synced_paths == [".view.partial/view/rows/0.npy", ".view.partial/view/rows", ".view.partial/view", "."]
    assert list_tree(tmp_path) == ["view", "view/rows", "view/rows/0.npy"]


def test_link_is_flushed_with_its_directory_and_its_target_is_not_read(tmp_path, synced_paths):
    build_cache(tmp_path)
    update_symlink(tmp_path / "latest", tmp_path / "rows")
    assert synced_paths == ["."]
    assert list_tree(tmp_path) == ["latest", "rows", "rows/0.npy"]


def test_failed_cache_build_leaves_no_files(tmp_path):
    def build_and_raise(directory):
        build_cache(directory)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        build_directory_once(tmp_path / "view", build_and_raise)
    assert list_tree(tmp_path) == []


def test_lock_excludes_other_holders_although_each_unlinks_the_file(tmp_path):
    counter = 0

    def increment_counter(_):
        nonlocal counter
        with hold_file_lock(tmp_path / "lock"):
            value = counter
            time.sleep(0.0002)
            counter = value + 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment_counter, range(1000)))
    assert counter == 1000
    assert list_tree(tmp_path) == []


def test_failed_lock_attempt_does_not_delete_the_lock_file(tmp_path):
    with hold_file_lock(tmp_path / "lock"):
        for _ in range(2):
            with try_file_lock(tmp_path / "lock") as is_locked:
                assert not is_locked


def test_exclusive_lease_is_refused_until_all_shared_leases_end(tmp_path):
    lease = DirectoryLease(tmp_path)
    with DirectoryLease(tmp_path), pytest.raises(BlockingIOError):
        DirectoryLease(tmp_path, exclusive=True)
    with pytest.raises(BlockingIOError):
        DirectoryLease(tmp_path, exclusive=True)
    del lease
    DirectoryLease(tmp_path, exclusive=True).release()


def test_interrupted_removal_leaves_nothing_under_the_original_name(tmp_path, monkeypatch):
    build_directory_once(tmp_path / "view", build_cache)
    monkeypatch.setattr(shutil, "rmtree", Mock(side_effect=RuntimeError))
    with pytest.raises(RuntimeError):
        remove_directory(tmp_path / "view")
    assert [path.suffix for path in tmp_path.iterdir()] == [".removed"]
