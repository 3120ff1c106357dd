"""Measure the seconds, CPU seconds and peak resident memory of the `fraud` command on generated data.

The benchmark uses a new workspace. Neo4j is running and the snapshot exists before the command starts. CPU seconds and
memory are those of the command's process, without Neo4j. The last line of the output is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from benchmark_interfaces import EXECUTABLE, run_in_subprocess
from benchmark_shapes import write_dataset

DEFAULT_ROW_COUNTS = {"payments": 2_000_000, "dense": 4_000_000}
INGEST_OVERRIDES = {"payments": [], "dense": ["data.columns.amount=null", "data.columns.timestamp=null"]}
COLUMN_OVERRIDES = {"payments": [], "dense": ["fraud.label=is_fraud", "features.attributes=[x*]"]}
FRAUD_OVERRIDES = {"payments": ["fraud.delay_days=7", "train.max_steps=100", "fraud.max_steps=100"], "dense": []}
KIB_PER_GIB = 2**20

# The shape `dense`.
NODES_PER_LINK = 46_000 / 4_000_000
ATTRIBUTE_COUNT = 32
RELATIONSHIP_PROBABILITIES = {"SHARES_DEVICE": 0.015, "SHARES_ADDRESS": 0.15, "SHARES_EMPLOYER": 0.835}
FRAUD_PROBABILITY = 0.15
FRAUD_ATTRIBUTE_MEAN = 0.15  # in standard deviations, and 0 for other accounts
FRAUD_LINK_PROBABILITY = 0.05  # that a fraud's link is redirected to another fraud


def write_dense_dataset(link_count: int, seed: int) -> None:
    """Write undated links to payments.parquet, and labelled accounts to nodes.parquet, in the working directory."""
    rng = np.random.default_rng(seed)
    node_count = round(link_count * NODES_PER_LINK)
    node_ids = pa.array([f"n{index}" for index in range(node_count)])
    is_fraud = rng.random(node_count) < FRAUD_PROBABILITY
    attributes = {f"x{index}": rng.normal(FRAUD_ATTRIBUTE_MEAN * is_fraud).round(3) for index in range(ATTRIBUTE_COUNT)}
    pq.write_table(pa.table({"id": node_ids, "is_fraud": is_fraud, **attributes}), "nodes.parquet")

    source, target = rng.integers(node_count, size=(2, link_count))
    is_redirected = is_fraud[source] & (rng.random(link_count) < FRAUD_LINK_PROBABILITY)
    target[is_redirected] = rng.choice(np.flatnonzero(is_fraud), is_redirected.sum())
    names, probabilities = zip(*RELATIONSHIP_PROBABILITIES.items(), strict=True)
    relationships = pa.array(names).take(rng.choice(len(names), link_count, p=probabilities))
    links = {"source": node_ids.take(source), "target": node_ids.take(target), "relationship": relationships}
    pq.write_table(pa.table(links), "payments.parquet")


def measure_command(arguments: list[str]) -> dict[str, float]:
    """Run a command as a user does, and return its resource usage. Exit if it fails."""
    start_time = time.perf_counter()
    with subprocess.Popen([EXECUTABLE, *arguments], stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{arguments[0]}` failed with exit code {os.waitstatus_to_exitcode(status)}.")
    return {
        "seconds": round(time.perf_counter() - start_time, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_resident_gib": round(usage.ru_maxrss / KIB_PER_GIB, 2),
    }


def run_benchmark(options: argparse.Namespace) -> dict[str, float]:
    """Write the data to the working directory, load it, and return the measurements of `fraud`."""
    row_count = options.rows or DEFAULT_ROW_COUNTS[options.shape]
    if options.shape == "dense":
        write_dense_dataset(row_count, options.seed)
    else:
        write_dataset(Path(), "plain", row_count, options.seed)
    column_overrides = COLUMN_OVERRIDES[options.shape]
    run_in_subprocess(
        ["ingest", "data.path=payments.parquet", "data.nodes=nodes.parquet", *INGEST_OVERRIDES[options.shape]]
    )
    run_in_subprocess(["db", "start"])
    try:
        run_in_subprocess(["snapshot", *column_overrides])
        return measure_command(["fraud", *column_overrides, *FRAUD_OVERRIDES[options.shape], *options.overrides])
    finally:
        run_in_subprocess(["db", "stop"])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark fraud", description=__doc__)
    parser.add_argument(
        "--shape",
        choices=DEFAULT_ROW_COUNTS,
        default="payments",
        help="`payments` has 2M labelled payments, and trains for 100 steps. "
        "`dense` has 4M undated links among 46,000 labelled accounts with 32 attributes.",
    )
    parser.add_argument("--rows", type=int, help="Generate this many payments or links instead.")
    parser.add_argument("--seed", type=int, default=11, help="Generate the data from this random seed.")
    parser.add_argument("overrides", nargs="*", help="Give `fraud` these settings, such as fraud.model=gnn.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        print(json.dumps(run_benchmark(options)))


if __name__ == "__main__":
    main()
