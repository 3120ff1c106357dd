"""The reconstruction loss. It makes an embedding's behavior part (its last dimensions) encode its input features."""

import torch
from torch import Tensor, nn

from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT
from graphsage_dist.models.embedder import Embedder, build_mlp
from graphsage_dist.sampling.rng import hash_random

NOISE_STD = 0.1  # on each coordinate of the unit vector, so that differences must be large enough to show in a cosine
NOISE_PATTERN_COUNT = 4096
NOISE_KEY_MASK = 1 << 31  # separates the noise's random numbers from the step's others
NEIGHBOR_WEIGHT = 20.0  # neighbor means vary less than a node's own features, and are what a tabular model lacks
FLOW_WEIGHT = 1.0  # of the error on a node's few flow features, which a weight per column would dilute in a wide schema


class Decoder(nn.Module):
    """For each node type, an MLP that reconstructs the behavior network's input from its output plus noise.

    An input row has `node_feature_count` features of the node itself, followed by its neighbors' means of them.
    `flow_feature_count` of those are flow features, which follow the aggregates.
    """

    noise: Tensor

    def __init__(self, embedder: Embedder, node_feature_count: int, flow_feature_count: int = 0) -> None:
        super().__init__()
        self.config = embedder.config
        self.latent_width = embedder.layout.behavior_dimensions
        self.node_feature_count = node_feature_count
        self.flow_feature_count = flow_feature_count
        self.networks = nn.ModuleList(
            build_mlp(self.latent_width, self.config.hidden, network[0].in_features)  # type: ignore[index]
            for network in embedder.behaviour
        )
        noise = NOISE_STD * torch.randn(NOISE_PATTERN_COUNT, self.latent_width)
        self.register_buffer("noise", noise, persistent=False)

    def forward(
        self, node_type_index: int, nodes: Tensor, embeddings: Tensor, behavior_inputs: Tensor, random_key: int | Tensor
    ) -> Tensor:
        """Return Σ over nodes of Σⱼ wⱼ (x̂ⱼ − xⱼ)² / Σⱼ wⱼ, where wⱼ is NEIGHBOR_WEIGHT for a neighbor mean, else 1.

        x is `behavior_inputs` (nodes, width), and x̂ its reconstruction from `embeddings` (nodes, dimensions). The
        mean squared error of each node's own flow features is added, with FLOW_WEIGHT.
        """
        # Rescale the behavior part to unit length.
        latent = embeddings[:, -self.latent_width :] / self.config.behaviour_share**0.5
        noise_indices = hash_random(random_key ^ NOISE_KEY_MASK, nodes) % NOISE_PATTERN_COUNT
        latent = latent + self.noise.index_select(0, noise_indices)
        column_errors = (self.networks[node_type_index](latent) - behavior_inputs).square().sum(0)
        node_errors = column_errors[: self.node_feature_count]
        neighbor_errors = column_errors[self.node_feature_count :]
        total_weight = len(node_errors) + NEIGHBOR_WEIGHT * len(neighbor_errors)
        error = (node_errors.sum() + NEIGHBOR_WEIGHT * neighbor_errors.sum()) / total_weight
        if not self.flow_feature_count:
            return error
        return error + FLOW_WEIGHT * node_errors[AGGREGATE_FEATURE_COUNT:][: self.flow_feature_count].mean()
