"""Erase a node from report.html. The page is edited, since rendering it again needs the snapshot and a new UMAP.

A page has its fraud alerts as HTML, and the data of its plots and other tables as JSON in named script elements.
"""

import re
from html import escape as escape_html
from typing import Any

from markupsafe import escape as escape_markup

from graphsage_dist.erasure.artifacts import Artifact
from graphsage_dist.erasure.drift_studies import remove_from_drift_summary
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ERASED_VALUE_PLACEHOLDER, ErasedNode
from graphsage_dist.reporting.page import read_script_data, replace_script_data
from graphsage_dist.workspace.run import RunFile

ALERT_PATTERN = re.compile(r"<details( open)?><summary>\d+\. .*?</details>", re.DOTALL)


def erase_from_report(changes: StagedChanges, artifact: Artifact, node: ErasedNode) -> None:
    """Stage the report of a run or a study without `node`. A run's report may embed a fraud and a drift study."""
    if RunFile.REPORT not in artifact.file_names:
        return
    original_html = artifact.read_text(RunFile.REPORT)
    html = _remove_alerts(original_html, node)
    for script_name, remove_node in (("report", _remove_from_report_data), ("drift", remove_from_drift_summary)):
        script_data = read_script_data(html, script_name)
        if not script_data:
            continue
        new_script_data = remove_node(script_data, node)
        if new_script_data != script_data:
            html = replace_script_data(html, script_name, new_script_data)
    if html != original_html:
        changes.replace_text(artifact, RunFile.REPORT, html)


def _remove_alerts(html: str, node: ErasedNode) -> str:
    """Return `html` without the fraud alerts that have `node` in their summary or in their table of cited edges."""
    label = f"{node.type} {node.id}"
    # Stored pages have either of two spellings of an escaped quote: jinja2's, and that of `html.escape`.
    label_pattern = "|".join(re.escape(str(escape(label))) for escape in (escape_markup, escape_html))
    prefix_pattern = r"<td>|<summary>\d+\. | → "
    suffix_pattern = r"</td>| → |: [\w.]+</summary>"
    node_pattern = re.compile(rf"({prefix_pattern})({label_pattern})( \(known bad\))?({suffix_pattern})")
    return ALERT_PATTERN.sub(lambda alert: "" if node_pattern.search(alert.group()) else alert.group(), html)


def _remove_from_report_data(report_data: dict[str, Any], node: ErasedNode) -> dict[str, Any]:
    """Return a run's report data without `node` in the scatter plot (`map`) and the neighbor tables (`largest`)."""
    neighbor_tables = [_remove_from_neighbor_table(table, node) for table in report_data["largest"]]
    return report_data | {"map": _remove_from_scatter_plot(report_data["map"], node), "largest": neighbor_tables}


def _remove_from_neighbor_table(table: dict[str, Any], node: ErasedNode) -> dict[str, Any]:
    """Return `table`, which lists the top receivers of one node type with their nearest neighbors, without `node`."""
    if table["type"] != node.type:
        return table
    rows = []
    for row in table["nodes"]:
        if row["id"] != node.id:
            neighbors = [[neighbor_id, cosine] for neighbor_id, cosine in row["nearest"] if neighbor_id != node.id]
            rows.append(row | {"nearest": neighbors})
    return table | {"nodes": rows}


def _remove_from_scatter_plot(plot: dict[str, Any], node: ErasedNode) -> dict[str, Any]:
    """Return `plot` without the point of `node`. Its `ids`, `types` and `points` have one entry for each point."""
    node_keys = zip(plot["ids"], plot["types"], strict=True)
    kept_indices = [index for index, node_key in enumerate(node_keys) if not node.is_same_node(*node_key)]
    point_lists = {key: [plot[key][index] for index in kept_indices] for key in ("ids", "types", "points")}
    colorings = [_remove_from_coloring(coloring, kept_indices, node) for coloring in plot["colourings"]]
    return plot | point_lists | {"colourings": colorings}


def _remove_from_coloring(coloring: dict[str, Any], kept_indices: list[int], node: ErasedNode) -> dict[str, Any]:
    """Return `coloring` for only the points at `kept_indices`, and without the values that only `node` has.

    A coloring assigns colors by one attribute. `values` is its legend, and `codes` has each point's index in it.
    """
    legend_entries = []
    for entry in coloring["values"]:
        if node.is_exclusive_value(coloring["name"], entry["name"]):
            legend_entries.append(entry | {"name": ERASED_VALUE_PLACEHOLDER})
        else:
            legend_entries.append(entry)
    return coloring | {"values": legend_entries, "codes": [coloring["codes"][index] for index in kept_indices]}
