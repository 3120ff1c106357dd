"""Measure the default model on a typed snapshot: training speed, and the time from the snapshot to embeddings.parquet.

The benchmark needs neither Hydra nor Neo4j, and needs Ray only with --partitions.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from graphsage_dist.loaders.synthetic import SyntheticBank

from graphsage_dist import pipeline
from graphsage_dist.config import ClusterConfig, Config, FeaturesConfig, TrainConfig
from graphsage_dist.features.node_features import build_raw_features
from graphsage_dist.graph.relations import get_forward_relation_index
from graphsage_dist.graph.schema import ALL_PAIRS
from graphsage_dist.graph.snapshot import Snapshot, Transactions
from graphsage_dist.graph.view import SnapshotView, build_training_view
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.ingest.statistics import SourceStatistics
from graphsage_dist.utils.files import update_symlink
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.run import RunFile

BYTES_PER_MB = 1e6


def write_bank_snapshot(snapshots_directory: Path, node_count: int) -> Snapshot:
    """Write a snapshot of the synthetic bank directly from its generator, without Neo4j."""
    # The node indices of the first batch's sources, then those of its targets, then the second batch's, and so on.
    endpoint_chunks: list[np.ndarray] = []
    statistics = SourceStatistics(endpoint_chunks.append)
    amounts, times_ms = [], []
    for batch, _ in SyntheticBank(node_count).transactions():
        statistics.add_batch(batch, 0)
        amounts.append(batch["amount"].to_numpy())
        times_ms.append(batch["timestamp"].cast(pa.int64()).to_numpy() // 1000)
    nodes = statistics.get_nodes().select(["id", "type"])

    batch_ends = np.cumsum([2 * len(amount) for amount in amounts])
    batch_endpoints = np.split(np.concatenate(endpoint_chunks), batch_ends[:-1])
    chunks = []
    for endpoints, amount, time_ms in zip(batch_endpoints, amounts, times_ms, strict=True):
        source, target = endpoints.reshape(2, -1)
        chunks.append(("PAID", Transactions(source, target, amount, time_ms)))
    return write_snapshot(snapshots_directory, GraphData(nodes, lambda: chunks))


def export_graph(view: SnapshotView, features: FeaturesConfig, path: Path) -> None:
    """Write the positional encodings and the edges of `view` to an .npz file that peers/pyg_typed.py reads."""
    encodings = build_raw_features(view, features)[1]
    arrays: dict[str, Any] = {f"x-n{node_type_index}": x for node_type_index, x in enumerate(encodings)}
    for edge_type_index, (source_type_index, target_type_index) in enumerate(view.schema.endpoint_types):
        name = f"n{source_type_index}-e{edge_type_index}-n{target_type_index}"
        arrays[name] = view.topology.get_pairs(ALL_PAIRS, get_forward_relation_index(edge_type_index))
    np.savez(path, **arrays)


def summarize_partitions(view: SnapshotView, metrics: dict[str, Any], partition_count: int) -> dict[str, Any]:
    """Return the waiting time, network traffic and shard memory of a partitioned run with these `metrics`."""
    sampling = metrics["sampling"]
    feature_directory = max(view.directory.glob("rows-*"), key=lambda path: path.stat().st_mtime)
    graph_bytes = view.topology.size_bytes + sum(path.stat().st_size for path in feature_directory.iterdir())
    return {
        "waiting_share": round(sampling["waited_seconds"] / metrics["seconds"], 3),
        "moved_mb_a_batch": round(sampling["moved_bytes"] / sampling["batches"] / BYTES_PER_MB, 2),
        "cached_mb_a_batch": round(sampling["cached_bytes"] / sampling["batches"] / BYTES_PER_MB, 2),
        "graph_mb_a_shard": round(graph_bytes / partition_count / BYTES_PER_MB),
        "actor_mb": round(max(shard["held_bytes"] for shard in sampling["shards"]) / BYTES_PER_MB),
        "idle_actor_mb": round(max(shard["idle_bytes"] for shard in sampling["shards"]) / BYTES_PER_MB),
    }


def run_benchmark(options: argparse.Namespace, workspace: Path) -> dict[str, Any]:
    """Train and embed in `workspace`, and return the measurements. With --export, only write the graph."""
    train = TrainConfig(max_steps=options.steps, patience=options.steps, compile=options.compile)
    config = Config(str(workspace), train=train, cluster=ClusterConfig(partitions=options.partitions))
    latest_link = options.snapshots / "latest"
    if not latest_link.exists():
        update_symlink(latest_link, write_bank_snapshot(options.snapshots, options.nodes).directory)
    (workspace / "snapshots").symlink_to(options.snapshots.resolve())
    view = build_training_view(Snapshot(latest_link), train.validation_share)
    if options.export:
        export_graph(view, config.features, options.export)
        return {}

    run_name = pipeline.train(config)["run"]
    metrics = read_json(workspace / "runs" / run_name / RunFile.METRICS)
    start_time = time.perf_counter()
    pipeline.embed(config)
    result = {
        "device": metrics["device"],
        "edges_per_second": round(metrics["steps"] * train.batch_size / metrics["seconds"]),  # includes validation
        "auc": round(metrics["auc"], 4),
        "embed_seconds": round(time.perf_counter() - start_time, 2),
    }
    if options.partitions > 1:
        result |= summarize_partitions(view, metrics, options.partitions)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark bank", description=__doc__)
    parser.add_argument(
        "snapshots",
        type=Path,
        help="Use the latest snapshot in this directory. If there is none, write one of the synthetic bank there.",
    )
    parser.add_argument("--nodes", type=int, default=1_000_000, help="Give the synthetic bank this many nodes.")
    parser.add_argument("--steps", type=int, default=500, help="Train for this many steps.")
    parser.add_argument("--partitions", type=int, default=1, help="Partition the graph among this many Ray actors.")
    parser.add_argument("--compile", action="store_true", help="Train with train.compile=true.")
    parser.add_argument("--export", type=Path, help="Only write the training graph to this .npz file, for PyG.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as workspace:
        print(json.dumps(run_benchmark(options, Path(workspace))))


if __name__ == "__main__":
    main()
