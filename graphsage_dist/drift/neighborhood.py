"""Compare one node's nearest neighbors in embedding space at two dates, for `drift id=ID`."""

from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.drift.version_series import download_version_run, update_moving_average
from graphsage_dist.embeddings.search import find_nearest_neighbors
from graphsage_dist.embeddings.table import Embeddings, find_node_rows, normalize_vectors
from graphsage_dist.errors import InputError
from graphsage_dist.refresh.version import Version
from graphsage_dist.utils.time import parse_iso_timestamp
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunFile

PLOTTED_NEIGHBOR_COUNT = 10  # for each node of the nearest-neighbor graph


def compare_neighborhoods(
    workspace: Workspace,
    versions: Sequence[Version],
    dates: Sequence[str],
    node_id: str,
    node_type: str | None,
    neighbor_count: int,
) -> dict[str, Any]:
    """Return the data of a node's drift page, which compares its nearest neighbors of the same type at two `dates`.

    If `dates` is empty, the first and the last of the `versions` that have the node are compared. In the result:

    - `sides` has the neighborhood and the node's transaction count at each date.
    - `overlap` is the fraction of neighbors that both sides have.
    - `paths` has the 2D trajectories of the node, of its earlier neighbors' mean and of its later neighbors' mean.
    - `cosines` has, for each of those two means, its cosine to the node in each version.
    """
    node_versions = []
    for version in versions:
        embeddings = _read_embeddings(workspace, version)
        matching_types = embeddings.nodes.filter(pc.field("id") == node_id)["type"].to_pylist()
        has_node = bool(matching_types) if node_type is None else node_type in matching_types
        if has_node:
            node_type = embeddings.nodes["type"][embeddings.find_row(node_id, node_type)].as_py()
            node_versions.append(version)
    if len(node_versions) < 2:
        raise InputError(
            f"The node {node_id!r} is in {len(node_versions)} of the {len(versions)} versions, and drift needs two. "
            "Ids are matched exactly."
        )

    neighborhoods = []
    for version in _select_compared_versions(node_versions, dates):
        embeddings = _read_embeddings(workspace, version)
        activity = pq.read_table(download_version_run(workspace, version).get_path(RunFile.ACTIVITY))
        transaction_count = activity["transactions"][embeddings.find_row(node_id, node_type)].as_py()
        neighborhood = _describe_neighborhood(embeddings, node_id, node_type, neighbor_count)
        neighborhoods.append(
            {"start": version.start, "end": version.end, "transactions": transaction_count, **neighborhood}
        )
    earlier_ids, later_ids = ([neighbor_id for neighbor_id, _ in entry["nearest"]] for entry in neighborhoods)

    trajectories = _compute_group_trajectories(workspace, node_versions, node_type, [[node_id], earlier_ids, later_ids])
    node_trajectory, *neighbor_trajectories = trajectories
    return {
        "id": node_id,
        "type": node_type,
        "overlap": len(set(earlier_ids) & set(later_ids)) / max(len(earlier_ids), len(later_ids), 1),
        "sides": neighborhoods,
        "paths": _project_trajectories(trajectories),
        "cosines": [_list_cosines(node_versions, node_trajectory, trajectory) for trajectory in neighbor_trajectories],
    }


def _read_embeddings(workspace: Workspace, version: Version) -> Embeddings:
    return Embeddings.read(download_version_run(workspace, version).get_path(RunFile.EMBEDDINGS))


def _select_compared_versions(versions: Sequence[Version], dates: Sequence[str]) -> list[Version]:
    """Return the latest version at each of two `dates` in time order, or the first and last without `dates`."""
    if not dates:
        return [versions[0], versions[-1]]
    earlier, later = (_find_version_at(versions, date) for date in sorted(dates, key=parse_iso_timestamp))
    if earlier is later:
        raise InputError(
            f"At both dates of drift.between, the latest version is the one that ends at {earlier.end}. "
            "Choose dates that are further apart."
        )
    return [earlier, later]


def _find_version_at(versions: Sequence[Version], date: str) -> Version:
    ended_versions = [version for version in versions if parse_iso_timestamp(version.end) <= parse_iso_timestamp(date)]
    if not ended_versions:
        raise InputError(
            f"The node's first version ends at {versions[0].end}, after {date} in drift.between. Choose a later date."
        )
    return ended_versions[-1]


def _describe_neighborhood(
    embeddings: Embeddings, node_id: str, node_type: str | None, neighbor_count: int
) -> dict[str, Any]:
    """Return the node's nearest neighbors, and two hops of the nearest-neighbor graph with its Louvain communities.

    The first `inner` entries of `nodes` are the node and its first hop. `edges` has pairs of indices into `nodes`.
    """
    type_rows = np.flatnonzero(pc.equal(embeddings.nodes["type"], node_type).to_numpy())
    vectors = embeddings.vectors[type_rows]
    ids = embeddings.nodes["id"].take(type_rows)
    query_rows = type_rows.searchsorted([embeddings.find_row(node_id, node_type)])
    [cosines], [nearest_rows] = find_nearest_neighbors(vectors, query_rows, neighbor_count)

    inner_rows = np.r_[query_rows, nearest_rows[:PLOTTED_NEIGHBOR_COUNT]]
    graph = nx.Graph()
    graph.add_nodes_from(inner_rows.tolist())
    outer_rows = find_nearest_neighbors(vectors, inner_rows, PLOTTED_NEIGHBOR_COUNT).indices
    for row, neighbor_rows in zip(inner_rows.tolist(), outer_rows.tolist(), strict=True):
        graph.add_edges_from((row, neighbor_row) for neighbor_row in neighbor_rows)
    positions = nx.spring_layout(graph, seed=0)
    communities = sorted(nx.community.louvain_communities(graph, seed=0), key=len, reverse=True)
    community_by_row = {row: index for index, rows in enumerate(communities) for row in rows}
    index_by_row = {row: index for index, row in enumerate(graph)}
    return {
        "nearest": list(zip(ids.take(nearest_rows).to_pylist(), cosines.astype(float).round(4).tolist(), strict=True)),
        "nodes": [
            {"id": ids[row].as_py(), "at": positions[row].tolist(), "community": community_by_row[row]} for row in graph
        ],
        "inner": len(inner_rows),
        "edges": [[index_by_row[source], index_by_row[target]] for source, target in graph.edges],
    }


def _compute_group_trajectories(
    workspace: Workspace, versions: Sequence[Version], node_type: str | None, id_groups: list[list[str]]
) -> np.ndarray:
    """Return the moving average of each group's mean direction, with shape (groups, versions, dimensions).

    It is zero until the first version that has a node of the group.
    """
    ids = [node_id for group in id_groups for node_id in group]
    nodes = pa.table({"id": ids, "type": [node_type] * len(ids)})
    group_boundaries = np.cumsum([len(group) for group in id_groups[:-1]])
    moving_averages = np.zeros(1)
    averages_by_version = []
    for version in versions:
        embeddings = _read_embeddings(workspace, version)
        rows = find_node_rows(embeddings.nodes, nodes)
        vectors = embeddings.vectors[rows] * (rows >= 0)[:, None]  # zero for the nodes that this version lacks
        group_sums = np.stack([group_vectors.sum(0) for group_vectors in np.split(vectors, group_boundaries)])
        moving_averages = update_moving_average(moving_averages, normalize_vectors(group_sums))
        averages_by_version.append(moving_averages)
    return np.stack(averages_by_version, axis=1)


def _project_trajectories(trajectories: np.ndarray) -> list[list[list[float]]]:
    """Return each trajectory's nonzero points, projected on the first two principal components of all of them."""
    is_present: Any = trajectories.any(2)
    center = trajectories[is_present].mean(0)
    components = np.linalg.svd(trajectories[is_present] - center).Vh[:2].T
    return [
        ((trajectory[mask] - center) @ components).tolist()
        for trajectory, mask in zip(trajectories, is_present, strict=True)
    ]


def _list_cosines(versions: Sequence[Version], node_trajectory: np.ndarray, group_trajectory: np.ndarray) -> list[Any]:
    """Return [end of the version, cosine of the node and the group] for each version in which the group has a point."""
    return [
        [version.end, float(node_vector @ group_vector)]
        for version, node_vector, group_vector in zip(versions, node_trajectory, group_trajectory, strict=True)
        if group_vector.any()
    ]
