"""Time the commands that write to and read from Neo4j, on a file of payments.

The server is already running, except for `first_load`. `append` loads the file's first tenth again with later dates,
and `next_snapshot` follows it. `recall` is the vector index's recall at 10, when it is queried for 100 candidates.
With --peer, the benchmark times that alternative instead, on a server with the same settings.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.workspace.run import RunFile

EXECUTABLE = str(Path(sys.executable).with_name("graphsage-dist"))
PEER_SCRIPTS_DIRECTORY = Path(__file__).with_name("peers")
NEAREST_QUERY = """MATCH (a:Entity {id: $id, type: $type})
CALL db.index.vector.queryNodes('embedding', 100, a.embedding) YIELD node WHERE node <> a RETURN node.id LIMIT 10"""
RECALL_SAMPLE_SIZE = 200
APPEND_TIME_OFFSET = timedelta(days=800)


def time_command(workspace: Path, *arguments: str) -> float:
    """Run a graphsage-dist command in a new process, and return its seconds."""
    start_time = time.perf_counter()
    subprocess.run([EXECUTABLE, *arguments, f"workspace={workspace}"], check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - start_time, 1)


@contextmanager
def run_database(workspace: Path) -> Iterator[dict[str, str]]:
    """Keep the workspace's Neo4j running, and yield its connection details."""
    try:
        yield pipeline.start_database(Config(str(workspace)))
    finally:
        pipeline.stop_database(Config(str(workspace)))


def measure_index_recall(workspace: Path) -> float:
    """Return the fraction of random nodes' exact ten nearest neighbors that the vector index also returns."""
    embeddings = Embeddings.read(workspace / "live" / RunFile.EMBEDDINGS)
    hits = []
    for row in np.random.default_rng(0).integers(len(embeddings.nodes), size=RECALL_SAMPLE_SIZE):
        [node] = embeddings.nodes.slice(row, 1).to_pylist()
        index_rows = pipeline.cypher(Config(str(workspace)), NEAREST_QUERY, node).rows
        hits += [[neighbor.id] in index_rows for neighbor in embeddings.find_nearest(row, 10)]
    return round(float(np.mean(hits)), 3)


def run_benchmark(payments_path: Path, workspace: Path) -> dict[str, float]:
    """Return the seconds of each command, and the vector index's recall."""
    metrics = {"first_load": time_command(workspace, "ingest", f"data.path={payments_path}")}
    payments = pq.read_table(payments_path)
    first_tenth = payments[: len(payments) // 10]
    # The appended payments are dated after all others, because ingest skips duplicates of stored payments.
    later_times = pc.add(first_tenth["timestamp"], pa.scalar(APPEND_TIME_OFFSET))
    append_path = workspace / "tenth.parquet"
    pq.write_table(first_tenth.drop_columns("timestamp").append_column("timestamp", later_times), append_path)
    with run_database(workspace):
        for stage in ("snapshot", "train", "embed", "publish"):
            metrics[stage] = time_command(workspace, stage)
        metrics["recall"] = measure_index_recall(workspace)
        metrics["append"] = time_command(workspace, "ingest", f"data.path={append_path}")
        metrics["next_snapshot"] = time_command(workspace, "snapshot")
    return metrics


def run_driver_peer(payments_path: Path, workspace: Path, peers_directory: Path) -> None:
    """Run peers/driver.py, which prints its own result, against an empty database."""
    with run_database(workspace) as connection:
        program = [peers_directory / "driver/bin/python", PEER_SCRIPTS_DIRECTORY / "driver.py"]
        subprocess.run([*program, connection["uri"], connection["password_file"], payments_path], check=True)


def run_gds_peer(payments_path: Path, workspace: Path, peers_directory: Path) -> None:
    """Load the payments, and run peers/gds.py, which prints its own result."""
    time_command(workspace, "ingest", f"data.path={payments_path}")
    jars_directory = peers_directory / "neo4j"
    subprocess.run([sys.executable, PEER_SCRIPTS_DIRECTORY / "gds.py", jars_directory, workspace], check=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark neo4j", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Load this Parquet file, in the default columns.")
    parser.add_argument("--peer", choices=["driver", "gds"], help="Time the Neo4j driver or Graph Data Science.")
    parser.add_argument("--peers", type=Path, help="Use the peers that scripts/peers/install put in this directory.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory)
        if options.peer == "driver":
            run_driver_peer(options.data, workspace, options.peers)
        elif options.peer == "gds":
            run_gds_peer(options.data, workspace, options.peers)
        else:
            print(json.dumps(run_benchmark(options.data, workspace)))


if __name__ == "__main__":
    main()
