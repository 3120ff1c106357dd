"""Measure the seconds, peak memory and peak disk usage of each stage of one `run` command.

Memory is that of the command and all its child processes, including Neo4j, without the pages of memory-mapped files.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from graphsage_dist.utils.system import get_private_memory_bytes

EXECUTABLE = str(Path(sys.executable).with_name("graphsage-dist"))
TOTAL_KEY = "whole"  # the result's entry for the entire run
POLL_INTERVAL_SECONDS = 0.2
BYTES_PER_GIB = 2**30


def run_benchmark(workspace: Path, overrides: list[str]) -> dict[str, dict[str, float]]:
    """Return the measurements by stage. The command's log gives each stage's start and duration."""
    metrics_by_stage: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    current_stage = TOTAL_KEY
    initial_disk_bytes = shutil.disk_usage(workspace).used
    start_time = time.perf_counter()
    command = [EXECUTABLE, "run", f"workspace={workspace}", *overrides]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def record_peak_usage() -> None:
        root = psutil.Process(process.pid)
        while process.returncode is None:
            with suppress(psutil.Error):  # a process may exit while it is inspected
                usage_bytes = {
                    "memory_gib": sum(map(get_private_memory_bytes, [root, *root.children(recursive=True)])),
                    "python_gib": get_private_memory_bytes(root),
                    "disk_gib": shutil.disk_usage(workspace).used - initial_disk_bytes,
                }
                for metrics in (metrics_by_stage[current_stage], metrics_by_stage[TOTAL_KEY]):
                    for name, size in usage_bytes.items():
                        metrics[name] = max(metrics[name], round(size / BYTES_PER_GIB, 2))
            time.sleep(POLL_INTERVAL_SECONDS)

    Thread(target=record_peak_usage, daemon=True).start()
    for line in process.stderr or ():
        print(line, end="", file=sys.stderr)
        if re.fullmatch(r"\w+\n", line):
            current_stage = line.strip()
        elif match := re.fullmatch(r"  done in (\S+) s\n", line):
            metrics_by_stage[current_stage]["seconds"] = float(match[1])
    if process.wait() != 0:
        sys.exit(process.returncode)
    metrics_by_stage[TOTAL_KEY]["seconds"] = round(time.perf_counter() - start_time, 1)
    return metrics_by_stage


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark scale", description=__doc__)
    parser.add_argument("overrides", nargs="+", help="Apply these settings, such as data=synthetic data.nodes=100000.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as workspace:
        print(json.dumps(run_benchmark(Path(workspace), options.overrides)))


if __name__ == "__main__":
    main()
