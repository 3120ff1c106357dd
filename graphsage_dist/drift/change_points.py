"""Find each node's change point: the version that best splits its embeddings into an earlier and a later group.

The node's lasting move is the cosine distance between the means of the two groups. Unlike the shift between two
successive versions, it stays small if the node returns to its earlier behavior. `drift.bad` marks known-bad nodes.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.drift.baseline import ShiftBaseline, assign_strata, compute_cosine_distances
from graphsage_dist.drift.version_series import VersionSeries, take_or_null, update_moving_average
from graphsage_dist.embeddings.table import normalize_vectors, to_vector_column
from graphsage_dist.utils.arrays import allocate_scratch_array, iter_chunk_slices

MAX_BAD_NODES = 5000  # for each node type. If there are more known-bad nodes, an evenly spaced sample is used.
SIMILARITY_CHUNK_ROWS = 1 << 12  # nodes that are compared with the known-bad nodes at a time
PRIOR_TRANSACTION_COUNT = 10  # a move with this many transactions before it and after it has a reliability of 0.5


class Trajectories(NamedTuple):
    """Aggregates over all the versions in which each node is active, by node index."""

    vector_sums: np.ndarray  # (nodes, dimensions)
    moving_averages: np.ndarray  # (nodes, dimensions), after the node's last version
    version_counts: np.ndarray
    transaction_counts: np.ndarray  # summed over the versions' windows, which may overlap


class ChangePoints(NamedTuple):
    """The result of `find_change_points`, by node index."""

    earlier_sums: np.ndarray  # (nodes, dimensions): the sum of the node's vectors before the change point
    node_columns: dict[str, Any]  # for nodes.parquet; NaN or null for a node that is active in only one version


def write_trajectories(version_series: VersionSeries, output_directory: Path) -> Trajectories:
    """Write each node's moving average after each version to trajectories.parquet, and return the aggregates."""
    nodes = version_series.nodes
    node_count = len(nodes)
    dimensions = version_series.read_vectors(0).shape[1]
    vector_sums, moving_averages = _allocate_vector_tables(output_directory, node_count, dimensions)
    version_counts, transaction_counts = np.zeros((2, node_count), np.int64)
    schema = nodes.schema.append(pa.field("end", version_series.end_times.type))
    schema = schema.append(pa.field("embedding", to_vector_column(moving_averages[:1]).type))
    with pq.ParquetWriter(output_directory / "trajectories.parquet", schema, use_dictionary=["type", "end"]) as writer:
        for version_index, active_indices in enumerate(version_series.node_indices):
            vectors = version_series.read_vectors(version_index)
            version_counts[active_indices] += 1
            transaction_counts[active_indices] += version_series.read_activity(version_index).window_counts
            for chunk in iter_chunk_slices(len(active_indices)):
                node_indices = active_indices[chunk]
                vector_sums[node_indices] += vectors[chunk]
                averages = update_moving_average(moving_averages[node_indices], vectors[chunk])
                moving_averages[node_indices] = averages
                end_column = pa.repeat(version_series.end_times[version_index], len(averages))
                columns = [*nodes.take(node_indices).columns, end_column, to_vector_column(averages)]
                writer.write_table(pa.table(columns, schema=schema))
    return Trajectories(vector_sums, moving_averages, version_counts, transaction_counts)


def find_change_points(
    version_series: VersionSeries, trajectories: Trajectories, scratch_directory: Path
) -> ChangePoints:
    """Return each node's change point, its lasting move, the transaction counts on each side, and the move's score.

    The change point maximizes distance × p × (1 − p), where p is the fraction of the node's versions before it. That
    weight discounts splits near either end, where one mean has few versions and is noisy. The score is the move's
    z-score among similar nodes, multiplied by its reliability.
    """
    node_count, dimensions = trajectories.vector_sums.shape
    running_sums, best_earlier_sums = _allocate_vector_tables(scratch_directory, node_count, dimensions)
    running_counts = np.zeros(node_count, np.int64)
    best_weighted_distances = np.full(node_count, -1.0)
    best_distances = np.full(node_count, np.nan, np.float32)
    best_version_indices = np.full(node_count, -1)
    for version_index, active_indices in enumerate(version_series.node_indices):
        vectors = version_series.read_vectors(version_index)
        for chunk in iter_chunk_slices(len(active_indices)):
            # Try the split in which this version is the first of the later group.
            node_indices = active_indices[chunk]
            earlier_sums = running_sums[node_indices]
            earlier_fractions = running_counts[node_indices] / trajectories.version_counts[node_indices]
            distances = compute_cosine_distances(
                normalize_vectors(earlier_sums),
                normalize_vectors(trajectories.vector_sums[node_indices] - earlier_sums),
            )
            weighted_distances = distances * earlier_fractions * (1 - earlier_fractions)
            is_better = (earlier_fractions > 0) & (weighted_distances > best_weighted_distances[node_indices])
            improved_indices = node_indices[is_better]
            best_weighted_distances[improved_indices] = weighted_distances[is_better]
            best_distances[improved_indices] = distances[is_better]
            best_version_indices[improved_indices] = version_index
            best_earlier_sums[improved_indices] = earlier_sums[is_better]
            running_sums[node_indices] = earlier_sums + vectors[chunk]
            running_counts[node_indices] += 1

    has_change_point = best_version_indices >= 0
    earlier_counts, later_counts = _count_transactions(version_series, best_version_indices)
    # The sampling variance of a difference of two means is proportional to 1 / n, for the harmonic mean n of the two
    # counts. With a normal prior at zero, worth k transactions, the posterior mean is n / (n + k) of the estimate.
    sample_sizes = 2.0 * earlier_counts * later_counts / (earlier_counts + later_counts)
    reliabilities = (sample_sizes / (sample_sizes + PRIOR_TRANSACTION_COUNT)).astype(np.float32)
    reliabilities[~has_change_point] = np.nan
    z_scores = _score_moves(version_series, trajectories, sample_sizes, best_weighted_distances, has_change_point)
    node_columns = {
        "versions": trajectories.version_counts,
        "moved": best_distances,
        "moved_at": take_or_null(version_series.end_times, best_version_indices),
        "transactions_before": pa.array(earlier_counts, mask=~has_change_point),
        "transactions_after": pa.array(later_counts, mask=~has_change_point),
        "reliability": reliabilities,
        "score": z_scores * reliabilities,
    }
    return ChangePoints(best_earlier_sums, node_columns)


def measure_moves_toward_bad(
    version_series: VersionSeries, trajectories: Trajectories, change_points: ChangePoints, is_bad: np.ndarray
) -> dict[str, Any]:
    """Return two columns of nodes.parquet that compare each node with the known-bad nodes of its type.

    `toward_bad` is the highest cosine to a known-bad node after the node's change point, minus the highest before it.
    `nearest_bad` is the id of the nearest one afterwards. A known-bad node is represented by its last moving average.
    """
    cosine_gains = np.full(len(is_bad), np.nan, np.float32)
    nearest_indices = np.full(len(is_bad), -1)
    for node_type_index in np.unique(version_series.node_type_indices[is_bad]):
        has_type = version_series.node_type_indices == node_type_index
        bad_indices = np.flatnonzero(is_bad & has_type)
        bad_indices = bad_indices[:: math.ceil(len(bad_indices) / MAX_BAD_NODES)]
        bad_vectors = trajectories.moving_averages[bad_indices]
        candidate_indices = np.flatnonzero(~is_bad & has_type & (trajectories.version_counts > 1))
        for chunk in iter_chunk_slices(len(candidate_indices), SIMILARITY_CHUNK_ROWS):
            node_indices = candidate_indices[chunk]
            earlier_sums = change_points.earlier_sums[node_indices]
            earlier_cosines = normalize_vectors(earlier_sums) @ bad_vectors.T
            later_cosines = normalize_vectors(trajectories.vector_sums[node_indices] - earlier_sums) @ bad_vectors.T
            cosine_gains[node_indices] = later_cosines.max(1) - earlier_cosines.max(1)
            nearest_indices[node_indices] = bad_indices[later_cosines.argmax(1)]
    return {"toward_bad": cosine_gains, "nearest_bad": take_or_null(version_series.nodes["id"], nearest_indices)}


def _count_transactions(version_series: VersionSeries, change_version_indices: np.ndarray) -> np.ndarray:
    """Return each node's transaction counts before its change point and from there on, with shape (2, nodes).

    Windows overlap, so a transaction is counted only for the first version that has it.
    """
    counts = np.zeros((2, len(change_version_indices)), np.int64)
    for version_index, node_indices in enumerate(version_series.node_indices):
        window_counts, new_counts = version_series.read_activity(version_index)
        is_first_version = counts[0, node_indices] == 0
        side_indices = (version_index >= change_version_indices[node_indices]).astype(int)
        counts[side_indices, node_indices] += np.where(
            is_first_version, window_counts, new_counts.clip(max=window_counts)
        )
    return counts


def _score_moves(
    version_series: VersionSeries,
    trajectories: Trajectories,
    sample_sizes: np.ndarray,
    weighted_distances: np.ndarray,
    has_change_point: np.ndarray,
) -> np.ndarray:
    """Return each weighted distance's z-score among nodes of its type with similar counts and `sample_sizes`."""
    node_count = len(weighted_distances)
    mean_transaction_counts = trajectories.transaction_counts / trajectories.version_counts
    strata = assign_strata(
        version_series.node_type_indices, mean_transaction_counts, trajectories.version_counts, sample_sizes
    )[has_change_point]
    distances = weighted_distances[has_change_point]
    baseline = ShiftBaseline.from_shifts(strata, distances, len(version_series.type_names))
    z_scores = np.full(node_count, np.nan, np.float32)
    z_scores[has_change_point] = baseline.score_shifts(strata, distances).z_scores
    return z_scores


def _allocate_vector_tables(scratch_directory: Path, node_count: int, dimensions: int) -> np.ndarray:
    """Return two float32 tables of zeros with shape (nodes, dimensions), which are on disk if memory is short."""
    tables = allocate_scratch_array(scratch_directory, np.float32, 2, node_count, dimensions)
    tables.fill(0)
    return tables
