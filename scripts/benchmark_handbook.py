"""Measure the average precision of the `fraud` command's models on the Fraud Detection Handbook's own split.

The models train on 25 to 31 July 2018, and are tested on 8 to 14 August. A label becomes known after seven days. Each
test day excludes the cards that had a fraud between 25 July and eight days earlier. The output's last line is JSON.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist import pipeline
from graphsage_dist.commands.graph_access import ingest_source
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.fraud.experiment import FraudExperiment
from graphsage_dist.fraud.metrics import compare_models
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

TRAINING_START_DATE = "2018-07-25"
LABEL_DELAY_DAYS = 7
PROTOCOL_OVERRIDES = [
    "snapshot.columns=[transaction_id]",
    f"fraud.delay_days={LABEL_DELAY_DAYS}",
    f"fraud.train_from={TRAINING_START_DATE}",
    "fraud.test_from=2018-08-08",
    "fraud.test_until=2018-08-15",
]
ALERT_BUDGET = 0.01  # the fraction of payments that may raise an alert


def select_test_rows(experiment: FraudExperiment, cards: np.ndarray) -> np.ndarray:
    """Return the indices of the test examples whose card has no known fraud. `cards` has each example's card."""
    payments = experiment.event_graph.transactions
    training_start_ms = np.datetime64(TRAINING_START_DATE, "ms").astype(int)
    is_fraud = experiment.labels.is_fraud & (payments.time >= training_start_ms)
    node_count = experiment.event_graph.node_offsets[-1]
    first_fraud_day = np.full(node_count, np.inf)
    np.minimum.at(first_fraud_day, payments.source[is_fraud], payments.time[is_fraud] // DAY_MILLISECONDS)
    test_rows = np.flatnonzero(experiment.examples.test_mask)
    last_labeled_day = experiment.examples.decision_time[test_rows] // DAY_MILLISECONDS - (LABEL_DELAY_DAYS + 1)
    return test_rows[first_fraud_day[cards[test_rows]] > last_labeled_day]


def run_benchmark(options: argparse.Namespace, workspace: Path) -> dict[str, Any]:
    """Return each model's test metrics. `pr_auc` and the saved scores are those of the selected model."""
    data_overrides = [f"workspace={workspace}", "data=handbook", f"data.path={options.data}"]
    settings = compose_settings([*data_overrides, *PROTOCOL_OVERRIDES, *options.overrides])
    config = settings.config
    with ingest_source(config, Workspace.from_config(config), settings.source, ["ingest"]):
        pipeline.snapshot(config)
    experiment = FraudExperiment(pipeline.open_snapshot(config), config.fraud, RunSettings.from_config(config))
    result = experiment.run(
        Path(config.workspace, "fraud", experiment.name), Workspace.from_config(config), config.graph
    )

    cards = experiment.inputs.seeds.roots[:, 0]  # the node index of each payment's source
    test_rows = select_test_rows(experiment, cards)
    logits = experiment.logits[test_rows]
    is_fraud = experiment.examples.is_fraud[test_rows]
    metrics_by_model = compare_models(
        dict(zip(experiment.model_names, logits.T, strict=True)), is_fraud, cards[test_rows], ALERT_BUDGET, 0
    )
    if options.save:
        scores = pa.table(
            {"id": experiment.build_example_table(test_rows)["transaction_id"], "score": experiment.scores[test_rows]}
        )
        pq.write_table(scores, options.save)
    return {
        "pr_auc": metrics_by_model[result["model"]]["pr_auc"],
        "model": result["model"],
        "validation": result["validation"],
        "calibration": result["calibration_report"],
        "payments": len(test_rows),
        "frauds": int(is_fraud.sum()),
        "models": metrics_by_model,
    }


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark handbook", description=__doc__)
    parser.add_argument("--data", required=True, help="Read the Handbook's payments from this directory.")
    parser.add_argument("--save", help="Write each test payment's id and score to this Parquet file.")
    parser.add_argument("overrides", nargs="*", help="Apply these KEY=VALUE settings, as for graphsage-dist.")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("graphsage_dist").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as workspace:
        print(json.dumps(run_benchmark(options, Path(workspace))))


if __name__ == "__main__":
    main()
