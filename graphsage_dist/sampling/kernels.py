"""The sampler's inner loops, compiled for CPUs. `DeviceShard` computes the same results with tensor operations.

Each row is one node, whose sorted adjacency list is `neighbors[starts[row] : starts[row] + degrees[row]]`.
"""

import numba
import numpy as np

from graphsage_dist.sampling.rng import compute_sample_index, hash_random

BUCKET_MASK = 8191  # the hash bucket of a node is the low 13 bits of its index
MAX_SCANNED_PER_CANDIDATE = 32  # a list with more neighbors than this for each candidate is searched, not scanned


@numba.njit(cache=True, nogil=True, parallel=True, error_model="numpy")
def sample_adjacency_lists(
    nodes: np.ndarray, starts: np.ndarray, degrees: np.ndarray, neighbors: np.ndarray, random_key: int, fanout: int
) -> np.ndarray:
    """Return (nodes, fanout) neighbors, sampled without replacement and padded with -1."""
    sampled = np.empty((len(nodes), fanout), np.int64)  # first indices into `neighbors`, then their values
    for row in numba.prange(len(nodes)):
        if degrees[row] <= fanout:
            for slot in range(fanout):
                sampled[row, slot] = starts[row] + slot if slot < degrees[row] else -1
        else:
            random_bits = hash_random(random_key, nodes[row])
            for slot in range(fanout):
                sampled[row, slot] = starts[row] + compute_sample_index(random_bits, slot, degrees[row], fanout)
    # A separate, branch-free loop lets the reads' cache misses overlap. OR with the shifted sign bit preserves -1.
    flat = sampled.ravel()
    for index in numba.prange(len(flat) if len(neighbors) else 0):
        flat[index] = neighbors[max(flat[index], 0)] | (flat[index] >> 63)
    return sampled


@numba.njit(cache=True, nogil=True)
def find_recent_events(
    starts: np.ndarray, degrees: np.ndarray, events: np.ndarray, bounds: np.ndarray, fanout: int
) -> np.ndarray:
    """Return (rows, 1 + fanout): the count of each list's events below `bounds[row]`, then the largest of them.

    The lists in `events` hold time-ordered indices of transactions and fraud reports. Results descend, padded with -1.
    """
    recent = np.full((len(starts), 1 + fanout), -1, np.int32)
    # A separate, branch-free loop lets the cache misses overlap. It reads each list's last event.
    for row in range(len(starts) if len(events) else 0):
        recent[row, 0] = events[(starts[row] + degrees[row] - 1) * (degrees[row] > 0)]
    for row in range(len(starts)):
        start, count = starts[row], degrees[row]
        if count and recent[row, 0] >= bounds[row]:
            count = np.searchsorted(events[start : start + count], bounds[row])
        recent[row, 0] = count
        for slot in range(min(count, fanout)):
            recent[row, 1 + slot] = events[start + count - 1 - slot]
    return recent


@numba.njit(cache=True, nogil=True)
def remove_padding(padded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert (rows, fanout) node indices that are padded with -1 to (rows + 1,) offsets and a flat array of nodes."""
    offsets = np.zeros(len(padded) + 1, np.int64)
    nodes = np.empty(padded.size + 1, np.int64)
    count = 0
    for row in range(len(padded)):
        for slot in range(padded.shape[1]):
            nodes[count] = padded[row, slot]
            count += padded[row, slot] >= 0  # avoids a branch: the next slot overwrites padding
        offsets[row + 1] = count
    return offsets, nodes[:count]


@numba.njit(cache=True, nogil=True)
def match_candidates(
    starts: np.ndarray, degrees: np.ndarray, neighbors: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return a (rows, candidates) boolean mask of the candidates that are in each row's adjacency list.

    A short list is looked up in a chained hash table of the candidates. A long one is binary-searched for each of them.
    """
    first_column = np.full(BUCKET_MASK + 1, -1, np.int32)
    next_column = np.empty(len(candidates), np.int32)
    for column, candidate in enumerate(candidates):
        next_column[column] = first_column[candidate & BUCKET_MASK]
        first_column[candidate & BUCKET_MASK] = column
    is_neighbor = np.zeros((len(starts), len(candidates)), np.bool_)
    for row in range(len(starts)):
        row_neighbors = neighbors[starts[row] : starts[row] + degrees[row]]
        if len(row_neighbors) > MAX_SCANNED_PER_CANDIDATE * len(candidates):
            for column, candidate in enumerate(candidates):
                index = min(np.searchsorted(row_neighbors, candidate), len(row_neighbors) - 1)
                is_neighbor[row, column] = row_neighbors[index] == candidate
            continue
        for neighbor in row_neighbors:
            column = first_column[neighbor & BUCKET_MASK]
            while column >= 0:
                is_neighbor[row, column] |= candidates[column] == neighbor
                column = next_column[column]
    return is_neighbor
