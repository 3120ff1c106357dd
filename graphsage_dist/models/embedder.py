"""The trained parts of an embedding: the structural part encodes a node's position, the behavior part how it trades."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphsage_dist.config import ModelConfig
from graphsage_dist.graph.schema import Relation, list_relation_indices
from graphsage_dist.models.encoder import Encoder
from graphsage_dist.models.layout import EmbeddingLayout
from graphsage_dist.sampling.batch import LinkBatch


class InputDimensions(NamedTuple):
    """The number of input features of a node for each part of the model, without the neighbor means."""

    structural: int
    behavior: int
    flow: int = 0  # how many of the behavior part's inputs are flow features


class Embedder(nn.Module):
    """z = [√(1 − s) · unit(structural), √s · unit(behavior)], where s = `behaviour_share` and unit is L2 normalization.

    The structural part is GraphSAGE. The behavior part is an MLP on a node's aggregate features and their exact means
    over its neighbors under each relation (an edge type in one direction). The parts are separate because aggregate
    features let GraphSAGE memorize the training pairs, which predicts new pairs worse.
    """

    def __init__(self, relations: Sequence[Relation], input_dimensions: InputDimensions, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.layout = EmbeddingLayout.from_config(config, relations, has_flow_features=input_dimensions.flow > 0)
        self.encoder = Encoder(relations, input_dimensions.structural, self.layout.structural_dimensions, config)
        self.behaviour = nn.ModuleList()
        if config.behaviour_dimensions:
            for node_type_index in sorted({relation.center_type for relation in relations}):
                input_width = input_dimensions.behavior * (1 + len(list_relation_indices(relations, node_type_index)))
                self.behaviour.append(build_mlp(input_width, config.hidden, self.layout.behavior_dimensions))

    def forward(self, batch: LinkBatch) -> list[Tensor]:
        """Return z (see the class docstring) for the roots of each of `batch.trees`."""
        structural_parts = self.encoder(batch.trees, batch.random_key)
        return [
            self.combine_parts(tree.node_type_index, structural, batch.behavior_inputs.get(tree.node_type_index))
            for tree, structural in zip(batch.trees, structural_parts, strict=True)
        ]

    def combine_parts(self, node_type_index: int, structural: Tensor, behavior_inputs: Tensor | None) -> Tensor:
        """Return z from the encoder's output and the behavior network's inputs, which have one row for each node."""
        if behavior_inputs is None:
            return F.normalize(structural) if self.config.normalize else structural
        behavior = self.behaviour[node_type_index](behavior_inputs)
        weight = self.config.behaviour_share
        return torch.cat([F.normalize(structural) * (1 - weight) ** 0.5, F.normalize(behavior) * weight**0.5], dim=1)


def build_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Return a multilayer perceptron with one hidden ReLU layer."""
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, output_width))
