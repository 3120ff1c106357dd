"""Read a series of versions: runs on successive time windows, whose embeddings share one vector space."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.embeddings.table import Embeddings, find_node_rows, normalize_vectors
from graphsage_dist.errors import InputError
from graphsage_dist.refresh.version import Version, read_version_series
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunFile

SMOOTHING_WEIGHT = 0.5  # the weight of the newest vector in the exponential moving average
TIMESTAMP_TYPE = pa.timestamp("ms", "UTC")


class NodeActivity(NamedTuple):
    """The transaction counts of a version's active nodes."""

    window_counts: np.ndarray  # in the version's window
    new_counts: np.ndarray  # in the part of the window that follows the previous version


def select_versions(workspace: Workspace, run_name: str, max_version_count: int) -> list[Version]:
    """Return the last `max_version_count` versions of the series that ends with `run_name`, oldest first."""
    last_run = workspace.get_linked_run(workspace.version_link) if run_name == "latest" else workspace.get_run(run_name)
    versions = read_version_series(workspace, last_run.name if last_run else None)
    if len(versions) < 2:
        raise InputError(
            f"drift needs two versions in a row, but the series of run={run_name} has {len(versions)}. "
            "Create them with `refresh` or `backfill`."
        )
    versions[1:] = [_mark_superseded_retraining(workspace, *pair) for pair in pairwise(versions)]
    return versions[-max_version_count:]


def _mark_superseded_retraining(workspace: Workspace, predecessor: Version, version: Version) -> Version:
    """Return `version`, with the model "scratch" if a version that it supersedes had a new model."""
    ancestor: Version | None = version
    while ancestor and ancestor.run != predecessor.run:
        if ancestor.model == "scratch":
            return replace(version, model="scratch")
        name = ancestor.previous_run_name
        ancestor = (Version.read(workspace, name) or Version.read_pruned_version(workspace, name)) if name else None
    return version


def download_version_run(workspace: Workspace, version: Version) -> Run:
    """Return the run of `version`, with its files downloaded from the storage."""
    return Run(workspace.download_directory(workspace.runs / version.run))


def update_moving_average(averages: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the exponential moving `averages` updated with `vectors`, normalized. A zero row means no value."""
    return normalize_vectors(averages * (1 - SMOOTHING_WEIGHT) + vectors * SMOOTHING_WEIGHT)


class VersionSeries:
    """Successive versions, with one table of all the nodes that are active in any of them.

    A node is active in a version if it has a transaction in that version's window. A node index is a row of `nodes`.
    `node_indices[k]` lists the active nodes of version k, in the order of that version's vectors and activity.
    """

    def __init__(self, workspace: Workspace, versions: Sequence[Version]) -> None:
        self.versions = versions
        self._runs = [download_version_run(workspace, version) for version in versions]
        self._leases = [DirectoryLease(run.directory) for run in self._runs]  # so that `prune` keeps them
        self.nodes = pa.schema(dict.fromkeys(("id", "type"), pa.large_string())).empty_table()
        self.node_indices: list[np.ndarray] = []
        for run in self._runs:
            active_nodes = _read_active_rows(run, RunFile.ATTRIBUTES, ["id", "type"]).cast(self.nodes.schema)
            node_indices = find_node_rows(self.nodes, active_nodes).copy()
            is_new = node_indices < 0
            node_indices[is_new] = len(self.nodes) + np.arange(is_new.sum())
            self.nodes = pa.concat_tables([self.nodes, active_nodes.filter(is_new)])
            self.node_indices.append(node_indices)
        self.type_names = pc.unique(self.nodes["type"])
        self.node_type_indices = pc.index_in(self.nodes["type"], self.type_names).to_numpy()
        self.end_times = pa.array([version.end for version in versions]).cast(TIMESTAMP_TYPE)
        self.attribute_schema = pq.read_schema(self._runs[-1].get_path(RunFile.ATTRIBUTES))

    def read_vectors(self, version_index: int) -> np.ndarray:
        """Return the unit vectors of a version's active nodes, with shape (active nodes, dimensions)."""
        run = self._runs[version_index]
        return Embeddings.read(run.get_path(RunFile.EMBEDDINGS)).vectors[_read_active_mask(run)]

    def read_activity(self, version_index: int) -> NodeActivity:
        """Return the transaction counts of a version's active nodes."""
        table = _read_active_rows(self._runs[version_index], RunFile.ACTIVITY, ["transactions", "new"])
        return NodeActivity(table["transactions"].to_numpy(), table["new"].to_numpy())

    def read_attribute(self, name: str) -> pa.ChunkedArray:
        """Return an attribute of all `nodes` as strings, each from the last version that has the node and attribute."""
        chunks: list[pa.Array] = []
        value_indices = np.full(len(self.nodes), -1)  # into the concatenated chunks
        for run, node_indices in zip(reversed(self._runs), reversed(self.node_indices), strict=True):
            if name not in pq.read_schema(run.get_path(RunFile.ATTRIBUTES)).names:
                continue
            is_missing = value_indices[node_indices] < 0
            value_count = sum(len(chunk) for chunk in chunks)
            value_indices[node_indices[is_missing]] = value_count + np.arange(is_missing.sum())
            values = _read_active_rows(run, RunFile.ATTRIBUTES, [name])[name].filter(is_missing)
            chunks += values.cast(pa.string()).chunks
        return take_or_null(pa.chunked_array(chunks, pa.string()), value_indices)


def take_or_null(values: pa.Array | pa.ChunkedArray, indices: np.ndarray) -> pa.Array | pa.ChunkedArray:
    """Return `values` at `indices`, with null for each negative index."""
    return values.take(pa.array(indices, mask=indices < 0))


def _read_active_rows(run: Run, file: RunFile, columns: list[str]) -> pa.Table:
    return pq.read_table(run.get_path(file), columns=columns).filter(_read_active_mask(run))


def _read_active_mask(run: Run) -> np.ndarray:
    return pq.read_table(run.get_path(RunFile.ACTIVITY), columns=["transactions"])["transactions"].to_numpy() > 0
