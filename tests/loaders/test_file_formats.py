"""Delimited text, compression, workbooks and Parquet, and the limits on their size."""

import bz2
import csv
import gzip
import lzma
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import VALID_CSV
from graphsage_dist.loaders.formats import delimited, files
from graphsage_dist.loaders.table import Columns, Table
from hypothesis import given
from hypothesis import strategies as st
from table_files import COLUMN_NAMES, HEADER, build_header, read_path, write_file, write_workbook

from graphsage_dist.errors import InputError
from graphsage_dist.pipeline import inspect


@pytest.mark.parametrize(
    ("content", "skipped_count"),
    [
        ("\ufeff" + VALID_CSV.replace("source,target", "Source, TARGET ").replace("\n", "\r\n"), 0),
        (VALID_CSV.replace(",", ";").replace(".", ",").replace("2400", "2.400"), 0),
        (VALID_CSV.replace(",", "\t"), 0),
        (VALID_CSV.replace(",", ", ").replace("NULL", '"NULL"'), 0),
        (VALID_CSV.replace("2400.00", '"$2,400.00"').replace("-60.00", "($60.00)"), 0),
        ('Spending\n\n"Made on\nMonday",,,\n' + VALID_CSV, 0),
        ("sep=,\n" + VALID_CSV.replace("\n", ",\n"), 0),
        (VALID_CSV.replace("\n7,", "\n,,,\n7,", 1) + "\n,,2374.70,\nTotal,,2374.70,\n", 4),
        (VALID_CSV.replace("\n7,", "\n" + HEADER + "7,", 1), 1),
        (VALID_CSV.rstrip(), 0),
    ],
)
def test_csv_dialect_gives_same_rows_as_plain_csv(tmp_path, valid_csv_path, content, skipped_count):
    path = write_file(tmp_path / "dialect.csv", content)
    assert read_path(path) == read_path(valid_csv_path)
    assert inspect(Table(str(path)))["skipped"] == skipped_count


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_non_utf8_file_requires_encoding_setting(tmp_path, valid_csv_path, encoding):
    path = write_file(tmp_path / "a.csv", VALID_CSV.encode(encoding))
    with pytest.raises(InputError, match=r"data\.encoding"):
        read_path(path)
    assert read_path(path, encoding=encoding) == read_path(valid_csv_path)


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_csv_is_read_unless_truncated(tmp_path, valid_csv_path, suffix, codec):
    content = codec.compress(VALID_CSV.encode())
    path = write_file(tmp_path / f"a.csv{suffix}", content)
    assert read_path(path) == read_path(valid_csv_path)

    write_file(path, content[:-20])
    with pytest.raises(InputError, match="Cannot"):
        read_path(path)


def test_zip_archive_is_read_without_macos_metadata(tmp_path, valid_csv_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/a.csv", VALID_CSV)
        archive.writestr("__MACOSX/._a.csv", "x")
    assert read_path(path) == read_path(valid_csv_path)


def test_workbook_gives_same_rows_as_equivalent_csv(tmp_path):
    sheet_rows = [
        ["Spending"],
        [],
        [" Source", "target", "amount", "timestamp", "memo"],
        ["007", "NA", 1.234, date(2025, 3, 4), "x"],
        [],
        [7, 123456789012345, -2, datetime(2025, 3, 17, 10, 30)],
        ["Total", None, -0.766],
    ]
    workbook_path = write_workbook(tmp_path / "a.xlsx", Notes=[["Made on Monday"]], March=sheet_rows)
    csv_rows = "007,NA,1.234,2025-03-04,x\n7,123456789012345,-2,2025-03-17 10:30:00,\n"
    csv_path = write_file(tmp_path / "a.csv", build_header("memo") + csv_rows)
    assert read_path(workbook_path) == read_path(csv_path, decimal="point")
    assert inspect(Table(str(workbook_path)))["skipped"] == 2


def test_workbook_with_several_tables_requires_sheet_setting(tmp_path):
    day = date(2025, 1, 2)
    january = [COLUMN_NAMES, ["a", "b", 1, day]]
    february = [COLUMN_NAMES, ["4111111111111110", "b", 2, day]]
    path = write_workbook(tmp_path / "a.xlsx", Jan=january, Feb=february)
    with pytest.raises(InputError, match=r"Jan, Feb\. Set data\.sheet"):
        read_path(path)
    assert read_path(path, sheet="Feb")["source"] == ["4111111111111110"]
    assert read_path(path, sheet="*")["amount"] == [1, 2]


def test_numeric_workbook_id_with_16_digits_raises_error(tmp_path):
    day = date(2025, 1, 2)
    path = write_workbook(tmp_path / "a.xlsx", Jan=[COLUMN_NAMES, ["a", "b", 1, day], [4111111111111110, "b", 2, day]])
    with pytest.raises(InputError, match=r"sheet 'Jan', row 3, column 'source'.*rounded"):
        read_path(path)


def test_template_joins_workbook_date_and_time_of_day(tmp_path):
    sheet_rows = [["source", "target", "amount", "day", "at"], [1, 2, 3, date(2025, 1, 2), time(6, 5)]]
    path = write_workbook(tmp_path / "a.xlsx", A=sheet_rows)
    columns = read_path(path, columns=Columns(timestamp="{day} {at}"))
    assert columns["timestamp"] == [datetime(2025, 1, 2, 6, 5, tzinfo=UTC)]


def test_sheet_without_expected_columns_is_logged(tmp_path, caplog):
    row = ["a", "b", 1, date(2025, 1, 2)]
    read_path(write_workbook(tmp_path / "a.xlsx", Jan=[COLUMN_NAMES, row], More=[row]), sheet="*")
    assert "'More'" in caplog.text


def test_typed_parquet_columns_are_mapped_and_converted(tmp_path):
    stored_columns = {
        "FROM": [5, 6],
        "TO": [5.0, 7.0],
        "gbp": [Decimal("1.10"), Decimal("-2.25")],
        "day": [date(2025, 1, 2)] * 2,
        "amount": ["007", None],
        "kind": pa.array(["shop", "bank"]).dictionary_encode(),
        "flag": [True, False],
    }
    pq.write_table(pa.table(stored_columns), tmp_path / "a.parquet")
    mapping = Columns(source="from", target="to", amount="gbp", timestamp="day", target_type="kind")
    columns = read_path(tmp_path / "a.parquet", columns=mapping, source_type="customer")
    assert columns["source"] == ["5", "6"]
    assert columns["target"] == ["5", "7"]
    assert columns["amount"] == [1.1, -2.25]
    assert columns["source_type"] == ["customer", "customer"]
    assert columns["target_type"] == ["shop", "bank"]
    assert columns["amount_column"] == ["007", None]
    assert columns["flag"] == [True, False]


def test_too_many_columns_raise_error(tmp_path):
    path = write_file(tmp_path / "wide.csv", HEADER.rstrip() + ",x" * 5000)
    with pytest.raises(InputError, match="limit is 4,096"):
        read_path(path)


def test_sheet_that_spans_too_many_cells_raises_error(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "x"
    workbook.active["XFD1048576"] = "x"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="spans over"):
        read_path(tmp_path / "a.xlsx")


def test_excessive_compression_ratio_raises_error(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNCHECKED_BYTES", 1)
    text = HEADER + "a,b,1,2025-01-01\n" * 100_000
    path = write_file(tmp_path / "a.csv.bz2", bz2.compress(text.encode()))
    with pytest.raises(InputError, match="500 times"):
        read_path(path)


def test_row_larger_than_block_raises_error(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 20)
    long_cell = "b" * (3 << 20)
    path = write_file(tmp_path / "long.csv", VALID_CSV * 999 + f"a,{long_cell},1,2025-01-01\n")
    with pytest.raises(InputError, match="row of over 1 MiB"):
        read_path(path)


IDS = st.text(st.characters(codec="utf-8"), min_size=1, max_size=8).filter(lambda text: text == text.strip())
AMOUNTS_IN_PENCE = st.integers(-(10**9), 10**9)
DATES = st.dates(date(1950, 1, 1), date(2099, 1, 1))


@given(st.lists(st.tuples(IDS, IDS, AMOUNTS_IN_PENCE, DATES), min_size=1))
def test_csv_writer_output_round_trips(tmp_path, rows):
    path = tmp_path / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMN_NAMES)
        for source, target, pence, day in rows:
            writer.writerow([source, target, f"£{pence / 100:,.2f}", f"{day:%d %b %Y}"])

    columns = read_path(path)
    amounts_in_pence = [round(amount * 100) for amount in columns["amount"]]
    dates = [timestamp.date() for timestamp in columns["timestamp"]]
    assert list(zip(columns["source"], columns["target"], amounts_in_pence, dates, strict=True)) == rows
