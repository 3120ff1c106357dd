"""How an embedding's dimensions are divided among its parts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from graphsage_dist.config import ModelConfig
from graphsage_dist.config.model import MIN_STRUCTURAL_DIMENSIONS
from graphsage_dist.features.flows.names import FLOW_COORDINATE_NAMES
from graphsage_dist.graph.schema import Relation
from graphsage_dist.models.type_encoding import TypeEncoding


class EmbeddingLayout(NamedTuple):
    """The parts of an embedding, in the order of their columns: structural, behavior, activity, flows and node type."""

    structural_dimensions: int
    behavior_dimensions: int  # of the behavior network's output
    activity_types: frozenset[int]  # the node types that use the activity column, which exists if there are any
    flow_dimensions: int  # the rest of `model.behaviour_dimensions`: 0, or one for each of FLOW_COORDINATE_NAMES
    type_encoding: TypeEncoding

    @classmethod
    def from_config(cls, config: ModelConfig, relations: Sequence[Relation], has_flow_features: bool) -> Self:
        """Return the layout for a graph with `relations`. The structural part gets all dimensions that are left.

        Only a graph in which some node type pays its own type has activity and flow columns.
        """
        type_count = 1 + max(relation.center_type for relation in relations)
        transfer_types = {
            relation.center_type for relation in relations if relation.center_type == relation.neighbor_type
        }

        structural_dimensions = config.dimensions - config.behaviour_dimensions
        type_encoding = TypeEncoding.from_config(config, type_count, structural_dimensions - MIN_STRUCTURAL_DIMENSIONS)
        structural_dimensions -= type_encoding.dimensions
        activity_types: frozenset[int] = frozenset()
        if transfer_types and config.activity_share and structural_dimensions > MIN_STRUCTURAL_DIMENSIONS:
            activity_types = frozenset(transfer_types)
            structural_dimensions -= 1

        flow_dimensions = 0
        if transfer_types and has_flow_features and config.behaviour_dimensions >= 2 * len(FLOW_COORDINATE_NAMES):
            flow_dimensions = len(FLOW_COORDINATE_NAMES)
        behavior_dimensions = config.behaviour_dimensions - flow_dimensions
        return cls(structural_dimensions, behavior_dimensions, activity_types, flow_dimensions, type_encoding)
