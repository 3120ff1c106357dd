"""Transactions in memory, from a snapshot or from input files: match two such sets, and merge them into one graph."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.embeddings.table import find_node_rows
from graphsage_dist.fraud.event_graph import iter_transaction_columns, read_transactions
from graphsage_dist.graph.arrow_tables import concat_with_promotion
from graphsage_dist.graph.columns import BUILTIN_COLUMNS, EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.graph.schema import EdgeType
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot, Transactions
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.ingest.hashing import get_epoch_microseconds
from graphsage_dist.ingest.loads import StagedSource
from graphsage_dist.ingest.statistics import match_attribute_rows
from graphsage_dist.source import NODE_KEY_COLUMNS
from graphsage_dist.utils.hashing import hash_splitmix64, hash_text_rows

MICROSECONDS_PER_MILLISECOND = 1000
TIME_TYPE = pa.timestamp("ms", "UTC")


class Payments(NamedTuple):
    """Payments and links. Each of the last three fields has a row for each."""

    nodes: pa.Table  # `id`, `type` and any attributes
    edge_types: Sequence[EdgeType]
    transactions: Transactions  # the endpoints are rows of `nodes`
    edge_type_indices: np.ndarray  # in `edge_types`
    columns: pa.Table  # `amount`, `timestamp` and some of the user's columns

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, column_names: Sequence[str]) -> Self:
        """Return all transactions in the order of their global indices, with those of `column_names` that exist."""
        nodes = pa.concat_tables(snapshot.read_nodes(node_type) for node_type in snapshot.schema.node_types)
        names = [*BUILTIN_COLUMNS, *(name for name in column_names if name in snapshot.columns)]
        columns = pa.concat_tables(iter_transaction_columns(snapshot, names))
        return cls(nodes, snapshot.schema.edge_types, *read_transactions(snapshot), columns)

    @classmethod
    def from_staging(cls, staging: StagedSource, column_names: Sequence[str]) -> Self:
        """Return the rows of the files in their order, with the columns `column_names`. An absent column is null."""
        batches = [batch for load in staging.loads for batch in load.iter_batches()]
        rows = concat_with_promotion([batch.rows for batch in batches])
        microseconds = get_epoch_microseconds(rows)
        times = np.where(microseconds == NO_TIME, NO_TIME, microseconds // MICROSECONDS_PER_MILLISECOND)
        sources, targets = np.hstack([batch.node_indices for batch in batches])
        columns = {"amount": rows["amount"], "timestamp": pa.array(times, TIME_TYPE, mask=times == NO_TIME)}
        for name in column_names:
            # An empty column has no inferable type, and must not turn the stored numbers into text.
            has_values = name in rows.schema.names and rows[name].null_count < len(rows)
            columns[name] = rows[name] if has_values else pa.nulls(len(rows))
        type_columns = rows.select(EDGE_TYPE_COLUMNS)
        _, first_rows, type_indices = np.unique(hash_text_rows(*type_columns.columns), True, True)
        return cls(
            staging.statistics.get_nodes().select(["id", "type"]),
            [EdgeType(*row.values()) for row in type_columns.take(first_rows).to_pylist()],
            Transactions(sources, targets, rows["amount"].to_numpy(), times),
            type_indices,
            pa.table(columns),
        )

    @property
    def row_count(self) -> int:
        return len(self.edge_type_indices)

    def take(self, rows: np.ndarray) -> Self:
        """Return the payments at the indices `rows`."""
        return self._replace(
            transactions=self.transactions.take(rows),
            edge_type_indices=self.edge_type_indices[rows],
            columns=self.columns.take(rows),
        )

    def has_values(self, column_name: str) -> np.ndarray:
        """Return a mask of the payments that have a value in the column, which may be absent."""
        if column_name not in self.columns.schema.names:
            return np.zeros(self.row_count, bool)
        return self.columns[column_name].is_valid().to_numpy()

    def has_edge_types(self, edge_types: Sequence[EdgeType]) -> np.ndarray:
        """Return a mask of the payments that have one of the `edge_types`."""
        return np.array([edge_type in edge_types for edge_type in self.edge_types])[self.edge_type_indices]

    def to_table(self) -> pa.Table:
        """Return the columns that identify each payment: its id if any payment has one, endpoints, amount and time."""
        table = {}
        if self.has_values(TRANSACTION_ID_COLUMN).any():
            table[TRANSACTION_ID_COLUMN] = self.columns[TRANSACTION_ID_COLUMN]
        for side, node_rows in (("source", self.transactions.source), ("target", self.transactions.target)):
            table |= {side: self.nodes["id"].take(node_rows), f"{side}_type": self.nodes["type"].take(node_rows)}
        relationships = pa.array([edge_type.relationship for edge_type in self.edge_types])
        table["relationship"] = relationships.take(self.edge_type_indices)
        return pa.table(table | {"amount": self.columns["amount"], "time": self.columns["timestamp"]})


def find_new_rows(payments: Payments, earlier: Payments) -> np.ndarray:
    """Return the indices of the `payments` that `earlier` does not have with the same endpoints, amount and time."""
    return np.flatnonzero(_match_occurrences(_hash_contents(payments), _hash_contents(earlier)) < 0)


def merge_payments(stored: Payments, new: Payments, attributes: pa.Table | None) -> GraphData:
    """Return the graph of `stored` with the `new` payments and node `attributes`, as if they had been ingested.

    A new payment replaces its stored copy, and keeps the stored value of each column in which it has none.
    """
    new = new.take(_find_distinct_rows(new))
    copy_rows = _find_stored_copies(new, stored)
    is_kept = np.ones(stored.row_count, bool)
    is_kept[copy_rows[copy_rows >= 0]] = False
    new_columns = _fill_nulls(new.columns, stored.columns.take(pa.array(copy_rows, mask=copy_rows < 0)))
    columns = concat_with_promotion([stored.columns, new_columns]).drop_columns(list(BUILTIN_COLUMNS))

    nodes = concat_with_promotion([stored.nodes, new.nodes.filter(find_node_rows(stored.nodes, new.nodes) < 0)])
    if attributes is not None:
        updates = attributes.take(match_attribute_rows(nodes, attributes))
        names = [name for name in updates.schema.names if name not in NODE_KEY_COLUMNS]
        names = [name for name in names if updates[name].null_count < len(updates)]
        nodes = _fill_nulls(
            pa.table({"id": nodes["id"], "type": nodes["type"]} | {n: updates[n] for n in names}), nodes
        )
    node_rows = find_node_rows(nodes, new.nodes)
    new_transactions = new.transactions._replace(
        source=node_rows[new.transactions.source], target=node_rows[new.transactions.target]
    )
    transactions = Transactions(*map(np.concatenate, zip(stored.transactions, new_transactions, strict=True)))

    chunk_rows = []
    for edge_type in dict.fromkeys([*stored.edge_types, *new.edge_types]):
        rows = np.flatnonzero(np.r_[stored.has_edge_types([edge_type]) & is_kept, new.has_edge_types([edge_type])])
        if len(rows):
            chunk_rows.append((edge_type.relationship, rows))
    return GraphData(
        nodes,
        lambda: ((relationship, transactions.take(rows)) for relationship, rows in chunk_rows),
        isolated_mask=True,
        schema=columns.schema,
        columns=lambda: (columns.take(rows) for _, rows in chunk_rows),
    )


def _find_distinct_rows(payments: Payments) -> np.ndarray:
    """Return the indices of the payments, except those that repeat the transaction id of an earlier one."""
    has_id = payments.has_values(TRANSACTION_ID_COLUMN)
    if not has_id.any():
        return np.arange(payments.row_count)
    return np.flatnonzero(~has_id | (_count_earlier_occurrences(_hash_ids(payments)) == 0))


def _find_stored_copies(new: Payments, stored: Payments) -> np.ndarray:
    """Return each new payment's row in `stored`, or -1. Two payments are compared by id if both have one."""
    new_has_id = new.has_values(TRANSACTION_ID_COLUMN)
    is_candidate = np.ones(stored.row_count, bool)
    copy_rows = np.full(new.row_count, -1)
    stored_has_id = stored.has_values(TRANSACTION_ID_COLUMN)
    if new_has_id.any() and stored_has_id.any():
        id_matches = pc.index_in(_hash_ids(new), pa.array(_hash_ids(stored), mask=~stored_has_id))
        copy_rows = np.where(new_has_id, id_matches.fill_null(-1).to_numpy(), -1)
        is_candidate[copy_rows[copy_rows >= 0]] = False
    is_candidate &= stored.transactions.time >= new.transactions.time.min(initial=-NO_TIME)
    for is_selected, is_comparable in ((~new_has_id, True), (new_has_id, ~stored_has_id)):
        new_rows = np.flatnonzero(is_selected & (copy_rows < 0))
        stored_rows = np.flatnonzero(is_candidate & is_comparable)
        matches = _match_occurrences(_hash_contents(new.take(new_rows)), _hash_contents(stored.take(stored_rows)))
        copy_rows[new_rows[matches >= 0]] = stored_rows[matches[matches >= 0]]
        is_candidate[stored_rows[matches[matches >= 0]]] = False
    return copy_rows


def _hash_edge_types(payments: Payments) -> np.ndarray:
    return hash_text_rows(*map(pa.array, zip(*payments.edge_types, strict=True)))[payments.edge_type_indices]


def _hash_ids(payments: Payments) -> np.ndarray:
    """Return a uint64 for each payment's transaction id, which is unique only within its edge type."""
    return hash_text_rows(payments.columns[TRANSACTION_ID_COLUMN]) ^ _hash_edge_types(payments)


def _hash_contents(payments: Payments) -> np.ndarray:
    """Return a uint64 for each payment's edge type, endpoints, amount and time."""
    source, target, amount, time = payments.transactions
    node_hashes = hash_text_rows(payments.nodes["id"])
    amount = np.where(np.isnan(amount), np.inf, amount + 0.0)  # gives NaN, and zero, one bit pattern each
    hashes = _hash_edge_types(payments)
    for values in (node_hashes[source], node_hashes[target], amount, time):
        hashes = hash_splitmix64(hashes ^ values.view(np.uint64))
    return hashes


def _match_occurrences(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Return for the nth occurrence of each of the `keys` the index of its nth occurrence in `other_keys`, or -1."""
    numbered_keys, numbered_other_keys = (
        pa.array(values + _count_earlier_occurrences(values).astype(np.uint64)) for values in (keys, other_keys)
    )
    return pc.index_in(numbered_keys, numbered_other_keys).fill_null(-1).to_numpy()


def _count_earlier_occurrences(keys: np.ndarray) -> np.ndarray:
    values = pa.array(keys)
    return pc.subtract(pc.rank(values, tiebreaker="first"), pc.rank(values, tiebreaker="min")).to_numpy()


def _fill_nulls(table: pa.Table, defaults: pa.Table) -> pa.Table:
    """Return the columns of both tables, with the value of `table` where it has one, and else that of `defaults`."""
    combined = concat_with_promotion([table, defaults])
    values, default_values = combined[: len(table)], combined[len(table) :]
    return pa.table({name: pc.coalesce(values[name], default_values[name]) for name in combined.schema.names})
