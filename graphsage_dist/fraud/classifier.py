"""The supervised GNN, which classifies seeds (the accounts or payments to score) from their sampled neighborhoods.

A seed's roots are its account, or its payment's sender and receiver. The modules' attribute names are weights.pt keys.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphsage_dist.fraud.message_sums import sum_messages
from graphsage_dist.fraud.temporal_sampler import NodeFeature, RelationGroup, SampledLevel
from graphsage_dist.sampling.batch import LazyGather

OUTPUT_EMBEDDING_WIDTH = 8  # the gradient-boosted trees take this embedding and the logit as features
GROUP_COUNT = len(RelationGroup)
SUM_SCALE = 0.2  # keeps the summed messages near the magnitude of their means


class ClassifierDimensions(NamedTuple):
    """The sizes of a classifier. scorer.json stores them by position."""

    node_width: int
    edge_width: int
    relation_count: int
    root_count: int  # 1 for an account, 2 for a payment
    tabular_width: int
    hidden_width: int
    layer_count: int


class MessagePassingLayer(nn.Module):
    """h′(v) = LayerNorm(h(v) + relu(W [h(v), mean and sum of each relation group's messages])).

    The message from a neighbor u is relu(A h(u) + B edge features + the relation's learned vector).
    """

    def __init__(self, dimensions: ClassifierDimensions) -> None:
        super().__init__()
        hidden_width = dimensions.hidden_width
        self.neighbour = nn.Linear(hidden_width, hidden_width)
        self.edge = nn.Linear(dimensions.edge_width, hidden_width, bias=False)
        self.relation = nn.Parameter(torch.zeros(dimensions.relation_count, hidden_width))
        self.update = nn.Linear((1 + 2 * GROUP_COUNT) * hidden_width, hidden_width)
        self.norm = nn.LayerNorm(hidden_width)

    def forward(self, parent_states: Tensor, neighbor_states: Tensor, level: SampledLevel) -> Tensor:
        """Return the (parents, hidden) new states. `neighbor_states` has a row for each node of `level`."""
        neighbor_terms = LazyGather.from_table(self.neighbour(neighbor_states))
        return self._update_states(parent_states, level, neighbor_terms, level.edge_features, self.edge.weight)

    def forward_last_level(self, parent_states: Tensor, node_encoder: nn.Linear, level: SampledLevel) -> Tensor:
        """Return what `forward` does if the neighbors' states are `node_encoder` of their flags and stored inputs.

        The two linear maps are composed. The flags then count as edge features, and the other term depends on the node
        alone. Training computes it for the distinct sampled nodes, so that the gradient's rounding does not depend on
        other nodes. Inference computes it for the whole table of inputs if that has fewer rows than `level`.
        """
        weight = self.neighbour.weight @ node_encoder.weight
        flag_weight, input_weight = weight.tensor_split([len(NodeFeature)], dim=1)
        inputs = level.node_inputs
        if torch.is_grad_enabled():
            distinct_rows, indices = inputs.indices.unique(return_inverse=True)
            inputs = LazyGather(inputs.table[distinct_rows], indices)
        elif len(inputs.table) > len(inputs.indices):
            inputs = LazyGather.from_table(inputs.gather())
        neighbor_terms = inputs._replace(table=F.linear(inputs.table, input_weight, self.neighbour(node_encoder.bias)))
        edge_features = torch.cat([level.edge_features.T, level.node_features.T]).T
        edge_weight = torch.cat([self.edge.weight, flag_weight], dim=1)
        return self._update_states(parent_states, level, neighbor_terms, edge_features, edge_weight)

    def _update_states(
        self,
        parent_states: Tensor,
        level: SampledLevel,
        neighbor_terms: LazyGather,
        edge_features: Tensor,
        edge_weight: Tensor,
    ) -> Tensor:
        # A relation group without edges adds nothing, so it gets no segments, and its part of W is skipped.
        has_edges = torch.bincount(level.group_index, minlength=GROUP_COUNT) > 0
        parent_count, group_count = len(parent_states), int(has_edges.sum())
        segment_index = (has_edges.cumsum(0) - 1).take(level.group_index).add_(level.parent_index, alpha=group_count)
        counts = torch.bincount(segment_index, minlength=parent_count * group_count)
        sums = sum_messages(
            neighbor_terms, edge_features, edge_weight, self.relation, level.relation_index, segment_index, len(counts)
        )
        means = sums / counts.clamp(min=1)[:, None].to(sums.dtype)

        hidden_width = parent_states.shape[1]
        own_weight, pooled_weights = self.update.weight.tensor_split([hidden_width], dim=1)
        pooled_weights = pooled_weights.unflatten(1, (2, GROUP_COUNT, hidden_width))[:, :, has_edges]
        mean_weight, sum_weight = pooled_weights.flatten(2).unbind(1)
        update = F.linear(parent_states, own_weight, self.update.bias)
        for pooled, weight in ((means, mean_weight), (sums, sum_weight * SUM_SCALE)):
            update.addmm_(pooled.view(parent_count, group_count * hidden_width), weight.T)
        return self.norm(parent_states + update.relu_())


class Classifier(nn.Module):
    """Message passing toward the roots, and then an MLP on the roots' states and the seed's tabular features."""

    def __init__(self, dimensions: ClassifierDimensions) -> None:
        super().__init__()
        hidden_width = dimensions.hidden_width
        self.node = nn.Linear(dimensions.node_width, hidden_width)
        self.counts = nn.Linear(dimensions.relation_count, hidden_width, bias=False)
        self.layers = nn.ModuleList(MessagePassingLayer(dimensions) for _ in range(dimensions.layer_count))
        self.head = nn.Sequential(
            nn.Linear(dimensions.root_count * hidden_width + dimensions.tabular_width, 2 * hidden_width),
            nn.ReLU(),
            nn.Linear(2 * hidden_width, OUTPUT_EMBEDDING_WIDTH),
        )
        self.score = nn.Linear(OUTPUT_EMBEDDING_WIDTH, 1)

    def forward(self, levels: Sequence[SampledLevel], tabular_features: Tensor) -> Tensor:
        """Return (seeds, 1 + OUTPUT_EMBEDDING_WIDTH): each seed's logit, and then its embedding."""
        states = [self.node(level.node_features) + self.counts(level.log_degrees) for level in levels[:-1]]
        for layer_index, layer in enumerate(self.layers):  # each layer consumes the deepest remaining level
            outputs = [layer(states[depth], states[depth + 1], levels[depth + 1]) for depth in range(len(states) - 1)]
            if layer_index == 0:
                outputs.append(layer.forward_last_level(states[-1], self.node, levels[-1]))  # type: ignore[operator]
            states = outputs
        root_states = states[0].view(len(tabular_features), -1)
        embeddings = self.head(torch.cat([root_states, tabular_features], dim=1))
        return torch.cat([self.score(embeddings), embeddings], dim=1)
