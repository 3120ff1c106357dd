"""Compute every node's embedding layer by layer over full neighborhoods: exact, repeatable and linear in the edges.

An embedding joins a structural part, from the GraphSAGE encoder, and a behavior part, from per-node aggregates. Inputs
and activations are lists with one table of shape (nodes, width) for each node type. A relation is an edge type in one
direction: it lists the neighbors, of one node type, of each node of its center type.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.features.node_features import append_neighbor_means
from graphsage_dist.graph.schema import list_relation_indices
from graphsage_dist.graph.topology import Topology
from graphsage_dist.models.embedder import Embedder
from graphsage_dist.models.encoder import Encoder
from graphsage_dist.utils.logging import create_progress_bar
from graphsage_dist.utils.tensors import apply_linear

MIN_VECTOR_NORM = 1e-12
# Computes a layer's output before the activation function, for a node type index and a slice of that type's nodes.
LayerFunction = Callable[[int, slice], Tensor]


@torch.no_grad()
def compute_trained_parts(
    embedder: Embedder, topology: Topology, structural_embeddings: Sequence[Tensor], behavior_inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return the embedder's float32 output for all nodes of each type: the structural part, then the behavior part.

    `structural_embeddings` is from `encode_all_nodes`. `behavior_inputs` is empty if the model has no behavior part.
    """
    width = embedder.layout.structural_dimensions + embedder.layout.behavior_dimensions
    outputs = [topology.allocate_table(type_index, width) for type_index in range(len(structural_embeddings))]
    for type_index, structural_table in enumerate(structural_embeddings):
        for rows in topology.iter_node_chunks(type_index):
            behavior_rows = None
            if behavior_inputs:
                behavior_rows = append_neighbor_means(topology, behavior_inputs, type_index, rows)
            outputs[type_index][rows] = embedder.combine_parts(type_index, structural_table[rows], behavior_rows)
    return outputs


@torch.no_grad()
def encode_all_nodes(encoder: Encoder, topology: Topology, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the encoder's output, the structural embedding, for all nodes of each type."""
    encoder.eval()
    activations = list(inputs)
    uses_mean = encoder.config.uses_plain_mean
    build_layer = _build_mean_layer if uses_mean else _build_conv_layer
    last_layer = encoder.layer_count - 1
    has_narrow_last_layer = uses_mean and encoder.out_channels < encoder.config.hidden
    with create_progress_bar("embed", encoder.layer_count, "layers") as progress:
        for layer in range(encoder.layer_count):
            compute_rows = build_layer(encoder, layer, topology, activations)
            if has_narrow_last_layer and layer + 1 == last_layer:
                return _apply_narrow_last_layer(encoder, topology, compute_rows)
            is_hidden = layer < last_layer
            width = encoder.config.hidden if is_hidden else encoder.out_channels
            activations = [topology.allocate_table(type_index, width) for type_index in range(len(activations))]
            for type_index, output in enumerate(activations):
                for rows in topology.iter_node_chunks(type_index, use_small_chunks=not uses_mean):
                    chunk = compute_rows(type_index, rows)
                    output[rows] = chunk.relu_() if is_hidden else chunk
                    del chunk  # so that it is freed before the next one is computed
            progress.update()
    return activations


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Return L2-normalized rows. A zero row, which a cosine index would omit, first becomes (1, 0, …) in place."""
    vectors[:, 0] += vectors.norm(dim=1) < MIN_VECTOR_NORM
    return F.normalize(vectors)


def _build_mean_layer(encoder: Encoder, layer: int, topology: Topology, inputs: list[Tensor]) -> LayerFunction:
    """Return a layer that applies one linear map to a node's input and each relation's mean of neighbor inputs."""
    parameters = [encoder.fuse_weights(layer, type_index) for type_index in range(len(inputs))]

    def compute_rows(type_index: int, rows: slice) -> Tensor:
        return apply_linear(append_neighbor_means(topology, inputs, type_index, rows), *parameters[type_index])

    return compute_rows


def _build_conv_layer(encoder: Encoder, layer: int, topology: Topology, inputs: list[Tensor]) -> LayerFunction:
    """Return a layer that sums the outputs of each relation's PyG convolution."""

    def compute_rows(type_index: int, rows: slice) -> Tensor:
        outputs = []
        relation_indices = list_relation_indices(topology.relations, type_index)
        for relation_index, conv in zip(relation_indices, encoder.get_convolutions(layer, type_index), strict=True):
            adjacency = topology.get_adjacency(relation_index).slice_nodes(rows)
            neighbors, neighbor_indices = adjacency.neighbors.unique(return_inverse=True)
            edge_index = torch.stack([neighbor_indices, torch.repeat_interleave(adjacency.degrees)])
            neighbor_table = inputs[topology.relations[relation_index].neighbor_type]
            outputs.append(conv((neighbor_table[neighbors], inputs[type_index][rows]), edge_index))
        return torch.stack(outputs).sum(0)

    return compute_rows


def _apply_narrow_last_layer(encoder: Encoder, topology: Topology, compute_hidden_rows: LayerFunction) -> list[Tensor]:
    """Return the output of a last mean layer that is narrower than the hidden layer before it.

    A mean commutes with a linear map, so each chunk of hidden rows is first projected to narrow messages, which are
    then averaged. The wide hidden table is never stored, and the messages of only one node type exist at a time.
    """
    relations = topology.relations
    width = encoder.out_channels
    type_indices = range(len(topology.node_counts))
    outputs, root_weights = [], []
    weight_by_relation: dict[int, Tensor] = {}
    for type_index in type_indices:
        weight, bias = encoder.fuse_weights(encoder.layer_count - 1, type_index)
        root_weight, *relation_weights = weight.split(encoder.config.hidden, dim=1)
        outputs.append(topology.allocate_table(type_index, width).copy_(bias))
        root_weights.append(root_weight)
        weight_by_relation.update(zip(list_relation_indices(relations, type_index), relation_weights, strict=True))
    for type_index in type_indices:
        messages_by_relation = {
            relation_index: topology.allocate_table(type_index, width)
            for relation_index, relation in enumerate(relations)
            if relation.neighbor_type == type_index
        }
        weight = torch.cat([root_weights[type_index], *(weight_by_relation[index] for index in messages_by_relation)])
        for rows in topology.iter_node_chunks(type_index):
            root_term, *message_chunks = apply_linear(compute_hidden_rows(type_index, rows).relu_(), weight).split(
                width, dim=1
            )
            outputs[type_index][rows] += root_term
            for messages, message_chunk in zip(messages_by_relation.values(), message_chunks, strict=True):
                messages[rows] = message_chunk
        while messages_by_relation:  # popping frees each table after its use
            relation_index, messages = messages_by_relation.popitem()
            center_type_index = relations[relation_index].center_type
            for rows in topology.iter_node_chunks(center_type_index):
                outputs[center_type_index][rows] += (
                    topology.get_adjacency(relation_index).slice_nodes(rows).average_neighbors(messages)
                )
    return outputs
