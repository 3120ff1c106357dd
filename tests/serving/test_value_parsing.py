"""A request's values are parsed as `ingest` parses a CSV file."""

import csv

import numpy as np
import pyarrow as pa
import pytest
from graphsage_dist.loaders.table import Table

from graphsage_dist.errors import InputError
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.serving.overlay import _build_column
from graphsage_dist.serving.request_models import PaymentModel
from graphsage_dist.serving.request_subgraph import NodeLookup
from graphsage_dist.serving.value_parsing import ColumnParser

PAYMENT = {"source": "a", "target": "b", "amount": "12.5", "timestamp": "2024-04-09T10:00:00Z"}
COLUMNS = {"channel": "web", "is_abroad": "false", "distance": "3.5", "opened": "2020-01-31", "shop": "shop 1"}
ENCODERS = [
    ColumnEncoder("timestamp", "moment", []),
    ColumnEncoder("channel", "category", ["5411", "NA", "web"]),
    ColumnEncoder("is_abroad", "category", ["false", "true"]),
    ColumnEncoder("distance", "number", [], 0, 1e6),
    ColumnEncoder("opened", "date", [], 0, 1e6),
    ColumnEncoder("shop", "hashed", []),
]
PARSER = ColumnParser(ENCODERS, iter([pa.table({"shop": ["shop 1"]})]))


def ingest_rows(directory, *rows):
    """Return the table that the loader reads from a CSV file of `rows`."""
    with (directory / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return pa.concat_tables(table for table, _ in Table(str(directory / "rows.csv")).transactions())


def parse_payment(**fields):
    payment = PaymentModel(**PAYMENT | fields).to_transaction("payment")
    return NodeLookup(pa.table({"type": ["account"], "id": ["padded  "]})).trim_endpoints(payment)


@pytest.mark.parametrize(
    ("field_name", "values"),
    [
        ("source", [" a ", 123, "007", 10**30]),
        ("amount", [12, 1.5, " 12.50 ", "£1,250.00", "(85.00)", "1.250,00", "1e3"]),
        ("timestamp", ["20240409", 20240409, 1712656800, "1712656800123", "31/01/2024 1:30 pm", " 9 Apr 2024 "]),
        ("timestamp", ["2024-04-09", "2024-04-09 10:00:00", "2024-04-09T10:00:00.1239+05:30", "2024-04-09T10:00"]),
        ("timestamp", ["1969-12-31T23:59:59.999999999Z", "2016-12-31T23:59:60Z", "2024-04-09T10:00:00-0330"]),
    ],
)
def test_payment_field_equals_the_ingested_value(tmp_path, field_name, values):
    for value in values:
        table = ingest_rows(tmp_path, PAYMENT | {field_name: value})
        payment = parse_payment(**{field_name: value})
        assert payment.source == ("account", table["source"][0].as_py())
        assert payment.amount == table["amount"][0].as_py()
        assert payment.time == table["timestamp"][0].value // 1000


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("channel", ["web", " web\xa0", "WEB", "NA", "", 5411]),
        ("is_abroad", ["TRUE", " False ", True, "N/A"]),
        ("distance", [" 7 ", "1,250.5", 7, 2.5, "NaN", "", "1.5e3"]),
        ("opened", ["2024-04-09", " 2024-04-09T10:00:00+02:00"]),
        ("shop", [" shop 2 ", "SHOP 2", 12]),
    ],
)
def test_column_has_the_same_encoding_as_the_ingested_value(tmp_path, name, values):
    [encoder] = [encoder for encoder in ENCODERS if encoder.name == name]
    for value in values:
        table = ingest_rows(tmp_path, PAYMENT | COLUMNS | {name: value}, PAYMENT | COLUMNS)
        parsed_value = PARSER.parse_columns("columns", COLUMNS | {name: value}, is_link=False)[name]
        actual = encoder.encode(pa.chunked_array([_build_column(encoder, [parsed_value])]))
        np.testing.assert_array_equal(actual, encoder.encode(table[name][:1]), err_msg=repr(value))


@pytest.mark.parametrize("value", ["31/01/2024", "31 Jan 2024", "20240131", 20240131])
def test_date_column_is_converted_to_iso_text(value):
    assert PARSER.parse_columns("columns", COLUMNS | {"opened": value}, False)["opened"].startswith("2024-01-31")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"timestamp": "9999-12-31T23:59:59Z"}, "payment.timestamp: '9999.* is not between 1900 and 2300"),
        ({"timestamp": "04/09/2024"}, "'04/09/2024' may have the day or the month first. Send a time"),
        ({"timestamp": "2024-02-30"}, "is not a time"),
        ({"timestamp": 10**30}, "payment.timestamp"),
        ({"timestamp": True}, "payment.timestamp"),
        ({"amount": "1,250"}, "may be for decimals or thousands. Send a JSON number"),
        ({"amount": float("nan")}, "payment.amount: 'nan' is not an amount"),
        ({"amount": 10**400}, "is not an amount"),
        ({"amount": [1]}, "neither text nor a number"),
        ({"source": " "}, "payment.source is empty"),
        ({"source": "9.0072E+15"}, "a spreadsheet has rounded"),
        ({"target": 1.5}, "not an exact id"),
        ({"target": "b" * 4001}, "longer than 4000"),
    ],
)
def test_invalid_payment_field_is_named_with_the_cause(fields, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_payment(**fields)


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"channel": "web", "shop": None}, "lacks 'is_abroad', 'distance', 'opened'.* or null"),
        (COLUMNS | {"chanel": "web"}, "does not use the column 'chanel'"),
        (COLUMNS | {"distance": "far"}, "columns.distance: 'far' is not a number"),
        (COLUMNS | {"distance": True}, "columns.distance: 'true' is not a number"),
        (COLUMNS | {"distance": "1,250"}, "decimals or thousands"),
        (COLUMNS | {"opened": "04/09/2024"}, "columns.opened: .* the day or the month first"),
        (COLUMNS | {"channel": {}}, "neither text nor a number"),
    ],
)
def test_absent_or_invalid_column_is_named(columns, expected_message):
    with pytest.raises(InputError, match=expected_message):
        PARSER.parse_columns("columns", columns, is_link=False)


def test_null_and_a_links_absent_columns_are_missing_values():
    expected = dict.fromkeys(COLUMNS)
    assert PARSER.parse_columns("columns", expected, is_link=False) == expected
    assert PARSER.parse_columns("columns", {}, is_link=True) == expected


def test_padding_is_kept_where_the_stored_values_have_it():
    payment = parse_payment(source="padded  ", target=123.0)
    assert (payment.source, payment.target) == (("account", "padded  "), ("account", "123"))
    encoders = [ColumnEncoder("channel", "category", ["web  "]), ColumnEncoder("shop", "hashed", [])]
    columns = {"channel": "web  ", "shop": "shop 2  "}
    parser = ColumnParser(encoders, iter([pa.table({"shop": ["shop 1  "]})]))
    assert parser.parse_columns("columns", columns, is_link=False) == columns
