"""Ingesting a source into Neo4j, over Bolt and through the bulk importer."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import VALID_CSV, write_test_snapshot
from graphsage_dist.loaders import synthetic
from graphsage_dist.loaders.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

from graphsage_dist import pipeline
from graphsage_dist.commands.graph_access import ingest_source
from graphsage_dist.config import Config, FeaturesConfig, SnapshotConfig
from graphsage_dist.database.connection import Database
from graphsage_dist.database.read import scan
from graphsage_dist.database.write import bulk_import as bulk
from graphsage_dist.database.write import transactions as writer
from graphsage_dist.errors import InputError
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.workspace.layout import Workspace

ALL_PAYMENTS_QUERY = """MATCH (a)-[r]->(b) RETURN a.id, a.type, [l IN labels(a) WHERE l <> 'Entity'], type(r), b.id,
    r.amount, toString(r.timestamp), r[$column]"""
SPECIAL_CHARACTER_NAMES = [
    "a`b",
    "x`) DETACH DELETE n //",
    "\\u0060",
    'it\'s "so"',
    "a;b:c",
    "back\\",
    "{$x}",
    "é 木 🙂",
]


def count_nodes_and_payments(database):
    return tuple(
        database.query(f"MATCH {pattern} RETURN count(n)")[0][0] for pattern in ("(n:Entity|account)", "()-[n]->()")
    )


def write_parquet_source(path, rows):
    pq.write_table(rows, path)
    return Table(str(path))


def test_same_rows_load_once_in_any_order_or_format_and_new_rows_are_added(config, database, valid_csv_path, tmp_path):
    expected = {"transactions": 5, "added": 5, "skipped": 0, "updated": 0, "corrected": 0}
    assert pipeline.ingest(config, Table(str(valid_csv_path))) == expected
    header, *lines = VALID_CSV.splitlines()
    (tmp_path / "sorted.csv").write_text("\r\n".join([header, *reversed(lines)]))
    parquet_source = write_parquet_source(
        tmp_path / "a.parquet", next(Table(str(valid_csv_path)).transactions())[0].append_column("memo", [["x"] * 5])
    )
    for equivalent_source in (Table(str(valid_csv_path)), Table(str(tmp_path / "sorted.csv")), parquet_source):
        assert pipeline.ingest(config, equivalent_source)["added"] == 0
    assert count_nodes_and_payments(database) == (7, 5)
    (tmp_path / "later.csv").write_text(f"{header}\n7,New,1,2025-06-01")
    assert pipeline.ingest(config, Table(str(tmp_path / "later.csv")))["added"] == 1
    assert count_nodes_and_payments(database) == (8, 6)


def test_one_id_in_two_types_is_two_nodes(config, database, tmp_path):
    (tmp_path / "a.csv").write_text("source,target,amount,timestamp\n5,5,1,2025-01-01")
    (tmp_path / "nodes.csv").write_text("id,age\n5,40")
    source = Table(str(tmp_path / "a.csv"), source_type="customer", target_type="terminal")
    with pytest.raises(InputError, match="`type` column"):
        pipeline.ingest(config, replace(source, nodes=str(tmp_path / "nodes.csv")))
    (tmp_path / "nodes.csv").write_text("id,type,age\n5,customer,40")
    pipeline.ingest(config, replace(source, nodes=str(tmp_path / "nodes.csv")))
    assert [*map(tuple, database.query("MATCH (a:customer)-[:PAID]->(b:terminal) RETURN a.age, b.age"))] == [(40, None)]


def test_invalid_last_row_leaves_graph_and_workspace_unchanged(config, database, valid_csv_path):
    valid_csv_path.write_text(VALID_CSV + "7,Shop,1,never\n")
    with pytest.raises(InputError, match="row 7"):
        pipeline.ingest(config, Table(str(valid_csv_path)))
    assert count_nodes_and_payments(database) == (0, 0)
    assert not Path(config.workspace).exists()


def test_interrupted_load_is_hidden_from_snapshots_and_resumes_without_duplicates(
    config, database, valid_csv_path, bank_transactions, tmp_path, monkeypatch
):
    pipeline.ingest(config, Table(str(valid_csv_path)))
    initial_snapshot = pipeline.snapshot(config)
    source = write_parquet_source(tmp_path / "bank.parquet", bank_transactions.slice(0, 3000))
    append_batch = writer._append_batch
    monkeypatch.setattr(writer, "BATCH_CELLS", 11_000)

    def interrupt_third_batch(query, item, **arguments):
        append_batch(query, item=item, **arguments)
        if item.batch.start == 2000:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "_append_batch", interrupt_third_batch)
        pipeline.ingest(config, source)
    assert count_nodes_and_payments(database)[1] == 5 + 2000
    assert pipeline.snapshot(config) == initial_snapshot
    assert pipeline.ingest(config, source)["added"] == 1000
    pipeline.unload(config, source)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "_append_batch", interrupt_third_batch)
        pipeline.ingest(config, source)
    reversed_source = write_parquet_source(tmp_path / "reversed.parquet", bank_transactions.slice(0, 3000)[::-1])
    assert pipeline.ingest(config, reversed_source)["added"] == 3000
    assert count_nodes_and_payments(database) == (pipeline.snapshot(config)["nodes"], 5 + 3000)


def test_retried_commit_writes_its_batch_once(config, database, bank_transactions, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_CELLS", 11_000)
    transaction = Database.run_transaction

    def run_second_batch_twice(connection, work):
        if getattr(work, "func", None) is writer._append_batch and work.keywords["item"].batch.start == 1000:
            transaction(connection, work)
        return transaction(connection, work)

    monkeypatch.setattr(Database, "run_transaction", run_second_batch_twice)
    assert (
        pipeline.ingest(config, write_parquet_source(tmp_path / "bank.parquet", bank_transactions.slice(0, 4500)))[
            "added"
        ]
        == 4500
    )
    assert count_nodes_and_payments(database)[1] == 4500


def assert_round_trip(config, path, ids, name, column):
    rows = {
        "source": ids,
        "source_type": [name] * len(ids),
        "target": ids[::-1],
        "relationship": [name] * len(ids),
        "amount": [index / 3 for index in range(len(ids))],
        "timestamp": [datetime(1969, 7, 20, 20, 17, 40, 123456, UTC)] * len(ids),
        column: [f"{text}!" for text in ids[1:]] + [None],
    }
    pipeline.ingest(config, write_parquet_source(path, pa.table(rows)))
    stored_rows = pipeline.cypher(config, ALL_PAYMENTS_QUERY, {"column": column}).rows
    assert sorted(stored_rows, key=lambda row: row[5]) == [
        [source, name, [name], name, target, amount, "1969-07-20T20:17:40.123456Z", extra]
        for source, target, amount, extra in zip(ids, ids[::-1], rows["amount"], rows[column], strict=True)
    ]


@settings(max_examples=12)
@given(
    st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=2, max_size=5),
    st.permutations(SPECIAL_CHARACTER_NAMES),
)
def test_arbitrary_ids_and_names_round_trip(config, database, tmp_path, ids, names):
    database.query("MATCH (n) DETACH DELETE n")
    assert_round_trip(config, tmp_path / "a.parquet", ids, "".join(names[:4]), "".join(names[4:]))


def test_bulk_importer_preserves_text_exactly(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(bulk, "MIN_ROW_COUNT", 1)
    caplog.set_level("INFO", "graphsage_dist")
    config = Config(workspace=str(tmp_path / "zürich (1)"))
    ids = [*SPECIAL_CHARACTER_NAMES, " padded ", "two\nlines", "cr\rlf\r\n", "nul\0", "\\", '"', "\ufeffmark"]
    assert_round_trip(config, tmp_path / "a.parquet", ids, "".join(SPECIAL_CHARACTER_NAMES), "a note")
    assert "bulk import" in caplog.text


def test_bulk_importer_and_bolt_store_the_same_graph(config, database, bank, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(bulk, "MIN_ROW_COUNT", 1)
    monkeypatch.setattr("graphsage_dist.ingest.statistics.MIN_PENDING_KEY_COUNT", 1)
    monkeypatch.setattr(synthetic, "BATCH_ROWS", 3000)
    caplog.set_level("INFO", "graphsage_dist")
    summaries = []
    for target_config in (config, Config(workspace=str(tmp_path / "own"))):
        with ingest_source(target_config, Workspace.from_config(target_config), bank, ["ingest"]):
            summaries.append(pipeline.snapshot(target_config))
    assert "bulk import" in caplog.text
    assert summaries[0] == summaries[1]


@pytest.mark.parametrize("sparse_threshold", [10, 0])
def test_snapshot_fingerprint_is_independent_of_internal_ids(
    config, database, bank, bank_transactions, tmp_path, monkeypatch, sparse_threshold
):
    monkeypatch.setattr(scan, "MAX_IDS_PER_RELATIONSHIP", sparse_threshold)
    monkeypatch.setattr(scan, "IDS_PER_CHUNK", 700)
    database.query("UNWIND range(1, 3000) AS i CREATE (:Other {id: i})-[:KNOWS]->(:Entity {name: i})")
    database.query("MATCH (n:Other) WHERE n.id % 3 > 0 DETACH DELETE n")
    pipeline.ingest(config, write_parquet_source(tmp_path / "a.parquet", bank_transactions))
    assert pipeline.snapshot(config)["snapshot"] == write_test_snapshot(tmp_path, bank_transactions).fingerprint


def test_snapshot_window_includes_start_and_excludes_end(config, database, valid_csv_path):
    pipeline.ingest(config, Table(str(valid_csv_path)))
    database.query("CREATE (:Entity:account {id: 'idle', type: 'account', score: 1.5})")
    summary = pipeline.snapshot(replace(config, snapshot=SnapshotConfig("2025-03-17", "2025-05-23")))
    nodes = Snapshot(Path(config.workspace, "snapshots/latest")).read_nodes("account").sort_by("id").to_pydict()
    assert summary["transactions"] == 3
    assert (nodes["id"], nodes["score"]) == (["007", "7", "D'Arcy & Co", "NULL", "idle"], [None] * 4 + [1.5])
    with pytest.raises(InputError, match=r"snapshot\.start"):
        pipeline.snapshot(replace(config, snapshot=SnapshotConfig("2030-01-01")))


def test_ingest_rejects_graph_with_conflicting_user_nodes(config, database, valid_csv_path):
    database.query("CREATE (:account {id: '7', type: 'savings'})")
    with pytest.raises(InputError, match="nodes of its own"):
        pipeline.ingest(config, Table(str(valid_csv_path)))
    assert count_nodes_and_payments(database) == (1, 0)


def test_unknown_attribute_stops_run_before_it_writes(config, database, valid_csv_path):
    with pytest.raises(InputError, match="regoin"):
        pipeline.run(replace(config, features=FeaturesConfig(attributes=("regoin",))), Table(str(valid_csv_path)))
    assert count_nodes_and_payments(database) == (0, 0)
