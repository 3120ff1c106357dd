"""Erase a node from a drift study, and delete the HTML pages of `drift id=ID` that show it.

A drift study measures how embeddings move between versions. It names nodes in its rows, as the `nearest_bad` (the
nearest node with a fraud label) of other rows, and through categories, which group nodes by one attribute's value.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.erasure.artifacts import Artifact, KeyColumns
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.tables import compute_node_row_mask, delete_rows
from graphsage_dist.reporting.page import read_script_data
from graphsage_dist.workspace.record_files import DRIFT_RECORD_FILE

TIME_SERIES_FILES = {"shifts.parquet", "trajectories.parquet"}  # each has several rows for a node
NODE_SCORES_FILE = "nodes.parquet"
CATEGORIES_FILE = "categories.parquet"
NEAREST_BAD_COLUMN = "nearest_bad"  # the id of a node of the row's own type


def erase_node_from_drift_study(changes: StagedChanges, study: Artifact, node: ErasedNode) -> None:
    """Stage the Parquet tables and the drift.json of `study` without `node`."""
    for file_name in sorted(study.file_names & TIME_SERIES_FILES):
        delete_rows(changes, study, file_name, compute_node_row_mask(study, file_name, node))
    if NODE_SCORES_FILE in study.file_names:
        _erase_from_node_scores(changes, study, node)
    if DRIFT_RECORD_FILE in study.file_names:
        summary = study.read_json(DRIFT_RECORD_FILE)
        new_summary = remove_from_drift_summary(summary, node)
        if new_summary != summary:
            changes.replace_json(study, DRIFT_RECORD_FILE, new_summary)
        if CATEGORIES_FILE in study.file_names:
            _erase_from_categories(changes, study, summary["category"], node)
    elif CATEGORIES_FILE in study.file_names:  # a copy was interrupted, so the categories' attribute is unknown
        changes.delete_file(study, CATEGORIES_FILE)


def remove_from_drift_summary(summary: dict[str, Any], node: ErasedNode) -> dict[str, Any]:
    """Return `summary`, which is the content of drift.json, without `node`.

    `movers` lists the nodes that moved most, and `toward_bad` those that moved toward their `nearest_bad`.
    """
    movers = []
    for row in summary["movers"]:
        if node.is_same_node(row["id"], row["type"]):
            continue
        if node.is_same_node(row.get(NEAREST_BAD_COLUMN), row["type"]):
            movers.append(row | {NEAREST_BAD_COLUMN: None})
        else:
            movers.append(row)
    toward_bad = [
        row
        for row in summary["toward_bad"]
        if not node.is_same_node(row["id"], row["type"]) and not node.is_same_node(row[NEAREST_BAD_COLUMN], row["type"])
    ]
    categories = [row for row in summary["categories"] if not _is_exclusive_category(row, summary["category"], node)]
    return summary | {"movers": movers, "toward_bad": toward_bad, "categories": categories}


def delete_node_pages(changes: StagedChanges, page_directory: Artifact, node: ErasedNode) -> None:
    """Stage the deletion of each page of `drift id=ID` that shows `node`, as its subject or as a neighbor."""
    for file_name in sorted(page_directory.file_names):
        if not file_name.endswith(".html"):
            continue
        page_data = read_script_data(page_directory.read_text(file_name), "node")
        if page_data and page_data["type"] == node.type and node.id in _collect_displayed_ids(page_data):
            changes.delete_file(page_directory, file_name)


def _collect_displayed_ids(page_data: dict[str, Any]) -> set[str]:
    """Return the id of a page's node, and the ids in its neighborhoods (`sides`) at the two compared dates."""
    displayed_ids = {page_data["id"]}
    for neighborhood in page_data["sides"]:
        displayed_ids |= {point["id"] for point in neighborhood["nodes"]}
        displayed_ids |= {neighbor_id for neighbor_id, _ in neighborhood["nearest"]}
    return displayed_ids


def _is_exclusive_category(row: dict[str, Any], attribute_name: str, node: ErasedNode) -> bool:
    """Return whether `node` is the only member of the row's category, which is a value of `attribute_name`."""
    if attribute_name == "id":
        return node.is_same_node(row["category"], row["type"])
    return node.is_exclusive_value(attribute_name, row["category"])


def _erase_from_categories(changes: StagedChanges, study: Artifact, attribute_name: str, node: ErasedNode) -> None:
    with study.open_parquet(CATEGORIES_FILE) as file:
        rows = file.read(["type", "category"]).to_pylist()
    deleted_mask = np.array([_is_exclusive_category(row, attribute_name, node) for row in rows])
    delete_rows(changes, study, CATEGORIES_FILE, deleted_mask)


def _erase_from_node_scores(changes: StagedChanges, study: Artifact, node: ErasedNode) -> None:
    """Stage nodes.parquet without the node's row, and with null wherever `nearest_bad` is the node."""
    deleted_mask = compute_node_row_mask(study, NODE_SCORES_FILE, node)
    if not deleted_mask.any():  # `nearest_bad` names only nodes that have a row
        return

    def transform_batch(batch: pa.Table, row_slice: slice) -> pa.Table:
        if NEAREST_BAD_COLUMN in batch.schema.names:
            is_erased_node = node.match_rows(batch, KeyColumns(NEAREST_BAD_COLUMN, "type"))
            nearest_bad_ids = pc.if_else(is_erased_node, None, batch[NEAREST_BAD_COLUMN])
            column_index = batch.schema.get_field_index(NEAREST_BAD_COLUMN)
            batch = batch.set_column(column_index, NEAREST_BAD_COLUMN, nearest_bad_ids)
        return batch.filter(~deleted_mask[row_slice])

    changes.replace_parquet(study, NODE_SCORES_FILE, transform_batch)
