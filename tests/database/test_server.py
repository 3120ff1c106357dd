"""Starting and stopping the workspace's own Neo4j server."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from conftest import CLI_EXECUTABLE, find_server_process, has_exited, run_cli

from graphsage_dist import pipeline
from graphsage_dist.config import Config, Neo4jConfig
from graphsage_dist.database.server.process import MAIN_CLASS, SERVER_ID_OPTION, LocalServer


def test_server_is_private_and_stops_when_no_command_needs_it(tmp_path, external_neo4j):
    """`external_neo4j` is another workspace's, running at the same time."""
    workspace = tmp_path / "workspace"
    workspace_option = f"workspace={workspace}"
    try:
        details = json.loads(run_cli("db", "start", workspace_option).stdout)
        server = find_server_process(workspace)
        password = workspace / "neo4j/password"
        assert details["uri"] != external_neo4j.uri
        listeners = [connection for connection in server.net_connections() if connection.status == "LISTEN"]
        assert [listener.laddr.ip for listener in listeners] == ["127.0.0.1"]
        assert password.stat().st_mode & 0o777 == 0o600
        query = "SHOW SETTINGS 'dbms.usage_report.enabled' YIELD value"
        assert run_cli("cypher", workspace_option, stdin=query).stdout == "value\nfalse\n"
        assert not has_exited(server)
    finally:
        run_cli("db", "stop", workspace_option)
    assert has_exited(server)

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen(
            [CLI_EXECUTABLE, "cypher", workspace_option], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as command:
            command.stdin.write("RETURN 1")
            command.stdin.close()
            while not (server := find_server_process(workspace)):
                assert command.poll() is None
                time.sleep(0.05)
            time.sleep(1)
            command.send_signal(signal_number)
            assert "Traceback" not in command.stderr.read()
        assert has_exited(server) == (signal_number != signal.SIGKILL)
    assert run_cli("cypher", workspace_option, stdin="RETURN 1 AS one").stdout == "one\n1\n"
    assert has_exited(server)

    secret = password.read_bytes()
    assert [path for path in workspace.rglob("*") if path.is_file() and secret in path.read_bytes()] == [password]


def test_server_follows_a_moved_workspace_and_ignores_a_copy(tmp_path):
    original, moved, moved_again = (tmp_path / name for name in ("original", "moved", "moved-again"))
    config = Config(str(original), neo4j=Neo4jConfig(heap_gb=1, page_cache_gb=1))
    pipeline.start_database(config)
    servers = [find_server_process(original)]
    try:
        pipeline.cypher(config, "CREATE (:Entity {id: 'before the move'})")
        original.rename(moved)
        # A copy at the original path matches the server's command line, and still is not its workspace.
        for copy in (tmp_path / "copy", original):
            shutil.copytree(moved, copy)
            pipeline.stop_database(replace(config, workspace=str(copy)))
            assert not has_exited(servers[0])
        shutil.copy(moved / "neo4j/server.json", original / "neo4j")
        pipeline.cypher(config, "CREATE (:Entity {id: 'in the copy'})")
        assert not has_exited(servers[0])

        rows = pipeline.cypher(replace(config, workspace=str(moved)), "MATCH (n:Entity) RETURN n.id").rows
        servers.append(find_server_process(moved))
        assert rows == [["before the move"]]
        assert [has_exited(server) for server in servers] == [True, False]

        moved.rename(moved_again)
        run_cli("db", "stop", f"workspace={moved_again}")
        assert has_exited(servers[1]) and not moved.exists()
    finally:
        for server in servers:
            if server and not has_exited(server):
                server.kill()


@pytest.mark.parametrize(
    ("recorded_id", "is_original_deleted", "is_stopped"),
    [("a", False, True), ("a", True, True), (None, False, True), ("b", False, False)],
    ids=["renamed", "moved to another file system", "state without server_id", "pid reused"],
)
def test_stop_signals_only_the_recorded_process(tmp_path, recorded_id, is_original_deleted, is_stopped):
    original, moved = tmp_path / "original", tmp_path / "moved"
    original.mkdir()
    arguments = [f"{SERVER_ID_OPTION}a", MAIN_CLASS, f"--home-dir={original}"]
    command = [sys.executable, "-c", "print(flush=True); input()", *arguments]
    with subprocess.Popen(command, cwd=original, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            state = {"pid": process.pid, "port": 0} | ({"server_id": recorded_id} if recorded_id else {})
            (original / "server.json").write_text(json.dumps(state))
            if is_original_deleted:
                shutil.copytree(original, moved)
                shutil.rmtree(original)
            else:
                original.rename(moved)
            LocalServer(moved, Neo4jConfig()).release()
            assert (process.poll() is not None) == is_stopped
        finally:
            process.kill()
