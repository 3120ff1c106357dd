"""Write a drift study: the drift statistics of a series of versions as Parquet files, and a summary for the report."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.config import DriftConfig
from graphsage_dist.drift.change_points import find_change_points, measure_moves_toward_bad, write_trajectories
from graphsage_dist.drift.shifts import write_shifts
from graphsage_dist.drift.version_series import VersionSeries
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import parse_label_column
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.record_files import DRIFT_RECORD_FILE

STUDY_REVISION = 2  # part of a study's cache key; increment it when the same versions would give different results
MAX_LISTED_NODES = 10  # in each ranking of drift.json
MAX_LISTED_CATEGORIES = 12


def write_drift_study(version_series: VersionSeries, config: DriftConfig, output_directory: Path) -> None:
    """Write drift.json and the Parquet files `shifts`, `trajectories`, `nodes`, `periods` and `categories`."""
    attribute_names = version_series.attribute_schema.names
    _check_attribute_exists("drift.category", config.category, attribute_names)
    _check_attribute_exists("drift.bad", config.bad, attribute_names)
    default_category_attribute = "category" if "category" in attribute_names else "type"
    category_attribute = config.category or default_category_attribute
    bad_attribute = config.bad or _infer_bad_attribute(version_series)

    node_categories = version_series.read_attribute(category_attribute)
    shift_summary = write_shifts(version_series, node_categories, output_directory)
    trajectories = write_trajectories(version_series, output_directory)
    change_points = find_change_points(version_series, trajectories, output_directory)
    node_columns = {"category": node_categories} | change_points.node_columns | shift_summary.node_columns
    if bad_attribute:
        is_bad = parse_label_column(version_series.read_attribute(bad_attribute), bad_attribute).to_numpy() == 1
        node_columns |= measure_moves_toward_bad(version_series, trajectories, change_points, is_bad)
    nodes = _append_columns(version_series.nodes, node_columns).sort_by([("score", "descending")])
    pq.write_table(nodes, output_directory / "nodes.parquet")
    pq.write_table(shift_summary.periods, output_directory / "periods.parquet")
    pq.write_table(shift_summary.categories, output_directory / "categories.parquet")

    summary = {
        "run": version_series.versions[-1].run,
        "category": category_attribute,
        "bad": bad_attribute,
        "periods": _to_json_records(shift_summary.periods),
        "categories": _to_json_records(_select_largest_categories(shift_summary.categories)),
        "movers": _to_json_records(_select_top_scores_by_type(nodes, version_series.type_names)),
        "toward_bad": _to_json_records(_select_top_moves_toward_bad(nodes)) if bad_attribute else [],
    }
    write_json(output_directory / DRIFT_RECORD_FILE, summary)


def _check_attribute_exists(config_key: str, attribute: str | None, column_names: list[str]) -> None:
    if attribute and attribute not in column_names:
        choices = ", ".join(name for name in column_names if name not in ("id", "type"))
        raise InputError(f"{config_key}={attribute} is not a node attribute. The attributes are: {choices}.")


def _infer_bad_attribute(version_series: VersionSeries) -> str | None:
    """Return the label that marks known-bad nodes: the only binary label, if there is exactly one."""
    candidate_names = []
    for name in version_series.versions[-1].label_names:
        with suppress(InputError):  # the label is not binary, such as the date of a fraud report
            values = parse_label_column(version_series.read_attribute(name), name).drop_null().unique().to_pylist()
            if values and set(values) <= {0, 1}:
                candidate_names.append(name)
    return candidate_names[0] if len(candidate_names) == 1 else None


def _append_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    """Return `table` with more columns. NaN in a NumPy column becomes null."""
    for name, column in columns.items():
        arrow_column = pa.array(column, from_pandas=True) if isinstance(column, np.ndarray) else column
        table = table.append_column(name, arrow_column)
    return table


def _select_largest_categories(category_means: pa.Table) -> pa.Table:
    category_means = category_means.filter(pc.field("category").is_valid())
    sizes = category_means.group_by("category").aggregate([("nodes", "sum")]).sort_by([("nodes_sum", "descending")])
    return category_means.filter(pc.field("category").isin(sizes["category"][:MAX_LISTED_CATEGORIES]))


def _select_top_scores_by_type(ranked_nodes: pa.Table, type_names: pa.Array) -> pa.Table:
    """Return each type's nodes with the highest drift `score`, by which `ranked_nodes` must be sorted."""
    return pa.concat_tables(
        ranked_nodes.filter((pc.field("type") == type_name) & pc.field("score").is_valid())[:MAX_LISTED_NODES]
        for type_name in type_names
    )


def _select_top_moves_toward_bad(nodes: pa.Table) -> pa.Table:
    """Return the nodes with the largest positive product of `toward_bad` and `reliability`."""
    shrunk_gains = pc.multiply(nodes["toward_bad"], nodes["reliability"])
    top_rows = pc.array_sort_indices(shrunk_gains, order="descending")[:MAX_LISTED_NODES]
    return nodes.take(top_rows).filter(pc.greater(shrunk_gains.take(top_rows), 0))


def _to_json_records(table: pa.Table) -> list[dict[str, Any]]:
    """Return the rows as dicts, with timestamps as ISO 8601 strings."""
    return json.loads(json.dumps(table.to_pylist(), default=lambda timestamp: f"{timestamp:%Y-%m-%dT%H:%M:%SZ}"))
