"""The `erase` command on a real Neo4j."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import run_cli
from small_bank import (
    add_columns,
    configure_small_model,
    count_payments,
    kill_after_commits,
    make_week,
    make_weeks,
    write_table,
)

from graphsage_dist import pipeline
from graphsage_dist.errors import Failure, InputError

NODE_ID = "GB29-NWBK-6016"


def add_erased_customer(rows):
    """Return `rows` with `NODE_ID` as the source of every 50th payment."""
    return add_columns(rows, source=lambda index: NODE_ID if index % 50 == 0 else rows[index]["source"])


def dump_graph(config):
    """Return all nodes and relationships, with their properties, as text."""
    return str([pipeline.cypher(config, f"MATCH {pattern} RETURN n").rows for pattern in ("(n)", "()-[n]->()")])


def test_erased_node_is_in_no_file_and_later_loads_do_not_restore_it(config, database, tmp_path):
    config = configure_small_model(config)
    history_rows = add_columns(add_erased_customer(make_weeks(range(4))), transaction_id=int)
    history_table = write_table(tmp_path / "history.csv", history_rows)
    pipeline.refresh(config, history_table)
    pipeline.ingest(config, write_table(tmp_path / "fix.csv", [history_rows[0] | {"source": "a1"}], corrections=True))
    neo4j_arguments = [f"neo4j.uri={config.neo4j.uri}", f"neo4j.password_file={config.neo4j.password_file}"]
    process = run_cli("erase", f"id={NODE_ID}", f"workspace={config.workspace}", *neo4j_arguments)
    assert json.loads(process.stdout)["payments"] == 39
    assert NODE_ID not in process.stdout + process.stderr
    assert pipeline.erase(config, NODE_ID)["payments"] == 0

    assert pipeline.ingest(config, history_table)["added"] == 0
    nodes_path = write_table(tmp_path / "nodes.csv", [{"id": NODE_ID, "age": 40}]).path
    week_rows = add_columns(add_erased_customer(make_week(4)), transaction_id=lambda index: 2000 + index)
    version = pipeline.refresh(config, write_table(tmp_path / "week.csv", week_rows, nodes=nodes_path))
    assert (version["added"], version["erased"], count_payments(database)) == (490, 10, 2500 - 49)
    assert NODE_ID not in dump_graph(config)
    file_paths = [path for path in Path(config.workspace).rglob("*") if path.is_file()]
    assert [path for path in file_paths if NODE_ID.encode() in path.read_bytes()] == []
    with pytest.raises(InputError, match="No node with the id"):
        pipeline.similar(config, NODE_ID)


def test_erase_requires_a_type_for_an_ambiguous_or_unknown_id(config, database, tmp_path):
    rows = add_columns(make_week(0, 3), source=lambda index: str(5 + index), target=lambda index: str(7 - index))
    pipeline.ingest(config, write_table(tmp_path / "a.csv", rows, target_type="terminal"))
    with pytest.raises(InputError, match="type=NAME"):
        pipeline.erase(config, "5")
    with pytest.raises(InputError, match="matched exactly"):
        pipeline.erase(config, "05")
    assert pipeline.erase(config, "5", "terminal")["payments"] == 1
    later_rows = add_columns(make_week(1, 2), source="5", target=lambda index: str(5 + index))
    assert pipeline.ingest(config, write_table(tmp_path / "b.csv", later_rows, target_type="terminal"))["added"] == 1


def test_unloading_a_correction_does_not_restore_an_erased_counterparty(config, database, tmp_path):
    rows = add_columns(make_week(0, 1), source=NODE_ID, transaction_id=1)
    pipeline.ingest(config, write_table(tmp_path / "a.csv", rows))
    correction_table = write_table(tmp_path / "b.csv", add_columns(rows, source="a1"), corrections=True)
    pipeline.ingest(config, correction_table)
    pipeline.erase(config, NODE_ID)
    pipeline.unload(config, correction_table)
    assert NODE_ID not in dump_graph(config)
    assert count_payments(database) == 1


def test_erase_fails_without_the_storage_that_the_workspace_has_used(config, database, tmp_path):
    storage_config = replace(configure_small_model(config), storage=str(tmp_path / "storage"))
    pipeline.snapshot(storage_config, write_table(tmp_path / "a.csv", add_erased_customer(make_week(0))))
    with pytest.raises(InputError, match=f"Add storage={storage_config.storage}"):
        pipeline.erase(config, NODE_ID)
    assert pipeline.erase(storage_config, NODE_ID)["payments"] == 10


def test_ingest_skips_an_erased_id_that_is_written_as_a_float(config, database, tmp_path):
    rows = add_columns(make_week(1, 1), source="123")
    pipeline.ingest(config, write_table(tmp_path / "c.csv", rows))
    pipeline.erase(config, "123")
    assert pipeline.ingest(config, write_table(tmp_path / "d.csv", add_columns(rows, source=123.0)))["erased"] == 1


def test_erase_that_is_killed_in_neo4j_blocks_other_commands_until_it_is_rerun(config, database, tmp_path):
    config = configure_small_model(config)
    pipeline.run(config, write_table(tmp_path / "a.csv", add_erased_customer(make_week(0))))
    with kill_after_commits(3):
        pipeline.erase(config, NODE_ID)
    with pytest.raises(Failure, match="run the same `erase` again"):
        pipeline.similar(config, NODE_ID)
    assert pipeline.erase(config, NODE_ID)["runs"] == 1
