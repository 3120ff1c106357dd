"""The weights of the reconstruction loss."""

import pytest
import torch

from graphsage_dist.config import ModelConfig
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT, Relation
from graphsage_dist.models.decoder import FLOW_WEIGHT, NEIGHBOR_WEIGHT, Decoder
from graphsage_dist.models.embedder import Embedder, InputDimensions

FLOW_COUNT = 2
WIDTH = AGGREGATE_FEATURE_COUNT + FLOW_COUNT + 1  # the last feature is an attribute
COLUMN_WEIGHT = 1 / (WIDTH * (1 + NEIGHBOR_WEIGHT))


@pytest.mark.parametrize(
    ("column", "expected_weight"),
    [
        (0, COLUMN_WEIGHT),
        (AGGREGATE_FEATURE_COUNT, COLUMN_WEIGHT + FLOW_WEIGHT / FLOW_COUNT),
        (WIDTH - 1, COLUMN_WEIGHT),
        (WIDTH + AGGREGATE_FEATURE_COUNT, NEIGHBOR_WEIGHT * COLUMN_WEIGHT),
    ],
)
def test_error_in_one_column_has_that_columns_weight(column, expected_weight):
    embedder = Embedder([Relation(0, 0, 0)], InputDimensions(4, WIDTH), ModelConfig())
    decoder = Decoder(embedder, WIDTH, FLOW_COUNT).requires_grad_(False)
    for parameter in decoder.parameters():
        parameter.zero_()
    inputs = torch.eye(2 * WIDTH)[[column]]
    assert decoder(0, torch.tensor([0]), torch.ones(1, 32), inputs, 0).item() == pytest.approx(expected_weight)
