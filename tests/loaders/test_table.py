"""The table loader's column mappings, labels, node attributes, additional tables and presets."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from graphsage_dist.loaders.table import Columns, NodeTable, Table
from table_files import build_header, read_columns, read_path, write_file

from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError
from graphsage_dist.pipeline import inspect
from graphsage_dist.source import LoadHistory


def test_plain_csv_keeps_ids_as_text_and_keeps_duplicate_rows(valid_csv_path):
    columns = read_path(valid_csv_path)
    assert columns["source"] == ["007", "007", "7", "7", "18014398509481985"]
    assert columns["target"][1] == "NULL"
    summary = inspect(Table(str(valid_csv_path)))
    assert summary.pop("mapping")["amount"] == {"column": "amount", "read_as": "number"}
    assert summary == {
        "transactions": 5,
        "nodes": 7,
        "total_amount": 2374.7,
        "first": "2025-03-04T00:00:00Z",
        "last": "2025-05-23T00:00:00Z",
        "skipped": 0,
        "node_types": {"account": 7},
        "edge_types": {"account-PAID->account": 5},
        "repeated": 0,
        "rejected": 0,
        "files": 1,
        "attribute_rows": 0,
        "labels": [],
    }


def test_mapping_by_position_requires_header_setting(tmp_path):
    lines = ["x;y;1;2025-01-01;", "a;b;1;2025-01-01;", "a;b;1;2025-01-01;", "a;b;2;2025-01-01;memo"]
    path = write_file(tmp_path / "a.csv", "\n".join(lines))
    mapping = Columns(source="#1", target="#2", amount="#3", timestamp="#4")
    with pytest.raises(InputError, match=r"data\.header"):
        read_path(path, columns=mapping)
    assert read_path(path, columns=mapping, header=False)["amount"] == [1, 1, 1, 2]
    assert read_path(path, columns=mapping, header=True)["amount"] == [1, 1, 2]


def test_colliding_column_names_are_renamed_and_duplicate_label_stays_label(tmp_path):
    header = "source,to,amount,timestamp,target,target_column,is.fraud,is.fraud,disputed\n"
    path = write_file(tmp_path / "a.csv", header + "a,b,1,2025-01-01,1,2,0,0,")
    source = Table(path, Columns(target="to"))
    columns = read_columns(source)
    assert columns["target_column_column"] == [1]
    assert columns["target_column"] == [2]
    assert inspect(replace(source, labels=("disputed",)))["labels"] == ["is.fraud", "is.fraud_8"]


def test_mapped_or_missing_label_column_raises_error(tmp_path):
    path = write_file(tmp_path / "a.csv", build_header("Is Fraud?") + "a,b,1,2025-01-01,No")
    with pytest.raises(InputError, match="is a label"):
        read_path(path, columns=Columns(relationship="Is Fraud?"))
    with pytest.raises(InputError, match=r"data\.labels names 'chargeback'"):
        inspect(Table(str(path), labels=("chargeback",)))


def test_duplicate_attribute_rows_are_merged(tmp_path):
    path = write_file(tmp_path / "nodes.csv", "ID,age,postcode\n007,31,01234\n\n7,,99\n7,,99\n")
    attributes = Table(nodes=str(path)).attributes()
    assert attributes.to_pydict() == {"id": ["007", "7"], "age": [31, None], "postcode": ["01234", "99"]}


def test_conflicting_attribute_rows_raise_error(tmp_path):
    path = write_file(tmp_path / "nodes.csv", "id,age\n7,1\n7,2\n")
    with pytest.raises(InputError, match="differing rows"):
        Table(nodes=str(path)).attributes()


def test_overrides_configure_additional_edge_and_node_tables(tmp_path, valid_csv_path):
    devices_path = write_file(tmp_path / "d (1).csv", "Account,Device\n007,1\n7,1\n,\n")
    ages_path = write_file(tmp_path / "p.csv", "no,age\n7,40\n007,NA")
    labels_path = write_file(tmp_path / "r.csv", "id,bad\n7,true")
    partial_overrides = [
        f"data.tables.links.path={devices_path}",
        "data.tables.links.columns.source=account",
        "data.tables.links.columns.target=device",
    ]
    overrides = [
        f"data.path={valid_csv_path}",
        "data.labels=[bad]",
        *partial_overrides,
        "data.tables.links.columns.amount=null",
        "data.tables.links.columns.timestamp=null",
        "data.tables.links.target_type=device",
        "data.tables.links.relationship=USES",
        f"data.node_tables.a.path={ages_path}",
        "data.node_tables.a.id=no",
        f"data.nodes={labels_path}",
    ]
    source = compose_settings(overrides).source
    summary = inspect(source)
    assert summary["edge_types"] == {"account-PAID->account": 5, "account-USES->device": 2}
    assert summary["total_amount"] == 2374.7
    assert summary["skipped"] == 1
    assert summary["labels"] == ["bad"]
    assert summary["mapping"]["links: target"]["column"] == "Device"
    assert source.attributes().to_pydict() == {"id": ["7", "007"], "age": [40, None], "bad": [True, None]}

    with pytest.raises(InputError, match=r"data\.tables\.links\.columns\.amount=NAME, or null"):
        inspect(compose_settings(partial_overrides).source)
    with pytest.raises(InputError, match=r"Did you mean data\.tables\.links\.path"):
        compose_settings(["data.tables.links.pth=a.csv"])
    typed_table = NodeTable(str(ages_path), id="no", type="account")
    with pytest.raises(InputError, match="all must"):
        Table(nodes=str(labels_path), node_tables={"a": typed_table}).attributes()


@pytest.mark.parametrize(
    ("preset", "content", "expected_endpoints", "expected_label"),
    [
        (
            "flat",
            "account_id,merchant_id,amount,timestamp,channel,is_fraud\n5,5,2.50,2022-09-01 06:20,web,0",
            ("account", "5", "merchant", "5"),
            "is_fraud",
        ),
        (
            "handbook",
            "TRANSACTION_ID,TX_DATETIME,CUSTOMER_ID,TERMINAL_ID,TX_AMOUNT,TX_FRAUD\n0,2022-09-01 06:20:00,5,5,2.5,0",
            ("customer", "5", "terminal", "5"),
            "TX_FRAUD",
        ),
        (
            "ibm_aml",
            "Timestamp,From Bank,Account,To Bank,Account,Amount Received,Receiving Currency,Amount Paid,"
            "Payment Currency,Payment Format,Is Laundering\n"
            "2022/09/01 06:20,07,80E1,007,80E2,2.50,Euro,2.50,Euro,ACH,0",
            ("account", "7-80E1", "account", "7-80E2"),
            "Is Laundering",
        ),
        (
            "tabformer",
            "User,Card,Year,Month,Day,Time,Amount,Use Chip,Merchant Name,Merchant City,Merchant State,Zip,MCC,Errors?,"
            "Is Fraud?\n3,0,2022,9,1,06:20,$2.50,Swipe Transaction,-1234567890123456789,Bath,ME,4530.0,5411,,No",
            ("card", "3-0", "merchant", "-1234567890123456789"),
            "Is Fraud?",
        ),
    ],
)
def test_preset_maps_columns_of_its_dataset(tmp_path, preset, content, expected_endpoints, expected_label):
    path = write_file(tmp_path / "a.csv", content)
    source = compose_settings([f"data={preset}", f"data.path={path}"]).source
    row = {name: values[0] for name, values in read_columns(source).items()}
    assert (row["source_type"], row["source"], row["target_type"], row["target"]) == expected_endpoints
    assert row["amount"] == 2.5
    assert row["timestamp"] == datetime(2022, 9, 1, 6, 20, tzinfo=UTC)
    assert inspect(source)["labels"] == [expected_label]

    write_file(path, "\n".join(line.rpartition(",")[0] for line in content.splitlines()))
    unlabelled_summary = inspect(source)
    assert (unlabelled_summary["transactions"], unlabelled_summary["labels"]) == (1, [])


def test_missing_label_is_an_error_only_if_command_line_names_it_for_the_first_time(valid_csv_path, caplog):
    def build_source(labels):
        return compose_settings(["data=table", f"data.path={valid_csv_path}", f"data.labels=[{labels}]"]).source

    with pytest.raises(InputError, match=r"data\.labels names 'disputed'"):
        inspect(build_source("disputed"))
    assert inspect(build_source("dispute*"))["labels"] == []
    assert "no column matches 'dispute*'" in caplog.text
    history = LoadHistory([("earlier.csv", {"file_columns": ["Disputed"], "endpoint_columns": []})])
    assert inspect(build_source("disputed").apply_history(history, (), reuse_settings=False))["labels"] == []
