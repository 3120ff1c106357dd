"""Measure the PR-AUC of the `fraud` command's models on accounts whose labels have no dates.

The result is the mean over repeats of scikit-learn's shuffled, stratified five-fold cross-validation, with the seeds
0, 1 and so on. If the directory has alerted_pairs.parquet (source, target), the accounts that such pairs connect share
a fold instead. A held-out fold's labels are hidden from every stage. The last line of the output is JSON.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from graphsage_dist.loaders.table import Columns, Table
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedKFold

from graphsage_dist import pipeline
from graphsage_dist.commands.graph_access import ingest_source
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.fraud.experiment import FraudExperiment
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

FOLD_COUNT = 5


def assign_folds(account_count: int, labeled_indices: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Return each account's fold index. The accounts at `labeled_indices` are stratified by their `labels`."""
    folds = np.arange(account_count) % FOLD_COUNT
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed)
    for fold_index, (_, test_rows) in enumerate(splitter.split(labeled_indices, labels)):
        folds[labeled_indices[test_rows]] = fold_index
    return folds


def assign_grouped_folds(account_ids: pa.ChunkedArray, pairs: pa.Table, seed: int) -> np.ndarray:
    """Return a random fold index for each account, which is the same for accounts that `pairs` connect."""
    endpoints = [
        pc.index_in(pairs[name].cast(account_ids.type), account_ids).to_numpy() for name in ("source", "target")
    ]
    adjacency = coo_array((np.ones(len(pairs)), endpoints), shape=(len(account_ids), len(account_ids)))
    group_count, groups = connected_components(adjacency, directed=False)
    return np.random.default_rng(seed).integers(FOLD_COUNT, size=group_count)[groups]


def build_source(options: argparse.Namespace, directory: Path) -> Table:
    """Return the loader of the data set, after writing its labels and attributes to one file in `directory`."""
    text_ids = pyarrow.csv.ConvertOptions(column_types={"id": pa.string()})
    nodes = pyarrow.csv.read_csv(options.data / "labels.csv", convert_options=text_ids)
    if (options.data / "nodes.parquet").exists():
        attributes = pq.read_table(options.data / "nodes.parquet")
        rows = pc.index_in(nodes["id"], attributes["id"].cast(pa.string()))
        for name in sorted(set(attributes.schema.names) - set(nodes.schema.names)):
            nodes = nodes.append_column(name, attributes[name].take(rows))
    pq.write_table(nodes, directory / "nodes.parquet")
    columns = Columns(amount=None, timestamp=None) if options.links else Columns()
    path = options.data / "transactions.parquet"
    return Table(str(path), columns=columns, nodes=str(directory / "nodes.parquet"), labels=("label",))


def write_scores(experiment: FraudExperiment, path: str) -> None:
    """Write each test account's id and its held-out score from the selected model."""
    test_rows = np.flatnonzero(experiment.examples.test_mask)
    ids = experiment.build_example_table(test_rows).select(["id"])
    pq.write_table(ids.append_column("score", [experiment.scores[test_rows]]), path)


def run_benchmark(options: argparse.Namespace, workspace: Path) -> dict[str, Any]:
    """Return each model's mean PR-AUC over the repeats."""
    pairs_path = options.data / "alerted_pairs.parquet"
    source = build_source(options, workspace)
    config = compose_settings(
        [
            f"workspace={workspace}",
            f"fraud.folds={'rings' if pairs_path.exists() else 'random'}",
            "features.attributes=[*]",
            *options.overrides,
        ]
    ).config
    with ingest_source(config, Workspace.from_config(config), source, ["ingest"]):
        pipeline.snapshot(config)
    snapshot = pipeline.open_snapshot(config)
    [node_type] = snapshot.schema.node_types
    account_ids = snapshot.read_nodes(node_type)["id"]
    labeled_accounts = source.attributes()
    labeled_accounts = labeled_accounts.filter(pc.is_in(labeled_accounts["id"], account_ids))
    labeled_indices = pc.index_in(labeled_accounts["id"], account_ids).to_numpy()
    labels = labeled_accounts["label"].to_numpy()

    results = []
    for seed in range(options.repeats):
        if pairs_path.exists():
            folds = assign_grouped_folds(account_ids, pq.read_table(pairs_path), seed)
        else:
            folds = assign_folds(len(account_ids), labeled_indices, labels, seed)
        experiment = FraudExperiment(snapshot, config.fraud, RunSettings.from_config(config), folds)
        result = experiment.run(
            Path(config.workspace, "fraud", experiment.name), Workspace.from_config(config), config.graph
        )
        results.append(result)
        if options.save and seed == 0:
            write_scores(experiment, options.save)
    pr_auc_by_model = {
        name: float(np.mean([result["models"][name]["pr_auc"] for result in results]))
        for name in experiment.model_names
    }
    return {
        "pr_auc": float(np.mean([result["selected"]["pr_auc"] for result in results])),
        "selected": [result["validation"]["selected_by_split"] for result in results],
        "models": pr_auc_by_model,
        "calibration": results[0]["calibration_report"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark accounts", description=__doc__)
    parser.add_argument(
        "--data",
        required=True,
        type=Path,
        help="Read transactions.parquet and labels.csv (id, label) and any nodes.parquet from this directory.",
    )
    parser.add_argument("--links", action="store_true", help="Ignore the amounts and timestamps.")
    parser.add_argument("--save", help="Write each account's id and first held-out score to this Parquet file.")
    parser.add_argument("--repeats", type=int, default=2, help="Repeat the cross-validation this many times.")
    parser.add_argument("overrides", nargs="*", help="Apply these KEY=VALUE settings, as for graphsage-dist.")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("graphsage_dist").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as workspace:
        print(json.dumps(run_benchmark(options, Path(workspace))))


if __name__ == "__main__":
    main()
