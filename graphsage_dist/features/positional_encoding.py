"""The positional encoding: a random vector per node, smoothed over the graph until nearby nodes have similar ones.

It resembles FastRP. The settings call it the sketch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsage_dist.graph.schema import list_relation_indices
from graphsage_dist.graph.topology import Topology
from graphsage_dist.utils.hashing import hash_splitmix64
from graphsage_dist.utils.logging import create_progress_bar
from graphsage_dist.utils.tensors import apply_linear

SELF_WEIGHT = 0.5  # the weight of a node's own vector in each smoothing round
MIN_MEAN_DEGREE = 1e-3  # prevents a division by zero in a graph without edges
MIN_EIGENVALUE_RATIO = 1e-4  # a floor, relative to the largest eigenvalue; hᵀh is singular if nodes < width
EPSILON = 1e-30  # prevents a division by zero


class PositionalEncoding:
    """Computes the encoding h, a (nodes, width) matrix that starts as random signs.

    Each round smooths it, h ← S A S h + h/2, and then whitens it, h ← h (hᵀh)^-½. A is the adjacency matrix, and S is
    the diagonal matrix of (degree + mean degree)^-½. The whitening matrix is symmetric and so rotates nothing, which
    keeps the encodings of two similar graphs comparable.

    A round spends its time reading neighbors' rows. The tables therefore hold S h, in bfloat16, and each round's
    whitening is deferred to the next pass over them.
    """

    def __init__(self, topology: Topology, node_hashes: list[np.ndarray], width: int, rounds: int) -> None:
        """Run all `rounds`. For each node type, `node_hashes` has a uint64 hash of each node's (type, id)."""
        self._topology = topology
        self._width = width
        node_type_indices = range(len(node_hashes))
        degrees = [topology.compute_degrees(index).float()[:, None] for index in node_type_indices]
        mean_degree = torch.cat(degrees).mean().clamp(min=MIN_MEAN_DEGREE)
        self._degree_scales = [(degree + mean_degree).rsqrt() for degree in degrees]
        self._tables = [topology.allocate_table(index, width, torch.bfloat16) for index in node_type_indices]
        next_tables = [topology.allocate_table(index, width, torch.bfloat16) for index in node_type_indices]
        for index in node_type_indices:
            for rows in topology.iter_node_chunks(index):
                signs = generate_random_signs(node_hashes[index][rows], width).to(topology.device)
                has_edges = degrees[index][rows] > 0  # an isolated node's encoding is zero
                self._tables[index][rows] = signs.mul_(self._degree_scales[index][rows] * has_edges)
        self._whitening = torch.eye(width, device=topology.device)
        with create_progress_bar("sketch", rounds, "rounds") as progress:
            for _ in range(rounds):
                gram_matrix = sum(self._smooth_node_type(index, next_tables[index]) for index in node_type_indices)
                self._whitening = _compute_whitening(gram_matrix)
                self._tables, next_tables = next_tables, self._tables
                progress.update()

    def iter_chunks(self, node_type_index: int) -> Iterator[Tensor]:
        """Yield the encoding of a node type in (nodes, width) float32 chunks, with each row scaled to length √width."""
        for rows in self._topology.iter_node_chunks(node_type_index):
            h = apply_linear(self._tables[node_type_index][rows].float(), self._whitening)
            yield h.mul_(self._width**0.5 / h.norm(dim=1, keepdim=True).clamp(min=EPSILON))

    def _smooth_node_type(self, node_type_index: int, output: Tensor) -> Tensor:
        """Run one round for one node type, write the result to `output`, and return the type's term of hᵀh."""
        topology = self._topology
        gram_matrix = torch.zeros_like(self._whitening, dtype=torch.float64)
        for rows in topology.iter_node_chunks(node_type_index):
            scales = self._degree_scales[node_type_index][rows]
            h = self._tables[node_type_index][rows].float().mul_(SELF_WEIGHT / scales**2)
            for relation_index in list_relation_indices(topology.relations, node_type_index):
                neighbor_table = self._tables[topology.relations[relation_index].neighbor_type]
                h += topology.get_adjacency(relation_index).slice_nodes(rows).sum_neighbors(neighbor_table)
            h = apply_linear(h.mul_(scales), self._whitening)  # `linear` transposes the matrix, but it is symmetric
            gram_matrix += h.T @ h
            output[rows] = h.mul_(scales)
        return gram_matrix


def generate_random_signs(keys: np.ndarray, width: int) -> Tensor:
    """Return a (keys, width) float32 tensor of pseudorandom ±1. Each row depends only on its uint64 key."""
    word_count = (width + 63) // 64
    words = hash_splitmix64(keys[:, None] + np.arange(1, word_count + 1, dtype=np.uint64))
    bits = np.unpackbits(words.view(np.uint8), axis=1, count=width)
    return torch.from_numpy(bits).float().mul_(2).sub_(1)


def _compute_whitening(gram_matrix: Any) -> Tensor:
    """Return the symmetric inverse square root of the (width, width) `gram_matrix`, in float32."""
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix)
    min_eigenvalue = float(eigenvalues[-1]) * MIN_EIGENVALUE_RATIO + EPSILON
    return ((eigenvectors * eigenvalues.clamp(min=min_eigenvalue).rsqrt()) @ eigenvectors.T).float()
