"""Read the runs, snapshots, studies and sweeps that exist in a workspace or in its shared storage."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from graphsage_dist.fraud.live_model import find_live_model, read_scoring_state
from graphsage_dist.retention.artifacts import NODE_PAGE_DIRECTORY, ArtifactInfo, list_artifact_info
from graphsage_dist.utils.threads import map_with_prefetch
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import PART_OF_RUN_COMMAND, RunFile, RunStage, is_part_of_refresh, is_part_of_sweep

READER_THREAD_COUNT = 16  # each read from S3 is a round trip
SWEEP_CONFIG_FILE = "config.json"

RunState = Literal["version", "embedded", "trained", "trial", "unfinished"]


@dataclass(frozen=True)
class RunRecord:
    """A run with the content of its config.json, metrics.json and version.json. A missing file gives an empty dict.

    Only a version, which is a run that `refresh` or `backfill` completed, has a version.json.
    """

    artifact: ArtifactInfo
    config: dict[str, Any]
    metrics: dict[str, Any]
    version: dict[str, Any]

    @classmethod
    def from_artifact(cls, artifact: ArtifactInfo) -> Self:
        """Read the three JSON files of the run `artifact`."""
        return cls(
            artifact,
            config=artifact.read_record(RunFile.CONFIG),
            metrics=artifact.read_record(RunFile.METRICS),
            version=artifact.read_record(RunFile.VERSION),
        )

    @property
    def sweep_name(self) -> str | None:
        """The sweep of which this run is a trial, or None if it is not a trial."""
        part_of = self.config.get("part_of")
        return part_of if is_part_of_sweep(part_of) else None

    @property
    def previous_run_name(self) -> str | None:
        """The run's `train.previous`: the run whose embedding space it is aligned with, if there is one."""
        return self.config.get("train", {}).get("previous")

    @property
    def state(self) -> RunState:
        """The state that `runs` prints. It is "unfinished" until the command that started the run writes its output.

        That output is version.json for `refresh` and `backfill`, the embeddings for `run`, and otherwise the metrics.
        """
        part_of = self.config.get("part_of")
        if self.version:
            return "version"
        if is_part_of_refresh(part_of):
            return "unfinished"
        if RunStage.EMBEDDED.is_recorded_in(self.artifact.file_names):
            return "embedded"
        if not self.metrics or part_of == PART_OF_RUN_COMMAND:
            return "unfinished"
        return "trial" if self.sweep_name else "trained"


@dataclass(frozen=True)
class Inventory:
    """All artifacts (run, sweep, study and snapshot directories). Each list but `snapshots` is ordered newest first."""

    runs: list[RunRecord]
    sweeps: list[ArtifactInfo]
    fraud_studies: list[ArtifactInfo]
    drift_studies: list[ArtifactInfo]
    snapshots: list[ArtifactInfo]
    # By the directory of each run, sweep and fraud study: the fingerprints of the snapshots that it refers to.
    snapshot_references: dict[Path, set[str]]

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> Self:
        """List the artifacts of `workspace` and of its storage, and read their JSON records."""
        runs = read_runs(workspace)
        sweeps = list_newest_first(workspace, workspace.sweeps)
        fraud_studies = list_newest_first(workspace, workspace.fraud)
        drift_directories = list_newest_first(workspace, workspace.drift)
        drift_studies = [artifact for artifact in drift_directories if artifact.name != NODE_PAGE_DIRECTORY]

        snapshot_references = {}
        for run in runs:
            # With a frozen model, metrics.json names the snapshot that the model was trained on, which `repeat` needs.
            snapshot_references[run.artifact.directory] = _collect_fingerprints(run.config, run.metrics)
        for sweep in sweeps:
            snapshot_references[sweep.directory] = _collect_fingerprints(sweep.read_record(SWEEP_CONFIG_FILE))
        for study in fraud_studies:
            snapshot_references[study.directory] = _collect_fingerprints(study.read_record(FRAUD_RECORD_FILE))
        live_model = find_live_model(workspace)
        if live_model and (state := read_scoring_state(workspace, live_model.study_directory.name)):
            scored_fingerprints = filter(None, (state.snapshot, state.published_snapshot))
            snapshot_references.setdefault(live_model.study_directory, set()).update(scored_fingerprints)
        snapshots = list_artifact_info(workspace, workspace.snapshots)
        return cls(runs, sweeps, fraud_studies, drift_studies, snapshots, snapshot_references)

    @property
    def artifacts(self) -> list[ArtifactInfo]:
        """All artifacts in the order of removal: each comes after everything that refers to it."""
        runs = [run.artifact for run in self.runs]
        return [*self.drift_studies, *self.fraud_studies, *runs, *self.sweeps, *self.snapshots]


def read_runs(workspace: Workspace) -> list[RunRecord]:
    """Return all runs, newest first."""
    artifacts = list_artifact_info(workspace, workspace.runs)
    artifacts.sort(key=lambda artifact: (get_start_time(artifact.name), artifact.modified_at), reverse=True)
    return list(map_with_prefetch(RunRecord.from_artifact, artifacts, READER_THREAD_COUNT))


def get_start_time(run_name: str) -> str:
    """Return `run_name` without its random suffix, which leaves the start time as sortable text: YYYYMMDD-HHMMSS."""
    start_time, _, _ = run_name.rpartition("-")
    return start_time


def list_run_links(workspace: Workspace) -> list[Path]:
    """Return the paths of the links that commands point at runs. A link need not exist."""
    return [workspace.live_link, workspace.publishing_link, workspace.version_link, workspace.runs / "latest"]


def list_newest_first(workspace: Workspace, parent_directory: Path) -> list[ArtifactInfo]:
    """Return the artifacts in `parent_directory`, the most recently modified first."""
    artifacts = list_artifact_info(workspace, parent_directory)
    return sorted(artifacts, key=lambda artifact: artifact.modified_at, reverse=True)


def _collect_fingerprints(*records: dict[str, Any]) -> set[str]:
    return {record["snapshot"] for record in records if "snapshot" in record}
