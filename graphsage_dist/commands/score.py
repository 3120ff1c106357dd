"""The `score` command, which applies the live fraud model without training it or changing Neo4j."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.commands.live_scores import record_scoring_snapshot, score_snapshot
from graphsage_dist.commands.output_path import resolve_output_path
from graphsage_dist.commands.scoring_snapshot import list_scoring_columns, select_scoring_snapshot
from graphsage_dist.commands.snapshot import load_snapshot
from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.live_model import download_live_study
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.source import Source, has_input
from graphsage_dist.utils.files import atomic_write, open_temporary_directory
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.packages import require_extra
from graphsage_dist.utils.time import parse_iso_timestamp
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import RunSettings


def score(config: Config, output: str | Path | None, source: Source | None = None) -> dict[str, Any]:
    """Write the live fraud model's scores to the Parquet file `output`. `source` is not ingested.

    A model of payments scores the rows of `source`, or else the graph's payments since its study. A model of accounts
    scores all accounts, after the payments of `source`. Return the names of the study and of the snapshot with the
    history, the number of rows `scored`, and the file's absolute path.
    """
    output_path = resolve_output_path("score", output, source)
    require_extra("fraud", "lightgbm")
    workspace = Workspace.from_config(config)
    study_directory = download_live_study(workspace)
    record = read_json(study_directory / FRAUD_RECORD_FILE)
    with log_stage("score"):
        snapshot = select_scoring_snapshot(config, workspace, record)
        if source and has_input(source):
            scores = _score_source(config, workspace, study_directory, snapshot, source)
        else:
            own_snapshot = load_snapshot(workspace, record["snapshot"])
            scores = score_snapshot(config, workspace, study_directory, snapshot, own_snapshot)
        if scores is None:
            raise InputError(
                f"The live study {study_directory.name} scores payments, and the graph has no new ones since it was "
                f"trained. Add data.path=FILE. The test period's scores are in {study_directory / 'alerts.parquet'}."
            )
        if "time" in scores.schema.names:
            _warn_about_training_period(scores["time"], record["test_from"])
        with atomic_write(output_path) as temporary_path:
            pq.write_table(scores, temporary_path)
        record_scoring_snapshot(workspace, study_directory, snapshot)
    return {
        "study": study_directory.name,
        "snapshot": snapshot.fingerprint,
        "scored": len(scores) - scores["score"].null_count,
        "output": str(output_path),
    }


def _score_source(
    config: Config, workspace: Workspace, study_directory: Path, snapshot: Snapshot, source: Source
) -> pa.Table:
    """Return the scores on a temporary snapshot, which has the rows of `source` in addition to those of `snapshot`."""
    from graphsage_dist.fraud.batch_scoring import score_accounts, score_payments
    from graphsage_dist.fraud.payments import Payments, merge_payments
    from graphsage_dist.fraud.scored_source import read_scored_source
    from graphsage_dist.fraud.stored_study import StoredStudy
    from graphsage_dist.graph.time_range import find_snapshot_range
    from graphsage_dist.graph.writer import write_snapshot

    record = read_json(study_directory / FRAUD_RECORD_FILE)
    column_names = list_scoring_columns(record)
    schema = load_snapshot(workspace, record["snapshot"]).schema
    payments, attributes = read_scored_source(source, column_names, record, schema)
    graph = merge_payments(Payments.from_snapshot(snapshot, column_names), payments, attributes)
    with open_temporary_directory() as directory:
        study = StoredStudy(
            study_directory, workspace, write_snapshot(directory, graph), RunSettings.from_config(config)
        )
        del graph
        if not study.labels.is_on_payments:
            return score_accounts(study)
        if not payments.has_values(record["label"]).any() and (time_range := find_snapshot_range(snapshot)):
            # No fraud has been reported after the snapshot's end, which does not show that later payments are clean.
            study.feature_store.latest_time = time_range.last
        return score_payments(study, payments)


def _warn_about_training_period(times: pa.ChunkedArray, test_from: str) -> None:
    if early_count := pc.sum(pc.less(times.cast(pa.int64()), parse_iso_timestamp(test_from))).as_py():
        log.warning(
            "  %s payments precede the study's test period, which begins at %s. The model has seen the labels of that "
            "time, so their scores are too optimistic for an evaluation.",
            f"{early_count:,}",
            test_from,
        )
