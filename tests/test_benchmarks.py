"""The benchmarks run where only torch, PyG, Lightning, Numba and Arrow are installed. Nothing here is timed."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import REPOSITORY_ROOT


@pytest.fixture
def benchmark(tmp_path):
    """A function that runs scripts/benchmark without the optional packages, and returns its JSON result."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'hydra', 'omegaconf', 'neo4j', 'tensorboardX']))"
    )
    environment = {**os.environ, "BENCHMARK_PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}

    def run_benchmark(*arguments):
        command = [REPOSITORY_ROOT / "scripts/benchmark", *map(str, arguments)]
        output = subprocess.run(command, env=environment, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
        return json.loads(output.splitlines()[-1]) if output else None

    return run_benchmark


def test_training_benchmark_reaches_auc_above_chance(benchmark, tmp_path):
    for seed in (1, 2):
        benchmark("graph", f"{seed}.npz", "--nodes", 5000, "--edges", 30_000, "--seed", seed)
    options = "--graph 1.npz --fresh 2.npz --mode fast --steps 60 --save z.npy"
    assert benchmark("training", *options.split())["auc"] > 0.6
    assert np.load(tmp_path / "z.npy").shape == (5000, 32)


def test_bank_benchmark_reaches_auc_above_chance(benchmark):
    assert benchmark("bank", "snapshots", "--nodes", 2000, "--steps", 40)["auc"] > 0.6
