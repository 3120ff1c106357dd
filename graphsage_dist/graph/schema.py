"""The types that describe a heterogeneous graph: node types, edge types and relations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from graphsage_dist.graph.relations import get_forward_relation_index, get_reverse_relation_index
from graphsage_dist.utils.cache_keys import format_key_record

AGGREGATE_FEATURE_COUNT = 36  # per node: 18 statistics of its sent transactions, and 18 of its received ones
# The stored names of the sets of node pairs, which `SnapshotView` defines.
ALL_PAIRS = "edges"
HIDEABLE_PAIRS = "anchored"  # edges whose endpoints both have another edge; used if `train.hide_edges` is set
VALIDATION_PAIRS = "later"  # pairs whose first transaction is in the validation period


class EdgeType(NamedTuple):
    """The names of a source node type, a relationship and a target node type, such as account-PAID->merchant."""

    source: str
    relationship: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.relationship}->{self.target}"

    def to_key(self) -> str:
        """Return the text that represents this edge type in cache keys and snapshot fingerprints."""
        stored_fields = {"source": self.source, "relationship": self.relationship, "target": self.target}
        return format_key_record("EdgeType", stored_fields)


class Relation(NamedTuple):
    """One direction of an edge type. It lists, for each node of `center_type`, its neighbors of `neighbor_type`."""

    center_type: int  # node type index
    neighbor_type: int  # node type index
    reverse_index: int  # the index of the relation that has the same edges in the opposite direction


NodeKey = tuple[str, str]  # a node's type and id


class Transaction(NamedTuple):
    """One transaction outside any snapshot, as in a scoring request. A link has no `amount` or `time`."""

    source: NodeKey
    relationship: str
    target: NodeKey
    amount: float | None
    time: int | None  # milliseconds since 1970, UTC
    columns: dict[str, Any]  # the values of the user's other columns, by name


class Size(NamedTuple):
    """The counts from which a job's memory and disk needs are estimated. Users' loaders construct it."""

    nodes: int
    transactions: int
    relations: float = 2  # the number of relations of a node's type, averaged over all nodes


@dataclass(frozen=True)
class Schema:
    """The node types and edge types of a graph. Elsewhere, a type is identified by its index in these tuples."""

    node_types: tuple[str, ...]
    edge_types: tuple[EdgeType, ...]

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Return the schema in a JSON object that contains the fields of `to_json`."""
        return cls(tuple(record["node_types"]), tuple(EdgeType(*names) for names in record["edge_types"]))

    def to_json(self) -> dict[str, Any]:
        """Return the fields that manifests and model files store."""
        return {"node_types": self.node_types, "edge_types": self.edge_types}

    def to_key(self) -> str:
        """Return the text that represents this schema in cache keys and snapshot fingerprints."""
        return format_key_record("Schema", self.to_json())

    @property
    def endpoint_types(self) -> list[tuple[int, int]]:
        """For each edge type, the indices of its source node type and its target node type."""
        return [
            (self.node_types.index(edge_type.source), self.node_types.index(edge_type.target))
            for edge_type in self.edge_types
        ]

    @property
    def relations(self) -> tuple[Relation, ...]:
        """The forward and the reverse relation of each edge type, in the order of their relation indices."""
        relations = []
        for edge_type_index, (source_type, target_type) in enumerate(self.endpoint_types):
            relations.append(Relation(source_type, target_type, get_reverse_relation_index(edge_type_index)))
            relations.append(Relation(target_type, source_type, get_forward_relation_index(edge_type_index)))
        return tuple(relations)


def list_relation_indices(relations: Sequence[Relation], node_type: int) -> list[int]:
    """Return the indices of the `relations` that list neighbors for the nodes of the type with index `node_type`."""
    return [index for index, relation in enumerate(relations) if relation.center_type == node_type]
