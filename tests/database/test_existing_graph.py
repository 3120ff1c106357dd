"""A graph that the user made, on both lines of Neo4j's releases."""

import json
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import find_tool, run_cli, wait_until
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import GraphConfig, Neo4jConfig, PaymentNode, Properties, TrainConfig
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.database.read import scan
from graphsage_dist.database.server.jars import fetch_jars
from graphsage_dist.errors import InputError

SERVER_SETTINGS = {
    "dbms.usage_report.enabled": "false",
    "dbms.fleet_manager.enabled": "false",
    "server.fleet_discovery.enabled": "false",
    "client.allow_telemetry": "false",
    "server.http.enabled": "false",
    "server.bolt.enabled": "true",
    "dbms.security.auth_enabled": "false",
    "db.tx_log.preallocate": "false",
    "db.query.default_language": "CYPHER_25",  # as its distributions set it
    "server.memory.pagecache.size": "128m",
}
CREATE_NODES = """UNWIND range(0, 39) AS k CREATE (a:Account {accountNo: 1000 + k, type: 'savings', age: 20 + k % 7})
FOREACH (_ IN CASE WHEN k < 2 THEN [1] END | SET a:Mule)
FOREACH (_ IN CASE WHEN k < 8 THEN [1] END | CREATE (:`Shop front` {name: 'shop ' + k}),
    (a)-[:USES]->(:Device {id: k}))"""
MATCH_PAIRS = """UNWIND range(0, 299) AS k MATCH (a:Account {accountNo: 1000 + k % 40}),
    (b:`Shop front` {name: 'shop ' + k % 7})
WITH a, b, k, 1.5 * k AS amount, datetime('2025-01-01T00:00Z') + duration({days: k}) AS time"""
CREATE_PAYMENT_RELATIONSHIPS = (
    f"{MATCH_PAIRS} CREATE (a)-[:PAYS {{amt: amount, paidAt: TIME, isFraud: k % 9 = 0}}]->(b)"
)
CREATE_PAYMENT_NODES = (
    f"{MATCH_PAIRS} CREATE (a)-[:PERFORMS]->(:Payment {{id: k, amount: amount, date: time}})-[:TO]->(b)"
)
ID_PROPERTIES = {"Account": "accountNo", "Shop front": "name", "Device": "id"}
PAYS_GRAPH = GraphConfig(ID_PROPERTIES, {"PAYS": Properties("amt", "paidAt"), "USES": Properties()})
EXPECTED_TOTALS = {"transactions": 308, "nodes": 56, "total_amount": 67275.0, "first": "2025-01-01T00:00:00Z"}
EXPECTED_TOTALS |= {"last": "2025-10-27T00:00:00Z", "skipped": 0}


@pytest.fixture(scope="module")
def newer_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("newer")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = SERVER_SETTINGS | {"server.bolt.listen_address": address}
    (home / "neo4j.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    (home / "password").write_text("unused")
    jars = f"{fetch_jars(Path(__file__).with_name('neo4j-2026.txt'))}/*"
    command = [find_tool("java"), "-Xmx1g", "-XX:TieredStopAtLevel=1", "-cp", jars]
    command += [f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.nio", "java.io", "sun.nio.ch")]
    command += ["org.neo4j.server.Neo4jCommunity", f"--home-dir={home}", f"--config-dir={home}", "--console-mode"]
    with (home / "console.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=home) as server:
        try:
            wait_until(lambda: server.poll() is not None or "Started." in (home / "console.log").read_text())
            assert server.poll() is None, (home / "console.log").read_text()
            yield Neo4jConfig(f"bolt://{address}", password_file=str(home / "password"))
        finally:
            server.kill()


@pytest.fixture(params=["external_neo4j", "newer_server"], ids=["5.26", "2026"])
def config(request, config):
    train = TrainConfig(max_steps=5, batch_size=32, negatives=8)
    return replace(config, neo4j=request.getfixturevalue(request.param), train=train)


def read_totals(config):
    return {key: value for key, value in pipeline.inspect_graph(config).items() if key in EXPECTED_TOTALS}


def dump_database(database):
    nodes = database.query("MATCH (n) RETURN elementId(n), labels(n), properties(n) ORDER BY elementId(n)")
    relationships = database.query("MATCH ()-[r]->() RETURN elementId(r), properties(r) ORDER BY elementId(r)")
    schema = [{name for (name,) in database.query(f"SHOW {kind} YIELD name")} for kind in ("INDEXES", "CONSTRAINTS")]
    return (
        {key: (set(labels), properties) for key, labels, properties in nodes},
        list(map(tuple, relationships)),
        *schema,
    )


@pytest.mark.parametrize(
    "payments",
    [CREATE_PAYMENT_RELATIONSHIPS.replace("TIME", "time"), CREATE_PAYMENT_NODES],
    ids=["relationships", "nodes"],
)
def test_inferred_graph_settings_run_and_only_embeddings_are_written(config, database, tmp_path, payments, monkeypatch):
    monkeypatch.setattr(scan, "IDS_PER_CHUNK", 5000)
    database.query(CREATE_NODES)
    database.query(payments)
    nodes, relationships, indexes, constraints = dump_database(database)
    proposal = pipeline.inspect_graph(config)
    assert proposal["nodes"] == ID_PROPERTIES
    assert proposal["label_properties"] == (["isFraud"] if "isFraud" in payments else [])
    (tmp_path / "graph").mkdir()
    server = [f"neo4j.uri={config.neo4j.uri}", f"neo4j.password_file={config.neo4j.password_file}"]
    (tmp_path / "graph/mine.yaml").write_text(run_cli("inspect", *server).stdout)
    assert (
        EXPECTED_TOTALS.items()
        <= json.loads(run_cli("inspect", *server, "--config-dir", tmp_path, "graph=mine").stdout).items()
    )

    config = replace(config, graph=compose_settings([*server, "graph=mine"], str(tmp_path)).config.graph)
    runs = [pipeline.run(replace(config, seed=seed)) for seed in (0, 1)]
    assert runs[1]["published"] == 56
    after, *relationships_and_schema = dump_database(database)
    for labels, properties in after.values():
        if "Payment" not in labels:
            labels.remove("Embedded")
            assert (properties.pop("embedding_version"), len(properties.pop("embedding"))) == (runs[1]["run"], 32)
    assert [after, *relationships_and_schema] == [nodes, relationships, indexes | {"embedding"}, constraints]
    [(options,)] = database.query("SHOW VECTOR INDEXES YIELD options RETURN options.indexConfig")
    assert {options[key] for key in options if "quantization" in key} <= {False, "NONE"}
    search = """MATCH (a:Account {accountNo: 1003}) CALL db.index.vector.queryNodes('embedding', 56, a.embedding)
    YIELD node RETURN toString(coalesce(node.accountNo, node.name, node.id)) SKIP 1 LIMIT 3"""
    assert pipeline.cypher(config, search).rows == [[node.id] for node in pipeline.similar(config, "1003", top=3)]


def test_every_time_format_gives_the_same_totals(config, database):
    config = replace(config, graph=PAYS_GRAPH)
    database.query(CREATE_NODES)
    for time, unit in [
        ("date(time)", "auto"),
        ("localdatetime(time)", "auto"),
        ("datetime({datetime: time, timezone: 'Asia/Tokyo'})", "auto"),
        ("replace(toString(time), 'T', ' ')", "auto"),
        ("toString(date(time))", "auto"),
        ("toString(date(time)) + ' 00:00:00 UTC'", "auto"),
        ("toString(date(time)) + ' 01:00:00.000 +0100'", "auto"),
        ("time.epochSeconds", "auto"),
        ("toFloat(time.epochMillis)", "auto"),
        ("time.epochMillis * 1000000", "auto"),
        ("time.epochSeconds / 3600", "hours"),
    ]:
        database.query("MATCH ()-[r:PAYS]->() DELETE r")
        database.query(CREATE_PAYMENT_RELATIONSHIPS.replace("TIME", time))
        assert read_totals(replace(config, graph=replace(PAYS_GRAPH, time_unit=unit))) == EXPECTED_TOTALS, time
    for unit in ("auto", "days"):
        with pytest.raises(InputError, match=r"300 'PAYS' transactions .*graph\.time_unit"):
            read_totals(replace(config, graph=replace(PAYS_GRAPH, time_unit=unit)))


def test_unreadable_records_fail_the_snapshot_unless_skipped(config, database):
    database.query(CREATE_NODES)
    database.query(CREATE_PAYMENT_NODES)
    database.query("MATCH (p:Payment) SET p:Card")
    payment = PaymentNode("amount", "date", "PERFORMS", "TO")
    graph = GraphConfig(ID_PROPERTIES, payment_nodes={"Payment": payment, "Card": payment})
    for change, message, expected_count in [
        ("MATCH (p:Payment {id: 0}) SET p.date = '2025-02-30'", "1 'Payment' transactions", 299),
        ("MATCH (p:Payment {id: 1}), (a:Mule) MERGE (a)-[:PERFORMS]->(p)", "2 'Payment' transactions", 298),
        ("MATCH (a {accountNo: 1039}) REMOVE a.accountNo", "'Account' without 'accountNo'", 291),
    ]:
        database.query(change)
        with pytest.raises(InputError, match=message):
            pipeline.snapshot(replace(config, graph=graph))
        assert (
            pipeline.snapshot(replace(config, graph=replace(graph, skip_unreadable=True)))["transactions"]
            == expected_count
        )
    database.query("CREATE (:Account {accountNo: '1000'})")
    with pytest.raises(InputError, match="2 'Account' nodes have the id '1000'"):
        pipeline.snapshot(replace(config, graph=replace(graph, skip_unreadable=True)))


def test_publish_never_overwrites_user_properties_labels_or_indexes(config, database, valid_csv_path):
    database.query(CREATE_NODES)
    database.query(CREATE_PAYMENT_RELATIONSHIPS.replace("TIME", "time"))
    database.query("MATCH (a:Mule) SET a.embedding = [1.0], a.embedding_version = 'v1', a:Embedded")
    database.query("CREATE VECTOR INDEX theirs FOR (n:Chunk) ON n.vector")
    config = replace(config, graph=PAYS_GRAPH)
    before = dump_database(database)
    with pytest.raises(InputError, match="no file is loaded"):
        pipeline.run(config, Table(str(valid_csv_path)))
    with pytest.raises(InputError, match=r"graph\.embedding"):
        pipeline.run(config)
    unused_names = replace(PAYS_GRAPH, embedding="a`b c", embedding_label="x`) DELETE n //", index="it's")
    for change in ({"embedding": "embedding"}, {"embedding": "age"}, {"embedding_label": "Mule"}, {"index": "theirs"}):
        with pytest.raises(InputError, match=r"graph\.(embedding|index)"):
            pipeline.publish(replace(config, graph=replace(unused_names, **change)))
    assert dump_database(database) == before
    assert pipeline.publish(replace(config, graph=unused_names))["published"] == 56
    assert pipeline.run(
        replace(config, graph=replace(unused_names, nodes={"Account": "accountNo", "Shop front": "name"}))
    )
    assert database.query("MATCH (d:Device) RETURN DISTINCT labels(d), keys(d)")[0][:] == (["Device"], ["id"])


def test_run_and_unload_work_on_both_neo4j_versions(config, database, tmp_path):
    for name, numbers in (("a", range(30)), ("b", range(20, 50))):
        rows = (f"{number},{number % 7},{number % 5}x,1,2025-01-{number % 28 + 1:02}" for number in numbers)
        (tmp_path / f"{name}.csv").write_text("\n".join(["transaction_id,source,target,amount,timestamp", *rows]))
        result = pipeline.run(config, Table(str(tmp_path / f"{name}.csv")))
    assert (result["added"], result["published"]) == (20, 12)
    assert pipeline.unload(config, Table(str(tmp_path / "a.csv")))["removed"] == 20
    assert [(payment_count, state) for _, payment_count, *_, state in pipeline.loads(config).rows] == [
        (0, "removed"),
        (30, "committed"),
    ]
