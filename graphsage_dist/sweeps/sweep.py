"""Run the trials of a sweep, in parallel where Ray has the resources, and rank them by validation score."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from graphsage_dist.commands.snapshot import INGEST_AND_SNAPSHOT_STAGES, load_snapshot, select_snapshot, take_snapshot
from graphsage_dist.commands.train import train_on_snapshot
from graphsage_dist.config import ClusterConfig
from graphsage_dist.errors import Failure, InputError, InsufficientResourcesError, StorageError, is_disk_full_error
from graphsage_dist.sweeps.space import Space, TrialParameters, format_overrides
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.output import write_csv
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import SnapshotNotFoundError, Workspace, generate_job_name
from graphsage_dist.workspace.run import RunFile, get_ranking_score
from graphsage_dist.workspace.run_lifecycle import iter_stored_jobs

TRIALS_FILE = "trials.csv"  # written last, so a sweep that has it is finished
METRIC_COLUMNS = ("score", "auc", "auc_uniform", "recall_at_100", "candidates", "steps")  # from the summary of `train`
RESULT_COLUMNS = (*METRIC_COLUMNS, "started", "seconds", "error")
MIN_SEARCH_ROUNDS = 4  # an adaptive search picks each round of trials from earlier scores, so it needs several


class TrialResult(NamedTuple):
    """The outcome of one trial: its run and metrics, or its error."""

    parameters: TrialParameters
    started: str
    seconds: float
    run: str | None = None
    metrics: Mapping[str, Any] = MappingProxyType({})  # by the names in METRIC_COLUMNS
    error: str | None = None

    @property
    def score(self) -> float | None:
        """The value that ranks the trial, or None if it was not validated. A run stored without a score has its AUC."""
        return get_ranking_score(self.metrics)

    def to_row(self, rank: int) -> list[Any]:
        """Return the trial's row of trials.csv. A failed trial has no rank."""
        results = [*map(self.metrics.get, METRIC_COLUMNS), self.started, self.seconds, self.error]
        return [None if self.error else rank, self.run, *self.parameters.values(), *results]


class TrialExecutor(NamedTuple):
    """How the trials share the machine or the cluster."""

    concurrency: int
    cluster: ClusterConfig  # of each trial
    map: Callable[..., Iterator[TrialResult]]  # like the built-in, with up to `concurrency` calls at a time


def sweep(space: Space, ingest: bool = False) -> tuple[list[str], list[list[Any]]]:
    """Train every trial of `space`, and return the columns and rows of trials.csv, best first. Nothing is published.

    With `ingest`, the source is loaded and a new snapshot is taken first. A second call resumes an interrupted sweep.
    """
    workspace = Workspace.from_config(space.settings.config)
    fingerprint = _prepare_snapshot(space, workspace, ingest)
    directory = _open_or_resume_sweep(workspace, space, fingerprint)
    results = _run_trials(space, fingerprint, directory.name)

    results.sort(key=lambda result: (bool(result.error), -(result.score or 0)))
    columns = ["rank", "run", *space.axes, *RESULT_COLUMNS]
    rows = [result.to_row(rank) for rank, result in enumerate(results, 1)]
    with atomic_write(directory / TRIALS_FILE) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        write_csv(file, columns, rows)
    log.info("The trials are in %s/%s.", workspace.upload_directory(directory).address, TRIALS_FILE)

    best_result = results[0]
    if best_result.error:
        raise Failure(f"Every trial failed. The first: {best_result.error}")
    if best_result.score is None:
        log.warning("No trial was validated, so their order means nothing.")
    else:
        log.info("`publish run=%s` makes the best one live.", best_result.run)
    return columns, rows


def _prepare_snapshot(space: Space, workspace: Workspace, ingest: bool) -> str:
    """Return the fingerprint of the snapshot that `train` would select, or of a new one if there is none."""
    config, source = space.settings.config, space.settings.source
    if not ingest:
        with suppress(SnapshotNotFoundError):
            return select_snapshot(config, workspace, source=source).snapshot.fingerprint
        return take_snapshot(config, workspace)["snapshot"]
    from graphsage_dist.commands.graph_access import ingest_source

    workspace.check_storage()
    with ingest_source(config, workspace, source, INGEST_AND_SNAPSHOT_STAGES):
        return take_snapshot(config, workspace)["snapshot"]


def _open_or_resume_sweep(workspace: Workspace, space: Space, fingerprint: str) -> Path:
    """Return the directory of an unfinished sweep with the same snapshot and settings, or else of a new sweep."""
    config = space.settings.config
    key = compute_cache_key(
        config.seed, config.features, config.model, config.train, config.cluster.trainers, space.axes
    )
    record = {"snapshot": fingerprint, "key": key}
    for job in iter_stored_jobs(workspace, workspace.sweeps):
        if TRIALS_FILE not in job.file_names and job.read_config() == record:
            return job.directory
    directory = workspace.sweeps / generate_job_name()
    write_json(directory / RunFile.CONFIG, record)
    workspace.upload_directory(directory)
    return directory


def _run_trials(space: Space, fingerprint: str, sweep_name: str) -> list[TrialResult]:
    results: list[TrialResult] = []
    with _open_executor(space) as executor:
        log.info("sweep %s: %d trials, %d at a time", sweep_name, space.trial_count, executor.concurrency)
        run_trial = partial(_run_trial, space, fingerprint, sweep_name, executor.cluster)
        rounds = space.iter_rounds(executor.concurrency)
        round_parameters = next(rounds)
        while True:
            scores = []
            for result in executor.map(run_trial, round_parameters):
                results.append(result)
                scores.append(result.score)
                overrides = " ".join(format_overrides(result.parameters))
                outcome = f"failed: {result.error}" if result.error else f"score {result.score}"
                log.info("trial %d of %d, %s: %s", len(results), space.trial_count, overrides, outcome)
            try:
                round_parameters = rounds.send(scores)
            except StopIteration:
                return results


@contextmanager
def _open_executor(space: Space) -> Iterator[TrialExecutor]:
    """Yield an executor for as many concurrent trials as Ray can schedule, or for one at a time without Ray."""
    from graphsage_dist.training.launch import create_ray_session_if_needed

    cluster = space.settings.config.cluster
    session = create_ray_session_if_needed(cluster)
    if not session:
        yield TrialExecutor(1, cluster, map)
        return
    with session as local_ray_directory:
        from graphsage_dist.training.distributed.placement import JobPlacement

        is_local_cluster = local_ray_directory is not None
        max_concurrency = max(space.trial_count // MIN_SEARCH_ROUNDS, 2) if space.is_search else space.trial_count
        placement = JobPlacement.from_config(cluster, is_local_cluster, max_concurrency)
        with placement.reserve_resources(cluster.wait_seconds):
            pass  # if one trial cannot be scheduled, fail here once instead of in every trial
        concurrency = max(placement.count_schedulable_jobs(max_concurrency), 1)
        # With fewer concurrent trials, each may get more threads.
        wider_placement = JobPlacement.from_config(cluster, is_local_cluster, concurrency)
        if wider_placement != placement and wider_placement.count_schedulable_jobs(concurrency) == concurrency:
            placement = wider_placement
        with ThreadPool(concurrency) as pool:  # its threads are daemons, so they do not delay an interrupted command
            yield TrialExecutor(concurrency, replace(cluster, threads=placement.thread_count), pool.imap)


def _run_trial(
    space: Space, fingerprint: str, sweep_name: str, cluster: ClusterConfig, parameters: TrialParameters
) -> TrialResult:
    """Train one trial. A failure that its own settings may have caused is returned in the result, not raised."""
    started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    start_time = time.perf_counter()
    try:
        summary = _train_trial(space, fingerprint, sweep_name, cluster, parameters)
    except Exception as error:  # such as a GPU that runs out of memory
        if isinstance(error, InsufficientResourcesError | StorageError) or is_disk_full_error(error):
            raise  # the environment caused it, so the sweep stays unfinished and can be resumed
        message = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        seconds = round(time.perf_counter() - start_time, 1)
        return TrialResult(parameters, started, seconds, error=" ".join(message.split()))
    return TrialResult(
        parameters,
        started,
        seconds=round(time.perf_counter() - start_time, 1),
        run=summary["run"],
        metrics={name: _round_metric(summary[name]) for name in METRIC_COLUMNS},
    )


def _train_trial(
    space: Space, fingerprint: str, sweep_name: str, cluster: ClusterConfig, parameters: TrialParameters
) -> dict[str, Any]:
    config = space.compose_trial_config(parameters)
    base = space.settings.config
    if replace(config, seed=base.seed, features=base.features, model=base.model, train=base.train) != base:
        raise InputError("Trials may differ only in seed, features, model and train.")
    # A `Workspace` object detects erasures since it was constructed, so a new one ignores those before this trial.
    workspace = Workspace.from_config(config)
    snapshot = load_snapshot(workspace, fingerprint)
    return train_on_snapshot(replace(config, cluster=cluster), workspace, snapshot, part_of=sweep_name)


def _round_metric(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
