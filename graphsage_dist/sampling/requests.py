"""The requests that a shard, one partition of a training graph, handles.

Row i of a response depends only on `rows[i]`, so a request can be split among the shards that own its rows.
A relation is an edge type in one direction, and a pair set is a named list of its (source, target) pairs.
This module does not import torch, because the shard actors import it.
"""

from typing import Any, NamedTuple

Array = Any  # a NumPy array or a torch tensor
TableKey = tuple[str, int]  # (table name, node type index)


class PairsRequest(NamedTuple):
    """Read the pairs at indices `rows` of a relation's pair set. The response is (rows, 2) node indices."""

    pair_set: str
    relation_index: int
    rows: Array


class InputsRequest(NamedTuple):
    """Read the input features of the nodes `rows`. The response is (rows, table width)."""

    table_key: TableKey
    rows: Array


class DegreesRequest(NamedTuple):
    """Count the neighbors of the nodes `rows` under a relation. The response is (rows,)."""

    relation_index: int
    rows: Array


class NeighborsRequest(NamedTuple):
    """Sample neighbors of the nodes `rows` without replacement. The response is (rows, fanout), padded with -1."""

    relation_index: int
    rows: Array
    random_key: Any  # an integer or a scalar tensor
    fanout: int


class RecentEventsRequest(NamedTuple):
    """Read each node's latest events (transactions and fraud reports, indexed in time order) before `event_index`.

    Each of `rows` is `node_index << 32 | event_index`. The response is (rows, 1 + fanout): the count of the node's
    earlier events, then the indices of the latest ones in descending order, padded with -1.
    """

    relation_index: int
    rows: Array
    fanout: int


class AdjacencyMaskRequest(NamedTuple):
    """Test which `candidates` are neighbors of the nodes `rows`. The response is a (rows, candidates) boolean mask."""

    relation_index: int
    rows: Array
    candidates: Array


type ShardRequest = (
    PairsRequest | InputsRequest | DegreesRequest | NeighborsRequest | RecentEventsRequest | AdjacencyMaskRequest
)
