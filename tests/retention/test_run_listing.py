"""The rows that the `runs` command returns."""

import subprocess
import sys
from pathlib import Path

from workspace_builder import (
    STORED_VERSIONS,
    WorkspaceBuilder,
    copy_stored_workspace,
    format_run_name,
    measure_size_bytes,
    read_run_rows,
)

from graphsage_dist.config import Config
from graphsage_dist.utils.object_store import StorageDirectory


def test_runs_lists_versions_newest_first_with_their_links_and_metrics(tmp_path):
    config = copy_stored_workspace(tmp_path, "2-versions")
    rows = read_run_rows(config)
    assert [(row["run"], row["live"], row["links"]) for row in rows] == [
        (STORED_VERSIONS[2], True, "version latest"),
        (STORED_VERSIONS[1], False, ""),
        (STORED_VERSIONS[0], False, ""),
    ]
    expected_values = {
        "state": "version",
        "method": "sage",
        "model": "warm",
        "start": "2023-02-04T23:24:51Z",
        "end": "2024-02-04T23:24:51Z",
        "nodes": 40,
        "steps": 5,
        "median_cosine": 0.9932,
        "bytes": measure_size_bytes(StorageDirectory.from_address(Path(config.workspace, "runs", STORED_VERSIONS[1]))),
        "snapshot": "1fbb0fbc009de928",
        "previous": STORED_VERSIONS[0],
    }
    assert {column: rows[1][column] for column in expected_values} == expected_values


def test_runs_and_prune_import_neither_torch_nor_neo4j(tmp_path):
    config = copy_stored_workspace(tmp_path, "2-versions")
    script = f"""import sys
from graphsage_dist.config import Config
from graphsage_dist.commands.prune import prune
from graphsage_dist.commands.runs import runs
runs(Config({config.workspace!r}))
print([name for name in ("torch", "neo4j") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_runs_returns_no_rows_and_creates_nothing_for_a_missing_workspace(tmp_path):
    config = Config(str(tmp_path / "workspace"))
    assert read_run_rows(config) == []
    assert not Path(config.workspace).exists()


def test_runs_lists_the_state_of_trials_and_of_trained_and_unfinished_runs(tmp_path):
    builder = WorkspaceBuilder(Config(str(tmp_path / "workspace")))
    builder.add_sweep(1, [0.75])
    builder.add_run(3, "trained")
    builder.add_run(4, part_of="refresh-key")
    truncated_run = builder.add_run(5, "unfinished")
    (truncated_run / "config.json").write_text("")
    assert [(row["state"], row["auc"], row["sweep"]) for row in read_run_rows(builder.config)] == [
        ("unfinished", None, None),
        ("unfinished", 0.5, None),
        ("trained", 0.5, None),
        ("trial", 0.75, format_run_name(1)),
    ]


def test_runs_reads_a_workspace_of_format_version_1(tmp_path):
    [row] = read_run_rows(copy_stored_workspace(tmp_path, "1"))
    assert (row["state"], row["live"], row["method"]) == ("embedded", True, "sage")
