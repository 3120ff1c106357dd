"""The transactions of requests, with their endpoints converted to the node indices of a stored model."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphsage_dist.errors import InputError
from graphsage_dist.graph.relations import SOURCE_SIDE
from graphsage_dist.graph.schema import EdgeType, NodeKey, Schema, Transaction
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.utils.hashing import hash_text_rows

type NodeQuery = tuple[str, str | None]  # a node's id, and its type if the request gives one


class NotFoundError(InputError):
    """The requested node or model does not exist. The API answers with status 404."""


class ScoringQuery(NamedTuple):
    """A `ScoringRequest` as a client sent it: a model has not resolved its node types or parsed its columns yet."""

    subject: NodeQuery | Transaction
    transactions: Sequence[Transaction] | None
    baseline_score: float | None


class ScoringRequest(NamedTuple):
    """A payment or an account to score, with parsed values."""

    subject: NodeKey | Transaction
    transactions: Sequence[Transaction] | None  # of the roots since the snapshot, or None to read them from Neo4j
    baseline_score: float | None  # the user's existing score, if the study uses one as a feature


class NodeLookup:
    """Maps a node's key, which is its (type, id), to its row in a table of nodes.

    It keeps sorted hashes of the keys, so that a request costs a binary search instead of a join with all nodes.
    """

    def __init__(self, nodes: pa.Table) -> None:
        hashes = hash_text_rows(nodes["type"], nodes["id"])
        self.node_count = len(hashes)
        self._sorted_indices = hashes.argsort()
        self._sorted_hashes = hashes[self._sorted_indices]

    def find_indices(self, node_keys: Sequence[NodeKey]) -> np.ndarray:
        """Return the index of each node, or -1 for a node that is not in the table."""
        node_types = pa.array([node_type for node_type, _ in node_keys], pa.large_string())
        node_ids = pa.array([node_id for _, node_id in node_keys], pa.large_string())
        hashes = hash_text_rows(node_types, node_ids)
        positions = self._sorted_hashes.searchsorted(hashes).clip(max=self.node_count - 1)
        return np.where(self._sorted_hashes[positions] == hashes, self._sorted_indices[positions], -1)

    def trim_key(self, node_key: NodeKey) -> NodeKey:
        """Return the key without the id's padding, as a CSV file is ingested, unless a node has the padded id."""
        node_type, node_id = node_key
        trimmed_id = node_id.strip()
        return node_key if trimmed_id == node_id or self.find_indices([node_key])[0] >= 0 else (node_type, trimmed_id)

    def trim_endpoints(self, transaction: Transaction) -> Transaction:
        """Return `transaction` with `trim_key` applied to its source and target."""
        return transaction._replace(source=self.trim_key(transaction.source), target=self.trim_key(transaction.target))

    def resolve_keys(self, queries: Sequence[NodeQuery], schema: Schema) -> list[NodeKey]:
        """Return the nodes' trimmed keys. A type may be None if only one node has the id, or if there is one type."""
        for _, node_type in queries:
            if node_type and node_type not in schema.node_types:
                raise InputError(f"There is no node type {node_type!r}. The types are {', '.join(schema.node_types)}.")
        candidate_lists = [
            [self.trim_key((name, node_id)) for name in ([node_type] if node_type else schema.node_types)]
            for node_id, node_type in queries
        ]
        ambiguous_keys = [key for candidates in candidate_lists if len(candidates) > 1 for key in candidates]
        is_stored = (self.find_indices(ambiguous_keys) >= 0).tolist() if ambiguous_keys else []
        stored_keys = set(compress(ambiguous_keys, is_stored))
        node_keys = []
        for candidates in candidate_lists:
            matches = [key for key in candidates if key in stored_keys]
            node_key, *other_keys = matches or candidates
            if other_keys:
                cause = "several nodes have that id" if matches else "the model has no node with that id"
                raise InputError(
                    f"The type of {node_key[1]!r} is ambiguous, because {cause}. "
                    f"Set `type` to one of {', '.join(name for name, _ in matches or candidates)}."
                )
            node_keys.append(node_key)
        return node_keys


class RequestSubgraph:
    """The roots of some requests, which are the nodes that they ask about, and their transactions.

    Nodes that `node_lookup` does not have are new, and get the indices from `node_lookup.node_count` on.
    """

    def __init__(
        self, node_lookup: NodeLookup, schema: Schema, root_keys: Sequence[NodeKey], transactions: Sequence[Transaction]
    ) -> None:
        self.transactions = transactions
        index_by_edge_type = {edge_type: index for index, edge_type in enumerate(schema.edge_types)}
        self.edge_type_indices = np.array(  # -1 for an edge type that `schema` lacks
            [index_by_edge_type.get(_get_edge_type(transaction), -1) for transaction in transactions], np.int64
        )
        endpoint_keys = [key for transaction in self.transactions for key in (transaction.source, transaction.target)]
        node_keys = list(dict.fromkeys([*root_keys, *endpoint_keys]))
        node_indices = node_lookup.find_indices(node_keys)
        self.new_node_keys = list(compress(node_keys, (node_indices < 0).tolist()))
        node_indices[node_indices < 0] = node_lookup.node_count + np.arange(len(self.new_node_keys))
        index_by_key = dict(zip(node_keys, node_indices.tolist(), strict=True))
        self.roots = np.array([index_by_key[key] for key in root_keys])
        self.transaction_arrays = Transactions(
            np.array([index_by_key[transaction.source] for transaction in self.transactions], np.int64),
            np.array([index_by_key[transaction.target] for transaction in self.transactions], np.int64),
            np.array([transaction.amount for transaction in self.transactions], np.float64),
            np.array([get_stored_time(transaction) for transaction in self.transactions], np.int64),
        )

    def get_endpoints(self, side: int) -> np.ndarray:
        """Return the node index of each transaction's endpoint on SOURCE_SIDE or TARGET_SIDE."""
        return self.transaction_arrays.source if side == SOURCE_SIDE else self.transaction_arrays.target


def get_root_keys(subject: NodeKey | Transaction) -> list[NodeKey]:
    """Return the sender and the receiver if `subject` is a payment, or else the account itself."""
    return [subject.source, subject.target] if isinstance(subject, Transaction) else [subject]


def check_edge_types(schema: Schema, transactions: Iterable[Transaction]) -> None:
    """Raise InputError if one of `transactions` has an edge type that `schema` lacks."""
    unknown_types = set(map(_get_edge_type, transactions)).difference(schema.edge_types)
    if unknown_types:
        raise InputError(
            f"The model never saw the edge type {min(unknown_types)}. "
            f"Give a source_type, relationship and target_type as in {schema.edge_types[0]}."
        )


def get_stored_time(transaction: Transaction) -> int:
    """Return the transaction's time as a snapshot stores it: NO_TIME for a link."""
    return NO_TIME if transaction.time is None else transaction.time


def _get_edge_type(transaction: Transaction) -> EdgeType:
    return EdgeType(transaction.source[0], transaction.relationship, transaction.target[0])
