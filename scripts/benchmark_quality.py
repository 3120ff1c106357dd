"""Measure embedding quality on a directory with transactions.parquet and labels.csv (id, label).

The labels are never an input to the embeddings.

links       Embed the first 80% of the transactions, and rank the pairs of known nodes that first transact later.
new-nodes   Train on the first 60%, and do the same for the pairs with a node that training never saw.
categories  Embed everything, and predict each merchant's label from its ten nearest neighbors.
communities Embed everything, and find the fraction of a node's ten nearest neighbors that have its label.
fraud       Embed everything, and cross-validate boosted trees on account aggregates plus the embeddings.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

from graphsage_dist import pipeline
from graphsage_dist.config.compose import compose_settings

HISTORY_FRACTION = 0.8
NEW_NODES_TRAINING_FRACTION = 0.6
NEGATIVES_PER_POSITIVE = 5
MIN_PAYER_COUNT = 3
MAX_CATEGORY_COUNT = 20
NEIGHBOR_COUNT = 10
SAMPLED_NODE_COUNT = 2000
FOLD_COUNT = 5


def read_labels(data_directory: Path) -> pd.Series:
    """Return the labels in labels.csv, indexed by node id."""
    return pd.read_csv(data_directory / "labels.csv", dtype={"id": str}, keep_default_na=False).set_index("id").label


def read_unit_embeddings(path: Path) -> pd.DataFrame:
    """Return the embeddings in a Parquet file, scaled to unit length, as rows indexed by node id."""
    table = pd.read_parquet(path)
    vectors = np.stack(table.embedding)
    return pd.DataFrame(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30), table.id)


def select_earliest(transactions: pd.DataFrame, fraction: float) -> pd.DataFrame:
    """Return the transactions before the `fraction` quantile of the timestamps."""
    return transactions[transactions.timestamp < transactions.timestamp.quantile(fraction)]


def get_node_ids(transactions: pd.DataFrame) -> set[str]:
    """Return the ids of all sources and targets."""
    return set(pd.concat([transactions.source, transactions.target]).unique())


def get_pairs(transactions: pd.DataFrame) -> pd.MultiIndex:
    """Return the (source, target) pair of each row."""
    return pd.MultiIndex.from_frame(transactions[["source", "target"]])


def score_links(
    transactions: pd.DataFrame, embeddings: pd.DataFrame, training_transactions: pd.DataFrame | None
) -> dict[str, float]:
    """Return the AUC of cosine similarity on the pairs of known nodes that first transact after the history.

    A negative keeps a positive's source. Its target is sampled from the positives' targets for `auc`, and from all
    distinct targets for `auc_uniform`. With `training_transactions`, a positive must have a node that those lack.
    """
    history = select_earliest(transactions, HISTORY_FRACTION)
    positives = get_pairs(transactions).unique().difference(get_pairs(history)).to_frame(index=False)
    positives = positives[positives.isin(get_node_ids(history)).all(axis=1)]
    if training_transactions is not None:
        positives = positives[~positives.isin(get_node_ids(training_transactions)).all(axis=1)]
    rng = np.random.default_rng(0)
    metrics = {}
    for name, candidates in (("auc", positives.target.to_numpy()), ("auc_uniform", np.unique(history.target))):
        sources = np.tile(positives.source, NEGATIVES_PER_POSITIVE)
        negatives = pd.DataFrame({"source": sources, "target": rng.choice(candidates, len(sources))})
        is_real_pair = get_pairs(negatives).isin(get_pairs(transactions))
        negatives = negatives[~is_real_pair & (negatives.source != negatives.target)]
        pairs = pd.concat([positives, negatives])
        cosines = np.einsum("ij,ij->i", embeddings.loc[pairs.source], embeddings.loc[pairs.target])
        metrics[name] = roc_auc_score(np.arange(len(pairs)) < len(positives), cosines)
    return metrics


def score_categories(transactions: pd.DataFrame, embeddings: pd.DataFrame, labels: pd.Series) -> dict[str, float]:
    """Return the accuracy of a nearest-neighbor vote, among merchants with enough payers in the largest categories."""
    payer_counts = transactions.drop_duplicates(["source", "target"]).target.value_counts()
    labels = labels[labels.index.isin(payer_counts.index[payer_counts >= MIN_PAYER_COUNT])]
    labels = labels[labels.isin(labels.value_counts().head(MAX_CATEGORY_COUNT).index)]
    category_indices, categories = labels.factorize()
    neighbors = kneighbors_graph(embeddings.loc[labels.index], NEIGHBOR_COUNT, metric="cosine")
    votes = neighbors @ np.eye(len(categories))[category_indices]
    return {"accuracy": np.mean(votes.argmax(axis=1) == category_indices)}


def score_communities(embeddings: pd.DataFrame, labels: pd.Series) -> dict[str, float]:
    """Return the fraction of the nearest labeled neighbors that share a node's label, over a sample of nodes."""
    labels = labels[labels.index.isin(embeddings.index)]
    vectors = embeddings.loc[labels.index].to_numpy()
    communities = labels.to_numpy()
    rows = np.random.default_rng(0).permutation(len(labels))[:SAMPLED_NODE_COUNT]
    search = NearestNeighbors(n_neighbors=1 + NEIGHBOR_COUNT, algorithm="brute").fit(vectors)
    neighbor_rows = search.kneighbors(vectors[rows], return_distance=False)[:, 1:]  # the first is the node itself
    return {"precision_at_10": np.mean(communities[neighbor_rows] == communities[rows, None])}


def score_fraud(transactions: pd.DataFrame, embeddings: pd.DataFrame, labels: pd.Series) -> dict[str, float]:
    """Return the cross-validated average precision of boosted trees on account aggregates and the embeddings.

    The folds are random, so the result ranks embeddings but does not estimate accuracy in production.
    """
    aggregates = []
    for account_column, counterparty_column in (("source", "target"), ("target", "source")):
        accounts = transactions.groupby(account_column)
        amount_statistics = accounts.amount.agg(["sum", "mean", "std", "min", "max"])
        active_days = (accounts.timestamp.max() - accounts.timestamp.min()) / pd.Timedelta(days=1)
        aggregates += [accounts.size(), accounts[counterparty_column].nunique(), amount_statistics, active_days]
    labels = labels[labels.index.isin(embeddings.index)]
    x = pd.concat([*aggregates, embeddings], axis=1).loc[labels.index].fillna(0).to_numpy()
    classifier = LGBMClassifier(n_estimators=200, learning_rate=0.05, colsample_bytree=0.5, verbose=-1)
    average_precisions = []
    for seed in (0, 1):
        folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed)
        probabilities = cross_val_predict(classifier, x, labels, cv=folds, method="predict_proba")[:, 1]
        average_precisions.append(average_precision_score(labels, probabilities))
    return {"pr_auc": np.mean(average_precisions, dtype=float)}


def generate_embedding_files(
    transactions: pd.DataFrame, training_transactions: pd.DataFrame | None, options: argparse.Namespace
) -> Iterator[Path]:
    """Yield a temporary file of embeddings for each seed, or the one file that the command in --peer writes.

    With `training_transactions`, the models train only on that period, and then embed all of `transactions`.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        input_path = directory / "rows.parquet"
        transactions.to_parquet(input_path, index=False)
        if options.peer:
            output_path = directory / "out.parquet"
            subprocess.run([*shlex.split(options.peer), input_path, output_path], check=True)
            yield output_path
            return
        settings = compose_settings(
            [f"workspace={directory / 'workspace'}", f"data.path={input_path}", *options.overrides]
        )
        config = settings.config
        pipeline.ingest(config, settings.source)
        training_end = None
        if training_transactions is not None:
            training_end = (training_transactions.timestamp.max() + pd.Timedelta(seconds=1)).isoformat()
        pipeline.snapshot(replace(config, snapshot=replace(config.snapshot, end=training_end)))
        run_names = [pipeline.train(replace(config, seed=seed))["run"] for seed in range(options.seeds)]
        if training_end:
            pipeline.snapshot(config)
        for run_name in run_names:
            yield Path(pipeline.embed(replace(config, run=run_name))["embeddings"])


def run_benchmark(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return the mean, minimum and maximum over the seeds of each metric of `options.task`."""
    transactions = pd.read_parquet(options.data / "transactions.parquet")
    is_link_task = options.task in ("links", "new-nodes")
    embedded_transactions = select_earliest(transactions, HISTORY_FRACTION) if is_link_task else transactions
    training_transactions = None
    if options.task == "new-nodes":
        training_transactions = select_earliest(transactions, NEW_NODES_TRAINING_FRACTION)
    results = []
    for path in generate_embedding_files(embedded_transactions, training_transactions, options):
        embeddings = read_unit_embeddings(path)
        if is_link_task:
            metrics = score_links(transactions, embeddings, training_transactions)
        elif options.task == "categories":
            metrics = score_categories(transactions, embeddings, read_labels(options.data))
        elif options.task == "communities":
            metrics = score_communities(embeddings, read_labels(options.data))
        else:
            metrics = score_fraud(transactions, embeddings, read_labels(options.data))
        print(json.dumps(metrics), file=sys.stderr)
        results.append(metrics)
    return pd.DataFrame(results).agg(["mean", "min", "max"]).round(4).to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/benchmark quality", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "task", choices=["links", "new-nodes", "categories", "communities", "fraud"], help="Evaluate this task."
    )
    parser.add_argument("overrides", nargs="*", help="Apply these KEY=VALUE settings, as for graphsage-dist.")
    parser.add_argument("--data", type=Path, required=True, help="Read the data from this directory.")
    parser.add_argument("--seeds", type=int, default=3, help="Train this many models, each with another seed.")
    parser.add_argument(
        "--peer",
        help="Evaluate this command instead of graphsage-dist. It receives the paths of two Parquet files: the "
        "transactions to read, and the embeddings (id, embedding) to write.",
    )
    print(json.dumps(run_benchmark(parser.parse_intermixed_args())))


if __name__ == "__main__":
    main()
