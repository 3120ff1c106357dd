"""The inference of formats, the parsing of cells, and the handling of invalid rows."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from graphsage_dist.loaders.formats import delimited
from graphsage_dist.loaders.table import Table
from table_files import HEADER, build_header, read_path, write_file

from graphsage_dist.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected_time"),
    [
        ("2025-03-14T10:30:00+02:00", (8, 30)),
        ("2025-03-14 10:30:00.250Z", (10, 30, 0, 250_000)),
        ("2025-03-14 10:30:00.123456789", (10, 30, 0, 123_456)),
        ("14/03/2025 10:30 -0330", (14, 0)),
        ("3/14/25 12:05:09 AM", (0, 5, 9)),
        ("3/14/2025 1:05 pm", (13, 5)),
        ("14-Mar-2025", ()),
        ('"March 14, 2025"', ()),
        ("2025/03/14", ()),
        ("20250314", ()),
        ("202503141030", (10, 30)),
        ("20250314103005", (10, 30, 5)),
        ("1741948200", (10, 30)),
        ("1741948200250", (10, 30, 0, 250_000)),
    ],
)
def test_timestamp_notation_is_parsed_as_utc(tmp_path, text, expected_time):
    path = write_file(tmp_path / "a.csv", f"{HEADER}a,b,1,{text}")
    assert read_path(path)["timestamp"] == [datetime(2025, 3, 14, *expected_time, tzinfo=UTC)]


def test_format_inferred_from_last_batch_applies_to_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    ambiguous_row = 'a,b,"1.250",01/02/2025\n'
    unambiguous_row = 'a,b,"2,5",25/02/2025\n'
    columns = read_path(write_file(tmp_path / "a.csv", HEADER + ambiguous_row * 50 + unambiguous_row))
    assert columns["amount"][0] == 1250
    assert columns["timestamp"][0].date() == date(2025, 2, 1)


def test_settings_resolve_ambiguous_amount_and_date(tmp_path):
    path = write_file(tmp_path / "a.csv", HEADER + "a,b,1.250,01/02/2025")
    columns = read_path(path, day_first=False, decimal="point")
    assert columns["amount"] == [1.25]
    assert columns["timestamp"][0].date() == date(2025, 1, 2)


def test_property_columns_use_formats_of_amount_and_timestamp(tmp_path):
    lines = [
        "source;target;amount;timestamp;fee;due;age;code",
        "a;b;1,5;25.01.2025;1.250;01.02.2025;NA;NA",
        "a;b;2;25.01.2025;−3 000,5;;4;GB",
    ]
    columns = read_path(write_file(tmp_path / "a.csv", "\n".join(lines)))
    assert columns["fee"] == [1250.0, -3000.5]
    assert columns["due"] == ["2025-02-01", None]
    assert columns["age"] == [None, 4]
    assert columns["code"] == ["NA", "GB"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "a,b,1,01/02/2025", r"data\.day_first"),
        (HEADER + "a,b,1.250,2025-01-01", r"data\.decimal"),
        (HEADER + "a,b,1,13/02/2025\na,b,1,02/13/2025", "row 3, column 'timestamp'"),
        (HEADER + "a,b,1,2025-02-30", "row 2, column 'timestamp'"),
        (HEADER + "a,b,1,2025-02-03 25:00", "row 2, column 'timestamp'"),
        (HEADER + "a,b,1,45000", "neither a date"),
        ("Title\n" + HEADER + "a,b,1,2025-01-01\n\na,b,lots,2025-01-01", "row 5, column 'amount': 'lots'"),
        (HEADER + "a,b,nan,2025-01-01", "not an amount"),
        (HEADER + "a,b,,2025-01-01", "row 2, column 'amount': it is empty"),
        (HEADER + "a,,1,2025-01-01", "row 2, column 'target': it is empty"),
        (HEADER + "a,b,$1,2025-01-01\na,b,€1,2025-01-01", "one currency"),
        (HEADER + "9.0072E+15,b,1,2025-01-01", "spreadsheet has rounded"),
        (HEADER + "a,b,1,2025-01-01\na,b, Inc,1,2025-01-01", "row 3: it has 5 cells"),
        ("source,payee,amount,timestamp\n", r"data\.columns\.target=NAME"),
        ("source,target,amount,amount,timestamp\n", "2 columns named 'amount'"),
        (HEADER + "a,b,1,25-01-31", "year first"),
        (
            build_header("memo") + 'a,b,1,2025-01-01,"Big Al\na,b,2,2025-01-02,x\n',
            "row 2, column 'memo': a quote opens",
        ),
        ("", "is empty"),
        (b"PAR1 and no more", "Cannot read"),
    ],
)
def test_ambiguous_or_invalid_input_raises_error_that_names_cause(tmp_path, content, message):
    path = write_file(tmp_path / "a.csv", content)
    with pytest.raises(InputError, match=message):
        read_path(path)


def test_invalid_rows_are_rejected_by_row_number_and_valid_rows_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 128)
    valid_row = "a,b,£1.50,25/01/2025\n"
    invalid_rows = [
        "a,b,lots,25/01/2025\n",
        "a,b, Inc,1,25/01/2025\n",
        "a,,1,25/01/2025\n",
        "a,b,1,31/02/2025\n",
        "a,b,1.2.3,25/01/2025\n",
    ]
    content = HEADER + " \n"
    for invalid_row in invalid_rows:
        content += valid_row * 3 + invalid_row
    path = write_file(tmp_path / "a.csv", content)

    reading = Table(str(path), rejects=str(tmp_path / "rejects.csv")).reading()
    batches, skipped_counts = zip(*reading.chain_batches(), strict=True)
    assert pa.concat_tables(batches)["amount"].to_pylist() == [1.5] * 15
    assert sum(skipped_counts) == 1
    locations = sorted((reject.row, reject.column) for reject in reading.rejected)
    assert locations == [(6, "amount"), (10, None), (14, "target"), (18, "timestamp"), (22, "amount")]
    with pytest.raises(InputError, match=r"data\.rejects=FILE"):
        read_path(path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,b,1,13/02/2025\na,b,1,02/13/2025", r"data\.day_first"),
        ('a,b,1.5,2025-01-01\na,b,"2,5",2025-01-01', r"data\.decimal"),
        ('a,"b,1,2025-01-01\na,b,1,2025-01-01\n', "a quote opens"),
    ],
)
def test_mixed_formats_or_unclosed_quote_raise_error_despite_rejects_file(tmp_path, rows, message):
    path = write_file(tmp_path / "a.csv", HEADER + rows)
    with pytest.raises(InputError, match=message):
        read_path(path, rejects=str(tmp_path / "rejects.csv"))
