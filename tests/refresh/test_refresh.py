"""The `refresh` and `backfill` commands, on a real Neo4j."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from conftest import run_cli
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.commands import refresh, refresh_feed
from graphsage_dist.config import ClusterConfig, ModelConfig, RefreshConfig, TrainConfig
from graphsage_dist.embeddings.table import Embeddings, find_node_rows
from graphsage_dist.errors import DataQualityError, InputError
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunFile


class PublishedState(NamedTuple):
    """What a refused refresh must leave unchanged."""

    node_counts_by_version: list
    transaction_count: int
    link_targets: list


def get_date(day_index):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day_index)


def select_days(rows, start_day, end_day):
    return rows.filter((pc.field("timestamp") >= get_date(start_day)) & (pc.field("timestamp") < get_date(end_day)))


@pytest.fixture
def config(config):
    return replace(config, train=TrainConfig(max_steps=60, batch_size=256), refresh=RefreshConfig(steps=20))


@pytest.fixture
def write_feed(bank_transactions, tmp_path):
    """A function that writes the bank's rows from `start_day` until before `end_day`, and returns them as a source."""

    def write_days(start_day, end_day, transform=lambda rows: rows):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        pq.write_table(transform(select_days(bank_transactions, start_day, end_day)), path)
        return Table(str(path))

    return write_days


def override_refresh(config, **settings):
    return replace(config, refresh=replace(config.refresh, **settings))


def read_embeddings(config, run_name):
    return Embeddings.read(Workspace.from_config(config).get_run(run_name).get_path(RunFile.EMBEDDINGS))


def read_published_state(config):
    query = "MATCH (n:Entity) RETURN n.embedding_version, count(*) ORDER BY n.embedding_version"
    node_counts = pipeline.cypher(config, query).rows
    [[transaction_count]] = pipeline.cypher(config, "MATCH ()-[r]->() RETURN count(r)").rows
    link_targets = [Path(config.workspace, name).resolve() for name in ("live", "runs/latest", "snapshots/latest")]
    return PublishedState(node_counts, transaction_count, link_targets)


def replace_column(rows, name, values):
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def convert_to_pence(rows):
    return replace_column(rows, "amount", pc.multiply(rows["amount"], 100))


def increment_amounts(rows):
    """Add a penny to each amount, so that the rows are not duplicates of the stored ones."""
    return replace_column(rows, "amount", pc.add(rows["amount"], 0.01))


def set_future_date(rows):
    return replace_column(rows, "timestamp", pa.repeat(pa.scalar(get_date(9000), pa.timestamp("us", "UTC")), len(rows)))


def drop_non_core_targets(rows):
    return rows.filter(pc.field("target_type") != "non_core")


def test_versions_of_unchanged_data_share_one_embedding_space(config, database, write_feed):
    source = write_feed(0, 180)
    default_config = replace(config, refresh=RefreshConfig())
    first = pipeline.run(config, source)
    warm = pipeline.refresh(override_refresh(default_config, model="warm"), source)
    frozen = pipeline.refresh(override_refresh(default_config, model="frozen"), source)
    assert (warm["previous"], frozen["previous"]) == (first["run"], warm["run"])
    assert 0.98 <= warm["median_cosine"] < 1
    assert "period_retrieval" not in warm  # the previous run has seen every pair
    frozen_vectors = read_embeddings(config, frozen["run"]).vectors
    np.testing.assert_array_equal(read_embeddings(config, warm["run"]).vectors, frozen_vectors)
    assert pipeline.repeat(replace(config, run=warm["run"]))["identical"]

    aligned = pipeline.refresh(override_refresh(replace(config, seed=1), model="scratch"))
    unaligned = pipeline.embed(replace(config, run=pipeline.train(replace(config, seed=1))["run"]))
    aligned_vectors = read_embeddings(config, aligned["run"]).vectors
    unaligned_vectors = read_embeddings(config, unaligned["run"]).vectors
    assert aligned["median_cosine"] > 0.6 > np.median((frozen_vectors * unaligned_vectors).sum(1)) + 0.2
    np.testing.assert_allclose(
        aligned_vectors[:200] @ aligned_vectors.T, unaligned_vectors[:200] @ unaligned_vectors.T, atol=1e-4
    )
    with pytest.raises(InputError, match=r"refresh\.model=scratch"):
        pipeline.refresh(replace(config, model=ModelConfig(hidden=64)))


def test_refused_feed_leaves_the_graph_and_the_links_unchanged(config, database, write_feed, monkeypatch):
    config = override_refresh(config, model="frozen", every="2w")
    pipeline.refresh(config, write_feed(0, 180))
    initial_state = read_published_state(config)
    for source, expected_pattern in (
        (write_feed(180, 187), "transactions"),
        (write_feed(180, 194, drop_non_core_targets), "non_core transactions: 0"),
        (write_feed(166, 180, convert_to_pence), "transactions"),
        (write_feed(100, 194, increment_amounts), "dated before the period"),
        (write_feed(180, 194, set_future_date), "long after|no tr"),
    ):
        with pytest.raises(DataQualityError, match=expected_pattern):
            pipeline.refresh(config, source)
        assert read_published_state(config) == initial_state

    nodes_path = Path(config.workspace, "nodes.csv")
    nodes_path.write_text("id,age\ncore-7,40")
    with pytest.raises(DataQualityError):
        pipeline.refresh(config, replace(write_feed(180, 187), nodes=str(nodes_path)))
    assert pipeline.cypher(config, "MATCH (n {id: 'core-7'}) RETURN n.age").rows == [[None]]

    pence_feed = write_feed(180, 194, convert_to_pence)
    with monkeypatch.context() as patch:
        patch.setattr(refresh, "compute_cosine_gap", None)
        patch.setattr(refresh, "check_cosine_gap", lambda *_: ["a narrow gap"])
        with pytest.raises(DataQualityError, match="a narrow gap"):
            pipeline.refresh(config, write_feed(180, 194))
        state = read_published_state(config)
        assert state.node_counts_by_version == initial_state.node_counts_by_version
        assert state.transaction_count == initial_state.transaction_count
        assert len(list(Path(config.workspace, "runs").glob("2*"))) == 1
        patch.setattr(refresh_feed, "overlay_loads", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            pipeline.refresh(config, pence_feed)
    overrides = [f"neo4j.uri={config.neo4j.uri}", f"neo4j.password_file={config.neo4j.password_file}"]
    process = run_cli(
        "refresh", f"data.path={pence_feed.path}", f"workspace={config.workspace}", *overrides, check=False
    )
    assert (process.returncode, process.stdout) == (3, "")
    assert "typical amount" in process.stderr
    assert read_published_state(config) == initial_state

    pipeline.ingest(config, pence_feed)
    with pytest.raises(DataQualityError):
        pipeline.refresh(config, pence_feed)
    # A refresh does not remove what `ingest` loaded.
    assert read_published_state(config).transaction_count > initial_state.transaction_count
    forced = pipeline.refresh(override_refresh(config, force=True), pence_feed)
    assert forced["problems"]
    assert read_published_state(config).node_counts_by_version == [[forced["run"], forced["published"]]]


def test_truncated_week_can_be_resent_and_a_week_with_missing_days_is_refused(config, database, write_feed):
    config = override_refresh(config, model="frozen")
    pipeline.refresh(config, write_feed(0, 140))
    pipeline.refresh(config, write_feed(140, 145))
    is_included = (pc.field("timestamp") < get_date(147)) | (pc.field("timestamp") >= get_date(149))
    with pytest.raises(DataQualityError, match="no transaction from 2024-05-2"):
        pipeline.refresh(config, write_feed(145, 154, lambda rows: rows.filter(is_included)))
    resent = pipeline.refresh(config, write_feed(140, 147))
    assert resent["problems"] == []
    assert 0 < resent["added"] < resent["transactions"] / 2
    assert list(pipeline.drift(config)["periods"].values())[-1]["transactions"] == resent["added"]


def test_idle_nodes_keep_their_embedding_until_they_are_retired(config, database, write_feed):
    config = override_refresh(config, window="30d", retire="60d")
    ray_config = replace(config, cluster=ClusterConfig(trainers=2, device="cpu"))
    inheriting_config = override_refresh(config, window=None, retire=None)
    first = pipeline.refresh(config, write_feed(0, 60))
    second = pipeline.refresh(ray_config, write_feed(60, 90))
    third = pipeline.refresh(inheriting_config, write_feed(90, 120))
    assert second["idle"] > 100
    assert second["retired"] == 0
    assert third["retired"] > 50

    first_embeddings = read_embeddings(config, first["run"])
    second_embeddings = read_embeddings(config, second["run"])
    idle_rows = slice(-second["idle"], None)
    previous_rows = find_node_rows(first_embeddings.nodes, second_embeddings.nodes[idle_rows])
    np.testing.assert_array_equal(second_embeddings.vectors[idle_rows], first_embeddings.vectors[previous_rows])
    query = """MATCH (n:Entity)-[p]-() WITH n, max(p.timestamp) >= datetime($end) - duration('P60D') AS active
        RETURN active, n.embedding IS NOT NULL AS embedded, count(*) ORDER BY active"""
    inactive_row, active_row = pipeline.cypher(config, query, {"end": third["end"]}).rows
    assert inactive_row[:2] == [False, False]
    assert active_row == [True, True, third["published"]]


def test_backfill_ignores_later_data_skips_a_gap_and_resumes(config, database, write_feed, tmp_path):
    config = override_refresh(config, start="2024-03-01", end="2024-06-01")
    for source in (write_feed(0, 91), write_feed(91, 121, lambda rows: rows[:20]), write_feed(121, 152)):
        pipeline.ingest(config, source)
    columns, rows = pipeline.backfill(config)
    march, april, may = (dict(zip(columns, row, strict=True)) for row in rows)
    assert (march["model"], april["run"], may["model"]) == ("scratch", None, "warm")
    assert march["period_recall_at_100"] is None and may["period_recall_at_100"] > 100 / may["period_candidates"]
    assert april["problems"].startswith("a gap in the feed: 20 ")
    _, resumed_rows = pipeline.backfill(config)
    assert resumed_rows == rows
    assert "feed gap from 2024-04-01 to 2024-05-01" in pipeline.drift(config)["periods"][may["end"]]["problems"]
    assert pipeline.cypher(config, "MATCH (n) RETURN count(n.embedding)").rows == [[0]]

    weekly = pipeline.refresh(override_refresh(config, end=None), write_feed(152, 159))
    assert (weekly["previous"], weekly["problems"]) == (may["run"], [])
    retrieval = weekly["period_retrieval"]
    assert retrieval["recall_at_100"] > retrieval["recall_chance"]
    assert "Since the previous version" in Path(weekly["report"]).read_text()
    run_columns, run_rows = pipeline.runs(config)
    listed_run = dict(zip(run_columns, run_rows[0], strict=True))
    assert (listed_run["recall_at_100"], listed_run["period_recall_at_100"]) == (None, retrieval["recall_at_100"])
    other_config = replace(config, workspace=str(tmp_path / "other"))
    _, other_rows = pipeline.backfill(other_config)
    other_embeddings = read_embeddings(other_config, other_rows[-1][columns.index("run")])
    np.testing.assert_array_equal(other_embeddings.vectors, read_embeddings(config, may["run"]).vectors)


def test_refused_directory_keeps_payments_that_an_earlier_command_loaded(
    config, database, bank_transactions, tmp_path, monkeypatch
):
    directory = tmp_path / "exports"
    directory.mkdir()
    history = bank_transactions.filter(pc.field("timestamp") < get_date(98))
    pq.write_table(history, directory / "history.parquet")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(refresh, "build_version", Mock(side_effect=KeyboardInterrupt))
        pipeline.refresh(config, Table(str(directory)))
    pipeline.run(config, Table(str(directory)))
    expected_state = read_published_state(config)
    pq.write_table(convert_to_pence(select_days(bank_transactions, 98, 105)), directory / "week.parquet")
    with pytest.raises(DataQualityError, match="typical amount"):
        pipeline.refresh(config, Table(str(directory)))
    assert read_published_state(config) == expected_state
    assert expected_state.transaction_count == len(history)
