"""The hashes of payment rows. Load ids and the ledger store their sums, so they must never change."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.utils.hashing import hash_splitmix64, hash_text_rows


def hash_bytes(content: bytes) -> int:
    """Return a 63-bit hash of `content`, which fits in a Neo4j integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def get_epoch_microseconds(batch: pa.Table) -> np.ndarray:
    """Return each row's timestamp as int64 microseconds since 1970, or NO_TIME if it has none."""
    return batch["timestamp"].cast(pa.int64()).fill_null(NO_TIME).to_numpy()


def hash_endpoints_and_amount(batch: pa.Table) -> np.ndarray:
    """Return a uint64 for each payment's two nodes, relationship and amount."""
    hashes = hash_text_rows(*batch.select(["source_type", "source", "relationship", "target_type", "target"]).columns)
    amounts = batch["amount"].fill_null(np.inf).to_numpy() + 0.0  # the addition turns -0.0 into 0.0
    return hash_splitmix64(hashes ^ amounts.view(np.uint64))


def hash_payments(batch: pa.Table) -> np.ndarray:
    """Return a uint64 for each payment's endpoints, amount and time. Stored load ids depend on it."""
    return hash_splitmix64(hash_endpoints_and_amount(batch) ^ get_epoch_microseconds(batch).view(np.uint64))


def hash_columns(hashes: np.ndarray, table: pa.Table) -> np.ndarray:
    """Mix each row's cells into its uint64 in `hashes`. Column order and null cells do not affect the result."""
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if column.type in (pa.int64(), pa.float64()):  # converting numbers to text is slow
            cell_hashes = column.fill_null(0).to_numpy().view(np.uint64)
        else:
            cell_hashes = hash_text_rows(column)
        hashes = hashes + hash_splitmix64(cell_hashes ^ hash_text_rows(pa.array([name]))) * column.is_valid().to_numpy()
    return hash_splitmix64(hashes)


def hash_transaction_ids(rows: pa.Table) -> np.ndarray:
    """Return one int64 for each row's edge type and transaction id. An id is unique only within an edge type."""
    return hash_text_rows(*rows.select([*EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN]).columns).view(np.int64)


def hash_stored_ids(payments: pa.Table, rows: pa.Table) -> np.ndarray:
    """Return a join key for each of the stored `payments`, to match with `hash_transaction_ids` of the new `rows`.

    The key hashes the id and the edge type, so it differs if a row corrects an endpoint to a node of another type.
    An unmatched payment therefore gets the key of a row with its id, relationship, amount, time and either endpoint.
    """
    keys = hash_transaction_ids(payments)
    row_keys = hash_transaction_ids(rows)
    is_unmatched = ~np.isin(keys, row_keys)
    if not is_unmatched.any():
        return keys
    for endpoint in ("source", "target"):
        payment_hashes = _hash_with_one_endpoint(payments, endpoint)
        row_indices = pc.index_in(payment_hashes, _hash_with_one_endpoint(rows, endpoint)).fill_null(-1).to_numpy()
        has_other_edge_type = is_unmatched & (row_indices >= 0)
        keys[has_other_edge_type] = row_keys[row_indices[has_other_edge_type]]
    return keys


def _hash_with_one_endpoint(table: pa.Table, endpoint: str) -> pa.Array:
    """Hash each row's transaction id, relationship, amount, time and `endpoint` ("source" or "target")."""
    hashes = hash_text_rows(
        *table.select([TRANSACTION_ID_COLUMN, "relationship", endpoint, f"{endpoint}_type"]).columns
    )
    amounts = table["amount"].fill_null(np.inf).to_numpy().view(np.uint64)
    return pa.array(hash_splitmix64(hash_splitmix64(hashes ^ amounts) ^ get_epoch_microseconds(table).view(np.uint64)))
