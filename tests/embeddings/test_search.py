"""Exact nearest-neighbour search."""

import numpy as np
import pytest

from graphsage_dist.embeddings.search import QUERY_BATCH_SIZE, find_nearest_neighbors, select_top_indices
from graphsage_dist.embeddings.table import normalize_vectors


@pytest.mark.parametrize("count", range(8))
def test_top_indices_break_ties_by_index_and_put_nan_last(count):
    scores = np.array([0.5, np.nan, 0.9, 0.5, np.nan, 0.5])
    assert select_top_indices(scores, count).tolist() == [2, 0, 3, 5, 1, 4][:count]


@pytest.mark.parametrize("node_count", [1, 3, QUERY_BATCH_SIZE + 10])
def test_nearest_neighbors_equal_a_full_sort_without_the_query(node_count):
    vectors = normalize_vectors(np.random.default_rng(0).normal(size=(node_count, 8)))
    query_indices = np.arange(node_count)[::-1]
    cosines = vectors[query_indices] @ vectors.T
    expected_indices = np.argsort(-cosines, axis=1)[:, 1:6]

    neighbors = find_nearest_neighbors(vectors, query_indices, 5)

    np.testing.assert_array_equal(neighbors.indices, expected_indices)
    np.testing.assert_allclose(neighbors.cosines, np.take_along_axis(cosines, expected_indices, axis=1))
