"""Exact nearest-neighbor search by cosine similarity."""

from typing import NamedTuple

import numpy as np

QUERY_BATCH_SIZE = 256  # limits the size of the cosine matrix


class NearestNeighbors(NamedTuple):
    """Two (queries, neighbors) arrays. Each row is in descending order of cosine."""

    cosines: np.ndarray
    indices: np.ndarray


def select_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest `scores`, highest first. Ties go to the lower index. NaN is last."""
    sort_keys = -scores
    if not 0 < count < len(scores):
        return np.argsort(sort_keys, kind="stable")[:count]
    threshold = np.partition(sort_keys, count - 1)[count - 1]
    candidate_indices = np.flatnonzero(~(sort_keys > threshold))  # unlike <=, this also holds for a NaN threshold
    order = np.argsort(sort_keys[candidate_indices], kind="stable")
    return candidate_indices[order[:count]]


def find_nearest_neighbors(vectors: np.ndarray, query_indices: np.ndarray, count: int) -> NearestNeighbors:
    """Return the `count` nearest other rows of `vectors` for each row in `query_indices`.

    `vectors` is a (nodes, dimensions) array of unit vectors. With `count` nodes or fewer, all other rows are returned.
    """
    count = min(count, len(vectors) - 1)
    cosines = np.empty((len(query_indices), count), vectors.dtype)
    indices = np.empty((len(query_indices), count), np.int64)
    for start in range(0, len(query_indices), QUERY_BATCH_SIZE):
        batch_indices = query_indices[start : start + QUERY_BATCH_SIZE]
        for result_index, query_cosines in enumerate(vectors[batch_indices] @ vectors.T, start):
            query_cosines[query_indices[result_index]] = -np.inf
            indices[result_index] = select_top_indices(query_cosines, count)
            cosines[result_index] = query_cosines[indices[result_index]]
    return NearestNeighbors(cosines, indices)
