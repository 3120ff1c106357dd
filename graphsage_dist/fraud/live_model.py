"""The live fraud model: the one that `serve`, `score` and `explain` use, and whose scores are in Neo4j."""

from pathlib import Path
from typing import NamedTuple

from graphsage_dist.errors import InputError
from graphsage_dist.workspace.layout import Workspace

SCORING_STATE_FILE = "scoring.json"  # in fraud/, beside the link to the live study


class LiveModel(NamedTuple):
    """Identifies what is being served. `serve` loads the model again whenever this value changes."""

    study_directory: Path
    snapshot: str | None = None  # the fingerprint of the snapshot that it last scored with, or None for the study's own


class ScoringState(NamedTuple):
    """The snapshots that the model of `study` has scored since it became live. None stands for the study's own."""

    study: str
    snapshot: str | None = None  # the last one that `score` or `refresh` used
    published_snapshot: str | None = None  # the last one whose scores were stored in the study and in Neo4j
    score_property: str | None = None  # fraud.property, or None if no scores are written to Neo4j

    def write(self, workspace: Workspace) -> None:
        workspace.get_storage_directory(workspace.fraud).write_json(SCORING_STATE_FILE, self._asdict())


def read_scoring_state(workspace: Workspace, study_name: str) -> ScoringState | None:
    """Return the state of the study `study_name`, or None if it is not live or an earlier release made it live."""
    directory = workspace.get_storage_directory(workspace.fraud)
    if not directory.has_file(SCORING_STATE_FILE):
        return None
    state = ScoringState(**directory.read_json(SCORING_STATE_FILE))
    return state if state.study == study_name else None


def find_live_model(workspace: Workspace) -> LiveModel | None:
    """Return the workspace's live model, or None if it has none. The study is not downloaded."""
    study_directory = workspace.find_latest_study(workspace.fraud)
    if study_directory is None:
        return None
    state = read_scoring_state(workspace, study_directory.name)
    return LiveModel(study_directory, state.snapshot if state else None)


def download_live_study(workspace: Workspace) -> Path:
    """Return the local directory of the live model's study. Raise InputError if no model is live."""
    live_model = find_live_model(workspace)
    if live_model is None:
        raise InputError(f"{workspace} has no live fraud model. Run `fraud`, or `promote study=NAME`.")
    return workspace.download_directory(live_model.study_directory)
