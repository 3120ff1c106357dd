"""The division of an embedding's dimensions, and the encoding of node types."""

import pytest
import torch

from graphsage_dist.config import ModelConfig
from graphsage_dist.graph.schema import EdgeType, Schema
from graphsage_dist.models.layout import EmbeddingLayout


def build_layout(type_count, has_transfers=False, **settings):
    node_types = tuple(f"type{index}" for index in range(type_count))
    targets = node_types if has_transfers else node_types[1:]
    schema = Schema(node_types, tuple(EdgeType(node_types[0], "PAID", target) for target in targets))
    return EmbeddingLayout.from_config(ModelConfig(**settings), schema.relations, has_flow_features=True)


@pytest.mark.parametrize(("type_count", "dimensions"), [(2, 1), (3, 2), (4, 2), (5, 3), (12, 3), (20, 4), (100, 8)])
def test_closest_types_are_equally_far_apart_for_any_number_of_types(type_count, dimensions):
    encoding = build_layout(type_count).type_encoding
    assert encoding.dimensions == dimensions
    # With the rest of the embedding equal, the cosine of two types falls below 1 only by the type's penalty.
    embeddings = torch.cat([encoding.append_to(torch.ones(1, 3), index) for index in range(type_count)])
    cosines = embeddings @ embeddings.T
    torch.testing.assert_close(cosines.diagonal(), torch.ones(type_count))
    penalty = 1 - cosines.fill_diagonal_(-1).max().item()
    assert penalty / (1 - encoding.weight) == pytest.approx(2 * 0.15 / 0.85, abs=1e-4)


def test_circle_encoding_has_two_dimensions_and_the_given_weight():
    encoding = build_layout(20, type_encoding="circle").type_encoding
    assert (encoding.dimensions, encoding.weight) == (2, 0.15)


def test_only_types_that_pay_their_own_type_have_activity_and_flow_columns():
    assert build_layout(2)[:4] == (19, 12, set(), 0)
    assert build_layout(2, has_transfers=True)[:4] == (18, 8, {0}, 4)


def test_narrow_embedding_keeps_structural_dimensions():
    layout = build_layout(20, has_transfers=True, dimensions=16)
    assert (layout.structural_dimensions, layout.activity_types, layout.type_encoding.dimensions) == (2, set(), 2)
