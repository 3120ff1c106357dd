"""Build one version (a run of `refresh` or `backfill`) from a time window: its model, embeddings and metadata."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow.parquet as pq

from graphsage_dist.commands.train import train_on_snapshot
from graphsage_dist.commands.version_settings import TrainingPlan, get_inheritable_settings, plan_training
from graphsage_dist.config import Config
from graphsage_dist.embeddings.table import Embeddings, find_node_rows
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.inference.registry import embed_snapshot, read_model
from graphsage_dist.models.link_metrics import compute_cosine_gap
from graphsage_dist.refresh.period_retrieval import check_period_retrieval, compute_period_retrieval
from graphsage_dist.refresh.version import Version
from graphsage_dist.refresh.version_inputs import VersionEmbeddings, VersionInputs, carry_over_idle_nodes
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import atomic_write, remove_directory
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import PART_OF_REFRESH_PREFIX, Run, RunFile, RunStage
from graphsage_dist.workspace.run_lifecycle import iter_stored_jobs, open_embedding_output


def build_version(config: Config, workspace: Workspace, inputs: VersionInputs, previous_run: Run | None) -> Version:
    """Build the version that follows `previous_run`, or return an existing one with equal inputs and settings.

    The plan's "frozen" mode skips training. Nodes that left the window keep their embeddings until `refresh.retire`.
    """
    snapshot = inputs.snapshot
    previous_version = Version.read(workspace, previous_run.name if previous_run else None)
    fitted_transaction_count = (
        previous_version.scratch_transaction_count if previous_version else snapshot.size.transactions
    )
    plan = plan_training(config, snapshot, previous_run, fitted_transaction_count)
    resume_key = compute_resume_key(plan, inputs)
    if existing_version := _find_version(workspace, resume_key):
        return existing_version

    workspace.upload_directory(snapshot.directory)
    if plan.mode == "frozen" and plan.previous_run:
        trained_run = plan.previous_run
    else:
        training_summary = train_on_snapshot(plan.config, workspace, snapshot, part_of=resume_key)
        trained_run = Run(workspace.runs / training_summary["run"])

    with log_stage("embed"):
        model = read_model(trained_run.directory)
        embeddings = embed_snapshot(model, snapshot, config.model, config.cluster)
        cosine_gap = compute_cosine_gap(
            model.compute_link_metrics(SnapshotView(snapshot, None, model.schema), embeddings.vectors)
        )
        embeddings.validate()
        result = VersionEmbeddings(embeddings)
        if plan.previous_run:
            previous_path = plan.previous_run.get_path(RunFile.EMBEDDINGS)
            result = carry_over_idle_nodes(embeddings, Embeddings.read(previous_path), inputs)

        with open_embedding_output(workspace, trained_run, snapshot.fingerprint, resume_key) as (run, staged_run):
            _write_node_tables(staged_run, inputs, result.embeddings)
            record = staged_run.read_config() | get_inheritable_settings(config)
            write_json(staged_run.get_path(RunFile.CONFIG), record)
            result.embeddings.write(staged_run.get_path(RunFile.EMBEDDINGS))
            version = Version(
                run=run.name,
                previous_run_name=plan.previous_run.name if plan.previous_run else None,
                model=plan.mode,
                start=format_iso_timestamp(inputs.window.start),
                new_period_start=format_iso_timestamp(inputs.new_period_start),
                end=format_iso_timestamp(inputs.window.end),
                scratch_transaction_count=snapshot.size.transactions
                if plan.mode == "scratch"
                else fitted_transaction_count,
                node_count=len(result.embeddings.nodes),
                idle_count=result.idle_count,
                retired_count=result.retired_count,
                median_cosine=result.median_cosine,
                cosine_gap=cosine_gap,
                metrics=inputs.check_result.metrics,
                problems=inputs.check_result.problems,
                label_names=snapshot.labels,
            )
            version.write(staged_run.directory)
    workspace.upload_directory(run.directory)
    return version


def add_period_retrieval(
    version: Version, inputs: VersionInputs, previous_run: Run, previous_end: int, earlier_versions: Iterable[Version]
) -> Version:
    """Return `version` with the recall of `previous_run` on the pairs after `previous_end`, and warn if that is low.

    Nothing is measured for DeepTrax, for the first version of a series, or if the window lacks either side of
    `previous_end`. `earlier_versions` are oldest first.
    """
    has_both_sides = inputs.window.start < previous_end < inputs.window.end
    if not version.previous_run_name or not has_both_sides or previous_run.read_model_config().method == "deeptrax":
        return version
    metrics = version.period_retrieval  # a resumed backfill has already measured it
    if not metrics:
        previous_embeddings = Embeddings.read(previous_run.get_path(RunFile.EMBEDDINGS))
        metrics = compute_period_retrieval(inputs.snapshot, previous_embeddings, previous_end)
    earlier_metrics = [earlier.period_retrieval for earlier in earlier_versions if earlier.period_retrieval]
    for warning in check_period_retrieval(metrics, earlier_metrics or [previous_run.read_metrics()]):
        log.warning(
            "  the embeddings of %s did not predict this period's new counterparties: %s. Check the ids in the new "
            "data. If this recurs, use refresh.model=scratch.",
            previous_run.name,
            warning,
        )
    return replace(version, period_retrieval=metrics)


def compute_resume_key(plan: TrainingPlan, inputs: VersionInputs) -> str:
    """Return a hash of the inputs and settings. The run stores it as `part_of`, so a repeated command can resume."""
    config = plan.config
    key = compute_cache_key(
        inputs.snapshot.fingerprint,
        inputs.window,
        inputs.new_period_start,
        plan.previous_run.name if plan.previous_run else None,
        plan.mode,
        config.seed,
        config.features,
        config.model,
        config.train,
        config.refresh.durations["retire"],
    )
    return PART_OF_REFRESH_PREFIX + key


def remove_snapshot_caches(workspace: Workspace, run_name: str) -> None:
    """Delete the views/ cache of a version's snapshot, unless it is the latest. It is large and can be rebuilt."""
    record = workspace.get_storage_directory(workspace.runs / run_name).read_json(RunFile.CONFIG)
    snapshot_directory = workspace.snapshots / record["snapshot"]
    if snapshot_directory != workspace.resolve_link(workspace.snapshots / "latest", workspace.snapshots):
        remove_directory(snapshot_directory / "views")


def _find_version(workspace: Workspace, resume_key: str) -> Version | None:
    """Return the finished version with `resume_key` and point runs/latest at it, or return None if there is none."""
    for job in iter_stored_jobs(workspace, workspace.runs):
        if RunStage.VERSIONED.is_recorded_in(job.file_names) and job.read_config()["part_of"] == resume_key:
            version = Version.read(workspace, job.directory.name)
            if version:
                workspace.update_link(workspace.runs / "latest", workspace.download_directory(job.directory))
                return version
    return None


def _write_node_tables(run: Run, inputs: VersionInputs, embeddings: Embeddings) -> None:
    rows = find_node_rows(inputs.nodes, embeddings.nodes)
    for file, table in ((RunFile.ACTIVITY, inputs.activity), (RunFile.ATTRIBUTES, inputs.nodes)):
        with atomic_write(run.get_path(file)) as temporary_path:
            pq.write_table(table.take(rows), temporary_path)
