"""Time every command in seconds, and every HTTP route and documented Cypher query in milliseconds.

The benchmark uses a new workspace. Neo4j keeps running from `db start` until just before the last command. The last
line of the output is JSON.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, redirect_stdout
from functools import partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq
import requests
from benchmark_shapes import add_dataset_options, write_dataset

from graphsage_dist import cli, pipeline
from graphsage_dist.config import Config

EXECUTABLE = str(Path(sys.executable).with_name("graphsage-dist"))
STDIN_QUERY = "MATCH (n:Entity {id: 'n0'}) RETURN n.type"  # for the `cypher` command
# Command lines by their key in the result. The Cypher queries and HTTP routes are timed between the two groups.
INITIAL_COMMANDS = {
    "inspect": "inspect data.path=payments.parquet",
    "ingest": "ingest data.path=payments.parquet data.nodes=nodes.parquet",
    **{name: name for name in ("db start", "doctor", "snapshot", "train", "embed", "publish", "report")},
    "similar": "similar id=n0",
    "brands": "brands id=n0",
    "analogy": "analogy names=[n0,n3,n6]",
    "direction": "direction pairs=[[n0,n3],[n6,n9]]",
    "cypher": "cypher",
    "loads": "loads",
    "export": "export export.to=gnn export.labelled=core-PAID->merchant",
    "fraud": "fraud fraud.delay_days=7",
}
FINAL_COMMANDS = {
    "sweep": "train -m train=quick train.lr=1e-3,3e-3",
    "repeat": "repeat",
    "deeptrax": "train model=deeptrax",
    "refresh": "refresh data.path=week-1.parquet refresh.force=true",
    "backfill": "backfill refresh.start=2024-11-01 refresh.end=2025-01-01 refresh.window=6m train=quick",
    "drift": "drift",
    "drift of a node": "drift id=n0",
    "unload": "unload data.path=week-1.parquet",
    "db stop": "db stop",
    "cypher, starting Neo4j": "cypher",
}
CLIENT_COUNT = 8
REQUEST_COUNT = 100
EXPLAIN_REQUEST_COUNT = 9


def time_call(function: Callable[[], Any]) -> float:
    """Return the seconds that one call takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def run_in_subprocess(arguments: list[str]) -> None:
    """Run a command as a user does, including the interpreter's startup."""
    subprocess.run([EXECUTABLE, *arguments], input=STDIN_QUERY, text=True, stdout=subprocess.DEVNULL, check=True)


def run_in_process(arguments: list[str]) -> None:
    """Run a command in this process, where the modules that earlier commands needed are already imported."""
    with patch("sys.stdin", TextIOWrapper(BytesIO(STDIN_QUERY.encode()))), redirect_stdout(TextIOWrapper(BytesIO())):
        cli.execute_command_line(arguments)


def time_commands(
    commands: dict[str, str], overrides: list[str], run_command: Callable[[list[str]], None]
) -> dict[str, float]:
    """Run the commands in order, each with `overrides`, and return the seconds of each."""
    seconds_by_name = {}
    for name, command_line in commands.items():
        seconds = time_call(partial(run_command, command_line.split() + overrides))
        seconds_by_name[name] = round(seconds, 2)
        print(f"== {name}: {seconds:.1f} s", file=sys.stderr)
    return seconds_by_name


def time_documented_queries() -> dict[str, float]:
    """Return the milliseconds of each query in docs/cypher.md: the median of three, each with a new connection."""
    [(account_id,)] = pipeline.cypher(Config(), "MATCH (n:core) RETURN n.id LIMIT 1").rows
    parameters: dict[str, Any] = {
        "other": "n0",
        "names": ["brand0", "brand1", "brand2"],
        "pairs": [["brand0", "brand1"]],
    }
    parameters |= {"since": "2000-01-01", "until": "2100-01-01", "ids": [account_id], "min_score": 0.5}
    page = (Path(__file__).parents[1] / "docs/cypher.md").read_text()
    milliseconds = {}
    for title, query in re.findall(r"### ([^\n]+)\n.*?```cypher\n(.*?)```", page, re.DOTALL):
        node_id = "brand0" if "brand" in query else account_id
        run_query = partial(pipeline.cypher, Config(), query, parameters | {"id": node_id})
        milliseconds[title] = round(1000 * median(time_call(run_query) for _ in range(3)), 1)
    return milliseconds


@contextmanager
def run_server() -> Iterator[str]:
    """Run `serve` on a free port, and yield the URL that it logs."""
    with subprocess.Popen([EXECUTABLE, "serve", "serve.port=0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"http://[\d.:]+", line) for line in server.stderr or ())
            yield next(match[0] for match in matches if match)
        finally:
            server.terminate()


def time_routes() -> dict[str, float]:
    """Return the milliseconds of the server's startup, and each route's median and maximum.

    The requests name payments of the week after the snapshot, or senders in the snapshot.
    """
    payments = pq.read_table("week-1.parquet").drop_columns("is_fraud")[:REQUEST_COUNT].to_pylist()
    payment_bodies = [{"payment": payment | {"timestamp": payment["timestamp"].isoformat()}} for payment in payments]
    sender_ids = pq.read_table("payments.parquet")["source"][:REQUEST_COUNT].to_pylist()
    node_bodies = [{"id": sender_id} for sender_id in sender_ids]
    bodies_by_route = {
        "embedding": node_bodies,
        "similar": node_bodies,
        "score": payment_bodies,
        "explain": payment_bodies[:EXPLAIN_REQUEST_COUNT],
    }
    start_time = time.perf_counter()
    session = requests.Session()

    def time_request(route: str, body: Any) -> float:
        return time_call(lambda: session.post(f"{url}/{route}", json=body).raise_for_status())

    with run_server() as url:
        milliseconds: dict[str, float] = {"start": round(1000 * (time.perf_counter() - start_time))}
        for route, bodies in bodies_by_route.items():
            time_request(route, bodies[0])  # a warm-up, which is not counted
            durations = [time_request(route, body) for body in bodies]
            milliseconds[route] = round(1000 * median(durations), 1)
            milliseconds[f"{route}, most"] = round(1000 * max(durations), 1)
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            durations = list(pool.map(partial(time_request, "score"), payment_bodies))
        milliseconds[f"score, {CLIENT_COUNT} clients"] = round(1000 * median(durations), 1)
    return milliseconds


def run_benchmark(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Write the data to the working directory, and return the timings of all interfaces on it."""
    write_dataset(Path(), options.shape, options.payments, options.seed)
    overrides = list(options.overrides)
    if options.shape == "wide":
        overrides.append("features.attributes=[x*]")
    run_command = run_in_process if options.python else run_in_subprocess
    try:
        timings = {
            "seconds": time_commands(INITIAL_COMMANDS, overrides, run_command),
            "cypher_ms": time_documented_queries(),
            "http_ms": time_routes(),
        }
        print("==", timings, file=sys.stderr)
        timings["seconds"] |= time_commands(FINAL_COMMANDS, overrides, run_command)
    finally:
        pipeline.stop_database(Config())
    return timings


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark interfaces", description=__doc__)
    add_dataset_options(parser)
    parser.add_argument("--python", action="store_true", help="Run all commands in this Python process.")
    parser.add_argument("overrides", nargs="*", help="Give every command these settings, such as train.max_steps=100.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        print(json.dumps(run_benchmark(options)))


if __name__ == "__main__":
    main()
