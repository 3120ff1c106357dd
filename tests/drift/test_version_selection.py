"""The selection of the versions that a drift study compares."""

from dataclasses import replace
from pathlib import Path

import pytest

from graphsage_dist.config import Config
from graphsage_dist.drift.version_series import select_versions
from graphsage_dist.refresh.version import Version
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace

STORED_RECORD = Path(__file__).parents[1] / "stored/2-versions/runs/20270108-115903-f690/version.json"


@pytest.mark.parametrize("superseded_model", ["scratch", "warm"])
def test_period_counts_as_retrained_if_a_superseded_version_was(tmp_path, superseded_model):
    workspace = Workspace.from_config(Config(workspace=str(tmp_path)))
    template = Version.from_json(read_json(STORED_RECORD))
    previous_name = None
    for name, model, day in [
        ("first", "scratch", 10),
        ("superseded", superseded_model, 17),
        ("last", "warm", 17),
    ]:
        (workspace.runs / name).mkdir(parents=True)
        version = replace(
            template, run=name, previous_run_name=previous_name, model=model, end=f"2024-02-{day}T00:00:00Z"
        )
        version.write(workspace.runs / name)
        previous_name = name
    workspace.update_link(workspace.version_link, workspace.runs / "last")
    versions = select_versions(workspace, "latest", 10)
    assert [(version.run, version.model) for version in versions] == [("first", "scratch"), ("last", superseded_model)]
