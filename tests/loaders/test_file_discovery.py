"""Directories and glob patterns as input, and the consistency of the files that they match."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphsage_dist.loaders.table import Table
from table_files import HEADER, build_header, read_columns, read_path, write_file

from graphsage_dist.errors import InputError
from graphsage_dist.pipeline import inspect


@pytest.fixture
def input_directory(tmp_path):
    """A directory with two tables, of which the first has ambiguous formats, and four files that are not input."""
    directory = tmp_path / "in"
    write_file(directory / "1.csv", HEADER + "a,b,1.250,01/02/2025")
    write_file(directory / "later/2.CSV", "timestamp;amount;target;source\n25/02/2025;2,5;c;a")
    for name in ("README.md", "_SUCCESS", ".hidden.csv", "~$open.xlsx"):
        write_file(directory / name, "x")
    return directory


@pytest.mark.parametrize("suffix", ["", "/", "/**/?.[cC]*"])
def test_ambiguous_file_takes_formats_of_other_matched_files(input_directory, suffix):
    columns = read_path(f"{input_directory}{suffix}")
    assert columns["amount"] == [1250, 2.5]
    assert columns["timestamp"][0].month == 2


def test_single_asterisk_matches_one_directory_level(input_directory):
    assert read_path(input_directory / "*/*")["target"] == ["c"]


def test_pattern_without_matches_raises_error(input_directory):
    with pytest.raises(InputError, match="No such file"):
        read_path(input_directory / "*.parquet")


def test_s3_address_with_credentials_raises_error_that_omits_them():
    with pytest.raises(InputError, match="AWS_SECRET") as error_info:
        read_path("s3://key:hunter2@bucket/a.csv")
    assert "hunter2" not in str(error_info.value)


def test_underscore_file_is_omitted_with_warning_and_currencies_must_match_across_files(tmp_path, caplog):
    directory = tmp_path / "in"
    header = build_header("due")
    write_file(directory / "1.csv", header + "a,b,£1,2025-01-01,31/01/2020")
    write_file(directory / "2.csv", header + "a,b,2,2025-01-01,01/02/2020")
    yen_path = write_file(directory / "_3.csv", header + "a,b,¥3,2025-01-01,")
    assert read_columns(Table(directory))["due"] == ["2020-01-31", "2020-02-01"]
    assert "'_3.csv'" in caplog.text

    yen_path.rename(directory / "3.csv")
    with pytest.raises(InputError, match="mix £ and ¥"):
        read_path(directory)


def test_inspect_counts_transaction_id_once_across_files(tmp_path):
    payment = {"source": "a", "target": "b", "amount": 1.0, "timestamp": "2025-01-01"}
    ids_by_file = {"1.parquet": [0, 1, 2], "2.parquet": [1, 2, 3, 4, 4], "3.parquet": [0, 1, 2]}
    for file_name, transaction_ids in ids_by_file.items():
        rows = [payment | {"Transaction ID": transaction_id} for transaction_id in transaction_ids]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / file_name)
    summary = inspect(Table(str(tmp_path)))
    assert summary["transactions"] == 5
    assert summary["total_amount"] == 5
    assert summary["repeated"] == 6


@pytest.mark.parametrize(
    ("pattern", "expected_file_count"), [("**/week*.csv", 2), ("**/*.csv", 3), ("**.csv", 3), ("week*/**/*.csv", 2)]
)
def test_single_asterisk_never_matches_across_directories(tmp_path, pattern, expected_file_count):
    for name in ("week-1.csv", "weekly/other.csv", "weekly/old/week-2.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("source,target,amount,timestamp\na,b,1,2025-01-01\n")
    assert len(read_path(tmp_path / pattern)["source"]) == expected_file_count
