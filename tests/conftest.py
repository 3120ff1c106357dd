"""Fixtures and helpers for all tests.

A GPU machine may lack the Neo4j driver and Hypothesis, so this module must be importable without them.
"""

import atexit
import csv
import gc
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pytest
from graphsage_dist.loaders.synthetic import SyntheticBank

from graphsage_dist.config import Config, Neo4jConfig
from graphsage_dist.graph.snapshot import Transactions
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.system import set_parent_death_signal
from graphsage_dist.workspace.layout import Workspace

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    quick_settings = {"derandomize": True, "database": None, "deadline": None, "max_examples": 40}
    settings.register_profile("quick", suppress_health_check=list(HealthCheck), **quick_settings)
    settings.load_profile("quick")

REPOSITORY_ROOT = Path(__file__).parents[1]
CLI_EXECUTABLE = str(Path(sys.executable).with_name("graphsage-dist"))
FORK_SERVER_SCRIPT = str(REPOSITORY_ROOT / "tests/fork_server.py")
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TEST_JAVA_HOME = CACHE_DIRECTORY / "graphsage-dist/test-java"  # see fast_java.py
DAY_MILLISECONDS = 86_400_000
VALID_CSV = """source,target,amount,timestamp
007,Crêperie Noël,3.20,2025-03-04
007,NULL,2400.00,2025-03-17
7,D'Arcy & Co,15.75,2025-04-01
7,D'Arcy & Co,15.75,2025-04-01
18014398509481985,=1+1,-60.00,2025-05-23
"""


def pytest_configure():
    if TEST_JAVA_HOME.exists():
        os.environ["JAVA_HOME"] = str(TEST_JAVA_HOME)


def pytest_collection_modifyitems(items):
    """Start with the files that have slow tests, so that the parallel workers finish at about the same time."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


def pytest_collection_finish():
    gc.freeze()  # otherwise each full garbage collection scans the millions of objects of the imported libraries


def pytest_unconfigure():
    gc.unfreeze()  # otherwise Triton reports its frozen objects as leaks


class ForkServer(NamedTuple):
    """A running fork_server.py."""

    process: psutil.Process  # its children are the running commands
    cli_command: list[str]  # acts like graphsage-dist


def build_fork_commands(socket_path):
    """Return the command that starts a fork server, and the command that then acts like graphsage-dist."""
    return (
        [sys.executable, "-P", FORK_SERVER_SCRIPT, "serve", str(socket_path)],
        [sys.executable, "-P", "-S", FORK_SERVER_SCRIPT, "run", str(socket_path)],
    )


@cache
def start_fork_server():
    """Start this process's fork server at the first call, and return it."""
    socket_path = Path(tempfile.mkdtemp(), "socket")  # pytest's directories are too long for a socket's path
    atexit.register(shutil.rmtree, socket_path.parent)
    server_command, cli_command = build_fork_commands(socket_path)
    process = psutil.Popen(
        server_command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, preexec_fn=set_parent_death_signal
    )
    wait_until(socket_path.exists)
    return ForkServer(process, cli_command)


def run_cli(*arguments, stdin="", check=True, **options):
    """Run graphsage-dist, and fail on a traceback. With `check`, also fail on a non-zero exit code.

    It runs in the fork server, unless `options` has an `env`, which a new interpreter would read when it starts.
    """
    command = [CLI_EXECUTABLE] if "env" in options else start_fork_server().cli_command
    process = subprocess.run([*command, *map(str, arguments)], input=stdin, capture_output=True, text=True, **options)
    assert "Traceback" not in process.stderr, process.stderr
    assert not check or process.returncode == 0, process.stderr
    return process


def require_or_skip(is_available, reason):
    """Skip the test unless `is_available`. In CI, which installs every tool, fail instead."""
    if is_available:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_tool(name):
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    path = shutil.which(name, path=f"{REPOSITORY_ROOT / '.venv/tools/bin'}:{os.environ['PATH']}:/usr/sbin")
    require_or_skip(path, f"{name} is not installed: see .ci/run")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_code_blocks(page, languages):
    """Return the (language, text) of each code block in a Markdown `page` whose language matches `languages`."""
    return re.findall(f"```({languages})\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def wait_until(condition, timeout_seconds=240, poll_seconds=0.02):
    """Call `condition` until it returns a true value, and return that value. Fail after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(poll_seconds)
    return result


def find_server_process(workspace):
    """Return the process of the workspace's own Neo4j server, or None."""
    with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
        return psutil.Process(json.loads((workspace / "neo4j/server.json").read_text())["pid"])


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def parse_csv_output(process):
    """Return the CSV output of a finished `process` as one dictionary for each row."""
    return list(csv.DictReader(io.StringIO(process.stdout)))


def build_payment_table(*rows):
    """Return a table of transactions from (source, target, amount, day). An id's first letter is its node type."""
    source, target, amount, day = zip(*rows, strict=True)
    return pa.table(
        {
            "source": source,
            "source_type": [name[0] for name in source],
            "target": target,
            "target_type": [name[0] for name in target],
            "amount": pa.array(amount, pa.float64()),
            "timestamp": pa.array([int(number * DAY_MILLISECONDS) for number in day], pa.timestamp("ms", "UTC")),
        }
    )


def write_test_snapshot(directory, table, attributes=None, include_extra_columns=False):
    """Write a snapshot of the transactions in `table` without Neo4j, and return it.

    The columns after `timestamp` are included only on request.
    """
    endpoints = pa.concat_tables(
        pa.table({"type": table[f"{endpoint}_type"], "id": table[endpoint]}) for endpoint in ("source", "target")
    )
    _, first_indices, node_indices = np.unique(endpoints["id"].to_numpy(), return_index=True, return_inverse=True)
    nodes = endpoints.take(first_indices).select(["id", "type"])
    if attributes is not None:
        attribute_rows = pa.compute.index_in(nodes["id"], attributes["id"])
        for name in attributes.schema.names[2:]:
            nodes = nodes.append_column(name, attributes[name].take(attribute_rows))
    times = table["timestamp"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64()).to_numpy()
    transactions = Transactions(*node_indices.reshape(2, -1), table["amount"].to_numpy(), times)
    content = GraphData(nodes, lambda: (("PAID", transactions.take(rows)) for rows in iter_chunk_slices(len(times))))
    if include_extra_columns:
        extra_columns = table.select(table.schema.names[table.schema.names.index("timestamp") + 1 :])
        content = content._replace(
            schema=extra_columns.schema, columns=lambda: (extra_columns[rows] for rows in iter_chunk_slices(len(times)))
        )
    return write_snapshot(directory, content)


@pytest.fixture(scope="session")
def bank():
    return SyntheticBank(nodes=2000, regions=4)


@pytest.fixture(scope="session")
def bank_transactions(bank):
    return pa.concat_tables(batch for batch, _ in bank.transactions())


@pytest.fixture(scope="session")
def bank_snapshot(tmp_path_factory, bank, bank_transactions):
    return write_test_snapshot(tmp_path_factory.mktemp("bank") / "snapshots", bank_transactions, bank.attributes())


@pytest.fixture
def valid_csv_path(tmp_path):
    (tmp_path / "clean.csv").write_text(VALID_CSV)
    return tmp_path / "clean.csv"


@pytest.fixture(scope="session")
def external_neo4j(tmp_path_factory):
    """The settings of a real Neo4j server, which the product treats as an external one."""
    from graphsage_dist.database.server.process import LocalServer

    server = LocalServer(tmp_path_factory.mktemp("server"), Neo4jConfig(heap_gb=1, page_cache_gb=1))
    with server.ensure_running() as uri:
        yield Neo4jConfig(uri=uri, password_file=str(server.password_file))


@pytest.fixture
def config(external_neo4j, tmp_path):
    return Config(workspace=str(tmp_path / "workspace"), neo4j=external_neo4j)


@pytest.fixture
def database(config):
    """A connection to the external server, after all its nodes and vector indexes are deleted."""
    from graphsage_dist.database.connection import open_database, quote_identifier

    with open_database(config.neo4j, Workspace(config.workspace)) as connection:
        connection.query("MATCH (n) DETACH DELETE n")
        for (name,) in connection.query("SHOW VECTOR INDEXES YIELD name"):
            connection.query(f"DROP INDEX {quote_identifier(name)}")
        yield connection
