"""The interface through which deduplication reads the stored graph. `database.write.graph_lookup` implements it."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa


class StoredGraph(Protocol):
    """Lookups of stored nodes and payments. Times are microseconds since 1970.

    A table of payments has the columns of `source.TRANSACTIONS`, with an int64 `timestamp` that may be NO_TIME,
    and these:

    - `transaction_id`: text, or null
    - `internal_id`: the database's id of the payment
    - `owners`: the ids of the loads (ingested files) that contain it
    - `has_history`: whether a later load has changed any of its values
    """

    def has_node(self, node_type: str, node_id: str) -> bool:
        """Return whether the graph has this node."""

    def has_node_id_suffix(self, suffix: str) -> bool:
        """Return whether the id of any node ends with `suffix`."""

    def find_spelling_conflict(self, spellings: pa.Table) -> tuple[str, str] | None:
        """Return the `id` and `other` columns of a row, such as ("7.0", "7"), if the graph has only the second node."""

    def index_transaction_ids(self, relationships: Iterable[str]) -> list[str]:
        """Create the indexes that `read_payments_by_id` needs, and return the `relationships` that have payments."""

    def read_payments_by_id(self, relationship: str, transaction_ids: pa.ChunkedArray) -> pa.Table:
        """Return the payments of an indexed `relationship` type that have one of the `transaction_ids`."""

    def read_replaced_versions(self, payments: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """Return the versions of `payments` that corrections have replaced, and each one's row index in `payments`."""

    def iter_payments_by_endpoints(self, rows: pa.Table, tolerance: int) -> Iterator[pa.Table]:
        """Yield the payments between each pair of endpoints in `rows`, in that pair's time range ± `tolerance`."""

    def count_payments_in_range(self, load_id: int, first_time: int, last_time: int, limit: int) -> int:
        """Count a load's payments from `first_time` to `last_time`, inclusive, up to `limit`."""
