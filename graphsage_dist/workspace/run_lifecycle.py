"""Create the directory of a run, or find an interrupted run to resume.

A snapshot is identified by its `fingerprint`. `part_of` names the job that creates a run: the `run` command, a refresh
or a sweep. It is None for `train` and `embed`.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from graphsage_dist.config import FeaturesConfig, ModelConfig, TrainConfig, from_json
from graphsage_dist.utils.files import LOCK_SUFFIX, atomic_write, remove_directory
from graphsage_dist.utils.locks import try_file_lock
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import Workspace, generate_job_name
from graphsage_dist.workspace.run import PART_OF_RUN_COMMAND, Run, RunFile, RunSettings, RunStage

MODEL_FILES = (RunFile.METRICS, RunFile.MODEL, RunFile.WEIGHTS, RunFile.DEEPTRAX_WEIGHTS)


class StoredJob(NamedTuple):
    """A run or a sweep as the storage lists it. Its files may not have been downloaded."""

    directory: Path  # in the workspace
    storage_directory: StorageDirectory
    file_names: set[str]

    def read_config(self) -> dict[str, Any]:
        """Return the job's config.json, directly from the storage."""
        return self.storage_directory.read_json(RunFile.CONFIG)


class EmbeddingOutput(NamedTuple):
    """The run that receives new embeddings."""

    run: Run
    staged_run: Run  # where to write the files: the run itself, or a temporary directory that is then renamed to it


def iter_stored_jobs(workspace: Workspace, parent: Path) -> Iterator[StoredJob]:
    """Yield the started jobs in `parent`, the runs or sweeps directory of `workspace`, newest first."""
    storage_parent = workspace.get_storage_directory(parent)
    file_names_by_job = defaultdict(set)
    for path in storage_parent.list_files():
        job_name, _, file_name = path.partition("/")
        file_names_by_job[job_name].add(file_name)
    for job_name, file_names in sorted(file_names_by_job.items(), reverse=True):
        if RunStage.STARTED.is_recorded_in(file_names):
            yield StoredJob(parent / job_name, storage_parent / job_name, file_names)


@contextmanager
def open_or_resume_run(
    workspace: Workspace, settings: RunSettings, fingerprint: str, part_of: str | None, given_keys: Collection[str]
) -> Iterator[Run]:
    """Yield a locked run to train in, and make it the latest run if the block succeeds.

    It is an unfinished run with the same snapshot `fingerprint` and `settings` that no local process has locked, or
    else a new run. A new run that fails before its first checkpoint is removed.
    """
    # The round trip turns tuples into lists, so that the record compares equal to a stored one.
    record = json.loads(json.dumps({"snapshot": fingerprint, "part_of": part_of, **asdict(settings)}))
    record["given_keys"] = sorted(given_keys)
    resumable_directories = list(_iter_resumable_directories(workspace, record))
    for directory in [*resumable_directories, workspace.runs / generate_job_name()]:
        directory.mkdir(parents=True, exist_ok=True)
        with try_file_lock(directory / LOCK_SUFFIX) as is_locked:
            if not is_locked:
                continue
            is_resumed = directory in resumable_directories
            log.info("  %s %s", "resuming" if is_resumed else "run", directory.name)
            run = Run(workspace.download_directory(directory))
            try:
                write_json(run.get_path(RunFile.CONFIG), record)
                workspace.upload_directory(directory)
                yield run
            except BaseException:
                if not is_resumed:
                    _remove_run_without_progress(workspace, run)
                raise
            workspace.update_link(workspace.runs / "latest", directory)
            return


@contextmanager
def open_embedding_output(
    workspace: Workspace, trained_run: Run, fingerprint: str, part_of: str | None = None
) -> Iterator[EmbeddingOutput]:
    """Yield the run that receives the embeddings of the snapshot `fingerprint` under the model of `trained_run`.

    A run's embeddings never change, so those of another snapshot or job go to a new run with a copy of the model.
    """
    record = trained_run.read_config()
    if record["snapshot"] == fingerprint and part_of in (None, record.get("part_of")):
        yield EmbeddingOutput(trained_run, trained_run)
        return
    run = Run(workspace.runs / generate_job_name())
    log.info("  run %s: the model of %s on the newest snapshot", run.name, trained_run.name)
    with atomic_write(run.directory) as temporary_directory:
        staged_run = Run(temporary_directory)
        record |= {"snapshot": fingerprint, "part_of": part_of, "model_from": trained_run.name}
        write_json(staged_run.get_path(RunFile.CONFIG), record)
        for file in MODEL_FILES:
            if trained_run.get_path(file).exists():  # each method has its own weights file
                shutil.copyfile(trained_run.get_path(file), staged_run.get_path(file))
        yield EmbeddingOutput(run, staged_run)
    workspace.update_link(workspace.runs / "latest", run.directory)


def _iter_resumable_directories(workspace: Workspace, record: dict[str, Any]) -> Iterator[Path]:
    """Yield the runs that a command with the config.json `record` may resume, newest first.

    Any command may resume a run that is not fully trained. A trained run is resumed only under the same `part_of`.
    """
    part_of = record["part_of"]
    for job in iter_stored_jobs(workspace, workspace.runs):
        is_trained = RunStage.TRAINED.is_recorded_in(job.file_names)
        is_job_complete = part_of == PART_OF_RUN_COMMAND and RunStage.REPORTED.is_recorded_in(job.file_names)
        if is_trained and (not part_of or is_job_complete):
            continue
        with suppress(FileNotFoundError):  # another command may remove its failed run meanwhile
            stored_record = job.read_config()
            is_same_job = stored_record.get("part_of") == part_of
            if _has_same_settings(stored_record, record) and (is_same_job or not is_trained):
                yield job.directory


def _has_same_settings(stored_record: dict[str, Any], record: dict[str, Any]) -> bool:
    """Return whether two config.json records give the same weights.

    Of the `cluster` section, only `trainers` matters.
    """
    if stored_record["snapshot"] != record["snapshot"] or stored_record["seed"] != record["seed"]:
        return False
    if stored_record["cluster"].get("trainers") != record["cluster"]["trainers"]:
        return False
    return all(
        from_json(section_class, stored_record[name]) == from_json(section_class, record[name])
        for name, section_class in (("features", FeaturesConfig), ("model", ModelConfig), ("train", TrainConfig))
    )


def _remove_run_without_progress(workspace: Workspace, run: Run) -> None:
    """Remove `run`, unless it has a checkpoint or final weights to resume from."""
    storage_directory = workspace.get_storage_directory(run.directory)
    file_names = storage_directory.list_files()
    if RunFile.CHECKPOINT not in file_names and not RunStage.OPTIMIZED.is_recorded_in(file_names):
        storage_directory.remove()
        remove_directory(run.directory)
