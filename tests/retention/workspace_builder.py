"""Helpers for the tests of `prune` and `runs`: workspaces with minimal runs, snapshots, sweeps and studies."""

import os
import shutil

from stored_workspaces import STORED_DIRECTORY

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import Workspace

# The runs of the stored workspace "2-versions", oldest first.
STORED_VERSIONS = ["20270108-115855-7d8a", "20270108-115903-f690", "20270108-115905-6deb"]


def format_run_name(number):
    return f"20250101-{number:06d}-abcd"


def format_snapshot_name(number):
    return f"{number:016x}"


def parse_artifact_number(name):
    """Return the number in the name of a run or a sweep (decimal), or of a snapshot or a study (hexadecimal)."""
    if "-" not in name:
        return int(name, 16)
    _, digits, _ = name.split("-")
    return int(digits)


class WorkspaceBuilder:
    """Writes numbered artifacts with minimal files, to a workspace and its storage. A higher number is newer."""

    def __init__(self, config):
        self.config = config
        self.workspace = Workspace.from_config(config)

    def write_files(self, directory, modification_time, contents_by_name):
        for file_name, content in contents_by_name.items():
            write_json(directory / file_name, content)
            os.utime(directory / file_name, (modification_time, modification_time))
        if self.workspace.storage:
            StorageDirectory.from_address(directory).copy_to(self.workspace.get_storage_directory(directory))
        return directory

    def add_snapshot(self, number):
        files = {"manifest.json": {"node_counts": [number]}, "views/key/totals/0.npy": {}}
        return self.write_files(self.workspace.snapshots / format_snapshot_name(number), number, files)

    def add_run(self, number, state="embedded", snapshot_number=None, auc=0.5, **settings):
        """Add a run and its snapshot, which has the same number by default. `settings` go into config.json."""
        fingerprint = self.add_snapshot(snapshot_number or number).name
        files = {"config.json": {"snapshot": fingerprint, **settings}, "checkpoints/last.ckpt": {}}
        if state != "unfinished":
            files["metrics.json"] = {"snapshot": fingerprint, "auc": auc}
        if state == "embedded":
            files["embeddings.parquet"] = {}
        return self.write_files(self.workspace.runs / format_run_name(number), number, files)

    def add_sweep(self, number, trial_aucs, is_finished=True):
        """Add a sweep with one trial for each of `trial_aucs`. The trials have the numbers after `number`."""
        sweep_name = format_run_name(number)
        for trial_number, auc in enumerate(trial_aucs, number + 1):
            self.add_run(trial_number, "trained", snapshot_number=number, auc=auc, part_of=sweep_name)
        files = {"config.json": {"snapshot": format_snapshot_name(number)}}
        if is_finished:
            files["trials.csv"] = {}
        return self.write_files(self.workspace.sweeps / sweep_name, number, files)

    def add_study(self, kind, number):
        """Add a "fraud" study with its snapshot, or a "drift" study."""
        record = {"snapshot": self.add_snapshot(number).name} if kind == "fraud" else {}
        return self.write_files(self.workspace.root / kind / f"{number:012x}", number, {f"{kind}.json": record})

    def list_artifact_numbers(self, kind, path_substring=""):
        """Return the numbers of the artifacts that have a path with `path_substring`. Both copies must agree."""
        parent_directory = self.workspace.root / kind
        local_names = list_artifact_names(StorageDirectory.from_address(parent_directory), path_substring)
        stored_names = list_artifact_names(self.workspace.get_storage_directory(parent_directory), path_substring)
        assert local_names == stored_names, f"The workspace has {local_names}, but the storage has {stored_names}."
        return sorted(map(parse_artifact_number, local_names))


def list_artifact_names(parent_directory, path_substring):
    artifact_names = set()
    for path in parent_directory.list_files():
        artifact_name, _, file_name = path.partition("/")
        if file_name and path_substring in path:
            artifact_names.add(artifact_name)
    return artifact_names


def copy_stored_workspace(tmp_path, name):
    """Copy the workspace tests/stored/`name` into `tmp_path`, and return its config."""
    root = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "workspace", symlinks=True)
    return Config(str(root))


def read_run_rows(config):
    """Return the output of `runs` as one dict for each row."""
    columns, rows = pipeline.runs(config)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def measure_size_bytes(directory):
    return sum(file_info.size_bytes for file_info in directory.list_file_info().values())
