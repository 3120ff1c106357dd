"""Equal rows of two files without transaction ids."""

from dataclasses import replace
from datetime import timedelta

import pytest
from graphsage_dist.loaders.table import Columns, Table
from small_bank import START_TIME, add_columns, count_payments, make_week, make_weeks, query_value, write_table

from graphsage_dist import pipeline
from graphsage_dist.errors import InputError

UNCLEAR_OVERLAP_PATTERN = r"data\.overlap=true.*data\.overlap=false"


def make_commutes(numbers, day=0):
    date = (START_TIME + timedelta(days=day)).date()
    return [{"source": f"a{number}", "target": "metro", "amount": 2.8, "timestamp": date} for number in numbers]


@pytest.mark.parametrize(
    ("first_rows", "second_rows"),
    [
        (make_week(0)[:3], make_week(0)[2:4]),
        (make_commutes(range(20)), make_commutes(range(8, 28))),
        (make_week(1)[200:206], make_weeks(range(3))),
        (make_week(1)[::2], make_week(1)[1::2] + make_week(1)[200:212:2]),
    ],
    ids=[
        "one row at the boundary",
        "12 of 20 commuters",
        "six rows within a large file",
        "six rows in two large files",
    ],
)
def test_unclear_overlap_stops_until_the_user_decides(config, database, tmp_path, first_rows, second_rows):
    pipeline.ingest(config, write_table(tmp_path / "in/1.csv", first_rows))
    second = write_table(tmp_path / "in/2.csv", second_rows)
    with pytest.raises(InputError, match=UNCLEAR_OVERLAP_PATTERN):
        pipeline.ingest(config, second)
    with pytest.raises(InputError, match=UNCLEAR_OVERLAP_PATTERN):
        pipeline.inspect(Table(str(tmp_path / "in")))
    assert count_payments(database) == len(first_rows)
    shared_count = sum(row in first_rows for row in second_rows)
    for overlap, expected_count in ((True, len(second_rows) - shared_count), (False, len(second_rows))):
        assert pipeline.ingest(config, replace(second, overlap=overlap))["added"] == expected_count
        assert pipeline.unload(config, second)["removed"] == expected_count


def test_equal_batches_are_further_payments_with_overlap_false(config, database, tmp_path):
    batches = [write_table(tmp_path / f"in/{name}.csv", make_commutes(range(20)), overlap=False) for name in "ab"]
    assert [pipeline.ingest(config, batch)["added"] for batch in batches * 2] == [20, 20, 0, 0]
    assert pipeline.ingest(config, Table(str(tmp_path / "in"), overlap=False))["added"] == 0
    assert pipeline.inspect(Table(str(tmp_path / "in"), overlap=False))["transactions"] == 40
    moved = Table(str((tmp_path / "in").rename(tmp_path / "moved")), overlap=False)
    with pytest.raises(InputError, match="If that file was moved"):
        pipeline.ingest(config, moved)
    assert [pipeline.ingest(config, source)["added"] for source in (replace(moved, overlap=None), moved)] == [0, 0]
    assert pipeline.unload(config, Table(str(tmp_path / "moved/a.csv"), overlap=False))["removed"] == 20


def test_links_without_a_time_are_stored_once(config, database, tmp_path):
    links = [{"source": f"a{number}", "target": "phone"} for number in range(6)]
    settings = {"columns": Columns(amount=None, timestamp=None), "relationship": "USES"}
    for name, rows, expected_count in (("a", links[:3], 3), ("b", links[:4], 4), ("c", links[3:], 6)):
        pipeline.ingest(config, write_table(tmp_path / f"in/{name}.csv", rows, **settings))
        assert count_payments(database) == expected_count
    assert pipeline.inspect(Table(str(tmp_path / "in"), **settings))["transactions"] == 6


@pytest.mark.parametrize(
    "coarsen",
    [
        lambda time: time.replace(microsecond=0),
        lambda time: (time + timedelta(milliseconds=500)).replace(microsecond=0),
        lambda time: time.replace(second=0, microsecond=0),
        lambda time: time.date(),
    ],
    ids=["truncated to seconds", "rounded to seconds", "minutes", "dates"],
)
@pytest.mark.parametrize("is_precise_first", [True, False])
def test_export_with_coarser_times_is_the_same_payments(config, database, tmp_path, coarsen, is_precise_first):
    rows = make_week(0, 200)
    rows = add_columns(rows, timestamp=lambda index: rows[index]["timestamp"] + timedelta(milliseconds=5 * index))
    coarse_rows = [row | {"timestamp": coarsen(row["timestamp"])} for row in rows]
    tables = [write_table(tmp_path / "precise.csv", rows), write_table(tmp_path / "coarse.csv", coarse_rows)]
    first, second = tables if is_precise_first else tables[::-1]
    assert [pipeline.ingest(config, table)["added"] for table in (first, second)] == [200, 0]
    assert pipeline.unload(config, first)["kept_for_other_loads"] == count_payments(database) == 200


@pytest.mark.parametrize("suffixes", [("", ".0"), (".0", "")])
def test_node_ids_in_another_number_format_are_rejected(config, database, tmp_path, suffixes):
    first, second = (
        write_table(
            tmp_path / f"in/{index}.csv",
            add_columns(make_week(0, 50), source=lambda row_index, id_suffix=suffix: f"{row_index}{id_suffix}"),
        )
        for index, suffix in enumerate(suffixes)
    )
    pipeline.ingest(config, first)
    with pytest.raises(InputError, match="would become a second node"):
        pipeline.ingest(config, second)
    with pytest.raises(InputError, match="would become a second node"):
        pipeline.inspect(Table(str(tmp_path / "in")))
    assert query_value(database, "count(DISTINCT s)") == 50


def test_transaction_ids_with_a_decimal_point_are_the_same_ids(config, database, tmp_path):
    rows = make_week(0, 5)
    pipeline.ingest(config, write_table(tmp_path / "a.csv", add_columns(rows[:4], transaction_id=int)))
    assert (
        pipeline.ingest(config, write_table(tmp_path / "b.csv", add_columns(rows, transaction_id=float)))["added"] == 1
    )


@pytest.mark.parametrize("is_one_command", [True, False])
def test_one_equal_row_among_thousands_is_a_further_payment(config, database, tmp_path, is_one_command):
    rows = make_week(0, 3000)
    tables = [
        write_table(tmp_path / "in/1.csv", rows[::2]),
        write_table(tmp_path / "in/2.csv", [*rows[1::2], rows[100]]),
    ]
    if is_one_command:
        tables = [Table(str(tmp_path / "in"))]
    for table in tables:
        pipeline.ingest(config, table)
    assert count_payments(database) == 3001


def test_table_rejects_non_boolean_overlap():
    with pytest.raises(InputError, match=r"data\.overlap"):
        Table("a.csv", overlap="yes")


def test_file_that_was_edited_in_place_names_its_earlier_load(config, database, tmp_path, caplog):
    rows = make_week(0, 50)
    pipeline.ingest(config, write_table(tmp_path / "a.csv", rows))
    rows[7]["amount"] = 1000
    assert pipeline.ingest(config, write_table(tmp_path / "a.csv", rows))["added"] == 1
    earlier_id = pipeline.loads(config).rows[0][0]
    assert f"unload load={earlier_id}" in caplog.text
    assert pipeline.unload(config, int(earlier_id))["removed"] == 1


def test_export_with_other_transaction_ids_stops_until_the_user_decides(config, database, tmp_path):
    rows = make_week(0, 50)
    pipeline.ingest(
        config, write_table(tmp_path / "a.csv", add_columns(rows, transaction_id=lambda row_index: f"{row_index:04}"))
    )
    renumbered = write_table(tmp_path / "b.csv", add_columns(rows, transaction_id=int))
    with pytest.raises(InputError, match="but with other transaction ids"):
        pipeline.ingest(config, renumbered)
    assert pipeline.ingest(config, replace(renumbered, columns=Columns(transaction_id=None)))["added"] == 0


def test_long_export_repeats_many_short_files(config, database, tmp_path):
    rows = make_week(0, 30)
    for start in range(0, 20, 4):
        write_table(tmp_path / f"in/{start:02}.csv", rows[start : start + 4])
    pipeline.ingest(config, Table(str(tmp_path / "in")))
    assert pipeline.ingest(config, write_table(tmp_path / "all.csv", rows))["added"] == 10


def test_outlying_date_does_not_change_duplicate_detection(config, database, tmp_path):
    rows = make_weeks(range(3))
    outlier = rows[0] | {"timestamp": START_TIME.replace(year=2042)}
    pipeline.ingest(config, write_table(tmp_path / "a.csv", [*rows[:520], outlier]))
    assert pipeline.ingest(config, write_table(tmp_path / "b.csv", rows[500:]))["added"] == 980
