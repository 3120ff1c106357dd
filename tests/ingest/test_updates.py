"""Late labels, corrections, and what `unload` and a delete in Cypher leave."""

from dataclasses import replace
from datetime import timedelta

import pytest
from graphsage_dist.loaders.table import Columns, Table
from small_bank import add_columns, count_payments, list_load_states, make_week, query_value, write_table

from graphsage_dist import pipeline
from graphsage_dist.database.write import bulk_import as bulk
from graphsage_dist.errors import InputError

ROWS = add_columns(make_week(0, 50), transaction_id=int, is_fraud=0)


def list_frauds(database):
    return sorted(query_value(database, "collect(CASE WHEN r.is_fraud = 1 THEN r.transaction_id END)"))


def read_payment(database, transaction_id):
    query = "MATCH (s)-[r {transaction_id: $id}]->(t) RETURN s.id, t.id, r.amount, r.timestamp ORDER BY r.amount"
    return [(*row[:3], row[3].to_native()) for row in database.query(query, id=transaction_id)]


def get_values(row):
    return row["source"], row["target"], row["amount"], row["timestamp"]


def test_file_is_not_doubled_after_its_first_sender_is_deleted(config, database, tmp_path):
    table = write_table(tmp_path / "a.csv", make_week(0))
    pipeline.ingest(config, table)
    database.query("MATCH (n:Entity {id: $id}) DETACH DELETE n", id=make_week(0)[0]["source"])
    expected_count = count_payments(database)
    assert pipeline.ingest(config, table)["added"] == 0
    assert count_payments(database) == expected_count < 500
    database.query("MATCH (n:Entity) DETACH DELETE n")
    assert pipeline.ingest(config, table)["added"] == 500


@pytest.mark.parametrize("drop", [(), ("transaction_id",)])
def test_same_payments_with_new_labels_are_updated_and_survive_unload_of_first_file(config, database, tmp_path, drop):
    first = write_table(tmp_path / "in/1.csv", ROWS, drop=drop)
    pipeline.ingest(config, first)
    second = write_table(
        tmp_path / "in/2.csv", add_columns(ROWS, is_fraud=lambda index: int(index < 3))[::-1], drop=drop
    )
    result = pipeline.ingest(config, second)
    assert (result["added"], result["updated"]) == (0, 3)
    assert pipeline.ingest(config, Table(str(tmp_path / "in"), drop=drop))["updated"] == 0
    assert pipeline.unload(config, first)["removed"] == 0
    assert (count_payments(database), query_value(database, "sum(r.is_fraud)")) == (50, 3)
    assert list_load_states(config) == [("1.csv", "removed"), ("2.csv", "committed")]


def test_overwritten_file_can_return_to_an_earlier_value(config, database, tmp_path):
    for label in (0, 1, 0):
        pipeline.ingest(config, write_table(tmp_path / "a.csv", add_columns(ROWS, is_fraud=label)))
        assert query_value(database, "sum(r.is_fraud)") == 50 * label


def test_equal_rows_keep_their_own_values_when_they_are_reordered(config, database, tmp_path):
    rows = add_columns(make_week(0, 1) * 3, memo=lambda index: f"memo {index}", is_fraud=0)
    pipeline.ingest(config, write_table(tmp_path / "a.csv", rows))
    rows[1]["is_fraud"] = 1
    assert pipeline.ingest(config, write_table(tmp_path / "b.csv", rows[::-1]))["updated"] == 1


def test_update_table_sets_labels_that_unload_restores(config, database, tmp_path):
    pipeline.ingest(config, write_table(tmp_path / "a.csv", ROWS[:40]))
    labels = [
        {"transaction_id": index, "is_fraud": label}
        for index, label in ((1, 1), (2, 1), (2, 1), (3, 0), (4, ""), (45, 1))
    ]
    table = write_table(tmp_path / "labels.csv", labels)
    assert pipeline.inspect(table)["update_rows"] == 5
    result = pipeline.ingest(config, table)
    assert (result["updated"], result["unmatched"], list_frauds(database)) == (2, 1, [1, 2])
    pipeline.ingest(config, write_table(tmp_path / "cleared.csv", [{"transaction_id": 2, "is_fraud": 0}]))
    assert pipeline.ingest(config, write_table(tmp_path / "b.csv", ROWS))["updated"] == 0  # it still says 0 for all
    assert pipeline.ingest(config, table)["updated"] == 1
    assert list_frauds(database) == [1, 45]
    assert pipeline.unload(config, table)["restored"] == 2
    assert list_frauds(database) == [] and count_payments(database) == 50


def test_update_table_column_updates_the_property_in_its_stored_spelling(config, database, tmp_path):
    pipeline.ingest(config, write_table(tmp_path / "a.csv", ROWS))
    pipeline.ingest(config, write_table(tmp_path / "labels.csv", [{"Transaction ID": 3, "Is Fraud": 1}]))
    assert list_frauds(database) == [3]


def test_update_table_applies_again_to_payments_that_were_unloaded(config, database, tmp_path, caplog):
    table = write_table(tmp_path / "a.csv", ROWS)
    labels = write_table(tmp_path / "labels.csv", [{"transaction_id": 3, "is_fraud": 1}])
    pipeline.ingest(config, table)
    pipeline.ingest(config, labels)
    pipeline.unload(config, table)
    assert "labels.csv had updated 1 of these payments" in caplog.text
    pipeline.ingest(config, table)
    assert pipeline.ingest(config, labels)["updated"] == 1


def test_files_of_a_directory_apply_in_the_order_of_their_numbers(config, database, tmp_path):
    write_table(tmp_path / "in/payments.csv", ROWS)
    for number in (9, 10):
        write_table(tmp_path / f"in/labels-{number}.csv", [{"transaction_id": 3, "week": number}])
    pipeline.ingest(config, Table(str(tmp_path / "in")))
    assert query_value(database, "max(r.week)") == 10


def test_ambiguous_update_table_is_rejected(config, database, tmp_path):
    pipeline.ingest(config, write_table(tmp_path / "a.csv", ROWS))
    pipeline.ingest(config, write_table(tmp_path / "b.csv", ROWS[1:2], relationship="SENT"))
    for rows, message in (
        ([(0, 1), (1, 1)], "Add a column relationship"),
        ([(0, 1), (0, 0)], "the id 0 differing rows"),
        ([(999, 1)], "none of its ids"),
        ([(0, 1), ("", 1)], "row 3, column 'transaction_id'"),
    ):
        labels = [{"transaction_id": transaction_id, "is_fraud": label} for transaction_id, label in rows]
        with pytest.raises(InputError, match=message):
            pipeline.ingest(config, write_table(tmp_path / "labels.csv", labels))
        assert list_frauds(database) == []
    labels = [{"transaction_id": 1, "relationship": "SENT", "is_fraud": 1}]
    assert pipeline.ingest(config, write_table(tmp_path / "labels.csv", labels))["updated"] == 1


def test_payments_without_their_column_mapping_are_not_read_as_an_update_table(config, database, tmp_path):
    rows = [{"transaction_id": 1, "card": "4111", "shop": "m", "value": 5, "day": "2024-01-31"}]
    pipeline.ingest(config, write_table(tmp_path / "a.csv", rows, columns=Columns("card", "shop", "value", "day")))
    with pytest.raises(InputError, match=r"data\.columns\.source=card"):
        pipeline.ingest(config, write_table(tmp_path / "b.csv", rows))


@pytest.mark.parametrize(
    "change",
    [
        {"amount": 0.0},
        {"timestamp": ROWS[7]["timestamp"] - timedelta(days=20_000, microseconds=7)},
        {"target": "new shop"},
        {"target": "new shop", "target_type": "merchant"},
    ],
    ids=["reversal", "time", "counterparty", "counterparty of another type"],
)
def test_correction_needs_its_setting_and_unload_undoes_it(config, database, tmp_path, change):
    pipeline.ingest(config, write_table(tmp_path / "a.csv", ROWS))
    correction = write_table(tmp_path / "b.csv", [ROWS[7] | change])
    with pytest.raises(InputError, match=r"id 7.*data\.corrections=true") as error_info:
        pipeline.ingest(config, correction)
    assert "unload" not in str(error_info.value)
    result = pipeline.ingest(config, replace(correction, corrections=True))
    assert (result["added"], result["corrected"], count_payments(database)) == (0, 1, 50)
    assert read_payment(database, 7) == [get_values(ROWS[7] | change)]
    assert pipeline.ingest(config, Table(str(tmp_path / "*.csv")))["added"] == 0
    outdated = write_table(tmp_path / "c.csv", [ROWS[7], ROWS[8] | {"transaction_id": 50}])
    assert pipeline.ingest(config, outdated)["added"] == 1
    assert read_payment(database, 7) == [get_values(ROWS[7] | change)]
    assert pipeline.unload(config, correction)["restored"] == 1
    assert read_payment(database, 7) == [get_values(ROWS[7])]
    assert not database.query("MATCH (n:Entity {id: 'new shop'}) RETURN 1")


def test_correction_changes_a_payment_and_not_its_fee(config, database, tmp_path):
    fee = ROWS[0] | {"target": "bank", "amount": 0.5}
    pipeline.ingest(config, write_table(tmp_path / "a.csv", [fee, ROWS[0]]))
    corrected = ROWS[0] | {"amount": 99.0}
    pipeline.ingest(config, write_table(tmp_path / "b.csv", [corrected], corrections=True))
    assert read_payment(database, 0) == [get_values(fee), get_values(corrected)]
    with pytest.raises(InputError, match="resembles several"):
        pipeline.ingest(config, write_table(tmp_path / "c.csv", [fee | {"target": "x", "amount": 1}], corrections=True))
    assert read_payment(database, 0) == [get_values(fee), get_values(corrected)]


def test_corrected_sender_changes_the_most_similar_payment_of_its_id(config, database, tmp_path):
    other_leg = ROWS[0] | {"source": "other sender", "target": "bank", "amount": 0.5}
    pipeline.ingest(config, write_table(tmp_path / "a.csv", [other_leg, ROWS[0]]))
    corrected = ROWS[0] | {"source": "other sender"}
    pipeline.ingest(config, write_table(tmp_path / "b.csv", [corrected], corrections=True))
    assert read_payment(database, 0) == [get_values(other_leg), get_values(corrected)]


def test_first_load_through_the_importer_applies_later_files_in_order(config, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "MIN_ROW_COUNT", 1)
    config = replace(config, neo4j=replace(config.neo4j, uri=None))
    write_table(tmp_path / "in/0-labels.csv", [{"transaction_id": 1, "is_fraud": 1}])
    write_table(tmp_path / "in/1.csv", ROWS[:30])
    write_table(tmp_path / "in/2.csv", [ROWS[0] | {"amount": 0.25}, *ROWS[20:]])
    result = pipeline.ingest(config, Table(str(tmp_path / "in"), corrections=True))
    assert (result["added"], result["corrected"], result["updated"]) == (50, 1, 1)
    query = """MATCH ()-[r]->() WITH count(r) AS count, min(r.amount) AS amount, sum(r.is_fraud) AS frauds
    MATCH (load:GraphsageLoad) RETURN count, amount, frauds, collect(load.state)"""
    assert pipeline.cypher(config, query).rows == [[50, 0.25, 1, ["committed"] * 3]]


def test_unload_keeps_attributes_for_the_corrected_file(config, database, tmp_path):
    pipeline.ingest(config, write_table(tmp_path / "other.csv", make_week(1, 50)))
    nodes = write_table(tmp_path / "nodes.csv", [{"id": "only", "age": 40, "is_fraud": 1}]).path
    wrong_table = write_table(tmp_path / "a.csv", add_columns(ROWS[:1], source="only"))
    pipeline.ingest(config, replace(wrong_table, nodes=nodes))
    assert pipeline.unload(config, wrong_table)["removed"] == 1
    pipeline.snapshot(config)
    assert "only" not in pipeline.open_snapshot(config).read_nodes("account")["id"].to_pylist()
    pipeline.ingest(config, write_table(tmp_path / "a.csv", add_columns(ROWS[:1], source="only", amount=1)))
    pipeline.snapshot(config)
    stored_nodes = pipeline.open_snapshot(config).read_nodes("account").to_pylist()
    assert {"id": "only", "type": "account", "age": 40, "is_fraud": 1} in stored_nodes


def test_dropped_column_stays_out_of_later_loads_and_of_rejects(config, database, tmp_path):
    rejects = tmp_path / "rejects.csv"
    for week, drop in ((0, ("card",)), (1, ())):
        rows = add_columns(make_week(week, 5), card="4111111111111111", amount=lambda index: index or "bad")
        path = tmp_path / f"{week}.csv"
        table = write_table(path, rows, drop=drop, rejects=str(rejects))
        path.write_text(path.read_text() + "a1,4111111111111111\n")
        assert pipeline.ingest(config, table)["rejected"] == 2
    pipeline.ingest(config, write_table(tmp_path / "without.csv", make_week(2, 5)))
    assert query_value(database, "count(r.card)") == 0 and "4111" not in rejects.read_text()
    assert "4111" not in str(pipeline.cypher(config, "MATCH (n) RETURN n").rows)
    rows = add_columns(make_week(3, 5), card="x", memo="y")
    pipeline.ingest(config, write_table(tmp_path / "other.csv", rows, drop=("memo",)))
    assert query_value(database, "[count(r.card), count(r.memo)]") == [0, 0]
    pipeline.ingest(config, write_table(tmp_path / "kept.csv", rows, keep=("memo",)))
    assert query_value(database, "[count(r.card), count(r.memo)]") == [0, 5]


def test_dropped_column_need_not_be_in_every_file(config, database, tmp_path):
    write_table(tmp_path / "in/a.csv", add_columns(ROWS, card="4111"))
    labels = write_table(tmp_path / "in/b.csv", [{"transaction_id": 1, "is_fraud": 1}], drop=("card",))
    assert pipeline.inspect(labels)["update_rows"] == 1
    with pytest.raises(InputError, match=r"no column 'crad'.*data\.drop"):
        pipeline.ingest(config, Table(str(tmp_path / "in"), drop=("crad",)))
    assert pipeline.ingest(config, Table(str(tmp_path / "in"), drop=("card",)))["updated"] == 1


@pytest.mark.parametrize("is_one_command", [True, False])
def test_file_with_a_new_name_can_return_to_an_earlier_value(config, database, tmp_path, is_one_command):
    for index, (amount, label) in enumerate([(15, 0), (0, 1), (15, 0)]):
        rows = [ROWS[0] | {"amount": amount, "is_fraud": label}]
        table = write_table(tmp_path / f"in/{index}.csv", rows, corrections=True)
        if not is_one_command:
            pipeline.ingest(config, table)
    for _ in range(2):
        pipeline.ingest(config, Table(str(tmp_path / "in"), corrections=True))
        assert query_value(database, "collect([r.amount, r.is_fraud])") == [[15, 0]]
    pipeline.unload(config, table)
    assert query_value(database, "collect([r.amount, r.is_fraud])") == [[0, 1]]
