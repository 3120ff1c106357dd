"""A Ray head, two workers and an S3 server, each in its own network namespace.

The tests share these hosts, and the last test kills one.
"""

import gzip
import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import psutil
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from conftest import (
    REPOSITORY_ROOT,
    VALID_CSV,
    build_fork_commands,
    find_tool,
    parse_csv_output,
    require_or_skip,
    wait_until,
)

from graphsage_dist.utils.object_store import StorageDirectory

pytestmark = pytest.mark.slow
STORAGE_OVERRIDE = "storage=s3://shared/bank"
ADDRESS_OVERRIDE = "cluster.address=192.0.2.2:6379"
FORK_SERVER_COMMAND, CLI_COMMAND = build_fork_commands("/var/tmp/socket")  # on the head
WORKER_ADDRESSES = {"192.0.2.3", "192.0.2.4"}
SMALL_MODEL_OVERRIDES = [
    "train.batch_size=64",
    "train.negatives=32",
    "train.validate_every=15",
    "train.patience=99",
    "model.hidden=32",
]
JOB_OVERRIDES = [*SMALL_MODEL_OVERRIDES, "train.max_steps=135", "cluster.trainers=3", "cluster.partitions=2"]


class LocalCluster:
    """The hosts that scripts/cluster starts. Each keeps its files in a subdirectory of `directory`."""

    def __init__(self, directory):
        self.directory = directory

    def build_script_command(self, command, *arguments):
        return [REPOSITORY_ROOT / "scripts/cluster", command, self.directory, *arguments]

    def run_on_head(self, *command, exit_code=0):
        process = subprocess.run(
            self.build_script_command("on", "head", *command), capture_output=True, text=True, timeout=600
        )
        assert process.returncode == exit_code, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process

    def run_cli_on_head(self, *arguments, exit_code=0):
        return self.run_on_head(*CLI_COMMAND, *arguments, exit_code=exit_code)

    def get_run_file_path(self, workspace, name):
        return self.directory / "head" / workspace / "runs/latest" / name

    def kill_worker_process(self, title):
        """Kill the first process on either worker host whose command line starts with `title`."""
        root_pids = [int((self.directory / f"worker-{number}.pid").read_text()) for number in (1, 2)]
        processes = [process for pid in root_pids for process in psutil.Process(pid).children(recursive=True)]
        next(process for process in processes if " ".join(process.cmdline()).startswith(title)).kill()

    def read_checkpoint_step(self):
        """Return the step of the newest checkpoint on any worker, or 0."""
        with suppress(OSError):  # a trainer's directory is deleted when it ends
            paths = list(self.directory.glob("worker-*/gsage-*/checkpoints/last.ckpt"))
            return max((torch.load(path, weights_only=True)["global_step"] for path in paths), default=0)
        return 0


@pytest.fixture(scope="module")
def hosts():
    require_or_skip(os.geteuid() == 0, "only root can make the hosts' namespaces")
    require_or_skip(
        subprocess.run([find_tool("unshare"), "--net", "true"]).returncode == 0, "namespaces are not allowed here"
    )
    find_tool("weed")
    find_tool("ip")
    with tempfile.TemporaryDirectory() as directory:
        cluster = LocalCluster(Path(directory))
        subprocess.run(cluster.build_script_command("start"), check=True)
        fork_server_command = cluster.build_script_command("on", "head", *FORK_SERVER_COMMAND)
        fork_server = subprocess.Popen(fork_server_command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        try:
            wait_until((cluster.directory / "head/socket").exists)
            yield cluster
        finally:
            subprocess.run(cluster.build_script_command("stop"), check=True)
            fork_server.communicate()


@pytest.fixture(scope="module")
def baseline_metrics(hosts):
    """The metrics of an uninterrupted job, whose workspace is "first"."""
    job = [
        "graphsage-dist",
        "run",
        "data=synthetic",
        "data.nodes=1000",
        *JOB_OVERRIDES,
        STORAGE_OVERRIDE,
        "workspace=/var/tmp/first",
    ]
    hosts.run_on_head("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", *job)
    return json.loads(hosts.get_run_file_path("first", "metrics.json").read_text())


def test_tables_are_read_from_s3(hosts):
    directory = hosts.directory / "head/exports"
    directory.mkdir()
    (directory / "1.csv.gz").write_bytes(gzip.compress(VALID_CSV.encode()))
    pq.write_table(pyarrow.csv.read_csv(directory / "1.csv.gz")[:2], directory / "2.parquet")
    upload_script = (
        f"from {StorageDirectory.__module__} import {StorageDirectory.__name__} as Directory; "
        "Directory('/var/tmp/exports').copy_to(Directory('s3://shared/in'))"
    )
    hosts.run_on_head("python", "-c", upload_script)
    for path, count in (("in", 7), ("in/*.parquet", 2), ("in/1.csv.gz", 5)):
        assert (
            json.loads(hosts.run_cli_on_head("inspect", f"data.path=s3://shared/{path}").stdout)["transactions"]
            == count
        )
    assert "No such file" in hosts.run_cli_on_head("inspect", "data.path=s3://shared/in/3.csv", exit_code=2).stderr


def test_submitted_job_uses_both_workers_and_each_shard_fetches_only_its_partition(hosts, baseline_metrics):
    shards = baseline_metrics["sampling"]["shards"]
    assert len(baseline_metrics["hosts"]) == 3
    assert set(baseline_metrics["hosts"]) == {shard["host"] for shard in shards} == WORKER_ADDRESSES
    [rows_directory] = (hosts.directory / "head/first/snapshots/latest/views").glob("*/rows-*")
    total_bytes = sum(
        path.stat().st_size for path in (*rows_directory.glob("*.npy"), *rows_directory.parent.glob("*.npy"))
    )
    assert [shard["fetched_bytes"] for shard in shards] == pytest.approx([total_bytes / 2] * 2, rel=0.1)
    assert not list(hosts.directory.glob("worker-*/g*sage-*"))


def test_new_workspace_reads_results_from_storage(hosts, baseline_metrics):
    local_result = hosts.run_cli_on_head("similar", "id=core-7", "workspace=first")
    storage_result = hosts.run_cli_on_head("similar", "id=core-7", "workspace=new", STORAGE_OVERRIDE)
    assert len(parse_csv_output(local_result)) == 10
    assert local_result.stdout == storage_result.stdout


def test_missing_cluster_resource_or_credential_is_reported_promptly(hosts, baseline_metrics):
    train = ["train", "workspace=first", ADDRESS_OVERRIDE, *SMALL_MODEL_OVERRIDES, "cluster.wait_seconds=4"]
    for extra_overrides, message in [
        (["cluster.trainers=12"], "need 12 CPUs, and the cluster has 10, which is 2 too few"),
        (["cluster.device=cuda"], "need 1 GPUs, and the cluster has 0"),
        ([], r"machine 192\.0\.2\.\d cannot read /var/tmp/first/.* Set storage="),
    ]:
        start_time = time.monotonic()
        assert re.search(message, hosts.run_cli_on_head(*train, *extra_overrides, exit_code=2).stderr.splitlines()[-1])
        assert time.monotonic() - start_time < 120
    assert "token" in hosts.run_on_head("env", "RAY_AUTH_TOKEN=wrong", *CLI_COMMAND, *train, exit_code=2).stderr
    stderr = hosts.run_on_head(
        "env", "AWS_SECRET_ACCESS_KEY=hunter2", *CLI_COMMAND, *train, STORAGE_OVERRIDE, exit_code=1
    ).stderr
    assert "AWS_SECRET_ACCESS_KEY" in stderr
    assert "hunter2" not in stderr


def test_doctor_checks_every_machine(hosts):
    assert "3 machine(s) with 10 CPUs" in hosts.run_cli_on_head("doctor", ADDRESS_OVERRIDE, STORAGE_OVERRIDE).stdout
    assert "Set storage=" in hosts.run_cli_on_head("doctor", ADDRESS_OVERRIDE, exit_code=1).stdout


def test_distributed_trials_run_concurrently_and_survive_a_failed_trial(hosts, baseline_metrics):
    sweep = ["train", "-m", "train.lr=1e-3,1e30", *SMALL_MODEL_OVERRIDES, "train.max_steps=15", "cluster.trainers=2"]
    good_trial, failed_trial = parse_csv_output(
        hosts.run_cli_on_head(*sweep, "cluster.threads=1", ADDRESS_OVERRIDE, STORAGE_OVERRIDE, "workspace=sweep")
    )
    assert (good_trial["rank"], good_trial["train.lr"], failed_trial["rank"]) == ("1", "0.001", "")
    assert "Lower train.lr" in failed_trial["error"]
    first_start, second_start = (datetime.fromisoformat(trial["started"]) for trial in (good_trial, failed_trial))
    assert second_start < first_start + timedelta(seconds=float(good_trial["seconds"]) / 2)
    assert len(json.loads(hosts.get_run_file_path("sweep", "metrics.json").read_text())["weight_digests"]) == 2
    assert not list(hosts.directory.glob("worker-*/graphsage-*/**/*.npy"))


def test_run_survives_loss_of_trainer_shard_and_host_with_identical_result(hosts, baseline_metrics):
    workspace_overrides = [STORAGE_OVERRIDE, "workspace=broken"]
    command = hosts.build_script_command(
        "on", "head", *CLI_COMMAND, "train", *JOB_OVERRIDES, ADDRESS_OVERRIDE, *workspace_overrides
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        for step, inject_fault in (
            (30, lambda: hosts.kill_worker_process("ray::RayTrainWorker")),
            (60, lambda: hosts.kill_worker_process("ray::ShardActor")),
            (90, lambda: subprocess.run(hosts.build_script_command("kill", "worker-2"), check=True)),
        ):
            wait_until(
                lambda step=step: driver.poll() is not None or hosts.read_checkpoint_step() >= step,
                timeout_seconds=600,
                poll_seconds=0.3,
            )
            assert driver.poll() is None, driver.stderr.read()
            inject_fault()
        stderr = driver.communicate(timeout=600)[1]
    assert driver.returncode == 0, stderr
    assert stderr.count("resuming from the last checkpoint") == 3, stderr
    metrics = json.loads(hosts.get_run_file_path("broken", "metrics.json").read_text())
    assert set(metrics["hosts"]) == {"192.0.2.3"}
    assert metrics["sampling"]["batches"] <= baseline_metrics["sampling"]["batches"] - 75
    assert not list(hosts.directory.glob("worker-1/g*sage-*"))
    assert metrics["history"] == baseline_metrics["history"]
    hosts.run_cli_on_head("embed", *workspace_overrides)
    assert pq.read_table(hosts.get_run_file_path("broken", "embeddings.parquet")) == pq.read_table(
        hosts.get_run_file_path("first", "embeddings.parquet")
    )

    secrets = re.findall(r"(?:TOKEN|SECRET_ACCESS_KEY)=(\w+)", (hosts.directory / "environment").read_text())
    secrets.append((hosts.directory / "head/first/neo4j/password").read_text())
    patterns = [f"--regexp={secret}" for secret in secrets]
    files_with_secrets = subprocess.run(
        ["grep", "-rlF", "-Dskip", *patterns, "."], cwd=hosts.directory, capture_output=True, text=True
    )
    assert set(files_with_secrets.stdout.split()) == {"./environment", "./head/first/neo4j/password"}
