"""The `doctor` command."""

import os
import socket
import sys
from pathlib import Path

from conftest import parse_csv_output, run_cli


def run_doctor(*arguments, **environment):
    """Return the exit code, and the detail of each failed check by its name."""
    process = run_cli("doctor", *arguments, check=False, env={**os.environ, **environment})
    return process.returncode, {
        row["check"]: row["detail"] for row in parse_csv_output(process) if row["status"] != "ok"
    }


def test_doctor_passes_on_working_machine_and_creates_no_files(tmp_path, external_neo4j):
    server = f"neo4j.uri={external_neo4j.uri}", f"neo4j.password_file={external_neo4j.password_file}"
    assert run_doctor(f"workspace={tmp_path / 'w'}", *server) == (0, {})
    assert not list(tmp_path.iterdir())


def test_doctor_reports_each_problem_with_its_fix(tmp_path, valid_csv_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        closed_address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        exit_code, problems = run_doctor(
            f"workspace={tmp_path / 'w'}",
            f"neo4j.uri=bolt://{closed_address}",
            f"cluster.address={closed_address}",
            "cluster.wait_seconds=1",
            "storage=s3://bucket",
            NEO4J_PASSWORD="hunter2",
            AWS_ENDPOINT_URL=f"http://{closed_address}",
        )
    assert (exit_code, list(problems)) == (1, ["Neo4j", "storage", "Ray"])
    for detail, fix in zip(problems.values(), ["Check neo4j.uri", "AWS_ENDPOINT_URL", "head running"], strict=True):
        assert fix in detail

    settings = "cluster.device=cuda", "cluster.trainers=9999", f"workspace={tmp_path / 'w'}"
    _, problems = run_doctor(*settings, PATH=str(tmp_path), JAVA_HOME="")
    assert "cluster.device=cpu" in problems["GPUs"]
    assert "need 9999 CPUs" in problems["Ray"]
    assert "lower cluster.trainers" in problems["memory"]
    assert "Install it with" in problems["Java"] or Path(sys.prefix, "java").exists()
