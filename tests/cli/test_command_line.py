"""Exit codes, output and help text of the command line."""

import json
import os
import socket

from conftest import REPOSITORY_ROOT, run_cli

from graphsage_dist.cli import build_reference


def test_input_error_exits_with_code_2_and_creates_no_files(tmp_path, valid_csv_path, external_neo4j):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for arguments, message in [
            (["ingest", "data.path=missing.csv"], "No such file"),
            (["ingest", f"data.path={valid_csv_path}", "data.columns.amount=value"], "no column 'value'"),
            (["ingest", f"data.path={valid_csv_path}", f"neo4j.uri={external_neo4j.uri}"], "refused user 'neo4j'"),
            (["snapshot", f"neo4j.uri=bolt://127.0.0.1:{unused_socket.getsockname()[1]}"], "Cannot reach"),
            (["cypher"], "has no database"),
            (["train"], "has no snapshot"),
            (["publish"], "has no run"),
            (["similar", "id=1"], "published nothing"),
            (["trian"], "no command"),
        ]:
            process = run_cli(
                *arguments, stdin="RETURN 1", check=False, cwd=tmp_path, env={**os.environ, "NEO4J_PASSWORD": "hunter2"}
            )
            assert (process.returncode, process.stdout) == (2, "")
            assert message in process.stderr.splitlines()[-1]
            assert "hunter2" not in process.stderr
    assert list(tmp_path.iterdir()) == [valid_csv_path]


def test_inspect_prints_one_json_object(valid_csv_path):
    assert json.loads(run_cli("inspect", f"data.path={valid_csv_path}").stdout)["transactions"] == 5


def test_configuration_page_contains_the_generated_reference():
    assert build_reference() in (REPOSITORY_ROOT / "docs/configuration.md").read_text()
