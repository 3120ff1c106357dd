"""Measure the latency of `serve` beside a plain one-hop Cypher query, and the throughput of /score.

The workspace needs a fraud study, and its Neo4j must be running. The requests name the accounts of random payments, and
one in fifty names one of the accounts with the most payments. For a study of payments, they repeat random payments just
after the snapshot. Throughput is measured for one client, for lists of 100 and for eight clients, with and without
reading Neo4j. The last line of the output is JSON.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
import psutil

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.database.connection import open_database, quote_identifier
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace

EXECUTABLE = str(Path(sys.executable).with_name("graphsage-dist"))
WARM_UP_REQUESTS = 200
REQUESTS_PER_HUB = 50
LIST_LENGTH = 100
CLIENT_COUNT = 8
PERCENTILES = (50, 90, 99)


def sample_node_ids(snapshot: Snapshot, node_type: str, request_count: int) -> list[str]:
    """Return the node ids of the warm-up requests, followed by those of `request_count` timed requests."""
    endpoint_chunks = []
    for edge_type in snapshot.schema.edge_types:
        if edge_type.source == node_type:
            endpoint_chunks.append(snapshot.get_transactions(edge_type).source)
        if edge_type.target == node_type:
            endpoint_chunks.append(snapshot.get_transactions(edge_type).target)
    endpoints = np.concatenate(endpoint_chunks)
    hubs = np.argsort(-np.bincount(endpoints))[: request_count // REQUESTS_PER_HUB]
    rng = np.random.default_rng(0)
    warm_up_nodes = rng.choice(endpoints, WARM_UP_REQUESTS)
    timed_nodes = rng.permutation(np.r_[hubs, rng.choice(endpoints, request_count - len(hubs))])
    return snapshot.read_nodes(node_type, ["id"])["id"].take(np.r_[warm_up_nodes, timed_nodes]).to_pylist()


def sample_payments(snapshot: Snapshot, column_names: list[str], request_count: int) -> list[dict[str, Any]]:
    """Return the `payment` of the warm-up requests and of `request_count` timed ones, of the most common edge type."""
    edge_type = max(
        snapshot.schema.edge_types, key=lambda edge_type: (snapshot.get_transactions(edge_type).time != NO_TIME).sum()
    )
    transactions = snapshot.get_transactions(edge_type)
    rng = np.random.default_rng(0)
    sample = transactions.take(
        rng.choice(np.flatnonzero(transactions.time != NO_TIME), WARM_UP_REQUESTS + request_count)
    )
    source_ids = snapshot.read_nodes(edge_type.source, ["id"])["id"].take(sample.source).to_pylist()
    target_ids = snapshot.read_nodes(edge_type.target, ["id"])["id"].take(sample.target).to_pylist()
    times = transactions.time.max() + rng.integers(1000, DAY_MILLISECONDS, len(source_ids))
    shared_fields = {
        "source_type": edge_type.source,
        "relationship": edge_type.relationship,
        "target_type": edge_type.target,
        "columns": dict.fromkeys(column_names),
    }
    return [
        shared_fields | {"source": source, "target": target, "amount": amount, "timestamp": format_iso_timestamp(time)}
        for source, target, amount, time in zip(source_ids, target_ids, sample.amount.tolist(), times, strict=True)
    ]


def encode_request(route: str, body: Any) -> bytes:
    """Return an HTTP request. It is encoded beforehand, so that the clients need little CPU time."""
    content = json.dumps(body).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    return f"POST /{route} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content


def send_requests(port: int, requests: Iterator[bytes]) -> list[float]:
    """Send `requests` one at a time on one connection, and return the seconds that each took. Exit if one fails."""
    durations = []
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in requests:
            start_time = time.perf_counter()
            connection.sendall(request)
            status_line, *header_lines = iter(lambda: stream.readline().strip(), b"")
            headers = dict(line.lower().split(b": ", 1) for line in header_lines)
            content = stream.read(int(headers[b"content-length"]))
            if b" 200 " not in status_line:
                sys.exit(f"The server answered {status_line.decode()}: {content.decode()}")
            durations.append(time.perf_counter() - start_time)
    return durations


def compute_percentiles(durations: list[float]) -> dict[str, float]:
    """Return the PERCENTILES, in milliseconds, of `durations` in seconds, without those of the warm-up requests."""
    values = 1000 * np.percentile(durations[WARM_UP_REQUESTS:], PERCENTILES)
    return {f"p{percent}_ms": round(value, 1) for percent, value in zip(PERCENTILES, values.tolist(), strict=True)}


def time_cypher_queries(config: Config, nodes: list[dict[str, str]]) -> list[float]:
    """Return the seconds that a one-hop query takes for each of `nodes`."""
    durations = []
    with open_database(config.neo4j, Workspace.from_config(config)) as database, database.open_session() as session:
        for node in nodes:
            pattern = f"(:{quote_identifier(node['type'])} {{id: $id}})-[r]-(m)"
            start_time = time.perf_counter()
            session.run(f"MATCH {pattern} RETURN m.id, r.amount, r.timestamp.epochMillis", id=node["id"]).values()
            durations.append(time.perf_counter() - start_time)
    return durations


def measure_throughput(server: psutil.Process, port: int, bodies: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Return the subjects that /score scores in a second, and in a CPU second of `server`, and their ratios."""
    single_requests = [encode_request("score", body) for body in bodies]
    list_requests = [encode_request("score", bodies[rows]) for rows in iter_chunk_slices(len(bodies), LIST_LENGTH)]
    send_requests(port, iter(list_requests))  # a warm-up
    modes = {
        "single": (single_requests, 1, 1),
        "lists": (list_requests, 1, 10),
        "concurrent": (single_requests, CLIENT_COUNT, 3),
    }
    results: dict[str, dict[str, float]] = {}
    for mode, (requests, client_count, repeat_count) in modes.items():
        shared_requests = iter(requests * repeat_count)
        start_time, start_cpu_time = time.perf_counter(), sum(server.cpu_times()[:2])
        with ThreadPoolExecutor(client_count) as pool:
            list(pool.map(send_requests, [port] * client_count, [shared_requests] * client_count))
        seconds, cpu_seconds = time.perf_counter() - start_time, sum(server.cpu_times()[:2]) - start_cpu_time
        subject_count = len(bodies) * repeat_count
        results[mode] = {
            "per_second": round(subject_count / seconds),
            "per_cpu_second": round(subject_count / cpu_seconds),
        }
        for ratio_name, rate_name in (("ratio", "per_second"), ("cpu_ratio", "per_cpu_second")):
            results[mode][ratio_name] = round(results[mode][rate_name] / results["single"][rate_name], 1)
    return results


def run_benchmark(config: Config, server: psutil.Process, port: int, request_count: int) -> dict[str, Any]:
    """Return the latency percentiles of the Cypher query, /score and /embedding, and the throughput of /score."""
    snapshot = pipeline.open_snapshot(config)
    with urlopen(f"http://127.0.0.1:{port}/health") as response:
        health = json.load(response)
    study = read_json(Workspace.from_config(config).fraud / health["study"] / "fraud.json")
    bodies: list[dict[str, Any]]
    if study["node_types"]:
        node_type = study["node_types"][0]
        nodes = [{"id": node_id, "type": node_type} for node_id in sample_node_ids(snapshot, node_type, request_count)]
        bodies = nodes
    else:
        payments = sample_payments(snapshot, study["settings"]["features"]["transactions"], request_count)
        nodes = [{"id": payment["source"], "type": payment["source_type"]} for payment in payments]
        bodies = [{"payment": payment} for payment in payments]

    durations = {"cypher": time_cypher_queries(config, nodes)}
    durations["score"] = send_requests(port, (encode_request("score", body) for body in bodies))
    if health["version"]:
        durations["embedding"] = send_requests(port, (encode_request("embedding", node) for node in nodes))
    timed_bodies = bodies[WARM_UP_REQUESTS:]
    return {name: compute_percentiles(seconds) for name, seconds in durations.items()} | {
        "with_neo4j": measure_throughput(server, port, timed_bodies),
        "with_payments": measure_throughput(server, port, [body | {"payments": []} for body in timed_bodies]),
    }


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark serve", description=__doc__)
    parser.add_argument("workspace", help="Serve this workspace.")
    parser.add_argument("--requests", type=int, default=1000, help="Time this many requests to each route.")
    options = parser.parse_args()
    command = [EXECUTABLE, "serve", f"workspace={options.workspace}", "serve.port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"http://.*:(\d+)", line) for line in server.stderr or ())
            port = next(int(match[1]) for match in matches if match)
            print(
                json.dumps(run_benchmark(Config(options.workspace), psutil.Process(server.pid), port, options.requests))
            )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
