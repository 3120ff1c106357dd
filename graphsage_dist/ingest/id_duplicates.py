"""Find the rows whose transaction id also occurs in their own file, in an earlier file, or in the graph."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from graphsage_dist.errors import InputError
from graphsage_dist.graph.arrow_tables import iter_groups
from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.ingest.buckets import iter_buckets, stack_columns
from graphsage_dist.ingest.hashing import hash_payments, hash_stored_ids, hash_transaction_ids
from graphsage_dist.ingest.loads import Load, RowStatus
from graphsage_dist.ingest.stored_graph import StoredGraph
from graphsage_dist.utils.arrays import rank_within_group
from graphsage_dist.utils.logging import create_progress_bar

# The columns of the int64 arrays that this module builds, which have one row for each staged or stored payment.
ID_HASH, CONTENT_HASH, LOAD_INDEX, ROW_INDEX = range(4)
STORED_LOAD_INDEX = -1  # the LOAD_INDEX of a payment that is already in the graph


def mark_id_duplicates(loads: Sequence[Load], allow_corrections: bool, graph: StoredGraph | None) -> None:
    """Set the status of each NEW row whose transaction id occurs earlier in `loads` or in `graph`.

    One file may have several rows for an id, such as a payment and its fee, and a later file may repeat those. Any
    other row with that id is a correction if `allow_corrections` is set. Otherwise it raises InputError, unless it
    only repeats a version of the payment that a correction has replaced.
    """
    staged_ids = [load.id for load in loads]
    loads = [load for load in loads if load.has_ids]
    if not loads:
        return

    def iter_chunks() -> Iterator[np.ndarray]:
        if graph is not None:  # the stored payments come first, so they count as the earliest load
            yield from _iter_stored_chunks(graph, loads, staged_ids, include_replaced=not allow_corrections)
        for load_index, load in enumerate(loads):
            for start, rows, _, statuses in load.iter_batches():
                row_indices = start + np.arange(len(rows))
                chunk = _build_id_rows(hash_transaction_ids(rows), rows, load_index, row_indices)
                yield chunk[rows[TRANSACTION_ID_COLUMN].is_valid().to_numpy() & (statuses == RowStatus.NEW)]

    for bucket in iter_buckets(iter_chunks(), sum(load.row_count for load in loads)):
        sorted_hashes = np.sort(bucket[:, ID_HASH])
        repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        repeated_rows = bucket[np.isin(bucket[:, ID_HASH], repeated_hashes)]
        if len(repeated_rows):
            _mark_repeated_ids(repeated_rows, loads, allow_corrections)


def _build_id_rows(id_hashes: np.ndarray, rows: pa.Table, load_index: int, row_indices: np.ndarray | int) -> np.ndarray:
    return stack_columns(id_hashes, hash_payments(rows).view(np.int64), load_index, row_indices)


def _iter_stored_chunks(
    graph: StoredGraph, loads: Sequence[Load], staged_ids: Collection[int], include_replaced: bool
) -> Iterator[np.ndarray]:
    """Yield the rows for the stored payments that have a transaction id of the `loads`."""
    indexed_relationships = graph.index_transaction_ids({name for load in loads for name in load.relationships})
    with create_progress_bar("overlap", sum(load.row_count for load in loads), "rows") as progress:
        if not indexed_relationships:
            return
        for batch in chain.from_iterable(load.iter_batches() for load in loads):
            for group, rows in iter_groups(batch.rows, ["relationship"]):
                if group["relationship"] not in indexed_relationships:
                    continue
                payments = graph.read_payments_by_id(group["relationship"], rows[TRANSACTION_ID_COLUMN])
                payments = _exclude_owned_only_by(payments, staged_ids)
                id_hashes = hash_stored_ids(payments, rows)
                yield _build_id_rows(id_hashes, payments, STORED_LOAD_INDEX, 0)
                has_history = payments["has_history"].to_numpy()
                if include_replaced and has_history.any():
                    versions, payment_indices = graph.read_replaced_versions(payments.filter(has_history))
                    yield _build_id_rows(id_hashes[has_history][payment_indices], versions, STORED_LOAD_INDEX, 0)
            progress.update(len(batch.rows))


def _exclude_owned_only_by(payments: pa.Table, load_ids: Collection[int]) -> pa.Table:
    """Drop the payments owned only by `load_ids`. An interrupted attempt wrote them, and a retry must ignore them."""
    owners = payments["owners"].combine_chunks()
    is_other_load = ~np.isin(owners.flatten().to_numpy(), list(load_ids))
    return payments.take(np.unique(owners.value_parent_indices().to_numpy()[is_other_load]))


def _mark_repeated_ids(rows: np.ndarray, loads: Sequence[Load], allow_corrections: bool) -> None:
    """Set the status of `rows`, whose ids occur more than once. An id is NEW only in the first load that has it."""
    rows = rows[rows[:, ID_HASH].argsort(kind="stable")]
    first_load_indices = rows[np.arange(len(rows)) - rank_within_group(rows[:, ID_HASH]), LOAD_INDEX]
    order = np.lexsort((rows[:, CONTENT_HASH], rows[:, ID_HASH]))
    id_hashes, content_hashes, load_indices, row_indices = rows[order].T
    first_load_indices = first_load_indices[order]

    # In a later load, known content is an ID_DUPLICATE and new content is CORRECTED. A copy within a load is REPEATED.
    statuses = np.where(rank_within_group(id_hashes, content_hashes) > 0, RowStatus.ID_DUPLICATE, RowStatus.CORRECTED)
    statuses[load_indices == first_load_indices] = RowStatus.NEW
    statuses[rank_within_group(id_hashes, content_hashes, load_indices) > 0] = RowStatus.REPEATED
    is_corrected = statuses == RowStatus.CORRECTED
    if is_corrected.any() and not allow_corrections:
        index = is_corrected.argmax()
        first_load_index = first_load_indices[index]
        earlier_name = "the graph" if first_load_index == STORED_LOAD_INDEX else loads[first_load_index].name
        load = loads[load_indices[index]]
        raise build_conflict_error(load.name, load.get_row(row_indices[index])[TRANSACTION_ID_COLUMN], earlier_name)
    for load_index in np.unique(load_indices[load_indices != STORED_LOAD_INDEX]):
        is_in_load = load_indices == load_index
        loads[load_index].statuses[row_indices[is_in_load]] = statuses[is_in_load]


def build_conflict_error(file_name: str, transaction_id: str | int, earlier: str) -> InputError:
    """Return the error for a `transaction_id` that has other content in `earlier`: a file name, or the graph."""
    return InputError(
        f"{file_name} has the transaction id {transaction_id!r}, which {earlier} has with another amount, time or "
        "counterparty. If this file corrects that payment, set data.corrections=true. "
        "If the column does not identify a payment, set data.columns.transaction_id=null."
    )
