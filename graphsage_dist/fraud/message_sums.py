"""The supervised GNN's sums of messages, and their gradients. On a CPU, no array of all messages is allocated.

The message of edge i is relu(its neighbor's term + `edge_weight` · its features + its relation's vector).
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from graphsage_dist.sampling.batch import LazyGather

BLOCK_SIZE = 64  # the kernels keep the messages of this many edges at a time, which fit the CPU's L1 cache


def sum_messages(
    neighbor_terms: LazyGather,
    edge_features: Tensor,
    edge_weight: Tensor,
    relation_vectors: Tensor,
    relation_index: Tensor,
    segment_index: Tensor,
    segment_count: int,
) -> Tensor:
    """Return the (segment_count, hidden) sums of the messages of the edges that have the same `segment_index`.

    `neighbor_terms` selects (edges, hidden), `edge_features` is (edges, features) and gets no gradient, `edge_weight`
    is (hidden, features), and `relation_vectors` is (relations, hidden).
    """
    if edge_features.device.type != "cpu":
        return _sum_stored_messages(
            neighbor_terms, edge_features, edge_weight, relation_vectors, relation_index, segment_index, segment_count
        )
    edges = neighbor_terms.indices, edge_features.T, relation_index, segment_index
    return _FusedMessageSums.apply(neighbor_terms.table, edge_weight.T, relation_vectors, edges, segment_count)


def _sum_stored_messages(
    neighbor_terms: LazyGather,
    edge_features: Tensor,
    edge_weight: Tensor,
    relation_vectors: Tensor,
    relation_index: Tensor,
    segment_index: Tensor,
    segment_count: int,
) -> Tensor:
    messages = torch.addmm(relation_vectors.index_select(0, relation_index), edge_features, edge_weight.T)
    messages = messages.add_(neighbor_terms.gather()).relu_()
    return messages.new_zeros(segment_count, messages.shape[1]).index_add_(0, segment_index, messages)


class _FusedMessageSums(torch.autograd.Function):
    """`sum_messages` on a CPU. For the backward pass it stores only which entries of each message are positive."""

    @staticmethod
    def forward(
        ctx: Any, terms: Tensor, weights: Tensor, vectors: Tensor, edges: tuple[Tensor, ...], segment_count: int
    ) -> Tensor:
        ctx.parameter_shapes = terms.shape, weights.shape, vectors.shape
        ctx.edges = _to_arrays(*edges)
        sums, ctx.is_positive = _compute_sums(_to_arrays(terms, weights, vectors), ctx.edges, segment_count)
        return torch.from_numpy(sums)

    @staticmethod
    def backward(ctx: Any, sum_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(map(sum_gradients.new_zeros, ctx.parameter_shapes))
        _add_gradients(_to_arrays(*gradients), ctx.edges, ctx.is_positive, *_to_arrays(sum_gradients))
        return *gradients, None, None


def _to_arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    return tuple(tensor.detach().contiguous().numpy() for tensor in tensors)


# The kernels index rows as uint64. Numba does not test those for being negative, so it can vectorize the column loops.
@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _compute_sums(
    parameters: tuple[np.ndarray, ...], edges: tuple[np.ndarray, ...], segment_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums, and the (edges, hidden) mask of the messages' positive entries."""
    terms, weights, vectors = parameters
    term_index, features, relation_index, segment_index = edges
    width = terms.shape[1]
    sums = np.zeros((segment_count, width), np.float32)
    is_positive = np.empty((len(term_index), width), np.bool_)
    messages = np.empty((BLOCK_SIZE, width), np.float32)
    for start in range(0, len(term_index), BLOCK_SIZE):
        row_count = min(BLOCK_SIZE, len(term_index) - start)
        for row in range(row_count):  # a separate, short loop lets the cache misses overlap
            term, relation = np.uint64(term_index[start + row]), np.uint64(relation_index[start + row])
            for column in range(width):
                messages[row, column] = terms[term, column] + vectors[relation, column]
        for feature in range(len(features)):
            for row in range(row_count):
                value = features[feature, np.uint64(start + row)]
                if value:  # most flags and one-hot columns are 0, and so are the time features of a link
                    for column in range(width):
                        messages[row, column] += value * weights[feature, column]
        for row in range(row_count):
            edge = np.uint64(start + row)
            segment = np.uint64(segment_index[edge])
            for column in range(width):
                sums[segment, column] += max(messages[row, column], np.float32(0))
                is_positive[edge, column] = messages[row, column] > 0
    return sums, is_positive


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _add_gradients(
    gradients: tuple[np.ndarray, ...], edges: tuple[np.ndarray, ...], is_positive: np.ndarray, sum_gradients: np.ndarray
) -> None:
    """Add the gradients of the `parameters` of `_compute_sums` to `gradients`."""
    term_gradients, weight_gradients, vector_gradients = gradients
    term_index, features, relation_index, segment_index = edges
    width = term_gradients.shape[1]
    message_gradients = np.empty((BLOCK_SIZE, width), np.float32)  # of the inputs of the ReLU
    for start in range(0, len(term_index), BLOCK_SIZE):
        row_count = min(BLOCK_SIZE, len(term_index) - start)
        for row in range(row_count):
            edge = np.uint64(start + row)
            segment, relation = np.uint64(segment_index[edge]), np.uint64(relation_index[edge])
            for column in range(width):
                gradient = sum_gradients[segment, column] * np.float32(is_positive[edge, column])
                message_gradients[row, column] = gradient
                vector_gradients[relation, column] += gradient
        for row in range(row_count):
            term = np.uint64(term_index[start + row])
            for column in range(width):
                term_gradients[term, column] += message_gradients[row, column]
        for feature in range(len(features)):
            for row in range(row_count):
                value = features[feature, np.uint64(start + row)]
                if value:
                    for column in range(width):
                        weight_gradients[feature, column] += value * message_gradients[row, column]
