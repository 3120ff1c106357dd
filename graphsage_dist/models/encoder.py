"""Heterogeneous GraphSAGE. Each layer is a PyG HeteroConv with one convolution for each relation.

A relation is an edge type in one direction. A tree (`SampledTree`) holds root nodes of one type and one hop for each of
their relations. A hop (`SampledNeighbors`) holds the roots' sampled neighbors, which are the roots of `hop.tree`.
"""

import pkgutil
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise, product
from operator import add
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import HeteroConv, MessagePassing, SAGEConv

from graphsage_dist.config import ModelConfig
from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Relation, list_relation_indices
from graphsage_dist.models.hop_mean import HopRows, compute_hop_mean, compute_relu_means
from graphsage_dist.sampling.batch import SampledNeighbors, SampledTree
from graphsage_dist.sampling.rng import hash_random
from graphsage_dist.utils.tensors import apply_linear

DROPOUT_PATTERN_COUNT = 1024  # must be a power of two
ROW_MULTIPLE = 256  # the first layer's input on a CPU is padded to a multiple of this many rows
CHUNK_BYTES = 16 << 20  # malloc reuses blocks of up to twice this size, and maps new pages for each larger one
MAX_NODES_PER_ROW = 4


class FusedWeights(NamedTuple):
    """One linear map that equals the sum of a node type's SAGEConvs in a layer."""

    matrix: Tensor  # (out_channels, (1 + relation count) · in_channels)
    bias: Tensor  # (out_channels,) float32


type _ModelWeights = dict[tuple[int, int], FusedWeights]  # by (layer, node type index)


class Encoder(nn.Module):
    """h′(v) = Σ over v's relations r of conv_r(h(v), {h(u) : u a neighbor under r}), with ReLU between layers.

    With SAGEConv and the mean aggregator, that sum runs as one matrix product on the concatenation of h(v) and each
    relation's neighbor mean. Any other convolution is called as PyG calls it.
    """

    patterns: Tensor  # (DROPOUT_PATTERN_COUNT, widest input) scaled dropout masks

    def __init__(self, relations: Sequence[Relation], in_channels: int, out_channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.relations = relations
        self.out_channels = out_channels
        self.config = config
        self.layer_count = len(config.num_neighbors)
        widths = [in_channels, *[config.hidden] * (self.layer_count - 1), out_channels]
        self._convs = [
            [build_convolution(config, input_width, output_width) for _ in relations]
            for input_width, output_width in pairwise(widths)
        ]
        self.layers = nn.ModuleList(
            HeteroConv({self.get_pyg_edge_type(relation_index): conv for relation_index, conv in enumerate(convs)})
            for convs in self._convs
        )
        max_relation_count = max(len(list_relation_indices(relations, relation.center_type)) for relation in relations)
        keep_mask = torch.rand(DROPOUT_PATTERN_COUNT, in_channels * (1 + max_relation_count)) >= config.dropout
        self.register_buffer("patterns", keep_mask / (1 - config.dropout), persistent=False)
        self._pattern_cache: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}

    def get_pyg_edge_type(self, relation_index: int) -> tuple[str, str, str]:
        """Return PyG's key for a relation, whose messages flow from the neighbors to the node."""
        relation = self.relations[relation_index]
        return f"n{relation.neighbor_type}", f"r{relation_index}", f"n{relation.center_type}"

    def get_convolutions(self, layer: int, node_type_index: int) -> list[MessagePassing]:
        """Return the layer's convolution for each relation of a node type."""
        return [self._convs[layer][index] for index in list_relation_indices(self.relations, node_type_index)]

    def fuse_weights(self, layer: int, node_type_index: int) -> FusedWeights:
        """Return the matrix [Σ root weights, neighbor weight₁, …] and the summed bias of a node type's SAGEConvs."""
        layer_convs = self.get_convolutions(layer, node_type_index)
        root_weight = reduce(add, (conv.lin_r.weight for conv in layer_convs))
        bias = reduce(add, (conv.lin_l.bias for conv in layer_convs))
        return FusedWeights(torch.cat([root_weight, *(conv.lin_l.weight for conv in layer_convs)], dim=1), bias)

    def forward(self, trees: Sequence[SampledTree], random_key: int | Tensor = 0) -> list[Tensor]:
        """Return (roots, out_channels) float32 embeddings for each tree. `random_key` seeds the dropout."""
        last_layer = self.layer_count - 1
        if not self.config.uses_plain_mean:
            return [self._apply_pyg_layers(tree, last_layer, random_key) for tree in trees]
        weights = {}
        node_type_indices = sorted({relation.center_type for relation in self.relations})
        for layer, node_type_index in product(range(self.layer_count), node_type_indices):
            matrix, bias = self.fuse_weights(layer, node_type_index)
            weights[layer, node_type_index] = FusedWeights(matrix.to(trees[0].inputs.table.dtype), bias)
        hidden = self._aggregate_activations(trees, last_layer - 1, random_key, weights) if last_layer else None
        outputs = []
        for tree_index, tree in enumerate(trees):
            matrix, bias = weights[last_layer, tree.node_type_index]
            if hidden:
                projected = apply_linear(hidden[tree_index], matrix)
            else:
                projected = self._project_roots([tree], 0, random_key, weights)
            outputs.append(projected.float() + bias)
        return outputs

    def _project_roots(
        self, trees: Sequence[SampledTree], layer: int, random_key: int | Tensor, weights: _ModelWeights
    ) -> Tensor:
        """Return the output of `layer`, before its bias and ReLU, for the roots of trees of one node type.

        Rows of padding may follow the roots' rows.
        """
        matrix = weights[layer, trees[0].node_type_index].matrix
        if layer:
            hidden = self._aggregate_activations(trees, layer - 1, random_key, weights)
            return apply_linear(torch.cat(list(hidden)) if len(hidden) > 1 else hidden[0], matrix)
        root_count = sum(len(tree.nodes) for tree in trees)
        is_large = matrix.device.type == "cpu" and root_count * matrix[0].nbytes > 2 * CHUNK_BYTES
        if is_large and self.config.precomputes_outer_hop and self.layer_count > 1:
            node_count = int(torch.cat([tree.nodes for tree in trees]).max()) + 1
            if node_count < MAX_NODES_PER_ROW * root_count:  # so that nodes repeat, as in a dense graph
                return self._project_distinct_inputs(trees, node_count, random_key, matrix)
        return self._project_inputs(trees, random_key, matrix)

    def _project_distinct_inputs(
        self, trees: Sequence[SampledTree], node_count: int, random_key: int | Tensor, matrix: Tensor
    ) -> Tensor:
        """Return the result of `_project_inputs`, but project a node only once however many leaves it is.

        Those leaves have the same row and dropout pattern. Other rows may differ, since a seed's omits its hidden edge.
        """
        root_counts = [len(tree.nodes) for tree in trees]
        all_rows = np.arange(sum(root_counts))
        is_leaf = np.repeat([not tree.hops for tree in trees], root_counts)
        keys = np.where(is_leaf, np.concatenate([tree.nodes.numpy() for tree in trees]), node_count + all_rows)
        last_rows = np.empty(node_count + len(keys), np.int64)
        last_rows[keys] = all_rows
        is_last = torch.from_numpy(last_rows[keys] == all_rows)
        chunks = []
        for tree, mask in zip(trees, is_last.split(root_counts), strict=True):
            for rows in mask.nonzero()[:, 0].split(max(CHUNK_BYTES // matrix[0].nbytes, 1)):
                inputs = tree.inputs._replace(indices=tree.inputs.indices[rows])
                chunk_tree = SampledTree(tree.node_type_index, tree.nodes[rows], inputs)
                chunks.append(self._project_inputs([chunk_tree], random_key, matrix)[: len(rows)])
        distinct_index = (is_last.cumsum(0) - 1)[last_rows[keys]]
        # In float32, because the backward pass adds up a node's gradients.
        return torch.cat(chunks).float().index_select(0, distinct_index).to(matrix.dtype)

    def _project_inputs(self, trees: Sequence[SampledTree], random_key: int | Tensor, matrix: Tensor) -> Tensor:
        """Return the first layer's output for the roots of `trees`, as `_project_roots` describes it."""
        root_counts = [len(tree.nodes) for tree in trees]
        # The number of neighbors varies, and oneDNN compiles a kernel for each new shape. Padding limits the shapes.
        padding_count = -sum(root_counts) % ROW_MULTIPLE if self.layer_count > 1 and matrix.device.type == "cpu" else 0
        x = matrix.new_empty(sum(root_counts) + padding_count, matrix.shape[1])
        if padding_count:
            x[-padding_count:] = 0
        for tree, stop in zip(trees, accumulate(root_counts), strict=True):
            self._gather_inputs(tree, x[stop - len(tree.nodes) : stop])
        return apply_linear(self._apply_dropout(x, trees, random_key), matrix)

    def _gather_inputs(self, tree: SampledTree, output: Tensor) -> None:
        """Write the roots' features, followed by their neighbors' mean features under each relation, to `output`."""
        if self.config.precomputes_outer_hop:  # the stored rows already contain the means
            torch.index_select(tree.inputs.table, 0, tree.inputs.indices, out=output)
            return
        root_features = tree.inputs.gather()
        means = [compute_hop_mean(hop.tree.inputs.table, hop.tree.inputs.indices, hop) for hop in tree.hops]
        torch.cat([root_features, *means], dim=1, out=output)

    def _aggregate_activations(
        self, trees: Sequence[SampledTree], layer: int, random_key: int | Tensor, weights: _ModelWeights
    ) -> Sequence[Tensor]:
        """Return [h(v), neighbor mean of h per relation] for each tree's roots v. h is the activation of `layer`."""
        hops_by_tree = [(SampledNeighbors.from_self_loops(tree), *tree.hops) for tree in trees]
        is_padded = any(hop.weights is not None for tree in trees for hop in tree.hops)
        if trees[0].nodes.device.type == "cpu" and not is_padded:
            return self._aggregate_with_cpu_kernel(hops_by_tree, layer, random_key, weights)

        def compute_mean_activation(hop: SampledNeighbors) -> Tensor:  # torch.compile fuses bias, ReLU and mean
            projected = self._project_roots([hop.tree], layer, random_key, weights)[: len(hop.tree.nodes)]
            bias = weights[layer, hop.tree.node_type_index].bias
            return compute_hop_mean((projected + bias.to(projected)).relu(), None, hop)

        return [torch.cat([compute_mean_activation(hop) for hop in hops], dim=1) for hops in hops_by_tree]

    def _aggregate_with_cpu_kernel(
        self,
        hops_by_tree: Sequence[Sequence[SampledNeighbors]],
        layer: int,
        random_key: int | Tensor,
        weights: _ModelWeights,
    ) -> Sequence[Tensor]:
        """Project all neighbors of a node type in one matrix product, then apply bias, ReLU and mean in one pass."""
        trees_by_type: dict[int, list[SampledTree]] = {}

        def allocate_rows(hop: SampledNeighbors) -> HopRows:
            same_type_trees = trees_by_type.setdefault(hop.tree.node_type_index, [])
            start = sum(len(tree.nodes) for tree in same_type_trees)
            same_type_trees.append(hop.tree)
            table_index = list(trees_by_type).index(hop.tree.node_type_index)
            return HopRows(hop, table_index, slice(start, start + len(hop.tree.nodes)))

        hop_rows_by_tree = [[allocate_rows(hop) for hop in hops] for hops in hops_by_tree]
        tables = [self._project_roots(trees, layer, random_key, weights) for trees in trees_by_type.values()]
        biases = [weights[layer, node_type_index].bias for node_type_index in trees_by_type]
        return compute_relu_means(tables, biases, hop_rows_by_tree)

    def _apply_pyg_layers(self, tree: SampledTree, layer: int, random_key: int | Tensor) -> Tensor:
        """Return the output of `layer`, before its ReLU, for the roots of `tree`, by calling each convolution."""

        def compute_layer_input(subtree: SampledTree) -> Tensor:
            if layer == 0:
                return self._apply_dropout(subtree.inputs.gather(), [subtree], random_key).float()
            return self._apply_pyg_layers(subtree, layer - 1, random_key).relu()

        root_input = compute_layer_input(tree)
        outputs = []
        for conv, hop in zip(self.get_convolutions(layer, tree.node_type_index), tree.hops, strict=True):
            root_indices = torch.repeat_interleave(hop.offsets.diff(), output_size=len(hop.tree.nodes))
            edge_index = torch.stack([torch.arange(len(root_indices), device=root_input.device), root_indices])
            outputs.append(conv((compute_layer_input(hop.tree), root_input), edge_index))
        return torch.stack(outputs).sum(0)

    def _apply_dropout(self, x: Tensor, trees: Sequence[SampledTree], random_key: int | Tensor) -> Tensor:
        """Multiply each row of `x` in place by one of the precomputed `patterns`, which is faster than a new mask."""
        if not self.training or not self.config.dropout:
            return x
        cache_key = x.shape[1], x.dtype, x.device
        if cache_key not in self._pattern_cache:
            self._pattern_cache[cache_key] = self.patterns[:, : x.shape[1]].to(x.dtype).contiguous()
        random_bits = hash_random(random_key + trees[0].node_type_index, torch.cat([tree.nodes for tree in trees]))
        pattern_indices = F.pad(random_bits & (DROPOUT_PATTERN_COUNT - 1), (0, len(x) - len(random_bits)))
        return x.mul_(self._pattern_cache[cache_key].index_select(0, pattern_indices))


def build_convolution(config: ModelConfig, in_channels: int, out_channels: int) -> MessagePassing:
    """Return a new SAGEConv, or the convolution that `model.conv` names. Raise InputError if that is unusable."""
    if not config.conv:
        return SAGEConv(in_channels, out_channels, config.aggregator)
    arguments = dict(config.conv)
    class_name = arguments.pop("_target_")
    try:
        conv_class = pkgutil.resolve_name(class_name)
        if not (isinstance(conv_class, type) and issubclass(conv_class, MessagePassing)):
            raise TypeError("it is not a PyG convolution. Set model.conv._target_ to a subclass of MessagePassing.")
        conv = conv_class(in_channels=in_channels, out_channels=out_channels, **arguments)
        if getattr(conv, "add_self_loops", False):
            raise TypeError("it adds self-loops, but its input is bipartite. Set model.conv.add_self_loops=false.")
        with torch.no_grad():  # a test call on a bipartite graph with three neighbors, two roots and one edge
            output = conv((torch.ones(3, in_channels), torch.ones(2, in_channels)), torch.tensor([[2], [1]]))
        if output.shape[1] != out_channels:
            raise TypeError(
                f"it returns {output.shape[1]} channels for out_channels={out_channels}. "
                "If it has several heads, set model.conv.concat=false."
            )
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"model.conv cannot use {class_name}: {error}") from error
    return conv
