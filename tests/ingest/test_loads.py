"""Overlapping exports, several files, links, rejects and labels, and unloading a file."""

import csv
import io
import json
from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import VALID_CSV, run_cli
from graphsage_dist.loaders.table import Columns, EdgeTable, Table
from hypothesis import given, settings
from hypothesis import strategies as st

from graphsage_dist import pipeline
from graphsage_dist.config import Config, FeaturesConfig, SnapshotConfig, TrainConfig
from graphsage_dist.database.write import bulk_import as bulk
from graphsage_dist.database.write import transactions as writer
from graphsage_dist.database.write import unload
from graphsage_dist.errors import InputError

LINK_COLUMNS = Columns(amount=None, timestamp=None)


def write_export(path, numbers, extra_lines=""):
    """Write one payment for each of the `numbers`, which is both its id and its amount, and return the source."""
    rows = [f"{number},a{number % 3},m{number},{number},2025-01-01 00:00:0{number % 10}.000123" for number in numbers]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["transaction_id,source,target,amount,timestamp", *rows, extra_lines]))
    return Table(str(path))


def list_amounts(config):
    return [amount for (amount,) in pipeline.cypher(config, "MATCH ()-[r]->() RETURN r.amount ORDER BY r.amount").rows]


def test_overlapping_exports_add_each_payment_once_and_either_can_be_unloaded(config, database, tmp_path):
    first = write_export(tmp_path / "a.csv", [1, 2, 3, 3])
    second = write_export(
        tmp_path / "b.csv", [2, 3, 4], "x-5,a1,m5,5,2025-01-02\n,a1,m6,6,2025-01-02"
    )  # its ids are text
    assert [pipeline.ingest(config, source)["added"] for source in (first, second, first, second)] == [3, 3, 0, 0]
    assert list_amounts(config) == [1, 2, 3, 4, 5, 6]
    assert [row[1] for row in pipeline.loads(config).rows] == [3, 5]
    assert pipeline.unload(config, first) == {
        "removed": 1,
        "kept_for_other_loads": 2,
        "removed_nodes": 1,
        "restored": 0,
    }
    assert list_amounts(config) == [2, 3, 4, 5, 6]
    assert [pipeline.ingest(config, source)["added"] for source in (second, first)] == [0, 1]
    pipeline.unload(config, next(int(row[0]) for row in pipeline.loads(config).rows if row[-2] == second.path))
    assert list_amounts(config) == [1, 2, 3]
    with pytest.raises(InputError, match=r"does not have .*b\.csv"):
        pipeline.unload(config, second)
    pipeline.unload(config, first)
    assert database.query("MATCH (n:Entity) RETURN count(n)")[0][0] == 0


def test_conflicting_transaction_id_is_rejected_across_files_but_allowed_within_one(config, database, tmp_path):
    fee = "1,a1,bank,0.5,2025-01-01"
    pipeline.ingest(config, write_export(tmp_path / "a.csv", [1], fee))
    assert pipeline.ingest(config, write_export(tmp_path / "b.csv", [1, 2], fee))["added"] == 1
    conflicting_source = write_export(tmp_path / "c.csv", [3], "2,a1,m9,9,2025-02-01")
    with pytest.raises(InputError, match=r"id 2, which the graph has.*data\.corrections=true.*transaction_id=null"):
        pipeline.ingest(config, conflicting_source)
    assert list_amounts(config) == [0.5, 1, 2]
    pipeline.ingest(config, replace(conflicting_source, columns=Columns(transaction_id=None)))
    assert list_amounts(config) == [0.5, 1, 2, 3, 9]


def test_equal_payments_are_distinct_only_if_their_ids_differ(config, database, tmp_path):
    first, second = (write_export(tmp_path / f"{name}.csv", [], f"{name},a,b,5,2025-01-01") for name in ("T1", "T2"))
    assert pipeline.inspect(Table(str(tmp_path / "T*.csv")))["transactions"] == 2
    without_ids = replace(first, drop=("transaction_id",))
    assert [pipeline.ingest(config, source)["added"] for source in (first, second, without_ids)] == [1, 1, 0]
    assert sum(pipeline.unload(config, source)["removed"] for source in (second, first, without_ids)) == 2
    assert [pipeline.ingest(config, source)["added"] for source in (without_ids, first)] == [1, 0]


def write_daily_payments(path, numbers, time_of_day="", copies=2):
    """Write five payments without ids for each day, the first of them `copies` times, and return the source."""
    rows = [
        f"a{number},m,{day},2025-01-{day:02}{time_of_day}" for day in numbers for number in [*[0] * copies, 1, 2, 3, 4]
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["source,target,amount,timestamp", *rows]))
    return Table(str(path))


@pytest.mark.parametrize("is_one_command", [False, True])
def test_exports_that_overlap_without_ids_add_each_payment_once(config, database, tmp_path, is_one_command):
    first, second = (
        write_daily_payments(tmp_path / "in/a.csv", [1, 2, 3]),
        write_daily_payments(tmp_path / "in/b.csv", [2, 3, 4], copies=3),
    )
    sources = [Table(str(tmp_path / "in"))] if is_one_command else [first, second, second]
    for source in sources:
        pipeline.ingest(config, source)
    assert list_amounts(config) == [1] * 6 + [2] * 7 + [3] * 7 + [4] * 7
    assert pipeline.inspect(Table(str(tmp_path / "in")))["transactions"] == 27
    assert pipeline.unload(config, first)["kept_for_other_loads"] == 12
    assert list_amounts(config) == [2] * 7 + [3] * 7 + [4] * 7


def test_few_equal_rows_of_two_files_are_decided_by_the_user(config, database, tmp_path):
    pipeline.ingest(config, write_daily_payments(tmp_path / "a.csv", [1, 2]))
    unclear = write_daily_payments(tmp_path / "b.csv", [2, 3])
    with pytest.raises(InputError, match=r"b\.csv and .*a\.csv have 6 of 6 row.*2025-01-02.*data\.overlap=true"):
        pipeline.ingest(config, unclear)
    for overlap, added in ((True, 6), (False, 12)):
        assert pipeline.ingest(config, replace(unclear, overlap=overlap))["added"] == added
        assert pipeline.unload(config, unclear)["removed"] == added


def test_mismatched_ids_settings_types_and_labels_log_warnings(config, database, valid_csv_path, tmp_path, caplog):
    (tmp_path / "nodes.csv").write_text("id,age\n07,40")
    pipeline.ingest(config, Table(str(valid_csv_path), nodes=str(tmp_path / "nodes.csv")))
    pipeline.ingest(config, Table(str(valid_csv_path), source_type="card"))
    assert [row[6] for row in pipeline.loads(config).rows] == [["account"], ["card"]]
    pipeline.cypher(config, "MATCH (n:Acount) RETURN n")
    ids, mapping, types, label = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "like ['07'], and the transactions' like ['007'" in ids
    assert "was loaded before with another data.source_type" in mapping
    assert "new node types: card. The graph has account" in types and "Acount" in label


def test_later_attributes_keep_existing_values_and_require_an_unambiguous_node(config, database, tmp_path):
    def ingest_attributes(text):
        (tmp_path / "nodes.csv").write_text(text)
        pipeline.ingest(config, Table(nodes=str(tmp_path / "nodes.csv")))

    pipeline.ingest(config, replace(write_export(tmp_path / "a.csv", [1], "2,x,x,1,2025-01-01"), target_type="shop"))
    ingest_attributes("id,age\na1,40")
    ingest_attributes("id,age,score\na1,,7\nm1,3,")
    with pytest.raises(InputError, match="`type` column"):
        ingest_attributes("id,age\na1,1\nx,1")
    assert pipeline.cypher(config, "MATCH (n {id: 'a1'}) RETURN n.age, n.score").rows == [[40, 7]]


def test_interrupted_loads_and_unloads_of_overlapping_files_resume(config, database, tmp_path, monkeypatch):
    first, second = write_export(tmp_path / "a.csv", range(10)), write_export(tmp_path / "b.csv", range(5, 25))
    pipeline.ingest(config, first)
    initial_count = pipeline.snapshot(config)["transactions"]
    monkeypatch.setattr(writer, "BATCH_CELLS", 44)
    monkeypatch.setattr(unload, "BATCH_ROWS", 4)

    def interrupt_fourth_call(module, name, command):
        original = getattr(module, name)
        calls = []

        def count_call_and_interrupt(*arguments, **keywords):
            result = original(*arguments, **keywords)
            calls.append(result)
            if len(calls) == 4:
                raise KeyboardInterrupt
            return result

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(module, name, count_call_and_interrupt)
            command(config, second)
        assert len(list_amounts(config)) > pipeline.snapshot(config)["transactions"] == initial_count

    interrupt_fourth_call(writer, "_append_batch", pipeline.ingest)
    pipeline.ingest(config, second)
    assert list_amounts(config) == list(range(25))
    interrupt_fourth_call(unload, "_remove_batch", pipeline.unload)
    assert [row[-1] for row in pipeline.loads(config).rows] == ["committed", "removing"]
    pipeline.unload(config, second)
    assert list_amounts(config) == list(range(10))


def test_bulk_import_of_directory_records_one_load_per_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(bulk, "MIN_ROW_COUNT", 1)
    caplog.set_level("INFO", "graphsage_dist")
    config = Config(workspace=str(tmp_path / "own"))
    first = write_export(tmp_path / "in/1.csv", [1, 2, 3])
    write_export(tmp_path / "in/2.csv", [3, 4])
    (tmp_path / "links.csv").write_text("source,target,kind\na1,d,phone\n")
    source = Table(
        str(tmp_path / "in"),
        tables={"links": EdgeTable(str(tmp_path / "links.csv"), LINK_COLUMNS, relationship="USES")},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphsage_dist.database.server.process.LocalServer.stop_if_unused", lambda server: False)
        assert pipeline.ingest(config, source)["added"] == 5
        write_export(tmp_path / "in/3.csv", [4, 5])
        assert pipeline.ingest(config, source)["added"] == 1
        pipeline.unload(config, first)
    assert list_amounts(config) == [3, 4, 5, None]
    assert "bulk import" in caplog.text


def test_invalid_file_in_directory_stops_ingest_unless_rejects_are_allowed(config, database, tmp_path):
    write_export(tmp_path / "in/1.csv", [1])
    write_export(tmp_path / "in/2.csv", [2], "3,=cmd,m,lots,2025-01-01")
    arguments = [f"data.path={tmp_path / 'in'}", f"workspace={config.workspace}", f"neo4j.uri={config.neo4j.uri}"]
    arguments.append(f"neo4j.password_file={config.neo4j.password_file}")
    assert "2.csv, row 3, column 'amount'" in run_cli("ingest", *arguments, check=False).stderr
    with pytest.raises(InputError, match="not a file of rejected rows"):
        pipeline.ingest(
            config, Table(str(tmp_path / "in/2.csv"), rejects=str(write_export(tmp_path / "mine.csv", [9]).path))
        )
    assert list_amounts(config) == []
    rejects = tmp_path / "in/rejects.csv"
    assert pipeline.inspect(Table(str(tmp_path / "in"), rejects=str(rejects)))["rejected"] == 1
    assert not rejects.exists()
    assert json.loads(run_cli("ingest", *arguments, f"data.rejects={rejects}").stdout)["rejected"] == 1
    [row] = csv.DictReader(io.StringIO(rejects.read_text()))
    assert (row["row"], row["column"], json.loads(row["content"])["source"]) == ("3", "amount", "=cmd")
    assert json.loads(run_cli("unload", *arguments, f"data.rejects={rejects}").stdout)["removed"] == 2


def test_links_without_amount_or_time_are_in_every_window_and_are_trainable(config, database, valid_csv_path, tmp_path):
    (tmp_path / "links.csv").write_text("source,target\n007,phone\n7,phone\n")
    links = EdgeTable(str(tmp_path / "links.csv"), LINK_COLUMNS, target_type="device", relationship="USES")
    config = replace(config, train=TrainConfig(max_steps=3, batch_size=8, negatives=4))
    assert pipeline.run(config, Table(tables={"links": links}))["published"] == 3
    assert pipeline.run(config, Table(str(valid_csv_path), tables={"links": links}))["published"] == 8
    summary = pipeline.snapshot(replace(config, snapshot=SnapshotConfig("2025-05-01")))
    assert (summary["transactions"], summary["first"]) == (3, "2025-05-23T00:00:00Z")


def test_label_columns_are_excluded_from_features_in_another_workspace(config, database, tmp_path):
    header, *rows = VALID_CSV.splitlines()
    (tmp_path / "a.csv").write_text(
        "\n".join([header + ",disputed,isFraud,route", *(f"{row},1,0,web" for row in rows)])
    )
    pipeline.ingest(config, Table(str(tmp_path / "a.csv"), labels=("disputed",)))
    config = replace(config, workspace=str(tmp_path / "other"), features=FeaturesConfig(transactions=("*",)))
    pipeline.snapshot(config)
    snapshot = pipeline.open_snapshot(config)
    assert (snapshot.labels, snapshot.select_feature_columns(config.features)) == (
        ["disputed", "isFraud"],
        ([], ["route"]),
    )
    for name in snapshot.labels:
        with pytest.raises(InputError, match="is a label"):
            pipeline.train(replace(config, features=FeaturesConfig(transactions=(name,))))


TEXT = st.text(st.characters(codec="utf-8"), min_size=1, max_size=6)
NAMES = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), min_size=1, max_size=6).map("x{}x".format)
ROWS = st.tuples(
    TEXT, TEXT, st.floats(-1e9, 1e9), st.integers(0, 10**12), st.none() | TEXT.map("é{}".format), st.booleans()
)


@settings(max_examples=12)
@given(st.lists(NAMES, min_size=6, max_size=6, unique_by=str.casefold), st.lists(ROWS, min_size=1, max_size=6))
def test_graph_and_snapshot_return_the_written_rows_for_any_ids_and_names(config, database, tmp_path, names, rows):
    database.query("MATCH (n) DETACH DELETE n")
    rows = [
        (source, target, amount, datetime.fromtimestamp(time_ms // 1000, UTC), *rest)
        for source, target, amount, time_ms, *rest in rows
    ]
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), names), tmp_path / "a.parquet")
    pipeline.ingest(config, Table(str(tmp_path / "a.parquet"), Columns(*names[:4])))
    text = "MATCH (a)-[r]->(b) RETURN a.id, b.id, r.amount, r.timestamp, r[$names[4]], r[$names[5]]"
    graph_rows = [
        (source, target, amount, time.to_native(), *rest)
        for source, target, amount, time, *rest in database.query(text, names=names)
    ]

    pipeline.snapshot(replace(config, snapshot=SnapshotConfig(columns=tuple(names[4:]))))
    snapshot = pipeline.open_snapshot(config)
    snapshot_rows = []
    ids = snapshot.read_nodes("account")["id"].to_pylist()
    for chunk, table in snapshot.iter_transactions_with_columns(
        snapshot.schema.edge_types[0], ["amount", "timestamp", *snapshot.columns]
    ):
        for source, target, row in zip(chunk.source, chunk.target, table.to_pylist(), strict=True):
            snapshot_rows.append(
                (ids[source], ids[target], row["amount"], row["timestamp"], row.get(names[4]), row[names[5]])
            )
    for actual_rows in (graph_rows, snapshot_rows):
        assert len(actual_rows) == len(rows)
        assert all(actual_rows.count(row) == rows.count(row) for row in rows)
