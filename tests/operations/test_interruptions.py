"""`run` is killed, or its disk fills, in each stage in turn. Repeating it gives the uninterrupted result."""

import errno
import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pyarrow.parquet as pq
import pytest
from conftest import find_server_process, has_exited, require_or_skip, run_cli, start_fork_server, wait_until

pytestmark = pytest.mark.slow
RUN_ARGUMENTS = [
    "run",
    "data=synthetic",
    "data.nodes=5000",
    "train.max_steps=60",
    "train.validate_every=15",
    "neo4j.heap_gb=1",
    "train.batch_size=128",
    "train.patience=99",
]
ALL_NODES_QUERY = (
    "MATCH (n:Entity) RETURN n.id AS id, n.type AS type, n.embedding AS embedding, count {(n)-->()} AS paid"
)


@contextmanager
def run_until_log_line(workspace, line_prefix):
    """Yield the running command once it has logged a line that starts with `line_prefix`, and then kill it."""
    server = start_fork_server()
    with subprocess.Popen(
        [*server.cli_command, *RUN_ARGUMENTS, f"workspace={workspace}"], stderr=subprocess.PIPE, text=True
    ) as command:
        try:
            lines = []
            while not (lines and lines[-1].strip().startswith(line_prefix)):
                lines.append(command.stderr.readline())
                assert lines[-1], "".join(lines)
            yield command
        finally:
            for fork in server.process.children():
                with suppress(psutil.NoSuchProcess):
                    fork.kill()


def wait_for_checkpoint(workspace):
    return wait_until(lambda: list(workspace.glob("runs/2*/checkpoints/last.ckpt")))


def wait_for_partial_publish(workspace):
    wait_until((workspace / "publishing").exists)
    time.sleep(0.3)


def assert_run_is_complete(workspace, expected_embeddings):
    assert [run.name for run in workspace.glob("runs/2*")] == [(workspace / "live").resolve().name]
    assert pq.read_table(workspace / "live/embeddings.parquet") == expected_embeddings
    stored_nodes = json.loads(run_cli("cypher", f"workspace={workspace}", "format=json", stdin=ALL_NODES_QUERY).stdout)
    assert sum(node.pop("paid") for node in stored_nodes) == 50_000
    assert sorted(stored_nodes, key=lambda node: node["id"]) == expected_embeddings.sort_by("id").to_pylist()
    assert (workspace / "live/report.html").exists()


@pytest.fixture(scope="module")
def expected_embeddings(tmp_path_factory):
    """The embeddings of an uninterrupted run."""
    workspace = tmp_path_factory.mktemp("baseline")
    run_cli(*RUN_ARGUMENTS, f"workspace={workspace}", env=os.environ)  # a new interpreter has another hash seed
    return pq.read_table(workspace / "live/embeddings.parquet")


def test_run_resumes_after_a_kill_in_each_stage_with_identical_result(tmp_path, expected_embeddings):
    try:
        with run_until_log_line(tmp_path, "bulk import"):
            list_children = max(start_fork_server().process.children(), key=psutil.Process.create_time).children
            wait_until(lambda: any("@database.arguments" in child.cmdline() for child in list_children()))
            admin_processes = list_children()  # the importer, and possibly the tool that sets the password
            assert {process.name() for process in admin_processes} == {"java"}
            time.sleep(1)
        wait_until(lambda: all(map(has_exited, admin_processes)), 1)
        for line_prefix, wait_for_progress in {
            "starting Neo4j": lambda: wait_until(lambda: find_server_process(tmp_path)),
            "snapshot": lambda: wait_until(lambda: list(tmp_path.glob("mirror/nodes/*.arrow"))),
            "train": lambda: wait_for_checkpoint(tmp_path),
            "embed": lambda: None,
            "publish": lambda: wait_for_partial_publish(tmp_path),
        }.items():
            with run_until_log_line(tmp_path, line_prefix):
                wait_for_progress()
        assert not (tmp_path / "live").exists()
        orphaned_server = find_server_process(tmp_path)
        assert not has_exited(orphaned_server)
        run_cli("similar", "id=core-7", f"workspace={tmp_path}", check=False)
        assert has_exited(orphaned_server)
        with run_until_log_line(tmp_path, "report"):
            pass
        assert "resuming" in run_cli(*RUN_ARGUMENTS, f"workspace={tmp_path}").stderr
        assert_run_is_complete(tmp_path, expected_embeddings)
    finally:
        run_cli("db", "stop", f"workspace={tmp_path}")


@pytest.fixture
def small_disk(tmp_path):
    is_mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", tmp_path]).returncode == 0
    require_or_skip(is_mounted, "this user cannot mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_full_disk_is_reported_and_run_resumes_with_identical_result(small_disk, expected_embeddings):
    workspace = small_disk / "workspace"
    for line_prefix, wait_for_progress in {
        "bulk import": lambda: None,
        "snapshot": lambda: wait_until(lambda: list(workspace.glob("mirror/nodes/*.arrow"))),
        "train": lambda: wait_for_checkpoint(workspace),
        "publish": lambda: wait_until((workspace / "publishing").exists),
    }.items():
        with run_until_log_line(workspace, line_prefix) as command, (small_disk / "filler").open("wb", 0) as filler:
            wait_for_progress()
            deadline = time.monotonic() + 120
            while command.poll() is None:
                assert time.monotonic() < deadline
                try:
                    filler.write(bytes(1 << 22))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    time.sleep(0.01)
            stderr = command.stderr.read()
            os.ftruncate(filler.fileno(), 0)
        assert command.returncode in (1, 2), stderr
        assert "Traceback" not in stderr
        assert "disk" in stderr.splitlines()[-1], stderr
    run_cli(*RUN_ARGUMENTS, f"workspace={workspace}")
    assert_run_is_complete(workspace, expected_embeddings)
