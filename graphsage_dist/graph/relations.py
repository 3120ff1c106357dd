"""Conversion between edge type indices and relation indices.

A relation is an edge type as seen from one of its sides, so each edge type has two. The forward relation lists the
targets of each source node, and the reverse relation lists the sources of each target node. Relation indices are part
of stored file names, weight names and model files, so this numbering must not change.
"""

import numpy as np

SOURCE_SIDE = 0
TARGET_SIDE = 1


def get_relation_index(edge_type_index: int, side: int) -> int:
    """Return the relation that lists the neighbors of the edge type's nodes on `side`."""
    return 2 * edge_type_index + side


def get_forward_relation_index(edge_type_index: int) -> int:
    """Return the relation from the edge type's source nodes to its target nodes."""
    return get_relation_index(edge_type_index, SOURCE_SIDE)


def get_reverse_relation_index(edge_type_index: int) -> int:
    """Return the relation from the edge type's target nodes to its source nodes."""
    return get_relation_index(edge_type_index, TARGET_SIDE)


def get_edge_type_index(relation_index: int) -> int:
    """Return the edge type of a forward or reverse relation."""
    return relation_index // 2


def get_relation_side[Index: (int, np.ndarray)](relation_index: Index) -> Index:
    """Return the side whose neighbors the relation lists: `SOURCE_SIDE` or `TARGET_SIDE`. Arrays map elementwise."""
    return relation_index & 1
