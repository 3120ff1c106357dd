"""UMAP (McInnes, Healy and Melville, 2018) for a few thousand unit vectors.

umap-learn compiles for most of a minute on first use, which is longer than a small run.
"""

import numba
import numpy as np

from graphsage_dist.embeddings.search import find_nearest_neighbors

NEIGHBOR_COUNT = 15
EPOCH_COUNT = 300
NEGATIVE_SAMPLE_COUNT = 5
BISECTION_STEP_COUNT = 24
MIN_POINTS_TO_OPTIMIZE = 4
MAX_GRADIENT = 4.0

# Two points at distance d have the similarity 1 / (1 + a * d^(2b)). These a and b fit a minimum distance of 0.3.
CURVE_A = 0.992
CURVE_B = 1.112


def compute_umap(vectors: np.ndarray) -> np.ndarray:
    """Return the deterministic (points, 2) projection of the unit vectors in the (points, dimensions) `vectors`."""
    points = _initialize_points(vectors)
    point_count = len(points)
    if point_count < MIN_POINTS_TO_OPTIMIZE:
        return points
    neighbors = find_nearest_neighbors(vectors, np.arange(point_count), NEIGHBOR_COUNT)
    directed_weights = _compute_membership_weights(neighbors.cosines)
    sources, targets, weights = _symmetrize_graph(neighbors.indices, directed_weights)
    _optimize_layout(points, sources, targets, weights)
    return points


def _initialize_points(vectors: np.ndarray) -> np.ndarray:
    """Return the first two principal components, scaled to [-10, 10], with noise that separates equal vectors."""
    centered = vectors - vectors.mean(0)
    eigenvectors = np.linalg.eigh(centered.T @ centered).eigenvectors
    points = (centered @ eigenvectors[:, -2:]).astype(np.float64)
    noise = np.random.default_rng(0).normal(0, 1e-3, points.shape)
    return 10 * points / max(np.abs(points).max(), 1e-9) + noise


def _compute_membership_weights(cosines: np.ndarray) -> np.ndarray:
    """Return an edge weight for each of the (points, neighbours) `cosines`, whose rows are in descending order.

    Bisection finds each point's kernel bandwidth, at which its weights sum to log2(`NEIGHBOR_COUNT`).
    """
    distances = cosines[:, :1] - cosines  # relative to the nearest neighbour
    lower_bounds = np.full((len(cosines), 1), -20.0)
    upper_bounds = np.full((len(cosines), 1), 3.0)
    for _ in range(BISECTION_STEP_COUNT):
        log_bandwidths = (lower_bounds + upper_bounds) / 2
        weights = np.exp(-distances / np.exp(log_bandwidths))
        is_too_wide = weights.sum(1, keepdims=True) > np.log2(NEIGHBOR_COUNT)
        lower_bounds = np.where(is_too_wide, lower_bounds, log_bandwidths)
        upper_bounds = np.where(is_too_wide, log_bandwidths, upper_bounds)
    return weights


def _symmetrize_graph(neighbor_indices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (sources, targets, weights) of the fuzzy union of the neighbour graph and its transpose."""
    point_count, neighbor_count = neighbor_indices.shape
    sources = np.repeat(np.arange(point_count), neighbor_count)
    targets = neighbor_indices.ravel()
    edge_keys = np.concatenate([sources * point_count + targets, targets * point_count + sources])
    unique_keys, edge_indices = np.unique(edge_keys, return_inverse=True)
    complements = np.ones(len(unique_keys))
    np.multiply.at(complements, edge_indices, 1 - np.tile(weights.ravel(), 2))
    return unique_keys // point_count, unique_keys % point_count, 1 - complements


@numba.njit(cache=True, fastmath=True)
def _optimize_layout(points: np.ndarray, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
    """Update `points` in place by SGD. An edge attracts its endpoints, and random points repel its source."""
    np.random.seed(0)
    for epoch in range(EPOCH_COUNT):
        learning_rate = 1 - epoch / EPOCH_COUNT
        for edge_index in range(len(sources)):
            # An edge's weight is the fraction of the epochs in which it is sampled.
            if int((epoch + 1) * weights[edge_index]) == int(epoch * weights[edge_index]):
                continue
            source = sources[edge_index]
            for sample_index in range(1 + NEGATIVE_SAMPLE_COUNT):
                is_negative = sample_index > 0
                target = np.random.randint(len(points)) if is_negative else targets[edge_index]
                x_difference = points[source, 0] - points[target, 0]
                y_difference = points[source, 1] - points[target, 1]
                squared_distance = x_difference**2 + y_difference**2 + 1e-3
                curve_term = CURVE_A * squared_distance**CURVE_B
                numerator = 1 if is_negative else -curve_term
                coefficient = 2 * CURVE_B * numerator / (squared_distance * (1 + curve_term))
                for axis in range(2):
                    gradient = coefficient * (points[source, axis] - points[target, axis])
                    step = learning_rate * min(max(gradient, -MAX_GRADIENT), MAX_GRADIENT)
                    points[source, axis] += step
                    points[target, axis] -= 0 if is_negative else step
