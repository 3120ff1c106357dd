"""What `refresh` commits, refuses and removes, also when it is killed. The bank has 500 payments a week."""

from dataclasses import replace
from datetime import timedelta
from itertools import count
from unittest.mock import Mock

import pytest
from graphsage_dist.loaders.table import Columns, Table
from small_bank import (
    SimulatedKill,
    add_columns,
    configure_small_model,
    count_payments,
    kill_after_commits,
    list_load_states,
    make_week,
    make_weeks,
    query_value,
    write_table,
)

from graphsage_dist import pipeline
from graphsage_dist.commands import refresh
from graphsage_dist.errors import DataQualityError, InputError

HISTORY = make_weeks(range(14))


@pytest.fixture
def config(config):
    return configure_small_model(config)


@pytest.fixture
def send_feed(config, database, tmp_path):
    """A function that writes `rows` to the file in/NAME.csv, and runs `refresh` on it."""

    def send_rows(name, rows, **settings):
        return pipeline.refresh(config, write_table(tmp_path / f"in/{name}.csv", rows, **settings))

    return send_rows


def kill_before_commit(monkeypatch, command):
    """Run `command`, a refresh, and end it after it has written its feed as pending."""
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(refresh, "build_version", Mock(side_effect=SimulatedKill))
        command()


def test_refusal_removes_nothing_that_another_command_committed(config, database, send_feed, tmp_path, monkeypatch):
    send_feed("history", HISTORY)
    kill_before_commit(monkeypatch, lambda: send_feed("week-14", make_week(14)))
    assert list_load_states(config)[-1] == ("week-14.csv", "pending")
    assert pipeline.snapshot(config)["transactions"] == 7000
    directory = Table(str(tmp_path / "in"))
    published_count = pipeline.run(config, directory)["published"]
    database.query("MATCH (n:Entity {id: $id}) DETACH DELETE n", id=HISTORY[0]["source"])
    expected_count = count_payments(database)
    write_table(tmp_path / "in/week-15.csv", make_week(15, scale=100))
    with pytest.raises(DataQualityError, match="typical amount"):
        pipeline.refresh(config, directory)
    assert count_payments(database) == expected_count > 7400
    assert database.query("MATCH (n) RETURN count(n.embedding)")[0][0] == published_count - 1
    assert [state for _, state in list_load_states(config)] == ["committed", "committed", "refused"]


@pytest.mark.parametrize("failing_check", ["backdated rows", "cosine gap", "none"])
def test_kill_at_any_commit_leaves_the_check_result_unchanged(config, database, send_feed, monkeypatch, failing_check):
    send_feed("history", HISTORY)
    if failing_check == "cosine gap":
        monkeypatch.setattr(refresh, "check_cosine_gap", lambda *_: ["a narrow cosine gap"])
    rows = make_week(14)
    if failing_check == "backdated rows":
        rows += make_weeks([9, 10], scale=100)
    for commit_count in count(1):
        with kill_after_commits(commit_count) as kills:
            try:
                outcome = send_feed("week", rows)["problems"]
            except DataQualityError as error:
                outcome = str(error)
        if not kills:
            break
    assert commit_count > 1
    if failing_check == "none":
        assert outcome == []
        assert count_payments(database) == 7500
    else:
        expected_texts = {"backdated rows": "dated before the period", "cosine gap": "narrow cosine gap"}
        assert expected_texts[failing_check] in outcome
        assert count_payments(database) == 7000


def test_unfinished_load_is_logged_and_replaced_by_the_corrected_file(
    config, database, send_feed, tmp_path, monkeypatch, caplog
):
    send_feed("history", HISTORY)
    forced_config = replace(config, refresh=replace(config.refresh, force=True))
    kill_before_commit(
        monkeypatch,
        lambda: pipeline.refresh(forced_config, write_table(tmp_path / "bad.csv", make_week(14, scale=100))),
    )
    assert count_payments(database) == 7500
    assert send_feed("corrected", make_week(14))["added"] == 500
    assert "bad.csv), which an earlier refresh left unfinished" in caplog.text
    assert count_payments(database) == 7500
    assert query_value(database, "max(r.amount)") < 200


def test_refused_week_does_not_block_later_weeks_and_can_be_corrected(config, database, send_feed):
    send_feed("history", HISTORY)
    with pytest.raises(DataQualityError):
        send_feed("week-14", make_week(14, scale=100))
    version = send_feed("week-15", make_week(15))
    assert version["problems"] == []
    assert version["feed_gaps"][0].startswith("2024-04-07")
    assert send_feed("week-16", make_week(16))["feed_gaps"] == []
    with pytest.raises(DataQualityError, match="typical amount"):
        send_feed("week-14", make_week(14, scale=100))
    assert send_feed("week-14", make_week(14))["added"] == 500
    assert count_payments(database) == 8500


def test_each_week_of_a_two_week_gap_can_be_loaded_separately(database, send_feed):
    send_feed("history", HISTORY)
    assert len(send_feed("week-16", make_week(16))["feed_gaps"]) == 1
    with pytest.raises(DataQualityError, match="transactions: 200"):
        send_feed("week-15", make_week(15)[:200])
    assert [send_feed(f"week-{week}", make_week(week))["added"] for week in (15, 14)] == [500, 500]


def test_week_that_is_missing_between_two_new_weeks_is_a_gap(database, send_feed):
    send_feed("history", HISTORY)
    with pytest.raises(DataQualityError, match="typical amount"):
        send_feed("weeks", make_week(14, scale=100) + make_week(16))
    version = send_feed("weeks", make_weeks([14, 16]))
    assert (version["added"], len(version["feed_gaps"])) == (1000, 1)
    assert send_feed("week-15", make_week(15))["added"] == 500


def test_refused_file_in_a_directory_blocks_no_later_file(config, database, send_feed, tmp_path, caplog):
    send_feed("history", HISTORY)
    directory = Table(str(tmp_path / "in"))
    write_table(tmp_path / "in/week-14.csv", make_week(14, scale=100))
    write_table(tmp_path / "in/week-15.csv", make_week(15))
    for _ in range(2):
        with pytest.raises(DataQualityError):
            pipeline.refresh(config, directory)
    write_table(tmp_path / "in/week-16.csv", make_week(16))
    assert [pipeline.refresh(config, directory)["added"] for _ in range(2)] == [1000, 0]
    assert "week-14.csv, which an earlier refresh refused" in caplog.text
    assert count_payments(database) == 8000


@pytest.mark.parametrize("days_ahead", [9, 120, 6500])
@pytest.mark.parametrize("first_command", [pipeline.refresh, pipeline.run], ids=["refresh", "run"])
def test_one_outlying_date_does_not_change_the_window_or_the_checks(
    config, database, send_feed, tmp_path, caplog, first_command, days_ahead
):
    outlier = HISTORY[-1] | {"timestamp": HISTORY[-1]["timestamp"] + timedelta(days=days_ahead)}
    assert first_command(config, write_table(tmp_path / "history.csv", [*HISTORY, outlier]))["published"] == 120
    with pytest.raises(DataQualityError, match="typical amount"):
        send_feed("pence", make_week(14, scale=100))
    version = send_feed("week", [*make_week(14), outlier | {"amount": 1}])
    assert (version["published"], version["problems"], version["end"][:10]) == (120, [], "2024-04-14")
    assert "2 transaction(s) are dated well after all others" in caplog.text


def test_week_that_is_dated_a_year_ahead_is_refused(send_feed):
    send_feed("history", HISTORY)
    with pytest.raises(DataQualityError, match="over 12 usual periods"):
        send_feed("week", make_week(14 + 52))


def test_feed_without_a_feature_column_is_refused(config, database, tmp_path):
    config = configure_small_model(config, transactions=("channel",))
    pipeline.refresh(
        config, write_table(tmp_path / "a.csv", add_columns(HISTORY, channel=lambda index: "ab"[index % 2]))
    )
    with pytest.raises(DataQualityError, match="with the feature 'channel': 0, usually 500"):
        pipeline.refresh(config, write_table(tmp_path / "b.csv", make_week(14)))
    assert pipeline.refresh(config, write_table(tmp_path / "b.csv", add_columns(make_week(14), channel="a")))["added"]


def test_refusal_after_writing_restores_labels_and_corrections_and_sets_no_attribute(
    config, database, send_feed, tmp_path, monkeypatch
):
    history = add_columns(HISTORY, transaction_id=int, is_fraud=0)
    send_feed("history", history)
    nodes_path = write_table(tmp_path / "nodes.csv", [{"id": "a1", "age": 40}]).path
    state_expression = "[count(r), round(sum(r.amount)), sum(r.is_fraud), count(r._previous), max(s.age)]"
    expected_state = query_value(database, state_expression)
    with pytest.raises(DataQualityError, match="typical amount"):
        send_feed("pence", [row | {"amount": 100 * row["amount"]} for row in history[3000:3500]], corrections=True)
    assert query_value(database, state_expression) == expected_state
    rows = [history[0] | {"is_fraud": 1}, history[1] | {"amount": 5000}]
    rows += add_columns(make_week(14), transaction_id=lambda index: 7000 + index, is_fraud=0)
    with monkeypatch.context() as patch, pytest.raises(DataQualityError, match="narrow"):
        patch.setattr(refresh, "check_cosine_gap", lambda *_: ["a narrow cosine gap"])
        send_feed("week", rows, corrections=True, nodes=nodes_path)
    assert query_value(database, state_expression) == expected_state
    version = send_feed("week", rows, corrections=True, nodes=nodes_path)
    assert (version["added"], version["updated"], version["corrected"]) == (500, 1, 1)
    assert pipeline.open_snapshot(config).fingerprint == pipeline.snapshot(config)["snapshot"]


def test_feed_after_a_rollback_is_checked_separately(config, database, send_feed):
    first_run = send_feed("history", HISTORY)["run"]
    send_feed("weeks", make_weeks(range(14, 19)))
    pipeline.publish(replace(config, run=first_run))
    with pytest.raises(DataQualityError, match="typical amount"):
        send_feed("pence", make_week(19, scale=100))
    version = send_feed("week-19", make_week(19))
    send_feed("week-20", make_week(20))
    pipeline.publish(replace(config, run=version["run"]))
    assert [send_feed(f"week-{week}", make_week(week))["problems"] for week in (21, 22)] == [[], []]


def test_refresh_reuses_the_settings_of_the_load_with_the_same_columns(config, database, send_feed, tmp_path):
    def to_card_rows(rows):
        return [
            {
                "payer": row["source"],
                "shop": row["target"],
                "amount": row["amount"],
                "timestamp": row["timestamp"],
                "pan": "4111",
            }
            for row in rows
        ]

    settings = {"columns": Columns("payer", "shop"), "target_type": "merchant", "drop": ("pan",)}
    send_feed("history", to_card_rows(HISTORY), **settings)
    links = [{"source": "a1", "target": "m1"}]
    link_settings = {"columns": Columns(amount=None, timestamp=None), "target_type": "merchant"}
    pipeline.ingest(config, write_table(tmp_path / "links.csv", links, **link_settings))
    assert send_feed("week-14", to_card_rows(make_week(14)))["added"] == 500
    assert query_value(database, "[count(r.pan), collect(DISTINCT t.type)]") == [0, ["merchant"]]
    assert pipeline.unload(config, Table(str(tmp_path / "in/week-14.csv")))["removed"] == 500

    pipeline.ingest(
        config, write_table(tmp_path / "x.csv", to_card_rows(make_week(3, 5)), **settings | {"target_type": "atm"})
    )
    with pytest.raises(InputError, match=r"Give data\.target_type"):
        pipeline.refresh(config, write_table(tmp_path / "y.csv", to_card_rows(make_week(15))))
