"""Collect the data of a run's report.html: the embedding map, the quality metrics and the model card."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.embeddings.search import find_nearest_neighbors
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.graph.relations import TARGET_SIDE, get_forward_relation_index, get_relation_side
from graphsage_dist.graph.schema import ALL_PAIRS, list_relation_indices
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.reporting.page import render_report_page
from graphsage_dist.reporting.projection_plot import build_projection_plot
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.run import Run, RunFile

# The size of the "Nearest neighbours" section.
MAX_LISTED_NODE_TYPES = 2
MAX_LISTED_NODES_PER_TYPE = 6
LISTED_NEIGHBOR_COUNT = 5

DEGREE_THRESHOLD_COUNT = 40


def write_report(
    run: Run,
    snapshot: Snapshot,
    fraud_study: dict[str, Any] | None = None,
    drift_summary: dict[str, Any] | None = None,
) -> Path:
    """Write the report.html of `run`, and return its path.

    `snapshot` is the one that the run embedded. `fraud_study` and `drift_summary` are a parsed fraud.json and
    drift.json. Each adds a section.
    """
    html = render_report_page(_build_report_data(run, snapshot), fraud_study, drift_summary)
    report_path = run.get_path(RunFile.REPORT)
    with atomic_write(report_path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
    return report_path


def _build_report_data(run: Run, snapshot: Snapshot) -> dict[str, Any]:
    """Return the JSON that the page embeds as `report`. `erase` edits that JSON, so it depends on these keys."""
    view = SnapshotView(snapshot)
    embeddings = Embeddings.read(run.get_path(RunFile.EMBEDDINGS))
    nodes_by_type = [snapshot.read_nodes(node_type) for node_type in snapshot.schema.node_types]
    # Drop the trailing rows: embeddings that a refresh carried over for inactive nodes, which the snapshot lacks.
    vectors_by_type = np.split(embeddings.vectors, np.cumsum(snapshot.manifest["node_counts"]))[:-1]
    projection_plot = build_projection_plot(
        [nodes for nodes in nodes_by_type if len(nodes)],
        [vectors for vectors in vectors_by_type if len(vectors)],
    )
    return {
        "run": run.name,
        "snapshot": {key: snapshot.manifest[key] for key in ("fingerprint", "first", "last")},
        "node_types": _summarize_node_types(snapshot, view),
        "edge_types": _summarize_edge_types(snapshot, view),
        "metrics": run.read_metrics(),
        "period_retrieval": _read_period_retrieval(run),
        "config": run.read_config(),
        "map": projection_plot,
        "largest": _list_top_receivers(nodes_by_type, vectors_by_type, _count_payers(snapshot, view)),
    }


def _read_period_retrieval(run: Run) -> dict[str, Any] | None:
    """Return the monitor's retrieval metrics, or None if `run` is not a version that has them."""
    path = run.get_path(RunFile.VERSION)
    return read_json(path).get("period_retrieval") if path.exists() else None


def _summarize_node_types(snapshot: Snapshot, view: SnapshotView) -> list[dict[str, Any]]:
    summaries = []
    for node_type_index, node_type in enumerate(snapshot.schema.node_types):
        degrees = view.topology.compute_degrees(node_type_index).numpy()
        summaries.append({"name": node_type, **_summarize_degrees(degrees)})
    return summaries


def _summarize_degrees(degrees: np.ndarray) -> dict[str, Any]:
    """Return degree statistics. `tail` lists (degree, fraction of the nodes with at least that degree)."""
    if not len(degrees):  # the type's only node was erased
        return {"count": 0, "median": 0.0, "most": 0, "tail": []}
    max_degree = int(degrees.max())
    thresholds = np.unique(np.geomspace(1, max(max_degree, 1), DEGREE_THRESHOLD_COUNT).round())
    fractions = 1 - np.sort(degrees).searchsorted(thresholds) / len(degrees)
    tail = np.column_stack([thresholds, fractions])[fractions > 0]
    return {"count": len(degrees), "median": float(np.median(degrees)), "most": max_degree, "tail": tail.tolist()}


def _summarize_edge_types(snapshot: Snapshot, view: SnapshotView) -> list[dict[str, Any]]:
    pair_counts = view.topology.pair_counts[ALL_PAIRS]
    summaries = []
    for edge_type_index, edge_type in enumerate(snapshot.schema.edge_types):
        transaction_count = snapshot.manifest["transaction_counts"][edge_type_index]
        pair_count = pair_counts.get(get_forward_relation_index(edge_type_index), 0)
        summaries.append({"name": str(edge_type), "transactions": transaction_count, "pairs": pair_count})
    return summaries


def _count_payers(snapshot: Snapshot, view: SnapshotView) -> list[np.ndarray]:
    """Return, for each node type, each node's in-degree summed over all edge types."""
    payer_counts_by_type = []
    for node_type_index, node_count in enumerate(snapshot.manifest["node_counts"]):
        payer_counts = np.zeros(node_count, int)
        for relation_index in list_relation_indices(snapshot.schema.relations, node_type_index):
            is_incoming = get_relation_side(relation_index) == TARGET_SIDE
            if is_incoming:
                payer_counts += view.topology.get_adjacency(relation_index).degrees.numpy()
        payer_counts_by_type.append(payer_counts)
    return payer_counts_by_type


def _list_top_receivers(
    nodes_by_type: list[pa.Table], vectors_by_type: list[np.ndarray], payer_counts_by_type: list[np.ndarray]
) -> list[dict[str, Any]]:
    """Return the nodes with the most payers, for the MAX_LISTED_NODE_TYPES types with the highest maximum count."""
    type_indices = [index for index, payer_counts in enumerate(payer_counts_by_type) if payer_counts.any()]
    type_indices.sort(key=lambda index: -payer_counts_by_type[index].max())
    return [
        _list_top_receivers_of_type(nodes_by_type[index], vectors_by_type[index], payer_counts_by_type[index])
        for index in type_indices[:MAX_LISTED_NODE_TYPES]
    ]


def _list_top_receivers_of_type(nodes: pa.Table, vectors: np.ndarray, payer_counts: np.ndarray) -> dict[str, Any]:
    """Return the nodes with the most payers, each with the (id, cosine) of its nearest neighbours in `nodes`."""
    listed_count = min(MAX_LISTED_NODES_PER_TYPE, np.count_nonzero(payer_counts))
    node_indices = np.argsort(-payer_counts, kind="stable")[:listed_count]
    neighbors = find_nearest_neighbors(vectors, node_indices, LISTED_NEIGHBOR_COUNT)
    entries = []
    for node_index, cosines, neighbor_indices in zip(node_indices, neighbors.cosines, neighbors.indices, strict=True):
        neighbor_ids = nodes["id"].take(neighbor_indices).to_pylist()
        entries.append(
            {
                "id": nodes["id"][node_index].as_py(),
                "payers": int(payer_counts[node_index]),
                "nearest": list(zip(neighbor_ids, cosines.tolist(), strict=True)),
            }
        )
    return {"type": nodes["type"][0].as_py(), "nodes": entries}
