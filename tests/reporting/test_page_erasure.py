"""Erasure from current pages, and from the pages in stored/, which an earlier release wrote for tests/stored/."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest
from browser import read_page_without_plotly
from stored_workspaces import STORED_DIRECTORY

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.erasure.files import erase_from_files
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.reports import _remove_alerts
from graphsage_dist.reporting.page import read_script_data, render_fraud_page
from graphsage_dist.workspace.layout import Workspace

STORED_PAGES = Path(__file__).with_name("stored")


@pytest.mark.parametrize("is_stored_page", [False, True])
@pytest.mark.parametrize(
    ("workspace_name", "node_id", "node_type"),
    [("2-fraud", "c33", "card"), ("2-fraud", "c49", "card"), ("2-versions", "a24", "account")],
)
def test_erase_removes_the_id_from_a_report(tmp_path, workspace_name, node_id, node_type, is_stored_page):
    config = Config(str(shutil.copytree(STORED_DIRECTORY / workspace_name, tmp_path / "workspace", symlinks=True)))
    page_path = Path(pipeline.report(config)["report"])
    if is_stored_page:
        shutil.copy(STORED_PAGES / f"{workspace_name}.html", page_path)
    original_ids = read_script_data(page_path.read_text(), "report")["map"]["ids"]
    assert node_id in original_ids

    erase_from_files(Workspace.from_config(config), node_id, node_type)

    page_text = read_page_without_plotly(page_path)
    assert re.findall(rf"(?<![\w#]){node_id}\b", page_text) == []
    original_ids.remove(node_id)
    assert read_script_data(page_text, "report")["map"]["ids"] == original_ids


def test_alerts_are_removed_for_an_id_with_quotes_in_either_escaping():
    node_id = 'O\'Neil "<&>"'
    study_text = (STORED_DIRECTORY / "2-fraud/fraud/latest/fraud.json").read_text()
    current_page = render_fraud_page(json.loads(study_text.replace('"c33"', json.dumps(node_id))))
    stored_page = (STORED_PAGES / "2-fraud.html").read_text().replace("card c33", html.escape(f"card {node_id}"))
    for page_text in (current_page, stored_page):
        assert "Neil" in page_text
        assert "Neil" not in _remove_alerts(page_text, ErasedNode(node_id, "card"))
        assert _remove_alerts(page_text, ErasedNode(node_id, "merchant")) == page_text
