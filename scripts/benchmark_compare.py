"""Run graphsage-dist and its peers alternately, and print the median of each measurement.

A peer is another library that does the same job. scripts/peers/install installs them.

training  INPUT is a graph's .npz file. Compare both training modes with DGL GraphBolt and PyG.
bank      INPUT is a directory of snapshots. Compare the default model with PyG's heterogeneous loader and model.
neo4j     INPUT is a Parquet file of payments. Compare the commands with conventional use of the Neo4j driver.
gds       INPUT is a Parquet file of payments. Compare the commands with Neo4j Graph Data Science.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from benchmark_training import compute_held_out_auc

SCRIPTS_DIRECTORY = Path(__file__).parent
GRAPHBOLT_EMBEDDINGS_FILE = "graphbolt.npy"


def run_json_command(command: list[Any]) -> dict[str, Any]:
    """Run `command`, and return the JSON object on the last line of its output."""
    environment = {**os.environ, "DGLBACKEND": "pytorch"}
    process = subprocess.run(list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(process.stdout.splitlines()[-1])


def prepare_commands(options: argparse.Namespace, temporary_directory: Path) -> dict[str, list[Any]]:
    """Return the command line of each implementation in `options.task`, and write any input that a peer needs."""

    def build_benchmark_command(name: str, *arguments: Any) -> list[Any]:
        return [sys.executable, "-Wignore::FutureWarning", SCRIPTS_DIRECTORY / f"benchmark_{name}.py", *arguments]

    def build_peer_command(environment: str, script: str, *arguments: Any) -> list[Any]:
        python = options.peers / environment / "bin/python"
        return [python, "-Wignore", SCRIPTS_DIRECTORY / f"peers/{script}.py", *arguments]

    if options.task == "training":
        training_command = build_benchmark_command("training", "--graph", options.input)
        if options.fresh:
            training_command += ["--fresh", options.fresh]
        graphbolt_steps = 1000 if options.fresh else 100
        embeddings_path = temporary_directory / GRAPHBOLT_EMBEDDINGS_FILE
        return {
            "graphbolt": build_peer_command("dgl", "graphbolt", options.input, graphbolt_steps, embeddings_path),
            "fast": [*training_command, "--mode", "fast"],
            "fast, 200 steps": [*training_command, "--mode", "fast", "--steps", 200],
            "like-for-like": [*training_command, "--mode", "like-for-like"],
            "pyg": build_peer_command("pyg", "pyg", options.input, 30),
        }
    if options.task == "bank":
        graph_path = temporary_directory / "bank.npz"
        run_json_command(build_benchmark_command("bank", options.input, "--export", graph_path))
        return {
            "pyg": build_peer_command("pyg", "pyg_typed", graph_path, 45),
            "product": build_benchmark_command("bank", options.input),
        }
    neo4j_command = build_benchmark_command("neo4j", "--data", options.input)
    peer = "driver" if options.task == "neo4j" else "gds"
    return {peer: [*neo4j_command, "--peer", peer, "--peers", options.peers], "product": neo4j_command}


def run_comparison(options: argparse.Namespace, temporary_directory: Path) -> dict[str, dict[str, float]]:
    """Return the median over the rounds of each numeric measurement, by implementation."""
    commands = prepare_commands(options, temporary_directory)
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for name, command in commands.items():
            metrics = run_json_command(command)
            if name == "graphbolt" and options.fresh:
                embeddings_path = temporary_directory / GRAPHBOLT_EMBEDDINGS_FILE
                metrics["auc"] = compute_held_out_auc(np.load(embeddings_path), options.fresh)
            print(name, json.dumps(metrics), file=sys.stderr)
            for key, value in metrics.items():
                if not isinstance(value, str):
                    samples[name][key].append(value)
    return {name: {key: median(values) for key, values in samples[name].items()} for name in samples}


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/benchmark compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["training", "bank", "neo4j", "gds"], help="Run this comparison.")
    parser.add_argument("input", type=Path, help="Read this file or directory, as described above.")
    parser.add_argument("--peers", type=Path, required=True, help="Use the peers that are installed in this directory.")
    parser.add_argument("--fresh", type=Path, help="For training, report the AUC on the held-out edges in this file.")
    parser.add_argument("--rounds", type=int, default=3, help="Run each implementation this many times.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(run_comparison(options, Path(temporary_directory))))


if __name__ == "__main__":
    main()
