"""Neo4j is killed and restarted under a stage, or somebody else writes at the same time."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import find_server_process, has_exited, wait_until, write_test_snapshot
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import Config, Neo4jConfig
from graphsage_dist.database import publish_lock as lock_module
from graphsage_dist.database.read import graph_reader, scan
from graphsage_dist.database.write import embeddings as publish
from graphsage_dist.database.write import transactions as writer
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import Failure

pytestmark = pytest.mark.slow


@pytest.fixture
def restartable_server(tmp_path):
    """A config for a user's own server, and a function that kills it and starts it again on its port."""
    server_config = Config(str(tmp_path / "server"), neo4j=Neo4jConfig(heap_gb=1, page_cache_gb=1))
    details = pipeline.start_database(server_config)
    servers = [find_server_process(tmp_path / "server")]
    command = servers[0].cmdline()
    options = {"env": servers[0].environ(), "cwd": servers[0].cwd()}

    def restart_server():
        servers[-1].kill()
        wait_until(lambda: has_exited(servers[-1]))
        servers.append(psutil.Popen(command, stdout=subprocess.DEVNULL, **options))

    yield (
        Config(str(tmp_path / "work"), neo4j=Neo4jConfig(details["uri"], password_file=details["password_file"])),
        restart_server,
    )
    servers[-1].kill()


def inject_before_calls(monkeypatch, owner, name, call_numbers, action):
    """Run `action` before those calls of `owner.name` whose number, counted from 1, is in `call_numbers`."""
    original = getattr(owner, name)
    calls = count(1)

    def call_with_action(*arguments, **keywords):
        if next(calls) in call_numbers:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call_with_action)


def write_random_run(config, name, nodes):
    vectors = np.random.default_rng(list(name.encode())).normal(size=(len(nodes), 32)).astype(np.float32)
    Embeddings(nodes, vectors).write(Path(config.workspace, "runs", name, "embeddings.parquet"))
    return replace(config, run=name), dict(zip(nodes["id"].to_pylist(), vectors.tolist(), strict=True))


def read_indexed_vectors(config):
    assert pipeline.cypher(config, "SHOW VECTOR INDEXES YIELD state").rows == [["ONLINE"]]
    return dict(pipeline.cypher(config, "MATCH (n:Entity) RETURN n.id, n.embedding").rows)


def test_ingest_snapshot_and_publish_recover_from_a_server_restart(
    restartable_server, bank_transactions, tmp_path, monkeypatch
):
    config, restart_server = restartable_server
    pq.write_table(bank_transactions, tmp_path / "rows.parquet")
    monkeypatch.setattr(writer, "BATCH_CELLS", 22_000)
    monkeypatch.setattr(scan, "IDS_PER_CHUNK", 2000)
    monkeypatch.setattr(publish, "VECTOR_ELEMENTS_PER_BATCH", 6400)

    inject_before_calls(monkeypatch, writer, "_append_batch", [4], restart_server)
    assert pipeline.ingest(config, Table(str(tmp_path / "rows.parquet")))["added"] == len(bank_transactions)
    inject_before_calls(monkeypatch, graph_reader, "read_transaction_chunk", [4], restart_server)
    expected = write_test_snapshot(tmp_path, bank_transactions)
    assert pipeline.snapshot(config)["snapshot"] == expected.fingerprint

    nodes = pa.concat_tables(expected.read_nodes(name, ["id", "type"]) for name in expected.schema.node_types)
    config, vectors = write_random_run(config, "first", nodes)
    inject_before_calls(monkeypatch, publish.EmbeddingPublisher, "_write_vectors", [4], restart_server)
    with pytest.raises(Failure, match="same command resumes"):  # its lock is gone
        pipeline.publish(config)
    assert pipeline.cypher(config, "SHOW VECTOR INDEXES").rows == []
    assert pipeline.publish(config)["published"] == len(nodes)
    assert read_indexed_vectors(config) == vectors


def test_concurrent_publishes_from_two_workspaces_are_serialized(config, database, tmp_path, monkeypatch):
    nodes = pa.table({"id": list(map(str, range(60))), "type": ["account"] * 60})
    database.query("UNWIND $ids AS id CREATE (:Entity {id: id, type: 'account'})", ids=nodes["id"].to_pylist())
    first, _ = write_random_run(config, "first", nodes)
    second, vectors = write_random_run(replace(config, workspace=str(tmp_path / "other")), "second", nodes)
    monkeypatch.setattr(publish, "VECTOR_ELEMENTS_PER_BATCH", 320)
    monkeypatch.setattr(lock_module, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(lock_module, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    publish_started = threading.Event()

    def pause_publish():
        publish_started.set()
        time.sleep(4)

    inject_before_calls(monkeypatch, publish.EmbeddingPublisher, "_write_vectors", [3], pause_publish)
    with ThreadPoolExecutor() as pool:
        first_publish = pool.submit(pipeline.publish, first)
        assert publish_started.wait(60)
        assert pipeline.publish(second)["published"] == first_publish.result()["published"] == 60
    assert read_indexed_vectors(config) == vectors


def test_publish_lock_is_stolen_after_heartbeat_timeout(database, monkeypatch):
    monkeypatch.setattr(lock_module, "HEARTBEAT_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(lock_module, "HEARTBEAT_INTERVAL_SECONDS", 999)
    with lock_module.hold_publish_lock(database) as check_expired_lock:
        monkeypatch.setattr(lock_module, "HEARTBEAT_INTERVAL_SECONDS", 0.2)
        with lock_module.hold_publish_lock(database) as check:
            check()
        with pytest.raises(Failure, match="lost its lock"):
            check_expired_lock()


@pytest.mark.parametrize(
    ("write", "call_numbers"),
    [
        ("MATCH ()-[r]->() SET r.amount = 2.0", [2]),
        ("MATCH (a)-[r]->(b) CREATE (b)-[s:PAID]->(a) SET s = properties(r) DELETE r", [2]),
        ("MERGE (n:Counter) SET n.value = rand()", range(999)),
    ],
    ids=["amounts change", "payments are replaced", "unrelated writes never stop"],
)
def test_snapshot_is_consistent_under_concurrent_writes(
    config, database, bank_transactions, tmp_path, monkeypatch, write, call_numbers
):
    pq.write_table(bank_transactions[:600], tmp_path / "rows.parquet")
    pipeline.ingest(config, Table(str(tmp_path / "rows.parquet")))
    database.query("CREATE (:Counter)")
    read_chunk = graph_reader.read_transaction_chunk
    calls = count(2)

    def read_then_write(*arguments):
        table, size = read_chunk(*arguments)
        if size and next(calls) in call_numbers:
            database.query(write)
        return table, size

    with monkeypatch.context() as patch:
        patch.setattr(graph_reader, "read_transaction_chunk", read_then_write)
        summary = pipeline.snapshot(config)
    assert next(calls) > 3
    assert summary == pipeline.snapshot(replace(config, workspace=str(tmp_path / "later")))


def test_snapshot_fails_if_payments_keep_changing(config, database, valid_csv_path, monkeypatch):
    pipeline.ingest(config, Table(str(valid_csv_path)))
    change = "MATCH ()-[r]->() SET r.amount = r.amount + 1"
    inject_before_calls(
        monkeypatch, graph_reader, "read_transaction_chunk", range(9999), lambda: database.query(change)
    )
    with pytest.raises(Failure, match="changed while"):
        pipeline.snapshot(config)
    assert not list(Path(config.workspace).glob("snapshots/*/manifest.json"))
