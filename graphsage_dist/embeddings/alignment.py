"""Rotate a new model's embeddings into an earlier model's space. A rotation preserves all cosines among them."""

import numpy as np

from graphsage_dist.embeddings.table import normalize_vectors

MAX_ALIGNMENT_ROWS = 200_000  # more rows are subsampled
IDENTITY_WEIGHT = 1e-9  # leaves the directions that no vector uses unrotated


def fit_rotation(new_vectors: np.ndarray, old_vectors: np.ndarray) -> np.ndarray:
    """Return the orthogonal float32 matrix R for which `new_vectors @ R` is closest in direction to `old_vectors`.

    Both are (nodes, dimensions) arrays of the same nodes. This is the orthogonal Procrustes problem.
    """
    new_directions = _sample_directions(new_vectors)
    old_directions = _sample_directions(old_vectors)
    cross_products = new_directions.T @ old_directions + IDENTITY_WEIGHT * np.eye(new_directions.shape[1])
    left, _, right = np.linalg.svd(cross_products)
    return (left @ right).astype(np.float32)


def _sample_directions(vectors: np.ndarray) -> np.ndarray:
    stride = len(vectors) // MAX_ALIGNMENT_ROWS + 1
    return normalize_vectors(vectors[::stride].astype(np.float64))
