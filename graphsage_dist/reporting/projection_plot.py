"""The report's scatter plot: a UMAP of a node sample, and how often nearest neighbours share an attribute value."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.embeddings.search import find_nearest_neighbors
from graphsage_dist.reporting.umap import compute_umap

MAX_POINTS = 4000  # divided equally among the node types
MAX_CANDIDATES_PER_TYPE = 100_000  # the nodes in which nearest neighbours are searched
NEIGHBOR_COUNT = 10
MAX_CATEGORIES = 12  # the size of the palette in charts.js
QUANTILE_BIN_COUNT = 6


class NeighborSample(NamedTuple):
    """The result of one nearest-neighbour search. All values are row indices in one node table."""

    query_indices: np.ndarray  # (queries,)
    neighbor_indices: np.ndarray  # (queries, neighbours)
    candidate_indices: np.ndarray  # (candidates,)


def build_projection_plot(nodes_by_type: list[pa.Table], vectors_by_type: list[np.ndarray]) -> dict[str, Any]:
    """Return the `ids`, `types` and 2D `points` of a sample of each node type, and the `colourings` of the points.

    Each table has the columns id and type, followed by the attributes. Each array has the matching unit vectors. The
    rows must be in a snapshot's order, in which any prefix is a random sample.
    """
    nodes = pa.concat_tables(table.slice(0, MAX_CANDIDATES_PER_TYPE) for table in nodes_by_type)
    max_points_per_type = MAX_POINTS // len(vectors_by_type)
    same_type_samples = []
    plotted_vectors_by_type = []
    offset = 0
    for vectors in vectors_by_type:
        candidates = vectors[:MAX_CANDIDATES_PER_TYPE]
        query_indices = np.arange(min(len(candidates), max_points_per_type))
        neighbors = find_nearest_neighbors(candidates, query_indices, NEIGHBOR_COUNT)
        candidate_indices = offset + np.arange(len(candidates))
        same_type_samples.append(NeighborSample(offset + query_indices, offset + neighbors.indices, candidate_indices))
        plotted_vectors_by_type.append(candidates[query_indices])
        offset += len(candidates)

    plotted_indices = np.concatenate([sample.query_indices for sample in same_type_samples])
    plotted_vectors = np.concatenate(plotted_vectors_by_type)
    neighbors = find_nearest_neighbors(plotted_vectors, np.arange(len(plotted_vectors)), NEIGHBOR_COUNT)
    any_type_sample = NeighborSample(plotted_indices, plotted_indices[neighbors.indices], plotted_indices)

    colorings = [_build_coloring("node type", nodes["type"], plotted_indices, [any_type_sample])]
    for attribute in nodes.schema.names[2:]:
        colorings.append(_build_coloring(attribute, nodes[attribute], plotted_indices, same_type_samples))
    return {
        "ids": nodes["id"].take(plotted_indices).to_pylist(),
        "types": nodes["type"].take(plotted_indices).to_pylist(),
        "points": compute_umap(plotted_vectors).round(3).tolist(),
        "colourings": [coloring for coloring in colorings if coloring["values"]],
    }


def _build_coloring(
    name: str, column: pa.ChunkedArray, plotted_indices: np.ndarray, samples: list[NeighborSample]
) -> dict[str, Any]:
    """Return the categories of `column`, each plotted node's code, and how often neighbours share a category.

    The code is -1 for a missing value, and `MAX_CATEGORIES` for all the categories that are not listed.
    """
    labels, codes = _encode_categories(column)
    category_count = len(labels)
    # By the category of the query node, over the (query, neighbour) pairs in which both nodes have a value.
    pair_counts = np.zeros(category_count)
    match_counts = np.zeros(category_count)
    expected_match_counts = np.zeros(category_count)
    for sample in samples:
        neighbor_codes = codes[sample.neighbor_indices]
        query_codes = np.broadcast_to(codes[sample.query_indices][:, None], neighbor_codes.shape)
        is_valid = (query_codes >= 0) & (neighbor_codes >= 0)
        is_match = is_valid & (query_codes == neighbor_codes)
        sample_pair_counts = np.bincount(query_codes[is_valid], minlength=category_count)
        candidate_codes = codes[sample.candidate_indices]
        category_sizes = np.bincount(candidate_codes[candidate_codes >= 0], minlength=category_count)
        other_candidate_count = max(int(category_sizes.sum()) - 1, 1)
        pair_counts += sample_pair_counts
        match_counts += np.bincount(query_codes[is_match], minlength=category_count)
        expected_match_counts += sample_pair_counts * (category_sizes - 1) / other_candidate_count

    categories = []
    for code, label in enumerate(labels[:MAX_CATEGORIES]):
        agreement = _compute_agreement(pair_counts[code], match_counts[code], expected_match_counts[code])
        categories.append({"name": label, "agreement": agreement})
    return {
        "name": name,
        "values": categories,
        "codes": codes[plotted_indices].clip(max=MAX_CATEGORIES).tolist(),
        "agreement": _compute_agreement(pair_counts.sum(), match_counts.sum(), expected_match_counts.sum()),
    }


def _compute_agreement(pair_count: float, match_count: float, expected_match_count: float) -> dict[str, float] | None:
    """Return the fraction of pairs with equal categories, observed and for random neighbours. None without pairs."""
    if not pair_count:
        return None
    return {"shared": match_count / pair_count, "chance": expected_match_count / pair_count}


def _encode_categories(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the category labels of `column`, and each row's index in them, or -1 for a missing value."""
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_numeric and pc.count_distinct(column).as_py() > MAX_CATEGORIES:
        return _encode_quantile_bins(column)
    value_counts = pc.value_counts(column.drop_null())
    sort_keys = [("values", "ascending")]
    if len(value_counts) > MAX_CATEGORIES:  # so that the most frequent values are the listed ones
        sort_keys.insert(0, ("counts", "descending"))
    values = value_counts.field("values").take(pc.sort_indices(value_counts, sort_keys))
    codes = pc.index_in(column, values).fill_null(-1).to_numpy()
    return values.cast(pa.string()).to_pylist(), codes


def _encode_quantile_bins(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the labels of the quantile bins, and each row's bin index, or -1 for a value that is not finite."""
    values = column.cast(pa.float64(), safe=False).to_numpy()
    is_finite = np.isfinite(values)
    bin_edges = np.unique(np.quantile(values[is_finite], np.linspace(0, 1, QUANTILE_BIN_COUNT + 1)))
    labels = [f"{lower:.6g} to {upper:.6g}" for lower, upper in pairwise(bin_edges)]
    bin_indices = bin_edges[1:-1].searchsorted(values, "right")
    return labels, np.where(is_finite, bin_indices, -1)
