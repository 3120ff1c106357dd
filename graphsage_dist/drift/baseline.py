"""Estimate how far a node's embedding moves by chance.

A shift is a cosine distance, 1 − cosine, between two embeddings of one node. It is larger by chance if the node has few
transactions, or if many of them change. Nodes are therefore compared within strata: groups of one node type with
similar counts.
"""

from typing import NamedTuple, Self

import numpy as np

BIN_COUNT = 16  # logarithmic bins for each count
BINS_PER_DOUBLING = 1.5  # so each bin is about 1.6 times as wide as the previous one
PRIOR_NODE_COUNT = 10  # a stratum's means are shrunk toward its parent group's, with the weight of this many nodes
MIN_VARIANCE = 1e-4  # of the square root of a shift
EPSILON = 1e-9  # guards divisions and logarithms against 0


def assign_strata(
    node_type_indices: np.ndarray, primary_counts: np.ndarray, second_counts: np.ndarray, third_counts: np.ndarray
) -> np.ndarray:
    """Return each node's stratum: the flat index of its type and of the bins of its three counts.

    Each count measures a node's activity, such as its total, new or expired transactions. `primary_counts` should
    predict the shift best, because a small stratum falls back on its primary bin.
    """
    strata = node_type_indices.astype(np.int32)
    for counts in (primary_counts, second_counts, third_counts):
        bins = (BINS_PER_DOUBLING * np.log2(1 + counts.clip(min=0))).astype(np.int32).clip(max=BIN_COUNT - 1)
        strata = strata * BIN_COUNT + bins
    return strata


class ShiftScores(NamedTuple):
    """Each node's shift, compared with the baseline of its stratum."""

    expected_shifts: np.ndarray  # the stratum's mean shift
    z_scores: np.ndarray  # by how many standard deviations √shift exceeds the stratum's mean √shift


class ShiftBaseline(NamedTuple):
    """The distribution of shifts in each stratum, as sums, so that baselines can be added and subtracted.

    The z-scores use √shift, which is proportional to the Euclidean distance of unit vectors, and is nearly normal.
    """

    # Shape (node types, primary bins, second bins × third bins, 3). The last axis is node count, Σ √shift, Σ shift.
    sums: np.ndarray

    @classmethod
    def from_shifts(cls, strata: np.ndarray, shifts: np.ndarray, node_type_count: int) -> Self:
        """Return the baseline of nodes with these `strata` and `shifts`."""
        stratum_count = node_type_count * BIN_COUNT**3
        sums = [np.bincount(strata, shifts**power, stratum_count) for power in (0, 0.5, 1)]
        return cls(np.stack(sums, axis=1).reshape(node_type_count, BIN_COUNT, -1, 3))

    @property
    def is_empty(self) -> bool:
        return not self.sums[..., 0].any()

    def score_shifts(self, strata: np.ndarray, shifts: np.ndarray) -> ShiftScores:
        """Compare each node's shift with the baseline of its stratum."""
        # Hierarchical shrinkage. The groups are all nodes, a node type, a type's primary bin, and a stratum. The means
        # of each level are the prior of the next, so a stratum with few nodes takes its parent group's means.
        means = np.zeros(3)
        for pooled_axes in ((0, 1, 2), (1, 2), (2,), ()):
            sums = self.sums.sum(pooled_axes, keepdims=True) + PRIOR_NODE_COUNT * means
            node_counts = sums[..., :1]
            means = sums / node_counts.clip(min=EPSILON)
        _, mean_distances, mean_shifts = means.reshape(-1, 3)[strata].T
        variances = (mean_shifts - mean_distances**2).clip(min=MIN_VARIANCE)  # Var(d) = E[d²] − E[d]², for d = √shift
        z_scores = (np.sqrt(shifts) - mean_distances) / np.sqrt(variances)
        return ShiftScores(mean_shifts.astype(np.float32), z_scores.astype(np.float32))


def compute_cosine_distances(first_vectors: np.ndarray, second_vectors: np.ndarray) -> np.ndarray:
    """Return 1 − cosine for corresponding rows of two arrays of unit vectors. Rounding cannot make it negative."""
    return (1 - np.einsum("ij,ij->i", first_vectors, second_vectors)).clip(min=0)
