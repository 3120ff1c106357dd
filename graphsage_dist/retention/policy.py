"""Decide which artifacts (run, sweep, study and snapshot directories) `prune` keeps. Nothing here changes a file."""

import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from graphsage_dist.refresh.version import read_version_series
from graphsage_dist.retention.artifacts import ArtifactInfo
from graphsage_dist.retention.inventory import Inventory, list_run_links
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import DRIFT_RECORD_FILE, FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import get_ranking_score

# Another machine's locks are not visible here, so what it wrote to the shared storage this recently counts as in use.
GRACE_PERIOD_HOURS = 6
SECONDS_PER_HOUR = 3600
# The names that this package gives to runs and sweeps, to studies, and to snapshots.
GENERATED_NAME_PATTERN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}|[0-9a-f]{12}|[0-9a-f]{16}")
SWEEP_TRIALS_FILE = "trials.csv"  # written last in a sweep
IN_USE_REASON = "in use"


class RetentionPlan:
    """The artifacts of `inventory` that `prune` keeps. It removes all others.

    `keep_count` is the number of newest artifacts to keep of each kind. `in_use_directories` are those that another
    process has locked or leased.

    Attributes:
        keep_reasons: For the directory of each kept artifact, the first reason that applies, which `prune` prints.
        idle_snapshots: The kept snapshots whose caches can be removed, because neither they nor an artifact that
            refers to them is in use, unfinished, or the target of a symbolic link such as `live`.
    """

    def __init__(
        self, workspace: Workspace, inventory: Inventory, keep_count: int, in_use_directories: Collection[Path]
    ) -> None:
        self._workspace = workspace
        self._inventory = inventory
        self._keep_count = keep_count
        self._unfinished_directories = _find_unfinished_directories(inventory)
        self.keep_reasons: dict[Path, str] = {}

        self._keep_linked_artifacts()
        self._keep_directories(in_use_directories, IN_USE_REASON)
        active_directories = set(self.keep_reasons)

        self._keep_user_named_artifacts()
        non_trial_runs = [run.artifact for run in inventory.runs if run.state != "trial"]
        for artifacts in (inventory.sweeps, inventory.fraud_studies, inventory.drift_studies, non_trial_runs):
            self._keep_newest_artifacts(artifacts)
        self._keep_trials()
        self._keep_previous_models()
        self._keep_previous_versions()
        active_directories |= self._unfinished_directories & self.keep_reasons.keys()

        self._keep_snapshots()
        self.idle_snapshots = self._list_idle_snapshots(active_directories)

    def is_kept(self, directory: Path) -> bool:
        return directory in self.keep_reasons

    def _keep_directories(self, directories: Iterable[Path], reason: str) -> None:
        for directory in directories:
            self.keep_reasons.setdefault(directory, reason)

    def _keep_linked_artifacts(self) -> None:
        """Keep the target of each symbolic link, such as `live` or snapshots/latest. The reason is the link's name."""
        workspace = self._workspace
        for link in list_run_links(workspace):
            self._keep_directories(self._resolve_link_targets(link, workspace.runs), link.name)
        for link in workspace.runs.glob("[!.]*"):
            if link.is_symlink():  # the user's own name for a run
                self._keep_directories([workspace.runs / link.resolve().name], link.name)
        for parent_directory in (workspace.snapshots, workspace.fraud, workspace.drift):
            self._keep_directories(self._resolve_link_targets(parent_directory / "latest", parent_directory), "latest")

    def _resolve_link_targets(self, link: Path, parent_directory: Path) -> set[Path]:
        """Return the link's targets in the workspace and in the storage, which another machine may have changed."""
        targets = {link.resolve(), self._workspace.resolve_link(link, parent_directory)}
        # A link that does not exist resolves to itself.
        return {parent_directory / target.name for target in targets if target.name != link.name}

    def _keep_user_named_artifacts(self) -> None:
        for artifact in self._inventory.artifacts:
            if not _has_generated_name(artifact):
                self._keep_directories([artifact.directory], "not named by graphsage-dist")

    def _keep_newest_artifacts(self, artifacts: list[ArtifactInfo]) -> None:
        """Keep the first `keep_count` finished `artifacts`, which are of one kind and ordered newest first.

        Also keep up to `keep_count` unfinished ones, unless `keep_count` finished ones are newer.
        """
        unfinished_directories = self._unfinished_directories
        directories = [artifact.directory for artifact in artifacts if _has_generated_name(artifact)]
        finished_directories = [directory for directory in directories if directory not in unfinished_directories]
        self._keep_directories(finished_directories[: self._keep_count], "newest")

        resumable_count = max(self._keep_count, 1)  # with keep_count=0, one job still stays resumable
        if len(finished_directories) >= resumable_count:
            cutoff_index = directories.index(finished_directories[resumable_count - 1])
            directories = directories[:cutoff_index]
        resumable_directories = [directory for directory in directories if directory in unfinished_directories]
        self._keep_directories(resumable_directories[:resumable_count], "resumable")
        self._keep_recent_uploads(artifact for artifact in artifacts if artifact.directory in unfinished_directories)

    def _keep_recent_uploads(self, artifacts: Iterable[ArtifactInfo]) -> None:
        for artifact in artifacts:
            if artifact.stored_files and time.time() - artifact.modified_at < GRACE_PERIOD_HOURS * SECONDS_PER_HOUR:
                self._keep_directories([artifact.directory], f"written to storage within {GRACE_PERIOD_HOURS} hours")

    def _keep_trials(self) -> None:
        """Keep the `keep_count` best trials of each kept sweep, or all of its trials if it is unfinished."""
        for sweep in self._inventory.sweeps:
            trials = [run for run in self._inventory.runs if run.sweep_name == sweep.name]
            if any(self.keep_reasons.get(trial.artifact.directory) == IN_USE_REASON for trial in trials):
                self._keep_directories([sweep.directory], IN_USE_REASON)
            if not self.is_kept(sweep.directory):
                continue
            if sweep.directory not in self._unfinished_directories:
                evaluated_trials = [trial for trial in trials if trial.metrics]
                evaluated_trials.sort(key=lambda trial: get_ranking_score(trial.metrics) or 0, reverse=True)
                trials = evaluated_trials[: self._keep_count]
            self._keep_directories((trial.artifact.directory for trial in trials), f"trial of sweep {sweep.name}")

    def _keep_previous_models(self) -> None:
        """Keep the run that each kept run names in `train.previous`, because `repeat` and resumed training read it.

        This is not transitive, since every warm-started version would otherwise keep all of its predecessors.
        """
        kept_runs = [run for run in self._inventory.runs if self.is_kept(run.artifact.directory)]
        for run in kept_runs:
            if run.previous_run_name:
                previous_directory = self._workspace.runs / run.previous_run_name
                self._keep_directories([previous_directory], f"train.previous of {run.artifact.name}")

    def _keep_previous_versions(self) -> None:
        """Keep the version before the live one and before the newest one, because `drift` compares two in a row."""
        workspace = self._workspace
        for link in (workspace.live_link, workspace.version_link):
            run_name = workspace.resolve_link(link, workspace.runs).name
            earlier_versions = read_version_series(workspace, run_name)[:-1]
            if earlier_versions:
                self._keep_directories([workspace.runs / earlier_versions[-1].run], f"version before {run_name}")

    def _keep_snapshots(self) -> None:
        """Keep the snapshots that kept artifacts refer to, and recent uploads that nothing refers to yet."""
        for directory in list(self.keep_reasons):
            reason = f"snapshot of {directory.relative_to(self._workspace.root)}"
            self._keep_directories(self._get_referenced_snapshots(directory), reason)
        referenced_names = set[str]().union(*self._inventory.snapshot_references.values())
        snapshots = self._inventory.snapshots
        self._keep_recent_uploads(snapshot for snapshot in snapshots if snapshot.name not in referenced_names)

    def _get_referenced_snapshots(self, directory: Path) -> set[Path]:
        fingerprints = self._inventory.snapshot_references.get(directory, ())
        return {self._workspace.snapshots / fingerprint for fingerprint in fingerprints}

    def _list_idle_snapshots(self, active_directories: set[Path]) -> list[Path]:
        """Return the kept snapshots that are neither in `active_directories` nor referred to by one of them."""
        required_directories = set(active_directories)
        for directory in active_directories:
            required_directories |= self._get_referenced_snapshots(directory)
        return [
            snapshot.directory
            for snapshot in self._inventory.snapshots
            if self.is_kept(snapshot.directory) and snapshot.directory not in required_directories
        ]


def _has_generated_name(artifact: ArtifactInfo) -> bool:
    return GENERATED_NAME_PATTERN.fullmatch(artifact.name) is not None


def _find_unfinished_directories(inventory: Inventory) -> set[Path]:
    """Return the directories of the runs, sweeps and studies whose command is running or was interrupted."""
    directories = {run.artifact.directory for run in inventory.runs if run.state == "unfinished"}
    for artifacts, completion_marker in (
        (inventory.sweeps, SWEEP_TRIALS_FILE),
        (inventory.fraud_studies, FRAUD_RECORD_FILE),
        (inventory.drift_studies, DRIFT_RECORD_FILE),
    ):
        directories |= {artifact.directory for artifact in artifacts if completion_marker not in artifact.file_names}
    return directories
