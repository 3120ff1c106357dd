"""Conversion between edge types and relations."""

import numpy as np

from graphsage_dist.graph.relations import (
    SOURCE_SIDE,
    TARGET_SIDE,
    get_edge_type_index,
    get_forward_relation_index,
    get_relation_index,
    get_relation_side,
    get_reverse_relation_index,
)
from graphsage_dist.graph.schema import EdgeType, Relation, Schema


def test_schema_lists_forward_then_reverse_relation_of_each_edge_type():
    edge_types = (EdgeType("account", "PAID", "account"), EdgeType("account", "PAID", "merchant"))
    relations = Schema(("account", "merchant"), edge_types).relations

    assert relations == (Relation(0, 0, 1), Relation(0, 0, 0), Relation(0, 1, 3), Relation(1, 0, 2))
    assert get_forward_relation_index(1) == 2
    assert get_reverse_relation_index(1) == 3


def test_relation_index_converts_back_to_edge_type_index_and_side():
    for edge_type_index in range(3):
        for side in (SOURCE_SIDE, TARGET_SIDE):
            relation_index = get_relation_index(edge_type_index, side)
            assert get_edge_type_index(relation_index) == edge_type_index
            assert get_relation_side(relation_index) == side


def test_get_relation_side_maps_arrays_elementwise():
    assert get_relation_side(np.array([0, 5, 4])).tolist() == [SOURCE_SIDE, TARGET_SIDE, SOURCE_SIDE]
