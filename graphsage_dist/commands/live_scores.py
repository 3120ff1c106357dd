"""Keep the live fraud model's scores current, in its study and in Neo4j."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.commands.graph_access import lock_graph
from graphsage_dist.commands.scoring_snapshot import list_scoring_columns, select_scoring_snapshot
from graphsage_dist.commands.snapshot import load_snapshot
from graphsage_dist.config import Config
from graphsage_dist.database.connection import Database
from graphsage_dist.database.server.process import LocalServer
from graphsage_dist.database.write.scores import check_properties_available, replace_fraud_scores, write_scores
from graphsage_dist.errors import Failure
from graphsage_dist.fraud.live_model import ScoringState, download_live_study, read_scoring_state
from graphsage_dist.fraud.study_files import ALERTS_FILE, SCORES_DIRECTORY
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.packages import require_extra
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace, generate_job_name
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import RunSettings


def resolve_score_property(config: Config, workspace: Workspace, score_property: str | None) -> str | None:
    """Return the property that scores are written to, or None. Raise InputError if it holds the user's own data."""
    if score_property and config.graph.nodes:
        log.info("Only embeddings are written to a graph of your own, so the scores are in Parquet files alone.")
        return None
    if score_property:
        with lock_graph(config.neo4j, workspace) as (database, _):
            check_properties_available(database, [score_property], "fraud.property")
    return score_property


def make_study_live(config: Config, workspace: Workspace, study_directory: Path, score_property: str | None) -> int:
    """Replace all fraud scores in Neo4j with the study's alerts, and then link it. Return the number of scores written.

    `score_property` is the result of `resolve_score_property`.
    """
    workspace.upload_directory(study_directory)
    scored_count = 0
    with _lock_scored_graph(config, workspace) as database:
        if database:
            log.info("  updating the scores in Neo4j")
            alerts = pq.read_table(study_directory / ALERTS_FILE)
            scored_count = replace_fraud_scores(database, alerts, score_property, study_directory.name)
        workspace.update_link(workspace.fraud / "latest", study_directory)
        ScoringState(study_directory.name, score_property=score_property).write(workspace)
    return scored_count


def update_live_scores(config: Config, workspace: Workspace) -> dict[str, Any]:
    """Score all accounts, or the payments since the last update, and store the scores in the study and in Neo4j.

    Return the study's name, the number of rows `scored`, and the Parquet file of `scores` if there are any. The calling
    command has completed its own work, so a failure is logged and returned as `scoring_error`.
    """
    try:
        with log_stage("score"):
            return _update_scores(config, workspace, download_live_study(workspace))
    except Exception as error:
        is_expected = isinstance(error, Failure | OSError)
        log.warning("The fraud scores were not updated: %s", error, exc_info=not is_expected)
        return {"scoring_error": str(error)}


def score_snapshot(
    config: Config, workspace: Workspace, study_directory: Path, snapshot: Snapshot, earlier_snapshot: Snapshot
) -> pa.Table | None:
    """Return the scores of all accounts, or of the payments that `earlier_snapshot` lacks, or None if it lacks none."""
    from graphsage_dist.fraud.batch_scoring import score_accounts, score_payments
    from graphsage_dist.fraud.payments import Payments, find_new_rows
    from graphsage_dist.fraud.stored_study import StoredStudy

    record = read_json(study_directory / FRAUD_RECORD_FILE)
    settings = RunSettings.from_config(config)
    if record["node_types"]:
        return score_accounts(StoredStudy(study_directory, workspace, snapshot, settings))
    payments = Payments.from_snapshot(snapshot, list_scoring_columns(record))
    rows = find_new_rows(payments, Payments.from_snapshot(earlier_snapshot, ()))
    rows = rows[payments.transactions.time[rows] != NO_TIME]
    if not len(rows):
        return None
    study = StoredStudy(study_directory, workspace, snapshot, settings)
    labeled_edge_types = payments.edge_type_indices[payments.has_values(record["label"])]
    payments = payments.take(rows[np.isin(payments.edge_type_indices[rows], labeled_edge_types)])
    return score_payments(study, payments).sort_by("time")


def record_scoring_snapshot(workspace: Workspace, study_directory: Path, snapshot: Snapshot) -> ScoringState:
    """Make `serve` and `explain` use `snapshot` with the live study in `study_directory`, and return the new state."""
    state = _read_live_state(workspace, study_directory)
    own_fingerprint = read_json(study_directory / FRAUD_RECORD_FILE)["snapshot"]
    if snapshot.fingerprint != (state.snapshot or own_fingerprint):
        workspace.upload_directory(snapshot.directory)
        state = state._replace(snapshot=snapshot.fingerprint)
        state.write(workspace)
    return state


def _read_live_state(workspace: Workspace, study_directory: Path) -> ScoringState:
    """Return the state of the study in `study_directory`. Raise Failure if it is no longer live."""
    if workspace.find_latest_study(workspace.fraud) != study_directory:
        raise Failure(f"Study {study_directory.name} stopped being live while it was scoring. Repeat the command.")
    score_property = read_json(study_directory / FRAUD_RECORD_FILE)["settings"]["fraud"]["property"]
    initial_state = ScoringState(study_directory.name, score_property=score_property)
    return read_scoring_state(workspace, study_directory.name) or initial_state


def _update_scores(config: Config, workspace: Workspace, study_directory: Path) -> dict[str, Any]:
    require_extra("fraud", "lightgbm")
    record = read_json(study_directory / FRAUD_RECORD_FILE)
    summary: dict[str, Any] = {"study": study_directory.name, "scored": 0}
    published_fingerprint = _read_live_state(workspace, study_directory).published_snapshot or record["snapshot"]
    snapshot = select_scoring_snapshot(config, workspace, record)
    if snapshot.fingerprint == published_fingerprint:
        return summary
    published_snapshot = load_snapshot(workspace, published_fingerprint)
    scores = score_snapshot(config, workspace, study_directory, snapshot, published_snapshot)

    with _lock_scored_graph(config, workspace) as database:
        state = record_scoring_snapshot(workspace, study_directory, snapshot)
        if scores:
            scores = scores.filter(scores["score"].is_valid())
            if database and state.score_property:
                write_scores(database, scores, {state.score_property: "score"}, study_directory.name)
            file_name = f"{SCORES_DIRECTORY}/{generate_job_name()}.parquet"
            with atomic_write(study_directory / file_name) as temporary_path:
                pq.write_table(scores, temporary_path)
            summary |= {
                "scored": len(scores),
                "scores": (workspace.upload_directory(study_directory) / file_name).address,
            }
        state._replace(published_snapshot=snapshot.fingerprint).write(workspace)
    return summary


@contextmanager
def _lock_scored_graph(config: Config, workspace: Workspace) -> Iterator[Database | None]:
    """Yield a connection under the graph's lock, or None if there is no database or the graph is the user's own."""
    if config.graph.nodes or not (config.neo4j.uri or LocalServer(workspace.neo4j, config.neo4j).exists):
        yield None
    else:
        with lock_graph(config.neo4j, workspace) as (database, _):
            yield database
